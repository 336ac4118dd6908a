"""Reading items, whatever run-time lengths and shifts they have.

Work on an axis of run-time length covers its *bucket*, the next power of two, and masks the rest. So it costs at most
twice its length, and few graphs serve every length. Work that cannot be masked is specialized to the length itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._array import QArray, lifted, wrap
from .._base.checks import Shape
from .._engine import results
from .._engine.grid import Grid
from .._engine.job import Formula, plain, values
from .._engine.tensor import Tensor
from .._formats.table import FLOAT32
from .._ir import expr as e
from .._ir.expr import BOOL, I64
from .._ir.recording import Untraceable
from .._ir.view import View
from .numbers import Number
from .recorder import Recorder, mapped
from .value import AbstractValue, Lengths, tidy

_LEAST_BUCKET = 32


def item_of(x: Any) -> AbstractValue:
    return x if type(x) is AbstractValue else AbstractValue(lifted(x), is_writable=False)


def identity(x: AbstractValue) -> Any:
    """Equal for items that are one view."""
    return x.tensor.codes, x.tensor.format, type(x.array), tuple(map(id, (*x.shifts[:1], *x.lengths)))


def shifts_of(x: AbstractValue) -> list[Any]:
    """One for each of its buffers, of which an elastic array may have gained some."""
    if len(x.shifts) not in (0, count := len(x.tensor.buffers)) and any(shift is not None for shift in x.shifts[1:]):
        raise Untraceable("a view at a run-time position of an array whose parameters have since changed their layout")
    return [*x.shifts, *[None] * count][:count]


def viewed(x: AbstractValue, change: Callable[[Tensor], Tensor]) -> AbstractValue:
    """`change` makes a view of a tensor."""
    tensor = change(x.tensor)
    if x.shifts and tensor.buffers != x.tensor.buffers:
        raise Untraceable("a view that cuts blocks, of a slice at a run-time position")
    return x._replace(array=wrap(tensor), is_writable=x.is_writable and not x.is_scalar)


def cut(x: AbstractValue, axis: int, extent: int) -> AbstractValue:
    return x if x.shape[axis] == extent else viewed(x, lambda tensor: tensor.sliced(axis % x.ndim, 0, extent))


def _bucket(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _LEAST_BUCKET)


def bucketed(recorder: Recorder, x: AbstractValue) -> AbstractValue:
    for axis, length in enumerate(x.lengths):
        if length is not None:
            x = cut(x, axis, min(x.shape[axis], recorder.specialized(recorder.scalars.apply(_bucket, length))))
    return x


def fixed(recorder: Recorder, x: Any, axes: Sequence[int] | None = None) -> Any:
    """An item with no run-time length on those axes, or on any; or a run-time number's value."""
    if type(x) is not AbstractValue:
        return recorder.specialized(x)
    lengths = list(x.lengths)
    for axis in (range(x.ndim) if axes is None else axes) if lengths else ():
        if lengths[axis] is not None:
            x, lengths[axis] = cut(x, axis, recorder.specialized(lengths[axis])), None
    return x._replace(lengths=tidy(lengths)) if lengths else x


def aligned(recorder: Recorder, items: Sequence[AbstractValue]) -> tuple[list[AbstractValue], Lengths]:
    """Arrays that broadcast together as their real lengths do, and the lengths of the result."""
    items, lengths = list(items), list[Number | None]()
    for axis in range(-max(x.ndim for x in items), 0) if any(x.lengths for x in items) else ():
        moving = [
            i
            for i, x in enumerate(items)
            if -axis <= x.ndim and (x.shape[axis] != 1 or x.each_length[axis] is not None)
        ]
        found = [items[i].each_length[axis] for i in moving]
        is_shared = bool(found) and found[0] is not None and all(length is found[0] for length in found)
        lengths.append(found[0] if is_shared else None)
        for i in moving:
            items[i] = (
                cut(items[i], axis, min(items[j].shape[axis] for j in moving))
                if is_shared
                else fixed(recorder, items[i], [axis])
            )
    return [bucketed(recorder, x) for x in items], tidy(lengths)


