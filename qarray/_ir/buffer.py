"""Buffer: bytes that live on the host, on a device, or on both."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from .._base.checks import Array

T = TypeVar("T")

# Parameters are read again and again, so a download this small is kept.
_KEEP_BYTES = 1 << 18
_MOST_DERIVED = 64
# Held while any buffer changes place or is written, by the host or by a launch.
moving = threading.RLock()
# Called once each, when the host has next waited for a device.
after_wait: list[Callable[[], None]] = []


@dataclass(frozen=True, eq=False)
class Element:
    """Where one number lies in a buffer, its type, and what to make of it as an array of one."""

    position: int
    dtype: Any
    convert: Callable[[Array], Any]


# Equal ones are the same object, which is quick to hash.
element_at = functools.lru_cache(maxsize=1 << 12)(Element)


def address_of(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):  # this way takes any array, and three times as long
        return array.ctypes.data


class Memory(Protocol):
    """A device's memory, as far as moving bytes in and out of it goes."""

    shares_host: bool

    def upload(self, host: Array, borrowed: bool) -> Any: ...
    def download(self, handle: Any, start: int, stop: int) -> Array: ...
    def finish(self) -> None: ...


class Buffer:
    """`host` and `handle` are both current whenever both exist.

    `home` is the backend that the bytes belong to, or None while none has claimed them. `borrowed` bytes are a
    user's array, which may change as soon as the call returns.

    `derived` holds what was computed from the bytes. Each write replaces it, so whatever another thread was computing
    from the old bytes goes into a table that nothing reads. Its identity also tells whether a write has begun.
    """

    __slots__ = (
        "__weakref__",
        "borrowed",
        "derived",
        "handle",
        "home",
        "host",
        "is_writable",
        "memory",
        "nbytes",
        "owner",
    )

    def __init__(
        self, nbytes: int, host: Array | None, memory: Memory | None = None, handle: Any = None, home: Any = None
    ) -> None:
        self.nbytes = nbytes
        self.host = host
        self.memory = memory
        self.handle = handle
        self.home = home
        self.borrowed = False
        self.is_writable = True
        self.owner: Any = None  # see `_engine/owners.py`
        self.derived: dict[Hashable, tuple[Any, int]] = {}

    @property
    def is_on_host(self) -> bool:
        """Whether no device has the bytes, so that reading them waits for nothing."""
        return self.memory is None

    def read(self, start: int, stop: int) -> Array:
        """Those bytes on the host, once the device has written them. They may be the buffer's own."""
        host = self.host
        if self.memory is None and host is not None:
            return host[start:stop]
        with moving:
            memory = self.memory
            if self.host is None:
                assert memory is not None
                if self.nbytes > _KEEP_BYTES and not memory.shares_host:
                    found = memory.download(self.handle, start, stop)
                else:
                    self.host = memory.download(self.handle, 0, self.nbytes)
                    found = self.host[start:stop]
            else:
                if memory is not None and memory.shares_host:
                    memory.finish()
                return self.host[start:stop]
        waited()
        return found

    def give_back(self) -> None:
        """At the end of a call that borrowed the bytes, which the user may then change."""
        if (memory := self.memory) is not None and memory.shares_host:
            memory.finish()

    def content(self) -> bytes:
        """A copy of a small buffer. It is the same object until the buffer is written, so it compares fast."""
        kept = self.derived
        return (kept.get(bytes) or kept.setdefault(bytes, (self.read(0, self.nbytes).tobytes(), 0)))[0]

    def number(self, key: Element) -> Any:
        """One element in the form that a backend wants, kept until the buffer is written."""
        kept = self.derived
        entry = kept.get(key)
        if entry:
            return entry[0]
        position, dtype, convert = key.position, key.dtype, key.convert
        element = self.read(position * dtype.itemsize, (position + 1) * dtype.itemsize).view(dtype)
        if len(kept) >= _MOST_DERIVED:
            return convert(element)
        return kept.setdefault(key, (convert(element), 0))[0]

    def write(self, change: Callable[..., None], *args: Any) -> None:
        """Calls `change(all the bytes, *args)` on the host."""
        with moving:
            if self.memory is not None:
                self.host = self.read(0, self.nbytes)
                if not self.memory.shares_host:
                    self.memory.finish()
                    self.memory = self.handle = None
            self.derived = {}
            change(self.host, *args)
            self.derived = {}  # host bytes are read without the lock, and so perhaps while they changed

    def on(self, memory: Memory, write: bool = False) -> Any:
        """The handle of the bytes in a device's memory, moving them there if need be. The caller holds `moving`."""
        if self.memory is not memory:
            self.host = self.read(0, self.nbytes)
            if self.memory is not None:
                self.memory.finish()
            self.handle, self.memory = memory.upload(self.host, self.borrowed), memory
        if write:
            self.derived = {}
            if not memory.shares_host:
                self.host = None
        return self.handle

    def remember(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int] = lambda _: 0) -> T:
        """Something computed from the bytes, such as packed weights, kept until they are written.

        The oldest entries go once the rest take over twice the buffer's size.
        """
        kept = self.derived
        entry = kept.get(key)
        if entry is None:
            entry = (made := make(), nbytes := size(made))
            with moving:
                room = 2 * self.nbytes + _KEEP_BYTES
                while len(kept) >= _MOST_DERIVED or (nbytes and sum(n for _, n in list(kept.values())) > room):
                    del kept[next(iter(kept.copy()))]
                kept[key] = entry
        return entry[0]


class SharedBuffer(Buffer):
    """A user's memory, which may change between any two calls. So nothing that is computed from it is kept."""

    __slots__ = ("bytes",)

    def __init__(self, host: Array) -> None:
        super().__init__(host.nbytes, host)
        self.bytes, self.borrowed = host, True

    derived = property(lambda _: {}, lambda *_: None)

    def give_back(self) -> None:
        with moving:
            if (memory := self.memory) is None or memory.shares_host:
                return super().give_back()
            if self.host is None or not np.may_share_memory(self.host, self.bytes):
                self.bytes[:] = self.read(0, self.nbytes)
            memory.finish()
            self.host, self.memory, self.handle = self.bytes, None, None


def waited() -> None:
    while after_wait:
        try:
            call = after_wait.pop()
        except IndexError:  # another thread took the last
            return
        call()


def numbers(buffers: Sequence[Buffer], elements: Sequence[tuple[int, Element]]) -> list[Any]:
    """`Buffer.number` of each element, in the buffer of that position."""
    return [found[0] if (found := buffers[i].derived.get(key)) else buffers[i].number(key) for i, key in elements]
