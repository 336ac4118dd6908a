"""Indexing by anything: constants, run-time numbers and traced arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array, Shape
from .._base.recording import Untraceable
from .._engine import indexing
from .._engine.indexing import Index
from .._engine.job import Formula, plain, values
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, F32, I64
from .._ir.view import View
from . import access, storing
from .access import lifted
from .numbers import Number, linear
from .recorder import HANDLERS, Recorder, traces
from .value import Item, tidy

_ALL = slice(None)


def _is_within(index: Any, extent: int) -> bool:
    return bool(-extent <= index < extent)


def _is_span(start: Any, stop: Any, extent: int, length: int | None) -> bool:
    return bool(0 <= start < stop <= extent and length in (None, int(stop) - int(start)))


def _shift(before: int, index: Any, extent: int, block: int, stride: int) -> int:
    return before + int(index) % extent // block * stride


def _is_integer(x: Any) -> bool:
    return isinstance(x, (int, np.integer)) and not isinstance(x, bool)


def _is_array(item: Any) -> bool:
    """Whether an item of a key makes NumPy copy."""
    return type(item) in (Item, np.ndarray) and (item.ndim > 0 or item.dtype == BOOL)


def _items(recorder: Recorder, key: Any) -> list[Any]:
    """Whatever NumPy takes as an array is one."""
    return [
        item
        if item is None or item is ... or type(item) in (slice, Item) or _is_integer(item)
        else np.asarray(recorder.pin(item))
        for item in (key if type(key) is tuple else (key,))
    ]


def _spelled(recorder: Recorder, x: Item, key: Any) -> tuple[Item, list[Any], list[int]]:
    """The key's items, and the first axis of each. Lengths that the key does more than keep are pinned."""
    items = _items(recorder, key)
    if any(type(item) is Item and item.dtype.kind not in "iu" for item in items):
        raise Untraceable("indexing by a traced mask, since the result's shape would depend on values (use np.where)")
    used = [indexing.axes_used(item) for item in items]
    axes, axis = [], 0
    for item, count in zip(items, used):
        axes.append(axis)
        axis += x.ndim - sum(used) if item is ... else count
    if axis > x.ndim or sum(used) > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {sum(used)} were indexed")
    is_whole = [type(item) is slice and item.start is item.stop is item.step is None for item in items]
    return (
        access.pinned(recorder, x, [axis for axis, n, whole in zip(axes, used, is_whole) if n and not whole]),
        items,
        axes,
    )


def _static(recorder: Recorder, item: Any, extent: int) -> tuple[Any, Number | None, Number | None]:
    """An item with no run-time number; the number that it is shifted by; and the run-time length that it gives."""
    if type(item) is Number:
        is_usable = _is_integer(item) and recorder.holds(_is_within, item, extent)
        return (0, item, None) if is_usable else (recorder.pin(item), None, None)
    if type(item) is not slice or Number not in map(type, (item.start, item.stop, item.step)):
        return item, None, None
    start, stop = (default if x is None else x for x, default in ((item.start, 0), (item.stop, extent)))
    if item.step is None and all(_is_integer(x) and type(x) is not Item for x in (start, stop)):
        start, stop = (x + extent if type(x) is not Number and x < 0 else x for x in (start, stop))
        span = linear(stop).plus(linear(start), -1)
        if recorder.holds(_is_span, start, stop, extent, None if span.terms else span.constant):
            length = recorder.book.length(start, stop) if span.terms else span.constant
            if type(start) is Number:
                return slice(0, recorder.pin(length)), start, None
            if type(length) is Number:
                return slice(start, extent), None, length
    return slice(*map(recorder.pin, (item.start, item.stop, item.step))), None, None


