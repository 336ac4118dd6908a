"""One signature's tape, the programs that were made from it, and the results of a call."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import wrap
from .._base import settings
from .._base.checks import Array
from .._base.trees import rebuilt
from .._engine import owners
from .._engine.tensor import Tensor
from .._ir import recording, writing
from .._ir.buffer import Buffer, SharedBuffer
from .._ir.graph import Made, Outcome
from .._ir.plan import picker
from .._ir.primitives import Backend
from .._ir.recording import StandIn, Untraceable
from .._ir.view import View
from . import access, lengths, signature, storing
from .captures import Search
from .effects import Swap
from .numbers import Book, Number
from .program import Program
from .recorder import Entry, Recorder, mapped
from .signature import Call
from .value import Item, Value

MOST_PROGRAMS = 64
Recorder.applied, Recorder.write, Recorder.target_of = lengths.applied, storing.write, storing.target_of


class _Output(NamedTuple):
    """A result that lies at those `places`, or that is the `argument` of that number among the arrays.

    An elastic one that is a view of a new array has that `root`, which lies at the rest of the places.
    """

    tensor: Tensor
    places: list[int]
    shifts: list[int | None]
    lengths: list[int | None]
    is_scalar: bool
    is_writable: bool
    argument: int | None
    is_elastic: bool
    root: Tensor | None


class Ready(NamedTuple):
    program: Program
    outputs: list[_Output]


class Trace:
    def __init__(self, function: Any, given: Any, call: Call, search: Search, backend: Backend, op: str) -> None:
        """`given` has the arguments, the keywords, and what the `search` has found. An `op` names every launch."""
        self._backend, self._book, self._op = backend, Book(call.numbers), op
        self._assumed: dict[int, Outcome] = {}
        recorder = Recorder(backend, self._book, call.buffers, {})
        self._arguments = [Value(recorder, item) for item in call.items(backend.home)]
        arrays, numbers, same = iter(self._arguments), iter(self._book.arguments), dict[int, Value]()

        def stand_in(x: Any, is_captured: bool) -> Any:
            if signature.is_array(x):
                value = same.setdefault(id(x), next(arrays))
                value._source = x if is_captured else value._source
                return value
            return next(numbers) if signature.is_number(x) and not is_captured else x

        args, kwargs = rebuilt(given[:2], lambda x: stand_in(x, False), always=True)
        captured = rebuilt(given[2], lambda x: stand_in(x, True))
        handed = [args, kwargs, captured]
        before = signature.outline(handed)
        token = recording.recorder.set(recorder)
        try:
            with Swap(search, captured) as swap:
                result = function(*args, **kwargs)
        finally:
            recording.recorder.reset(token)
            for value in self._arguments:
                value._source = value._source if recorder.is_disturbed else None
        if recorder.is_disturbed:
            raise Untraceable("a captured array that another thread used during the trace")
        if signature.outline(handed) != before:
            raise Untraceable(
                "a change to a list, dict or object that holds arguments or arrays; return the new arrays"
            )
        self._results: dict[int, Value] = {}
        self._template = rebuilt(result, self._kept, always=True)
        del result
        self._guards, self._watched, self._is_outdated = _guards(recorder), search.watched, swap.adds_arrays
        self._roots = [(x._owner, x._owner.root) for _, x in recorder.coded_constants.values() if x._owner]
        self._tape, self._options = recorder.tape, settings.overrides.get()
        self._families: dict[tuple[int, ...], Any] = {}
        self._programs: collections.OrderedDict[Any, list[Ready]] = collections.OrderedDict()
        self._add(recorder, lambda value: value._item)
        recorder.release()

    def _kept(self, x: Any) -> Any:
        if type(x) is Value:
            self._results[id(x)] = x
        elif not isinstance(x, StandIn) and isinstance(x, np.ndarray):
            return x.copy()
        elif not isinstance(x, (StandIn, str, bytes, int, float, complex, np.generic, type(None), type, np.dtype)):
            raise Untraceable(f"a result of type {type(x).__name__}")
        return x

    @property
    def is_stale(self) -> bool:
        if self._is_outdated or any([slot.get() is not value for slot, value in self._watched]):
            return True
        if any([owner.root is not root for owner, root in self._roots]):
            return True
        return any([array.tobytes() != contents for array, contents in self._guards])

    def prepared(self, call: Call) -> tuple[Ready, list[Any], list[Any]] | None:
        """A program for that call with its places, and the values of the numbers; None if there is none yet."""
        found = self._book.evaluated(call.numbers)
        for pins, pick in list(self._families.items()):
            for ready in (
                self._programs.get((pins, *self._assumed.items(), *pick(found)), ())
                if not pins or pins[-1] < len(found)
                else ()
            ):
                if (places := ready.program.prepared(call.buffers, found)) is not None:
                    return ready, places, found
        return None

    def replay(self, call: Call) -> None:
        """Adds the program for that call."""
        self._book.values = self._book.evaluated(call.numbers)
        recorder = Recorder(self._backend, self._book, call.buffers, self._assumed)
        items = dict(zip(map(id, self._arguments), call.items(self._backend.home)))
        for entry in self._tape:
            old, new = list[Any](), list[Any]()
            mapped(old.append, entry.result)
            made = recorder.played(entry, lambda value: items[id(value)])
            mapped(new.append, made)
            if made is NotImplemented or len(old) != len(new):
                raise Untraceable(f"an operation at {entry.line} on a slice that is empty or clipped")
            for value, item in zip(old, new):
                if type(value) is Value:
                    items[id(value)] = item
                    if item.ndim != value.ndim or (value._is_measured and not _has_shape(recorder, item, value._item)):
                        raise Untraceable(
                            f"a shape made at {entry.line}, which is looked at and depends on run-time numbers"
                        )
        self._add(recorder, lambda value: items[id(value)])

    def _add(self, recorder: Recorder, item_of: Callable[[Value], Item]) -> None:
        own = {id(value): i for i, value in enumerate(self._arguments)}
        entry = Entry(None, tuple(self._results.values()), {}, self._options, "", None)
        items, tensors, roots = zip(*found) if (found := recorder.played(entry, item_of, _finished)) else ((), (), ())
        buffers = [[*x.buffers, *(root.buffers if root else ())] for x, root in zip(tensors, roots)]
        program = Program(recorder, [buffer for each in buffers for buffer in each], self._op)
        places = iter(program.kept)
        outputs = [
            _Output(
                tensor,
                [next(places) for _ in each],
                [None if x is None else x._place for x in item.shifts],
                [None if x is None else x._place for x in item.lengths],
                is_scalar=item.is_scalar,
                is_writable=item.is_writable or item.is_current is not None,
                argument=own.get(key),
                is_elastic=item.array.elastic,
                root=root,
            )
            for key, item, tensor, root, each in zip(self._results, items, tensors, roots, buffers)
        ]
        pins = tuple(sorted(recorder.pins))
        self._families.setdefault(pins, picker(pins))
        alike = self._programs.setdefault((pins, *self._assumed.items(), *[recorder.pins[place] for place in pins]), [])
        alike[:] = [Ready(program, outputs), *alike[:3]]
        if len(self._programs) > MOST_PROGRAMS:
            self._programs.popitem(last=False)

    def assume(self, number: int, outcome: Outcome) -> None:
        self._assumed = {i: x for i, x in self._assumed.items() if i < number} | {number: outcome}

    def forget_refusals(self) -> None:
        """No launch checks an outcome that made no parameters, so it cannot be kept for later calls."""
        if self._assumed:
            self._assumed = {i: x for i, x in self._assumed.items() if any(type(item) is Made for item in x)}

    def run(self, call: Call, ready: Ready, places: list[Any], numbers: list[Any]) -> Any:
        program = ready.program
        memory = {place: call.buffers[place].host for place, _ in call.spans}
        written = [call.buffers[place] for place in program.written]
        if not all([buffer.is_writable for buffer in written]):
            raise ValueError("the array is read-only: it shares the memory of a read-only array")
        try:
            writing.in_turn(lambda: _ran(program, places, written)) if written else program.run(places)
        finally:
            for shared in [buffer for buffer in call.buffers if type(buffer) is SharedBuffer]:
                shared.give_back()
            if memory and getattr(self._backend, "shares_host", False):
                self._backend.synchronize()  # the user may change an ndarray as soon as the call returns
        for place in program.written:
            if place in memory:
                _write_back(call, place, memory[place])
        program.check(places)
        made = {key: _result(x, call, places, numbers, memory) for key, x in zip(self._results, ready.outputs)}
        if type(self._template) is Value:
            return made[id(self._template)]
        return rebuilt(self._template, functools.partial(_leaf, made, numbers), always=True)


def _ran(program: Program, places: list[Any], written: list[Buffer]) -> None:
    try:
        program.run(places)
    finally:
        for owner in owners_of(written):
            owner.changed()


def owners_of(buffers: Iterable[Buffer]) -> set[owners.Owner]:
    return {owner for buffer in buffers if (owner := buffer.owner and buffer.owner())}


def _leaf(made: dict[int, Any], numbers: list[Any], x: Any) -> Any:
    if isinstance(x, StandIn):
        return numbers[x._place] if type(x) is Number else made[id(x)]
    return x.copy() if isinstance(x, np.ndarray) else x


def _has_shape(recorder: Recorder, item: Item, seen: Item) -> bool:
    return all(
        a is b or recorder.specialized(a) == recorder.specialized(b) for a, b in zip(item.seen_shape, seen.seen_shape)
    )


def _guards(recorder: Recorder) -> list[tuple[Array, bytes]]:
    """The constants that outlive the trace, and so may be written between calls, each with its bytes."""
    guards = [(array, copy.tobytes()) for ref, copy in recorder.constants.values() if (array := ref()) is not None]
    is_written = any(buffer.derived is not kept for buffer, (kept, _) in recorder.coded_constants.items())
    if is_written or any(array.tobytes() != contents for array, contents in guards):
        raise Untraceable("a write to an array that is neither an argument nor plainly captured")
    return guards


def _finished(items: Sequence[Item]) -> list[tuple[Item, Tensor, Tensor | None]]:
    """Each result with its last parameters and shifts, and any new elastic array of which it is only a view."""
    found = []
    for x in items:
        owner, x = x.array._owner, x._replace(shifts=tuple(access.shifts_of(x)) if x.shifts else ())
        is_part = (
            owner is not None and owner.argument is None and (owner.root.codes != x.tensor.codes or bool(x.lengths))
        )
        found.append((x, x.tensor, owner.root if owner and is_part else None))
    return found


def _write_back(call: Call, place: int, memory: Any) -> None:
    buffer = call.buffers[place]
    found = buffer.read(0, buffer.nbytes)
    if not np.may_share_memory(found, memory):
        for x, (own, skipped) in zip(call.ndarrays, call.spans):
            if own == place and x.flags.writeable and x.size:
                x[...] = np.ndarray(x.shape, x.dtype, found, skipped, x.strides)


def _result(output: _Output, call: Call, places: list[Buffer], numbers: list[Any], memory: dict[int, Any]) -> Any:
    if output.argument is not None:
        return call.arrays[output.argument]
    buffers = iter([places[place] for place in output.places])
    tensor = output.tensor.with_buffers(buffers)
    whole = output.root and wrap(output.root.with_buffers(buffers))  # which owns the view
    if output.shifts:
        pairs = zip(tensor.views, output.shifts)
        tensor = tensor.with_views([x if i is None else x._replace(start=x.start + numbers[i]) for x, i in pairs])
    if output.lengths:
        tensor = tensor.indexed([range(n if i is None else numbers[i]) for n, i in zip(tensor.shape, output.lengths)])
    if not tensor.format.is_plain:
        if output.places[0] >= len(call.buffers) and not output.tensor.codes.buffer.is_writable:
            tensor.codes.buffer.is_writable = False
        return wrap(tensor, output.is_elastic or whole is not None)
    view: View = tensor.codes
    if not view.size:
        return np.empty(view.shape, view.dtype)
    if (found := memory.get(output.places[0])) is None:
        found = memory[output.places[0]] = view.buffer.read(0, view.buffer.nbytes)
    array = np.ndarray(view.shape, view.dtype, found, view.start * view.dtype.itemsize, view.byte_strides)
    if not output.is_writable:
        array.flags.writeable = False
    return array[()] if output.is_scalar else array
