"""Evaluates a chain of elementwise operations in one pass, under the result rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._array import QArray, is_number, operand, wrap
from .._base import checks, settings
from .._base.checks import Shape
from .._engine import exact, results
from .._engine.grid import Fit
from .._engine.job import Formula, Job, Operand, order_of, plain, values
from .._engine.planning import planned, planned_into
from .._engine.tensor import Tensor
from .._formats.integers import OVERFLOWS
from .._formats.table import INT8, UINT8
from .._ir import expr as e
from .._ir.expr import BOOL, F32, F64, I32, DType, Expr
from .._ir.operations import Operation
from .._ir.view import View
from .arguments import delivered, target_of
from .creation import float_rule

# Steps, the last of which is the result. Each names its inputs: i for step i's result, and ~i for argument i.
Tape = tuple[tuple[Operation, tuple[int, ...]], ...]


@functools.cache
def single(operation: Operation, count: int) -> Tape:
    return ((operation, tuple(~i for i in range(count))),)


def evaluate(
    name: str,
    tape: Tape,
    arguments: dict[str, Any],
    qtype: Any = None,
    out: Any = None,
    rounding: str = "acl",
    overflow: str = "saturate",
    where: Any = True,
) -> Any:
    """`where` needs `out`."""
    tensors = [x._tensor for x in arguments.values() if isinstance(x, QArray)]
    if out is None and len(tensors) == len(arguments):  # the usual call, for which nothing is to convert
        call = (name, tape, tuple(arguments), F32, True, qtype, rounding, overflow)
        return delivered(planned(_evaluated, [None, None, *tensors], call), None)
    given = list(arguments.values())
    counted, truth = _value_arguments(tape), gives_truth(tape)
    named = qtype is not None or isinstance(out, QArray)
    operands, dtype = _operands(arguments, counted, named, truth and len(tape) == 1)
    if out is not None and not isinstance(out, QArray):
        target_of(qtype, out, _shape(arguments, operands), broadcasts=True, truth=truth)
    mask = None if where is True else _mask(where, out.shape)
    arrays = [isinstance(given[i], QArray) for i in counted if not is_number(given[i])]
    call = (name, tape, tuple(arguments), dtype, out is None and any(arrays) and all(arrays), qtype, rounding, overflow)
    target = out._tensor if isinstance(out, QArray) else None
    return delivered(planned_into(target, _evaluated, [target and mask, *operands], call), out, where)


def _evaluated(out: Tensor | None, mask: View | None, *rest: Any) -> Operand:
    """The rest are the operands and the call, in which `quantized` says that no array is a plain one."""
    *operands, (name, tape, names, dtype, quantized, qtype, rounding, overflow) = rest
    rule, overflow = float_rule(rounding), checks.one_of("overflow", overflow, OVERFLOWS)
    shape = _shape(names, operands)
    target = target_of(qtype, out and wrap(out), shape, broadcasts=True)
    job = Job.on(name, operands, math.prod(shape), out)

    if target is None and quantized and not gives_truth(tape):
        if len(tape) == 1 and (result := exact.attempt(job, tape[0][0], [operands[~i] for i in tape[0][1]], shape)):
            return result
        target = fitted_like([operands[i] for i in _value_arguments(tape)], shape)
    real = _by_table(tape, operands) or _formula(tape, operands, dtype, shape)
    real = real._replace(order=order_of(operands, shape))
    if target is None:
        return job.compute(real)
    if mask is None or out is None:
        return results.quantize(job, real, target, rule, overflow)
    new = results.quantize(job, real._replace(shape=out.shape, order=None), out.grid, rule, overflow)
    chosen = e.select(e.variable("mask", BOOL), e.variable("new", I32), e.variable("old", I32))
    job.store(Formula(chosen, {"mask": mask, "new": new.codes, "old": out.codes}, out.shape), out.codes)
    return out


def _shape(names: Iterable[str], operands: Sequence[Operand]) -> Shape:
    return checks.broadcast(**{name: x.shape for name, x in zip(names, operands)})


def fitted_like(operands: Sequence[Operand], shape: Shape) -> Fit:
    """The widest operand's storage, and the layout on which the operands that have one agree."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    storage = settings.get("result")
    if storage is None:
        storage = max((x.grid.storage for x in tensors), key=lambda storage: storage.bits)
        storage = storage if storage.bits >= 8 else INT8 if storage.signed else UINT8
    layouts = {x.broadcast_to(shape).grid.blocks for x in tensors if x.grid.blocks} - {()}
    return Fit.usual(storage, layouts.pop() if len(layouts) == 1 else ())


