"""The arguments that say where a result goes, and what is done to it on the way."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QArray, is_number, wrap, writable
from .._base import checks
from .._base.checks import Array, Shape
from .._engine.epilogue import RELU, Bounds
from .._engine.grid import Grid, resolve
from .._engine.results import Target
from .._engine.tensor import Tensor
from .._formats.qtype import as_qtype
from .._ir.view import View

_ACTIVATIONS = {"relu": RELU, "relu6": (0.0, 6.0)}


def target_of(qtype: Any, out: Any, shape: Shape, broadcasts: bool = False, truth: bool = False) -> Target | None:
    """The grid that the caller named, if any. With `broadcasts`, `out` may be larger than `shape`.

    A result of `truth` values may go to an ndarray of any numbers.
    """
    if out is None:
        return None if qtype is None else resolve(as_qtype(qtype), shape)
    if not isinstance(out, (QArray, np.ndarray)):
        raise TypeError(f"out must be a QArray or a float ndarray; got {type(out).__name__}")
    if broadcasts:
        checks.broadcasts_to("the result", shape, "out", out.shape)
    elif out.shape != shape:
        raise ValueError(f"out must have the result's shape {shape}; got {out.shape}")
    if isinstance(out, np.ndarray):
        if out.dtype.kind not in ("biufc" if truth else "fc"):
            raise TypeError(f"out receives values, not codes, so an ndarray must hold floats; got {out.dtype}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        if qtype is not None:
            raise ValueError("qtype cannot be given with an ndarray as out, which receives unrounded values")
        return None
    tensor = writable("out", out._tensor)
    if qtype is not None:
        named = resolve(as_qtype(qtype), out.shape)
        if not (named.equals(tensor.grid) if isinstance(named, Grid) else named.storage is tensor.grid.storage):
            raise ValueError(f"qtype is {as_qtype(qtype)} but out has {out.qtype}; writing never changes a grid")
    return tensor


def delivered(result: Tensor | View, out: Any, where: Any = True) -> Any:
    """What the caller gets: `out` itself if there is one, and NumPy's scalar for a single plain value."""
    if isinstance(result, Tensor):
        return wrap(result) if out is None else out
    array: Array = result.read()
    if out is None:
        return np.ascontiguousarray(array) if array.ndim else array[()]
    np.copyto(out, array, where=where)
    return out


def bounds_of(activation: Any) -> Bounds | None:
    if activation is None:
        return None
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
