"""Elementwise work on ndarrays alone, with NumPy's own types, integers included. Only a compiled function needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from .._array import Plain, QArray, Scalar, delivered, is_number, lifted, number, wrap
from .._array.handlers import COMPILED, handles
from .._array.writes import assign, mask_of
from .._base import checks
from .._engine import conversion, results
from .._engine.job import Formula, Job, order_of, values
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir import graph, operations
from .._ir.expr import BOOL, I32, I64, DType, Expr
from .._ir.operations import UFUNCS, Operation
from .._ir.recording import Untraceable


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
ON_TRUTH: dict[Any, Any] = {
    **dict.fromkeys((np.bitwise_and, np.minimum, np.multiply), np.logical_and),
    **dict.fromkeys((np.bitwise_or, np.maximum, np.add), np.logical_or),
    np.bitwise_xor: np.logical_xor,
    np.invert: np.logical_not,
}


def _type_of(x: Any) -> Any:
    """As NumPy promotes it: Python's numbers are weak."""
    return x.__class__ if x.__class__ in (int, float) else x.dtype if hasattr(x, "dtype") else lifted(x).dtype


def computed(name: str, formula: Callable[..., Expr], operands: Sequence[Any], types: Sequence[DType]) -> Any:
    """`types` are those of the operands as the formula takes them, and then the result's."""
    tensors = [
        number(x, dtype) if is_number(x) and type(x) is not Scalar else results.unrounded(lifted(x)._tensor)
        for x, dtype in zip(operands, types)
    ]
    wide = [e.computed_dtype(graph.recorder().checked(dtype)) for dtype in types]
    shape = checks.broadcast(**{f"operand {i + 1}": x.shape for i, x in enumerate(tensors)})
    parts = [values(x, f"x{i}") for i, x in enumerate(tensors)]
    expr = formula(*[part.expr.to(dtype) for part, dtype in zip(parts, wide)]).to(wide[-1])
    inputs = {key: view for part in parts for key, view in part.inputs.items()}
    real = Formula(expr, inputs, shape, order=order_of(tensors, shape))
    return delivered(Tensor.plain(Job.on(name, tensors).compute(real, types[-1])))


def of_ufunc(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    name = ufunc.__name__
    if ufunc not in UFUNCS and ufunc not in _ON_INTEGERS:
        raise Untraceable(f"np.{name}, which has no kernel")
    if ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2 and _type_of(inputs[0]) != BOOL:
        ufunc, inputs = np.square, inputs[:1]
    *types, result = ufunc.resolve_dtypes((*map(_type_of, inputs), None))
    if ufunc in ON_TRUTH and types[0] == BOOL:
        ufunc = ON_TRUTH[ufunc]
    if ufunc in UFUNCS and UFUNCS[ufunc].conditions:
        return computed(name, UFUNCS[ufunc].formula, inputs, [BOOL] * (len(inputs) + 1))
    if types[0].kind == "f":
        if ufunc is np.power and type(inputs[1]) in (int, float) and inputs[1] in (3, 4, 5, 6):
            count = int(inputs[1])  # so few products round no more than `pow` may, and are much quicker
            return computed(name, lambda x: reduce(e.multiply, [x] * count), inputs[:1], [types[0], result])
        operation, inputs = operations.for_ufunc(ufunc, tuple(inputs))
        return computed(name, operation.formula, inputs, [*types[: len(inputs)], result])
    divisor = inputs[1] if ufunc in (np.floor_divide, np.remainder) else 1
    if (
        ufunc not in _ON_INTEGERS
        or isinstance(divisor, (Plain, np.ndarray))
        or not graph.recorder().holds(_is_positive, divisor)
    ):
        raise Untraceable(f"np.{name} on these integers, which has no kernel")
    if result == BOOL and any(x.__class__ is int for x in inputs):  # it may be out of their range
        types = [I64] * len(types)
    return computed(name, _ON_INTEGERS[ufunc], inputs, [*[I32 if x == BOOL else x for x in types], result])


def _is_positive(x: Any) -> bool:
    return bool(x > 0)


def picked(operation: Operation, operands: Sequence[Any]) -> Any:
    choices = operands[operation.conditions :]
    dtype = np.result_type(*[x() if type(x) is type else x for x in map(_type_of, choices)])
    # A Python int may lie outside a narrow type, as a bound that clips nothing.
    wide = I32 if dtype == BOOL or (dtype.kind in "iu" and dtype.itemsize < 4 and not operation.conditions) else dtype
    return computed(
        operation.name, operation.formula, operands, [*[BOOL] * operation.conditions, *[wide] * len(choices), dtype]
    )


def into(out: Any, result: Any, where: Any = True) -> Any:
    """The `out=` of a ufunc."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result from {result.dtype} to {out.dtype}")
    if result.ndim > out.ndim:
        raise ValueError(f"cannot broadcast the result of shape {result.shape} to out of shape {out.shape}")
    assign(lifted(out), ..., result, mask_of(where, out.shape))
    return out


def of_wide_integers(operation: Operation, operands: Sequence[Any]) -> Any:
    """NumPy's own result, for integer arrays that even float64 may not hold. For any others it is None."""
    ufunc = getattr(np, operation.name, None)
    if ufunc not in _ON_INTEGERS or any(type(x) is QArray or type(x) is float for x in operands):
        return None
    types = [x.dtype for x in operands if isinstance(x, (np.ndarray, Plain))]
    is_wide = any(x.itemsize == 8 for x in types) and all(x.kind in "iu" for x in types)
    return ufunc(*operands) if is_wide else None  # type: ignore[misc]


@handles(COMPILED, "astype")
def cast(x: Any, dtype: Any, /, *, copy: Any = True) -> Any:
    x, dtype = lifted(x), graph.recorder().checked(dtype)
    if not copy and isinstance(x, Plain) and x.dtype == dtype:
        return x
    return wrap(Tensor.plain(conversion.cast(x._tensor, dtype)), kind=Scalar if type(x) is Scalar else Plain)