def aligned_in(recorder: Recorder, tree: Any) -> tuple[Any, Lengths]:
    """`aligned`, for the items among other arguments. ndarrays have no run-time length to match."""
    found: list[Any] = []
    mapped(found.append, tree)
    if not any(type(x) is AbstractValue and x.lengths for x in found):
        return tree, ()
    arrays = [x for x in found if type(x) is AbstractValue or (isinstance(x, np.ndarray) and x.ndim)]
    items, lengths = aligned(recorder, list(map(item_of, arrays)))
    changed = {id(x): item for x, item in zip(arrays, items)}
    return mapped(lambda x: changed.get(id(x), x), tree), lengths


def inside(recorder: Recorder, shape: Shape, lengths: Lengths, axes: Sequence[int]) -> Formula | None:
    """Where every one of those axes is within its run-time length, if any has one."""
    tests, inputs = [], dict[str, View]()
    for axis in (axis for axis in axes if lengths and lengths[axis] is not None):
        tests.append(e.variable(f"along{axis}", I64) < e.variable(f"length{axis}", I64))
        inputs |= {f"along{axis}": positions(shape, axis), f"length{axis}": recorder.number(lengths[axis], I64)}
    return Formula(functools.reduce(e.bitwise_and, tests), inputs, shape) if tests else None


def positions(shape: Shape, axis: int) -> View:
    here = [i == axis % len(shape) for i in range(len(shape))]
    return View.counting(tuple(n if it else 1 for n, it in zip(shape, here)), tuple(map(int, here)))


def filled_beyond(recorder: Recorder, x: AbstractValue, axes: Sequence[int], fill: float) -> AbstractValue:
    """With `fill`, or the nearest that its type has, beyond the run-time lengths of those axes."""
    if (within := inside(recorder, x.shape, x.lengths, axes)) is None:
        return x
    real, dtype = values(results.unrounded(materialized(recorder, x)._tensor)), x.dtype
    if dtype.kind != "f":
        fill = (
            fill > 0
            if dtype == BOOL
            else int(np.clip(fill, -1, 1))
            if math.isfinite(fill)
            else getattr(np.iinfo(dtype), "max" if fill > 0 else "min")
        )
    found = recorder.job("mask").compute(real.then(e.select(within.expr, real.expr, fill), within.inputs), dtype)
    return AbstractValue(
        wrap(Tensor(found, Grid.unit(FLOAT32)) if x.is_quantized else Tensor.plain(found)), lengths=x.lengths
    )


def zeroed_beyond(recorder: Recorder, x: AbstractValue, axis: int) -> AbstractValue:
    """`filled_beyond` with zeros, which stay codes if one scale serves the whole axis."""
    tensor = materialized(recorder, x)._tensor
    if not tensor.format.is_affine or axis in tensor.varying or results.unrounded(tensor) is not tensor:
        return filled_beyond(recorder, x, [axis], 0)
    within, codes, grid = inside(recorder, x.shape, x.lengths, [axis]), plain(tensor.codes), tensor.grid
    assert within is not None
    masked = codes.then(
        e.select(within.expr, codes.expr, grid.form("zero").offset), {**within.inputs, **grid.inputs("zero", x.shape)}
    )
    found = Tensor(recorder.job("mask").compute(masked, tensor.codes.dtype), grid)
    return AbstractValue(wrap(found, False), lengths=x.lengths)


def materialized(recorder: Recorder, x: AbstractValue) -> QArray:
    """Its array, copied from wherever its shifts put it."""
    if not x.shifts:
        return x.array

    def moved(view: View, shift: Any) -> View:
        known = {"shift": recorder.number(shift, I64), "rest": View.counting(view.shape, view.strides)}
        at, known["table"] = e.variable("shift", I64) + e.variable("rest", I64), view._replace(shape=(), strides=())
        return recorder.job("gather").compute(Formula(e.lookup("table", view.dtype, at), known, view.shape), view.dtype)

    shifts, floats = shifts_of(x), results.unrounded(x.tensor)
    found = x.tensor.with_views(
        [view if shift is None else moved(view, shift) for view, shift in zip(x.tensor.views, shifts)]
    )
    if floats is not x.tensor and shifts[0] is not None:
        recorder.shadows[found.codes.buffer] = moved(floats.codes, shifts[0]).buffer
    return wrap(found, x.array.elastic)
