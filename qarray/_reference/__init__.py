"""The NumPy backend. It defines every answer, and does the work where there is no OpenCL driver."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import tracing
from .._base.checks import Shape
from .._ir import recording
from .._ir.buffer import Buffer
from .._ir.elements import bytes_for
from .._ir.expr import DType, Expr
from .._ir.primitives import Device, Fold, Product, Stage
from .._ir.recording import Step
from .._ir.view import View, dense_strides
from . import boxed, direct

DEVICE = Device("numpy", "NumPy reference", f"NumPy {np.__version__}")
_BRIEF_WORK = 1 << 31


class Reference:
    """`claims` says whether results stay with this backend, or only passed through because they were tiny."""

    device = DEVICE
    has_float64 = True

    def __init__(self, claims: bool) -> None:
        self._home = self if claims else None

    def allocate(self, shape: Shape, dtype: DType) -> View:
        nbytes, home = bytes_for(math.prod(shape), dtype), self._home
        self.check_room(nbytes)
        buffer = recording.perform(lambda _: Buffer(nbytes, np.empty(nbytes, np.uint8), None, None, home))
        return View(buffer, dtype, shape, dense_strides(shape))

    def check_room(self, nbytes: int) -> None:
        if nbytes > _memory():
            raise MemoryError(f"an array of {nbytes:,} bytes cannot fit in this machine's {_memory():,}")

    def is_brief(self, amount: int, elements: int) -> bool:
        return amount <= _BRIEF_WORK

    def map(self, op: str, stage: Stage) -> None:
        if direct.takes(stage.outputs[0].shape, stage.exprs, stage.inputs, stage.outputs):
            _perform(op, *direct.mapping(stage))
        else:
            _perform_on_views(op, lambda stage: boxed.finish(stage, {}), stage)

    def reduce(
        self, op: str, shape: Shape, axes: Shape, folds: tuple[Fold, ...], inputs: Mapping[str, View], then: Stage
    ) -> None:
        exprs = tuple(fold.expr for fold in folds)
        if direct.takes(shape, exprs, inputs) and direct.takes((), then.exprs, then.inputs, then.outputs):
            _perform(op, *direct.reduction(shape, axes, folds, inputs, then))
        else:
            _perform_on_views(
                op, lambda inputs, then: boxed.finish(then, boxed.folded(shape, axes, folds, inputs)), inputs, then
            )

    def matmul(self, op: str, product: Product, then: Stage) -> None:
        _perform_on_views(op, boxed.multiply, product.without_border(self), then)

    def float_matmul(self, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> None:
        def work(a: View, inputs: Mapping[str, View], out: View) -> None:
            out.write(boxed.float_product(a.read(), b, inputs, out.shape))

        _perform_on_views(op, work, a, inputs, out)

    def synchronize(self) -> None:
        """Host work is done when its call returns."""


NUMPY, HOST = Reference(claims=True), Reference(claims=False)


@functools.cache
def _memory() -> int:
    """With swap. A system that overcommits grants any allocation, and kills the process that fills it."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("MemTotal", "SwapTotal")))
    with contextlib.suppress(AttributeError, ValueError, OSError):  # macOS adds swap as it needs it
        return 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sys.maxsize  # Windows does not overcommit


def _perform(op: str, work: Step, buffers: Sequence[Buffer]) -> None:
    quiet = np.errstate(all="ignore")(work)

    def step(buffers: Sequence[Buffer]) -> None:
        if tracing.active.get():
            tracing.timed(op, DEVICE, "reference", lambda: quiet(buffers))
        else:
            quiet(buffers)

    recording.perform(step, buffers)


def _perform_on_views(op: str, work: Callable[..., None], *args: Any) -> None:
    """A step holds no buffers, so the views in `args` get theirs each time."""
    taken: list[Buffer] = []
    hollow = _with_buffers(args, taken.append)

    def rebound(buffers: Sequence[Buffer]) -> None:
        given = iter(buffers)
        work(*_with_buffers(hollow, lambda _: next(given)))

    _perform(op, rebound, taken)


def _with_buffers(value: Any, change: Callable[[Buffer], Any]) -> Any:
    if isinstance(value, View):
        return View(change(value.buffer), *value[1:])
    if isinstance(value, Mapping):
        return {name: _with_buffers(item, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_with_buffers(item, change) for item in value])
    return value
