"""Writes to elastic arrays.

An array with one scale is first written on trial, as a fixed one would be, and in the same single pass. Only if a value
did not fit, or was rounded on a scale that the whole array leaves mostly unused, is the write made again on another.

Otherwise the new values are held as floats, and the parts that they touch are refitted. A write must cost no more than
its own size. So it looks at a whole part only if a value does not fit, which doubling makes rare, or if the scale
seems too coarse and earlier writes have paid for the look.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._base import notices
from .._base.checks import Array
from .._base.notices import Fault
from .._formats.format import Format
from .._ir import expr as e
from .._ir import losses, work
from .._ir.buffer import Buffer, element_at
from .._ir.elements import is_packed
from .._ir.expr import BOOL, F32, I32, Expr
from .._ir.losses import INCREMENT, WRITE, Note
from .._ir.primitives import Elementwise
from .._ir.script import as_number
from .._ir.view import View, boxes
from . import exact, fitting, indexing, owners, regridding, results, single
from .job import Formula, Job, order_of, plain, values
from .owners import Owner
from .planning import planned
from .regridding import HIGH, KEPT, LOW, NEW, REPLACED, USED
from .results import Source, Write
from .tensor import Tensor

# A write pays for looking at this many elements for each of its own, and for this many more.
_SHARE, _FREE = 8, 1 << 14
_CALL = 1 << 19  # elements that take as long as a call
_PIECE, _STALLS = 1 << 14, 4
_MISFIT, _COARSE = 1, 2
_EXACT = 2.0**-16  # the share of a value that is no rounding, but float32's own error
_chance = random.Random(0)  # which decides only how long a search takes


def write(owner: Owner, out: Tensor, how: Write, where: View | None, source: Source, *args: Any) -> None:
    """`out` is a view of the owner's root, which is private. `source(out, *args)` gives its new values."""
    root = owner.root
    is_whole = owners.fills_its_parts(out, root)
    replaces = is_whole and not how.updates and where is None
    if root.grid.blocks or not out.format.is_uniform or (replaces and out.format.has_intercept):
        new = planned(_floats, out, how, where, source, *args)
        return refit(owner, out, new, how, is_whole, replaces)
    losses.current.verdict = None
    is_first, owner.is_blank = owner.is_blank, False
    kept = planned(_tried, out, how, where, replaces or is_first, source, *args)
    if _has_passed(owner, out.codes.size, how, is_whole, replaces, is_first):
        return None
    if kept.dtype != F32:
        if kept.buffer is not out.codes.buffer:
            planned(_restored, kept, out.codes)
        kept = planned(_floats, out, how, where, source, *args)
    return refit(owner, out, kept, how, is_whole, replaces, is_due=True)


def _has_passed(owner: Owner, size: int, how: Write, is_whole: bool, replaces: bool, is_first: bool) -> bool:
    """Whether the parameters suit the values of the trial that has just been made."""
    stalls, owner.stalls = owner.stalls, 0 if how.kind == INCREMENT else owner.stalls
    if (counters := losses.current.verdict) is None:
        return True
    owner.is_blank, root = is_first and not (counters.is_settled or counters.reach), owner.root
    is_rounded = counters.error > counters.reach * _EXACT
    is_small = not counters.is_settled and is_rounded and (replaces or is_first or counters.reach < large(root.format))
    if counters.beyond or counters.not_finite or (is_small and (is_whole or is_first or not _has_witness(owner))):
        return False
    note = Note(how.name, how.kind or WRITE, size, root.format)
    if not counters.is_settled and 2 * size >= root.codes.size and (faults := list(note.stalls(counters))):
        owner.stalls = stalls + 1  # a stencil on a smooth field may well change nothing once
        _tell(faults * (is_whole or owner.stalls >= _STALLS), how)
    return True


def is_in_use(owner: Owner, counters: losses.Counters) -> bool:
    """After a trial of small values that fit: whether the scale may stay."""
    return counters.error <= counters.reach * _EXACT or _has_witness(owner)


def suits(owner: Owner, steps: float) -> bool:
    """Whether one more value, which has a code and so many steps, would pass its trial."""
    size, root = abs(steps), owner.root
    if owner.is_blank or type(root.buffers[0]) is not Buffer or math.prod(root.codes.shape) == 1:
        return False
    return size >= large(root.format) or abs(steps - round(steps)) <= size * _EXACT or _has_witness(owner)


def with_kept(out: Tensor, real: Formula, where: Formula | None) -> Formula:
    """The float32 values of all of `out`, once those `where` it is true are the new ones."""
    real = real.then(real.expr.to(F32))._replace(shape=out.shape, order=order_of([out], out.shape))
    if where is None:
        return real
    old = values(out, "old")
    return real.then(e.select(where.expr.to(BOOL), real.expr, old.expr), {**old.inputs, **where.inputs})


