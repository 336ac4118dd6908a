"""A recorded graph, fused and lowered, with its memory planned; and its replay."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base import settings
from .._ir import packings
from .._ir.buffer import Buffer
from .._ir.fusion import fusing, memory
from .._ir.graph import New
from .._ir.plan import Allocate, Builder, Derive, Launch, Lowering, Placeholder, Run, picker
from .._ir.primitives import Backend, Elementwise, Gemm, host_note
from .._ir.view import View
from .decisions import Decisions, Placed
from .explanation import Explanation, Row
from .recorder import Recorder

# Slots this small stay with the program. Larger ones go back to the device's pool after each call, which on a GPU
# means setting every launch's arguments again.
_KEPT_BYTES, _KEPT_ON_GPU = 1 << 20, 1 << 23
_SMALL_BYTES = 1 << 18


class Program:
    """Its places are the arguments' buffers, and then all others. `kept` are the buffers that the results lie in."""

    def __init__(self, recorder: Recorder, kept: Sequence[Buffer], op: str) -> None:
        backend, self._given, self._errors = recorder.backend, recorder.given, recorder.errors
        kept = [*kept, *[recorder.flags] * bool(self._errors)]
        builder, sizes, steps, nodes = _lowered(recorder, kept, op)
        results = {place: sizes.pop(place) for place in dict.fromkeys(map(builder.place, kept)) if place in sizes}
        pairs = [pair for pair in zip(memory.without_repeats(steps, sizes), nodes) if pair[0]]
        written = {place for step, _ in pairs if isinstance(step, Launch) for place in step.writes}
        # What is derived from arrays that the program never writes is ready before its first launch.
        early: list[Derive] = []
        absent: dict[int, Buffer] = {}  # weights that change are never packed to be kept
        for derive in [step for step, _ in pairs if isinstance(step, Derive)]:
            if not written.intersection(derive.takes) and not sizes.keys() & derive.takes:
                early.append(derive)
            elif derive.optional_bytes:
                absent[derive.gives] = packings.ABSENT.buffer
            else:
                written.add(derive.gives)
        hoisted = {*absent, *(step.gives for step in early)}
        pairs = [(step, node) for step, node in pairs if step and step.gives not in hoisted]
        steps = memory.joined([step for step, _ in pairs if step], [_kind(backend, node) for _, node in pairs])
        slot_of, slots = memory.shared(steps, sizes)

        numbers: dict[Any, int] = {place: place for place in range(self._given)}

        def new(place: int) -> int:
            return numbers.setdefault(("slot", slot_of[place]) if place in slot_of else place, len(numbers))

        self.place: Callable[[Buffer], int] = lambda buffer: new(builder.place(buffer))
        self.written = [place for place in range(self._given) if place in written]
        self._numbers = [(self.place(view.buffer), *key) for key, view in recorder.numbers.items()]
        decisions = [
            Placed(call, outcome, list(map(self.place, call.buffers)), list(map(new, gives)))
            for call, outcome, gives in recorder.decisions.values()
        ]
        self._early = [(step.run, picker(list(map(new, step.takes))), new(step.gives)) for step in early]
        steps = [memory.renumbered(step, new) for step in steps]
        self._runs: list[Run] = []
        for is_launch, group in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
            alike: list[Any] = list(group)
            self._runs += backend.chained(alike) if is_launch else list(map(_deriving, alike))
        self._fresh = [(new(place), backend.allocator(nbytes)) for place, nbytes in results.items()]
        own = [(numbers["slot", slot], backend.allocator(nbytes)) for slot, nbytes in enumerate(slots)]
        self._audit = (audit := builder.audit) and audit._replace(page=new(audit.page), slot=new(audit.slot))
        self.kept = list(map(self.place, kept))
        constants = {new(place): buffer for place, buffer in (builder.constants | absent).items()}
        if sum(slots) <= (_KEPT_ON_GPU if backend.device.kind == "gpu" else _KEPT_BYTES):
            constants |= {place: allocate(()) for place, allocate in own}
        else:
            self._fresh += own
        self._decisions = Decisions(decisions, constants)
        self._others = [constants.get(place) for place in range(self._given, len(numbers))]
        self._lock = threading.RLock()
        del self.place

        rows: list[Row] = []
        for step, (_, node) in zip(steps, pairs):
            if isinstance(step, Launch):
                is_joined = backend.joins(step)
                before = rows.pop().fused if is_joined else []
                rows.append(Row(step.op, step.variant, node.outputs[0].shape, before + node.fused))
        self.explanation = Explanation(backend.device, rows, sum(slots) + sum(results.values()))

    def prepared(self, buffers: Sequence[Buffer], values: Sequence[Any]) -> list[Any] | None:
        """The places, or None if a host call has another outcome than the one that was planned for."""
        places: list[Any] = [*buffers, *self._others]
        for place, number, dtype in self._numbers:
            places[place] = _number(values[number], dtype)
        return places if self._decisions.hold(places) else None

    def run(self, places: list[Any]) -> None:
        for derive, pick, place in self._early:
            places[place] = derive(pick(places))
        for place, allocate in self._fresh:
            places[place] = allocate(())
        if audit := self._audit:
            places[audit.page], places[audit.slot] = audit.counters.open(len(audit.notes))
        with self._lock:
            for run in self._runs:
                run(places)

    def check(self, places: list[Any]) -> None:
        if self._errors and any(flags := places[self.kept[-1]].read(0, 4 * len(self._errors)).tobytes()[::4]):
            error = self._errors[flags.index(1)]
            raise type(error)(*error.args)
        if audit := self._audit:
            audit.counters.close((places[audit.page], places[audit.slot]), audit.notes, places[: self._given])


