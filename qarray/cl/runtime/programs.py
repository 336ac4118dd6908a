"""Compiles kernels, and keeps them."""

from __future__ import annotations

import math
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ..._ir.expr import F32
from ..codegen.outline import outlined
from ..codegen.writer import Call, Program
from ..drivers import conformance, trust
from ..drivers.background import Task
from ..drivers.hardware import Hardware, build_options
from . import kernel_cache
from .pool import is_exhaustion

_MOST_PROGRAMS = 1024
_STUCK_SECONDS = 10
_STRUCT = np.dtype("V8")  # pyopencl passes any void argument as its raw bytes
_IDLE = (-1).to_bytes(8, "little", signed=True)


class BuildError(RuntimeError):
    pass


class GroupTooLargeError(BuildError):
    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


class Programs:
    """Compiles in the background, so that Ctrl-C ends the wait. The kernel is then kept all the same."""

    def __init__(self, context: Any, hardware: Hardware) -> None:
        self._context, self._hardware = context, hardware
        self._idle_queue = cl.CommandQueue(context) if "pocl" in hardware.features else None
        self._lock = threading.Lock()
        self._calling: dict[frozenset[Call], Hardware | str] = {}
        self.built: dict[tuple[Program, int], Task[Any]] = {}
        self._loading: list[Task[Any]] = []

    def kernel(self, program: Program, group: int, sizes: Sequence[int | None], direct: bool = False) -> Any:
        """`sizes` has the bytes of each argument, or None for a buffer. A failure is kept too."""
        key = (program, group)
        task = self.built.get(key)
        if task is not None and task.done:
            found = task.result()
        else:
            with self._lock, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # drivers log harmless lines, and pyopencl makes warnings of them
                if key not in self.built:
                    if len(self.built) >= _MOST_PROGRAMS:
                        del self.built[next(iter(self.built))]
                    self.built[key] = Task(lambda: self._compiled(program, group, sizes, direct))
                found = self.built[key].result()
        if not isinstance(found, Exception):
            return found
        if not isinstance(found, BuildError):  # it may pass
            self.built.pop(key, None)
        raise found.with_traceback(None)

    def loading(self, binary: bytes, name: str) -> Task[Any]:
        """Starts making the kernel of that name, and does not wait for it."""

        def load() -> Any:
            return cl.Kernel(cl.Program(self._context, [self._hardware.handle], [binary]).build(), name)

        with self._lock:
            self._loading = [*(task for task in self._loading if not task.done), Task(load)]
            return self._loading[-1]

    def wait(self) -> None:
        """Before the process ends: it aborts if a compiler returns while Python shuts down, or is unloaded as it runs.

        After an uncaught Ctrl-C nothing is unloaded, so a compiler that seems stuck is left behind.
        """
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        deadline = time.monotonic() + (_STUCK_SECONDS if is_interrupted else math.inf)
        for task in [*self.built.values(), *self._loading]:
            task.wait(deadline)

    def _compiled(self, program: Program, group: int, sizes: Sequence[int | None], direct: bool) -> Any:
        """The kernel, or the error."""
        hardware, what = self._hardware, f"the {program.kernel} kernel"

        def finish(kernel: Any) -> None:
            kernel.set_scalar_arg_dtypes([None if size is None else _STRUCT for size in sizes])
            if (limit := self._group_limit(kernel, program, group)) < group:
                raise GroupTooLargeError(f"{hardware.device.name} runs {what} in groups of at most {limit}", limit)
            if self._idle_queue is not None:
                blanks = [None if size is None else bytes(size) for size in sizes[1:]]
                kernel(self._idle_queue, (group,), (group,), _IDLE, *blanks).wait()

        try:
            options = build_options(self._features_for(program))
            whole = outlined(program) if group == 1 and "pocl" in hardware.features else program
            return kernel_cache.kernel(self._context, hardware, whole, options, finish, direct)
        except (cl.Error, RuntimeError) as error:
            if isinstance(error, BuildError) or is_exhaustion(error):
                return error
            return BuildError(f"{hardware.device.name} could not build {what}: {error}")
        except Exception as error:
            return error

    def _features_for(self, program: Program) -> frozenset[str]:
        calls = program.calls
        if not calls:
            return self._hardware.features
        if "pocl" in self._hardware.features and all(dtype == F32 for _, dtype in calls):
            calls = conformance.every_call(F32)  # starting PoCL takes longer than trying them all
        if calls not in self._calling:
            self._calling[calls] = trust.earned(self._hardware, lambda _: conformance.functions(calls))
        if isinstance(found := self._calling[calls], str):
            raise BuildError(f"{self._hardware.label} {found}")
        return found.features

    def _group_limit(self, kernel: Any, program: Program, group: int) -> int:
        handle, field = self._hardware.handle, cl.kernel_work_group_info
        if program.rewrite is not None:  # it has asked its loader for more than OpenCL reports
            return int(handle.max_work_group_size)
        limit = min(kernel.get_work_group_info(field.WORK_GROUP_SIZE, handle), handle.max_work_item_sizes[0])
        if kernel.get_work_group_info(field.LOCAL_MEM_SIZE, handle) > handle.local_mem_size:
            return min(limit, group // 2)
        return limit
