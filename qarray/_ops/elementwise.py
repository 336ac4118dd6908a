"""One elementwise operation, under the result rules: ufuncs, `where`, `clip`, `round` and the activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import Plain, QArray, delivered, is_number, is_quantized, lifted, operand, wrap
from .._array.handlers import ON_DEVICE, handles, is_real
from .._array.writes import mask_of, write
from .._base import checks
from .._base.checks import Shape
from .._engine import decisions, exact, results, rules
from .._engine.grid import Grid, Wanted
from .._engine.job import Formula, Job, order_of, plain, steps, values
from .._engine.planning import planned
from .._engine.results import Write
from .._engine.tensor import Tensor
from .._formats.format import OVERFLOWS, float_rule
from .._ir import expr as e
from .._ir import graph, operations
from .._ir.expr import BOOL, F32, F64, I32, DType, Expr
from .._ir.losses import INCREMENT, RANGE, UPDATE, WRITE, Check
from .._ir.operations import Operation
from .._ir.recording import traceable
from .._ir.view import View
from .._ir.writing import consistently
from . import ndarrays
from .arguments import check_plain_out, copied_into, is_fixed_by, named, target_of

_ONLY_QARRAYS = {QArray}.issuperset


class Call(NamedTuple):
    """What a plan depends on. `dtype` is that of the arithmetic. If it `is_quantized`, no array is an ndarray."""

    operation: Operation
    names: tuple[str, ...]
    dtype: DType = F32
    is_quantized: bool = True
    rounding: str = "acl"
    overflow: str = "saturate"


@traceable
def evaluate(
    operation: Operation,
    arguments: dict[str, Any],
    qtype: Any = None,
    out: Any = None,
    rounding: str = "acl",
    overflow: str = "saturate",
    where: Any = True,
    warns: bool = False,
) -> Any:
    """`where` needs `out`. If it `warns`, the call is NumPy's, and what a write to `out` loses was not asked for."""
    given, names = list(arguments.values()), tuple(arguments)
    if out is None and _ONLY_QARRAYS(map(type, given)):  # the usual call, with nothing to convert
        call = Call(operation, names, F32, True, rounding, overflow)
        return delivered(planned(_evaluated, named(qtype), call, *[x._tensor for x in given]), qtype)
    if type(out) is QArray and qtype is None and where is True and _ONLY_QARRAYS(map(type, given)):
        own = tuple([x._tensor.codes == out._tensor.codes for x in given])
        call, how = _writing(operation, names, F32, own, rounding, overflow, warns)
        write(out, how, _source, call, *given, is_fixed=overflow == "wrap")
        return out
    if (qtype is not None or is_quantized(out)) and (whole := ndarrays.of_wide_integers(operation, given)) is not None:
        operation, given, names = operations.UFUNCS[np.positive], [whole], ("the result",)
    operands, dtype = _operands(operation, names, given)
    arrays = [is_quantized(x) for x in given[operation.conditions :] if not is_number(x)]
    call = Call(operation, names, dtype, out is None and any(arrays) and all(arrays), rounding, overflow)
    if out is None:
        return delivered(planned(_evaluated, named(qtype), call, *map(_tensor, operands)), qtype)
    if not is_quantized(out):
        check_plain_out(out, qtype, _shape(names, operands), broadcasts=True, truth=gives_truth(operation, len(given)))
        found = consistently(
            lambda *args: delivered(planned(_evaluated, None, call, *map(_tensor, args))), operands, {}
        )
        return copied_into(out, found, where)
    own = tuple([isinstance(x, QArray) and x._tensor.codes == out._tensor.codes for x in given])
    call, how = _writing(operation, names, dtype, own, rounding, overflow, warns)
    by_number = None
    ufunc = exact.BY_NUMBER.get(operation.formula)
    if ufunc and sum(own) == 1 and is_number(given[own[0]]) and (own[0] or ufunc in (np.add, np.multiply)):
        by_number = ufunc, operands[own[0]].codes
    mask, is_fixed = mask_of(where, out.shape), is_fixed_by(qtype, out) or overflow == "wrap"
    write(out, how, _source, call, *operands, where=mask, by_number=by_number, is_fixed=is_fixed)
    return out


