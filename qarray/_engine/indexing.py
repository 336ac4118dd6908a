"""NumPy's indexing, basic and advanced, for tensors."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from .. import _devices
from .._base import tracing
from .._base.checks import Array, Shape, axis_of, broadcast, in_bounds
from .._ir import expr as e
from .._ir import graph, writing
from .._ir.elements import is_packed
from .._ir.expr import BOOL, I64
from .._ir.primitives import Elementwise
from .._ir.recording import Untraceable
from .._ir.view import View
from .job import Formula, Job, plain
from .planning import planned
from .tensor import Tensor

_INTEGERS = frozenset((int, np.int32, np.int64, np.uint32, np.uint64))
_KEYS = _INTEGERS | {np.ndarray, list, slice, type(None), type(...)}


class Index(NamedTuple):
    """`basic` is applied first. `arrays` then pick along the axes of that view, and their axes land at `position`.

    Inside a compiled function, an array of indices may be a view that a kernel fills.
    """

    basic: list[int | range | None]
    arrays: dict[int, Any]
    position: int
    is_element: bool

    def result_shape(self, view: Shape) -> Shape:
        rest = [n for axis, n in enumerate(view) if axis not in self.arrays]
        picked = next((array.shape for array in self.arrays.values()), ())
        return (*rest[: self.position], *picked, *rest[self.position :])


def strided(codes: View, key: Any) -> tuple[Any, Shape, int] | None:
    """The shape, strides and start that a basic key gives; a single element has no shape. None is left to `parse`."""
    _, _, extents, steps, start, _ = codes
    items, rank = key if type(key) is tuple else (key,), len(extents)
    shape: Shape = ()
    strides: Shape = ()
    axis, has_ellipsis = 0, False
    for item in items:
        if (kind := type(item)) in _INTEGERS:
            if axis == rank or not -(n := extents[axis]) <= item < n:
                return None
            start += (item if kind is int else int(item)) % n * steps[axis]
            axis += 1
        elif kind is slice and axis < rank:
            first, stop, step = item.indices(extents[axis])
            if (n := stop - first if step == 1 else len(range(first, stop, step))) > 0:
                start += first * steps[axis]
            shape += (n if n > 0 else 0,)
            strides += (steps[axis] * step if n > 1 else steps[axis],)
            axis += 1
        elif item is None:
            shape, strides = (*shape, 1), (*strides, 0)
        elif item is ... and not has_ellipsis and (left := rank + 1 - sum([x is not None for x in items])) >= 0:
            shape, strides = shape + extents[axis : axis + left], strides + steps[axis : axis + left]
            axis, has_ellipsis = axis + left, True
        else:
            return None
    if axis == rank:
        return shape if shape or has_ellipsis else None, strides, start
    return shape + extents[axis:], strides + steps[axis:], start


def is_numpys(key: Any) -> bool:
    """Whether a key holds nothing but what NumPy takes as it is."""
    return all([type(x) in _KEYS for x in (key if type(key) is tuple else (key,))])


def parse(key: Any, shape: Shape) -> Index:
    items = [_item(item) for item in (key if isinstance(key, tuple) and type(key) is not View else (key,))]
    used = sum(axes_used(item) for item in items)
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {used} were indexed")
    advanced = any(isinstance(item, (np.ndarray, View)) for item in items)
    basic: list[int | range | None] = []
    arrays: dict[int, Any] = {}
    axis = 0
    for item in items if ellipses else [*items, ...]:
        taken = len(shape) - used if item is ... else axes_used(item)
        extents = shape[axis : axis + taken]
        if item is None:
            basic.append(None)
        elif item is ...:
            basic += map(range, extents)
        elif isinstance(item, slice):
            basic.append(range(*item.indices(shape[axis])))
        elif not advanced:
            basic.append(int(in_bounds(item, axis, shape[axis])))
        elif type(item) is View:
            arrays[len(basic)] = _checked(item, axis, shape[axis])
            basic.append(range(shape[axis]))
        elif np.asarray(item).dtype == bool:
            if item.shape != extents:
                raise IndexError(f"boolean index of shape {item.shape} does not match the axes it indexes, {extents}")
            arrays |= dict(enumerate(np.atleast_1d(item).nonzero(), len(basic)))
            basic += list(map(range, extents)) or [None]
        else:
            arrays[len(basic)] = in_bounds(np.asarray(item, np.int64), axis, shape[axis])
            basic.append(range(shape[axis]))
        axis += taken
    places = [i for i, item in enumerate(items) if isinstance(item, (int, np.ndarray, View))]
    position = min(arrays) if arrays and places[-1] - places[0] == len(places) - 1 else 0
    try:
        if len(arrays) > 1:
            common = broadcast(**{str(axis): array.shape for axis, array in arrays.items()})
            arrays = {
                axis: x.broadcast_to(common) if type(x) is View else np.broadcast_to(x, common)
                for axis, x in arrays.items()
            }
    except ValueError:
        shapes = " ".join(str(array.shape) for array in arrays.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    is_element = not ellipses and all(
        type(x) is int or (i in arrays and not arrays[i].shape) for i, x in enumerate(basic)
    )
    return Index(basic, arrays, position, is_element)


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if type(item) is View:
        if item.dtype.kind not in "iu":
            raise Untraceable(
                "indexing by a traced mask, since the result's shape would depend on values (use np.where)"
            )
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return operator.index(item)
    array = np.asarray(item)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer, slice, '...', None, or integer or boolean array; got {item!r}")
    return int(array) if array.ndim == 0 and array.dtype != bool else array


def _checked(indices: View, axis: int, extent: int) -> View:
    """Counted from the start. Those that are out of bounds raise, and meanwhile read inside."""
    job, size, index = Job.on("index", [indices]), e.variable("extent", I64), e.variable("x", indices.dtype).to(I64)
    given = plain(indices).then(index, {"extent": View.of(extent, I64)})
    if graph.can_read(indices):
        graph.on_host(_all_within, indices, axis, extent, remembers=False)
    else:
        error = IndexError(f"an index is out of bounds for axis {axis} with size {extent}")
        job.require(given.then((index < -size) | ~(index < size)), error)
    return job.compute(given.then(e.clamp(e.select(index < 0, index + size, index), 0, size - 1)))


def _all_within(indices: Array, axis: int, extent: int) -> tuple[()]:
    in_bounds(indices, axis, extent)
    return ()


def axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def along_axis(shape: Shape, indices: Any, axis: Any) -> tuple[Any, ...]:
    """The key that `np.take_along_axis` and `np.put_along_axis` index with."""
    key: list[Any] = list(np.indices(shape, sparse=True))
    key[axis_of(axis, len(shape))] = indices
    return tuple(key)


def gather(tensor: Tensor, index: Index) -> Tensor:
    """A copy of the chosen codes. Their parameters are chosen with them, so every value is kept."""
    tensor = tensor.indexed(index.basic)
    others = [axis for axis in range(len(tensor.shape)) if axis not in index.arrays]
    picked = next(iter(index.arrays.values())).shape

    def placed(middle: Shape, rest: list[int]) -> Shape:
        return (*rest[: index.position], *middle, *rest[index.position :])

    def taken(view: View, blocks: dict[int, int]) -> View:
        """Along each of those axes, so many neighbouring codes have one element of the view."""
        ones = (1,) * len(picked)
        rest = (
            placed(ones, [view.shape[axis] for axis in others]),
            placed(ones, [view.strides[axis] for axis in others]),
        )
        start = _starts(index, view.strides, blocks)
        extents = start.shape if view is not tensor.codes else picked
        start = start.reshape(placed(start.shape, [1] * len(others)))
        shape = placed(extents, [view.shape[axis] for axis in others])
        # NumPy lays the picked axes outermost in memory, which decides whether a reshape is a view.
        middle = range(index.position, index.position + len(picked))
        order = (
            (*middle, *(axis for axis in range(len(shape)) if axis not in middle)) if tensor.format.is_plain else None
        )
        return planned(_gathered, Tensor.plain(view._replace(shape=(), strides=())), start, rest, shape, order)

    codes, grid = taken(tensor.codes, dict.fromkeys(index.arrays, 1)), tensor.grid
    if grid.blocks and 0 in picked:  # nothing is picked, perhaps from nothing
        grid = grid.changed(lambda view: View.of(1, view.dtype), ())
    elif grid.blocks:
        varying = {axis: grid.blocks[axis] for axis in index.arrays if axis in tensor.varying}
        views = [taken(view, varying) for view in grid.parameters.values()]
        moves = [int(bool(varying) and (n > 1 or m == 1)) for n, m in zip(views[0].shape[index.position :], picked)]
        grid = grid.changed(lambda _: views.pop(0), placed(tuple(moves), [grid.blocks[axis] for axis in others]))
    return Tensor(codes, grid)


def _starts(index: Index, strides: Shape, blocks: dict[int, int]) -> View:
    """How far each pick lies from a view's start. Along axes on which that does not change, the result has length 1."""
    known, traced = np.zeros((1,) * next(iter(index.arrays.values())).ndim, np.int64), {}
    for axis, block in blocks.items():
        if type(array := index.arrays[axis]) is View:
            traced[axis] = array.distinct()
        else:
            array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            known = known + (array // block if block > 1 else array) * strides[axis]
    found = plain(View.of(known, I64))
    for axis, view in traced.items():
        at, stride, size = (e.variable(f"{name}{axis}", I64) for name in ("index", "stride", "block"))
        inputs = {
            f"index{axis}": view,
            f"stride{axis}": View.of(strides[axis], I64),
            f"block{axis}": View.of(blocks[axis], I64),
        }
        found = found.then(found.expr + (e.quotient(at, size) if blocks[axis] > 1 else at) * stride, inputs)
        found = found._replace(shape=np.broadcast_shapes(found.shape, view.shape))
    return Job.on("index", traced.values()).compute(found) if traced else found.inputs["x"]


def _gathered(table: Tensor, start: View, rest: tuple[Shape, Shape], shape: Shape, order: Shape | None) -> View:
    codes = table.codes
    expr = e.lookup("table", codes.dtype, e.variable("start", I64) + e.variable("rest", I64))
    inputs = {"start": start, "rest": View.counting(*rest), "table": codes}
    return Job.on("gather", [table], math.prod(shape)).compute(Formula(expr, inputs, shape, order=order), codes.dtype)


def scatter(codes: View, index: Index, chosen: View) -> None:
    """The opposite of `gather`, for the view after `index.basic`. The last of equal indices wins."""
    picked = next(iter(index.arrays.values())).ndim
    others = [axis for axis in range(codes.ndim) if axis not in index.arrays]
    middle = range(index.position, index.position + picked)
    chosen = chosen.broadcast_to(index.result_shape(codes.shape))
    chosen = chosen.transposed([*middle, *(axis for axis in range(chosen.ndim) if axis not in middle)])
    if chosen.size and not is_packed(codes.dtype) and not _devices.leaves_to_numpy(codes):
        start = _starts(index, codes.strides, dict.fromkeys(index.arrays, 1)).broadcast_to(chosen.shape[:picked])
        wins = _last_of_each(start.read()) if any(chosen.strides[:picked]) else np.True_
        rest = (*[0] * picked, *(codes.strides[axis] for axis in others))
        given = [
            view.indexed([*map(range, view.shape), *[None] * len(others)])
            for view in (start, View.borrow(np.asarray(wins)))
        ]
        target = Tensor.plain(codes._replace(shape=(), strides=()))
        writing.whole(codes.buffer, lambda: planned(_scattered, target, chosen, *given, rest))
        return
    source = chosen.read()
    write = functools.partial(codes.transposed([*index.arrays, *others]).write, source, tuple(index.arrays.values()))
    tracing.timed(
        "scatter", "numpy", "reference", lambda: writing.whole(codes.buffer, write, not is_packed(codes.dtype))
    )


def _last_of_each(positions: Array) -> Array:
    """Marks those that no later one equals."""
    flat, order = positions.reshape(-1) - positions.min(), np.arange(positions.size)
    if (span := int(flat.max()) + 1) > 16 * flat.size:
        span, flat = flat.size, np.unique(flat, return_inverse=True)[1]
    latest = np.empty(span, np.intp)
    latest[flat] = order
    return (latest[flat] == order).reshape(positions.shape)


def _scattered(target: Tensor, chosen: View, start: View, wins: View, rest: Shape) -> View:
    at, codes = e.variable("start", I64) + e.variable("rest", I64), plain(chosen)
    inputs = {"start": start, "rest": View.counting(chosen.shape, rest), "wins": wins}
    stored = codes.then(e.placed(codes.expr, at, e.variable("wins", BOOL)), inputs)
    out = target.codes.broadcast_to(chosen.shape)
    Job.on("scatter", [target, chosen], out=Tensor.plain(out)).map(
        "scatter", Elementwise((stored.expr,), (out,), stored.inputs)
    )
    return target.codes
