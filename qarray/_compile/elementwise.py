"""Ufuncs, `where`, `clip` and casts. Without a QArray they have NumPy's own types, integers included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base import checks
from .._base.recording import Untraceable
from .._engine import exact, results
from .._engine.grid import resolve
from .._engine.job import Formula, order_of, values
from .._engine.tensor import Tensor
from .._formats.format import OVERFLOWS, float_rule
from .._ir import expr as e
from .._ir import operations
from .._ir.expr import BOOL, F32, F64, I32, I64, DType, Expr
from .._ir.operations import UFUNCS, Operation
from .._ops import creation, evaluation
from .._ops.arguments import named
from .._ops.evaluation import Tape, single
from .._ops.fusion import ON_TRUTH
from . import access, storing
from .access import is_single, lifted
from .numbers import Number
from .recorder import HANDLERS, Recorder, traces
from .value import Item


def _floor_quotient(x: Expr, y: Expr) -> Expr:
    whole = e.quotient(e.select(x < 0, ~x, x), y)
    return e.select(x < 0, ~whole, whole)


_SAME_ON_INTEGERS = "add subtract multiply negative positive absolute square sign maximum minimum"
_COMPARISONS = "less less_equal greater greater_equal equal not_equal"
_ON_INTEGERS: dict[Any, Callable[..., Expr]] = {
    **{getattr(np, name): UFUNCS[getattr(np, name)].formula for name in f"{_SAME_ON_INTEGERS} {_COMPARISONS}".split()},
    **{np.bitwise_and: e.bitwise_and, np.bitwise_or: e.bitwise_or, np.bitwise_xor: e.bitwise_xor, np.invert: e.invert},
    np.floor_divide: _floor_quotient,
    np.remainder: lambda x, y: x - _floor_quotient(x, y) * y,
}
_REDUCTIONS = {np.add: np.sum, np.maximum: np.max, np.minimum: np.min, np.logical_or: np.any, np.logical_and: np.all}


def _is_quantized(x: Any) -> bool:
    return type(x) is Item and x.storage is not None


def _type_of(x: Any) -> Any:
    """As NumPy promotes it: Python's numbers are weak."""
    x = x._value if type(x) is Number else x
    return x.dtype if type(x) is Item else type(x) if type(x) in (int, float) else np.asarray(x).dtype


def _formula(recorder: Recorder, items: Sequence[Item], combine: Callable[..., Expr]) -> tuple[Formula, Any]:
    """With the result's run-time lengths."""
    items, lengths = access.aligned(recorder, items)
    tensors = [access.settled(recorder, x) for x in items]
    shape = checks.broadcast(**{f"operand {i + 1}": x.shape for i, x in enumerate(tensors)})
    parts = [values(x, f"x{i}") for i, x in enumerate(tensors)]
    inputs = {name: view for part in parts for name, view in part.inputs.items()}
    return Formula(combine(*[part.expr for part in parts]), inputs, shape, order=order_of(tensors, shape)), lengths


def as_numpy(
    recorder: Recorder, op: str, formula: Callable[..., Expr], operands: Sequence[Any], types: Sequence[DType]
) -> Item:
    """`types` are those of the operands as the formula takes them, and then the result's."""
    items = [lifted(recorder, x, dtype) for x, dtype in zip(operands, types)]
    wide = [e.computed_dtype(recorder.checked(dtype)) for dtype in types]
    real, lengths = _formula(recorder, items, lambda *args: formula(*[x.to(dtype) for x, dtype in zip(args, wide)]))
    return access.computed(recorder, op, real, types[-1])._replace(lengths=lengths, is_scalar=not real.shape)