def _floats(out: Tensor, how: Write, where: View | None, source: Source, *args: Any) -> View:
    job = results.job_for(out, how, args)
    return job.compute(with_kept(out, source(out, *args), where and plain(where, "mask")))


def _tried(out: Tensor, how: Write, where: View | None, replaces: bool, source: Source, *args: Any) -> View:
    """Gives what making the write again would need: the new values, or else the codes that it read and replaced."""
    job, real, kept = results.job_for(out, how, args), source(out, *args), out.codes
    tables, mask = e.tables((real.expr,)), where and plain(where, "mask")
    reads = [view if name not in tables else None for name, view in real.inputs.items() if view.buffer is kept.buffer]
    is_long = not job.backend.is_brief(work.of((real.expr,), out.shape), out.codes.size)
    if is_long or any(view != out.codes for view in reads) or ((reads or mask) and is_packed(kept.dtype)):
        real, mask, reads = plain(kept := job.compute(with_kept(out, real, mask)), "new"), None, []
    enough = _most_of(out) if replaces else large(out.format)
    kind = INCREMENT if how.kind == INCREMENT and not is_packed(out.codes.dtype) else WRITE
    codes = results.written(job, real, out, out, how._replace(kind=kind, overflow="saturate"), mask, enough)
    kernel = Elementwise((codes.expr,), (out.codes,), codes.inputs, codes.note)
    if reads or mask:
        kept = job.allocate(out.shape, kept.dtype, order_of([out], out.shape))
        old = plain(out.codes, results.name_in(real, out))
        kernel = Elementwise((old.expr, codes.expr), (kept, out.codes), {**codes.inputs, **old.inputs}, codes.note)
    job.map(job.op, kernel)
    return kept


@functools.cache
def large(storage: Format) -> float:
    """If no code lies this many steps from zero, the scale is four times too coarse."""
    return 2.0**20 if storage.holds_sums else (storage.span[1] - storage.span[0]) / 8


def _most_of(out: Tensor) -> Expr | float:
    """Values that replace a whole array keep its scale if they reach this far."""
    offset, (first, last) = out.grid.form("out").offset.to(F32), out.format.span
    return 2.0**22 if out.format.holds_sums else e.at_least(last - offset, offset - first) * 0.75


def _restored(old: View, codes: View) -> View:
    Job.on("assign", [old, codes]).store(plain(old), codes)
    return codes


def _has_witness(owner: Owner) -> bool:
    """Whether any code is large. One from a random place is remembered, which writes in any order seldom meet."""
    root = owner.root
    codes, storage, offset = root.codes, root.format, root.grid.offset
    zero, least = (
        int(offset.buffer.number(element_at(offset.start, offset.dtype, as_number))) if offset else 0,
        large(storage),
    )
    if owner.witness is not None:
        code = single.code_at(root, owner.witness)
        if abs(code - zero) >= least and code != storage.missing:
            return True
    pieces = list(boxes(codes.shape, _PIECE))
    for box in _chance.sample(pieces, len(pieces)):
        piece = codes.indexed(box)
        if (found := np.flatnonzero(storage.sizes(piece.read(), zero) >= least)).size:
            owner.witness = int(piece.positions().flat[_chance.choice(found)])
            return True
    return False


def rescaled(owner: Owner, ufunc: np.ufunc, number: View) -> bool:
    """Scales or shifts the whole array by changing its parameters, if it has a place for the new ones."""
    grid = exact.in_place(owner.root, ufunc, number)
    if is_done := grid is not None and grid.storage is owner.root.format:
        planned(_set, owner.root, Tensor(owner.root.codes, grid))
        owner.changed()
    return is_done


def _set(parts: Tensor, other: Tensor) -> Tensor:
    regridding.set_grid(Job.on("assign", [parts.grid.scale]), parts, other.grid)
    return parts


def refit(
    owner: Owner, out: Tensor, new: View, how: Write, is_whole: bool, replaces: bool, is_due: bool = False
) -> None:
    """Gives `out` the `new` floats. If it `is_due`, its parts are looked at whatever that costs."""
    root, faults = owner.root, list[Fault]()
    try:
        if not replaces:
            parts = owners.parts_at(owners.first_codes(out.codes, out.grid.blocks), root)
            if is_whole:
                faults += _outliers(root, out, new, parts, judged := planned(_judged, out, new))
            elif _make_room(owner, out, new, parts, lambda: planned(_erased, out, new), faults, is_due=is_due):
                out = out if out.buffers == root.buffers else owners.rebased(out.codes, out.grid.blocks, root)
        if is_whole:
            planned(_rewritten, out, new, how, None if replaces else judged)
        else:
            planned(_stored, out, new, how)
    finally:
        if is_whole:
            owner.changed()
    _tell(faults, how)


