"""Puts values onto grids: quantization, and the output stage."""

from __future__ import annotations

import numpy as np

from .._base.checks import Shape
from .._formats import integers
from .._formats.table import INT32
from .._ir import expr as e
from .._ir import fixedpoint
from .._ir.expr import F32, I32
from .._ir.view import View
from . import fitting
from .grid import Fit, Grid
from .job import Formula, Job, Operand, order_of, plain, steps, values
from .tensor import Tensor

# Where a result goes: into an existing tensor, onto a named grid, or onto one fitted to it.
Target = Tensor | Grid | Fit


def destination(job: Job, target: Tensor | Grid, shape: Shape, order: Shape | None = None) -> Tensor:
    return target if isinstance(target, Tensor) else Tensor(job.allocate(shape, target.storage.dtype, order), target)


def quantize(job: Job, real: Formula, target: Target, rule: str = "half_even", overflow: str = "saturate") -> Tensor:
    if isinstance(target, Fit):
        if real.sums is not None:  # a product is too dear to run twice
            real, job = plain(job.compute(real))._replace(order=real.order), job.part("quantize")
        # Rounding can put the top value one step past a fitted range, and that must not wrap.
        target, overflow = fitting.fit(job, real, target), "saturate"
    out = destination(job, target, real.shape, real.order)
    codes = integers.encode(real.expr, out.grid.form("out"), rule, overflow)
    job.store(real.then(codes, out.grid.inputs("out", out.shape)), out.codes)
    return out


def requantize(job: Job, source: Operand, target: Target, rule: str = "half_even") -> Tensor:
    """`source`, which broadcasts to the target, rounded once onto it."""
    if isinstance(source, View):
        return quantize(job, values(source), target, rule)
    if isinstance(target, Fit):
        target = fitting.fit(job, values(source), target)
    out = destination(job, target, source.shape, order_of([source], source.shape))
    if source.grid is out.grid or (source.grid.storage is INT32 and source.grid.equals(out.grid)):
        job.store(plain(source.codes), out.codes)
    elif source.grid.storage is INT32 or rule in integers.INTEGER_RULES:
        job.store(
            output_stage(steps(source), source.grid.spread(source.grid.scale, source.shape), out, rule), out.codes
        )
    else:
        quantize(job, values(source), out, rule)
    return out


def output_stage(acc: Formula, scale: View, out: Tensor, rule: str) -> Formula:
    """The codes in `out` of accumulators that stand for `acc * scale`."""
    form, inputs = out.grid.form("out"), out.grid.inputs("out", out.shape)
    if rule in integers.FLOAT_RULES:
        ratio = e.variable("acc_scale", F32)
        if scale.size > 1 and scale.buffer.memory is None and scale.blocks is None and not out.grid.blocks:
            with np.errstate(over="ignore", under="ignore"):  # once for each channel, not for each element
                scale = View.of(scale.read() / out.grid.scale.read())
        else:
            ratio /= form.scale
        return acc.then(integers.round_steps(acc.expr.to(F32) * ratio, form, rule), inputs | {"acc_scale": scale})
    multiplier, shift = fixedpoint.split_multiplier(scale.read().astype(np.float64) / inputs["out_scale"].read())
    whole = fixedpoint.multiply(acc.expr, e.variable("multiplier", I32), e.variable("shift", I32), rule)
    inputs |= {"multiplier": View.of(multiplier), "shift": View.of(shift)}
    return acc.then(integers.saturate(whole, form), inputs)


def as_int32(job: Job, source: Operand) -> Tensor:
    """Dense and on one fitted int32 grid, for when parameters cannot follow their codes."""
    return quantize(job, values(source), Fit.usual(INT32))


def filled(job: Job, out: Tensor) -> Tensor:
    """`out`, holding zeros."""
    offset = out.grid.inputs("out", out.shape).get("out_offset") or View.of(0, out.codes.dtype)
    job.store(plain(offset), out.codes)
    return out
