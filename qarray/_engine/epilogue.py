"""What follows the sums of a product or convolution: bias, activation and the result's grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._base.checks import Shape
from .._formats.format import FLOAT_RULES, INTEGER_RULES, encode
from .._formats.table import INT32
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I32, I64
from .._ir.fixedpoint import INT32_MAX, INT32_MIN
from .._ir.view import View
from . import decisions, results, rules, runtimes
from .grid import Fit, Grid, usual
from .job import Formula, Job, Sums, plain, room_beside, values
from .results import Target
from .tensor import Tensor


class Clamp(NamedTuple):
    """An activation. The bounds are single float32 numbers."""

    low: View
    high: View
    is_relu: bool


class Epilogue(NamedTuple):
    """`bias` broadcasts to the result. With no `target`, that is the accumulators if int32 holds them, or a float."""

    bias: Tensor | None = None
    clamp: Clamp | None = None
    target: Target | None = None
    rule: str = "half_even"
    call: runtimes.Call | None = None  # another runtime's output stage, in place of the rule
    is_asked: bool = True  # or else the target is the result rules' choice

    def after(self, *factors: Tensor) -> Epilogue:
        """With the target of a product that is floating whatever its scales are."""
        return self if self.target else self._replace(target=rules.of_product(factors, self.bias), is_asked=False)


def accumulators(sums: Sums, shape: Shape) -> Formula:
    if sums.product.depth == 0:
        return plain(View.of(0, sums.product.acc.dtype), "acc")._replace(shape=shape)
    return Formula(sums.product.acc, {}, shape, sums)


def finish(job: Job, acc: Formula, factors: Sequence[Tensor], a_scale: View, b_scale: View, how: Epilogue) -> Tensor:
    """The result for accumulators that stand for `acc * a_scale * b_scale`. The scales broadcast to it."""
    if how.call is not None:
        return runtimes.output_stage(how.call, job, acc, a_scale, b_scale, how.bias)
    scale, rank = None, len(acc.shape)
    shapes = [(1,) * (rank - view.ndim) + view.shape for view in (a_scale, b_scale)]
    on_one_side = any(all(m in (1, n) for n, m in zip(*pair)) for pair in (shapes, shapes[::-1]))
    bias = () if how.bias is None else (how.bias.format, how.bias.codes, *how.bias.parameters)
    formats = [how.bias and how.bias.format, how.target and results.format_in(how.target)]
    is_even = not formats[0] or formats[0].is_float or (formats[0].is_uniform and not formats[0].keeps_nan)
    most = rules.most_of_sums(factors, acc.sums.product.depth if acc.sums else 0)
    is_wanted = formats[1].is_affine if formats[1] else most <= INT32_MAX
    is_known = graph.can_read(a_scale, b_scale, *bias)
    is_late = not (is_known or bias or how.target or how.clamp) and graph.can_decide(a_scale, b_scale)
    if on_one_side and is_even and is_wanted and (is_known or is_late):
        room = room_beside(acc) if how.target else INT32_MAX - most
        scale, is_whole, steps = graph.on_host(
            decisions.accumulators, a_scale, b_scale, rank, room, how.rule in INTEGER_RULES, *bias
        )
    if scale is None:
        return rounded(job, _scaled(acc, a_scale, b_scale), how)
    grid = Grid(INT32, scale, None).changed(lambda view: view, tuple(int(n != 1) for n in scale.shape))
    if is_whole and (how.target or steps is None or steps.dtype == I32):
        acc, total = _within_int32(job, acc if how.target else acc.then(acc.expr.to(I32)), steps)
        if total is not None:
            result = _from_integers(job, total, grid, how._replace(bias=None))
            # What follows then need not wait for the host to multiply the scales.
            return (
                results.shadowed(job, _scaled(plain(result.codes, "acc"), a_scale, b_scale), result)
                if is_late
                else result
            )
    return rounded(job, _real(acc, grid), how, grid.blocks)


def rounded(job: Job, real: Formula, how: Epilogue, blocks: Shape = ()) -> Tensor:
    """The bias and the activation in floating point, and then the result's grid."""
    dtype = real.expr.dtype
    if how.bias is not None:
        bias = values(how.bias, "bias")
        real = real.then(real.expr + bias.expr.to(dtype), bias.inputs)
    if how.clamp is not None:
        low, high = (e.variable(name, F32).to(dtype) for name in ("low", "high"))
        real = real.then(e.minimum(e.maximum(real.expr, low), high), {"low": how.clamp.low, "high": how.clamp.high})
    if how.target is None or not how.is_asked:
        target = how.target or rules.floating([])
        if graph.recorder() and results.format_in(target).bits == 16:
            real = plain(job.compute(real))._replace(order=real.order)  # which is too dear to compute twice
        return results.shadowed(job, real, results.quantize(job, real, target))
    if how.rule in INTEGER_RULES and not results.format_in(how.target).is_float:
        return results.requantize(job, results.quantize(job, real, usual(INT32, blocks)), how.target, how.rule)
    return results.quantize(job, real, how.target, how.rule)


