"""`__array_ufunc__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._array import QArray, Scalar, calls, dask, fallback, is_quantized, lifted, recurring, scatters, tables
from .._array.handlers import ON_DEVICE, is_real, named
from .._base import notices
from .._ir import graph, operations
from .._ir.operations import UFUNCS
from .._ir.recording import StandIn
from .._ir.writing import consistently
from . import ndarrays
from .elementwise import evaluate, gives_truth

_ARRAYS_AND_NUMBERS = {QArray, float, int}.issuperset
_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_or: np.any,
    np.logical_and: np.all,
}

# A float64 number is compared as it is, and some exponents have their own formulas.
_ROUNDED = (float, int, np.float32, np.float64)
calls.OPERANDS |= {ufunc: _ROUNDED[: 4 - gives_truth(x, ufunc.nin)] * (not x.conditions) for ufunc, x in UFUNCS.items()}
calls.OPERANDS |= dict.fromkeys(named("power matmul dot matvec vecmat vecdot"), ()) | dict.fromkeys(
    named("clip where"), _ROUNDED
)


def dispatch(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs and method == "__call__" and ufunc in calls.OPERANDS:
        if (found := calls.shortened(ufunc, inputs, kwargs, recurring.learn)) is not None:
            return found
        if ufunc in UFUNCS and _ARRAYS_AND_NUMBERS(map(type, inputs)):  # the usual call
            return _call(ufunc, inputs, None)
    outputs = kwargs.get("out", ())
    is_simple = len(kwargs) == len(outputs) == 1 and _ARRAYS_AND_NUMBERS(map(type, inputs + outputs))
    if is_simple and method == "__call__" and ufunc in UFUNCS:  # as from an in-place operator
        return _call(ufunc, inputs, outputs[0])
    if any(map(_is_foreign, inputs + outputs)):
        if any(map(_is_pandas, inputs)):  # which would only hand most ufuncs back
            return fallback.run(f"np.{ufunc.__name__}", getattr(ufunc, method), inputs, kwargs, outputs)
        return getattr(ufunc, method)(*inputs, **kwargs) if dask.register() else NotImplemented
    name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    if any(map(is_quantized, inputs + outputs)):
        tables.check_allowed(ufunc, name)
    if method == "at" and scatters.attempt(name, ufunc.at, inputs, kwargs, inputs[0]):
        return None
    result = NotImplemented
    if len(outputs) <= 1 and all(map(is_real, inputs + outputs)):
        # `total += x` makes a new scalar.
        options = {**kwargs, "out": outputs[0] if outputs and type(outputs[0]) is not Scalar else None}
        if method == "__call__" and ufunc in ON_DEVICE:
            result = consistently(ON_DEVICE[ufunc], inputs, options)
        elif method == "__call__":
            result = _call(ufunc, inputs, **options)
        elif method == "outer":
            a, b = (x if isinstance(x, QArray) else np.asarray(x) for x in map(lifted, inputs))
            result = _call(ufunc, (a[(..., *[None] * b.ndim)], b), **options)
        elif method == "reduce" and ufunc in _REDUCTIONS:
            result = consistently(ON_DEVICE[_REDUCTIONS[ufunc]], inputs, {"axis": 0} | options)
    if result is NotImplemented:
        return fallback.run(name, getattr(ufunc, method), inputs, kwargs, inputs[:1] if method == "at" else outputs)
    return result


def _call(ufunc: np.ufunc, inputs: tuple[Any, ...], out: Any, where: Any = True, **others: Any) -> Any:
    if others or (where is not True and out is None):
        return NotImplemented
    if graph.active.get() and not any(map(is_quantized, (*inputs, out))):
        return ndarrays.into(out, ndarrays.of_ufunc(ufunc, inputs), where)
    if ufunc not in UFUNCS:
        return NotImplemented
    if out is None and notices.are_errors_watched() and not graph.active.get():  # kernels report no faults
        ufunc(*[x.dequantize() if isinstance(x, QArray) else x for x in inputs])
    operation, inputs = operations.for_ufunc(ufunc, inputs)
    return evaluate(operation, dict(zip("ab", inputs)), out=out, where=where, warns=True)


def _is_pandas(value: Any) -> bool:
    return hasattr(type(value), "__pandas_priority__") and not isinstance(value, QArray)


def _is_foreign(value: Any) -> bool:
    """Another library's array, which gets its own turn."""
    return hasattr(type(value), "__array_ufunc__") and not issubclass(type(value), (QArray, np.ndarray, StandIn))