def scatter(owner: Owner, tensor: Tensor, index: indexing.Index, source: Tensor) -> None:
    """`write`, to the elements that index arrays pick."""
    root, view, chosen = owner.root, tensor.indexed(index.basic), indexing.gather(tensor, index)
    if 0 in chosen.shape:
        return
    how, faults = Write("assign"), list[Fault]()
    new = planned(_floats, chosen, how, None, results.values_of, source)
    firsts, sizes = _runs(view, index)
    parts = owners.parts_at(firsts, root)
    distinct = np.unique(firsts, return_index=True)[1]
    touched, which = np.unique(parts.flat[distinct], return_inverse=True)
    replaced = touched[np.bincount(which, sizes.flat[distinct]) == owners.part_size(root)]
    parts = parts[tuple(map(slice, chosen.grid.scale.shape))] if chosen.grid.blocks else np.asarray(parts.flat[0])

    def erase() -> None:
        indexing.scatter(view.codes, index, planned(_erased, chosen, new).codes)

    if _make_room(owner, chosen, new, parts, erase, faults, replaced):
        chosen = indexing.gather(owners.rebased(tensor.codes, tensor.grid.blocks, root), index)
    try:
        planned(_stored, chosen, new, how)
    finally:
        indexing.scatter(view.codes, index, chosen.codes)
    _tell(faults, how)


def _runs(view: Tensor, index: indexing.Index) -> tuple[Array, Array]:
    """Each pick, cut into its parts: the positions of their first codes, and their sizes. Laid out as the result is."""
    blocks = view.grid.blocks or (0,) * len(view.shape)
    others = [axis for axis in range(len(blocks)) if axis not in index.arrays]
    starts = [range(0, n, 1 if axis in index.arrays else blocks[axis] or n) for axis, n in enumerate(view.shape)]
    firsts = view.codes.indexed(starts).transposed([*index.arrays, *others]).positions(tuple(index.arrays.values()))
    lengths = [np.diff([*starts[axis], view.shape[axis]]) for axis in others]
    sizes = np.broadcast_to(math.prod(np.ix_(*lengths)), firsts.shape)
    picked = range(firsts.ndim - len(others))
    return tuple(np.moveaxis(x, picked, [i + index.position for i in picked]) for x in (firsts, sizes))  # type: ignore[return-value]


def _make_room(
    owner: Owner,
    out: Tensor,
    new: View,
    parts: Array,
    erase: Callable[[], Any],
    faults: list[Fault],
    replaced: Any = (),
    is_due: bool = False,
) -> bool:
    """Whether any parameters may have changed. `parts` has the root's for each of the scales of `out`."""
    root, size = owner.root, owners.part_size(owner.root)
    if owner.debts is None:
        owner.debts = np.full(root.grid.scale.size, -np.inf, np.float32)
    low, high, verdict, _ = (judged := planned(_judged, out, new)).read().reshape(4, -1)
    parts, debts = parts.reshape(-1), owner.debts
    paid = (_SHARE * new.size + _FREE) / parts.size
    debts[parts] = np.where(debts[parts] > -np.inf, np.maximum(debts[parts] - paid, -size), -np.inf)
    are_due = (verdict == _COARSE) & (debts[parts] <= 0) | (debts[parts] == -np.inf) & (low < high) | is_due
    due = np.union1d(parts[are_due | (verdict == _MISFIT)], replaced).astype(np.int64)
    if not due.size:
        return False
    ends, is_among = np.full((2, due.size), [[np.inf], [-np.inf]], np.float32), np.isin(parts, due)
    for end, extreme, found in zip(ends, (np.minimum, np.maximum), (low, high)):
        extreme.at(end, np.searchsorted(due, parts[is_among]), found[is_among])
    states = np.where(np.isin(due, replaced), REPLACED, np.where(debts[due] == -np.inf, NEW, USED))
    debts[due] = np.maximum(debts[due], -size) + size
    try:
        erase()
        faults += _outliers(root, out, new, parts, judged, replaced)
        _widen(root, due, *ends, states)
    finally:
        owner.changed()
    return True