def _scaled(acc: Formula, a_scale: View, b_scale: View) -> Formula:
    real = acc.expr.to(F32) * e.variable("a_scale", F32) * e.variable("b_scale", F32)
    return acc.then(real, {"a_scale": a_scale, "b_scale": b_scale})


def _real(acc: Formula, grid: Grid) -> Formula:
    return acc.then(acc.expr.to(F32) * e.variable("acc_scale", F32), {"acc_scale": grid.scale})


def _within_int32(job: Job, acc: Formula, bias: View | None) -> tuple[Formula, Formula | None]:
    """The accumulators, computed if they had to be looked at, and their int32 total with the bias if that fits."""
    if acc.expr.dtype == I32 and (bias is None or bias.dtype == I32):
        return acc, acc.then(acc.expr + e.variable("bias", I32), {"bias": bias}) if bias else acc
    if not graph.can_wait():
        return acc, None
    acc = plain(job.compute(acc), "acc")
    total = acc.then(acc.expr.to(I64) + e.variable("bias", I64), {"bias": bias or View.of(0, I64)})
    beyond = total.then(((total.expr < INT32_MIN) | (total.expr > INT32_MAX)).to(I64))
    outside = job.part("range").folded(beyond, tuple(range(len(acc.shape))), e.add)
    return acc, total.then(total.expr.to(I32)) if graph.on_host(decisions.are_zero, outside)[0] else None


def _from_integers(job: Job, acc: Formula, grid: Grid, how: Epilogue) -> Tensor:
    if how.clamp is not None and how.clamp.is_relu:
        acc, how = acc.then(e.at_least(acc.expr, 0)), how._replace(clamp=None)
    if how.target is None or isinstance(how.target, Fit):
        if how.clamp is not None:
            return rounded(job, _real(acc, grid), how, grid.blocks)
        exact = Tensor(job.compute(acc), grid)
        return exact if how.target is None else results.requantize(job.part("requantize"), exact, how.target, how.rule)
    out = results.destination(job, how.target, acc.shape, acc.order)
    is_same = out.format.holds_sums and graph.can_read(*out.grid.parameters.values()) and grid.equals(out.grid)
    codes = acc if is_same else results.output_stage(job, acc, grid.scale, out, how.rule)
    if how.clamp is not None:
        # Rounding never changes the order of values, so clamping codes is clamping before it.
        rule = how.rule if how.rule in FLOAT_RULES else "half_away"
        limits = [encode(e.variable(name, F32), out.grid.form("out"), rule) for name in ("low", "high")]
        codes = codes.then(e.clamp(codes.expr, *limits), {"low": how.clamp.low, "high": how.clamp.high})
    job.store(codes, out.codes)
    return out
