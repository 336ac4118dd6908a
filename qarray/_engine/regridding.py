"""New grids for the parts of an elastic array, found and applied on the device.

A part that is overwritten whole is fitted afresh. Any other keeps its grid while that covers its values and is under
four times too coarse. Otherwise its scale is multiplied by a power of two. Narrowing is then exact, and the errors of
all widenings add up to less than one step of the last grid.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from .._formats import scales
from .._formats.format import Format, GridForm
from .._ir import expr as e
from .._ir.elements import HALF
from .._ir.expr import F32, I32, DType, Expr
from .._ir.losses import FINITE, INCREMENT, RANGE, WRITE
from .._ir.primitives import Elementwise
from .._ir.view import View
from . import fitting, results
from .grid import Grid
from .job import Formula, Job, plain, values
from .results import Write
from .tensor import Tensor

_EXPONENT, _FRACTION = 0x7F800000, 0x007FFFFF
KEPT, USED, NEW, REPLACED = range(4)
LOW, HIGH = e.variable("low", F32), e.variable("high", F32)


def fitted(job: Job, real: Formula, parts: Tensor) -> Grid:
    """For values that replace all of those parts'."""
    found = fitting.fit(job, real, fitting.like(parts.grid))
    zeros = View.of(0, found.storage.unpacked).broadcast_to(found.scale.shape)
    return found._replace(offset=parts.grid.offset and (found.offset or zeros))


def followed(job: Job, parts: Tensor, low: View, high: View, state: View | None = None) -> Grid:
    """For values that are to replace some of those parts'. The grid covers `low..high`.

    A part that holds just one value now has no rounding to pile up, and is fitted afresh. With a `state` for each part,
    that holds only where it is `NEW`, and unless it is `REPLACED` the grid also covers the values that are there now.
    Where it is `KEPT`, so is the grid.
    """
    grid = parts.grid
    before = dict(zip(("old_low", "old_high"), fitting.ranges(job, values(parts), grid.storage, grid.blocks)))
    inputs = {f"old_{name}": view for name, view in grid.parameters.items()} | before | {"low": low, "high": high}
    outputs = tuple(job.allocate(view.shape, view.dtype) for view in grid.parameters.values())
    exprs = _followed(grid.form("old"), state is not None, grid.scale.dtype)
    job.map("range", Elementwise(exprs, outputs, inputs | ({"state": state} if state else {})))
    return grid.with_parameters(outputs)


def rewritten(job: Job, parts: Tensor, new: View, how: Write, ends: Sequence[View] | None) -> None:
    """Gives whole parts those float32 values. With their `ends`, they were made from the old ones."""
    grid = fitted(job, plain(new), parts) if ends is None else followed(job, parts, *ends)
    set_grid(job, parts, grid)
    stored(job, Tensor(parts.codes, grid), new, how, is_whole=True)  # these come last: their warning may be raised


def stored(job: Job, out: Tensor, new: View, how: Write, is_whole: bool = False) -> Tensor:
    job.store(covered(job, out, new, how, is_whole), out.codes)
    return out


def covered(job: Job, out: Tensor, new: View, how: Write, is_whole: bool) -> Formula:
    """The codes of values that the parameters were made to cover, which a float16 scale may fail to do."""
    kind = FINITE if out.grid.scale.dtype != HALF else WRITE if is_whole else RANGE
    kind = INCREMENT if is_whole and how.kind == INCREMENT else kind
    return results.written(job, plain(new, "new"), out, out, how._replace(kind=kind, overflow="saturate"))


def widened(job: Job, parts: Tensor, low: View, high: View, state: View) -> Tensor:
    """Keeps the parts' values, and makes room for others."""
    grid = followed(job, parts, low, high, state)
    results.quantize(job, values(parts), Tensor(parts.codes, grid))
    set_grid(job, parts, grid)
    return parts


def set_grid(job: Job, parts: Tensor, grid: Grid) -> None:
    for name, target in parts.grid.parameters.items():
        if (source := getattr(grid, name) or View.of(0, target.dtype)) != target:
            job.store(plain(source), target)


def _is_symmetric(grid: GridForm) -> bool:
    return not (grid.has_offset or grid.storage.has_intercept)


