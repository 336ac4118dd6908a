"""One signature's tape, the programs that were made from it, and the results of a call."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import wrap
from .._base import recording, settings
from .._base.checks import Array
from .._base.recording import StandIn, Untraceable
from .._engine import results, roots
from .._engine.grid import usual
from .._engine.job import order_of, values
from .._engine.tensor import Tensor
from .._ir.buffer import Buffer, SharedBuffer
from .._ir.plan import picker
from .._ir.primitives import Backend
from .._ir.view import View
from . import access, composites, elementwise, indexing, layers, reductions, shapes, signature  # noqa: F401
from .captures import Search
from .effects import Swap
from .numbers import Book, Number
from .program import Program
from .recorder import Entry, Recorder, mapped
from .signature import Call
from .value import Item, Value

MOST_PROGRAMS = 64


class _Output(NamedTuple):
    """A result that lies at those `places`, or that is the `argument` of that number among the arrays."""

    tensor: Tensor
    places: list[int]
    shifts: list[int | None]
    lengths: list[int | None]
    is_scalar: bool
    is_writable: bool
    argument: int | None


class Ready(NamedTuple):
    program: Program
    outputs: list[_Output]


class Trace:
    def __init__(self, function: Callable[..., Any], given: Any, call: Call, search: Search, backend: Backend) -> None:
        """`given` has the arguments, the keywords, and what the `search` has found."""
        self._backend, self._book = backend, Book(call.numbers)
        recorder = Recorder(backend, self._book, call.buffers)
        self._arguments = [Value(recorder, item) for item in call.items(backend.home, recorder.roots)]
        arrays, numbers, same = iter(self._arguments), iter(self._book.arguments), dict[int, Value]()

        def stand_in(x: Any, is_captured: bool) -> Any:
            if signature.is_array(x):
                value = same.setdefault(id(x), next(arrays))
                value._source = x if is_captured else value._source
                return value
            return next(numbers) if signature.is_number(x) and not is_captured else x

        args, kwargs = signature.rebuilt(given[:2], lambda x: stand_in(x, False), always=True)
        captured = signature.rebuilt(given[2], lambda x: stand_in(x, True))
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
        self._template = signature.rebuilt(result, self._kept, always=True)
        del result
        self._guards, self._watched, self._is_outdated = _guards(recorder), search.watched, swap.adds_arrays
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
        return any([array.tobytes() != contents for array, contents in self._guards])

    def prepared(self, call: Call) -> tuple[Ready, list[Any], list[Any]] | None:
        """A program for that call with its places, and the values of the numbers; None if there is none yet."""
        found = self._book.evaluated(call.numbers)
        for pins, pick in list(self._families.items()):
            for ready in self._programs.get((pins, *pick(found)), ()) if not pins or pins[-1] < len(found) else ():
                if (places := ready.program.prepared(call.buffers, found)) is not None:
                    return ready, places, found
        return None

    def replay(self, call: Call) -> None:
        """Adds the program for that call."""
        self._book.values = self._book.evaluated(call.numbers)
        recorder = Recorder(self._backend, self._book, call.buffers)
        items = dict(zip(map(id, self._arguments), call.items(self._backend.home, recorder.roots)))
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
        entry = Entry(_finished, (list(self._results.values()),), {}, self._options, "", None)
        items = recorder.played(entry, item_of)
        program = Program(recorder, [buffer for item in items for buffer in item.tensor.buffers])
        places = iter(program.kept)
        outputs = [
            _Output(
                item.tensor,
                [next(places) for _ in item.tensor.buffers],
                [None if x is None else x._place for x in item.shifts],
                [None if x is None else x._place for x in item.lengths],
                is_scalar=item.is_scalar,
                is_writable=item.is_writable or item.is_current is not None,
                argument=own.get(key),
            )
            for key, item in zip(self._results, items)
        ]
        pins = tuple(sorted(recorder.pins))
        self._families.setdefault(pins, picker(pins))
        alike = self._programs.setdefault((pins, *[recorder.pins[place] for place in pins]), [])
        alike[:] = [Ready(program, outputs), *alike[:3]]
        if len(self._programs) > MOST_PROGRAMS:
            self._programs.popitem(last=False)

    def run(self, call: Call, ready: Ready, places: list[Any], numbers: list[Any]) -> Any:
        program = ready.program
        memory = {place: call.buffers[place].host for place, _ in call.spans}
        written = [call.buffers[place] for place in program.written]
        if not all([buffer.is_writable for buffer in written]):
            raise ValueError("the array is read-only: it shares the memory of a read-only array")
        try:
            program.run(places)
        finally:
            for shared in [buffer for buffer in call.buffers if type(buffer) is SharedBuffer]:
                shared.give_back()
            for buffer in written:
                if (owner := getattr(buffer, "owner", None)) and owner.cuts:
                    roots.refresh(buffer)
            if memory and getattr(self._backend, "shares_host", False):
                self._backend.synchronize()  # the user may change an ndarray as soon as the call returns
        for place in program.written:
            if place in memory:
                _write_back(call, place, memory[place])
        program.check(places)
        made = {key: _result(x, call, places, numbers, memory) for key, x in zip(self._results, ready.outputs)}
        if type(self._template) is Value:
            return made[id(self._template)]
        return signature.rebuilt(self._template, functools.partial(_leaf, made, numbers), always=True)


def _leaf(made: dict[int, Any], numbers: list[Any], x: Any) -> Any:
    if isinstance(x, StandIn):
        return numbers[x._place] if type(x) is Number else made[id(x)]
    return x.copy() if isinstance(x, np.ndarray) else x


def _has_shape(recorder: Recorder, item: Item, seen: Item) -> bool:
    return all(a is b or recorder.pin(a) == recorder.pin(b) for a, b in zip(item.seen_shape, seen.seen_shape))


def _guards(recorder: Recorder) -> list[tuple[Array, bytes]]:
    """The constants that outlive the trace, and so may be written between calls, each with its bytes."""
    guards = [(array, copy.tobytes()) for ref, copy in recorder.strangers.values() if (array := ref()) is not None]
    is_written = any(buffer.derived is not kept for buffer, kept in recorder.coded_strangers.items())
    if is_written or any(array.tobytes() != contents for array, contents in guards):
        raise Untraceable("a write to an array that is neither an argument nor plainly captured")
    return guards


def _finished(recorder: Recorder, items: Sequence[Item]) -> list[Item]:
    """An unrounded result is its exact codes if it has any, or else is fitted."""
    found, job = [], recorder.job("quantize")._replace(name="rounding the result")
    for x in map(access.coded, items):
        if x.storage and not x.is_coded:
            x = access.pinned(recorder, x) if x.storage.is_shifted else access.bucketed(recorder, x)
            tensor = access.settled(recorder, x)
            real = access.masked(recorder, x, values(tensor), range(x.ndim), 0)._replace(
                order=order_of([tensor], x.shape)
            )
            assert x.storage is not None
            x = Item(results.quantize(job, real, usual(x.storage, x.blocks), "acl"), lengths=x.lengths)
        found.append(x)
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
    tensor = output.tensor.with_buffers(iter([places[place] for place in output.places]))
    if output.shifts:
        pairs = zip(tensor.views, output.shifts)
        tensor = tensor.with_views([x if i is None else x._replace(start=x.start + numbers[i]) for x, i in pairs])
    if output.lengths:
        tensor = tensor.indexed([range(n if i is None else numbers[i]) for n, i in zip(tensor.shape, output.lengths)])
    if not tensor.format.is_plain:
        return wrap(tensor)
    view: View = tensor.codes
    if not view.size:
        return np.empty(view.shape, view.dtype)
    if (found := memory.get(output.places[0])) is None:
        found = memory[output.places[0]] = view.buffer.read(0, view.buffer.nbytes)
    array = np.ndarray(view.shape, view.dtype, found, view.start * view.dtype.itemsize, view.byte_strides)
    if not output.is_writable:
        array.flags.writeable = False
    return array[()] if output.is_scalar else array
