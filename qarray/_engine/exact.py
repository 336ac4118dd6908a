"""Elementwise operations that need no rounding: they change the parameters, or pick among codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._base.checks import Shape
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, I32, I64
from .._ir.operations import Operation
from .._ir.view import View
from . import decisions
from .grid import Grid
from .job import Formula, Job, order_of, plain, steps, values
from .tensor import Tensor


def may_be(operation: Operation) -> bool:
    return operation.picks or operation.formula in (e.multiply, e.divide, *_UNARY)


def attempt(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """The exact result, if there is one. Apart from conditions, each operand is a number or has an affine format."""
    if operation.picks:
        return _pick(job, operation, operands, shape)
    a, b = operands[0], operands[-1]
    if operation.formula is e.multiply and a.format.is_plain:
        a, b = b, a
    if a.format.is_plain:
        return None
    if b.format.is_plain and operation.formula in (e.multiply, e.divide):
        return _scaled(job, a, np.multiply if operation.formula is e.multiply else np.divide, b.codes)
    unary = _UNARY.get(operation.formula)
    return unary(job, a) if unary else None


def _pick(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """Codes are ordered as their values are. So this works where each choice is on one grid, or is zero."""
    conditions, choices = operands[: operation.conditions], operands[operation.conditions :]
    grid, *others = [x.broadcast_to(shape).grid for x in choices if not x.format.is_plain]
    numbers = [x.codes for x in choices if x.format.is_plain]
    if not grid.equals(*others) or (numbers and not graph.on_host(decisions.are_zero, *numbers)[0]):
        return None
    zero = Formula(grid.form("out").offset, grid.inputs("out", shape), shape)
    tests = [values(x, f"test{i}") for i, x in enumerate(conditions)]
    picks = [zero if x.format.is_plain else plain(x.codes, f"x{i}") for i, x in enumerate(choices)]
    exprs = [*(part.expr.to(BOOL) for part in tests), *(part.expr for part in picks)]
    inputs = {name: view for part in tests + picks for name, view in part.inputs.items()}
    codes = Formula(operation.formula(*exprs), inputs, shape, order=order_of(choices, shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


def _absolute(job: Job, tensor: Tensor) -> Tensor:
    """Counted up from the lowest code, every distance from the offset fits."""
    grid, count = tensor.grid, steps(tensor)
    wide = count.expr.to(I64) if grid.storage.holds_sums else count.expr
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
    codes = codes._replace(order=order_of([Tensor.plain(codes.inputs["x"])], codes.shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


def _scaled(job: Job, tensor: Tensor, ufunc: np.ufunc, number: View) -> Tensor | None:
    scale, flips = graph.on_host(decisions.scaled, tensor.grid.scale, number, ufunc)
    if scale is None:
        return None
    tensor = Tensor(tensor.codes, tensor.grid._replace(scale=scale))
    return negated(job, tensor) if flips else copied(job, tensor)


_UNARY: dict[object, Callable[[Job, Tensor], Tensor]] = {e.positive: copied, e.negative: negated, e.absolute: _absolute}
