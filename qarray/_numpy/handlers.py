"""The two tables of functions that qarray does itself, and what their handlers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._array import QArray, is_number
from .._base.checks import Array
from .._base.recording import StandIn

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

ON_DEVICE: dict[Any, Handler] = {}
REARRANGING: dict[Any, Handler] = {}


def named(names: str) -> list[Any]:
    """NumPy's functions of those dotted names, less any that this version lacks."""
    found = []
    for name in names.split():
        module, _, last = name.rpartition(".")
        found.append(vars(getattr(np, module) if module else np).get(last))
    return [function for function in found if function is not None]


def handles(table: dict[Any, Handler], names: str) -> Callable[[H], H]:
    def register(handler: H) -> H:
        table.update(dict.fromkeys(named(names), handler))
        return handler

    return register


def handles_each(table: dict[Any, Handler], names: str) -> Callable[[H], H]:
    """For a handler that takes NumPy's own function as its first argument."""

    def register(handler: H) -> H:
        for function in named(names):
            table[function] = lambda *args, _function=function, **kwargs: handler(_function, *args, **kwargs)
        return handler

    return register


def stand_in(x: Any) -> Any:
    """For a QArray, an ndarray of that shape with no memory behind it, on which NumPy can check arguments."""
    return np.broadcast_to(np.float32(0), x.shape) if isinstance(x, QArray) else x


def all_quantized(*arrays: Any) -> bool:
    return all(isinstance(x, QArray) for x in arrays)


def holds_floats(*arrays: Any) -> bool:
    """Whether any is a QArray that can hold NaN and infinities."""
    return any(isinstance(x, QArray) and x._tensor.format.is_float for x in arrays)


def holds_nan(*arrays: Any) -> bool:
    return any(isinstance(x, QArray) and x._tensor.format.keeps_nan for x in arrays)


def is_real(value: Any) -> bool:
    """Subclasses of ndarray, such as masked arrays, are left to NumPy, which keeps their behaviour."""
    if isinstance(value, (QArray, StandIn)) or (is_number(value) and not isinstance(value, np.longdouble)):
        return True
    if type(value) not in (np.ndarray, np.memmap, list, tuple):
        return False
    array: Array = np.asarray(value)
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8


def is_float32(dtype: Any) -> bool:
    return dtype is None or np.dtype(dtype) == np.float32


def into(out: Any, result: Any) -> Any:
    if out is None or result is NotImplemented:
        return result
    if np.shape(out) != np.shape(result):
        raise ValueError(f"out must have the result's shape {np.shape(result)}; got {np.shape(out)}")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        return NotImplemented  # whether that is allowed depends on the function
    np.copyto(out, result)
    return out