def finished(job: Job, real: Formula, x: Operand, target: results.Target | None, blocks: Shape = ()) -> Operand:
    """A function of `x` alone: on the named grid, or fitted in the storage of `x`, or plain if that is."""
    if target is None and isinstance(x, Tensor):
        target = Fit.usual(fitted_like([x], x.shape).storage, blocks)
    return job.dense(real) if target is None else results.quantize(job, real, target)


@functools.lru_cache(maxsize=1024)
def gives_truth(tape: Tape) -> bool:
    count = 1 + max(~i for _, inputs in tape for i in inputs)
    return _expression(tape, (e.variable("x", F32),) * count, F32).dtype == BOOL


@functools.lru_cache(maxsize=1024)
def _value_arguments(tape: Tape) -> tuple[int, ...]:
    """The arguments that are more than conditions. Only these decide what the result is."""
    return tuple(sorted({~i for operation, inputs in tape for i in inputs[operation.conditions :] if i < 0}))


def _operands(
    arguments: dict[str, Any], counted: tuple[int, ...], named: bool, compared: bool
) -> tuple[list[Operand], DType]:
    """Work for a named grid is all float32. Otherwise a float64 array makes it all float64, as in NumPy.

    So does a NumPy float64 scalar that is `compared`.
    """
    found: list[Operand | None] = []
    dtype = F32
    for i, (name, x) in enumerate(arguments.items()):
        if i not in counted and not isinstance(x, QArray):
            found.append(View.borrow(checks.real_array(name, x).astype(bool, copy=False)))
        elif is_number(x) and not (compared and isinstance(x, np.generic)):
            found.append(None)
        else:
            found.append(array := operand(name, np.asarray(x) if is_number(x) else x, F32 if named else None))
            dtype = F64 if isinstance(array, View) and array.dtype == F64 else dtype
    return [x or operand(name, value, dtype) for x, (name, value) in zip(found, arguments.items())], dtype


def _mask(where: Any, shape: Shape) -> View:
    mask = np.asarray(where)
    if mask.dtype != bool:
        raise TypeError(f"where must hold booleans; got {mask.dtype}")
    checks.broadcasts_to("where", mask.shape, "out", shape)
    return View.borrow(mask)


def _formula(tape: Tape, operands: Sequence[Operand], dtype: DType, shape: Shape) -> Formula:
    inputs: dict[str, View] = {}
    exprs = []
    for i, x in enumerate(operands):
        part = values(x, f"x{i}")
        inputs.update(part.inputs)
        exprs.append(part.expr)
    return Formula(_expression(tape, tuple(exprs), dtype), inputs, shape)


@functools.lru_cache(maxsize=4096)
def _expression(tape: Tape, arguments: tuple[Expr, ...], dtype: DType) -> Expr:
    done: list[Expr] = []
    for operation, inputs in tape:
        args = [done[i] if i >= 0 else arguments[~i] for i in inputs]
        done.append(operation.formula(*(x.to(BOOL if i < operation.conditions else dtype) for i, x in enumerate(args))))
    return done[-1]


def _by_table(tape: Tape, operands: Sequence[Operand]) -> Formula | None:
    """A library function of at most 8 bits has few values per scale. NumPy gives them, so all devices agree."""
    (operation, inputs), x = tape[0], operands[0]
    if len(tape) > 1 or operation.basic or inputs[0] != ~0 or isinstance(x, View) or x.grid.storage.bits > 8:
        return None
    grid, numbers = x.grid, [operands[~i] for i in inputs[1:]]
    count = 2**grid.storage.bits
    if any(isinstance(n, Tensor) or n.shape or n.dtype != F32 for n in numbers):
        return None
    if grid.scale.size * count > max(x.codes.size, 1 << 16):
        return None
    codes = np.arange(grid.storage.low, grid.storage.high + 1, dtype=np.int32)
    with np.errstate(all="ignore"):
        every = (codes - grid.offsets()[..., None]).astype(np.float32) * grid.scale.read()[..., None]
        table = getattr(np, operation.name)(every, *(n.read() for n in numbers if isinstance(n, View)))
    rows = np.arange(0, table.size, count).reshape(grid.scale.shape) - grid.storage.low
    found = plain(x.codes)
    views = {
        "table": View.of(table, F32)._replace(shape=(), strides=()),
        "row": grid.spread(View.of(rows, I32), x.shape),
    }
    return found.then(e.lookup("table", F32, found.expr + e.variable("row", I32)), views)
