"""`quantize` and `requantize`: which fit finds the grid, and which rounding the codes."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from .._base import checks
from .._formats.format import INTEGER_RULES, RULES, float_rule, rule_among
from .._formats.qtype import QType
from .._interop.runtimes.method import Runtime
from .._interop.runtimes.table import runtime_for
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I32, I64, DType
from .._ir.losses import RANGE, Check
from .._ir.view import View
from . import clipping, decisions, feedback, fitting, least_squares, results, runtimes
from .clipping import Method
from .grid import Fit, Grid, Wanted, parameter_shape, resolve, wanted
from .job import Job, order_of, plain, values
from .planning import planned
from .tensor import Tensor

_INFINITY = np.float32(math.inf).tobytes()


def dequantized(x: Tensor) -> View:
    """An ndarray's elements keep their type."""
    return Job.on("dequantize", [x]).compute(values(results.unrounded(x)), x.codes.dtype if x.format.is_plain else F32)


def cast(x: Tensor, dtype: DType) -> View:
    real = values(results.unrounded(x))._replace(order=order_of([x], x.shape))
    return Job.on("astype", [x]).compute(real.then(real.expr.to(e.computed_dtype(dtype))), dtype)


def copied(x: Tensor, keeps_order: bool = False) -> Tensor:
    job, source = Job.on("copy", [x]), results.unrounded(x)
    codes = job.compute(plain(x.codes)._replace(order=order_of([x], x.shape) if keeps_order else None), x.codes.dtype)
    return Tensor(codes, x.grid) if source is x else results.shadowed(job, values(source), Tensor(codes, x.grid))


def converted(op: str, source: Tensor, qtype: Any, method: Method, rounding: str) -> Tensor:
    target = wanted(qtype)
    if (runtime := runtime_for(rounding)) is not None:
        return planned(_by_runtime, runtime, source, target)
    if not isinstance(target, QType) or target.scale is not None:
        return planned(_converted, op, source, target, method, rounding)
    if method is not clipping.MINMAX or target._scheme is not None:
        is_table = method.name == "mse" and not target._storage.is_uniform
        is_open = method.name == "minmax" and target._scheme is not None and target._scheme.step is None
        if method.name == "search" or is_table or is_open:
            job, rule = Job.on(op, [source]), float_rule(rounding)
            return results.quantize(job, values(source), _searched(job, source, target), rule)
    result = planned(_converted, op, source, target, method, rounding)
    if (source.format.keeps_nan or target._scales != F32) and _is_infinite(result.grid.scale):
        _refuse(source, target)
    return result


def exactly(whole: View, qtype: QType, rounding: Any, is_symmetric: bool, needs_zero: bool) -> Tensor | None:
    """Integers at a scale of 1, if the storage has a code for each."""
    target = resolve(qtype, whole.shape)
    if (
        not (isinstance(target, Fit) and target.storage.is_uniform and whole.size)
        or target.scheme
        or runtime_for(rounding)
    ):
        return None
    float_rule(rounding)
    offset, intercept = graph.on_host(
        decisions.place_of_integers, whole, target.storage, target.symmetric, remembers=False
    )
    if (
        offset is None
        or (is_symmetric and offset != target.storage.middle)
        or (intercept and (needs_zero or is_symmetric))
    ):
        return None
    storage = target.storage.with_flags(has_intercept=True) if intercept else target.storage
    grid = Grid.of(
        storage, np.ones(parameter_shape(target.blocks, whole.shape)), offset, target.blocks, intercept, target.scales
    )
    return Tensor(planned(_moved, whole, View.of(offset - intercept, I64), storage.dtype), grid)


def _moved(whole: View, shift: View, dtype: DType) -> View:
    codes = plain(whole).then(plain(whole).expr.to(I64) + e.variable("shift", I64), {"shift": shift})
    return Job.on("quantize", [whole]).compute(codes.then(codes.expr.to(I32)), dtype)


def _by_runtime(runtime: Runtime, source: Tensor, qtype: Wanted) -> Tensor:
    op = "quantize" if source.format.is_plain or source.format.is_float else "requantize"
    return runtimes.elementwise(runtimes.checked(runtime, op, [source], resolve(qtype, source.shape)), source.shape)


def for_inputs(source: Tensor, qtype: QType, method: Method, rounding: str, inputs: Any, axis: Any) -> Tensor:
    """Weights whose products with those inputs have the least error."""
    if graph.active.get() is not None:
        raise TypeError("quantize with inputs works on the host; call it outside the compiled function")
    rule, target, job = float_rule(rounding), resolve(qtype, source.shape), Job.on("quantize", [source])
    if target.storage.is_float:
        raise ValueError(f"{target.storage.name} holds values as they are, so inputs cannot help it")
    moments = feedback.second_moments(inputs, full=method.name == "gptq")
    axis = feedback.summed_axis(source.shape, target.blocks, len(moments), axis)
    if isinstance(target, Fit):
        weights = np.expand_dims(moments if moments.ndim == 1 else np.diagonal(moments), 1 - axis)
        target = _searched(job, source, qtype, View.of(weights, F32))
    if method.name == "search" or 0 in source.shape:
        return results.quantize(job, values(source), target, rule)
    codes = feedback.rounded(planned(dequantized, source).read(), target, axis, moments, rule)
    return Tensor(View.of(codes, target.storage.dtype), target)


def _searched(job: Job, source: Tensor, qtype: QType, weights: View | None = None) -> Grid:
    """No plan is kept, so that progress can be shown."""
    target = resolve(qtype, source.shape)
    assert isinstance(target, Fit)
    grid = least_squares.fit(job, values(source), least_squares.with_signs(target), True, weights)
    if _is_infinite(grid.scale):
        _refuse(source, qtype)
    return grid


def _is_infinite(scale: View) -> bool:
    """As a value that cannot be held makes a fitted scale. A product will want the same copy of a single one."""
    if not graph.can_wait():
        if scale.size:
            error = ValueError("cannot fit a scale to x: it holds NaN or an infinity")
            Job.on("check", [scale]).require(plain(scale).then(~(abs(plain(scale).expr) < math.inf)), error)
        return False
    if scale.shape or scale.dtype != F32:
        return bool(abs(scale.read()).max(initial=0) == math.inf)
    return scale.buffer.content() == _INFINITY


def _refuse(source: Tensor, qtype: QType) -> NoReturn:
    checks.finite("x", planned(dequantized, source).read(), qtype._storage.keeps_nan)
    raise ValueError(f"cannot fit a scale to x: its range is too wide for {qtype.scale_dtype}")


def _converted(op: str, source: Tensor, qtype: Wanted, method: Method, rounding: str) -> Tensor:
    rule = rule_among(RULES, rounding) if source.format.is_affine else float_rule(rounding)
    target, job = resolve(qtype, source.shape), Job.on(op, [source])
    job.check_room(source.shape, target.storage.dtype)
    if isinstance(target, Grid) and target.storage.holds_sums:  # int32 is never meant to saturate
        job = job._replace(check=Check(RANGE))
    source = source if rule in INTEGER_RULES else results.unrounded(source)
    if isinstance(target, Fit) and method.name != "minmax":
        low, high = graph.on_host(clipping.range_of, job.dense(values(source)), target, method, remembers=False)
        target = fitting.from_range(job, low, high, target)
    elif isinstance(target, Fit) and target.scheme:
        return results.by_scheme(job, values(source), target, None)
    elif isinstance(target, Fit) and (source.format.keeps_nan or target.scales != F32):
        target = fitting.fit(job, values(source), target, strict=True)
    return results.requantize(job, source, target, rule)
