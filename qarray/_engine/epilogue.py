"""What follows the sums of a product or convolution: bias, activation and the result's grid."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._base.checks import Array, Shape
from .._formats import integers
from .._formats.table import INT32
from .._ir import expr as e
from .._ir.expr import F32, I32, I64
from .._ir.fixedpoint import INT32_MAX, INT32_MIN
from .._ir.view import View
from . import results
from .grid import Fit, Grid
from .job import Formula, Job, Operand, Sums, plain, values
from .results import Target
from .tensor import Tensor

Bounds = tuple[float, float]
RELU = (0.0, math.inf)


class Epilogue(NamedTuple):
    """`bias` broadcasts to the result, and `bounds` clamp it. With no `target`, the result is int32."""

    bias: Operand | None = None
    bounds: Bounds | None = None
    target: Target | None = None
    rule: str = "half_even"


def accumulators(sums: Sums, shape: Shape) -> Formula:
    if sums.product.depth == 0:
        return plain(View.of(0, I32), "acc")._replace(shape=shape)
    return Formula(sums.product.acc, {}, shape, sums)


def finish(job: Job, acc: Formula, a_scale: View, b_scale: View, how: Epilogue) -> Tensor:
    """The result for accumulators that stand for `acc * a_scale * b_scale`. The scales broadcast to it."""
    grid = _accumulator_grid(a_scale, b_scale, len(acc.shape))
    if grid is None:
        real = acc.expr.to(F32) * e.variable("a_scale", F32) * e.variable("b_scale", F32)
        return rounded(job, activated(acc.then(real, {"a_scale": a_scale, "b_scale": b_scale}), how), how)
    bias = _whole_steps(how.bias, grid.scale, how.rule in integers.INTEGER_RULES)
    if bias is not None:
        acc, total = _within_int32(job, acc, bias)
        if total is not None:
            return _from_integers(job, total, grid, how._replace(bias=None))
    return rounded(job, activated(_real(acc, grid), how), how, grid.blocks)


def activated(real: Formula, how: Epilogue) -> Formula:
    """The bias and the activation, in floating point."""
    if how.bias is not None:
        bias = values(how.bias, "bias")
        real = real.then(real.expr + bias.expr.to(real.expr.dtype), bias.inputs)
    if how.bounds is not None:
        low, high = (plain(View.of(bound, real.expr.dtype), name) for bound, name in zip(how.bounds, ("low", "high")))
        real = real.then(e.minimum(e.maximum(real.expr, low.expr), high.expr), {**low.inputs, **high.inputs})
    return real


def plain_result(job: Job, real: Formula, how: Epilogue) -> Operand:
    job = job.part("epilogue")
    return job.dense(real) if how.target is None else rounded(job, real, how)


def rounded(job: Job, real: Formula, how: Epilogue, blocks: Shape = ()) -> Tensor:
    wide = Fit.usual(INT32, blocks)
    if how.target is None:
        return results.quantize(job, real, wide)
    if how.rule in integers.INTEGER_RULES:
        return results.requantize(job, results.quantize(job, real, wide), how.target, how.rule)
    return results.quantize(job, real, how.target, how.rule)


def _real(acc: Formula, grid: Grid) -> Formula:
    return acc.then(acc.expr.to(F32) * e.variable("acc_scale", F32), {"acc_scale": grid.scale})


def _accumulator_grid(a_scale: View, b_scale: View, ndim: int) -> Grid | None:
    """The grid of scale `a_scale * b_scale`, unless they vary along different axes or float32 cannot hold it."""
    if math.prod(np.broadcast_shapes(a_scale.shape, b_scale.shape)) not in (a_scale.size, b_scale.size):
        return None
    with np.errstate(over="ignore", under="ignore"):
        scale = np.array(a_scale.read() * b_scale.read(), ndmin=ndim)
    if not ((scale >= integers.TINY) & (scale < np.inf)).all():
        return None
    return Grid.of(INT32, scale, 0, tuple(int(n != 1) for n in scale.shape))


def _whole_steps(bias: Operand | None, scale: View, rounds: bool) -> Array | None:
    """The bias in steps of the accumulators, if it is a whole number of them or `rounds`."""
    if bias is None:
        return np.zeros((), np.int64)
    scales = scale.read()
    if isinstance(bias, Tensor):
        inputs = {name: view.read() for name, view in values(bias).inputs.items()}
        counted = inputs["x"].astype(np.int64) - inputs.get("x_offset", 0)
        if (inputs["x_scale"] == scales).all():
            return counted
        real = counted.astype(np.float32) * inputs["x_scale"]
    else:
        real = bias.read()
    with np.errstate(all="ignore"):
        whole = np.rint(real / scales.astype(np.float64))
        on_grid = rounds or (whole.astype(np.float32) * scales == real).all()
        return whole.astype(np.int64) if on_grid and (abs(whole) <= 2**32).all() else None


def _within_int32(job: Job, acc: Formula, bias: Array) -> tuple[Formula, Formula | None]:
    """The accumulators, computed if they had to be looked at, and their int32 total with the bias if that fits."""
    reach = int(abs(bias).max(initial=0))
    depth = acc.sums.product.depth if acc.sums else 0
    addend = e.variable("bias", I32)
    if acc.expr.dtype == I32 and depth * 255 * 255 + reach <= INT32_MAX:
        return acc, acc.then(acc.expr + addend, {"bias": View.of(bias, I32)}) if reach else acc
    acc = plain(job.compute(acc), "acc")
    total = acc.then(acc.expr.to(I64) + e.variable("bias", I64), {"bias": View.of(bias)})
    beyond = total.then(((total.expr < INT32_MIN) | (total.expr > INT32_MAX)).to(I32))
    outside = job.part("range").folded(beyond, tuple(range(len(acc.shape))), e.at_least)
    return acc, None if outside.read().item() > 0 else total.then(total.expr.to(I32))


def _from_integers(job: Job, acc: Formula, grid: Grid, how: Epilogue) -> Tensor:
    if how.bounds == RELU:
        acc, how = acc.then(e.at_least(acc.expr, 0)), how._replace(bounds=None)
    if how.target is None or isinstance(how.target, Fit):
        if how.bounds is not None:
            return rounded(job, activated(_real(acc, grid), how), how, grid.blocks)
        exact = Tensor(job.compute(acc), grid)
        return exact if how.target is None else results.requantize(job.part("requantize"), exact, how.target, how.rule)
    out = results.destination(job, how.target, acc.shape, acc.order)
    codes = results.output_stage(acc, grid.scale, out, how.rule)
    if how.bounds is not None:
        # Rounding never changes the order of values, so clamping codes is clamping before it.
        rule = how.rule if how.rule in integers.FLOAT_RULES else "half_away"
        limits = [integers.encode(e.variable(name, F32), out.grid.form("out"), rule) for name in ("low", "high")]
        bounds = {name: View.of(bound, F32) for name, bound in zip(("low", "high"), how.bounds)}
        codes = codes.then(e.clamp(codes.expr, *limits), bounds)
    job.store(codes, out.codes)
    return out
