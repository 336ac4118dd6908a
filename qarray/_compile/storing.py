"""Writes to items, whatever run-time lengths and shifts they have."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._base import checks
from .._base.recording import Untraceable
from .._engine import regridding, results, roots
from .._engine.job import Formula, plain, values
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir.elements import bits_of, group_of, is_packed
from .._ir.expr import BOOL, F32, I64
from .._ir.losses import FINITE, WRITE
from .._ir.view import View
from . import access
from .recorder import Recorder
from .value import Item


def store(
    recorder: Recorder,
    target: Any,
    source: Item,
    where: Item | None = None,
    rule: str = "half_even",
    overflow: str = "saturate",
    kind: int | None = WRITE,
    op: str = "assign",
    updates: bool = False,
) -> None:
    """Losses of that `kind` are reported. If it `updates`, the source was made from the target."""
    if type(target) is not Item or not target.is_writable or target.tensor.codes.overlaps_itself:
        raise Untraceable("a write to an array that is read-only, or that was not made with like= or a *_like function")
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = access.pinned(recorder, source, [0])
        source = access.viewed(source, lambda x: x.indexed([0, *map(range, x.shape[1:])]), lengths=source.lengths[1:])
    if is_same(source, target):
        return
    (target, source, *masks), lengths = access.aligned(recorder, [target, source, *([where] if where else ())])
    for name, x in zip(("value", "where"), (source, *masks)):
        checks.broadcasts_to(name, x.shape, "the array", target.shape)
    if any(length is not own for length, own in zip(lengths, target.each_length)):
        raise Untraceable("a write of a run-time length to an axis of length 1")
    if target.tensor.format.is_elastic:
        return _elastic(recorder, op, target, source, masks[0] if masks else None, updates)
    old, new, out = access.settled(recorder, target), access.settled(recorder, source), target.tensor.codes
    tests = [values(access.settled(recorder, mask), "mask") for mask in masks]
    tests += filter(None, [access.inside(recorder, out.shape, lengths, range(out.ndim))])
    test = functools.reduce(lambda a, b: a.then(a.expr.to(BOOL) & b.expr, b.inputs), tests) if tests else None
    if new.grid == old.grid:
        codes = plain(new.codes)
        if test is not None:
            kept = plain(old.codes, "old")
            codes = codes.then(e.select(test.expr.to(BOOL), codes.expr, kept.expr), {**test.inputs, **kept.inputs})
    else:
        real = values(new)
        real = real.then(real.expr.to(F32)) if target.storage else real
        job = recorder.job("assign")._replace(name=op)
        codes = results.written(job, real, old, target.tensor, rule, overflow, kind, test, line=recorder.line)
    _put(recorder, codes, out, target.shifts[0] if target.shifts else None)


def is_same(a: Any, b: Item) -> bool:
    """Whether they are one view."""
    if type(a) is not Item:
        return False
    places = [(x.tensor.codes, tuple(map(id, x.shifts[:1] + x.lengths))) for x in (a, b)]
    return places[0] == places[1] and a.tensor.format is b.tensor.format


def _put(recorder: Recorder, codes: Formula, out: View, shift: Any) -> None:
    job, codes = recorder.job("assign"), codes._replace(shape=out.shape)
    if shift is not None:
        new_codes = job.compute(codes, out.dtype)
        if is_packed(out.dtype):
            bits, group = bits_of(out.dtype), group_of(out.dtype)
            if out.strides[-1:] != (1,) or not recorder.holds(
                _divides, group, shift, out.start, out.shape[-1], *out.strides[:-1]
            ):
                raise Untraceable(
                    f"a write of {bits}-bit codes at a run-time position, in rows that are not whole bytes"
                )
            new_codes, out, shift = _as_bytes(new_codes), _as_bytes(out), shift * bits // 8
        codes = plain(new_codes)
        codes = codes.then(e.shifted(codes.expr, e.variable("shift", I64)), {"shift": recorder.number(shift, I64)})
    job.store(codes, out)


def _elastic(recorder: Recorder, op: str, target: Item, source: Item, where: Item | None, updates: bool) -> None:
    """The program cannot stop to see whether the values fit, so it refits every part that the write may touch."""
    view, job = target.tensor, recorder.job("assign")._replace(name=op)
    if 0 in view.shape:
        return
    if (root := recorder.roots.get(view.codes.buffer)) is None:
        raise Untraceable("a write to an elastic array, of which an argument is a view that cuts blocks")
    parts, place = (root, view.codes) if target.shifts else roots.around(view.codes, root)
    is_cut = view.grid.scale.buffer is not root.grid.scale.buffer
    is_ragged = any(block > 1 and n % block for n, block in zip(view.shape, view.grid.blocks))
    is_whole = parts.codes.size == view.codes.size or (roots.part_size(view) == roots.part_size(root) and not is_ragged)
    if is_whole and not (is_cut or updates or where or target.lengths):
        real = values(access.settled(recorder, source))
        real = plain(job.compute(real.then(real.expr.to(F32))._replace(shape=view.shape)))
        grid = regridding.fitted(job, real, view)
        new = Tensor(view.codes, grid)
        shifts = target.shifts or (None,) * len(view.buffers)
        for found, out, shift in zip(new.views[1:], view.views[1:], shifts[1:], strict=True):
            _put(recorder, plain(found), out, shift)
        codes = results.written(job, real, new, new, "half_even", "saturate", FINITE, line=recorder.line)
        _put(recorder, codes, view.codes, shifts[0])
        return
    floats = job.compute(values(parts))
    window = Tensor.plain(place._replace(buffer=floats.buffer, dtype=F32))
    store(recorder, Item(window, lengths=target.lengths, shifts=target.shifts[:1]), source, where)
    adds = (
        updates
        and op in regridding.INCREMENTS
        and parts.codes.size == view.codes.size
        and not (where or target.lengths)
    )
    regridding.rewritten(job, parts, floats, False, recorder.line, adds)


def _divides(divisor: int, *numbers: int) -> bool:
    return not any(number % divisor for number in numbers)


def _as_bytes(codes: View) -> View:
    start, length, *strides = (n * bits_of(codes.dtype) // 8 for n in (codes.start, codes.shape[-1], *codes.strides))
    return View(codes.buffer, np.dtype(np.uint8), (*codes.shape[:-1], length), (*strides[:-1], 1), start)


def into(recorder: Recorder, out: Any, result: Any) -> Any:
    """The `out=` of a function that is no ufunc."""
    if out is None or result is NotImplemented:
        return result
    if type(out) is Item and (out.ndim != result.ndim or not np.can_cast(result.dtype, out.dtype, "same_kind")):
        return NotImplemented
    store(recorder, out, result)
    return out