def _basic(recorder: Recorder, x: Item, key: Any) -> tuple[Item, Index, list[Any]]:
    """The view that the key's basic part gives, the parsed key, and the key's own item for each of its arrays."""
    x, items, axes = _spelled(recorder, x, key)
    is_advanced = any(type(item) is Item or _is_array(item) for item in items)
    if is_advanced:
        x, items, axes = _spelled(recorder, access.pinned(recorder, x), key)
    lengths, moves, plain_key, sources = list(x.each_length), [], [], list[Any]()
    for item, axis in zip(items, axes):
        if type(item) is Item or (is_advanced and type(item) is Number):
            sources.append(source := access.pinned(recorder, lifted(recorder, item)))
            plain_key.append(np.broadcast_to(0, source.shape or (1,)))
            continue
        if item is not None and item is not ... and type(item) is not slice:
            sources += [None] * max(indexing.axes_used(item), 1)
        item, shift, length = _static(recorder, item, x.shape[axis] if axis < x.ndim else 0)
        if is_advanced and length is not None:
            item, length = slice(item.start, item.start + recorder.pin(length)), None
        plain_key.append(item)
        moves += [(axis, shift, type(item) is slice)] * (shift is not None)
        if length is not None:
            lengths[axis] = length
    index = indexing.parse(tuple(plain_key), x.shape)
    if sliced := [axis for axis, _, is_slice in moves if is_slice]:
        x = access.viewed(x._replace(exact=None), lambda tensor: tensor.unblocked(sliced))
    shifts = list(x.shifts or [None] * len(x.tensor.buffers))
    for axis, number, _ in moves:
        for i, view in enumerate(x.tensor.views):
            block = 1 if i == 0 else x.tensor.grid.blocks and x.tensor.grid.blocks[axis]
            if block and view.shape[axis] > 1 and view.strides[axis]:
                before = 0 if shifts[i] is None else shifts[i]
                shifts[i] = recorder.book.apply(_shift, before, number, x.shape[axis], block, view.strides[axis])
    x, old = x._replace(shifts=tidy(shifts), exact=None if moves else x.exact), iter(lengths)
    kept = [(item, None if item is None else next(old)) for item in index.basic]
    lengths = [length for item, length in kept if type(item) is not int]
    return access.viewed(x, lambda tensor: tensor.indexed(index.basic), lengths=tidy(lengths)), index, sources


@traces(operator.getitem)
def got(recorder: Recorder, x: Item, key: Any) -> Item:
    view, index, sources = _basic(recorder, x, key)
    if index.arrays:
        return _gathered(recorder, view, index, sources, key)
    return _element(recorder, view) if index.is_element else view


def _element(recorder: Recorder, x: Item) -> Item:
    return access.computed(recorder, "index", values(access.settled(recorder, x)), x.dtype)._replace(is_scalar=True)


def _all_within(indices: Array, axis: int, extent: int) -> tuple[()]:
    checks.in_bounds(indices, axis, extent)
    return ()


def _checked(recorder: Recorder, source: Item, axis: int, extent: int) -> View:
    """The indices, counted from the start. Those that are out of bounds raise, and meanwhile read inside."""
    view, size = access.settled(recorder, source).codes, e.variable("extent", I64)
    index = e.variable("x", view.dtype).to(I64)
    given = plain(view).then(index, {"extent": recorder.number(extent, I64)})
    if recorder.can_read(view.buffer):
        graph.on_host(_all_within, view, axis, extent, remembers=False)
    else:
        error = IndexError(f"an index is out of bounds for axis {axis} with size {extent}")
        recorder.require(given.then((index < -size) | ~(index < size)), error)
    return recorder.job("index").compute(given.then(e.clamp(e.select(index < 0, index + size, index), 0, size - 1)))


