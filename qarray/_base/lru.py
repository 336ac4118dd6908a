"""A cache with a limit in bytes, or in entries that each count as one, and short keys for caches."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LRU(Generic[V]):
    """It has no lock, so threads, forks and interrupts cannot block on it. They can only make its count drift."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> V | None:
        try:
            value, ticket = self._entries[key]
            self._order.move_to_end(ticket)
        except KeyError:
            return None
        return value

    def put(self, key: Hashable, value: V, nbytes: int) -> None:
        if nbytes <= self._most_bytes // 16:
            ticket = object()  # it stands for the key, which is slow to hash
            self._order[ticket] = (key, nbytes)
            self._entries[key] = (value, ticket)
            self._bytes += nbytes
            with contextlib.suppress(KeyError):
                while self._bytes > self._most_bytes:
                    oldest, freed = self._order.popitem(last=False)[1]
                    self._bytes -= freed
                    self._entries.pop(oldest, None)

    def clear(self) -> None:
        self._entries: dict[Hashable, tuple[V, object]] = {}
        self._order: OrderedDict[object, tuple[Hashable, int]] = OrderedDict()
        self._bytes = 0


@functools.lru_cache(maxsize=8192)
def token(*description: object) -> object:
    """Stands for the description, and hashes faster."""
    return object()
