"""Layers that scale each row by its own statistics. They compute in float32 and round once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import delivered, is_number, operand
from .._base import checks
from .._base.checks import Ints, Shape
from .._engine import results, rows, rules, runtimes
from .._engine.grid import resolve
from .._engine.job import Job, float_type, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._formats.format import float_rule
from .._formats.qtype import QTypeLike
from .._interop.runtimes.table import runtime_for
from .._ir import expr as e
from .._ir.expr import F32
from .._ir.primitives import Fold
from .._ir.recording import traceable
from .._ir.view import View
from .._ops.arguments import Result, named

_AFFINE = ("weight", "bias")


@traceable
def softmax(
    x: ArrayLike,
    dim: int | None = None,
    *,
    axis: int | None = None,
    beta: float = 1,
    qtype: QTypeLike | None = None,
    rounding: str = "half_even",
) -> Result:
    """Computes ``exp(beta * x) / sum(exp(beta * x))`` in float32.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    dim, axis
        Two names for the axis to sum along, by default the last.
    beta
        The inverse of the temperature.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.softmax(qa.quantize([3, 3]))
    QArray([0.5, 0.5], storage='float32')
    """
    source = operand("x", x)
    if not is_number(beta) or not 0 < beta < math.inf:
        raise ValueError(f"beta must be a positive number; got {beta!r}")
    factor, axes = None if beta == 1 else View.of(beta, float_type(source)), (dim_of(dim, axis, len(source.shape)),)
    return delivered(planned(_softmax, source, axes, factor, named(qtype), rounding), qtype)


def _softmax(source: Tensor, axes: Shape, beta: View | None, qtype: Any, rounding: Any) -> Tensor:
    target, job = qtype and resolve(qtype, source.shape), Job.on("softmax", [source])
    if (runtime := runtime_for(rounding)) is not None:
        call = runtimes.checked(runtime, "softmax", [source], target)
        return runtimes.reduced(call, job, source, axes, None, beta or View.of(1, F32))
    real, rule = values(results.unrounded(source)), float_rule(rounding)
    real = real.then(real.expr * e.variable("beta", beta.dtype), {"beta": beta}) if beta else real
    job.check_room(source.shape, real.expr.dtype)
    peak = Fold("peak", e.at_least, real.expr)
    total = Fold("total", e.add, e.exp(real.expr - peak.result))
    # The largest share is that of the peak, whose power is 1.
    share, largest = real.then(total.expr / total.result), e.divide(1, total.result)
    return rows.scaled(job, share, axes, (peak, total), target or rules.inexact([source]), largest, rule)


@traceable
def layer_norm(
    x: ArrayLike,
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    qtype: QTypeLike | None = None,
) -> Result:
    """Computes ``(x - mean) / sqrt(variance + eps) * weight + bias`` in float32.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    normalized_shape
        The shape of the last axes, over which the statistics are taken.
    weight, bias
        Arrays of that shape.
    eps
        What keeps the divisor from zero.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.

    Examples
    --------
    >>> qa.nn.layer_norm(qa.quantize([1, 3]), 2).dequantize().round(3)
    array([-1.,  1.], dtype=float32)
    """
    return _normalized("layer_norm", operand("x", x), normalized_shape, weight, bias, eps, qtype)


@traceable
def rms_norm(
    x: ArrayLike,
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    qtype: QTypeLike | None = None,
) -> Result:
    """Computes ``x / sqrt(mean(x * x) + eps) * weight`` in float32.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    normalized_shape
        The shape of the last axes, over which the statistics are taken.
    weight
        An array of that shape.
    eps
        By default float32's epsilon, or float64's for a float64 ndarray.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.

    Examples
    --------
    >>> qa.nn.rms_norm(qa.quantize([4, -4]), 2).dequantize().round(3)
    array([ 1., -1.], dtype=float32)
    """
    source = operand("x", x)
    eps = float(np.finfo(float_type(source)).eps) if eps is None else eps
    return _normalized("rms_norm", source, normalized_shape, weight, None, eps, qtype)


def _normalized(op: str, source: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float, qtype: Any) -> Any:
    inner = checks.shape_of(normalized_shape)
    if not inner or source.shape[-len(inner) :] != inner:
        raise ValueError(f"normalized_shape {inner} must be the last axes of x of shape {source.shape}")
    if not is_number(eps) or not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a number, 0 or more; got {eps!r}")
    affine = [None if value is None else operand(name, value, F32) for name, value in zip(_AFFINE, (weight, bias))]
    small = View.of(eps, float_type(source))
    return delivered(planned(_norm, op, source, *affine, inner, small, named(qtype)), qtype)


def _norm(
    op: str, source: Tensor, weight: Tensor | None, bias: Tensor | None, inner: Shape, eps: View, qtype: Any
) -> Tensor:
    affine = {name: values(value, name) for name, value in zip(_AFFINE, (weight, bias)) if value is not None}
    for name, formula in affine.items():
        if formula.shape != inner:
            raise ValueError(f"{name} must have the normalized_shape {inner}; got {formula.shape}")
    target, job = qtype and resolve(qtype, source.shape), Job.on(op, [source])
    job.check_room(source.shape, source.codes.dtype)

    real, axes = values(results.unrounded(source)), tuple(range(len(source.shape) - len(inner), len(source.shape)))
    dtype = real.expr.dtype
    count, small = (e.variable(name, dtype) for name in ("count", "eps"))
    folds = [Fold("total", e.add, real.expr)] * (op == "layer_norm")
    centred = real.expr - folds[0].result / count if folds else real.expr
    folds.append(Fold("squares", e.add, centred * centred))
    numbers = {"count": View.of(math.prod(inner), dtype), "eps": eps}
    result = real.then(centred / e.sqrt(folds[-1].result / count + small), numbers)
    for name, formula in affine.items():
        combine = e.multiply if name == "weight" else e.add
        result = result.then(combine(result.expr, formula.expr.to(dtype)), formula.inputs)
    return rows.scaled(job, result, axes, tuple(folds), target or rules.inexact([source]))


def dim_of(dim: Any, axis: Any, ndim: int) -> int:
    """PyTorch's name and NumPy's are both taken."""
    if dim is not None and axis is not None:
        raise TypeError("dim and axis are the same thing; give one of them")
    return checks.axis_of(-1 if axis is None else axis, ndim) if dim is None else checks.axis_of(dim, ndim, "dim")
