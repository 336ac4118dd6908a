"""Everything in an operation that depends on values: the functions that planning reaches through `graph.on_host`.

The result rules make some results' types depend on scales and biases, and those choices are made here. So are new
parameters that must be NumPy's own, or that are worth computing once for all the elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._formats.format import Format
from .._formats.integers import TINY
from .._ir import elements, fixedpoint
from .._ir.elements import DType
from .._ir.operations import Operation


def are_equal(*pairs: Array) -> tuple[bool]:
    """Whether each array of an even position equals the next."""
    return (all((a == b).all() for a, b in zip(pairs[::2], pairs[1::2])),)


def are_zero(*arrays: Array) -> tuple[bool]:
    return (not any(array.any() for array in arrays),)


def scaled(scale: Array, number: Array, ufunc: np.ufunc) -> tuple[Array | None, bool]:
    """The scale after multiplying or dividing by the number, if float32 holds it, and whether the signs flip."""
    found = np.asarray(ufunc(scale, abs(number.astype(np.float32))))
    return None if _if_normal(abs(found)) is None else found, bool(number < 0)


def moved(intercept: Array, number: Array, ufunc: np.ufunc, flips: bool) -> tuple[Array | None]:
    """The intercept after that arithmetic with the number, if float32 holds it, but for any flip of its sign."""
    found = np.asarray(ufunc(intercept, (-number if flips else number).astype(np.float32)) + np.float32(0))
    return (found if np.isfinite(found).all() else None,)


def are_nan(*arrays: Array) -> tuple[bool, ...]:
    return tuple(bool(np.isnan(array).all()) for array in arrays)


def accumulators(
    a_scale: Array, b_scale: Array, rank: int, room: int, rounds: bool, *bias: Any
) -> tuple[Array | None, bool, Array | None]:
    """The accumulators' scale if float32 holds it; whether the bias is whole steps of it; and those, unless all are 0.

    The steps are int32 if they fit in the `room` that the sums leave. `bias` is its format, codes and parameters.
    """
    scale = _if_normal(np.array(a_scale * b_scale, ndmin=rank))
    if scale is None or not bias:
        return scale, True, None
    storage, codes, bias_scale, offset, intercept = bias
    if storage.is_affine and (bias_scale == scale).all():
        steps = codes.astype(np.int64) - offset
    else:
        real = storage.values(codes, bias_scale, offset, intercept)
        whole = np.rint(real / scale.astype(np.float64))
        if not ((rounds or (whole.astype(np.float32) * scale == real).all()) and (abs(whole) <= 2**32).all()):
            return scale, False, None
        steps = whole.astype(np.int64)
    reach = abs(steps).max(initial=0)
    return scale, True, steps.astype(np.int32 if reach <= room else np.int64) if reach else None


def ratio(scale: Array, out_scale: Array) -> tuple[Array]:
    return (scale / out_scale,)


def multiplier_and_shift(scale: Array, out_scale: Array) -> tuple[Array, Array]:
    return fixedpoint.split_multiplier(scale.astype(np.float64) / out_scale)


def table(operation: Operation, storage: Format, scale: Array, offset: Any, *numbers: Array) -> tuple[Array]:
    """The operation's result for every code under every scale."""
    codes = np.arange(storage.low, storage.high + 1)
    return (operation.in_numpy(storage.values(codes, scale[..., None], np.asarray(offset)[..., None]), *numbers),)


def stored(function: Callable[..., tuple[Array]], dtype: DType, *args: Any) -> tuple[Array]:
    """What the function gives, which are values of that type."""
    (found,) = function(*args)
    return (elements.narrowed(found, dtype) if elements.is_narrow(dtype) else found,)


def taken(parameter: Array, axis: int, indices: range, block: int) -> tuple[Array]:
    """The parameters of the blocks that those indices lie in."""
    return (parameter.take(np.arange(indices.start, indices.stop, indices.step) // block, axis),)


def joined(axis: int, dtype: Any, *pieces: Any) -> tuple[Array | None]:
    """Each piece is a shape, and a parameter that broadcasts to it. Equal integers become one, or none if 0."""
    found = np.concatenate([np.broadcast_to(x, shape) for shape, x in zip(pieces[::2], pieces[1::2])], axis)
    if elements.is_narrow(dtype):
        return (elements.narrowed(found, dtype),)
    if dtype.kind != "f" and not found.any():
        return (None,)
    is_one = dtype.kind != "f" and found.min() == found.max()
    return (np.asarray(found.flat[0] if is_one else found).astype(dtype),)


def padded(parameter: Array, margins: tuple[Shape, ...]) -> tuple[Array]:
    return (np.pad(parameter, margins, "edge"),)


def reshaped(parameter: Array, shape: Shape) -> tuple[Array]:
    return (parameter.reshape(shape),)


def _if_normal(scale: Array) -> Array | None:
    # These are several times quicker than min and max on small arrays, and stop at a NaN.
    return (
        scale
        if not scale.size or (scale.flat[scale.argmin()] >= TINY and scale.flat[scale.argmax()] < np.inf)
        else None
    )
