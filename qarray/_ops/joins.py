"""NumPy's functions that join arrays or pad them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .._array import lifted, wrap
from .._array.handlers import (
    ON_DEVICE,
    Handler,
    all_quantized,
    handles,
    handles_each,
    into,
)
from .._base import checks
from .._engine import joining
from .._engine.job import Job
from .._engine.planning import planned
from .._ir import graph
from .gathers import along

_FEW = 1 << 12
_BY_INDEX = ("edge", "reflect", "symmetric", "wrap")


@handles(ON_DEVICE, "concatenate")
def _concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = list(map(lifted, arrays))
    if (
        not all_quantized(*arrays)
        or (dtype is not None and {x.dtype for x in arrays} != {np.dtype(dtype)})
        or casting not in ("safe", "same_kind", "unsafe")
    ):
        return NotImplemented
    if axis is None:
        arrays, axis = [np.ravel(x) for x in arrays], 0
    shapes = [x.shape for x in arrays]
    if () in shapes:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = checks.axis_of(axis, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"arrays must have the same shape except on axis {axis}; got {', '.join(map(str, shapes))}")
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    return into(out, wrap(planned(joining.concatenate, axis, shape, *[x._tensor for x in arrays])))


@handles(ON_DEVICE, "stack", passes="dtype casting")
def _stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Any:
    arrays = list(map(lifted, arrays))
    if not all_quantized(*arrays) or len({x.shape for x in arrays}) != 1:
        return NotImplemented
    return _concatenate([np.expand_dims(x, axis) for x in arrays], axis, out, **options)


@handles_each(ON_DEVICE, "vstack hstack dstack column_stack", passes="dtype casting")
def _stack_along(function: Handler, tup: Any, **options: Any) -> Any:
    if not all_quantized(*(tup := list(map(lifted, tup)))):
        return NotImplemented
    if function is np.column_stack:
        return _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in tup], 1)
    lifts: dict[Any, tuple[Handler, int]] = {
        np.vstack: (np.atleast_2d, 0),
        np.hstack: (np.atleast_1d, int(tup[0].ndim > 1)),
        np.dstack: (np.atleast_3d, 2),
    }
    lift, axis = lifts[function]
    return _concatenate([lift(x) for x in tup], axis, **options)


@handles(ON_DEVICE, "append")
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return _concatenate([arr, values], axis)


@handles(ON_DEVICE, "block")
def _block(arrays: Any) -> Any:
    def leaves(x: Any, depth: int = 0) -> list[tuple[Any, int]]:
        return [leaf for item in x for leaf in leaves(item, depth + 1)] if type(x) is list and x else [(x, depth)]

    found, depths = zip(*leaves(arrays))
    if not all_quantized(*found) or len(set(depths)) > 1:
        return NotImplemented
    ndim = max(depths[0], *(x.ndim for x in found))

    def joined(x: Any, depth: int) -> Any:
        if depth == 0:
            return x[(None,) * (ndim - x.ndim) + (...,)]
        return _concatenate([joined(item, depth - 1) for item in x], -depth)

    return joined(arrays, depths[0]) if depths[0] else arrays.copy()


@handles(ON_DEVICE, "pad", passes="constant_values reflect_type")
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i" or widths.min(initial=0) < 0 or not array.ndim:
        return NotImplemented
    widths = np.broadcast_to(widths, (array.ndim, 2))
    if mode == "constant" and options.keys() <= {"constant_values"}:
        constants = np.broadcast_to(np.asarray(options.get("constant_values", 0), array.dtype), widths.shape)
        job = Job.on("pad", [array._tensor], math.prod(widths.sum(1) + array.shape))
        return wrap(joining.pad(job, array._tensor, widths, constants))
    if mode not in _BY_INDEX or options not in ({}, {"reflect_type": "even"}):
        return NotImplemented
    for axis in np.flatnonzero(widths.any(1)):
        array = _padded(array, axis, widths[axis], functools.partial(np.pad, mode=mode, **options))
    return array if widths.any() else array.copy()


def _padded(array: Any, axis: Any, widths: Any, pad: Handler) -> Any:
    """A copy is quicker than a gather, so a large array gathers only its margins."""
    if array._tensor.varying or array.size <= _FEW or graph.recorder():
        return along(array, axis, lambda every: pad(every, widths))
    first = along(array, axis, lambda every: pad(every, widths)[: widths[0]])
    last = along(array, axis, lambda every: pad(every, widths)[widths[0] + len(every) :])
    return _concatenate([first, array, last], axis)
