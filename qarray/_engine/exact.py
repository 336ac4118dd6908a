"""Elementwise operations that need no rounding: they change the parameters, or pick among codes."""

from __future__ import annotations

import numpy as np

from .._base import expr as e
from .._base.expr import I32
from .._base.rounding import TINY
from .._base.view import View
from .grid import Grid
from .job import Formula, Job, Operand, order_of, values
from .tensor import Tensor


def attempt(job: Job, op: e.Op, a: Operand, b: Operand) -> Tensor | None:
    """The exact result, if there is one. Plain operands are numbers, and at least one operand is not."""
    if isinstance(a, View) and op in (e.multiply, e.maximum, e.minimum):
        a, b = b, a
    if isinstance(a, View):
        return None
    if isinstance(b, View) and op in (e.multiply, e.divide):
        return _scaled(job, a, op, np.float32(b.read()))
    if op in (e.maximum, e.minimum):
        pick = e.at_least if op is e.maximum else e.at_most
        codes = e.variable("x", I32)
        if isinstance(b, View) and b.read() == 0:
            return _picked(job, values(a).then(pick(codes, a.grid.form("x").offset)), a.grid)
        if isinstance(b, Tensor) and (a.shape == b.shape or not a.grid.blocks) and a.grid.equals(b.grid):
            shape = np.broadcast_shapes(a.shape, b.shape)
            return _picked(job, Formula(pick(codes, e.variable("y", I32)), {"x": a.codes, "y": b.codes}, shape), a.grid)
    return None


def copied(job: Job, tensor: Tensor) -> Tensor:
    return Tensor(job.copy(tensor.codes), tensor.grid)


def negated(job: Job, tensor: Tensor) -> Tensor:
    """Mirrors codes and offsets within the storage's range, so that even the lowest code has an opposite."""
    grid = tensor.grid
    mirror = grid.storage.low + grid.storage.high
    if grid.offset is None:
        offset = View.of(mirror, grid.storage.dtype).broadcast_to(grid.scale.shape)
    else:
        offset = job.compute(_mirrored(grid.offset, mirror), grid.storage.dtype)
    return _picked(job, _mirrored(tensor.codes, mirror), grid._replace(offset=offset))


def _mirrored(codes: View, mirror: int) -> Formula:
    return Formula(mirror - e.variable("x", I32), {"x": codes}, codes.shape)


def _picked(job: Job, codes: Formula, grid: Grid) -> Tensor:
    codes = codes._replace(order=order_of([codes.inputs["x"]], codes.shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


def _scaled(job: Job, tensor: Tensor, op: e.Op, number: np.float32) -> Tensor | None:
    with np.errstate(all="ignore"):
        scale = op.numpy(tensor.grid.scale.read(), abs(number))
    if not ((scale >= TINY) & (scale < np.inf)).all():
        return None
    tensor = Tensor(tensor.codes, tensor.grid._replace(scale=View.of(scale)))
    return negated(job, tensor) if number < 0 else copied(job, tensor)
