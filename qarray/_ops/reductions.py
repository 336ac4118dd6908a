"""NumPy's reductions. Where a format holds no NaN, the functions that skip it are the ordinary ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._array import QArray, wrap
from .._array.handlers import ON_DEVICE, Handler, all_quantized, handles, handles_each, holds_nan, into, is_float32
from .._base import notices
from .._base.checks import Shape
from .._engine import reductions, results
from .._engine.grid import Grid
from .._engine.job import Job, plain, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._formats.table import FLOAT32
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I32
from .._ir.recording import Untraceable
from .._ir.view import View
from . import ndarrays

Result = Tensor | View


# What NumPy does with no elements, and with elements of other types than float32.
_TAKE_NOTHING, _ARITHMETIC = ("sum", "any", "all", "count_nonzero"), ("sum", "mean", "var", "std", "norm")


def _computed(x: Tensor, name: str, axes: Shape, compute: Handler, details: tuple[Any, ...]) -> Result:
    return compute(Job.on(name, [x]), x if compute is _picked else results.unrounded(x), axes, *details)


def _reduce(
    name: str, a: Any, axis: Any, out: Any, keepdims: Any, others: dict[str, Any], compute: Handler, *details: Any
) -> Any:
    """`compute(job, tensor, axes, *details)` is planned, so it is a function that depends on nothing else.

    Empty reductions, `initial` and `where` are left to NumPy, with its warnings and errors.
    """
    is_compiled, dtype = bool(graph.recorder()), others.get("dtype")
    if not all_quantized(a) or others.get("where", True) is not True or not isinstance(keepdims, (int, np.bool_)):
        return NotImplemented
    if not ((a.size or name in _TAKE_NOTHING) if is_compiled else a.size and a.ndim and is_float32(dtype)):
        return NotImplemented
    if is_compiled and name.removeprefix("nan") in _ARITHMETIC and (a.dtype != F32 or not is_float32(dtype)):
        dtype = (np.sum if name.endswith("sum") else np.mean)(np.ones(1, a.dtype), dtype=dtype).dtype
        if name.startswith("nan") or dtype.kind == "b" or (dtype.kind != "f" and name != "sum"):
            return NotImplemented
        a = ndarrays.cast(a, e.computed_dtype(graph.recorder().checked(dtype)))
    elif is_compiled and name.startswith("arg") and a.dtype == bool:
        a = ndarrays.cast(a, I32)
    axes = tuple(sorted(normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)))
    found = planned(_computed, a._tensor, name, axes, compute, details)
    result: Any = (
        wrap(found) if isinstance(found, Tensor) else wrap(Tensor.plain(found)) if graph.active.get() else found.read()
    )
    if is_compiled and dtype is not None:
        result = ndarrays.cast(result, dtype, copy=False)
    if not keepdims:
        result = result[tuple(0 if i in axes else slice(None) for i in range(a.ndim))]
    return into(out, result)


@handles(ON_DEVICE, "sum", passes="where")
def _sum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, **others: Any) -> Any:
    return _reduce("sum", a, axis, out, keepdims, others | {"dtype": dtype}, reductions.total)


@handles(ON_DEVICE, "mean", passes="where")
def _mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, **others: Any) -> Any:
    return _reduce("mean", a, axis, out, keepdims, others | {"dtype": dtype}, reductions.mean)


@handles_each(ON_DEVICE, "var std", passes="where")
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


@handles_each(ON_DEVICE, "max amax min amin", passes="where")
def _extreme(function: Handler, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, **others: Any) -> Any:
    name = function.__name__[-3:]
    return _reduce(name, a, axis, out, keepdims, others, _picked, name == "max", keepdims)


def _picked(job: Job, x: Tensor, axes: Shape, largest: bool, keepdims: bool, skips: bool = False) -> Result:
    found = reductions.extreme(job, x, axes, largest, skips)
    if len(axes) == len(x.shape) and not keepdims:
        return found.codes if found.format.is_plain else job.dense(values(found))
    return Tensor(found.codes, Grid.unit(FLOAT32)) if found.format.is_plain and not x.format.is_plain else found


@handles_each(ON_DEVICE, "trace linalg.trace", passes="a x offset axis1 axis2 dtype")
def _trace(function: Handler, a: Any, /, *args: Any, **options: Any) -> Any:
    axes = {"axis1": -2, "axis2": -1} if function is np.linalg.trace else {}
    given = axes | dict(zip(("offset", "axis1", "axis2", "dtype"), args)) | options
    dtype = given.pop("dtype", None)
    return _sum(np.diagonal(a, **given), -1, dtype) if all_quantized(a) else NotImplemented


@handles(ON_DEVICE, "ptp")
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return _reduce("ptp", a, axis, out, keepdims, {}, _span)


def _span(job: Job, x: Tensor, axes: Shape) -> View:
    high, low = (values(reductions.extreme(job, x, axes, name == "high"), name) for name in ("high", "low"))
    return job.compute(high.then(high.expr - low.expr, low.inputs), x.codes.dtype if x.format.is_plain else F32)


@handles_each(ON_DEVICE, "argmax argmin")
def _position(function: Handler, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    name = function.__name__
    if isinstance(axis, tuple) or np.size(a) > 2**32:
        return NotImplemented
    return _reduce(name, a, axis, out, keepdims, {}, reductions.position, name == "argmax")


@handles(ON_DEVICE, "count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _reduce("count_nonzero", a, axis, None, keepdims, {}, reductions.nonzero)


@handles_each(ON_DEVICE, "any all", passes="where")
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


_SUMMING, _NO_NUMBER = ("axis", "dtype", "out", "keepdims"), "All-NaN slice encountered"
_SPREAD = reductions.variance, ("axis", "dtype", "out", "ddof", "keepdims"), "Degrees of freedom <= 0 for slice."
# What computes each, its parameters, and NumPy's words for a slice that has too few numbers.
_SKIPPING: dict[str, tuple[Handler, tuple[str, ...], str]] = {
    "sum": (reductions.total, _SUMMING, ""),
    "mean": (reductions.mean, _SUMMING, "Mean of empty slice"),
    "var": _SPREAD,
    "std": _SPREAD,
    "max": (_picked, ("axis", "out", "keepdims"), _NO_NUMBER),
    "min": (_picked, ("axis", "out", "keepdims"), _NO_NUMBER),
    "argmax": (reductions.position, ("axis", "out"), _NO_NUMBER),
    "argmin": (reductions.position, ("axis", "out"), _NO_NUMBER),
}


@handles_each(
    ON_DEVICE, "nansum nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin", "axis dtype out ddof keepdims where"
)
def _skipping_nan(function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    """With NumPy's warning, or error, where nothing is left."""
    name = function.__name__.removeprefix("nan")
    if not holds_nan(a):
        return ON_DEVICE[getattr(np, name)](a, *args, **kwargs)
    compute, parameters, complaint = _SKIPPING[name]
    given = dict(zip(parameters, args)) | kwargs
    axis, out, keepdims = given.pop("axis", None), given.pop("out", None), given.pop("keepdims", False)
    is_position = compute is reductions.position
    if len(args) > len(parameters) or (is_position and (isinstance(axis, tuple) or a.size > 2**32)):
        return NotImplemented
    details: tuple[Any, ...] = ()
    if compute is reductions.variance:
        details = given.pop("ddof", 0), name == "std"
    elif name.endswith(("max", "min")):
        details = (name.endswith("max"), keepdims)[: 2 - is_position]
    result = _reduce(f"nan{name}", a, axis, None, keepdims, given, compute, *details, True)
    if result is not NotImplemented and graph.recorder():
        if is_position:
            found = plain(result._tensor.codes)
            Job.on("check", [result._tensor]).require(found.then(found.expr < 0), ValueError(complaint))
    elif result is not NotImplemented and complaint:
        if graph.active.get():
            raise Untraceable("a warning that depends on values")
        if is_position and np.any(result < 0):
            raise ValueError(complaint)
        # Infinities also give NaN, and only a float storage holds those.
        least = details[0] if compute is reductions.variance else 0
        if np.isnan(result).any() and (a.missing is not None or np.any(np.count_nonzero(a == a, axis) <= least)):
            notices.warn(complaint, RuntimeWarning)
    return into(out, result)
