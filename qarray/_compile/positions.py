"""Indexing by run-time numbers. An index becomes a shift of the view, and the end of a slice a run-time length."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._engine import indexing
from .._ir.expr import BOOL
from .._ir.recording import Untraceable
from . import access
from .calls import called
from .numbers import Number, linear
from .recorder import Recorder
from .value import AbstractValue, tidy


def _is_within(index: Any, extent: int) -> bool:
    return bool(-extent <= index < extent)


def _is_span(start: Any, stop: Any, extent: int, length: int | None) -> bool:
    return bool(0 <= start < stop <= extent and length in (None, int(stop) - int(start)))


def _shift(before: int, index: Any, extent: int, block: int, stride: int) -> int:
    return before + int(index) % extent // block * stride


def _is_integer(x: Any) -> bool:
    return isinstance(x, (int, np.integer)) and not isinstance(x, bool)


def _static(recorder: Recorder, item: Any, extent: int) -> tuple[Any, Number | None, Number | None]:
    """An item with no run-time number; the number that it is shifted by; and the run-time length that it gives."""
    if type(item) is Number:
        is_usable = _is_integer(item) and recorder.holds(_is_within, item, extent)
        return (0, item, None) if is_usable else (recorder.specialized(item), None, None)
    if type(item) is not slice or Number not in map(type, (item.start, item.stop, item.step)):
        return item, None, None
    start, stop = (default if x is None else x for x, default in ((item.start, 0), (item.stop, extent)))
    if item.step is None and all(_is_integer(x) and type(x) is not AbstractValue for x in (start, stop)):
        start, stop = (x + extent if type(x) is not Number and x < 0 else x for x in (start, stop))
        span = linear(stop).plus(linear(start), -1)
        if recorder.holds(_is_span, start, stop, extent, None if span.terms else span.constant):
            length = recorder.scalars.length(start, stop) if span.terms else span.constant
            if type(start) is Number:
                return slice(0, recorder.specialized(length)), start, None
            if type(length) is Number:
                return slice(start, extent), None, length
    return slice(*map(recorder.specialized, (item.start, item.stop, item.step))), None, None


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) is slice or (_is_integer(item) and type(item) is not AbstractValue)


def _items(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _view(recorder: Recorder, x: AbstractValue, items: Sequence[Any]) -> tuple[AbstractValue, bool]:
    """What a basic key gives, and whether that is one element. Lengths that it does more than keep are specialized."""
    used, axes, axis = [indexing.axes_used(item) for item in items], [], 0
    for item, count in zip(items, used):
        axes.append(axis)
        axis += x.ndim - sum(used) if item is ... else count
    if axis > x.ndim or sum(used) > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {sum(used)} were indexed")
    is_whole = [type(item) is slice and item.start is item.stop is item.step is None for item in items]
    x = access.fixed(recorder, x, [axis for axis, n, whole in zip(axes, used, is_whole) if n and not whole])
    lengths, moves, key = list(x.each_length), [], []
    for item, axis in zip(items, axes):
        item, shift, length = _static(recorder, item, x.shape[axis] if axis < x.ndim else 0)
        key.append(item)
        moves += [(axis, shift, type(item) is slice)] * (shift is not None)
        if length is not None:
            lengths[axis] = length
    index = indexing.parse(tuple(key), x.shape)
    if sliced := [axis for axis, _, is_slice in moves if is_slice]:
        x = access.viewed(x, lambda tensor: tensor.unblocked(sliced))
    shifts = access.shifts_of(x)
    for axis, number, _ in moves:
        for i, view in enumerate(x.tensor.views):
            block = 1 if i == 0 else x.tensor.grid.blocks and x.tensor.grid.blocks[axis]
            if block and view.shape[axis] > 1 and view.strides[axis]:
                before = 0 if shifts[i] is None else shifts[i]
                shifts[i] = recorder.scalars.apply(_shift, before, number, x.shape[axis], block, view.strides[axis])
    x, old = x._replace(shifts=tidy(shifts)), iter(lengths)
    kept = [(item, None if item is None else next(old)) for item in index.basic]
    lengths = [length for item, length in kept if type(item) is not int]
    return access.viewed(x, lambda tensor: tensor.indexed(index.basic))._replace(
        lengths=tidy(lengths)
    ), index.is_element


def _advanced(recorder: Recorder, item: Any) -> Any:
    """Beside an index array, a run-time index is one too."""
    if type(item) is slice:
        return slice(*map(recorder.specialized, (item.start, item.stop, item.step)))
    return access.item_of(item) if type(item) is Number and _is_integer(item) else access.fixed(recorder, item)


def got(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AbstractValue:
    x, items = args[0], _items(args[1])
    if all(map(_is_basic, items)):
        view, is_element = _view(recorder, x, items)
        return called(recorder, operator.getitem, (view, ()), {}) if is_element else view
    key = tuple(_advanced(recorder, item) for item in items)
    found = called(recorder, operator.getitem, (access.fixed(recorder, x), key), {})
    is_view = (
        all(_is_basic(item) or (type(item) is AbstractValue and not item.ndim) for item in key) and not found.is_scalar
    )
    # NumPy takes traced integers as basic indices, and so gives a view.
    return found._replace(is_writable=False, is_current=recorder.unwritten(x.tensor)) if is_view else found


def assigned(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    x, key, value = args
    is_float = (
        isinstance(value, float)
        if type(value) is Number
        else type(value) is AbstractValue and value.is_scalar and value.dtype.kind == "f"
    )
    if is_float and x.dtype.kind in "iu":
        raise Untraceable("a float as an element of an integer array, which may raise")
    if all(map(_is_basic, _items(key))) and not x.is_scalar:
        x, key = _view(recorder, x, _items(key))[0], ...
        if type(value) is AbstractValue and access.identity(value) == access.identity(
            x
        ):  # as at the end of `x[i] += 1`
            return
        while type(value) is AbstractValue and value.ndim > x.ndim and value.shape[0] == 1:
            value = _view(recorder, value, [0, ...])[0]
    if key is ...:
        (x, value), _ = access.aligned_in(recorder, (x, value))
    elif type(key) is AbstractValue and key.dtype == BOOL and key.ndim == x.ndim:
        (x, key), _ = access.aligned_in(recorder, (x, key))
    else:
        x, key = access.fixed(recorder, x), tuple(_advanced(recorder, item) for item in _items(key))
        key = key[0] if len(key) == 1 else key
    called(recorder, operator.setitem, (x, key, value), {}, numbers=True)
