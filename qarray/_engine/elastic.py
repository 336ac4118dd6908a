"""Writes to elastic arrays.

A write that fills a fair share of the parts it touches refits them all, on the device. Any other must cost no more than
its own size: it looks at a whole part only if a value does not fit, which doubling makes rare, or if the grid seems too
coarse and earlier writes have paid for the look.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.checks import Array
from .._formats.table import FLOAT32
from .._ir import expr as e
from .._ir.expr import F32, I32
from .._ir.primitives import Stage
from .._ir.view import View
from . import fitting, indexing, regridding, results, roots
from .grid import Grid
from .job import Job, plain, values
from .planning import planned
from .regridding import HIGH, KEPT, LOW, NEW, REPLACED, USED
from .tensor import Tensor

# A write pays for looking at this many elements for each of its own, and for this many more.
_SHARE, _FREE = 8, 1 << 14
_CALL = 1 << 19  # elements that take as long as a call
_MISFIT, _COARSE = 1, 2

Fill = Callable[[Tensor], Any]  # writes the new values to a float32 tensor


def write(name: str, out: Tensor, fill: Fill, is_masked: bool = False, updates: bool = False) -> None:
    """With `is_masked`, `fill` leaves some values as they are. With `updates`, it makes them from the old ones."""
    root = roots.root_of(out)
    parts, place = roots.around(out.codes, root)
    if parts.codes.size <= _SHARE * out.codes.size + _FREE:
        keeps = is_masked or parts.codes.size > out.codes.size
        new = planned(_floats, parts, keeps)
        fill(_as_tensor(place._replace(buffer=new.buffer, dtype=F32)))
        try:
            adds = updates and not keeps and name in regridding.INCREMENTS
            planned(_rewritten, name, parts, new, not (keeps or updates), adds)
        finally:
            roots.refresh(root.codes.buffer)
        return
    fill(_as_tensor(new := planned(_floats, out, is_masked)))
    _make_room(root, out, new, roots.parts_of(out, root), lambda: planned(_erased, out, new))
    planned(_stored, name, out, new)


def scatter(tensor: Tensor, index: indexing.Index, fill: Fill) -> None:
    """`write`, to the elements that index arrays pick."""
    root, view, chosen = roots.root_of(tensor), tensor.indexed(index.basic), indexing.gather(tensor, index)
    if 0 in chosen.shape:
        return
    fill(_as_tensor(new := planned(_floats, chosen, False)))
    firsts, sizes = _runs(view, index)
    parts = roots.parts_at(firsts, root)
    distinct = np.unique(firsts, return_index=True)[1]
    touched, which = np.unique(parts.flat[distinct], return_inverse=True)
    replaced = touched[np.bincount(which, sizes.flat[distinct]) == roots.part_size(root)]
    parts = parts[tuple(map(slice, chosen.grid.scale.shape))] if chosen.grid.blocks else np.asarray(parts.flat[0])

    def erase() -> None:
        indexing.scatter(view.codes, index, planned(_erased, chosen, new).codes)

    if _make_room(root, chosen, new, parts, erase, replaced):
        chosen = indexing.gather(tensor, index)
    try:
        planned(_stored, "assign", chosen, new)
    finally:
        indexing.scatter(view.codes, index, chosen.codes)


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
    root: Tensor, out: Tensor, new: View, parts: Array, erase: Callable[[], Any], replaced: Any = ()
) -> bool:
    """Whether any grid may have changed. `parts` has the root's for each of the scales of `out`."""
    owner, size = root.codes.buffer.owner, roots.part_size(root)
    if owner.debts is None:
        owner.debts = np.full(root.grid.scale.size, -np.inf, np.float32)
    low, high, verdict = planned(_judged, out, new).read().reshape(3, -1)
    parts, debts = parts.reshape(-1), owner.debts
    paid = (_SHARE * new.size + _FREE) / parts.size
    debts[parts] = np.where(debts[parts] > -np.inf, np.maximum(debts[parts] - paid, -size), -np.inf)
    is_due = (verdict == _COARSE) & (debts[parts] <= 0) | (debts[parts] == -np.inf) & (low < high)
    due = np.union1d(parts[is_due | (verdict == _MISFIT)], replaced).astype(np.int64)
    if not due.size:
        return False
    ends, is_among = np.full((2, due.size), [[np.inf], [-np.inf]], np.float32), np.isin(parts, due)
    for end, extreme, found in zip(ends, (np.minimum, np.maximum), (low, high)):
        extreme.at(end, np.searchsorted(due, parts[is_among]), found[is_among])
    states = np.where(np.isin(due, replaced), REPLACED, np.where(debts[due] == -np.inf, NEW, USED))
    debts[due] = np.maximum(debts[due], -size) + size
    erase()
    _widen(root, due, *ends, states)
    roots.refresh(root.codes.buffer)
    return True


