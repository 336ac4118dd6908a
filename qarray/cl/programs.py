"""Compiles kernels, and keeps them."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .discovery import Hardware

_MOST_PROGRAMS = 1024
_STRUCT = np.dtype("V8")  # pyopencl passes any void argument as its raw bytes
# With this macro PoCL skips its header of built-in functions, and `portable/builtins.cl` declares the few in use.
_WITHOUT_HEADER = "-D_OPENCL_H_"


class Program(NamedTuple):
    """A kernel's whole source. `rewrite` edits the compiled binary before it is loaded."""

    kernel: str
    source: str
    rewrite: Callable[[bytes], bytes] | None = None


class BuildError(RuntimeError):
    pass


class Programs:
    def __init__(self, context: Any, hardware: Hardware) -> None:
        self._context, self._hardware = context, hardware
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt", "-w"]
        self._options += [f"-DHAS_{feature.upper()}" for feature in sorted(hardware.features)]
        if "oclgrind" in hardware.features:
            self._options.append("-Drestrict=")  # it cannot interpret what LLVM makes of that
        self._skips_header = "pocl" in hardware.features
        self._lock = threading.Lock()
        self.built: dict[Program, Any] = {}

    def kernel(self, program: Program, pointers: Sequence[bool]) -> Any:
        """`pointers` says which arguments are buffers. A failure is kept too, as its message."""
        kernel = self.built.get(program) or self._add(program, pointers)
        if isinstance(kernel, str):
            raise BuildError(kernel)
        return kernel

    def _add(self, program: Program, pointers: Sequence[bool]) -> Any:
        with self._lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # drivers log harmless lines, and pyopencl makes warnings of them
            if program not in self.built:
                try:
                    kernel = cl.Kernel(self._build(program), program.kernel)
                    kernel.set_scalar_arg_dtypes([None if pointer else _STRUCT for pointer in pointers])
                except (cl.Error, RuntimeError) as error:
                    kernel = f"{self._hardware.device.name} could not build the {program.kernel} kernel: {error}"
                if len(self.built) >= _MOST_PROGRAMS:
                    del self.built[next(iter(self.built))]
                self.built[program] = kernel
            return self.built[program]

    def _build(self, program: Program) -> Any:
        if self._skips_header:
            try:
                source = kernel_file("portable/builtins.cl") + program.source
                return cl.Program(self._context, source).build([*self._options, _WITHOUT_HEADER])
            except cl.Error:
                pass
        built = cl.Program(self._context, program.source).build(self._options)
        self._skips_header = False
        if program.rewrite is not None:
            built = cl.Program(self._context, [self._hardware.handle], [program.rewrite(built.binaries[0])]).build()
        return built


@functools.cache
def kernel_file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")
