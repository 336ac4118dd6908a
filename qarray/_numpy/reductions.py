"""NumPy's reductions. Integer codes hold no NaN, so for them the functions that skip it are the ordinary ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._array import QArray, wrap
from .._base.checks import Shape
from .._engine import reductions, results
from .._engine.job import Job, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir.view import View
from .handlers import ON_DEVICE, Handler, all_quantized, handles, handles_each, holds_floats, into, is_float32

Result = Tensor | View


def _computed(x: Tensor, name: str, axes: Shape, compute: Handler, details: tuple[Any, ...]) -> Result:
    return compute(Job.on(name, [x]), x, axes, *details)


def _reduce(
    name: str, a: Any, axis: Any, out: Any, keepdims: Any, others: dict[str, Any], compute: Handler, *details: Any
) -> Any:
    """`compute(job, tensor, axes, *details)` is planned, so it is a function that depends on nothing else.

    Empty reductions, `initial` and `where` are left to NumPy, with its warnings and errors.
    """
    usual = (
        others.keys() <= {"dtype", "where"} and others.get("where", True) is True and is_float32(others.get("dtype"))
    )
    if not (usual and all_quantized(a) and a.size and a.ndim and isinstance(keepdims, (int, np.bool_))):
        return NotImplemented
    axes = tuple(sorted(normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)))
    found = planned(_computed, a._tensor, name, axes, compute, details)
    result: Any = wrap(found) if isinstance(found, Tensor) else found.read()
    if not keepdims:
        result = result[tuple(0 if i in axes else slice(None) for i in range(a.ndim))]
    return into(out, result)


@handles(ON_DEVICE, "sum")
def _sum(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *more: Any, **others: Any
) -> Any:
    return (
        NotImplemented if more else _reduce("sum", a, axis, out, keepdims, others | {"dtype": dtype}, reductions.total)
    )


@handles(ON_DEVICE, "mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, **others: Any) -> Any:
    return _reduce("mean", a, axis, out, keepdims, others | {"dtype": dtype}, reductions.mean)


@handles_each(ON_DEVICE, "var std")
def _variance(
    function: Handler,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: Any = False,
    **others: Any,
) -> Any:
    name = function.__name__
    return _reduce(name, a, axis, out, keepdims, others | {"dtype": dtype}, reductions.variance, ddof, name == "std")


@handles_each(ON_DEVICE, "max amax min amin")
def _extreme(
    function: Handler, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *more: Any, **others: Any
) -> Any:
    name = function.__name__[-3:]
    return NotImplemented if more else _reduce(name, a, axis, out, keepdims, others, _picked, name == "max", keepdims)


def _picked(job: Job, x: Tensor, axes: Shape, largest: bool, keepdims: bool) -> Result:
    found = reductions.extreme(job, x, axes, largest)
    if len(axes) == len(x.shape) and not keepdims:
        return job.dense(values(found))
    return results.as_int32(job, found) if found.format.is_plain else found


@handles(ON_DEVICE, "ptp")
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return _reduce("ptp", a, axis, out, keepdims, {}, _span)


def _span(job: Job, x: Tensor, axes: Shape) -> View:
    high, low = (values(reductions.extreme(job, x, axes, name == "high"), name) for name in ("high", "low"))
    return job.compute(high.then(high.expr - low.expr, low.inputs))


@handles_each(ON_DEVICE, "argmax argmin")
def _position(function: Handler, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    name = function.__name__
    if isinstance(axis, tuple) or np.size(a) > 2**32:
        return NotImplemented
    return _reduce(name, a, axis, out, keepdims, {}, reductions.position, name == "argmax")


@handles(ON_DEVICE, "count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _reduce("count_nonzero", a, axis, None, keepdims, {}, reductions.nonzero)


@handles_each(ON_DEVICE, "any all")
def _truth(function: Handler, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, **others: Any) -> Any:
    return _reduce(function.__name__, a, axis, out, keepdims, others, _enough_nonzero, function is np.all)


def _enough_nonzero(job: Job, x: Tensor, axes: Shape, every: bool) -> View:
    return reductions.nonzero(job, x, axes, reductions.count(x, axes) if every else 1)


@handles(ON_DEVICE, "linalg.vector_norm")
def _vector_norm(x: QArray, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    if ord not in (1, 2, math.inf):
        return NotImplemented
    return _reduce("norm", x, axis, None, keepdims, {}, reductions.norm, ord)


@handles(ON_DEVICE, "linalg.norm")
def _norm(x: QArray, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    count = x.ndim if axis is None else np.size(axis)
    if (ord is None and (axis is None or count <= 2)) or (ord == "fro" and count == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord) if count == 1 else NotImplemented


@handles_each(ON_DEVICE, "nansum nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin")
def _skipping_nan(function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    ordinary = getattr(np, function.__name__.removeprefix("nan"))
    return NotImplemented if holds_floats(a) else ON_DEVICE[ordinary](a, *args, **kwargs)
