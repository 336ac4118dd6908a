"""Evaluates a chain of elementwise operations in one pass, under the result rules."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._array import QArray, is_number, number, operand
from .._base import checks, settings
from .._base.checks import Shape
from .._base.recording import traceable
from .._engine import decisions, exact, results
from .._engine.grid import Fit, Grid, Wanted, usual
from .._engine.job import Formula, Job, order_of, plain, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._engine.writes import planned_into, writable
from .._formats.format import OVERFLOWS, float_rule
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, F32, F64, I32, DType, Expr
from .._ir.losses import FINITE, INCREMENT, RANGE, UPDATE, WRITE
from .._ir.operations import Operation
from .._ir.view import View
from .arguments import check_plain_out, delivered, named, target_of, tensor_out

# Steps, the last of which is the result. Each names its inputs: i for step i's result, and ~i for argument i.
Tape = tuple[tuple[Operation, tuple[int, ...]], ...]
_ONLY_QARRAYS, _TENSOR = {QArray}.issuperset, operator.attrgetter("_tensor")
_ARRAYS_AND_FLOATS = {QArray, float}.issuperset


@functools.cache
def single(operation: Operation, count: int) -> Tape:
    return ((operation, tuple(~i for i in range(count))),)


@traceable
def evaluate(
    name: str,
    tape: Tape,
    arguments: dict[str, Any],
    qtype: Any = None,
    out: Any = None,
    rounding: str = "acl",
    overflow: str = "saturate",
    where: Any = True,
    warns: bool = False,
) -> Any:
    """`where` needs `out`. If it `warns`, the call is NumPy's, and what a write to `out` loses was not asked for."""
    if out is None and _ONLY_QARRAYS(map(type, arguments.values())):  # the usual call, with nothing to convert
        call = (name, tape, tuple(arguments), F32, True, rounding, overflow, False)
        return delivered(planned(_evaluated, None, None, named(qtype), call, *map(_TENSOR, arguments.values())), None)
    given = list(arguments.values())
    if type(out) is QArray and qtype is None and where is True and _ARRAYS_AND_FLOATS(map(type, given)):  # in place
        operands = [x._tensor if type(x) is QArray else number(x) for x in given]
        call = (name, tape, tuple(arguments), F32, False, rounding, overflow, warns)
        planned_into(name, writable("out", out._tensor), _evaluated, None, None, call, *operands)
        return out
    counted, truth = value_arguments(tape), gives_truth(tape)
    has_grid = qtype is not None or isinstance(out, QArray)
    operands, dtype = _operands(arguments, counted, has_grid, truth and len(tape) == 1)
    target = tensor_out(out, qtype)
    if out is not None and target is None:
        check_plain_out(out, qtype, _shape(arguments, operands), broadcasts=True, truth=truth)
    mask = None if where is True else _mask(where, out.shape)
    arrays = [isinstance(given[i], QArray) for i in counted if not is_number(given[i])]
    call = (name, tape, tuple(arguments), dtype, out is None and any(arrays) and all(arrays), rounding, overflow, warns)
    result = planned_into(
        name,
        target,
        _evaluated,
        target and mask,
        None if target else named(qtype),
        call,
        *operands,
        is_masked=mask is not None,
    )
    return delivered(result, out, where)


def _evaluated(out: Tensor | None, mask: View | None, qtype: Wanted | None, call: Any, *operands: Tensor) -> Tensor:
    """In the call, `quantized` says that no array is a plain one."""
    name, tape, names, dtype, quantized, rounding, overflow, warns = call
    rule, overflow = float_rule(rounding), checks.one_of("overflow", overflow, OVERFLOWS)
    shape = _shape(names, operands)
    target = target_of(qtype, out, shape, broadcasts=True)
    job = Job.on(name, operands, math.prod(shape), out)

    if target is None and quantized and not gives_truth(tape):
        counted = [operands[i] for i in value_arguments(tape)]
        target, storage = fitted_like(counted, shape), results.widest(counted)
        taken = [operands[~i] for i in tape[0][1]]
        if len(tape) == 1 and not storage.is_float and (result := exact.attempt(job, tape[0][0], taken, shape)):
            return result
    real = _by_table(tape, operands) or _formula(tape, operands, dtype, shape)
    real = real._replace(order=order_of(operands, shape))
    if target is None:
        return Tensor.plain(job.compute(real))
    if out is None:
        return results.quantize(job, real, target, rule, overflow)
    own = next((f"x{i}" for i, x in enumerate(operands) if x.codes == out.codes), None)
    kind = write_kind(tape, [x.format.is_plain and not x.shape for x in operands], own is not None) if warns else None
    where = None if mask is None else plain(mask, "mask")
    job.store(results.written(job, real, out, out, rule, overflow, kind, where, own or "old"), out.codes)
    return out


def write_kind(tape: Tape, are_numbers: Sequence[bool], is_in_place: bool) -> int:
    """What to check. A bound that cuts values off, or leaves only small ones, does what it was asked to."""
    operation = tape[-1][0]
    if operation.picks:
        return FINITE if is_in_place and sum(are_numbers) == len(are_numbers) - 1 else RANGE
    return WRITE if not is_in_place else INCREMENT if operation.formula in (e.add, e.subtract) else UPDATE