def _gathered(recorder: Recorder, x: Item, index: Index, sources: list[Any], key: Any) -> Item:
    picked, start = next(iter(index.arrays.values())).shape, index.position
    others = [axis for axis in range(x.ndim) if axis not in index.arrays]

    def placed(middle: Shape, rest: list[int]) -> Shape:
        return (*rest[:start], *middle, *rest[start:])

    arrays = {}
    for (axis, array), source in zip(index.arrays.items(), sources, strict=True):
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        view = View.of(distinct, I64) if source is None else _checked(recorder, source, axis, x.shape[axis])
        arrays[axis] = view.broadcast_to(picked).indexed([*map(range, picked), *[None] * len(others[start:])])

    def moving(axes: Iterable[int]) -> Shape:
        """For each of the picked axes, 1 if an index of those axes changes along it."""
        return tuple(int(any(arrays[axis].strides[i] for axis in axes) or not n) for i, n in enumerate(picked))

    def taken(view: View, shift: Any, blocks: dict[int, int], extents: Shape) -> View:
        shape = placed(extents, [view.shape[axis] for axis in others])
        ones = (1,) * len(picked)
        rest = View.counting(*(placed(ones, [own[axis] for axis in others]) for own in (view.shape, view.strides)))
        inputs, terms = {"rest": rest}, [e.variable("rest", I64)]
        if shift is not None:
            inputs["shift"] = recorder.number(shift, I64)
            terms.append(e.variable("shift", I64))
        for axis, block in blocks.items():
            inputs |= {
                f"index{axis}": arrays[axis].distinct(),
                f"stride{axis}": recorder.number(view.strides[axis], I64),
            }
            inputs[f"block{axis}"], at = recorder.number(block, I64), e.variable(f"index{axis}", I64)
            at = e.quotient(at, e.variable(f"block{axis}", I64)) if block > 1 else at
            terms.append(at * e.variable(f"stride{axis}", I64))
        # NumPy lays the picked axes outermost in memory, which decides whether a reshape is a view.
        middle = range(start, start + len(picked))
        order = None if x.storage else (*middle, *(axis for axis in range(len(shape)) if axis not in middle))
        return access.looked_up(recorder, view, Formula(functools.reduce(e.add, terms), inputs, shape, order=order))

    x = access.coded(x)
    tensor, shifts, layout = x.tensor, x.shifts or (None,) * 4, access.layout_of(x)
    codes, grid = taken(tensor.codes, shifts[0], dict.fromkeys(arrays, 1), picked), tensor.grid
    varying = {axis: layout[axis] for axis in arrays if layout and 0 < layout[axis] < x.shape[axis]}
    blocks = layout and placed(moving(varying), [layout[axis] for axis in others])
    parameters = list(zip(tensor.views, shifts))[1:]
    if grid.blocks:
        extents = tuple(n if moves else 1 for n, moves in zip(picked, moving(varying)))
        moved = iter([taken(view, shift, varying, extents) for view, shift in parameters])
        grid = grid.changed(lambda _: next(moved), blocks)
    elif parameters:
        grid = access.settled(recorder, x._replace(shifts=x.shifts and (None, *x.shifts[1:]))).grid
    result = Item(Tensor(codes, grid), x.storage, blocks if x.blocks and any(blocks) else ())
    items = _items(recorder, key)
    if any(map(_is_array, items)):
        return result
    # NumPy takes traced integers as basic indices, and so gives a view.
    result = got(recorder, result, (*[_ALL] * start, 0, ...))
    if not result.ndim and not any(item is ... for item in items):
        return _element(recorder, result)
    return result._replace(is_writable=False, is_current=recorder.unwritten(tensor))


@traces(operator.setitem)
def assign(recorder: Recorder, x: Item, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError("a scalar does not support item assignment")
    source = lifted(recorder, value, F32 if x.storage else x.dtype)
    if type(key) in (Item, np.ndarray) and key.dtype == BOOL and math.prod(source.shape) == 1 and source.ndim <= 1:
        mask = lifted(recorder, key)
        (first, *_), _ = access.aligned(recorder, [_leading(mask, x.ndim), x])
        if mask.ndim > x.ndim or first.shape[: mask.ndim] != access.bucketed(recorder, x).shape[: mask.ndim]:
            raise Untraceable("a mask of another shape than the array's")
        return storing.store(recorder, x, source, _leading(mask, x.ndim))
    view, index, _ = _basic(recorder, x, key)
    if index.arrays:
        raise Untraceable("assignment through an index array, which has no kernel")
    return storing.store(recorder, view, source)


def _leading(mask: Item, ndim: int) -> Item:
    more = [None] * (ndim - mask.ndim)
    return access.viewed(
        mask, lambda x: x.indexed([*map(range, x.shape), *more]), lengths=tidy([*mask.each_length, *more])
    )


@traces(np.take)
def _take(recorder: Recorder, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    a = lifted(recorder, a)
    if mode != "raise":
        return NotImplemented
    if access.is_single(indices):  # unlike an index, it gives a copy
        indices = access.viewed(lifted(recorder, indices), lambda x: x.indexed([None]))
        found = _take(recorder, a, indices, axis)
        return storing.into(recorder, out, got(recorder, found, (*[_ALL] * checks.axis_of(axis or 0, found.ndim), 0)))
    a = HANDLERS[np.ravel](recorder, a) if axis is None else a
    return storing.into(recorder, out, got(recorder, a, (*[_ALL] * checks.axis_of(axis or 0, a.ndim), indices)))


@traces(np.take_along_axis)
def take_along_axis(recorder: Recorder, arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = access.pinned(recorder, lifted(recorder, arr))
    if axis is None or indices.ndim != arr.ndim:
        return NotImplemented
    return got(recorder, arr, indexing.along_axis(arr.shape, indices, axis))
