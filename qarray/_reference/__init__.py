"""The NumPy backend. It defines every answer, and does the work where there is no OpenCL driver."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence

import numpy as np

from .._base import notices, tracing
from .._ir import losses
from .._ir.buffer import Buffer
from .._ir.plan import Builder, Launch, Lowering, Run
from .._ir.primitives import Backend, Device, Elementwise, FloatProduct, Gemm, Primitive, Product, Reduction, outputs_of
from . import boxed, inline, operands

DEVICE = Device("numpy", "NumPy reference", f"NumPy {np.__version__}")
_BRIEF_WORK = 1 << 31


class Reference:
    """`claims` says whether results stay with this backend, or only passed through because they were tiny."""

    device = DEVICE
    has_float64 = True

    def __init__(self, claims: bool) -> None:
        self.home: Backend | None = self if claims else None

    def allocator(self, nbytes: int) -> Callable[[Sequence[Buffer]], Buffer]:
        return lambda _: Buffer(nbytes, np.empty(nbytes, np.uint8), None, None, self.home)

    def selects(self, product: object, k: int) -> bool:
        return False

    def check_room(self, nbytes: int) -> None:
        if nbytes > _memory():
            raise MemoryError(f"an array of {nbytes:,} bytes cannot fit in this machine's {_memory():,}")

    def is_brief(self, amount: int, elements: int) -> bool:
        return amount <= _BRIEF_WORK

    def lower(self, builder: Builder, op: str, primitive: Primitive) -> None:
        lowering = Lowering(self, builder)
        if isinstance(primitive, Reduction) and (primitive.earlier or primitive.spreads):
            for step in primitive.in_steps(lowering):
                self.lower(builder, op, step)
            return
        if isinstance(primitive, Gemm) and isinstance(primitive.product, Product):
            primitive = primitive._replace(product=primitive.product.without_border(lowering))
        elif isinstance(primitive, Gemm) and isinstance(primitive.product, FloatProduct):
            primitive = primitive._replace(product=primitive.product.with_floats(lowering)._replace(a_inputs={}))
        note = primitive.note if isinstance(primitive, Elementwise) else None
        primitive = primitive._replace(note=None) if isinstance(primitive, Elementwise) else primitive
        buffers: list[Buffer] = []

        def number(buffer: Buffer) -> int:
            buffers.append(buffer)
            return len(buffers) - 1

        layout = operands.with_buffers(primitive, number)
        quiet = functools.partial(notices.quietly, boxed.bound(layout))

        def run(buffers: Sequence[Buffer]) -> None:
            if tracing.active.get() or tracing.counts.get() is not None:
                tracing.timed(op, DEVICE, "reference", lambda: quiet(buffers))
            else:
                quiet(buffers)

        outputs, seen = outputs_of(primitive), [view.buffer for view in note.views] if note else []
        checked = run if note is None else _checking(run, note, outputs[0].size, len(buffers))
        write = functools.partial(inline.write, layout, note) if inline.takes(layout) else None
        lowering.launch(op, "reference", layout, checked, [*buffers, *seen], outputs, write)

    def chained(self, launches: Sequence[Launch]) -> list[Run]:
        return [launch.run_on for launch in launches]

    def joins(self, launch: Launch) -> bool:
        return False

    def synchronize(self) -> None:
        """Host work is done when its call returns."""


NUMPY, HOST = Reference(claims=True), Reference(claims=False)


def _checking(run: Run, note: losses.Note, size: int, count: int) -> Run:
    """The first `count` buffers are those that `run` takes, and the rest are the note's."""

    def checking(buffers: Sequence[Buffer]) -> None:
        losses.current.counters, losses.current.size = counters, _ = losses.Counters(), size
        run(buffers)
        if counters.beyond or counters.not_finite or not counters.is_settled:
            note.report(counters, buffers[count:])

    return checking


@functools.cache
def _memory() -> int:
    """With swap. A system that overcommits grants any allocation, and kills the process that fills it."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("MemTotal", "SwapTotal")))
    with contextlib.suppress(AttributeError, ValueError, OSError):  # macOS adds swap as it needs it
        return 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sys.maxsize  # Windows does not overcommit
