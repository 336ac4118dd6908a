"""NumPy's functions that are a formula in neighbouring elements, or a few lines over other functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._array import QArray, delivered, is_number, is_quantized, operand
from .._array.handlers import ON_DEVICE, Handler, handles, handles_each, holds_nan, into, is_float32, is_real
from .._base import checks
from .._base.checks import Shape
from .._engine import conversion, results, rules, scans
from .._engine.job import Formula, Job, kept, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I32, Expr
from .._ir.operations import Operation
from .._ir.primitives import Fold
from .._ir.view import View
from .elementwise import evaluate

_MOST_TAPS = 32
_LARGEST = float(np.finfo(np.float32).max)


def _is_float32(x: Any) -> bool:
    """An array, inside a compiled function or not."""
    return isinstance(x, (QArray, np.ndarray)) and is_real(x) and x.dtype == F32 and x.ndim > 0 and x.size > 0


def _along(a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return a[(*[slice(None)] * axis, slice(start, stop))]


@handles_each(ON_DEVICE, "cumsum nancumsum")
def _cumsum(function: Handler, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    if not (isinstance(a, QArray) and _is_float32(a) and is_float32(dtype)):
        return NotImplemented
    a, axis = (a.ravel(), 0) if axis is None else (a, checks.axis_of(axis, a.ndim))
    return into(out, delivered(planned(scans.running_sums, a._tensor, axis, function is np.nancumsum)))


@handles(ON_DEVICE, "cumulative_sum")
def _cumulative_sum(x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _cumsum(np.cumsum, x, axis, dtype, out) if axis is not None or np.ndim(x) == 1 else NotImplemented


@handles(ON_DEVICE, "diff")
def _diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    if not isinstance(a, QArray) or not a.ndim or a.dtype == bool or checks.integer("n", n) < 0:
        return NotImplemented
    axis = checks.axis_of(axis, a.ndim)
    for _ in range(min(n, a.shape[axis])):
        a = _along(a, axis, 1, None) - _along(a, axis, None, -1)
    return a


@handles(ON_DEVICE, "ediff1d")
def _ediff1d(ary: Any) -> Any:
    return _diff(ary.ravel())


@handles(ON_DEVICE, "gradient", passes="f")
def _gradient(f: Any, /, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    """With even spacing."""
    if (
        not (isinstance(f, QArray) and _is_float32(f))
        or edge_order != 1
        or not all(type(x) in (int, float) for x in varargs)
    ):
        return NotImplemented
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(varargs) not in (0, 1, len(axes)) or min([f.shape[i] for i in axes], default=0) < 2:
        return NotImplemented
    spacings = (varargs or (1.0,)) * (len(axes) if len(varargs) < 2 else 1)
    found = [
        planned(_slopes, f._tensor, i, *[operand("spacing", k * x) for k in (1, 2)]) for i, x in zip(axes, spacings)
    ]
    return tuple(map(delivered, found)) if len(found) > 1 else delivered(found[0])


def _slopes(x: Tensor, axis: int, one: Tensor, two: Tensor) -> Tensor:
    job, n, x = Job.on("gradient", [x]), x.shape[axis], results.unrounded(x).unblocked([axis])
    out = job.allocate(x.shape, F32)
    for start, stop, before, after in ((0, 1, 0, 1), (1, n - 1, 1, 1), (n - 1, n, 1, 0)):
        low, high = (
            values(x.sliced(axis, start - before, stop - before), "low"),
            values(x.sliced(axis, start + after, stop + after), "high"),
        )
        step = values(two if before and after else one, "step")
        job.store(
            high.then((high.expr - low.expr) / step.expr, {**low.inputs, **step.inputs}), out.sliced(axis, start, stop)
        )
    return rules.of_floats(job, out, [x])


@handles_each(ON_DEVICE, "convolve correlate")
def _convolve(function: Handler, a: Any, v: Any, mode: Any = None) -> Any:
    """With a short second operand."""
    mode = ("full" if function is np.convolve else "valid") if mode is None else mode
    if not (_is_float32(a) and _is_float32(v) and a.ndim == v.ndim == 1) or len(v) > min(_MOST_TAPS, len(a)):
        return NotImplemented
    if mode not in ("full", "same", "valid"):
        return NotImplemented
    before = {"full": len(v) - 1, "same": len(v) // 2, "valid": 0}[mode]
    after, taps = (len(v) - 1) // 2 if mode == "same" else before, v[::-1] if function is np.convolve else v
    return delivered(planned(_correlated, operand("a", a), operand("v", taps), before, after))


def _correlated(x: Tensor, v: Tensor, before: int, after: int) -> Tensor:
    """Each result near an end has the terms that exist, so that no zero meets an infinite tap."""
    job, (n,), (k,), given = Job.on("correlate", [x, v]), x.shape, v.shape, [x, v]
    taps, x = conversion.dequantized(v), results.unrounded(x)
    x = Tensor.plain(conversion.dequantized(x)) if x.varying else x
    out, whole = job.allocate((before + n - k + 1 + after,), F32), n - k + 1
    parts = [values(x.sliced(0, i, i + whole), f"x{i}") for i in range(k)]
    inputs = {name: view for part in parts for name, view in part.inputs.items()} | {
        f"tap{i}": taps.indexed([i]) for i in range(k)
    }
    total = functools.reduce(e.add, [part.expr * e.variable(f"tap{i}", F32) for i, part in enumerate(parts)])
    job.store(Formula(total, inputs, (whole,)), out.sliced(0, before, before + whole))
    for first, count, at in ((-before, before, 0), (whole, after, before + whole)):
        if count:
            low, high = max(first, 0), min(first + count + k - 1, n)
            near, place = (
                values(x.sliced(0, low, high)),
                View.counting((count, high - low), (-1, 1))._replace(start=low - first),
            )
            index = e.variable("place", e.I64)
            term = near.expr * e.lookup("taps", F32, e.clamp(index, 0, k - 1))
            fold = Fold("sum", e.add, e.select((index > -1) & (index < k), term, 0))
            terms = near.then(fold.expr, {"place": place, "taps": taps._replace(shape=(), strides=())})._replace(
                shape=place.shape
            )
            job.fold(terms, (1,), (fold,), (fold.result,), (out.sliced(0, at, at + count).reshape((count, 1)),))
    return rules.of_floats(job, out, given) if not any(x.format.is_plain for x in given) else Tensor.plain(out)


def _is_close(x: Expr, y: Expr, rtol: Expr, atol: Expr) -> Expr:
    apart, allowed = abs(x - y), atol + rtol * abs(y)
    return (((apart < allowed) | e.equal(apart, allowed)) & (abs(y) < math.inf)) | e.equal(x, y)


def _or_both_nan(formula: Any) -> Any:
    return lambda x, y, *more: formula(x, y, *more) | (e.not_equal(x, x) & e.not_equal(y, y))


# By `equal_nan`.
_CLOSE = Operation("isclose", _is_close), Operation("isclose", _or_both_nan(_is_close))
_EQUAL = Operation("equal", e.equal), Operation("equal", _or_both_nan(e.equal))


def _are_comparable(*operands: Any) -> bool:
    return any(map(is_quantized, operands[:2])) and all(_is_float32(x) or type(x) in (int, float) for x in operands)


@handles_each(ON_DEVICE, "isclose allclose")
def _close(function: Handler, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    if not _are_comparable(a, b, rtol, atol) or not all(is_number(x) and math.isfinite(x) for x in (rtol, atol)):
        return NotImplemented
    given = {"a": a, "b": b, "rtol": rtol, "atol": atol}
    return (evaluate if function is np.isclose else _everywhere)(_CLOSE[bool(equal_nan)], given)


@handles_each(ON_DEVICE, "array_equal array_equiv")
def _equal(function: Handler, a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    if not _are_comparable(a1, a2) or np.shape(a1) != np.shape(a2):
        return NotImplemented
    return _everywhere(_EQUAL[bool(equal_nan)], {"a1": a1, "a2": a2})


def _everywhere(operation: Operation, given: dict[str, Any]) -> Any:
    if graph.active.get():  # the result is Python's bool
        return NotImplemented
    tensors = [operand(name, x) for name, x in given.items()]
    shape = checks.broadcast(**{name: x.shape for name, x in zip(given, tensors)})
    return not planned(_any_false, operation, shape, *tensors).read().item()


def _formula(formula: Any, shape: Shape, tensors: tuple[Tensor, ...]) -> Formula:
    parts = [values(results.unrounded(x), f"x{i}") for i, x in enumerate(tensors)]
    inputs = {name: view for part in parts for name, view in part.inputs.items()}
    return Formula(formula(*[part.expr for part in parts]), inputs, shape)


def _any_false(operation: Operation, shape: Shape, *tensors: Tensor) -> View:
    holds = _formula(operation.formula, shape, tensors)
    return Job.on(operation.name, tensors).folded(
        holds.then((~holds.expr).to(I32)), tuple(range(len(shape))), e.at_least
    )


@handles(ON_DEVICE, "average")
def _average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    if returned or not _is_float32(a):
        return NotImplemented
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims is True)
    if not _is_float32(weights) or graph.active.get():
        return NotImplemented
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[axes[0]],) or len(axes) > 1:
            return NotImplemented
        weights = weights[(..., *[None] * (a.ndim - 1 - axes[0]))]
    total, weight = planned(_weighted, tuple(sorted(axes)), operand("a", a), operand("weights", weights)).read()
    if not weight.all():
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total / weight if keepdims is True else (total / weight).squeeze(axes)[()]


def _weighted(axes: Shape, a: Tensor, weights: Tensor) -> View:
    job, terms = Job.on("average", [a, weights]), _formula(e.multiply, a.shape, (a, weights))
    folds = Fold("total", e.add, terms.expr), Fold("weight", e.add, terms.expr.args[1])
    out = job.allocate((2, *(shape := kept(a.shape, axes))), F32)
    job.fold(
        terms, axes, folds, tuple(x.result for x in folds), tuple(out.indexed([i, *map(range, shape)]) for i in (0, 1))
    )
    return out


_NAN_TO_NUM = Operation(
    "nan_to_num",
    lambda x, nan, high, low: e.select(abs(x) < math.inf, x, e.select(x > 0, high, e.select(x < 0, low, nan))),
)


@handles(ON_DEVICE, "nan_to_num")
def _nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    ends = {
        "nan": nan,
        "posinf": _LARGEST if posinf is None else posinf,
        "neginf": -_LARGEST if neginf is None else neginf,
    }
    if copy is not True or not is_quantized(x) or not all(map(is_number, ends.values())):
        return NotImplemented
    return evaluate(_NAN_TO_NUM, {"x": x} | ends, "float32" if holds_nan(x) and x._tensor.format.is_float else None)


@handles_each(ON_DEVICE, "isposinf isneginf")
def _is_infinity(function: Handler, x: Any, out: Any = None) -> Any:
    return (
        np.equal(x, math.inf if function is np.isposinf else -math.inf, out=out) if is_quantized(x) else NotImplemented
    )


@handles(ON_DEVICE, "fix")
def _fix(x: Any, out: Any = None) -> Any:
    return np.trunc(x, out=out) if is_quantized(x) else NotImplemented


@handles_each(ON_DEVICE, "nonzero flatnonzero argwhere")
def _nonzero(function: Handler, a: Any) -> Any:
    """NumPy finds the true elements of a mask several times faster than the floats that are not zero."""
    return function(a != 0) if a.ndim and not graph.active.get() else NotImplemented


@handles(ON_DEVICE, "linalg.matrix_norm")
def _matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims) if ord == "fro" and x.ndim > 1 else NotImplemented