def _shape(names: Iterable[str], operands: Sequence[Tensor]) -> Shape:
    return checks.broadcast(**{name: x.shape for name, x in zip(names, operands)})


def fitted_like(operands: Sequence[Tensor], shape: Shape) -> Grid | Fit:
    """The widest operand's storage, and the layout on which the operands that have one agree."""
    layouts = {x.broadcast_to(shape).grid.blocks for x in operands if x.grid.blocks} - {()}
    return usual(results.widest(operands, settings.get("result")), layouts.pop() if len(layouts) == 1 else ())


def finished(
    job: Job, real: Formula, x: Tensor, target: results.Target | None, blocks: Shape = (), rule: str = "half_even"
) -> Tensor:
    """A function of `x` alone: on the named grid, or else in the storage of `x`."""
    return results.quantize(job, real, target or storage_like(x, blocks), rule)


def storage_like(x: Tensor, blocks: Shape = ()) -> Grid | Fit:
    return usual(x.format if x.format.is_plain else results.widest([x], settings.get("result")), blocks)


@functools.lru_cache(maxsize=1024)
def gives_truth(tape: Tape) -> bool:
    count = 1 + max(~i for _, inputs in tape for i in inputs)
    return expression(tape, (e.variable("x", F32),) * count, F32).dtype == BOOL


@functools.lru_cache(maxsize=1024)
def value_arguments(tape: Tape) -> tuple[int, ...]:
    """The arguments that are more than conditions. Only these decide what the result is."""
    return tuple(sorted({~i for operation, inputs in tape for i in inputs[operation.conditions :] if i < 0}))


def _operands(
    arguments: dict[str, Any], counted: tuple[int, ...], has_grid: bool, compared: bool
) -> tuple[list[Tensor], DType]:
    """Work for a named grid is all float32. Otherwise a float64 array makes it all float64, as in NumPy.

    So does a NumPy float64 scalar that is `compared`.
    """
    found: list[Tensor | None] = []
    dtype = F32
    for i, (name, x) in enumerate(arguments.items()):
        if i not in counted and not isinstance(x, QArray):
            found.append(Tensor.plain(View.borrow(checks.real_array(name, x).astype(bool, copy=False))))
        elif is_number(x) and not (compared and isinstance(x, np.generic)):
            found.append(None)
        else:
            found.append(array := operand(name, np.asarray(x) if is_number(x) else x, F32 if has_grid else None))
            dtype = F64 if array.codes.dtype == F64 else dtype
    return [x or operand(name, value, dtype) for x, (name, value) in zip(found, arguments.items())], dtype


def _mask(where: Any, shape: Shape) -> View:
    mask = np.asarray(where)
    if mask.dtype != bool:
        raise TypeError(f"where must hold booleans; got {mask.dtype}")
    checks.broadcasts_to("where", mask.shape, "out", shape)
    return View.borrow(mask)


def _formula(tape: Tape, operands: Sequence[Tensor], dtype: DType, shape: Shape) -> Formula:
    inputs: dict[str, View] = {}
    exprs = []
    for i, x in enumerate(operands):
        part = values(x, f"x{i}")
        inputs.update(part.inputs)
        exprs.append(part.expr)
    return Formula(expression(tape, tuple(exprs), dtype), inputs, shape)


@functools.lru_cache(maxsize=4096)
def expression(tape: Tape, arguments: tuple[Expr, ...], dtype: DType) -> Expr:
    done: list[Expr] = []
    for operation, inputs in tape:
        args = [done[i] if i >= 0 else arguments[~i] for i in inputs]
        done.append(operation.formula(*(x.to(BOOL if i < operation.conditions else dtype) for i, x in enumerate(args))))
    return done[-1]


def _by_table(tape: Tape, operands: Sequence[Tensor]) -> Formula | None:
    """A library function of at most 8 bits has few values per scale. NumPy gives them, so all devices agree."""
    (operation, inputs), x = tape[0], operands[0]
    if len(tape) > 1 or operation.basic or inputs[0] != ~0 or not x.format.is_affine or x.format.bits > 8:
        return None
    grid, numbers = x.grid, [operands[~i] for i in inputs[1:]]
    count = 2**x.format.bits
    if any(not n.format.is_plain or n.shape or n.codes.dtype != F32 for n in numbers):
        return None
    if grid.scale.size * count > max(x.codes.size, 1 << 16):
        return None
    given = (x.format, grid.scale, grid.offset or 0, *(n.codes for n in numbers))
    (table,) = graph.on_host(decisions.table, operation, *given)
    rows = np.arange(0, table.size, count).reshape(grid.scale.shape) - x.format.low
    found = plain(x.codes)
    views = {"table": table._replace(shape=(), strides=()), "row": grid.spread(View.of(rows, I32), x.shape)}
    return found.then(e.lookup("table", F32, found.expr + e.variable("row", I32)), views)
