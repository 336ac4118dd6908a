"""Device memory, kept for reuse: fresh memory costs page faults on a CPU and a driver call on a GPU."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyopencl as cl

from ..._base.checks import Array
from ..._ir.buffer import Buffer, address_of
from ..drivers.hardware import Hardware

T = TypeVar("T")

_ALIGNMENT = 128
_KEPT_ON_HOST = 1 << 29
_LARGE = 1 << 24
_EXHAUSTED = {
    getattr(cl.status_code, name)
    for name in ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY")
}


def is_exhaustion(error: Exception) -> bool:
    """Drivers report a lack of memory in any of three ways."""
    if not isinstance(error, cl.Error):
        return isinstance(error, MemoryError)
    return isinstance(error, cl.MemoryError) or getattr(error, "code", None) in _EXHAUSTED


@functools.lru_cache(maxsize=4096)
def rounded_up(nbytes: int) -> int:
    """Sixteen sizes to each doubling waste at most 6%."""
    grain = max(_ALIGNMENT, 1 << max(nbytes.bit_length() - 5, 0))
    return max(-(-nbytes // grain), 1) * grain


class Block(NamedTuple):
    memory: Any
    size: int = 0
    address: bytes = b""  # of the host memory behind it, if the device shares the host's


class Wrapped:
    """Host memory as a shared device's own, without a copy.

    Its kernels get a plain pointer, so the driver is told of no more bytes than it would allocate itself.
    """

    def __init__(self, host: Array, context: Any, largest: int) -> None:
        self._host, self._context, self._largest = host, context, largest
        self.address = address_of(host).to_bytes(8, "little")

    @functools.cached_property
    def memory(self) -> Any:
        access = cl.mem_flags.READ_WRITE if self._host.flags.writeable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=self._host[: self._largest])


class Lease:
    """A block, until the last user lets go. On a shared device `np.asarray` of it is such a user."""

    __slots__ = ("__weakref__", "_nbytes", "address", "memory")

    def __init__(self, block: Block, nbytes: int) -> None:
        self._nbytes, (self.memory, _, self.address) = nbytes, block

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (int.from_bytes(self.address, "little"), False)
        return {"version": 3, "shape": (self._nbytes,), "typestr": "|u1", "data": data}


class Pool:
    """Owns the blocks that were taken last, up to a limit, whether or not they are still in use.

    A lease's death reaches it through a weak reference whose callback is a list's `append`. Python code in a
    finalizer would swallow any Ctrl-C that arrived while it ran.
    """

    def __init__(
        self, queue: Any, queue_lock: Any, hardware: Hardware, shares_host: bool, finish: Callable[[], None]
    ) -> None:
        self._queue, self._context, self._shares_host, self._finish = queue, queue.context, shares_host, finish
        self._queue_lock = queue_lock
        self._capacity = hardware.handle.global_mem_size
        self._device = hardware.device
        self.largest = hardware.handle.max_mem_alloc_size
        self._most_kept = _KEPT_ON_HOST if shares_host else self._capacity // 8
        self._lock = threading.Lock()
        self._kept: OrderedDict[weakref.ref[Lease], Block] = OrderedDict()
        self._kept_bytes = 0
        self._ended: defaultdict[int, list[weakref.ref[Lease]]] = defaultdict(list)

    def take(self, nbytes: int) -> Lease:
        size = rounded_up(nbytes)
        ended = self._ended[size]
        with self._lock:
            while ended:
                if (block := self._kept.pop(ended.pop(), None)) is not None:
                    return self._lent(block, nbytes, ended)
            if size <= self._most_kept:
                self._trim(self._most_kept - size)
        block = self._new(size, nbytes)
        if size > self._most_kept:
            return Lease(block, nbytes)
        with self._lock:
            self._kept_bytes += size
            return self._lent(block, nbytes, ended)

    def _lent(self, block: Block, nbytes: int, ended: list[weakref.ref[Lease]]) -> Lease:
        lease = Lease(block, nbytes)
        self._kept[weakref.ref(lease, ended.append)] = block
        return lease

    def _trim(self, most: int) -> None:
        while self._kept and self._kept_bytes > most:
            self._kept_bytes -= self._kept.popitem(last=False)[1].size
        if not self._kept:
            self._kept_bytes = 0

    def empty(self) -> None:
        with self._lock:
            self._trim(0)

    def check(self, nbytes: int) -> None:
        if nbytes > self.largest:
            raise MemoryError(self._no_room(f"{nbytes:,} more bytes"))

    def patiently(self, attempt: Callable[[], T], wanted: str) -> T:
        try:
            return attempt()
        except (cl.Error, MemoryError) as error:
            return self.retried(error, attempt, wanted)

    def retried(self, error: Exception, attempt: Callable[[], T], wanted: str) -> T:
        """If `error` is a lack of memory, a second attempt, after freeing all that is kept only to save time."""
        if not is_exhaustion(error):
            raise error
        for found in gc.get_referrers(Buffer):  # there may be no room for a list of all objects
            if type(found) is Buffer and found.derived:
                found.derived = {}
        gc.collect()
        self._finish()
        self.empty()
        try:
            return attempt()
        except (cl.Error, MemoryError) as again:
            if not is_exhaustion(again):
                raise
            raise MemoryError(f"{self._no_room(wanted)} ({again})") from None

    def _no_room(self, wanted: str) -> str:
        return (
            f"{self._device.name} has no room for {wanted}. It has {self._capacity:,} bytes in all, "
            f"and one array may take {self.largest:,}."
        )

    def wrap(self, host: Array) -> Wrapped:
        return Wrapped(host, self._context, self.largest)

    def _new(self, size: int, nbytes: int) -> Block:
        self.check(nbytes)
        if size >= _LARGE:
            self._finish()  # so that blocks the pool had no room for are really freed
        return self.patiently(lambda: self._allocated(size), f"{nbytes:,} more bytes")

    def _allocated(self, size: int) -> Block:
        if not self._shares_host:
            memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, min(size, self.largest))
            # Drivers allocate at first use. Failing then would be too late to retry.
            with self._queue_lock:
                cl.enqueue_migrate_mem_objects(self._queue, [memory], cl.mem_migration_flags.CONTENT_UNDEFINED)
            return Block(memory, size)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        skip = -raw.ctypes.data % _ALIGNMENT
        aligned = self.wrap(raw[skip : skip + min(size, self.largest)])
        return Block(aligned.memory, size, aligned.address)
