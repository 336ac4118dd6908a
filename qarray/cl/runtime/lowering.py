"""What a kernel's host code works with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._ir import plan
from ..._ir.buffer import Buffer
from ..._ir.view import View
from ..codegen.geometry import Struct
from ..codegen.writer import Program
from ..tuning import Tuning


class Work(NamedTuple):
    """`amount` is as `_ir/work.py` counts it. Work that is not `divisible` is never cut into slices.

    Work that `merges` may share a launch with its neighbours; see `persistent.cl`. In its kernel, no work-item returns
    while another of its group has a barrier ahead, or another of its warp a shuffle.
    """

    program: Program
    groups: int
    group: int
    amount: int
    divisible: bool = True
    merges: bool = False


class Pointer(NamedTuple):
    """An argument that is the buffer of that number among the launch's."""

    buffer: int
    writes: bool


class Kernel(NamedTuple):
    """A launch without its buffers. An argument is bytes, a `Pointer`, or a `Struct` that has buffers' numbers."""

    work: Work
    args: tuple[Any, ...]


class Lowering(plan.Lowering):
    def __init__(self, backend: Any, builder: plan.Builder) -> None:
        super().__init__(backend, builder)
        self.tuning: Tuning = backend.tuning
        self.features: frozenset[str] = backend.features
        self.counters = backend.counters

    def run(self, op: str, variant: str, work: Work, args: Sequence[Any], written: Sequence[View]) -> None:
        """Adds a launch. An argument is a buffer, bytes or a `Struct`; the kernel writes only to `written`."""
        buffers: list[Buffer] = []

        def number(buffer: Buffer) -> int:
            buffers.append(buffer)
            return len(buffers) - 1

        def described(arg: Any) -> Any:
            if isinstance(arg, Buffer):
                return Pointer(number(arg), any(arg is view.buffer for view in written))
            if isinstance(arg, Struct):
                return arg._replace(elements=tuple((number(buffer), element) for buffer, element in arg.elements))
            return arg

        kernel = Kernel(work, tuple(map(described, args)))
        self.launch(op, variant, kernel, self._backend.launcher(op, variant, kernel), buffers, written)  # type: ignore[attr-defined]
