"""Attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QArray, is_number, operand
from .._base import checks, settings
from .._base.recording import traceable
from .._engine import attention, product, results
from .._engine.grid import Wanted, resolve, usual
from .._engine.job import Job
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir.expr import BOOL, F32
from .._ir.view import View
from .._ops.arguments import delivered, named


@traceable
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool | str = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    qtype: Any = None,
) -> Any:
    """``softmax(query @ key.mT * scale + attn_mask) @ value`` in float32, without ever holding all the scores.

    The last axes are heads, positions and features. ``attn_mask`` is added, or holds booleans that mark the keys that
    count. With ``is_causal=True`` query ``i`` sees keys ``0..i``; with ``"lower_right"`` the last query lines up with
    the last key, as new positions do with a cache. With ``enable_gqa`` neighbouring heads share each head of keys.
    """
    operands = operand("query", query), operand("key", key), operand("value", value)
    mask = attn_mask
    if mask is not None and not isinstance(mask, QArray):
        mask = checks.real_array("attn_mask", mask)
        if mask.dtype.kind in "iu":
            raise TypeError(f"attn_mask must hold booleans, or floats to add to the scores; got {mask.dtype}")
    mask = None if mask is None else operand("attn_mask", mask, BOOL if mask.dtype == BOOL else F32)
    if scale is not None and not (is_number(scale) and math.isfinite(scale)):
        raise ValueError(f"scale must be a finite number; got {scale!r}")
    factor = None if scale is None else View.of(scale, F32)
    how = causality(dropout_p, is_causal), bool(enable_gqa), named(qtype)
    return delivered(planned(attended, *operands, mask, factor, None, *how), None)


def causality(dropout_p: Any, is_causal: Any) -> str | None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, since qarray does not train; got {dropout_p!r}")
    if isinstance(is_causal, (bool, np.bool_)):
        return "upper_left" if is_causal else None
    if not isinstance(is_causal, str) or is_causal != "lower_right":
        raise ValueError(f"is_causal must be True, False or 'lower_right'; got {is_causal!r}")
    return is_causal


def attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: View | None,
    length: View | None,
    causal: str | None,
    groups: bool,
    qtype: Wanted | None,
) -> Tensor:
    operands = query, key, value
    shape = attention.result_shape(query.shape, key.shape, value.shape, mask.shape if mask else None, groups)
    job = Job.on("attention", operands, product.work((*shape[:-1], key.shape[-2]), query.shape[-1] + shape[-1]))
    target = resolve(qtype, shape) if qtype else results.unfitted([*operands])
    target = target or usual(results.widest(operands, settings.get("result")))
    scale = scale or View.of(1 / math.sqrt(query.shape[-1]), F32)
    return attention.attend(job, operands, mask, shape, scale, causal, target, length)
