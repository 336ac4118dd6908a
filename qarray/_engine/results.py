"""Puts values onto grids: quantization, and the output stage."""

from __future__ import annotations

from collections.abc import Iterable

from .._base import settings
from .._base.checks import Shape
from .._formats import floats, integers
from .._formats.format import FLOAT_RULES, INTEGER_RULES, Format, encode
from .._formats.table import FLOAT32, INT32
from .._ir import expr as e
from .._ir import fixedpoint, graph
from .._ir.expr import F32, I32
from .._ir.view import View
from . import decisions, fitting
from .grid import Fit, Grid, usual
from .job import Formula, Job, float_type, order_of, plain, steps, values
from .tensor import Tensor

# Where a result goes: into an existing tensor, onto a named grid, or onto one fitted to it.
Target = Tensor | Grid | Fit


def widest(operands: Iterable[Tensor]) -> Format:
    """Rule 3. A float is wider than any other format, and two different ones make float32. ndarrays do not count."""
    return widest_of([x.format for x in operands if not x.format.is_plain])


def widest_of(formats: list[Format]) -> Format:
    if floating := {format for format in formats if format.is_float}:
        return floating.pop() if len(floating) == 1 else FLOAT32
    return max(formats, key=lambda format: format.bits).in_bytes


def unfitted(factors: list[Tensor], *others: Tensor | None) -> Grid | None:
    """Where a product's result goes if it is floating: to an ndarray if a factor is one, or else to a float QArray."""
    if any(x.format.is_plain for x in factors):
        return Grid.unit(floats.plain(float_type(*factors)))
    storage = widest([*factors, *filter(None, others)])
    return Grid.unit(float_option() or storage) if storage.is_float else None


def float_option() -> Format | None:
    chosen = settings.get("result")
    return chosen if chosen is not None and chosen.is_float else None


def format_in(target: Target) -> Format:
    return target.format if isinstance(target, Tensor) else target.storage


def destination(job: Job, target: Tensor | Grid, shape: Shape, order: Shape | None = None) -> Tensor:
    return target if isinstance(target, Tensor) else Tensor(job.allocate(shape, target.storage.dtype, order), target)


def quantize(job: Job, real: Formula, target: Target, rule: str = "half_even", overflow: str = "saturate") -> Tensor:
    if isinstance(target, Fit):
        if real.sums is not None:  # a product is too dear to run twice
            real, job = plain(job.compute(real))._replace(order=real.order), job.part("quantize")
        # Rounding can put the top value one step past a fitted range, and that must not wrap.
        target, overflow = fitting.fit(job, real, target), "saturate"
    out = destination(job, target, real.shape, real.order)
    codes = encode(real.expr, out.grid.form("out"), rule, overflow)
    job.store(real.then(codes, out.grid.inputs("out", out.shape)), out.codes)
    return out


def requantize(job: Job, source: Tensor, target: Target, rule: str = "half_even") -> Tensor:
    """`source`, which broadcasts to the target, rounded once onto it."""
    if source.format.is_plain:
        return quantize(job, values(source), target, rule)
    if isinstance(target, Fit):
        target = fitting.fit(job, values(source), target)
    out = destination(job, target, source.shape, order_of([source], source.shape))
    if source.grid == out.grid or (source.format.holds_sums and source.grid.equals(out.grid)):
        job.store(plain(source.codes), out.codes)
    elif out.format.is_affine and (source.format.holds_sums or rule in INTEGER_RULES):
        scale = source.grid.spread(source.grid.scale, source.shape)
        job.store(output_stage(steps(source), scale, out, rule), out.codes)
    else:
        quantize(job, values(source), out, rule)
    return out


def output_stage(acc: Formula, scale: View, out: Tensor, rule: str) -> Formula:
    """The codes in `out` of accumulators that stand for `acc * scale`."""
    form, inputs = out.grid.form("out"), out.grid.inputs("out", out.shape)
    if rule in FLOAT_RULES:
        ratio = e.variable("acc_scale", F32)
        if (
            scale.size > 1
            and scale.blocks is None
            and not out.grid.blocks
            and out.grid.scale.buffer.is_on_host
            and graph.can_read(scale)
        ):
            # Once for each channel, not for each element.
            (scale,) = graph.on_host(decisions.ratio, scale, out.grid.scale)
        else:
            ratio /= form.scale
        return acc.then(integers.round_steps(acc.expr.to(F32) * ratio, form, rule), inputs | {"acc_scale": scale})
    multiplier, shift = graph.on_host(decisions.multiplier_and_shift, scale, inputs["out_scale"])
    whole = fixedpoint.multiply(acc.expr, e.variable("multiplier", I32), e.variable("shift", I32), rule)
    return acc.then(integers.saturate(whole, form), inputs | {"multiplier": multiplier, "shift": shift})


def as_int32(job: Job, source: Tensor) -> Tensor:
    """Dense and on one fitted int32 grid, for when parameters cannot follow their codes."""
    return quantize(job, values(source), usual(INT32))


def filled(job: Job, out: Tensor) -> Tensor:
    """`out`, holding zeros."""
    job.store(plain(out.grid.inputs("out", out.shape).get("out_offset") or View.of(0, out.codes.dtype)), out.codes)
    return out
