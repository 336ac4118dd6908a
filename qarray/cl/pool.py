"""Device memory, kept for reuse: fresh memory costs page faults on a CPU and a driver call on a GPU."""

from __future__ import annotations

import gc
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyopencl as cl

from .._base.checks import Array
from .discovery import Hardware

T = TypeVar("T")

_ALIGNMENT = 128
_HELD_ON_HOST = 1 << 28
_LARGE = 1 << 24


class Block(NamedTuple):
    memory: Any
    size: int = 0
    address: int = 0  # of the host memory behind it, if the device shares the host's


class Lease:
    """A block, until the last user lets go. On a shared device `np.asarray` of it is such a user."""

    __slots__ = ("_block", "_nbytes", "_pool", "memory")

    def __init__(self, pool: Pool, block: Block, nbytes: int) -> None:
        self._pool, self._block, self._nbytes, self.memory = pool, block, nbytes, block.memory

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self._nbytes,), "typestr": "|u1", "data": (self._block.address, False)}

    def __del__(self) -> None:
        self._pool.give_back(self._block)


class Pool:
    """Its lists have no lock, because leases die wherever the collector runs. `_held` is only a guide."""

    def __init__(
        self, queue: Any, queue_lock: Any, hardware: Hardware, shares_host: bool, finish: Callable[[], None]
    ) -> None:
        self._queue, self._context, self._shares_host, self._finish = queue, queue.context, shares_host, finish
        self._queue_lock = queue_lock
        self._capacity = hardware.handle.global_mem_size
        self._device = hardware.device
        self._largest = hardware.handle.max_mem_alloc_size
        self._most_held: float = _HELD_ON_HOST if shares_host else self._capacity // 8
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._held = 0

    def take(self, nbytes: int) -> Lease:
        # Sixteen sizes to each doubling waste at most 6%.
        grain = max(_ALIGNMENT, 1 << max(nbytes.bit_length() - 5, 0))
        size = max(-(-nbytes // grain), 1) * grain
        try:
            block = self._free[size].pop()
            self._held -= size
        except IndexError:
            block = self._new(size, nbytes)
        return Lease(self, block, nbytes)

    def give_back(self, block: Block) -> None:
        if self._held + block.size <= self._most_held:
            self._held += block.size
            self._free[block.size].append(block)

    def empty(self) -> None:
        self._free, self._held = defaultdict(list), 0

    def keep_everything(self) -> None:
        self._most_held = math.inf

    def retried(self, attempt: Callable[[], T], wanted: str) -> T:
        """A second attempt at something that ran out of memory, after freeing every block that is not in use."""
        gc.collect()
        self._finish()
        self.empty()
        try:
            return attempt()
        except (cl.Error, MemoryError) as error:
            raise MemoryError(
                f"{self._device.name} has no room for {wanted}. It has {self._capacity:,} bytes in all, "
                f"and one array may take {self._largest:,}. ({error})"
            ) from None

    def wrap(self, host: Array) -> Block:
        """Host memory as a shared device's own, without a copy.

        Its kernels get a plain pointer, so the driver is told of no more bytes than it would allocate itself.
        """
        access = cl.mem_flags.READ_WRITE if host.flags.writeable else cl.mem_flags.READ_ONLY
        return Block(cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host[: self._largest]))

    def _new(self, size: int, nbytes: int) -> Block:
        if self._held + size > self._most_held:
            self.empty()
        if size >= _LARGE:
            self._finish()  # so that blocks the pool had no room for are really freed
        try:
            return self._allocated(size, nbytes)
        except (cl.Error, MemoryError):
            pass
        return self.retried(lambda: self._allocated(size, nbytes), f"{nbytes:,} more bytes")

    def _allocated(self, size: int, nbytes: int) -> Block:
        if nbytes > self._largest:
            raise MemoryError("that is more than one allocation may hold")
        if not self._shares_host:
            memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, min(size, self._largest))
            # Drivers allocate at first use. Failing then would be too late to retry.
            with self._queue_lock:
                cl.enqueue_migrate_mem_objects(self._queue, [memory], cl.mem_migration_flags.CONTENT_UNDEFINED)
            return Block(memory, size)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        skip = -raw.ctypes.data % _ALIGNMENT
        return Block(self.wrap(raw[skip : skip + min(size, self._largest)]).memory, size, raw.ctypes.data + skip)