def _kind(backend: Backend, node: fusing.Node) -> Any:
    """Launches of one kind may run side by side: on a GPU all small ones, and anywhere products of one left factor."""
    if backend.device.kind == "gpu" and node.outputs[0].nbytes <= _SMALL_BYTES:
        return "small"
    return node.factors[0] if isinstance(node.primitive, Gemm) else None


def _number(value: Any, dtype: Any) -> Buffer:
    if dtype.kind == "f" and not abs(value) < 6e4:
        with np.errstate(over="ignore"):
            return View.of(value, dtype).buffer
    return Buffer(dtype.itemsize, np.array([value], dtype).view(np.uint8))


def _deriving(step: Derive) -> Run:
    def run(places: Any) -> None:
        places[step.gives] = step.run([places[i] for i in step.takes])

    return run


def _on_host(builder: Builder, recorder: Recorder, op: str, kernel: Any) -> None:
    """A step at which the launches stop, while the host does that kernel."""
    (out,), names, note = kernel.outputs, tuple(kernel.inputs), kernel.note
    views = [out, *kernel.inputs.values(), *note.views]

    def run(buffers: Sequence[Buffer]) -> None:
        out, *given = [tuple.__new__(View, (buffer, *view[1:])) for buffer, view in zip(buffers, views)]
        note.on_host(Elementwise(kernel.exprs, (out,), dict(zip(names, given))), given[len(names) :])

    written = [out, *note.views[: note.written]]
    Lowering(recorder.backend, builder).launch(op, "host", None, run, [view.buffer for view in views], written)


def _lowered(
    recorder: Recorder, kept: Sequence[Buffer], name: str
) -> tuple[Builder, dict[int, int], list[memory.Step], list[fusing.Node]]:
    """With the bytes of each place that the program makes, its steps, and the node that each came from."""
    made: dict[Buffer, int] = {recorder.flags: 4 * len(recorder.errors)}
    nodes: list[fusing.Node] = []
    for (_, op, primitive), origin in zip(recorder.nodes, recorder.origins, strict=True):
        if isinstance(primitive, New):
            made[primitive.buffer] = primitive.nbytes
        else:
            nodes.append(fusing.Node(len(nodes), name or op, primitive, origin))
    builder, owners = Builder(recorder.given, recorder.named), list[fusing.Node]()
    for node in fusing.fused(nodes, made, kept):
        token = settings.overrides.set(node.origin.options)
        try:
            if host_note(primitive := node.finished):
                _on_host(builder, recorder, node.op, primitive)
            else:
                recorder.backend.lower(builder, node.op, primitive)
        finally:
            settings.overrides.reset(token)
        owners += [node] * (len(builder.steps) - len(owners))
    sizes = {buffer.place: nbytes for buffer, nbytes in made.items() if isinstance(buffer, Placeholder)}
    sizes |= {step.gives: step.nbytes for step in builder.steps if isinstance(step, Allocate)}
    pairs = [(step, node) for step, node in zip(builder.steps, owners) if not isinstance(step, Allocate)]
    return builder, sizes, [step for step, _ in pairs], [node for _, node in pairs]
