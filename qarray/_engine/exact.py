"""Elementwise operations that need no rounding: they change the parameters, or pick among codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._base.checks import Shape
from .._formats.codebooks import Minifloat
from .._ir import expr as e
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.expr import BOOL, I32, I64
from .._ir.operations import Operation
from .._ir.view import View
from . import decisions, results
from .grid import Grid
from .job import Formula, Job, order_of, plain, steps, values
from .tensor import Tensor


def may_be(operation: Operation) -> bool:
    return operation.picks or operation.formula in (*_BY_NUMBER, *_UNARY)


def looked_at(operation: Operation, grids: Sequence[Grid]) -> list[Buffer]:
    """The parameters whose values decide on the host whether the result is exact."""
    if len(set(grids)) > 1:
        return [buffer for grid in grids for buffer in grid.buffers]
    views = [view for grid in grids for view in (grid.scale, grid.intercept) if view]
    return [view.buffer for view in views if operation.formula in _BY_NUMBER]


def attempt(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """The exact result, if there is one. Apart from conditions, each operand is a number or has integer codes."""
    if operation.picks:
        return _pick(job, operation, operands, shape)
    a, b = operands[0], operands[-1]
    if operation.formula in (e.multiply, e.add) and a.format.is_plain:
        a, b = b, a
    if a.format.is_plain:
        return None
    if b.format.is_plain and (ufunc := _BY_NUMBER.get(operation.formula)):
        return _by_number(job, a, ufunc, b.codes)
    unary = _UNARY.get(operation.formula)
    return unary(job, a) if unary else None


def _pick(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """This works where each choice is on one grid, or is a zero or a NaN that has a code there."""
    conditions, choices = operands[: operation.conditions], operands[operation.conditions :]
    grid, *others = [x.broadcast_to(shape).grid for x in choices if not x.format.is_plain]
    numbers, storage = [x.codes for x in choices if x.format.is_plain], grid.storage
    if numbers and storage.keeps_nan:
        numbers = [x for x, is_nan in zip(numbers, graph.on_host(decisions.are_nan, *numbers)) if not is_nan]
    if not grid.equals(*others):
        return None
    if numbers and (storage.is_shifted or not graph.on_host(decisions.are_zero, *numbers)[0]):
        return None
    tests, grid = [values(x, f"test{i}") for i, x in enumerate(conditions)], grid.beside(*others)
    if storage.is_affine:  # its codes are ordered as their values are
        zero = Formula(grid.form("out").offset, grid.inputs("out", shape), shape)
        picks = [zero if x.format.is_plain else plain(x.codes, f"x{i}") for i, x in enumerate(choices)]
    else:
        picks = [values(x, f"x{i}") for i, x in enumerate(choices)]
    exprs = [*(part.expr.to(BOOL) for part in tests), *(part.expr for part in picks)]
    inputs = {name: view for part in tests + picks for name, view in part.inputs.items()}
    picked = Formula(operation.formula(*exprs), inputs, shape, order=order_of(choices, shape))
    return (
        Tensor(job.compute(picked, storage.dtype), grid)
        if storage.is_affine
        else results.quantize(job, picked, grid, overflow="keep")
    )


def _absolute(job: Job, tensor: Tensor) -> Tensor | None:
    """Counted up from the lowest code, every distance from the offset fits."""
    grid, count, storage = tensor.grid, steps(tensor), tensor.format
    first = storage.ends[0]
    if isinstance(storage, Minifloat) and not storage.may_fall:
        return _picked(job, count.then(count.expr & storage.sign - 1), grid)
    if storage.may_fall or not storage.is_uniform or storage.span != storage.ends:
        return None
    codes = abs(count.expr.to(I64) if storage.holds_sums else count.expr) + first
    if storage.missing is not None:
        codes = e.select(e.equal(grid.form("x").codes, storage.missing), storage.missing, codes)
    lowest = View.of(first, storage.unpacked).broadcast_to(grid.scale.shape)
    return _picked(job, count.then(codes), grid._replace(offset=lowest if first else None))


def copied(job: Job, tensor: Tensor) -> Tensor:
    return Tensor(job.copy(tensor.codes), tensor.grid)


def negated(job: Job, tensor: Tensor) -> Tensor:
    """Mirrors codes and offsets within the storage's range, so that even the lowest code has an opposite.

    A float has a sign to flip, and any other table its scale.
    """
    grid, codes = tensor.grid, plain(tensor.codes)
    if isinstance(grid.storage, Minifloat):
        return _picked(job, codes.then(e.bitwise_xor(codes.expr, grid.storage.sign)), grid)
    if not grid.storage.is_uniform:
        scale = job.compute(plain(grid.scale).then(-plain(grid.scale).expr))
        return _picked(job, codes, grid._replace(storage=grid.storage.variety(has_signed_scale=True), scale=scale))
    mirror = grid.storage.low + grid.storage.high
    if grid.offset is None:
        offset = View.of(mirror, grid.storage.unpacked).broadcast_to(grid.scale.shape)
    else:
        offset = job.compute(_mirrored(grid.offset, mirror), grid.storage.unpacked)
    if grid.intercept is not None:
        grid = grid._replace(intercept=job.compute(plain(grid.intercept).then(0 - plain(grid.intercept).expr)))
    if grid.storage.missing is not None:
        grid = grid._replace(storage=grid.storage.variety(missing=mirror - grid.storage.missing))
    return _picked(job, _mirrored(tensor.codes, mirror), grid._replace(offset=offset))


def _mirrored(codes: View, mirror: int) -> Formula:
    return Formula(mirror - e.variable("x", I32), {"x": codes}, codes.shape)


def _picked(job: Job, codes: Formula, grid: Grid) -> Tensor:
    codes = codes._replace(order=order_of([Tensor.plain(codes.inputs["x"])], codes.shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


def _by_number(job: Job, tensor: Tensor, ufunc: np.ufunc, number: View) -> Tensor | None:
    """A sum moves only an intercept that the array already has."""
    grid, flips = tensor.grid, False
    if ufunc in (np.multiply, np.divide):
        scale, flips = graph.on_host(decisions.scaled, grid.scale, number, ufunc)
        if scale is None:
            return None
        grid = grid._replace(scale=scale)
    elif grid.intercept is None:
        return None
    if grid.intercept is not None:
        (intercept,) = graph.on_host(decisions.moved, grid.intercept, number, ufunc, flips)
        if intercept is None:
            return None
        grid = grid._replace(intercept=intercept)
    return (negated if flips else copied)(job, Tensor(tensor.codes, grid))


_BY_NUMBER: dict[object, np.ufunc] = {
    e.multiply: np.multiply,
    e.divide: np.divide,
    e.add: np.add,
    e.subtract: np.subtract,
}
_UNARY: dict[object, Callable[[Job, Tensor], Tensor | None]] = {
    e.positive: copied,
    e.negative: negated,
    e.absolute: _absolute,
}
