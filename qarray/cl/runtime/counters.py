"""Where a device's checked launches keep their saturation counters, until the host has judged them."""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base.notices import Caller
from ..._ir import buffer
from ..._ir.buffer import Buffer
from ..._ir.expr import I32
from ..._ir.losses import Counters, Note
from ..._ir.view import View

# As `map/counters.cl` has it.
_SLOT = struct.Struct("IIi4x4f")
_FIELDS = ("beyond", "not_finite", "is_settled", "reach", "before", "moved", "error")
_SLOTS, _MOST_WAITING = 256, 1024
_NUMBERS = [View.of(i, I32).buffer for i in range(_SLOTS)]
_NUMBER_OF = {number: i for i, number in enumerate(_NUMBERS)}

Notes = Sequence[tuple[Note, tuple[int, ...]]]


class SaturationCounters:
    """Each call takes fresh slots in a page of zeros, so none is ever cleared, and one download serves many calls.

    If it `defers`, it waits for no kernel: the counters are judged when the host next waits for another reason.
    """

    def __init__(self, defers: bool) -> None:
        self._defers, self._lock = defers, threading.Lock()
        self._page, self._used = Buffer(0, None), _SLOTS
        self._waiting: deque[tuple[Any, ...]] = deque()

    def open(self, count: int) -> tuple[Buffer, Buffer]:
        """A page, and the first of that many slots in it."""
        with self._lock:
            first = self._used
            if first + count > _SLOTS:
                zeros, first = np.zeros(max(count, _SLOTS) * _SLOT.size, np.uint8), 0
                self._page = Buffer(zeros.size, zeros)
            self._used = first + count
            return self._page, _NUMBERS[first]

    def close(self, entry: tuple[Buffer, Buffer], notes: Notes, given: Sequence[Buffer]) -> None:
        """Once the launches are made. `given` are the buffers of the first places, which outlive the call."""
        if not self._defers or notes[0][0].is_trial:
            return _judge(entry[0].read(0, entry[0].nbytes).data, entry[1], notes, given, None)
        if (caller := Caller()).ignores_all:
            return None
        seen = {i: given[i] for _, places in notes for i in places if i < len(given)}
        self._waiting.append((entry, notes, seen, caller))
        if not caller.can_wait or len(self._waiting) > _MOST_WAITING:
            self.settle()
        elif self.settle not in buffer.after_wait:
            buffer.after_wait.append(self.settle)
        return None

    def settle(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, deque()
        pages: dict[Buffer, memoryview] = {}
        try:
            while waiting:
                (page, first), *rest = waiting.popleft()
                if page not in pages:
                    pages[page] = page.read(0, page.nbytes).data
                _judge(pages[page], first, *rest)
        finally:
            if waiting:  # a warning was raised as an error
                self._waiting.extendleft(reversed(waiting))
                buffer.after_wait.append(self.settle)

    def abandon(self) -> None:
        self._lock, self._waiting = threading.Lock(), deque()


def _judge(page: memoryview, first: Buffer, notes: Notes, given: Any, caller: Caller | None) -> None:
    for i in range(len(notes)):
        found = _SLOT.unpack_from(page, (_NUMBER_OF[first] + i) * _SLOT.size)
        if found[0] or found[1] or (not found[2] and (found[5] or found[6])):
            counters, (note, places) = Counters(), notes[i]
            vars(counters).update(zip(_FIELDS, found))
            known = given if isinstance(given, dict) else dict(enumerate(given))
            note.report(counters, [known.get(place) for place in places], caller)
