"""Attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QArray, delivered, is_number, operand
from .._base import checks
from .._engine import attention, product, rules
from .._engine.grid import Wanted, resolve
from .._engine.job import Job
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir import graph
from .._ir.expr import BOOL, F32
from .._ir.recording import StandIn, traceable
from .._ir.view import View
from .._ops.arguments import named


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
    if mask is not None:
        mask = mask if isinstance(mask, QArray) else checks.real_array("attn_mask", mask)
        if mask.dtype.kind in "iu":
            raise TypeError(f"attn_mask must hold booleans, or floats to add to the scores; got {mask.dtype}")
    mask = None if mask is None else operand("attn_mask", mask, BOOL if mask.dtype == BOOL else F32)
    if scale is not None and not (is_number(scale) and (isinstance(scale, StandIn) or math.isfinite(scale))):
        raise ValueError(f"scale must be a finite number; got {scale!r}")
    factor = None if scale is None else operand("scale", scale).codes
    how = causality(dropout_p, is_causal), bool(enable_gqa), named(qtype)
    length = (recorder := graph.recorder()) and recorder.keys  # a run-time number of them
    return delivered(planned(attended, *operands, mask, factor, length, *how), qtype)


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
    target = resolve(qtype, shape) if qtype else rules.of_product(operands) or rules.inexact(operands)
    scale = scale or View.of(1 / math.sqrt(query.shape[-1]), F32)
    return attention.attend(job, operands, mask, shape, scale, causal, target, length)
