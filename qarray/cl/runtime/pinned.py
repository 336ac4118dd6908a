"""Host memory that a GPU reaches directly. It moves at the bus's speed, and other memory at a fifth of that."""

from __future__ import annotations

import ctypes
import mmap
import threading
import weakref
from typing import Any

import numpy as np
import pyopencl as cl

from ..._base.checks import Array
from ..._ir.buffer import address_of
from .pool import Block, Lease, rounded_up

# The system cannot page it out, so all the arrays that lie in it take no more than this.
_MOST_BYTES = 1 << 30
_LEAST_BYTES = 1 << 16
_MAP_FIXED = 0x10


class Pinned:
    """A block is used again once no array lies in it. Without a queue, there are none."""

    def __init__(self, queue: Any, queue_lock: Any) -> None:
        self._queue, self._queue_lock, self._lock = queue, queue_lock, threading.Lock()
        self._blocks: dict[weakref.ref[Lease], Block] = {}

    def array(self, nbytes: int) -> Array:
        """Uninitialised bytes: pinned ones, if they are enough to matter and there is room."""
        if self._queue is None or not _LEAST_BYTES <= nbytes <= _MOST_BYTES // 2:
            return np.empty(nbytes, np.uint8)
        size = rounded_up(nbytes)
        with self._lock:
            free = [ref for ref in self._blocks if ref() is None]
            fitting = [ref for ref in free if size <= self._blocks[ref].size <= 2 * size]
            block = self._blocks.pop(fitting[-1]) if fitting else self._new(size, free)
            if block is None:
                return np.empty(nbytes, np.uint8)
            lease = Lease(block, nbytes)
            self._blocks[weakref.ref(lease)] = block
        return np.asarray(lease)

    def contents(self) -> list[tuple[Block, bytes]]:
        """Before a fork: a copy of each block that is in use."""
        return [(block, block.memory[1].tobytes()) for ref, block in list(self._blocks.items()) if ref() is not None]

    def _new(self, size: int, free: list[weakref.ref[Lease]]) -> Block | None:
        while sum(block.size for block in self._blocks.values()) + size > _MOST_BYTES or len(self._blocks) >= 256:
            if not free:
                return None
            del self._blocks[free.pop(0)]
        try:
            memory = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            with self._queue_lock:
                access = cl.map_flags.READ | cl.map_flags.WRITE
                host, _ = cl.enqueue_map_buffer(self._queue, memory, access, 0, (size,), np.uint8)
        except cl.Error:
            return None
        if address_of(host) % mmap.PAGESIZE or size % mmap.PAGESIZE:  # a child could not replace it
            return None
        return Block((memory, host), size, address_of(host).to_bytes(8, "little"))


def make_private(contents: list[tuple[Block, bytes]]) -> None:
    """In a forked child, which would share pinned pages with its parent: ordinary ones take their place."""
    for block, held in contents:
        address, flags = ctypes.c_void_p(int.from_bytes(block.address, "little")), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        access, size = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(block.size)
        if ctypes.CDLL(None).mmap(address, size, access, flags | _MAP_FIXED, -1, ctypes.c_long(0)) == -1:
            raise MemoryError("there is no room for a forked process's own copy of an array")
        ctypes.memmove(address, held, block.size)