def _widen(root: Tensor, due: Array, *given: Array) -> None:
    """In boxes that are little larger than the parts that are due."""
    blocks = root.grid.blocks
    index = np.unravel_index(due, root.grid.scale.shape) if blocks else ()
    box = [
        range(i.min() * b, min((i.max() + 1) * b, n)) if b else range(n) for i, b, n in zip(index, blocks, root.shape)
    ]
    if math.prod(map(len, box)) > 4 * due.size * roots.part_size(root) + _CALL:
        for half in (slice(due.size // 2), slice(due.size // 2, None)):
            _widen(root, due[half], *(x[half] for x in given))
        return
    parts, views = root.indexed(box) if blocks else root, []
    for numbers, other, dtype in zip(given, (np.inf, -np.inf, KEPT), (F32, F32, I32)):
        spread = np.full(parts.grid.scale.shape, other, dtype)
        spread[tuple(i - i.min() for i in index)] = numbers if blocks else numbers[0]
        views.append(View.of(spread))
    planned(_widened, parts, *views)


def _as_tensor(floats: View) -> Tensor:
    return Tensor(floats, Grid.unit(FLOAT32))


def _floats(x: Tensor, keeps: bool) -> View:
    job = Job.on("dequantize", [x])
    return job.compute(values(x)) if keeps else job.allocate(x.shape, F32)


def _rewritten(name: str, parts: Tensor, new: View, replaces: bool, adds: bool) -> Tensor:
    regridding.rewritten(Job.on(name, [parts]), parts, new, replaces, adds=adds)
    return parts


def _stored(name: str, out: Tensor, new: View) -> Tensor:
    return regridding.stored(Job.on(name, [out]), out, new)


def _widened(parts: Tensor, *given: View) -> Tensor:
    return regridding.widened(Job.on("requantize", [parts]), parts, *given)


def _erased(out: Tensor, new: View) -> Tensor:
    """Values that are about to be replaced must not hold a grid wide."""
    job = Job.on("assign", [out])
    return results.quantize(job, plain(new), out) if out.format.has_intercept else results.filled(job, out)


def _judged(out: Tensor, new: View) -> View:
    """For each of its scales: the ends of the new values' range, and what is wrong with the grid for those."""
    job, grid = Job.on("range", [out]), out.grid
    low, high = fitting.ranges(job, plain(new), out.format, grid.blocks)
    covers, is_coarse = regridding.verdicts(grid.form("old"))
    is_coarse = is_coarse | e.equal(LOW, HIGH) if out.format.has_intercept else is_coarse
    verdict = e.select(covers, is_coarse.to(F32) * _COARSE, _MISFIT)
    found = job.allocate((3, *low.shape), F32)
    inputs = {f"old_{name}": view for name, view in grid.parameters.items()} | {"low": low, "high": high}
    job.map(
        "range",
        Stage((LOW, HIGH, verdict), tuple(found.indexed([i, *map(range, low.shape)]) for i in range(3)), inputs),
    )
    return found
