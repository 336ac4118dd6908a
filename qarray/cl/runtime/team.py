"""Calls PoCL's compiled kernels directly, in the calling thread and a team of others. `team.cl` has the method.

A launch through PoCL's queue and the wait for it take 20 to 80 microseconds. This takes about 2.
"""

from __future__ import annotations

import _ctypes
import _thread
import contextlib
import ctypes
import itertools
import os
import struct
import weakref
from collections.abc import Sequence
from typing import Any

from ..codegen import writer

# As in `team.cl`.
MOST_ARGUMENTS, _MOST_MEMBERS, _STACK_BYTES, _TEAM_BYTES = 128, 1024, 1 << 22, 1 << 18
ARGUMENTS = (8, None, None)


def program() -> writer.Program:
    return writer.program("join", ("runtime/team.cl",), LANES=4, WIDE=1)


class Compiled:
    """The function that PoCL makes of a kernel with groups of one work-item, and no local memory.

    It takes the addresses of the kernel's arguments, a context that it does not read, and a group's three numbers.
    """

    def __init__(self, file: str, name: str) -> None:
        library = ctypes.CDLL(file)
        self.function = library[f"_pocl_kernel_{name}_workgroup"]
        self.function.restype = None
        self.address = ctypes.cast(self.function, ctypes.c_void_p).value
        self.unload = weakref.finalize(self, _ctypes.dlclose, library._handle)
        self.unload.atexit = False

    def job(self, groups: int, sizes: Sequence[int | None], joins: bool = False) -> bytes:
        """What goes before the bytes of arguments of those sizes. None is a buffer's address."""
        *offsets, end = itertools.accumulate((size or 8 for size in sizes), initial=8 * (5 + len(sizes)))
        return struct.pack(f"{5 + len(sizes)}q", self.address, groups, joins, end, len(sizes), *offsets)


class Team:
    """Its memory and code are never freed, since its threads run until the process ends."""

    def __init__(self, join: Compiled, units: int) -> None:
        libc, cores = ctypes.CDLL(None), sorted(os.sched_getaffinity(0))
        self.size = min(units, len(cores), _MOST_MEMBERS)
        # Linux would often wake all the threads on one core.
        self._cores = cores if self.size == len(cores) and "POCL_AFFINITY" not in os.environ else [-1] * self.size
        libc.calloc.restype = ctypes.c_void_p
        if not (memory := libc.calloc(ctypes.c_size_t(self.size + 2), ctypes.c_size_t(_STACK_BYTES))):
            raise MemoryError("there is no room for the stacks of qarray's threads")
        memory += -memory % 128
        getcpu = ctypes.cast(libc.sched_getcpu, ctypes.c_void_p).value
        fields = struct.pack(f"{3 + self.size}q", self.size, memory + _TEAM_BYTES, getcpu, *self._cores)
        ctypes.memmove(memory, fields, len(fields))
        join.unload.detach()
        self._join, self._memory, self._job = join.function, memory, ctypes.c_char_p()
        self._leading = self._arguments(0, self._job)
        self._is_started = self.size == 1

    def run(self, job: bytes, groups: int) -> None:
        """Returns once the work is done. Callers take turns."""
        if groups > 1 and not self._is_started:
            self._is_started = True
            with contextlib.suppress(RuntimeError):  # the leader does the work of threads that could not be started
                for member in range(self.size):
                    _thread.start_new_thread(self._serve, (member,))
        self._job.value = job
        self._join(*self._leading)

    def _serve(self, member: int) -> None:
        if self._cores[member] >= 0:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {self._cores[member]})
        self._join(*self._arguments(member, ctypes.c_char_p()))

    def _arguments(self, member: int, job: ctypes.c_char_p) -> tuple[Any, ...]:
        values = (ctypes.c_int64(member), ctypes.c_void_p(self._memory), job)
        table: Any = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        table.values = values
        return table, ctypes.create_string_buffer(256), None, None, None