def _outliers(root: Tensor, out: Tensor, new: View, parts: Array, judged: View, replaced: Any = ()) -> Iterable[Fault]:
    """Whether large new values are about to cost twice as many others half their bits, or half as many all."""
    low, high, _, growth = judged.read().reshape(4, -1)
    growth = np.where(np.isin(parts.reshape(-1), replaced), 0, growth)
    half = 2.0 ** (min(out.format.bits, 24) / 2)
    if not out.format.is_uniform or out.format.bits < 8 or not (are_wild := growth >= half).any():
        return
    worst = int(growth.argmax())
    part = _box(root, parts.reshape(-1)[[worst]])
    centre = float(part.grid.intercept.read().flat[0]) if part.grid.intercept else 0
    count = np.count_nonzero(abs(new.read() - centre) >= max(high[worst] - centre, centre - low[worst]) / half)
    zero = int(part.grid.offset.read().flat[0]) if part.grid.offset else 0
    needed = count * (2 if growth[worst] < half * half else 0.5) / np.count_nonzero(are_wild)
    if 0 < needed <= part.codes.size and needed <= np.count_nonzero(part.format.sizes(part.codes.read(), zero)):
        what = f"a write made the {out.format.name} scale {growth[worst]:.3g} times coarser for {count:,} large values"
        yield Fault("under", f"{what}, which costs the others over half their bits. Use a wider storage")


def _tell(faults: Iterable[Fault], how: Write) -> None:
    for fault in faults:
        notices.Caller().tell(fault, how.name, how.line)


def _box(root: Tensor, parts: Array) -> Tensor:
    """The least box of the root that holds those parts."""
    if not root.grid.blocks:
        return root
    spans = zip(np.unravel_index(parts, root.grid.scale.shape), root.grid.blocks, root.shape)
    return root.indexed([range(i.min() * b, min((i.max() + 1) * b, n)) if b else range(n) for i, b, n in spans])


def _widen(root: Tensor, due: Array, *given: Array) -> None:
    """In boxes that are little larger than the parts that are due."""
    parts, views = _box(root, due), []
    if parts.codes.size > 4 * due.size * owners.part_size(root) + _CALL:
        for half in (slice(due.size // 2), slice(due.size // 2, None)):
            _widen(root, due[half], *(x[half] for x in given))
        return
    index = np.unravel_index(due, root.grid.scale.shape) if root.grid.blocks else ()
    for numbers, other, dtype in zip(given, (np.inf, -np.inf, KEPT), (F32, F32, I32)):
        spread = np.full(parts.grid.scale.shape, other, dtype)
        spread[tuple(i - i.min() for i in index)] = numbers if index else numbers[0]
        views.append(View.of(spread))
    planned(_widened, parts, *views)


def _rewritten(parts: Tensor, new: View, how: Write, judged: View | None) -> Tensor:
    ends = judged and [_row(judged, i) for i in range(2)]
    regridding.rewritten(results.job_for(parts, how, ()), parts, new, how, ends)
    return parts


def _stored(out: Tensor, new: View, how: Write) -> Tensor:
    return regridding.stored(results.job_for(out, how, ()), out, new, how)


def _widened(parts: Tensor, *given: View) -> Tensor:
    return regridding.widened(Job.on("requantize", [parts]), parts, *given)


def _erased(out: Tensor, new: View) -> Tensor:
    """Values that are about to be replaced must not hold a scale wide."""
    job = Job.on("assign", [out])
    return results.quantize(job, plain(new), out) if out.format.has_intercept else results.filled(job, out)


def _judged(out: Tensor, new: View) -> View:
    """For each of its scales: the ends of the new values' range, what is wrong with it, and how far it must grow."""
    job, grid = Job.on("range", [out]), out.grid
    low, high = fitting.ranges(job, plain(new), out.format, grid.blocks)
    covers, is_coarse, _ = regridding.verdicts(form := grid.form("old"))
    ends = e.at_most(LOW, form.intercept), e.at_least(HIGH, form.intercept)  # with the other values, which lie there
    is_coarse = is_coarse | e.equal(LOW, HIGH) if out.format.has_intercept else is_coarse
    verdict = e.select(covers, is_coarse.to(F32) * _COARSE, _MISFIT)
    growth = e.select(covers | e.equal(*ends), 0, regridding.verdicts(form, *ends)[2] / abs(form.scale))
    found = job.allocate((4, *low.shape), F32)
    inputs = {f"old_{name}": view for name, view in grid.parameters.items()} | {"low": low, "high": high}
    job.map("range", Elementwise((LOW, HIGH, verdict, growth), tuple(_row(found, i) for i in range(4)), inputs))
    return found


def _row(rows: View, i: int) -> View:
    return rows.indexed([i, *map(range, rows.shape[1:])])
