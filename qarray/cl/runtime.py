"""One device's queue, memory and compiled programs. It knows no operation."""

from __future__ import annotations

import atexit
import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .._base import tracing
from .._base.buffer import Buffer
from .._base.checks import Array, Shape
from .._base.elements import bytes_for
from .._base.expr import DType
from .._base.view import View, dense_strides
from . import tuning
from .discovery import Hardware
from .pool import Pool

_MOST_PROGRAMS = 1024
_MOST_IN_FLIGHT = 512
_STRUCT = np.dtype("V8")  # pyopencl passes any void argument as its raw bytes


class Program(NamedTuple):
    """A kernel's whole source. `rewrite` edits the compiled binary before it is loaded."""

    kernel: str
    source: str
    rewrite: Callable[[bytes], bytes] | None = None


class Launch(NamedTuple):
    program: Program
    groups: int
    group: int


class BuildError(RuntimeError):
    pass


class Runtime:
    """Work runs in order on one queue, which is why freed memory may be handed out again at once."""

    def __init__(self, hardware: Hardware) -> None:
        self.device = hardware.device
        self.features = hardware.features
        self.tuning = tuning.CPU if self.device.kind == "cpu" else tuning.GPU
        # PoCL's CPU devices compute directly in the host memory that they are given.
        self.shares_host = "pocl" in hardware.features
        self._hardware = hardware.handle
        self._context = cl.Context([hardware.handle])
        self._queue = cl.CommandQueue(self._context)
        self._pool = Pool(self._context, hardware, self.shares_host, self.finish)
        self._kernels: dict[Program, Any] = {}
        # What queued work still uses. Dropping a handle early could free host memory under a running kernel.
        self._in_flight: list[Any] = []
        # A kernel's arguments are set and enqueued in two steps.
        self._lock = threading.RLock()
        atexit.register(self.finish)

    def allocate(self, shape: Shape, dtype: DType) -> View:
        nbytes = bytes_for(math.prod(shape), dtype)
        lease = self._pool.take(nbytes)
        host = np.asarray(lease) if self.shares_host else None
        return View(Buffer(nbytes, host, self, lease, self), dtype, shape, dense_strides(shape))

    def upload(self, host: Array, borrowed: bool) -> Any:
        if self.shares_host:
            return self._pool.wrap(host)
        lease = self._pool.take(host.nbytes)
        with self._lock:
            self._in_flight.append(cl.enqueue_copy(self._queue, lease.memory, host, is_blocking=borrowed))
        return lease

    def download(self, handle: Any, start: int, stop: int) -> Array:
        host = np.empty(stop - start, np.uint8)
        if host.size:
            with self._lock:
                cl.enqueue_copy(self._queue, host, handle.memory, src_offset=start)
                self._in_flight.clear()
        return host

    def finish(self) -> None:
        with self._lock:
            if self._in_flight:
                self._queue.finish()
                self._in_flight.clear()

    def run(self, op: str, variant: str, launch: Launch, args: Sequence[Any], written: Sequence[View]) -> None:
        """Enqueues a kernel. An argument is a buffer, or the bytes of a struct; it writes only to `written`."""
        kernel = self._kernels.get(launch.program) or self._build(launch.program, args)
        values, borrowed = [], False
        for arg in args:
            if type(arg) is Buffer:
                borrowed |= arg.borrowed
                arg.home = arg.home or self
                arg = arg.on(self).memory
            values.append(arg)
        for view in written:
            view.buffer.on(self, write=True)
            view.buffer.home = self
        traced = bool(tracing.active.get())

        def enqueue() -> None:
            with self._lock:
                self._in_flight.append(values)
                kernel(self._queue, (launch.groups * launch.group,), (launch.group,), *values)
                if traced or (borrowed and self.shares_host) or len(self._in_flight) >= _MOST_IN_FLIGHT:
                    self.finish()

        if traced:
            self.finish()
        tracing.timed(op, self.device, variant, enqueue)

    def _build(self, program: Program, args: Sequence[Any]) -> Any:
        options = ["-cl-fp32-correctly-rounded-divide-sqrt", "-w"]
        options += [f"-DHAS_{feature.upper()}" for feature in sorted(self.features)]
        with self._lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # drivers log harmless lines, and pyopencl makes warnings of them
            try:
                built = cl.Program(self._context, program.source).build(options)
                if program.rewrite is not None:
                    built = cl.Program(self._context, [self._hardware], [program.rewrite(built.binaries[0])]).build()
                kernel = cl.Kernel(built, program.kernel)
            except cl.Error as error:
                raise BuildError(f"{self.device.name} could not build the {program.kernel} kernel: {error}") from error
            kernel.set_scalar_arg_dtypes([None if type(arg) is Buffer else _STRUCT for arg in args])
            if len(self._kernels) >= _MOST_PROGRAMS:
                self.finish()
                del self._kernels[next(iter(self._kernels))]
            self._kernels[program] = kernel
        return kernel


@functools.cache
def kernel_file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")
