"""Argument checks that many operations share. Each error names the argument."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import foreign

Array = NDArray[Any]
Shape = tuple[int, ...]
Ints = int | Sequence[int]
_NESTED = (list, tuple, np.ndarray)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = operator.index(value)
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}; got {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}; got {number}")
    return number


def axis_of(value: Any, ndim: int, name: str = "axis") -> int:
    axis = integer(name, value)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, None if name == "axis" else name)
    return axis % ndim


def in_bounds(index: Any, axis: int, extent: int) -> Any:
    if type(index) is np.ndarray and index.size and index.min() >= 0 and index.max() < extent:
        return index
    outside = (index < -extent) | (index >= extent)
    if outside is True or (outside is not False and outside.any()):
        raise IndexError(
            f"index {np.asarray(index)[outside].flat[0]} is out of bounds for axis {axis} with size {extent}"
        )
    return index + extent * (index < 0)


def shape_of(value: Any) -> Shape:
    return tuple(integer("shape", extent, 0) for extent in (value if np.iterable(value) else (value,)))


def mask_of(value: Any) -> Array | None:
    """If any element is masked: in NumPy's masked array, in a subclass that imitates it, or in a list of those."""
    if isinstance(value, np.ndarray):
        return np.ma.getmaskarray(value) if type(value) is not np.ndarray and np.ma.is_masked(value) else None
    if not isinstance(value, (list, tuple)) or not any([issubclass(x, _NESTED) for x in set(map(type, value))]):
        return None
    masks = list(map(mask_of, value))
    if all([mask is None for mask in masks]):
        return None
    return np.array([np.zeros(np.shape(x), bool) if mask is None else mask for x, mask in zip(value, masks)])


def unmasked(name: str, value: Any) -> None:
    if mask_of(value) is not None:
        raise TypeError(
            f"{name} has masked elements, which need a missing code; quantize with missing=True, or fill them"
        )


def filled(value: Any) -> Any:
    """With NaN for any masked elements."""
    if (mask := mask_of(value)) is None or (data := np.asarray(value)).dtype.kind not in "biuf":
        return value
    return np.where(mask, np.nan, data.astype(np.promote_types(data.dtype, np.float32), copy=False))


def real_array(name: str, value: Any) -> Array:
    try:
        array = foreign.as_array(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    unmasked(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}")
    return array


def integer_array(name: str, value: Any, low: int, high: int, owner: str) -> Array:
    """`value` as an integer array, every element in the range of `owner`."""
    array = np.asarray(value)
    if array.size == 0 and not isinstance(value, np.ndarray):
        return array.astype(np.int32)
    huge = array.dtype == object and all(isinstance(item, int) for item in array.flat)
    if array.dtype.kind not in "iu" and not huge:
        raise TypeError(f"{name} must hold integers; got {array.dtype}")
    is_sure = not huge and low <= np.iinfo(array.dtype).min and np.iinfo(array.dtype).max <= high
    for extreme in (array.min(), array.max()) if array.size and not is_sure else ():
        if not low <= int(extreme) <= high:
            raise ValueError(f"{name} must lie in {low}..{high} for {owner}; got {extreme}")
    return array


def finite(name: str, array: Array, or_nan: bool = False) -> Array:
    if (bad := np.isinf(array) if or_nan else ~np.isfinite(array)).any():
        index = first_index(bad)
        cure = "; with 2 bits or more, missing=True reserves a code for NaN" * bool(np.isnan(array[index]))
        raise ValueError(f"cannot fit a scale to {name}: it holds {array[index]} (as float32) at index {index}{cure}")
    return array


def first_index(mask: Array) -> int | Shape:
    """Where `mask` is first true, written as a user would index it."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    return index[0] if len(index) == 1 else index


def broadcast(**shapes: Shape) -> Shape:
    distinct = set(shapes.values()) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    # np.broadcast_shapes takes only half the axes that an array may have.
    lengths = [set(axis) - {1} for axis in itertools.zip_longest(*(shape[::-1] for shape in distinct), fillvalue=1)]
    if any(len(axis) > 1 for axis in lengths):
        listed = " and ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"cannot broadcast {listed} together")
    return tuple(max(axis, default=1) for axis in reversed(lengths))


def broadcasts_to(name: str, shape: Shape, target_name: str, target: Shape) -> None:
    if len(shape) > len(target) or any(n not in (1, m) for n, m in zip(shape[::-1], target[::-1])):
        raise ValueError(f"cannot broadcast {name} of shape {shape} to {target_name} of shape {target}")