def _writing(operation: Operation, names: Any, dtype: DType, own: tuple[bool, ...], *how: Any) -> tuple[Call, Write]:
    """`own` marks the operands that are the output itself."""
    is_known = type(how[0]) is str and type(how[1]) is str
    return (_checked_writing if is_known else _checked_writing.__wrapped__)(operation, names, dtype, own, *how)


@functools.lru_cache(maxsize=1024)
def _checked_writing(
    operation: Operation, names: Any, dtype: DType, own: tuple[bool, ...], rounding: Any, overflow: Any, warns: bool
) -> tuple[Call, Write]:
    is_step = operation.formula in (e.add, e.subtract)
    kind = RANGE if operation.picks else WRITE if not any(own) else INCREMENT if is_step else UPDATE
    how = Write(operation.name, float_rule(rounding), _checked(overflow), kind if warns else None, any(own))
    return Call(operation, names, dtype, False, rounding, overflow), how


def _tensor(x: Any) -> Tensor:
    return x if type(x) is Tensor else x._tensor


def _checked(overflow: Any) -> str:
    return checks.one_of("overflow", overflow, OVERFLOWS)


def _evaluated(qtype: Wanted | None, call: Call, *operands: Tensor) -> Tensor:
    operation, rule, overflow = call.operation, float_rule(call.rounding), _checked(call.overflow)
    shape, real = _shape(call.names, operands), _formula(call, operands)
    job, counted = Job.on(operation.name, operands, math.prod(shape)), operands[operation.conditions :]
    if qtype is not None:
        return results.quantize(job, real, target_of(qtype, None, shape), rule, overflow)  # type: ignore[arg-type]
    if not call.is_quantized or gives_truth(operation, len(operands)):
        return Tensor.plain(job.compute(real))
    if (result := exact.attempt(job, operation, operands, shape)) is None:
        if grid := rules.grown(operation, counted, shape):
            result = _grown(job, real, operands, grid, rule)
        else:
            target = rules.inexact(counted, rules.shared_layout(counted, shape) or ())
            is_watched = target.storage.dtype == np.float16 and not graph.recorder()
            result = results.quantize(job._replace(check=Check(RANGE)) if is_watched else job, real, target, rule)
    return results.shadowed(job, real, result)


def _grown(job: Job, real: Formula, operands: Sequence[Tensor], grid: Grid, rule: str) -> Tensor:
    if not grid.storage.holds_sums:
        return results.quantize(job, real, grid, rule)
    a, b = (steps(x, f"codes{i}") for i, x in enumerate(operands))
    codes = a.expr * b.expr
    if grid.storage.missing is not None:
        codes = e.select(e.equal(real.expr, real.expr), codes, grid.storage.missing)
    return Tensor(job.compute(real.then(codes, {**a.inputs, **b.inputs}), I32), grid)


def _source(out: Tensor, call: Call, *operands: Tensor) -> Formula:
    target_of(None, out, _shape(call.names, operands), broadcasts=True)
    return _formula(call, operands)


def _shape(names: Iterable[str], operands: Sequence[Any]) -> Shape:
    return checks.broadcast(**{name: x.shape for name, x in zip(names, operands)})


@functools.cache
def gives_truth(operation: Operation, count: int) -> bool:
    return _expression(operation, (e.variable("x", F32),) * count, F32).dtype == BOOL


def _operands(operation: Operation, names: Sequence[str], given: Sequence[Any]) -> tuple[list[Any], DType]:
    """QArrays stay as they are. A float64 array makes the arithmetic float64, as in NumPy.

    So does a NumPy float64 scalar that is compared.
    """
    found: list[Any] = []
    dtype = F32
    for i, (name, x) in enumerate(zip(names, given)):
        if type(x) is QArray or type(x) is float:
            found.append(x if type(x) is QArray else None)
        elif i < operation.conditions:
            truth = (
                lifted(x)
                if graph.recorder() or type(x) is Plain
                else checks.real_array(name, x).astype(bool, copy=False)
            )
            found.append(truth._tensor if isinstance(truth, QArray) else Tensor.plain(View.borrow(truth)))
        elif is_number(x):
            is_wide = isinstance(x, (np.generic, Plain)) and np.promote_types(x.dtype, F32) != F32
            dtype = F64 if is_wide and gives_truth(operation, len(given)) else dtype
            found.append(None)
        else:
            found.append(array := operand(name, x))
            dtype = F64 if array.codes.dtype == F64 else dtype
    return [operand(name, value, dtype) if x is None else x for x, name, value in zip(found, names, given)], dtype