@functools.cache
def verdicts(grid: GridForm, low: Expr = LOW, high: Expr = HIGH) -> tuple[Expr, Expr, Expr]:
    """Whether the grid covers `low..high`; whether it is four times as coarse as one fitted to that; and that scale."""
    if not grid.storage.is_uniform:
        falls = grid.scale < 0
        tight = grid.storage.fitted(e.select(falls, -high, low), e.select(falls, -low, high), True)[0]
        covers = ~(low < high) | (tight < abs(grid.scale) * (1 + 2.0**-20))
        return covers, (low < high) & (tight * 4 < abs(grid.scale)), tight
    first, last = grid.storage.span
    ends = [(end - grid.intercept) / grid.scale + grid.offset.to(F32) for end in (low, high)]
    slack = abs(grid.intercept / grid.scale) * 2.0**-22 + 0.5
    covers = (e.at_most(*ends) + slack > first) & (e.at_least(*ends) - slack < last)
    tight = grid.storage.fitted(low, high, _is_symmetric(grid))[0]
    return covers, (low < high) & (tight * 4 < abs(grid.scale)), tight


@functools.cache
def _followed(grid: GridForm, keeps_old: bool, scale_type: DType) -> tuple[Expr, ...]:
    storage, old_low, old_high = grid.storage, e.variable("old_low", F32), e.variable("old_high", F32)
    low, high, is_blank = LOW, HIGH, e.equal(old_low, old_high)
    if keeps_old:
        is_new, is_replaced = (e.equal(e.variable("state", I32), state) for state in (NEW, REPLACED))
        low = e.select(is_replaced, low, e.at_most(low, old_low))
        high = e.select(is_replaced, high, e.at_least(high, old_high))
        is_blank = is_replaced | (is_blank & is_new)
    is_blank &= low < high
    (covers, is_coarse, _), (tight, centre) = verdicts(grid, low, high), storage.fitted(low, high, _is_symmetric(grid))
    scale, stepped = _stepped(grid, low, high, tight)
    is_fresh = is_blank | ~(low < high) | ~(scale * float(storage.span[1] - storage.span[0]) < math.inf)
    stays = covers & ~is_coarse & ~is_blank
    stays = stays & (low < high) if storage.has_intercept else stays  # one value becomes the intercept
    stays = stays | e.equal(e.variable("state", I32), KEPT) if keeps_old else stays

    def chosen(old: Expr, fresh: Expr, following: Expr) -> Expr:
        return e.select(stays, old, e.select(is_fresh, fresh, following))

    found = [
        e.at_most(scales.rounded(chosen(grid.scale, tight, scale), scale_type, up=True), scales.LARGEST[scale_type])
    ]
    if storage.has_intercept:
        anchor = e.constant(storage.anchor, I32)
        return (
            *found,
            *[chosen(grid.offset, anchor, anchor)] * grid.has_offset,
            chosen(grid.intercept, centre, stepped),
        )
    return (*found, *[chosen(grid.offset, centre, stepped)] * grid.has_offset)


def _stepped(grid: GridForm, low: Expr, high: Expr, tight: Expr) -> tuple[Expr, Expr]:
    """The least scale of `tight` or more that is the old one times a power of two, and its offset or intercept.

    Spare codes lie on both sides, so that values which drift need few refits.
    """
    storage: Format = grid.storage
    first, last = storage.span
    least = tight * (1 + 2 / (last - first)) if storage.has_intercept else tight
    scale = e.from_bits(e.bits_of(least) & _EXPONENT | e.bits_of(grid.scale) & _FRACTION)
    scale = e.select(scale < least, scale * 2, scale)
    if storage.has_intercept:
        wanted = low * 0.5 + high * 0.5 - scale * (0 if storage.holds_sums else (first + last) / 2 - storage.anchor)
        steps = (wanted - grid.intercept) / scale
        whole = e.nearest(e.clamp(steps, -(2.0**22), 2.0**22)).to(F32)
        return scale, e.select(abs(steps) < 2.0**22, grid.intercept + whole * scale, wanted)
    if storage.holds_sums:
        return scale, e.constant(storage.middle, I32)
    below = e.clamp(((last - first) - high / scale - low / scale) * 0.5, 0, last - first)
    return scale, e.select(low < 0, e.select(high > 0, e.nearest(below) + first, last), first)
