"""NumPy's indexing, basic and advanced, for tensors."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from .._base import tracing
from .._base.checks import Array, Shape, axis_of, broadcast, in_bounds
from .._ir import expr as e
from .._ir import writing
from .._ir.elements import is_packed
from .._ir.expr import I64
from .._ir.view import View
from .job import Formula, Job
from .planning import planned
from .tensor import Tensor


class Index(NamedTuple):
    """`basic` is applied first. `arrays` then pick along the axes of that view, and their axes land at `position`."""

    basic: list[int | range | None]
    arrays: dict[int, Array]
    position: int
    is_element: bool

    def result_shape(self, view: Shape) -> Shape:
        rest = [n for axis, n in enumerate(view) if axis not in self.arrays]
        picked = next((array.shape for array in self.arrays.values()), ())
        return (*rest[: self.position], *picked, *rest[self.position :])


def parse(key: Any, shape: Shape) -> Index:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(axes_used(item) for item in items)
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {used} were indexed")
    advanced = any(isinstance(item, np.ndarray) for item in items)
    basic: list[int | range | None] = []
    arrays: dict[int, Array] = {}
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
        elif np.asarray(item).dtype == bool:
            if item.shape != extents:
                raise IndexError(f"boolean index of shape {item.shape} does not match the axes it indexes, {extents}")
            arrays |= dict(enumerate(np.atleast_1d(item).nonzero(), len(basic)))
            basic += list(map(range, extents)) or [None]
        else:
            arrays[len(basic)] = in_bounds(np.asarray(item, np.int64), axis, shape[axis])
            basic.append(range(shape[axis]))
        axis += taken
    places = [i for i, item in enumerate(items) if isinstance(item, (int, np.ndarray))]
    position = min(arrays) if arrays and places[-1] - places[0] == len(places) - 1 else 0
    try:
        if len(arrays) > 1:
            common = broadcast(**{str(axis): array.shape for axis, array in arrays.items()})
            arrays = {axis: np.broadcast_to(array, common) for axis, array in arrays.items()}
    except ValueError:
        shapes = " ".join(str(array.shape) for array in arrays.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    return Index(basic, arrays, position, not ellipses and all(isinstance(item, int) for item in basic))


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return operator.index(item)
    array = np.asarray(item)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer, slice, '...', None, or integer or boolean array; got {item!r}")
    return int(array) if array.ndim == 0 and array.dtype != bool else array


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

    codes, ones = tensor.codes, (1,) * len(picked)
    shape = index.result_shape(codes.shape)
    starts = sum(array * codes.strides[axis] for axis, array in index.arrays.items())
    rest = placed(ones, [codes.shape[axis] for axis in others]), placed(ones, [codes.strides[axis] for axis in others])
    start = View.of(np.reshape(starts, placed(picked, [1] * len(others))), I64)
    table = Tensor.plain(codes._replace(shape=(), strides=()))

    grid = tensor.grid
    if grid.blocks:
        varies = any(axis in tensor.varying for axis in index.arrays)
        owners = [array // grid.blocks[axis] if axis in tensor.varying else 0 for axis, array in index.arrays.items()]

        def chosen(view: View) -> View:
            moved = view.read().transpose(*index.arrays, *others)
            if not math.prod(picked):  # nothing is picked, perhaps from nothing
                moved = np.ones((1,) * len(owners) + moved.shape[len(owners) :], moved.dtype)
            taken = moved[tuple(owners)] if varies else moved[(0,) * len(owners)][(None,) * len(picked)]
            places = range(index.position, index.position + len(picked))
            return View.of(np.moveaxis(taken, range(len(picked)), places), view.dtype)

        grid = grid.changed(chosen, placed((int(varies),) * len(picked), [grid.blocks[axis] for axis in others]))
    return Tensor(planned(_gathered, table, start, rest, shape), grid)


def _gathered(table: Tensor, start: View, rest: tuple[Shape, Shape], shape: Shape) -> View:
    codes = table.codes
    expr = e.lookup("table", codes.dtype, e.variable("start", I64) + e.variable("rest", I64))
    inputs = {"start": start, "rest": View.counting(*rest), "table": codes}
    return Job.on("gather", [table], math.prod(shape)).compute(Formula(expr, inputs, shape), codes.dtype)


def scatter(codes: View, index: Index, chosen: View) -> None:
    """The opposite of `gather`, for the view after `index.basic`. On the host, where the last of equal indices wins."""
    picked = next(iter(index.arrays.values())).ndim
    source = np.moveaxis(chosen.read(), range(index.position, index.position + picked), range(picked))
    others = [axis for axis in range(codes.ndim) if axis not in index.arrays]
    written(codes.transposed([*index.arrays, *others]), tuple(index.arrays.values()), source)


def written(codes: View, where: Any, source: Array) -> None:
    write = functools.partial(codes.write, source, where)
    tracing.timed(
        "scatter", "numpy", "reference", lambda: writing.whole(codes.buffer, write, not is_packed(codes.dtype))
    )
