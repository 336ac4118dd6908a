"""One device's queue and memory, and the launches on it. It knows no operation."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ..._base import tracing
from ..._base.checks import Array, Shape
from ..._ir.buffer import Buffer, moving, numbers
from ..._ir.plan import Launch, Run, picker
from .. import tuning
from ..codegen.geometry import Struct
from ..drivers import threads
from ..drivers.hardware import Hardware
from . import chain, persistent, pinned, team
from .counters import SaturationCounters
from .lowering import Kernel, Pointer, Work
from .pool import Pool
from .programs import BuildError, Programs

_MOST_IN_FLIGHT = 512
# For a launch of more work-items than this, PoCL compiles the kernel again.
_POCL_SMALL_GRID = 65534
_POINTER_BYTES = 8
_teams: list[team.Team] = []


class Runtime:
    """Work runs in order on one queue, which is why freed memory may be handed out again at once.

    No wait for a driver can be interrupted. So the queue never holds more than a moment's work, and longer work is
    launched in slices. Kernels that can be called directly skip the queue, and are done when the call returns.
    """

    def __init__(self, hardware: Hardware) -> None:
        handle = hardware.handle
        self.device = hardware.device
        self.features = hardware.features
        usual = tuning.CPU if self.device.kind == "cpu" else tuning.GPU
        self._units = handle.max_compute_units
        if self.device.kind == "cpu":  # its driver may have been started by others, or may know of no limit
            self._units = min(self._units, threads.allowed())
        self.tuning = usual._replace(units=self._units).within(handle.max_work_group_size)
        self.argument_bytes = handle.max_parameter_size
        # PoCL's CPU devices compute directly in the host memory that they are given.
        self.shares_host = "pocl" in hardware.features
        self._context = cl.Context([handle])
        self._queue = cl.CommandQueue(self._context)
        # Held for every use of the queue. A kernel's arguments are set and enqueued in two steps, and NVIDIA's driver
        # crashes if two threads enqueue at once.
        self.lock = threading.RLock()
        self._pool = Pool(self._queue, self.lock, hardware, self.shares_host, self.finish)
        self._pinned = pinned.Pinned(self._queue if "nvidia" in self.features else None, self.lock)
        self._for_child: list[Any] = []
        self.programs = Programs(self._context, hardware)
        # What queued work still uses. Dropping a handle early could free host memory under a running kernel.
        self._in_flight: list[Any] = []
        self._queued_work = 0
        self._abandoned = False
        self.counters = SaturationCounters(defers=self.device.kind == "gpu")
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
            return self._pool.wrap(host)
        lease = self._pool.take(host.nbytes)
        with self.lock:
            copying = self._pool.patiently(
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
        host = self._pinned.array(stop - start)
        if host.size:
            with self.lock:
                cl.enqueue_copy(self._queue, host, handle.memory, src_offset=start)
                self._in_flight.clear()
                self._queued_work = 0
        return host

    def finish(self) -> None:
        if self._in_flight:
            with self.lock:
                self._queue.finish()
                self._in_flight.clear()
                self._queued_work = 0

    def before_fork(self) -> None:
        self.finish()
        self._for_child = [] if self._abandoned else self._pinned.contents()

    def after_fork(self) -> None:
        self._for_child = []
        self.lock.release()

    def abandon(self) -> None:
        """In a forked child, where any call into the driver may hang."""
        self._abandoned = True
        pinned.make_private(self._for_child)
        self.counters.abandon()

    def _compiled(self, described: Kernel) -> tuple[Any, list[Any], list[int | None], list[int]]:
        """The kernel, its arguments and their sizes, and which of them go through memory."""
        launch, args = described.work, [bytes(8), *described.args]  # first comes the slice's first group
        program, sizes = launch.program, [_size(arg) for arg in args]
        spilled = []
        if sum(size or _POINTER_BYTES for size in sizes) > self.argument_bytes:
            program = program._replace(source=f"#define SPILLED\n{program.source}")
            spilled = [position for position, arg in enumerate(args) if type(arg) is Struct and arg.spills]
            sizes = [None if position in spilled else size for position, size in enumerate(sizes)]
        crew = self._team() if launch.group == 1 and not spilled and len(sizes) <= team.MOST_ARGUMENTS else None
        build = functools.partial(self.programs.kernel, program, launch.group, sizes, bool(crew))
        return self._pool.patiently(build, "a kernel"), args, sizes, spilled

    def launcher(self, op: str, variant: str, described: Kernel) -> Run:
        """Compiles the kernel, and gives the step that enqueues it."""
        launch, (kernel, args, sizes, spilled) = described.work, self._compiled(described)
        fixed: list[Any] = [arg.rest if type(arg) is Struct else arg for arg in args]
        structs = [(i, arg.elements, arg.rest) for i, arg in enumerate(args) if type(arg) is Struct and arg.elements]
        # Everything that may fail comes before the outputs give up their host copies.
        pointers = sorted(((i, *arg) for i, arg in enumerate(args) if type(arg) is Pointer), key=lambda x: x[2])
        groups, group, each = launch.groups, launch.group, self._groups_in_slice(launch)
        work = launch.amount * each // groups
        room, in_flight, key = self.most_work - work, self._in_flight, (op, self.device, variant)
        is_direct = type(kernel) is team.Compiled
        jobs = {n: kernel.job(n, sizes) for n in (each, groups % each)} if is_direct else {}
        firsts = range(0, groups, each)

        def step(buffers: Sequence[Buffer], is_timed: bool = False) -> None:
            if tracing.active.get() and not is_timed:
                with moving:
                    for _, i, _ in pointers:
                        buffers[i].on(self)
                self.finish()
                return tracing.timed(*key, lambda: step(buffers, True) or self.finish())  # type: ignore[func-returns-value]
            for first in firsts:
                if self._queued_work > room or len(in_flight) >= _MOST_IN_FLIGHT:
                    self.finish()
                values, count = fixed.copy(), groups - first if groups - first < each else each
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
                        handle = buffer.handle if buffer.memory is self and not writes else buffer.on(self, writes)
                        values[position] = handle.address if is_direct else handle.memory
                        if writes or buffer.home is None:
                            buffer.home = self
                    if not is_direct:
                        self._enqueue(kernel, (count * group,), (group,), values, work)
                        continue
                    if in_flight:
                        self.finish()
                    _teams[0].run(jobs[count] + b"".join(values), count)
            if not is_timed and (counted := tracing.counts.get()) is not None:
                counted[key] += 1
            return None

        return step

    def chained(self, launches: Sequence[Launch]) -> list[Run]:
        """Each chain has a moment's work at most. It reads its numbers before it starts, so it makes none of them."""
        runs: list[Run] = []
        links: list[chain.Link] = []
        work, written = 0, set[int]()
        for i, launch in enumerate([*launches, None]):
            link, amount = self._link(launch)
            if links and (
                not link
                or work + amount > self.most_work
                or type(link.kernel) is not type(links[0].kernel)
                or any(place in written for place, _ in link.elements)
            ):
                runs.append(self._chain(launches[i - len(links) : i], links, work))
                links, work, written = [], 0, set()
            if link and launch:
                links.append(link)
                written.update(launch.writes)
                work += amount
            elif launch:
                runs.append(launch.run_on)
        return runs

    def joins(self, launch: Launch) -> bool:
        return launch.joins and (link := self._link(launch)[0]) is not None and type(link.kernel) is team.Compiled

    def _link(self, launch: Launch | None) -> tuple[chain.Link | None, int]:
        """With its work, unless the launch must go by itself."""
        if launch is None or type(launch.kernel) is not Kernel:
            return None, 0
        work, (kernel, args, _, spilled) = launch.kernel.work, self._compiled(launch.kernel)
        if spilled or self._groups_in_slice(work) < work.groups:
            return None, 0
        return chain.Link(kernel, work, args, launch.takes, launch.joins), work.amount

    def _chain(self, launches: Sequence[Launch], links: list[chain.Link], work: int) -> Run:
        ready: chain.Direct | chain.Queued
        ready = chain.Direct(links) if type(links[0].kernel) is team.Compiled else chain.Queued(links, self._queue)
        pointers, written, in_flight = picker(ready.pointers), picker(ready.written), self._in_flight
        better = self._merged(links) if "mma" in self.features else iter(())

        def run(places: Sequence[Buffer]) -> None:
            nonlocal ready
            ready = next(better, None) or ready
            if tracing.active.get():
                for launch in launches:
                    launch.run_on(places)
                return
            if self._queued_work + work > self.most_work or len(in_flight) >= _MOST_IN_FLIGHT:
                self.finish()
            found = numbers(places, ready.elements)
            with moving:
                handles = [x.handle if x.memory is self else self._claimed(x) for x in pointers(places)]
                for buffer in written(places):
                    buffer.on(self, True)
                    buffer.home = self
                if isinstance(ready, chain.Direct):
                    self.finish()
                    ready.run(_teams[0], handles, found)
                else:
                    self._enqueue_all(ready, handles, found, work)
            if (counted := tracing.counts.get()) is not None:
                counted.update((launch.op, self.device, launch.variant) for launch in launches)

        return run

    def _merged(self, links: list[chain.Link]) -> Iterator[chain.Queued | None]:
        """A step for each replay. Once those recur, the links are compiled as few launches, while the replays go on."""
        yield from itertools.repeat(None, persistent.HOT // len(links))
        merger = persistent.Merger(links, self.tuning.units)
        if merger.members:
            with contextlib.suppress(RuntimeError, cl.Error):  # the launches then stay as they are
                empty = self.programs.kernel(persistent.program(), persistent.GROUP, persistent.SIZES)
                task = self.programs.loading(merger.spliced(empty), empty.function_name)
                while not task.done:
                    yield None
                yield chain.Queued(merger.merged(task.result(), self._in_memory), self._queue)

    def _claimed(self, buffer: Buffer) -> Any:
        handle, buffer.home = buffer.on(self), buffer.home or self
        return handle

    def _enqueue_all(self, ready: chain.Queued, handles: list[Any], found: list[bytes], work: int) -> None:
        with self.lock:
            table = ready.bind(handles, found)
            self._in_flight.append(table)
            self._queued_work += work
            for quick, usual in ready.launches:
                if quick():
                    self._pool.patiently(usual, "a kernel's own memory")
                    self._in_flight.append(table)

    def _team(self) -> team.Team | None:
        """All of PoCL's devices share one."""
        if "direct" not in self.features:
            return None
        if not _teams:
            with contextlib.suppress(BuildError):
                if type(join := self.programs.kernel(team.program(), 1, team.ARGUMENTS, True)) is team.Compiled:
                    _teams.append(team.Team(join, self._units))
        return _teams[0] if _teams else None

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
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return self._pool.patiently(lambda: cl.Buffer(self._context, flags, hostbuf=struct), "a kernel's arguments")

    def _at_exit(self) -> None:
        if not self._abandoned:
            self.finish()
            self.programs.wait()
            self.counters.settle()


def _size(arg: Any) -> int | None:
    """Of an argument; None for a buffer."""
    if type(arg) is Struct:
        return 8 * len(arg.elements) + len(arg.rest)
    return len(arg) if type(arg) is bytes else None
