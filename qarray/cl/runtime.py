"""One device's queue and memory, and the launches on it. It knows no operation."""

from __future__ import annotations

import atexit
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .._base import recording, tracing
from .._base.buffer import Buffer, Element
from .._base.checks import Array, Shape
from .._base.elements import bytes_for
from .._base.expr import DType
from .._base.view import View, dense_strides
from . import tuning
from .discovery import Hardware
from .pool import Pool
from .programs import Program, Programs

_MOST_IN_FLIGHT = 512


class Launch(NamedTuple):
    program: Program
    groups: int
    group: int


class Struct(NamedTuple):
    """An argument that starts with elements of host buffers, read at each launch, and ends with fixed bytes."""

    elements: list[tuple[Buffer, Element]]
    rest: bytes


class Runtime:
    """Work runs in order on one queue, which is why freed memory may be handed out again at once."""

    def __init__(self, hardware: Hardware) -> None:
        self.device = hardware.device
        self.features = hardware.features
        self.tuning = (tuning.CPU if self.device.kind == "cpu" else tuning.GPU)._replace(
            units=hardware.handle.max_compute_units
        )
        # PoCL's CPU devices compute directly in the host memory that they are given.
        self.shares_host = "pocl" in hardware.features
        context = cl.Context([hardware.handle])
        self._queue = cl.CommandQueue(context)
        # Held for every use of the queue. A kernel's arguments are set and enqueued in two steps, and NVIDIA's driver
        # crashes if two threads enqueue at once.
        self.lock = threading.RLock()
        self._pool = Pool(self._queue, self.lock, hardware, self.shares_host, self.finish)
        self.programs = Programs(context, hardware)
        # What queued work still uses. Dropping a handle early could free host memory under a running kernel.
        self._in_flight: list[Any] = []
        self._abandoned = False
        atexit.register(self.finish)

    def allocate(self, shape: Shape, dtype: DType) -> View:
        nbytes = bytes_for(math.prod(shape), dtype)
        take, shared = self._pool.take, self.shares_host

        def step(_: Sequence[Buffer]) -> Buffer:
            lease = take(nbytes)
            return Buffer(nbytes, np.asarray(lease) if shared else None, self, lease, self)

        return View(recording.perform(step), dtype, shape, dense_strides(shape))

    def upload(self, host: Array, borrowed: bool) -> Any:
        if self.shares_host:
            return self._pool.wrap(host)
        lease = self._pool.take(host.nbytes)
        with self.lock:
            self._in_flight.append(cl.enqueue_copy(self._queue, lease.memory, host, is_blocking=borrowed))
        return lease

    def download(self, handle: Any, start: int, stop: int) -> Array:
        if self._abandoned:
            raise RuntimeError(
                f"this array is on {self.device.name}, which a forked process cannot use. "
                'Start workers with multiprocessing.get_context("spawn").'
            )
        host = np.empty(stop - start, np.uint8)
        if host.size:
            with self.lock:
                cl.enqueue_copy(self._queue, host, handle.memory, src_offset=start)
                self._in_flight.clear()
        return host

    def finish(self) -> None:
        with self.lock:
            if self._in_flight:
                self._queue.finish()
                self._in_flight.clear()

    def abandon(self) -> None:
        """In a forked child, where any call into the driver may hang."""
        self._abandoned = True
        self._pool.keep_everything()

    def run(self, op: str, variant: str, launch: Launch, args: Sequence[Any], written: Sequence[View]) -> None:
        """Enqueues a kernel. An argument is a buffer, bytes or a `Struct`; it writes only to `written`."""
        kernel = self.programs.kernel(launch.program, [type(arg) is Buffer for arg in args])
        sizes = (launch.groups * launch.group,), (launch.group,)
        targets = [view.buffer for view in written]
        buffers: list[Buffer] = []
        fixed: list[Any] = []
        pointers, structs = [], []
        for position, arg in enumerate(args):
            fixed.append(arg if type(arg) is bytes else None)
            if type(arg) is Buffer:
                pointers.append((position, len(buffers), arg in targets))
                buffers.append(arg)
            elif type(arg) is Struct:
                elements = [(i, element) for i, (_, element) in enumerate(arg.elements, len(buffers))]
                structs.append((position, elements, arg.rest))
                buffers += [buffer for buffer, _ in arg.elements]
        # Everything that may fail comes before the outputs give up their host copies.
        pointers.sort(key=lambda pointer: pointer[2])

        def step(buffers: Sequence[Buffer]) -> None:
            values = fixed.copy()
            for position, elements, rest in structs:
                values[position] = b"".join([buffers[i].number(element) for i, element in elements]) + rest
            for position, i, writes in pointers:
                buffer = buffers[i]
                values[position] = buffer.on(self, writes).memory
                if writes or buffer.home is None:
                    buffer.home = self
            if tracing.active.get():
                self.finish()
                tracing.timed(op, self.device, variant, lambda: self._enqueue(kernel, sizes, values, True))
            else:
                self._enqueue(kernel, sizes, values, self.shares_host and any([b.borrowed for b in buffers]))

        recording.perform(step, buffers)

    def _enqueue(self, kernel: Any, sizes: tuple[Shape, Shape], values: list[Any], waits: bool) -> None:
        with self.lock:
            self._in_flight.append((kernel, values))
            try:
                kernel(self._queue, *sizes, *values)
            except cl.MemoryError:
                self._pool.retried(lambda: kernel(self._queue, *sizes, *values), "a kernel's own memory")
            if waits or len(self._in_flight) >= _MOST_IN_FLIGHT:
                self.finish()
