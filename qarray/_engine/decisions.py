"""Everything in an operation that depends on values: the functions that planning reaches through `graph.on_host`.

The result rules make some results' types depend on scales and biases, and those choices are made here. So are new
parameters that must be NumPy's own, or that are worth computing once for all the elements.
"""

from __future__ import annotations

import math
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


def are_positive(array: Array) -> tuple[bool]:
    return (bool((array > 0).all()),)


def are_apart(scale: Array, intercept: Array, steps: int) -> tuple[bool]:
    """Whether neighbouring codes have different float32 values, up to so many steps from the intercept."""
    size = abs(scale.astype(np.float64))
    return (bool((size > (abs(intercept) + 2 * steps * size) * 2.0**-23).all()),)


def are_zero(*arrays: Array) -> tuple[bool]:
    return (not any(array.any() for array in arrays),)


def by_number(
    ufunc: np.ufunc, storage: Format, number: Any, scale: Array, offset: Any, intercept: Any
) -> tuple[Array | None, ...]:
    """The scale, offset and intercept after arithmetic with the number, each if it changes.

    All are None if float32 does not hold them. A negative factor makes the scale negative.
    """
    number, is_shift = np.float32(number), ufunc in (np.add, np.subtract)
    new_scale = new_offset = None
    if not is_shift:
        new_scale = np.asarray(ufunc(scale, number))
        if ufunc is np.divide and storage.is_affine:  # `x / x.max()` must not pass 1
            steps = np.rint(number / scale)
            new_scale = np.where((steps * scale == number) & (abs(steps) < 2**16), 1 / steps, new_scale)
        if _if_normal(abs(new_scale)) is None:
            return None, None, None
        if not storage.has_intercept:
            return new_scale, None, None
    new = ufunc(np.float32(intercept), number)
    if np.count_nonzero(intercept):
        # Where results cross zero, they would be the small difference of two rounded numbers. So the code there
        # becomes the offset, and its result, as NumPy has it, the intercept.
        crossing = offset - np.rint((new / (scale if new_scale is None else new_scale)).astype(np.float64))
        first, last = storage.ends
        code = np.where(abs(2 * crossing - first - last) < 3 * (last - first), np.clip(crossing, first, last), offset)
        new = ufunc((code - offset).astype(np.float32) * scale + intercept, number)
        new_offset = code.astype(storage.unpacked) if np.any(code != offset) else None
    new = np.asarray(new + 0)
    return (
        (new_scale, new_offset, new)
        if (np.isfinite(new).all() if new.ndim else math.isfinite(new))
        else (None, None, None)
    )


def place_of_integers(x: Array, storage: Format, is_symmetric: bool) -> tuple[int | None, int]:
    """The offset and intercept under which each is a code at a scale of 1. The offset is None if there are none."""
    low, high, (first, last) = int(x.min()), int(x.max()), storage.span
    if not storage.has_intercept and max(high, 0) - min(low, 0) <= last - first:
        usual = storage.middle if is_symmetric else 0
        return min(max(usual, first - min(low, 0)), last - max(high, 0)), 0
    intercept = low + storage.anchor - first
    if high - low > last - first or float(np.float32(intercept)) != intercept:
        return None, 0
    return storage.anchor, intercept


def magnitude(number: Array) -> tuple[Array, bool]:
    """Its size, and whether it is negative."""
    return abs(number[()]), float(number) < 0


def has_code(storage: Format, number: Array, scale: Array, offset: Any, intercept: Any) -> tuple[bool]:
    """Whether some integer code stands for the number under every scale."""
    code = np.rint((number - intercept) / scale) + offset
    if not ((storage.ends[0] <= code) & (code <= storage.ends[1])).all():
        return (False,)
    return (bool((storage.values(code.astype(storage.unpacked), scale, offset, intercept) == number).all()),)


def product_scale(a: Array, b: Array) -> tuple[Array | None]:
    found = np.asarray(a * b)
    return (None if _if_normal(abs(found)) is None else found,)


def hold_product(a: Array, b: Array) -> tuple[Array | None]:
    """A factor of 1, if float32 holds the product of any scale of `a` with any of `b`."""
    holds = not (a.size and b.size) or _if_normal(np.array([a.min() * b.min(), a.max() * b.max()])) is not None
    return (np.ones((), np.float32) if holds else None,)


def sum_scale(a: Array, b: Array, a_reach: int, b_reach: int) -> tuple[Array | None]:
    """The int16 scale for a sum of codes that lie up to so many steps from zero: the coarser one over a power of two.

    It is None if the finer operand would lose half its bits, or any beside the scale of 1 that zeros get.
    """
    a, b = abs(a), abs(b)
    coarse, fine = np.maximum(a, b), np.minimum(a, b)
    scale = np.asarray(coarse * np.float32(2.0 ** -int(np.log2(32767 / (a_reach + b_reach)))))
    keeps_both = (scale <= fine * np.where(coarse == 1, 1, 16)).all() and (scale * 32768 < np.inf).all()
    return (_if_normal(scale) if keeps_both else None,)


def kind_of(number: Array) -> tuple[bool, bool]:
    """Whether it is zero, and whether it is NaN."""
    return bool(number == 0), bool(number != number)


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
    if not scale.ndim:
        return scale if TINY <= float(scale) < math.inf else None
    # These are several times quicker than min and max on small arrays, and stop at a NaN.
    return (
        scale
        if not scale.size or (scale.flat[scale.argmin()] >= TINY and scale.flat[scale.argmax()] < np.inf)
        else None
    )


# These give parameters. A compiled function may make them among its launches, on values that it has computed.
OF_SCALES = (by_number, magnitude, product_scale, hold_product, sum_scale, accumulators)
