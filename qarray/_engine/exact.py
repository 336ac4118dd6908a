"""Elementwise operations that need no rounding: they change the parameters, or pick among codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._base import settings
from .._base.checks import Shape
from .._formats.codebooks import Minifloat
from .._formats.format import Format
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, I32, I64
from .._ir.operations import Operation
from .._ir.view import View
from . import decisions, results
from .grid import Grid
from .job import Formula, Job, order_of, plain, steps, values
from .tensor import Tensor

BY_NUMBER: dict[object, np.ufunc] = {
    e.multiply: np.multiply,
    e.divide: np.divide,
    e.add: np.add,
    e.subtract: np.subtract,
}
SHIFTS = (np.add, np.subtract)


def attempt(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """The result in its operand's storage, if that holds it. Apart from conditions, a plain operand is a number."""
    choices = operands[operation.conditions :]
    if any(x.format.is_float and not (x.format.is_plain and graph.can_decide(x.codes)) for x in choices):
        return None
    if settings.get("result") and any(results.unrounded(x) is not x for x in choices):
        return None  # a compiled function fits only its last step
    if operation.picks:
        return _pick(job, operation, operands, shape)
    if len(operands) == 1:
        unary = _UNARY.get(operation.formula)
        return unary(job, operands[0]) if unary else None
    ufunc, (a, b, *_) = BY_NUMBER.get(operation.formula), operands
    if ufunc is None or a.format.is_plain == b.format.is_plain or (a.format.is_plain and ufunc is np.divide):
        return None
    x, number = (b, a.codes) if a.format.is_plain else (a, b.codes)
    if ufunc in SHIFTS and settings.get("result") is not None and not x.format.has_intercept:
        return None
    if ufunc in SHIFTS:
        flips = a.format.is_plain and ufunc is np.subtract
    else:
        number, flips = graph.on_host(decisions.magnitude, number)
    if (grid := by_number(x, ufunc, number)) is None:
        return None
    return (negated if flips else copied)(job, Tensor(x.codes, grid))


def by_number(x: Tensor, ufunc: np.ufunc, number: View) -> Grid | None:
    """The parameters under which the codes of `x` stand for `ufunc(x, number)`, if there are such."""
    grid, storage = x.grid, x.format
    if (ufunc in SHIFTS and not storage.is_uniform) or not graph.can_decide(number, *grid.parameters.values()):
        return None
    # Only an intercept makes the offsets matter, and only a factor the scales.
    given = (
        (grid.scale, grid.offset or 0, grid.intercept)
        if grid.intercept
        else (1 if ufunc in SHIFTS else grid.scale, 0, 0)
    )
    storage = storage.with_flags(has_intercept=True) if ufunc in SHIFTS else storage
    scale, offset, intercept = graph.on_host(decisions.by_number, ufunc, storage, number, *given)
    if scale is None and intercept is None:
        return None
    offset, intercept = (view and view.broadcast_to(grid.scale.shape) for view in (offset, intercept))
    return Grid(storage, scale or grid.scale, offset or grid.offset, grid.blocks, intercept)


def in_place(x: Tensor, ufunc: np.ufunc, number: View) -> Grid | None:
    """`by_number`, for codes that stay as they are whatever the number's sign."""
    storage = format_for(x.format, ufunc, number) if graph.can_read(number) else None
    found = storage and by_number(x, ufunc, number)
    return found._replace(storage=storage) if found and storage else None


def format_for(storage: Format, ufunc: np.ufunc, number: View) -> Format | None:
    """The format with the flags that let its parameters take that arithmetic, if any do."""
    if ufunc in SHIFTS:
        return storage.with_flags(has_intercept=True) if storage.is_uniform else None
    if storage.scale_may_be_negative or not graph.can_read(number):
        return storage
    return storage.with_flags(has_signed_scale=True) if graph.on_host(decisions.magnitude, number)[1] else storage


