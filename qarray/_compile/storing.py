"""Writes inside a compiled function: at run-time positions, to its own results, and to elastic arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._array import QArray, wrap, writes
from .._array.writes import ByNumber
from .._engine import elastic, exact, fitting, owners, regridding, results
from .._engine.job import Formula, Job, plain, values
from .._engine.owners import Owner
from .._engine.results import Source, Write
from .._engine.tensor import Tensor
from .._formats.format import Format
from .._formats.table import UINT8
from .._ir import expr as e
from .._ir import writing
from .._ir.elements import bits_of, group_of, is_packed
from .._ir.expr import BOOL, I64, Expr
from .._ir.losses import RANGE, Note
from .._ir.plan import Placeholder
from .._ir.primitives import Elementwise
from .._ir.recording import Untraceable
from .._ir.view import View
from . import access
from .recorder import Recorder
from .value import AbstractValue

TO_A_CONSTANT = "a write to an array that is read-only, or that is not traced"
# A stop for the host takes as long as so many elements do on a CPU. The first few are always made.
_STOP, _FIRST_STOPS = 1 << 16, 2


class Unprepared(BaseException):
    """The elastic array of that number among the arguments must first lay out its parameters for `storage`."""

    def __init__(self, argument: int, storage: Format | None) -> None:
        self.argument, self.storage = argument, storage


def target_of(recorder: Recorder, out: QArray) -> AbstractValue:
    """What a handler means by that array, which may stand for one at a run-time position."""
    codes = out._tensor.codes
    sharing = [
        (array._tensor.codes, item) for array, item in recorder.operands if array._tensor.codes.buffer is codes.buffer
    ]
    found = next((item for view, item in sharing if view == codes), None)
    if found is None and not any(item.shifts or item.lengths for _, item in sharing):
        found = AbstractValue(out, all(item.is_writable for _, item in sharing))
    if found is None or not found.is_writable or type(codes.buffer) is not Placeholder:
        raise Untraceable(TO_A_CONSTANT)
    return found


def write(
    recorder: Recorder,
    out: QArray,
    is_fixed: bool,
    how: Write,
    source: Source,
    args: Sequence[Any],
    where: View | None,
    by_number: ByNumber | None,
) -> None:
    target, old = target_of(recorder, out), out._tensor
    owner, given = None if is_fixed else target.array._owner, writes.operands(old, tuple(args))
    how = how._replace(line=recorder.line, kind=None if old.format.is_float else how.kind)
    if 0 in old.shape:
        return
    if owner is None or target.shifts or target.lengths or target.tensor.codes.size != owner.root.codes.size:
        by_number = None  # `out` may be a whole array that stands for a part
    if owner is not None and owner.argument is not None and _repays_floats(recorder, owner, old):
        recorder.lent.setdefault(owner, (owner.root, how.line))
        owner.is_asked = False
    is_unrounded = target.tensor.codes.buffer in recorder.shadows or (owner is not None and not owner.is_asked)
    if not (is_unrounded or owner or target.shifts or target.lengths or old.format.is_float):
        writes.rounded_into(old, how, where, source, *given)
        return
    job, real, test = (
        recorder.job(how.name)._replace(line=how.line),
        source(old, *given),
        where and plain(where, "mask"),
    )
    if within := access.inside(recorder, old.shape, target.lengths, range(target.ndim)):
        test = within.then(within.expr & test.expr.to(BOOL), test.inputs) if test else within
    if is_unrounded:
        _unrounded(recorder, job, target, elastic.with_kept(results.unrounded(old), real, test), by_number)
    elif owner is None:
        _put(
            recorder,
            job,
            results.written(job, real, old, target.tensor, how, test),
            target.tensor.codes,
            access.shifts_of(target)[0],
        )
    else:
        how = how._replace(updates=how.updates or test is not None)
        _elastic(recorder, job, target, owner, elastic.with_kept(old, real, test), how, by_number)


def _repays_floats(recorder: Recorder, owner: Owner, out: Tensor) -> bool:
    """Whether so many small writes have stopped for the host that the argument is better held as floats from now on."""
    stops, size = recorder.stops[owner], _STOP * (16 if recorder.backend.device.kind == "gpu" else 1)
    is_exact = owner.root.format.is_uniform and not owner.root.format.holds_sums  # as floats and back
    return is_exact and stops >= _FIRST_STOPS and out.codes.size <= 8 * size and owner.root.codes.size <= stops * size


def written_back(recorder: Recorder) -> None:
    """At the function's end, arguments that were held as floats are rounded, by one write each."""
    for owner, (root, line) in recorder.lent.items():
        floats = values(results.unrounded(owner.root))
        del recorder.shadows[root.codes.buffer]
        owner.changed(root)
        how = Write("assign", kind=RANGE, updates=True, line=line)
        _elastic(recorder, recorder.job(how.name), AbstractValue(wrap(root)), owner, floats, how, None)


