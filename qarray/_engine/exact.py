"""Elementwise operations that need no rounding: they change the parameters, or pick among codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._base.checks import Shape
from .._formats.integers import TINY
from .._ir import expr as e
from .._ir.expr import BOOL, I32, I64
from .._ir.operations import Operation
from .._ir.view import View
from .grid import Grid
from .job import Formula, Job, Operand, order_of, plain, steps, values
from .tensor import Tensor


def attempt(job: Job, operation: Operation, operands: Sequence[Operand], shape: Shape) -> Tensor | None:
    """The exact result, if there is one. Apart from conditions, plain operands are numbers and some are not plain."""
    if operation.picks:
        return _pick(job, operation, operands, shape)
    a, b = operands[0], operands[-1]
    if operation.formula is e.multiply and isinstance(a, View):
        a, b = b, a
    if isinstance(a, View):
        return None
    if isinstance(b, View) and operation.formula in (e.multiply, e.divide):
        return _scaled(job, a, e.multiply if operation.formula is e.multiply else e.divide, np.float32(b.read()))
    unary = _UNARY.get(operation.formula)
    return unary(job, a) if unary else None


def _pick(job: Job, operation: Operation, operands: Sequence[Operand], shape: Shape) -> Tensor | None:
    """Codes are ordered as their values are. So this works where each choice is on one grid, or is zero."""
    conditions, choices = operands[: operation.conditions], operands[operation.conditions :]
    tensors = [x.broadcast_to(shape) for x in choices if isinstance(x, Tensor)]
    grid = tensors[0].grid
    if not all(grid.equals(x.grid) for x in tensors) or any(isinstance(x, View) and x.read() != 0 for x in choices):
        return None
    zero = Formula(grid.form("out").offset, grid.inputs("out", shape), shape)
    tests = [values(x, f"test{i}") for i, x in enumerate(conditions)]
    picks = [zero if isinstance(x, View) else plain(x.codes, f"x{i}") for i, x in enumerate(choices)]
    exprs = [*(part.expr.to(BOOL) for part in tests), *(part.expr for part in picks)]
    inputs = {name: view for part in tests + picks for name, view in part.inputs.items()}
    codes = Formula(operation.formula(*exprs), inputs, shape, order=order_of(choices, shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


def _absolute(job: Job, tensor: Tensor) -> Tensor:
    """Counted up from the lowest code, every distance from the offset fits."""
    grid, count = tensor.grid, steps(tensor)
    wide = count.expr.to(I64) if grid.storage.bits == 32 else count.expr
    lowest = View.of(grid.storage.low, grid.storage.unpacked).broadcast_to(grid.scale.shape)
    return _picked(
        job, count.then(abs(wide) + grid.storage.low), grid._replace(offset=lowest if grid.storage.signed else None)
    )


def copied(job: Job, tensor: Tensor) -> Tensor:
    return Tensor(job.copy(tensor.codes), tensor.grid)


def negated(job: Job, tensor: Tensor) -> Tensor:
    """Mirrors codes and offsets within the storage's range, so that even the lowest code has an opposite."""
    grid = tensor.grid
    mirror = grid.storage.low + grid.storage.high
    if grid.offset is None:
        offset = View.of(mirror, grid.storage.unpacked).broadcast_to(grid.scale.shape)
    else:
        offset = job.compute(_mirrored(grid.offset, mirror), grid.storage.unpacked)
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


_UNARY: dict[object, Callable[[Job, Tensor], Tensor]] = {e.positive: copied, e.negative: negated, e.absolute: _absolute}
