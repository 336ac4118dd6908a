"""NumPy's functions that only look at a shape, or give a view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._array import QArray, wrap
from .._base import checks
from .._base.checks import Array
from .._engine import shaping
from .._engine.job import Job
from .._ops.arguments import delivered


def hollow(q: QArray) -> Array:
    """An ndarray of that shape with no memory behind it, on which NumPy can check arguments."""
    return np.broadcast_to(np.float32(0), q.shape)


def _of_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: function(hollow(a), *args, **kwargs)


def _permuting(function: Callable[..., Any]) -> Callable[..., Any]:
    def permuted(a: QArray, *args: Any, **kwargs: Any) -> QArray:
        # The stand-in's strides name its axes.
        named = np.ndarray((0,) * a.ndim, np.uint8, b"\0", strides=range(1, a.ndim + 1))
        return wrap(a._tensor.transposed([stride - 1 for stride in function(named, *args, **kwargs).strides]))

    return permuted


def _reshaping(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: _reshape(a, function(hollow(a), *args, **kwargs).shape)


def _reshape(a: QArray, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None) -> QArray:
    shape = hollow(a).reshape(newshape if shape is None else shape).shape
    if checks.one_of("order", order or "C", ("C", "F", "A")) == "F":
        return _reshape(a.T, shape[::-1], copy=copy).T
    view = None if copy else shaping.viewed(a._tensor, shape)
    if view is None and copy is False:
        raise ValueError(f"cannot reshape this array from {a.shape} to {shape} without a copy")
    return delivered(view or shaping.copied(a._tensor, shape, Job.on("reshape", [a._tensor])), None)


def _ravel(a: QArray, order: Any = "C") -> QArray:
    return _reshape(a, -1, "C" if order == "K" else order)


def _broadcast_to(array: QArray, shape: Any, subok: bool = False) -> QArray:
    return wrap(array._tensor.broadcast_to(np.broadcast_to(hollow(array), shape).shape))


def _copy(a: QArray, order: Any = "K", subok: bool = False) -> QArray:
    return a.copy()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: _of_shape(function) for function in (np.shape, np.ndim, np.size)},
    **{function: _permuting(function) for function in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)},
    **{function: _reshaping(function) for function in (np.squeeze, np.expand_dims)},
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.broadcast_to: _broadcast_to,
    np.copy: _copy,
}