def _put(recorder: Recorder, job: Job, codes: Formula, out: View, shift: Any) -> None:
    codes = codes._replace(shape=out.shape, order=None)
    if shift is not None:
        new_codes = job.compute(codes, out.dtype)
        if is_packed(out.dtype):
            bits, group = bits_of(out.dtype), group_of(out.dtype)
            lengths = shift, out.start, *out.shape[-1:], *out.strides[:-1]
            if out.strides[-1:] != (1,) or not recorder.holds(_divides, group, *lengths):
                raise Untraceable(
                    f"a write of {bits}-bit codes at a run-time position, in rows that are not whole bytes"
                )
            new_codes, out, shift = _as_bytes(new_codes), _as_bytes(out), shift * bits // 8
        codes = plain(new_codes)
        codes = codes.then(e.shifted(codes.expr, e.variable("shift", I64)), {"shift": recorder.number(shift, I64)})
    job.store(codes, out)


def _divides(divisor: int, *numbers: int) -> bool:
    return not any(number % divisor for number in numbers)


def _as_bytes(codes: View) -> View:
    start, length, *strides = (n * bits_of(codes.dtype) // 8 for n in (codes.start, codes.shape[-1], *codes.strides))
    return View(codes.buffer, UINT8.dtype, (*codes.shape[:-1], length), (*strides[:-1], 1), start)


def _unrounded(recorder: Recorder, job: Job, target: AbstractValue, real: Formula, by_number: ByNumber | None) -> None:
    """Nobody asked for this array to be rounded, so its floats are written. Codes are made only if they are used."""
    owner, buffer = target.array._owner, target.tensor.codes.buffer
    root = owner.root if owner else recorder.wholes[buffer]
    if buffer not in recorder.shadows:
        results.shadowed(job, values(root), root)
    _put(recorder, job, real, results.unrounded(target.tensor).codes, access.shifts_of(target)[0])
    floats = values(results.unrounded(root))
    if owner is None:
        results.quantize(job, floats, root)
    elif by_number and (grid := exact.in_place(root, *by_number)):
        owner.changed(Tensor(root.codes, grid))
    else:
        codes = root.codes._replace(buffer=job.allocate(root.shape, root.codes.dtype).buffer)
        new = Tensor(codes, fitting.fit(job, floats, fitting.like(root.grid)))
        results.quantize(job._replace(name="rounding the result"), floats, new, is_fitted=True)
        recorder.shadows[codes.buffer] = recorder.shadows[buffer]
        owner.changed(new)


def _elastic(
    recorder: Recorder,
    job: Job,
    target: AbstractValue,
    owner: Owner,
    real: Formula,
    how: Write,
    by_number: ByNumber | None,
) -> None:
    storage = by_number and exact.format_for(owner.root.format, *by_number)
    if owner.argument is None:
        owners.own(owner, storage)
    elif owners.writable_grid(owner.root.grid, storage).layout != owner.root.grid.layout:
        raise Unprepared(owner.argument, storage)
    for other in [other for buffer in owner.root.buffers[1:] for other in recorder.sharers.pop(buffer, ())]:
        owners.own(other)
    root, view, shifts = owner.root, target.tensor, access.shifts_of(target)
    if root.grid.blocks and not how.updates and owners.fills_its_parts(view, root):  # nothing is left to decide
        new = job.compute(real)
        fitted = Tensor(view.codes, regridding.fitted(job, plain(new), view))
        for found, out, shift in zip(fitted.views[1:], view.views[1:], shifts[1:], strict=True):
            _put(recorder, job, plain(found), out, shift)
        _put(recorder, job, regridding.covered(job, fitted, new, how, True), view.codes, shifts[0])
    else:
        numbers = (
            recorder.number(0 if shifts[0] is None else shifts[0], I64),
            *([by_number[1]] if by_number and storage else []),
        )
        step = functools.partial(_on_host, root, view.grid.blocks, how, by_number and by_number[0])
        note = Note(how.name, 0, 0, root.format, (*root.views, *numbers), on_host=step, written=len(root.views))
        job.map(job.op, Elementwise((real.expr,), (view.codes,), real.inputs, note))
        recorder.stops[owner] += 1
    owner.changed()


def _on_host(root: Tensor, blocks: Any, how: Write, ufunc: Any, kernel: Elementwise, views: Sequence[View]) -> None:
    """The eager write, of the values that the fused kernel gives."""
    root, (shift, *number), (codes,) = (
        root.with_views(views[: len(root.views)]),
        views[len(root.views) :],
        kernel.outputs,
    )
    owner = (codes.buffer.owner and codes.buffer.owner()) or Owner(root)
    out = owners.rebased(codes._replace(start=codes.start + int(shift.read())), blocks, root)

    def write() -> None:
        if not (number and elastic.rescaled(owner, ufunc, *number)):
            elastic.write(
                owner,
                out,
                how._replace(updates=False) if number else how,
                None,
                _values,
                kernel.exprs[0],
                tuple(kernel.inputs),
                *kernel.inputs.values(),
            )

    writing.whole(None, write)


def _values(out: Tensor, expr: Expr, names: tuple[str, ...], *views: View) -> Formula:
    return Formula(expr, dict(zip(names, views)), out.shape)
