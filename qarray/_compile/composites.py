"""NumPy's functions that are written with others, on stand-ins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._array import QArray
from .._array.handlers import ON_DEVICE, named
from .._base import checks
from .._ir.expr import F64
from .._ops import views
from . import access
from .recorder import TRANSPARENT, Handler, Recorder, mapped, traces
from .value import Item


def _composite(*functions: Any) -> Callable[[Handler], Handler]:
    """For a function that looks at shapes. Every run-time number and length that it gets is pinned."""

    def register(handler: Handler) -> Handler:
        def composed(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
            def fixed(x: Any) -> Any:
                return access.pinned(recorder, x) if type(x) is Item else recorder.pin(x)

            return recorder.composed(handler, *mapped(fixed, (args, kwargs)))

        traces(*functions)(composed)
        return handler

    return register


@_composite(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, out: Any = None, **options: Any) -> Any:
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis, out, **options)


@_composite(np.vstack)
def _vstack(tup: Sequence[Any], **options: Any) -> Any:
    return np.concatenate([np.atleast_2d(x) for x in tup], **options)


@_composite(np.hstack)
def _hstack(tup: Sequence[Any], **options: Any) -> Any:
    return np.concatenate([np.atleast_1d(x) for x in tup], int(np.ndim(tup[0]) > 1), **options)


@_composite(np.dstack)
def _dstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([np.atleast_2d(x)[:, :, None] if np.ndim(x) < 3 else x for x in tup], 2)


@_composite(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Any:
    return np.concatenate([x if np.ndim(x) > 1 else np.reshape(x, (-1, 1)) for x in tup], 1)


@_composite(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([arr, values], axis)


def _along(a: Any, axis: Any, key: Any) -> Any:
    return a[(*[slice(None)] * checks.axis_of(axis, a.ndim), key)]


def _splitting(function: Handler) -> Handler:
    def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
        return views.parts(function, ary, indices_or_sections, checks.axis_of(axis, ary.ndim))

    return split


@_composite(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for step, one in np.broadcast(shift, axis):
        cut = -int(step) % max(a.shape[one], 1)
        if isinstance(a, QArray):  # its codes are gathered
            a = _along(a, one, np.roll(np.arange(a.shape[one]), -cut))
        else:
            a = np.concatenate([_along(a, one, slice(cut, None)), _along(a, one, slice(cut))], one)
    return a


@_composite(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = (np.ravel(a), 0) if axis is None else (a, axis)
    return _along(a, axis, np.arange(a.shape[axis]).repeat(repeats))


@_composite(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = checks.shape_of(reps)
    tiled = A[(None,) * max(len(counts) - A.ndim, 0) + (...,)]
    for axis, count in enumerate(counts, -len(counts)):
        tiled = _along(tiled, axis, np.tile(np.arange(tiled.shape[axis]), count))
    return tiled if counts else tiled.copy()


def _triangle(function: Handler) -> Handler:
    return lambda m, k=0: np.where(function(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


def _dot(function: Handler, a: Any, b: Any, out: Any = None) -> Any:
    if not isinstance(a, QArray) and not isinstance(b, QArray):  # here NumPy gives Python's numbers their own type
        a, b = (np.asarray(x) if type(x) in (int, float) else x for x in (a, b))
    return ON_DEVICE[function](a, b, out)


@_composite(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = (x if isinstance(x, QArray) else np.ravel(x) for x in (a, b))
    return ON_DEVICE[np.outer](a, b, out)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    count = x.ndim if axis is None else np.size(axis)
    if (ord is None and (axis is None or count <= 2)) or (ord == "fro" and count == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord) if count == 1 else NotImplemented


def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x = x.astype(x.dtype if x.dtype.kind == "f" else F64)
    if ord == 2:
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims) if ord in (1, math.inf) else NotImplemented


_function: Any
for _function in (np.split, np.array_split):
    _composite(_function)(_splitting(_function))
for _function in (np.tril, np.triu):
    _composite(_function)(_triangle(_function))
for _function in (np.dot, np.inner):
    _composite(_function)(functools.partial(_dot, _function))
for _function in named("vdot tensordot einsum vecdot linalg.vecdot matvec vecmat"):
    _composite(_function)(ON_DEVICE[_function])

TRANSPARENT.update({np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim, np.real: lambda val: val})
TRANSPARENT.update({np.linalg.norm: _norm, np.linalg.vector_norm: _vector_norm})
TRANSPARENT[np.size] = lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis]
TRANSPARENT[np.diag] = lambda v, k=0: np.diagonal(v, k) if v.ndim == 2 else NotImplemented
TRANSPARENT[np.trace] = lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1)
TRANSPARENT[np.result_type] = lambda *args: np.result_type(*[getattr(x, "dtype", x) for x in args])
TRANSPARENT[np.dot] = lambda a, b, out=None: (
    np.matmul(a, b) if out is None and {np.ndim(a), np.ndim(b)} <= {1, 2} else NotImplemented
)