def _formula(call: Call, operands: Sequence[Tensor]) -> Formula:
    shape, parts = _shape(call.names, operands), [values(results.unrounded(x), f"x{i}") for i, x in enumerate(operands)]
    inputs = {name: view for part in parts for name, view in part.inputs.items()}
    real = Formula(_expression(call.operation, tuple(part.expr for part in parts), call.dtype), inputs, shape)
    return (_by_table(call.operation, operands) or real)._replace(order=order_of(operands, shape))


@functools.lru_cache(maxsize=4096)
def _expression(operation: Operation, args: tuple[Expr, ...], dtype: DType) -> Expr:
    return operation.formula(*(x.to(BOOL if i < operation.conditions else dtype) for i, x in enumerate(args)))


def _by_table(operation: Operation, operands: Sequence[Tensor]) -> Formula | None:
    """A library function of at most 8 bits has few values per scale. NumPy gives them, so all devices agree."""
    x, *numbers = operands
    if operation.basic or not x.format.is_affine or x.format.bits > 8 or graph.recorder():
        return None
    grid, count = x.grid, 2**x.format.bits
    if any(not n.format.is_plain or n.shape or n.codes.dtype != F32 for n in numbers):
        return None
    if grid.scale.size * count > max(x.codes.size, 1 << 16):
        return None
    given = (x.format, grid.scale, grid.offset or 0, *(n.codes for n in numbers))
    (table,) = graph.on_host(decisions.table, operation, *given)
    rows = np.arange(0, table.size, count).reshape(grid.scale.shape) - x.format.low
    found = plain(x.codes)
    views = {"table": table._replace(shape=(), strides=())}
    if not grid.blocks:
        return found.then(e.lookup("table", F32, found.expr - x.format.low, count), views)
    views["row"] = grid.spread(View.of(rows, I32), x.shape)
    return found.then(e.lookup("table", F32, found.expr + e.variable("row", I32)), views)


@handles(ON_DEVICE, "where")
def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2 or not all(map(is_real, (condition, *choices))):
        return NotImplemented
    if any(map(is_quantized, choices)):
        return evaluate(operations.WHERE, {"condition": condition, "x": choices[0], "y": choices[1]})
    if graph.recorder():
        return wrap(ndarrays.picked(operations.WHERE, (condition, *choices))._tensor)
    return NotImplemented if graph.active.get() else np.where(condition != 0, *choices)


@handles(ON_DEVICE, "clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    operation, inputs = operations.for_clip(a, a_min if min is None else min, a_max if max is None else max)
    if not all(map(is_real, inputs)):
        return NotImplemented
    if any(map(is_quantized, (*inputs, out))):
        return evaluate(operation, dict(zip(("a", "min", "max"), inputs)), out=out, warns=True)
    return ndarrays.into(out, ndarrays.picked(operation, inputs))


@handles(ON_DEVICE, "round around")
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    decimals = int(decimals) if isinstance(decimals, np.integer) else decimals
    kind = a.dtype.kind if isinstance(a, QArray) and abs(decimals) < 30 else ""
    if kind in ("i", "u") and decimals >= 0 and out is None:
        return a.copy()
    if kind != "f" or a.dtype == np.float16:
        return NotImplemented
    operation, inputs = operations.ROUND_TO[decimals < 0], (a, 10.0 ** abs(decimals))
    if any(map(is_quantized, (a, out))):
        return evaluate(operation, dict(zip(("a", "decimals"), inputs)), out=out, warns=True)
    return ndarrays.into(out, ndarrays.computed("round", operation.formula, inputs, [a.dtype] * 3))
