"""One device's queue and memory, and the launches on it. It knows no operation."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from ..._base import tracing
from ..._base.checks import Array, Shape
from ..._ir.buffer import Buffer, moving, numbers
from ..._ir.plan import Run
from .. import tuning
from ..codegen.geometry import Struct
from ..drivers.hardware import Hardware
from .lowering import Kernel, Pointer, Work
from .pool import Pool
from .programs import Programs

T = TypeVar("T")

_MOST_IN_FLIGHT = 512
# For a launch of more work-items than this, PoCL compiles the kernel again.
_POCL_SMALL_GRID = 65534
_POINTER_BYTES = 8


class Runtime:
    """Work runs in order on one queue, which is why freed memory may be handed out again at once.

    No wait for a driver can be interrupted. So the queue never holds more than a moment's work, and longer work is
    launched in slices.
    """

    def __init__(self, hardware: Hardware) -> None:
        handle = hardware.handle
        self.device = hardware.device
        self.features = hardware.features
        usual = tuning.CPU if self.device.kind == "cpu" else tuning.GPU
        self.tuning = usual._replace(units=handle.max_compute_units).within(handle.max_work_group_size)
        self.argument_bytes = handle.max_parameter_size
        # PoCL's CPU devices compute directly in the host memory that they are given.
        self.shares_host = "pocl" in hardware.features
        self._context = cl.Context([handle])
        self._queue = cl.CommandQueue(self._context)
        # Held for every use of the queue. A kernel's arguments are set and enqueued in two steps, and NVIDIA's driver
        # crashes if two threads enqueue at once.
        self.lock = threading.RLock()
        self._pool = Pool(self._queue, self.lock, hardware, self.shares_host, self.finish)
        self.programs = Programs(self._context, hardware)
        # What queued work still uses. Dropping a handle early could free host memory under a running kernel.
        self._in_flight: list[Any] = []
        self._queued_work = 0
        self._abandoned = False
        atexit.register(self._at_exit)

    @property
    def most_work(self) -> int:
        return self.tuning.slice_work * self.tuning.units

    def check_room(self, nbytes: int) -> None:
        self._pool.check(nbytes)

    def allocator(self, nbytes: int) -> Run:
        take = self._pool.take
        return lambda _: Buffer(nbytes, None, self, take(nbytes), self)

    def upload(self, host: Array, borrowed: bool) -> Any:
        if self.shares_host:
            return self._patiently(lambda: self._pool.wrap(host), "an array")
        lease = self._pool.take(host.nbytes)
        with self.lock:
            copying = self._patiently(
                lambda: cl.enqueue_copy(self._queue, lease.memory, host, is_blocking=borrowed), "an array"
            )
            self._in_flight.append(copying)
        return lease

    def download(self, handle: Any, start: int, stop: int) -> Array:
        if self.shares_host:
            self.finish()
            return np.asarray(handle)[start:stop]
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
                self._queued_work = 0
        return host

    def finish(self) -> None:
        with self.lock:
            if self._in_flight:
                self._queue.finish()
                self._in_flight.clear()
                self._queued_work = 0

    def abandon(self) -> None:
        """In a forked child, where any call into the driver may hang."""
        self._abandoned = True

    def launcher(self, op: str, variant: str, described: Kernel) -> Run:
        """Compiles the kernel, and gives the step that enqueues it."""
        launch, args = described.work, [bytes(8), *described.args]  # first comes the slice's first group
        program, sizes = launch.program, [_size(arg) for arg in args]
        spilled = []
        if sum(size or _POINTER_BYTES for size in sizes) > self.argument_bytes:
            program = program._replace(source=f"#define SPILLED\n{program.source}")
            spilled = [position for position, arg in enumerate(args) if type(arg) is Struct and arg.spills]
            sizes = [None if position in spilled else size for position, size in enumerate(sizes)]
        kernel = self._patiently(lambda: self.programs.kernel(program, launch.group, sizes), "a kernel")
        fixed: list[Any] = [arg.rest if type(arg) is Struct else arg for arg in args]
        structs = [(i, arg.elements, arg.rest) for i, arg in enumerate(args) if type(arg) is Struct and arg.elements]
        # Everything that may fail comes before the outputs give up their host copies.
        pointers = sorted(((i, *arg) for i, arg in enumerate(args) if type(arg) is Pointer), key=lambda x: x[2])
        most_work, local = self.most_work, (launch.group,)
        each = self._groups_in_slice(launch)
        work = launch.amount * each // launch.groups

        whole = (each * launch.group,)
        groups, firsts, room = launch.groups, range(0, launch.groups, each), most_work - work

        def enqueue(buffers: Sequence[Buffer]) -> None:
            for first in firsts:
                if self._queued_work > room or len(self._in_flight) >= _MOST_IN_FLIGHT:
                    self.finish()
                values = fixed.copy()
                if first:
                    values[0] = first.to_bytes(8, "little")
                for position, elements, rest in structs:
                    values[position] = b"".join(numbers(buffers, elements)) + rest
                for position in spilled:
                    values[position] = self._in_memory(values[position])
                # No other thread may move or read a buffer between its being claimed and the launch.
                with moving:
                    for position, i, writes in pointers:
                        buffer = buffers[i]
                        is_ready = buffer.memory is self and not writes
                        values[position] = (buffer.handle if is_ready else buffer.on(self, writes)).memory
                        if writes or buffer.home is None:
                            buffer.home = self
                    items = whole if groups - first >= each else ((groups - first) * launch.group,)
                    self._enqueue(kernel, items, local, values, work)

        def step(buffers: Sequence[Buffer]) -> None:
            if tracing.active.get():
                with moving:
                    for _, i, _ in pointers:
                        buffers[i].on(self)
                self.finish()
                tracing.timed(op, self.device, variant, lambda: (enqueue(buffers), self.finish()))  # type: ignore[func-returns-value]
            else:
                enqueue(buffers)
                if (counted := tracing.counts.get()) is not None:
                    counted[op, self.device, variant] += 1

        return step

    def _groups_in_slice(self, launch: Work) -> int:
        """Whole rounds of the device's units, as far as there are that many groups."""
        groups, units = launch.groups, self.tuning.units
        if not launch.divisible:
            return groups
        if launch.amount > self.most_work:
            groups = min(max(groups * self.most_work // launch.amount // units, 1) * units, groups)
        return min(groups, _POCL_SMALL_GRID // launch.group) if self.shares_host else groups

    def _enqueue(self, kernel: Any, items: Shape, group: Shape, values: list[Any], work: int) -> None:
        with self.lock:
            self._in_flight.append((kernel, values))
            self._queued_work += work
            try:
                kernel(self._queue, items, group, *values)
            except cl.Error as error:
                self._pool.retried(error, lambda: kernel(self._queue, items, group, *values), "a kernel's own memory")
                self._in_flight.append((kernel, values))

    def _in_memory(self, struct: bytes) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._patiently(lambda: cl.Buffer(self._context, flags, hostbuf=struct), "a kernel's arguments")

    def _patiently(self, attempt: Callable[[], T], wanted: str) -> T:
        try:
            return attempt()
        except (cl.Error, MemoryError) as error:
            return self._pool.retried(error, attempt, wanted)

    def _at_exit(self) -> None:
        if not self._abandoned:
            self.finish()
            self.programs.wait()


def _size(arg: Any) -> int | None:
    """Of an argument; None for a buffer."""
    if type(arg) is Struct:
        return 8 * len(arg.elements) + len(arg.rest)
    return len(arg) if type(arg) is bytes else None