@traces(np.ufunc)
def _ufunc(recorder: Recorder, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    (out,), where, name = options.pop("out", (None,)), options.pop("where", True), f"np.{ufunc.__name__}"
    if method == "reduce" and ufunc in _REDUCTIONS and where is True:
        result = HANDLERS[_REDUCTIONS[ufunc]](recorder, *inputs, **{"axis": 0, **options}, out=out)
        if result is not NotImplemented:
            return result
    if method == "outer":
        a, b = (access.pinned(recorder, lifted(recorder, x)) for x in inputs)
        inputs = access.viewed(a, lambda x: x.indexed([*map(range, x.shape), *[None] * b.ndim])), b
    elif method != "__call__":
        raise Untraceable(f"{name}.{method}, which has no kernel")
    out = None if type(out) is Item and out.is_scalar else out  # `total += x` makes a new scalar
    if options or (where is not True and out is None):
        raise Untraceable(f"{name} with {next(iter(options), 'where')}=")
    if ufunc in UFUNCS and any(map(_is_quantized, (*inputs, out))):
        operation, inputs = operations.for_ufunc(ufunc, inputs)
        tape = single(operation, len(inputs))
        return evaluated(recorder, operation.name, tape, dict(zip("ab", inputs)), out=out, where=where, warns=True)
    result = _on_ndarrays(recorder, ufunc, inputs)
    return result if out is None else _written(recorder, out, result, where)


def _on_ndarrays(recorder: Recorder, ufunc: np.ufunc, inputs: Sequence[Any]) -> Item:
    name = ufunc.__name__
    if ufunc not in UFUNCS and ufunc not in _ON_INTEGERS:
        raise Untraceable(f"np.{name}, which has no kernel")
    if ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2 and _type_of(inputs[0]) != BOOL:
        ufunc, inputs = np.square, inputs[:1]
    *types, result = ufunc.resolve_dtypes((*map(_type_of, inputs), None))
    if ufunc in ON_TRUTH and types[0] == BOOL:
        ufunc = ON_TRUTH[ufunc]
    if ufunc in UFUNCS and UFUNCS[ufunc].conditions:
        return as_numpy(recorder, name, UFUNCS[ufunc].formula, inputs, [BOOL] * (len(inputs) + 1))
    if types[0].kind == "f":
        operation, inputs = operations.for_ufunc(ufunc, tuple(inputs))
        return as_numpy(recorder, name, operation.formula, inputs, [*types[: len(inputs)], result])
    is_division = ufunc in (np.floor_divide, np.remainder)
    if ufunc not in _ON_INTEGERS or (
        is_division and (type(inputs[1]) in (Item, np.ndarray) or not recorder.holds(_is_positive, inputs[1]))
    ):
        raise Untraceable(f"np.{name} on these integers, which has no kernel")
    if result == BOOL and int in [_type_of(x) for x in inputs if type(x) is not Item]:  # it may be out of their range
        types = [I64] * len(types)
    return as_numpy(recorder, name, _ON_INTEGERS[ufunc], inputs, [*[I32 if x == BOOL else x for x in types], result])


def _is_positive(x: Any) -> bool:
    return bool(x > 0)


def _written(recorder: Recorder, out: Any, result: Item, where: Any, *how: Any) -> Any:
    if type(out) is Item and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result from {result.dtype} to {out.dtype}")
    if type(out) is Item and result.ndim > out.ndim:
        raise ValueError(f"cannot broadcast the result of shape {result.shape} to out of shape {out.shape}")
    storing.store(recorder, out, result, None if where is True else lifted(recorder, where), *how)
    return out


@traces(evaluation.evaluate)
def evaluated(
    recorder: Recorder,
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
    """By the result rules, but that a result which would be fitted stays unrounded."""
    given, counted, truth = list(arguments.values()), evaluation.value_arguments(tape), evaluation.gives_truth(tape)
    how = float_rule(rounding), checks.one_of("overflow", overflow, OVERFLOWS)
    if qtype is not None and out is not None:
        raise Untraceable(f"{name} with both qtype and out")
    are_arrays = [i for i in counted if not is_single(given[i])]
    arrays = [lifted(recorder, given[i]) for i in are_arrays]
    compared = [x for x in given if is_single(x)] if truth and len(tape) == 1 else []
    types = [kind for kind in map(_type_of, (*arrays, *compared)) if type(kind) is not type]
    has_grid = qtype is not None or _is_quantized(out)
    dtype = F32 if has_grid or np.result_type(F32, *types) == F32 else recorder.checked(F64)
    items = [lifted(recorder, x, dtype if i in counted else BOOL) for i, x in enumerate(given)]
    if qtype is not None:
        items = [access.pinned(recorder, x) for x in items]
    items, _ = access.aligned(recorder, items)
    real, lengths = _formula(recorder, items, lambda *args: evaluation.expression(tape, args, dtype))
    if qtype is not None:
        found = results.quantize(recorder.job(name), real, resolve(named(qtype), real.shape), *how)  # type: ignore[arg-type]
        return Item(found, found.format)
    result = access.computed(recorder, name, real, real.expr.dtype)._replace(lengths=lengths)
    if out is not None:
        updates = type(out) is Item and any(storing.is_same(x, out) for x in given)
        kind = evaluation.write_kind(tape, list(map(is_single, given)), updates) if warns else None
        return _written(recorder, out, result, where, *how, kind, name, updates)
    if truth or not arrays or not all(x.storage for x in arrays):
        return result._replace(is_scalar=not real.shape)
    layouts = {_layout(items[i], real.shape) for i in are_arrays} - {()}
    storage = results.widest_of([x.storage for x in arrays if x.storage], recorder.result_option)
    result = result._replace(storage=storage, blocks=layouts.pop() if len(layouts) == 1 else ())
    if len(tape) > 1:
        return result
    attempt = functools.partial(_exactly, recorder, tape[0][0], [items[~i] for i in tape[0][1]], real.shape)
    return access.with_codes(recorder, result, attempt, *items)


def _layout(x: Item, shape: checks.Shape) -> checks.Shape:
    blocks, new = access.layout_of(x), len(shape) - x.ndim
    kept = (*(0,) * new, *(block if n == m else 0 for block, n, m in zip(blocks, x.shape, shape[new:])))
    return kept if any(kept) else ()


def _exactly(recorder: Recorder, operation: Operation, items: list[Item], shape: checks.Shape) -> Tensor | None:
    if not exact.may_be(operation) or any(x.shifts for x in items):
        return None
    tensors = [access.coded(x).tensor for x in items]
    choices = list(zip(items, tensors))[operation.conditions :]
    if not all(not x.format.is_float or (item.is_scalar and recorder.can_read(x.codes.buffer)) for item, x in choices):
        return None
    grids = [x.grid for _, x in choices if not x.format.is_float]
    if not all(map(recorder.can_read, exact.looked_at(operation, grids))):
        return None
    return exact.attempt(recorder.job(operation.name), operation, tensors, shape)


def _picking(recorder: Recorder, operation: Operation, operands: Sequence[Any], out: Any = None) -> Any:
    choices = operands[operation.conditions :]
    if any(map(_is_quantized, (*choices, out))):
        arguments = dict(zip("abc", operands))
        return evaluated(recorder, operation.name, single(operation, len(operands)), arguments, out=out, warns=True)
    dtype = np.result_type(*[x() if type(x) is type else x for x in map(_type_of, choices)])
    # A Python int may lie outside a narrow type, as a bound that clips nothing.
    wide = I32 if dtype == BOOL or (dtype.kind in "iu" and dtype.itemsize < 4 and not operation.conditions) else dtype
    types = [*[BOOL] * operation.conditions, *[wide] * len(choices), dtype]
    result = as_numpy(recorder, operation.name, operation.formula, operands, types)
    return result if out is None else _written(recorder, out, result, True)


@traces(np.where)
def where(recorder: Recorder, condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        return NotImplemented
    result = _picking(recorder, operations.WHERE, (condition, *choices))._replace(is_scalar=False)
    numbers = [x for x in choices if is_single(x) and type(x) is not Item]
    if (
        result.storage
        and not result.storage.is_float
        and any(recorder.holds(_masks, x, result.storage.keeps_nan) for x in numbers)
    ):
        return Item(result.tensor, lengths=result.lengths)  # a grid that reached the mask would lose the rest
    return result


def _masks(number: Any, keeps_nan: bool) -> bool:
    return operations.may_be_mask(number) and not (keeps_nan and number != number)


@traces(np.clip)
def _clip(recorder: Recorder, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **options: Any) -> Any:
    operation, inputs = operations.for_clip(a, options.pop("min", a_min), options.pop("max", a_max))
    return NotImplemented if options else _picking(recorder, operation, inputs, out)


@traces(np.astype)
def cast(recorder: Recorder, x: Any, dtype: Any, *, copy: Any = True) -> Item:
    x, dtype = lifted(recorder, x), recorder.checked(dtype)
    if not copy and not x.storage and x.dtype == dtype:
        return x
    return as_numpy(recorder, "astype", lambda value: value, [x], [dtype, dtype])._replace(is_scalar=x.is_scalar)


@traces(creation.dequantize)
def _dequantize(recorder: Recorder, q: Any) -> Item:
    if not _is_quantized(q):
        raise TypeError("q must be a QArray")
    return cast(recorder, q, F32)


@traces(np.round, np.around)
def _round(recorder: Recorder, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    decimals = recorder.pin(decimals)
    if out is not None or a.dtype.kind == "b" or (a.dtype.kind != "f" and decimals < 0):
        return NotImplemented
    if a.dtype.kind != "f":
        return cast(recorder, a, a.dtype)
    there, back = (np.multiply, np.divide) if decimals >= 0 else (np.divide, np.multiply)
    whole = _on_ndarrays(
        recorder, np.rint, [_on_ndarrays(recorder, there, [a, 10.0 ** abs(decimals)]) if decimals else a]
    )
    return _on_ndarrays(recorder, back, [whole, 10.0 ** abs(decimals)]) if decimals else whole
