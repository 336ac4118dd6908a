"""Reads and writes views on the host, a box at a time.

All is settled beforehand but the buffers, which come with each call. So a view here holds its buffer's number.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._ir import buffer
from .._ir import expr as e
from .._ir.buffer import Buffer
from .._ir.elements import POSITION, is_packed
from .._ir.evaluation import evaluator
from .._ir.expr import Expr
from .._ir.plan import Run, picker
from .._ir.primitives import Select
from .._ir.script import as_number, assign, is_plain
from .._ir.view import View

Box = Sequence[range]
# Takes a box, or None for all the elements, and then any given variables' values there. It gives the expressions'.
Within = Callable[..., Sequence[Any]]


def with_buffers(value: Any, change: Callable[[Any], Any]) -> Any:
    """A view, or a primitive or a part of one, with each buffer changed."""
    if type(value) is View:
        return View(change(value.buffer), *value[1:])
    if type(value) is dict:
        return {name: View(change(view.buffer), *view[1:]) for name, view in value.items()}
    if isinstance(value, tuple) and value and (type(value) is Select or type(value[0]) not in (int, Expr)):
        return tuple.__new__(type(value), [with_buffers(item, change) for item in value])
    return value


def placed(value: Any, buffers: Sequence[Buffer]) -> Any:
    """With the buffers themselves in place of their numbers."""
    return with_buffers(value, buffers.__getitem__)


def slices(shape: Shape, box: Box) -> tuple[slice, ...]:
    """The part of an array of `shape` that broadcasts to `box`."""
    return tuple(slice(None) if n == 1 else slice(r.start, r.stop) for n, r in zip(shape, box[len(box) - len(shape) :]))


def evaluation(
    exprs: tuple[Expr, ...], views: Mapping[str, Any], given: tuple[str, ...] = (), as_numbers: bool = False
) -> Callable[[Sequence[Buffer]], Within]:
    """The `given` variables have no views. They are arrays, or with `as_numbers` single numbers, which are quicker."""
    read, tables = [name for name in e.names(exprs) if name not in given], e.tables(exprs)
    plain = {name for name in read if name not in tables and is_plain(views[name])}
    numbers = [name for name in read if name in plain and views[name].size == 1]
    arrays = [name for name in read if name not in numbers]
    elements = [(views[x].buffer, buffer.element_at(views[x].start, views[x].dtype, as_number)) for x in numbers]
    readers, need_no_cut = [_reader(views[name], name in tables) for name in arrays], plain.issuperset(arrays)
    prepare = evaluator(exprs, (*numbers, *given * as_numbers))
    in_order = picker([[*arrays, *given].index(name) for name in e.names(exprs) if name not in numbers])
    latest: list[Any] = [(None, None)]

    def opened(buffers: Sequence[Buffer]) -> Within:
        found, (before, prepared) = buffer.numbers(buffers, elements), latest[0]
        if not as_numbers and (before is None or not all(map(operator.is_, found, before))):
            latest[0] = _, prepared = found, prepare(*found)
        whole = [read(buffers) for read in readers]

        def within(box: Box | None, *known: Any) -> Sequence[Any]:
            parts = whole
            if box is not None or not need_no_cut:
                parts = [x if name in tables else _part(x, views[name], box) for name, x in zip(arrays, whole)]
            if as_numbers:
                return prepare(*found, *known)(*parts)
            return prepared(*in_order((*parts, *known)) if known else parts)

        return within

    return opened


def _reader(view: Any, is_table: bool) -> Run:
    """It gives the stored elements. Tables stay views, as do packed codes and positions, which grow when read."""
    if is_table or is_packed(view.dtype) or view.dtype == POSITION:
        return lambda buffers: placed(view, buffers).on_host()
    if not is_plain(view):
        return lambda buffers: placed(view, buffers).stored().read()
    (i, dtype, shape, *_), start, strides = view, view.start * view.dtype.itemsize, view.byte_strides

    def read(buffers: Sequence[Buffer]) -> Array:
        if (host := buffers[i].host) is not None and buffers[i].memory is None:
            return np.ndarray(shape, dtype, host, start, strides)
        low, high = (end * dtype.itemsize for end in view.extent)
        return np.ndarray(shape, dtype, buffers[i].read(low, high), start - low, strides)

    return read


def _part(whole: Any, view: View, box: Box | None) -> Array:
    """What broadcasts to the box, of all that the view's reader gave."""
    box = tuple(map(range, view.shape)) if box is None else box
    if type(whole) is View:
        return whole.indexed([range(n)[part] for n, part in zip(view.shape, slices(view.shape, box))]).read()
    if whole.size == 1:
        return whole.reshape(())
    if view.blocks is None:
        return whole[slices(whole.shape, box)]
    axes = zip(box[len(box) - whole.ndim :], view.blocks, whole.shape)
    return whole[np.ix_(*(np.arange(r.start, r.stop) // block if n > 1 else [0] for r, block, n in axes))]


def writer(view: Any) -> Callable[..., None]:
    """It takes the buffers, a box or None for all the elements, their values, and any shift of the view's start."""
    is_direct, layout = is_plain(view), (view.shape, view.dtype, view.start * view.dtype.itemsize, view.byte_strides)

    def write(buffers: Sequence[Buffer], box: Box | None, values: Any, shift: int = 0) -> None:
        if box is None and is_direct and not shift:
            return buffers[view.buffer].write(assign, *layout, values)
        target = placed(view, buffers)._replace(start=view.start + shift)
        return (target if box is None else target.indexed(box)).write(values)

    return write
