"""`__array_ufunc__`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._array import QArray, is_number, wrap
from .._base import expr as e
from .._engine import exact
from .._engine.job import Job
from .._ops import elementwise
from .._ops.matmul import matmul
from . import fallback


def _negative(q: Any, out: Any = None) -> Any:
    if out is not None:
        return elementwise.multiply(q, -1, out=out)
    return wrap(exact.negated(Job.on("negative", [q._tensor]), q._tensor))


def _positive(q: Any, out: Any = None) -> Any:
    return elementwise.multiply(q, 1, out=out)


ON_DEVICE: dict[Any, Callable[..., Any]] = {
    **{
        op.numpy: functools.partial(elementwise.apply, op)
        for op in (e.add, e.subtract, e.multiply, e.divide, e.maximum, e.minimum)
    },
    np.negative: _negative,
    np.positive: _positive,
    np.matmul: matmul,
}


def dispatch(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outputs = kwargs.get("out", ())
    if any(_is_foreign(value) for value in inputs + outputs):
        return NotImplemented
    simple = method == "__call__" and kwargs.keys() <= {"out"} and all(map(_is_real, inputs + outputs))
    if simple and ufunc in ON_DEVICE:
        return ON_DEVICE[ufunc](*inputs, out=outputs[0] if outputs else None)
    name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    return fallback.run(name, getattr(ufunc, method), inputs, kwargs, inputs[:1] if method == "at" else outputs)


def _is_foreign(value: Any) -> bool:
    """Another library's array, which gets its own turn."""
    return hasattr(type(value), "__array_ufunc__") and not isinstance(value, (QArray, np.ndarray))


def _is_real(value: Any) -> bool:
    """Subclasses of ndarray, such as masked arrays, keep their own behaviour through NumPy."""
    if isinstance(value, QArray) or is_number(value):
        return True
    if type(value) in (np.ndarray, np.memmap, list, tuple):
        dtype = np.asarray(value).dtype
        return dtype.kind in "biuf" and dtype.itemsize <= 8
    return False
