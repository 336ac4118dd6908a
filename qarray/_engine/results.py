"""Puts values onto grids: quantization, and the output stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base.checks import Shape
from .._formats import integers
from .._formats.format import FLOAT_RULES, INTEGER_RULES, Format, encode
from .._formats.table import FLOAT32
from .._ir import expr as e
from .._ir import fixedpoint, graph, losses
from .._ir.elements import HALF
from .._ir.expr import BOOL, F32, I32, Expr
from .._ir.losses import FINITE, RANGE, UPDATE, WRITE, Check, Note
from .._ir.view import View
from . import decisions, fitting, least_squares, schemes
from .grid import Fit, Grid
from .job import Formula, Job, order_of, plain, steps, values
from .tensor import Tensor

# Where a result goes: into an existing tensor, onto a named grid, or onto one fitted to it.
Target = Tensor | Grid | Fit
# Gives the values for an existing tensor, from that tensor and further arguments. It is planned.
Source = Callable[..., Formula]


class Write(NamedTuple):
    """How values go into an existing array. Losses of that `kind` are reported. If it `updates`, it reads them."""

    name: str
    rule: str = "half_even"
    overflow: str = "saturate"
    kind: int | None = WRITE
    updates: bool = False
    line: str = ""  # of the user's code, if that is not the caller's


def job_for(out: Tensor, how: Write, args: Sequence[Any]) -> Job:
    return Job.on(how.name, [x for x in args if type(x) in (Tensor, View)], out=out)._replace(line=how.line)


def values_of(out: Tensor, source: Tensor) -> Formula:
    """The `Source` of an assignment."""
    return values(unrounded(source))


def unrounded(x: Tensor) -> Tensor:
    """Inside a compiled function, the float32 values that a result had before it was rounded to its storage."""
    shadow = (recorder := graph.recorder()) and recorder.shadows.get(x.codes.buffer)
    return Tensor(x.codes._replace(buffer=shadow, dtype=F32), Grid.unit(FLOAT32)) if shadow else x


def shadowed(job: Job, real: Formula, result: Tensor) -> Tensor:
    """`result`, a new array that has those values, or their roundings. A compiled function goes on with the values."""
    if (recorder := graph.recorder()) and result.format is not FLOAT32 and not result.format.is_plain:
        shadow = job.allocate((result.codes.size,), F32).buffer
        job.store(real.then(real.expr.to(F32)), result.codes._replace(buffer=shadow, dtype=F32))
        recorder.shadows[result.codes.buffer], recorder.wholes[result.codes.buffer] = shadow, result
    return result


def format_in(target: Target) -> Format:
    return target.format if isinstance(target, Tensor) else target.storage


def destination(job: Job, target: Tensor | Grid, shape: Shape, order: Shape | None = None) -> Tensor:
    return target if isinstance(target, Tensor) else Tensor(job.allocate(shape, target.storage.dtype, order), target)


def quantize(
    job: Job,
    real: Formula,
    target: Target,
    rule: str = "half_even",
    overflow: str = "saturate",
    is_fitted: bool = False,
) -> Tensor:
    """Where the grid `is_fitted`, as any `Fit` is, a NaN or an infinity that becomes a finite code is reported."""
    if isinstance(target, Fit):
        if real.sums is not None:  # a product is too dear to run twice
            real, job = plain(job.compute(real))._replace(order=real.order), job.part("quantize")
        if target.scheme and target.scheme.step:
            return by_scheme(job, real, target, Check(RANGE if target.scales == HALF else FINITE))
        # Rounding can put the top value one step past a fitted range, and that must not wrap.
        target, overflow, is_fitted = (
            (least_squares if target.scheme else fitting).fit(job, real, target),
            "saturate",
            True,
        )
    out = destination(job, target, real.shape, real.order)
    check = _check_of(job, out)
    if is_fitted:  # a float16 scale may be too small
        check = Check(RANGE if out.grid.scale.dtype == HALF and not out.format.scale_may_be_negative else FINITE)
    codes = encode(real.expr, out.grid.form("out"), rule, overflow, check)
    job.store(noted(job, real.then(codes, out.grid.inputs("out", out.shape)), check, out), out.codes)
    return out


def by_scheme(job: Job, real: Formula, wanted: Fit, check: Check | None) -> Tensor:
    grid, codes = schemes.codes(job, real, wanted, check)
    out = destination(job, grid, real.shape, real.order)
    job.store(noted(job, codes, check, out), out.codes)
    return out


def written(
    job: Job,
    real: Formula,
    old: Tensor,
    out: Tensor,
    how: Write,
    where: Formula | None = None,
    enough: Expr | float | None = None,
) -> Formula:
    """The codes that take the place of the `old` ones, and lie in `out`. They stay as they are outside `where`.

    With `enough`, the write is a trial; see `Check`.
    """
    name = name_in(real, old)
    form, before, value, check = old.grid.form("out"), values(old, name), real.expr, None
    if how.kind is not None and not old.format.is_plain and old.format is not FLOAT32:
        was = integers.steps(old.grid.form(name)) if old.format.is_uniform else before.expr
        check = Check(how.kind, was.to(F32) if how.kind >= UPDATE else None, enough)
        value = value if where is None else e.select(where.expr.to(BOOL), value.to(F32), form.intercept)
    codes = encode(value, form, how.rule, how.overflow, check)
    inputs = {**real.inputs, **before.inputs, **old.grid.inputs("out", out.shape), **(where.inputs if where else {})}
    if where is not None:
        codes = e.select(where.expr.to(BOOL), codes, plain(old.codes, name).expr)
    used = {key: inputs[key] for key in e.names((codes,)) if key in inputs}
    return noted(job, real._replace(expr=codes, inputs=used, shape=out.shape), check, out)


def name_in(real: Formula, x: Tensor) -> str:
    """Under which the formula already reads that tensor, so that a kernel loads it once."""
    own = (name for name, view in real.inputs.items() if view == x.codes)
    return next((name for name in own if values(x, name).inputs.items() <= real.inputs.items()), "old")


def _check_of(job: Job, out: Tensor) -> Check | None:
    return job.check if job.target in (None, out.codes.buffer) and not out.format.is_plain else None


def noted(job: Job, codes: Formula, check: Check | None, out: Tensor) -> Formula:
    """With a note of any check that the codes for `out` have."""
    if check is None or not losses.is_checked((codes.expr,)):
        return codes
    views = (job.whole or out.codes, out.grid.scale, *filter(None, [out.grid.offset])) if check.kind >= WRITE else ()
    name = job.name or job.op
    name, is_trial = "assignment" if name == "assign" else name, check.enough is not None
    return codes._replace(
        note=Note(name, check.kind, out.codes.size, out.format, views * (not is_trial), job.line, is_trial)
    )


def requantize(job: Job, source: Tensor, target: Target, rule: str = "half_even") -> Tensor:
    """`source`, which broadcasts to the target, rounded once onto it."""
    source = source if rule in INTEGER_RULES else unrounded(source)
    if source.format.is_plain or (isinstance(target, Fit) and target.scales != F32):
        return quantize(job, values(source), target, rule)
    if isinstance(target, Fit):
        target = fitting.fit(job, values(source), target)
    out = destination(job, target, source.shape, order_of([source], source.shape))
    if source.grid == out.grid or (source.format.holds_sums and source.grid.equals(out.grid)):
        job.store(plain(source.codes), out.codes)
    elif source.format.is_affine and out.format.is_affine and (source.format.holds_sums or rule in INTEGER_RULES):
        scale = source.grid.spread(source.grid.scale, source.shape)
        job.store(output_stage(job, steps(source), scale, out, rule), out.codes)
    else:
        quantize(job, values(source), out, rule)
    return out


def output_stage(job: Job, acc: Formula, scale: View, out: Tensor, rule: str) -> Formula:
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
        check, whole = _check_of(job, out), acc.expr.to(F32)
        codes = integers.round_steps(whole * ratio, form, rule, "saturate", check, whole)
        return noted(job, acc.then(codes, inputs | {"acc_scale": scale}), check, out)
    multiplier, shift = graph.on_host(decisions.multiplier_and_shift, scale, inputs["out_scale"])
    whole = fixedpoint.multiply(acc.expr, e.variable("multiplier", I32), e.variable("shift", I32), rule)
    return acc.then(integers.saturate(whole, form), inputs | {"multiplier": multiplier, "shift": shift})


def as_floats(job: Job, source: Tensor) -> Tensor:
    """Dense and in float32, for when parameters cannot follow their codes."""
    return quantize(job, values(unrounded(source)), Grid.unit(FLOAT32))


def with_zero(job: Job, source: Tensor) -> Tensor:
    """With one scale at most for each image, and a code for zero, so that it can be padded."""
    return as_floats(job, source) if any(source.varying) or source.format.is_shifted else source


def filled(job: Job, out: Tensor) -> Tensor:
    """`out`, holding zeros or what is nearest."""
    if out.format.is_shifted:
        return quantize(job, plain(View.of(0, F32)), out)
    job.store(plain(out.grid.inputs("out", out.shape).get("out_offset") or View.of(0, out.codes.dtype)), out.codes)
    return out
