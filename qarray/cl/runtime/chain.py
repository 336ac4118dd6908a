"""Launches that are replayed together, with their arguments prepared once."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ..._ir.buffer import Element
from ..codegen.geometry import Struct
from . import team
from .lowering import Pointer, Work


class Link(NamedTuple):
    """A compiled launch. Its arguments number their buffers as `takes` does; `joins` is as in `plan.Launch`."""

    kernel: Any
    work: Work
    args: Sequence[Any]
    takes: Sequence[int]
    joins: bool

    @property
    def elements(self) -> list[tuple[int, Element]]:
        """The numbers that the host reads for it."""
        return [(self.takes[i], key) for arg in self.args if type(arg) is Struct for i, key in arg.elements]


class Chain:
    """What may change between replays is a table: the memory of each of the `pointers`, and then the `elements`."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        found = [(link, arg) for link in links for arg in link.args]
        pointers = [(link.takes[arg.buffer], arg.writes) for link, arg in found if type(arg) is Pointer]
        self.written = sorted({place for place, writes in pointers if writes})
        self.pointers = sorted({place for place, _ in pointers})
        self.elements = list(dict.fromkeys(element for link in links for element in link.elements))
        self._entries: dict[Any, int] = {x: i for i, x in enumerate([*self.pointers, *self.elements])}

    def entries(self, link: Link, arg: Any) -> list[int]:
        """Those that an argument starts with."""
        if type(arg) is Pointer:
            return [self._entries[link.takes[arg.buffer]]]
        return [self._entries[link.takes[i], key] for i, key in arg.elements] if type(arg) is Struct else []


class Direct(Chain):
    """For a CPU's team, which copies the table into the jobs and runs them all in one call; see `team.cl`."""

    def __init__(self, links: Sequence[Link]) -> None:
        super().__init__(links)
        jobs, changes = bytearray(), []
        for link in links:
            tails = [b"" if type(x) is Pointer else x.rest if type(x) is Struct else x for x in link.args]
            heads = [self.entries(link, arg) for arg in link.args]
            sizes = [8 * len(head) + len(tail) for head, tail in zip(heads, tails)]
            jobs += link.kernel.job(link.work.groups, sizes, link.joins)
            for head, tail in zip(heads, tails):
                changes += [(len(jobs) // 8 + i, entry) for i, entry in enumerate(head)]
                jobs += bytes(8 * len(head)) + tail
        self._jobs, self._changes = np.frombuffer(jobs, np.int64).copy(), np.array(changes, np.int32)
        self._start = struct.pack("5q", 0, len(links), self._jobs.ctypes.data, len(changes), self._changes.ctypes.data)

    def run(self, crew: team.Team, handles: list[Any], numbers: list[bytes]) -> None:
        crew.run(b"".join([self._start, *[handle.address for handle in handles], *numbers]), 2)


class Queued(Chain):
    """For a driver's queue. Each launch has a kernel object of its own, which keeps the arguments that it was given."""

    def __init__(self, links: Sequence[Link], queue: Any) -> None:
        links = [x._replace(kernel=cl.Kernel(x.kernel.program, x.kernel.function_name)) for x in links]
        super().__init__(links)
        self._table: list[Any] = [None] * len(self._entries)
        # For each entry: how to set the arguments that have it, their entries, and the bytes that follow those.
        self._users: list[list[tuple[Callable[[Any], Any], tuple[int, ...], Any]]] = [[] for _ in self._table]
        for link in links:
            for position, arg in enumerate(link.args):
                put = _setter(link.kernel, position, arg)
                if not (entries := self.entries(link, arg)):
                    put(arg.rest if type(arg) is Struct else arg)
                for entry in entries:
                    self._users[entry].append((put, tuple(entries), getattr(arg, "rest", None)))
        self.launches = [_launch(queue, link) for link in links]

    def bind(self, handles: list[Any], numbers: list[bytes]) -> list[Any]:
        """Gives the table, which must outlive the launches."""
        table = [*[handle.memory for handle in handles], *numbers]
        now = [*map(weakref.ref, handles), *numbers]  # an address could come to mean other memory
        before, self._table = self._table, [None] * len(now)
        changed = itertools.compress(self._users, map(operator.is_not, now, before))
        for put, entries, rest in set(itertools.chain.from_iterable(changed)):
            put(table[entries[0]] if rest is None else b"".join([table[i] for i in entries]) + rest)
        self._table = now
        return table


class Enqueue(NamedTuple):
    """`quick` gives OpenCL's status. `usual` is pyopencl's way, which raises, and makes an event that takes time."""

    quick: Callable[[], int]
    usual: Callable[[], Any]


def _setter(kernel: Any, position: int, arg: Any) -> Callable[[Any], Any]:
    """pyopencl takes bytes only after trying other types, which lasts longer than a launch."""
    usual, function = functools.partial(kernel.set_arg, position), _loader_function("clSetKernelArg")
    if function is None or type(arg) not in (Struct, bytes):
        return usual
    handle = ctypes.c_void_p(kernel.int_ptr)
    return lambda value: function(handle, position, ctypes.c_size_t(len(value)), value) and usual(value)


def _launch(queue: Any, link: Link) -> Enqueue:
    group, function = link.work.group, _loader_function("clEnqueueNDRangeKernel")
    items = link.work.groups * group
    usual = functools.partial(cl.enqueue_nd_range_kernel, queue, link.kernel, (items,), (group,))
    if function is None:
        return Enqueue(lambda: cl.status_code.INVALID_OPERATION, usual)
    handles = (ctypes.c_void_p(x.int_ptr) for x in (queue, link.kernel))
    sizes = (ctypes.byref(ctypes.c_size_t(n)) for n in (items, group))
    return Enqueue(functools.partial(function, *handles, 1, None, *sizes, 0, None, None), usual)


@functools.cache
def _loader_function(name: str) -> Any:
    """In the very loader that pyopencl uses, where the system finds a library's symbols through what links to it."""
    try:
        return getattr(ctypes.CDLL(cl._cl.__file__), name)
    except (AttributeError, OSError):
        return None