def has_codes(grid: Grid, numbers: Sequence[View]) -> bool:
    """Whether it holds each of the numbers exactly. Only for zero and NaN is that known without its parameters."""
    storage = grid.storage
    for number in numbers:
        if not graph.can_read(number):
            return False
        is_zero, is_nan = graph.on_host(decisions.kind_of, number)
        if (is_zero and not storage.is_shifted) or (is_nan and storage.keeps_nan):
            continue
        given = (grid.scale, grid.offset or 0, grid.intercept or 0)
        is_known = storage.is_uniform and not storage.holds_sums and graph.can_read(*given)
        if not is_known or settings.get("result") or not graph.on_host(decisions.has_code, storage, number, *given)[0]:
            return False
    return True


def _pick(job: Job, operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """Between one array and numbers that have codes. A result that is to be fitted may keep several arrays' grid."""
    conditions, choices = operands[: operation.conditions], operands[operation.conditions :]
    grid, *others = [x.broadcast_to(shape).grid for x in choices if not x.format.is_plain]
    numbers, storage = [x.codes for x in choices if x.format.is_plain], grid.storage
    if (others and not (settings.get("result") and grid.equals(*others))) or not has_codes(grid, numbers):
        return None
    tests = [values(results.unrounded(x), f"test{i}") for i, x in enumerate(conditions)]
    # The codes of an affine format are ordered as their values are.
    by_codes = storage.is_affine and graph.on_host(decisions.are_zero, *numbers)[0]
    if by_codes:
        zero = Formula(grid.form("out").offset, grid.inputs("out", shape), shape)
        picks = [zero if x.format.is_plain else plain(x.codes, f"x{i}") for i, x in enumerate(choices)]
    else:
        picks = [values(x, f"x{i}") for i, x in enumerate(choices)]
    exprs = [*(part.expr.to(BOOL) for part in tests), *(part.expr for part in picks)]
    inputs = {name: view for part in tests + picks for name, view in part.inputs.items()}
    picked = Formula(operation.formula(*exprs), inputs, shape, order=order_of(choices, shape))
    if by_codes:
        return Tensor(job.compute(picked, storage.dtype), grid)
    return results.quantize(job, picked, grid, overflow="keep")


def _absolute(job: Job, tensor: Tensor) -> Tensor | None:
    """Counted up from the lowest code, every distance from the offset fits."""
    grid, count, storage = tensor.grid, steps(tensor), tensor.format
    first = storage.ends[0]
    if isinstance(storage, Minifloat) and not storage.scale_may_be_negative:
        return _picked(job, count.then(count.expr & storage.sign - 1), grid)
    if storage.scale_may_be_negative or not storage.is_uniform or storage.span != storage.ends:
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
        return _picked(job, codes, grid._replace(storage=grid.storage.with_flags(has_signed_scale=True), scale=scale))
    mirror = grid.storage.low + grid.storage.high
    if grid.offset is None:
        offset = View.of(mirror, grid.storage.unpacked).broadcast_to(grid.scale.shape)
    else:
        offset = job.compute(_mirrored(grid.offset, mirror), grid.storage.unpacked)
    if grid.intercept is not None:
        grid = grid._replace(intercept=job.compute(plain(grid.intercept).then(0 - plain(grid.intercept).expr)))
    if grid.storage.missing is not None:
        grid = grid._replace(storage=grid.storage.with_flags(missing=mirror - grid.storage.missing))
    return _picked(job, _mirrored(tensor.codes, mirror), grid._replace(offset=offset))


def _mirrored(codes: View, mirror: int) -> Formula:
    return Formula(mirror - e.variable("x", I32), {"x": codes}, codes.shape)


def _picked(job: Job, codes: Formula, grid: Grid) -> Tensor:
    codes = codes._replace(order=order_of([Tensor.plain(codes.inputs["x"])], codes.shape))
    return Tensor(job.compute(codes, grid.storage.dtype), grid)


_UNARY: dict[object, Callable[[Job, Tensor], Tensor | None]] = {
    e.positive: copied,
    e.negative: negated,
    e.absolute: _absolute,
}
