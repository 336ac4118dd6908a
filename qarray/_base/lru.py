"""A cache with a limit in bytes."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LRU(Generic[V]):
    """It has no lock, so threads, forks and interrupts cannot block on it. They can only make its count drift."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._most_bytes, self._bytes = most_bytes, 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V, nbytes: int) -> None:
        if nbytes <= self._most_bytes // 16 and key not in self._entries:
            self._bytes += nbytes
            self._entries[key] = (value, nbytes)
            with contextlib.suppress(KeyError):
                while self._bytes > self._most_bytes:
                    self._bytes -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries, self._bytes = OrderedDict(), 0
