"""One signature's tape, the programs that were made from it, and the results of a call."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import wrap
from .._base import settings
from .._base.trees import rebuilt
from .._engine import owners
from .._engine.tensor import Tensor
from .._ir import graph, recording, writing
from .._ir.buffer import Buffer, SharedBuffer
from .._ir.graph import Made, Outcome
from .._ir.plan import picker
from .._ir.primitives import Backend
from .._ir.recording import StandIn, Untraceable
from .._ir.view import View
from . import access, lengths, makers, signature, storing
from .cost import Cost, cost_of
from .numbers import Number, SymbolicScalars
from .program import Program
from .proof import Proof
from .recorder import Entry, Recorder, mapped
from .signature import Call
from .state import Assignment, Watch
from .value import AbstractValue, Tracer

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
    """It has no `backend`, and so no program, while its work is left to NumPy."""

    def __init__(
        self,
        call: Call,
        proof: Proof,
        finish: Callable[[Any], Any],
        backend: Backend,
        placed: Callable[[Cost | None], Backend | None],
        op: str,
        makes: bool,
    ) -> None:
        """It is traced for `backend`, and then runs where it is `placed`.

        An `op` names every launch. If it `makes`, the arrays that the function asks NumPy for are traced too.
        """
        self._scalars, self._op = SymbolicScalars(call.numbers), op
        self._assumed: dict[int, Outcome] = {}
        recorder = Recorder(backend, self._scalars, call.buffers, {})
        self._arguments = [Tracer(recorder, item) for item in call.items(backend.home)]
        arrays, numbers, same = iter(self._arguments), iter(self._scalars.arguments), dict[int, Tracer]()

        def stand_in(x: Any, run_time: frozenset[type]) -> Any:
            if signature.is_array(x):
                return same.setdefault(id(x), next(arrays))
            return next(numbers) if type(x) in run_time else x

        (args, kwargs), data, objects = proof.copied(call, stand_in, makers.traced if makes else lambda x: x)
        watch = Watch([args, kwargs, data], objects, call.names)
        try:
            recording.recorder.set(recorder)
            result = finish(data[0](*args, **kwargs))
        finally:
            recording.recorder.set(None)
        self._results: dict[int, Tracer] = {}
        kept = functools.partial(self._kept, {})
        self._template, self._assignments = rebuilt((result, watch.assignments(result)), kept, always=True)
        self.tape, self._options = recorder.tape, settings.overrides.get()
        self._families: dict[tuple[int, ...], Any] = {}
        self._programs: collections.OrderedDict[Any, list[Ready]] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.cost = cost_of(self.tape, call)
        self.backend = placed(self.cost)
        if self.backend is backend:
            self._add(recorder, lambda value: value._item)
        elif self.backend is not None:
            self._replay(call)
        recorder.release()

    def _kept(self, copies: dict[int, Any], x: Any) -> Any:
        if type(x) is Tracer:
            self._results[id(x)] = x
        elif not isinstance(x, StandIn) and isinstance(x, np.ndarray):
            return _copy_in(copies, x)
        elif not isinstance(x, (StandIn, str, bytes, int, float, complex, np.generic, type(None), type, np.dtype)):
            raise Untraceable(f"a result of type {type(x).__name__}")
        return x

    def prepared(self, call: Call) -> tuple[Ready, list[Any], list[Any]] | None:
        """A program for that call with its places, and the values of the numbers; None if there is none yet."""
        found = self._scalars.evaluated(call.numbers)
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
        with self._lock:
            self._replay(call)

    def _replay(self, call: Call) -> None:
        self._scalars.values = self._scalars.evaluated(call.numbers)
        assert self.backend is not None
        recorder = Recorder(self.backend, self._scalars, call.buffers, self._assumed)
        items = dict(zip(map(id, self._arguments), call.items(self.backend.home)))
        for entry in self.tape:
            old, new = list[Any](), list[Any]()
            mapped(old.append, entry.result)
            made = recorder.played(entry, lambda value: items[id(value)])
            mapped(new.append, made)
            if made is NotImplemented or len(old) != len(new):
                raise Untraceable(f"an operation at {entry.line} on a slice that is empty or clipped")
            for value, item in zip(old, new):
                if type(value) is Tracer:
                    items[id(value)] = item
                    if item.ndim != value.ndim or (value._is_measured and not _has_shape(recorder, item, value._item)):
                        raise Untraceable(
                            f"a shape made at {entry.line}, which is looked at and depends on run-time numbers"
                        )
        self._add(recorder, lambda value: items[id(value)])

    def _add(self, recorder: Recorder, item_of: Callable[[Tracer], AbstractValue]) -> None:
        own = {id(value): i for i, value in enumerate(self._arguments)}
        entry = Entry(None, tuple(self._results.values()), {}, self._options, "", None)
        items, tensors, roots = zip(*found) if (found := recorder.played(entry, item_of, _finished)) else ((), (), ())
        buffers = [[*x.buffers, *(root.buffers if root else ())] for x, root in zip(tensors, roots)]
        program = Program(recorder, [buffer for each in buffers for buffer in each], self._op)
        if recorder.errors and (program.written or self._assignments):
            raise Untraceable("both a write and a check of values that it computes, such as indices")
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

    def run(self, call: Call, ready: Ready, places: list[Any], numbers: list[Any]) -> tuple[Any, list[Assignment]]:
        """The result, and the assignments that are still to be made, with their objects."""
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
            if memory and self.backend and getattr(self.backend, "shares_host", False):
                self.backend.synchronize()  # the user may change an ndarray as soon as the call returns
        for place in program.written:
            if place in memory:
                _write_back(call, place, memory[place])
        program.check(places)
        made = {key: _result(x, call, places, numbers, memory) for key, x in zip(self._results, ready.outputs)}
        if type(self._template) is Tracer and not self._assignments:
            return made[id(self._template)], []
        leaf = functools.partial(_leaf, made, numbers)
        assignments = [(call.objects[i], name, rebuilt(value, leaf, True)) for i, name, value in self._assignments]
        return rebuilt(self._template, leaf, always=True), assignments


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
    return _copy_in(made, x) if isinstance(x, np.ndarray) else x


def _copy_in(copies: dict[int, Any], x: Any) -> Any:
    """One for each array, however often it comes."""
    return copies[id(x)] if id(x) in copies else copies.setdefault(id(x), x.copy("K"))


def _has_shape(recorder: Recorder, item: AbstractValue, seen: AbstractValue) -> bool:
    return all(
        a is b or recorder.specialized(a) == recorder.specialized(b) for a, b in zip(item.seen_shape, seen.seen_shape)
    )


def _finished(items: Sequence[AbstractValue]) -> list[tuple[AbstractValue, Tensor, Tensor | None]]:
    """Each result with its last parameters and shifts, and any new elastic array of which it is only a view."""
    storing.written_back(graph.recorder())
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
