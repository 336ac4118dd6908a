"""The arguments that say where a result goes, and what is done to it on the way."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._array import Plain, QArray, is_number
from .._base import checks
from .._base.checks import Ints, Shape
from .._engine.grid import Grid, Wanted, resolve, wanted
from .._engine.results import Target
from .._engine.tensor import Tensor
from .._formats.qtype import as_qtype
from .._interop.runtimes.multiplier import Multiplier
from .._ir.expr import F32
from .._ir.view import View
from .._ir.writing import writes

# The types of public arguments. With `Any`, callers need not tell a checker that a result is no ndarray.
Result = QArray | Any
Activation = str | tuple[float, float]
Padding = str | Ints | Sequence[Sequence[int]]
Rounding = str | Multiplier

_ACTIVATIONS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def named(qtype: Any) -> Wanted | None:
    return None if qtype is None else wanted(qtype)


def is_fixed_by(qtype: Any, out: QArray) -> bool:
    """Whether `qtype` names the very parameters of `out`, with which it must agree."""
    if qtype is None:
        return False
    given, tensor = resolve(wanted(qtype), out.shape), out._tensor
    if not (given.equals(tensor.grid) if isinstance(given, Grid) else given.storage.base is tensor.format.base):
        raise ValueError(f"qtype is {as_qtype(qtype)} but out has {out.qtype}; they must agree")
    return isinstance(given, Grid)


def check_plain_out(out: Any, qtype: Any, shape: Shape, broadcasts: bool = False, truth: bool = False) -> None:
    """A result of `truth` values may go to an ndarray of any numbers."""
    if not isinstance(out, (np.ndarray, Plain)):
        raise TypeError(f"out must be a QArray or a float ndarray; got {type(out).__name__}")
    _check_shape(out.shape, shape, broadcasts)
    if out.dtype.kind not in ("biufc" if truth else "fc"):
        raise TypeError(f"out receives values, not codes, so an ndarray must hold floats; got {out.dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if qtype is not None:
        raise ValueError("qtype cannot be given with an ndarray as out, which receives unrounded values")


def target_of(qtype: Wanted | None, out: Tensor | None, shape: Shape, broadcasts: bool = False) -> Target | None:
    """The grid that the caller named, if any. With `broadcasts`, `out` may be larger than `shape`."""
    if out is None:
        return None if qtype is None else resolve(qtype, shape)
    _check_shape(out.shape, shape, broadcasts)
    return out


def _check_shape(out: Shape, shape: Shape, broadcasts: bool) -> None:
    if broadcasts:
        checks.broadcasts_to("the result", shape, "out", out)
    elif out != shape:
        raise ValueError(f"out must have the result's shape {shape}; got {out}")


def copied_into(out: Any, result: Any, where: Any = True) -> Any:
    writes.mark()
    np.copyto(out, result, where=where)
    return out


def clamp_of(activation: Any) -> tuple[View | None, View | None, bool]:
    """The fields of an `epilogue.Clamp`, as arguments for planning."""
    return (None, None, False) if activation is None else _clamp(*bounds_of(activation))


@functools.lru_cache(maxsize=64)
def _clamp(low: float, high: float) -> tuple[View, View, bool]:
    return View.of(low, F32), View.of(high, F32), (low, high) == _ACTIVATIONS["relu"]


def bounds_of(activation: Any) -> tuple[float, float]:
    if isinstance(activation, str):
        return _ACTIVATIONS[checks.one_of("activation", activation, _ACTIVATIONS)]
    pair = tuple(activation) if np.iterable(activation) else ()
    if len(pair) != 2 or not all(bound is None or is_number(bound) for bound in pair):
        raise TypeError(f"activation must be 'relu', 'relu6' or a (low, high) pair of numbers; got {activation!r}")
    with np.errstate(over="ignore"):
        low, high = (far if x is None else float(np.float32(x)) for x, far in zip(pair, (-math.inf, math.inf)))
    if not low <= high:
        raise ValueError(f"activation needs low <= high; got {activation!r}")
    return low, high
