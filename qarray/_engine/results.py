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
from .._ir.elements import HALF
from .._ir.expr import BOOL, F32, I32
from .._ir.losses import FINITE, RANGE, UPDATE, WRITE, Check, Note
from .._ir.view import View
from . import decisions, fitting, least_squares, schemes
from .grid import Fit, Grid, usual
from .job import Formula, Job, float_type, order_of, plain, steps, values
from .tensor import Tensor

# Where a result goes: into an existing tensor, onto a named grid, or onto one fitted to it.
Target = Tensor | Grid | Fit


def widest(operands: Iterable[Tensor], chosen: Format | None = None) -> Format:
    """Rule 3. A float is wider than any other format, and two different ones make float32. ndarrays do not count."""
    return widest_of([x.format for x in operands if not x.format.is_plain], chosen)


def widest_of(formats: list[Format], chosen: Format | None = None) -> Format:
    """`chosen` takes the place of the widest storage."""
    if chosen is None and (floating := {format for format in formats if format.is_float}):
        return floating.pop() if len(floating) == 1 else FLOAT32
    return (chosen or max(formats, key=lambda format: format.bits).in_bytes).inheriting(*formats)


def wide(*operands: Tensor | None) -> Format:
    """int32, for a result of those operands."""
    return INT32.inheriting(*[x.format for x in operands if x])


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


def quantize(
    job: Job,
    real: Formula,
    target: Target,
    rule: str = "half_even",
    overflow: str = "saturate",
    is_fitted: bool = False,
    line: str = "",
) -> Tensor:
    """Where the grid `is_fitted`, as any `Fit` is, a NaN or an infinity that becomes a finite code is reported."""
    if isinstance(target, Fit):
        if real.sums is not None:  # a product is too dear to run twice
            real, job = plain(job.compute(real))._replace(order=real.order), job.part("quantize")
        if target.scheme and target.scheme.step:
            return by_scheme(job, real, target, Check(RANGE if target.scales == HALF else FINITE), line)
        # Rounding can put the top value one step past a fitted range, and that must not wrap.
        target, overflow, is_fitted = (
            (least_squares if target.scheme else fitting).fit(job, real, target),
            "saturate",
            True,
        )
    out = destination(job, target, real.shape, real.order)
    check = _check_of(job, out)
    if is_fitted:  # a float16 scale may be too small
        check = Check(RANGE if out.grid.scale.dtype == HALF and not out.format.may_fall else FINITE)
    codes = encode(real.expr, out.grid.form("out"), rule, overflow, check)
    job.store(noted(job, real.then(codes, out.grid.inputs("out", out.shape)), check, out, line), out.codes)
    return out


def by_scheme(job: Job, real: Formula, wanted: Fit, check: Check | None, line: str = "") -> Tensor:
    grid, codes = schemes.codes(job, real, wanted, check)
    out = destination(job, grid, real.shape, real.order)
    job.store(noted(job, codes, check, out, line), out.codes)
    return out


def written(
    job: Job,
    real: Formula,
    old: Tensor,
    out: Tensor,
    rule: str,
    overflow: str,
    kind: int | None,
    where: Formula | None = None,
    name: str = "old",
    line: str = "",
) -> Formula:
    """The codes that take the place of the `old` ones, which are read under that name, and lie in `out`.

    They are checked for losses of that `kind`, and stay as they are outside `where`.
    """
    form, before, value = old.grid.form("out"), values(old, name), real.expr
    check = None
    if kind is not None and not old.format.is_float:
        check = Check(kind, integers.steps(old.grid.form(name)).to(F32) if kind >= UPDATE else None)
        value = value if where is None else e.select(where.expr.to(BOOL), value.to(F32), form.intercept)
    codes = real.then(
        encode(value, form, rule, overflow, check), {**before.inputs, **old.grid.inputs("out", out.shape)}
    )
    if where is not None:
        codes = codes.then(e.select(where.expr.to(BOOL), codes.expr, plain(old.codes, name).expr), where.inputs)
    used = {key: codes.inputs[key] for key in e.names((codes.expr,)) if key in codes.inputs}
    return noted(job, codes._replace(inputs=used, shape=out.shape), check, out, line)


def _check_of(job: Job, out: Tensor) -> Check | None:
    return job.check if job.target is out.codes.buffer else None


def noted(job: Job, codes: Formula, check: Check | None, out: Tensor, line: str = "") -> Formula:
    """With a note of any check that the codes for `out` have."""
    if check is None or out.format.is_float:
        return codes
    views = (job.whole or out.codes, out.grid.scale, *filter(None, [out.grid.offset])) if check.kind >= WRITE else ()
    name = job.name or job.op
    note = Note("assignment" if name == "assign" else name, check.kind, out.codes.size, out.format, views, line)
    return codes._replace(note=note)


def requantize(job: Job, source: Tensor, target: Target, rule: str = "half_even") -> Tensor:
    """`source`, which broadcasts to the target, rounded once onto it."""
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


def refitted(job: Job, real: Formula, storage: Format, blocks: Shape = ()) -> Tensor:
    """For values that were codes, and so need no check."""
    target = usual(storage, blocks)
    return quantize(job, real, fitting.fit(job, real, target) if isinstance(target, Fit) else target)


def as_int32(job: Job, source: Tensor, *others: Tensor) -> Tensor:
    """Dense and on one fitted int32 grid, for when parameters cannot follow their codes. The `others` led to it."""
    return refitted(job, values(source), wide(source, *others))


def with_zero(job: Job, source: Tensor) -> Tensor:
    """On a grid whose offset stands for zero."""
    return as_int32(job, source) if source.format.is_shifted else source


def filled(job: Job, out: Tensor) -> Tensor:
    """`out`, holding zeros or what is nearest."""
    if out.format.is_shifted:
        return quantize(job, plain(View.of(0, F32)), out)
    job.store(plain(out.grid.inputs("out", out.shape).get("out_offset") or View.of(0, out.codes.dtype)), out.codes)
    return out
