"""Attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray, delivered, is_number, operand
from .._base import checks
from .._engine import attention, product, rules
from .._engine.grid import Wanted, resolve
from .._engine.job import Job
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._formats.qtype import QTypeLike
from .._ir import graph
from .._ir.expr import BOOL, F32
from .._ir.recording import StandIn, traceable
from .._ir.view import View
from .._ops.arguments import Result, named


@traceable
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: Result | None = None,
    dropout_p: float = 0.0,
    is_causal: bool | str = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    qtype: QTypeLike | None = None,
) -> Result:
    """Computes ``softmax(query @ key.mT * scale + attn_mask) @ value`` in float32, without holding all the scores.

    Parameters
    ----------
    query, key, value
        Arrays of any storage, whose last axes are heads, positions and features. The others broadcast.
    attn_mask
        Values to add to the scores, or booleans that mark the keys that count.
    dropout_p
        Must be 0. It is there to keep PyTorch's order of arguments.
    is_causal
        With True, query ``i`` sees keys ``0..i``. With ``"lower_right"``, the last query lines up with the last key, as
        new positions do with a cache.
    scale
        By default one over the square root of the number of features.
    enable_gqa
        Whether neighbouring heads of the query share each head of keys and values.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.

    Returns
    -------
    QArray or ndarray
        An ndarray if any of the three inputs is one, and there is no ``qtype``.

    Examples
    --------
    >>> keys, values = qa.quantize([[[1], [1]]]), qa.quantize([[[2], [4]]])
    >>> qa.nn.scaled_dot_product_attention(np.float32([[[5]]]), keys, values)
    array([[[3.]]], dtype=float32)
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
