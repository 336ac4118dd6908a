"""Records the steps of an operation, so that they can be taken again on other buffers without being planned again.

Backends do everything through `perform`. What is left of an operation is planning, which depends only on layouts,
unless it looks at a buffer's bytes. Buffers report that here, and the recording then holds only for those bytes.

Buffers are told apart by identity, so planning must never get one from a cache that may have supplied an operand.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .buffer import Buffer

# Takes buffers, and may give one. It holds none itself.
Step = Callable[[Sequence["Buffer"]], Any]

active: ContextVar[Recorder | None] = ContextVar("qarray recorder", default=None)


def perform(step: Step, buffers: Sequence[Buffer] = ()) -> Any:
    recorder = active.get()
    if recorder is None:
        return step(buffers)
    token = active.set(None)
    try:
        made = step(buffers)
    finally:
        active.reset(token)
    recorder.add(step, buffers, made)
    return made


class Recording(NamedTuple):
    """Buffers have numbered places: the operands' come first, then `others`, where None is one that a step makes.

    With each step go the places it takes, the place of what it gives, and the places that nothing later needs.
    """

    steps: tuple[tuple[Step, tuple[int, ...], int | None, tuple[int, ...]], ...]
    others: tuple[Buffer | None, ...]

    def play(self, operands: Sequence[Buffer]) -> list[Any]:
        places: list[Any] = [*operands, *self.others]
        for step, taken, given, spent in self.steps:
            made = step([places[i] for i in taken])
            if given is not None:
                places[given] = made
            del made
            for i in spent:
                places[i] = None
        return places


class Recorder:
    """A buffer that is no operand, and that no step made, is a constant of the plan."""

    def __init__(self, operands: Sequence[Buffer]) -> None:
        self.examined: dict[int, object] = {}  # the `derived` that each such operand had
        self.spoiled = False
        self._operands = len(operands)
        self._others: list[Buffer | None] = []
        self._steps: list[tuple[Step, tuple[int, ...], int | None]] = []
        # Weak, so that temporaries are freed as early as they would be unrecorded.
        self._places = {weakref.ref(buffer): i for i, buffer in enumerate(operands)}

    def add(self, step: Step, buffers: Sequence[Buffer], made: Buffer | None) -> None:
        taken = tuple([self.place(buffer) for buffer in buffers])
        self._steps.append((step, taken, None if made is None else self._new_place(made, None)))

    def place(self, buffer: Buffer) -> int:
        found = self._places.get(weakref.ref(buffer))
        return self._new_place(buffer, buffer) if found is None else found

    def is_constant(self, buffer: Buffer) -> bool:
        place = self._places.get(weakref.ref(buffer))
        return place is None or (place >= self._operands and self._others[place - self._operands] is not None)

    def examine(self, buffer: Buffer) -> None:
        """Planning has read the bytes. An operand's can be compared before a replay; a step's cannot."""
        if not self.is_constant(buffer):
            place = self.place(buffer)
            if place < self._operands:
                self.examined.setdefault(place, buffer.derived)
            else:
                self.spoiled = True

    def finished(self, results: Sequence[int]) -> Recording:
        needed, steps = set(results), []
        for step, taken, given in reversed(self._steps):
            spent = {i for i in (*taken, given) if i is not None and i >= self._operands} - needed
            needed |= spent
            steps.append((step, taken, given, tuple(spent)))
        return Recording(tuple(reversed(steps)), tuple(self._others))

    def _new_place(self, buffer: Buffer, constant: Buffer | None) -> int:
        self._places[weakref.ref(buffer)] = place = self._operands + len(self._others)
        self._others.append(constant)
        return place
