"""Reads parts of an array to the host, and no more bytes than lie around those parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._base.checks import Array
from ..._engine.tensor import Tensor
from ..._formats.format import Format
from ..._ir import elements
from ..._ir.view import View

# Elements this close together are fetched by one read.
_PAGE = 1 << 10
# A view that spans no more elements than this is cheap enough to read whole.
_WHOLE = 1 << 20
# A box that spans no more than this is read at once, whatever its gaps.
_NARROW = 1 << 16
_RUNS, _RUN_LENGTH = 256, 64


class Part(NamedTuple):
    """Some codes, with the parameters that broadcast to them."""

    codes: Array
    scale: Array
    offset: Array
    storage: Format
    intercept: Array

    def values(self) -> Array:
        return self.storage.values(self.codes, self.scale, self.offset, self.intercept)

    def limits(self) -> tuple[Array, Array]:
        """The least and greatest values that integer codes could have."""
        first, last = (
            self._replace(codes=np.asarray(end), storage=self.storage.with_flags(missing=None)).values()
            for end in self.storage.ends
        )
        return np.minimum(first, last), np.maximum(first, last)

    def places(self, values: Array) -> Array:
        """Where float64 values lie among the codes; see `Format.places`."""
        return self.storage.places((values - self.intercept) / np.where(self.scale, self.scale, 1) + self.offset)


def box_of(tensor: Tensor, box: Sequence[range]) -> Part:
    """A rising, non-empty range of each axis."""

    def parameter(view: View) -> Array:
        blocks = tensor.grid.blocks
        spans = [range(r[0] // block, r[-1] // block + 1) if block else range(1) for r, block in zip(box, blocks)]
        array = read_sparingly(view.indexed([r if block == 1 else span for r, block, span in zip(box, blocks, spans)]))
        for axis, (r, block) in enumerate(zip(box, blocks)):
            if block > 1:
                array = array.take(np.arange(r.start, r.stop, r.step) // block - r.start // block, axis)
        return array

    return _part(tensor, read_sparingly(tensor.codes.indexed(box)), parameter)


def points_of(tensor: Tensor, index: Sequence[Array]) -> Part:
    """The elements at one index array per axis."""
    owners = [i // block if block else np.zeros_like(i) for i, block in zip(index, tensor.grid.blocks)]
    return _part(tensor, _picked(tensor.codes, index), lambda view: _picked(view, owners))


def is_small(view: View) -> bool:
    return view.size == 0 or max(_span(view), view.size) <= _WHOLE


def sample(view: View) -> Array:
    """All the elements if that is cheap, or else short runs from random places, the same at every call. 1-D."""
    return (view.read() if is_small(view) else _picked(view, sample_index(view))).reshape(-1)


def sample_of(tensor: Tensor) -> Part:
    """The codes that `sample` gives, with their parameters. The tensor is not empty."""
    if is_small(tensor.codes):
        return box_of(tensor, tuple(map(range, tensor.shape)))
    return points_of(tensor, sample_index(tensor.codes))


def sample_index(view: View, runs: int = _RUNS) -> list[Array]:
    """Runs follow the axis whose elements are nearest in memory, and wrap, so that every element is as likely."""
    if view.size <= runs:
        return list(np.indices(view.shape, sparse=True))
    along = min(range(view.ndim), key=lambda axis: (view.shape[axis] == 1, abs(view.strides[axis])))
    length = min(_RUN_LENGTH, view.shape[along], view.size // runs, _PAGE // (abs(view.strides[along]) or 1)) or 1
    random = np.random.default_rng(0)
    index = [random.integers(n, size=runs).repeat(length) for n in view.shape]
    index[along] = (index[along] + np.tile(np.arange(length), runs)) % view.shape[along]
    return index


def _span(view: View) -> int:
    low, high = view.extent
    return high - 1 - low


def read_sparingly(view: View) -> Array:
    """`view.read()`, which fetches all that lies between its ends, in parts that leave out the wide gaps."""
    if _span(view) <= max(4 * view.size, _NARROW):
        return view.read()
    axis = max(range(view.ndim), key=lambda axis: (view.shape[axis] > 1, abs(view.strides[axis])))
    n = view.shape[axis]
    return np.concatenate(
        [read_sparingly(view.sliced(axis, 0, n // 2)), read_sparingly(view.sliced(axis, n // 2, n))], axis
    )


def _part(tensor: Tensor, codes: Array, parameter: Callable[[View], Array]) -> Part:
    grid = tensor.grid
    offset = np.zeros((), np.int8) if grid.offset is None else parameter(grid.offset)
    intercept = np.zeros((), np.float32) if grid.intercept is None else parameter(grid.intercept)
    return Part(codes, parameter(grid.scale), offset, grid.storage, intercept)


def _picked(view: View, index: Sequence[Array]) -> Array:
    positions = np.asarray(sum((i * stride for i, stride in zip(index, view.strides)), np.int64(view.start)))
    wanted, places = np.unique(positions.reshape(-1), return_inverse=True)
    found = [np.empty(0, elements.on_host(view.dtype))]
    for near in np.split(wanted, np.flatnonzero(np.diff(wanted // _PAGE)) + 1) if wanted.size else ():
        stretch = View(view.buffer, view.dtype, (int(near[-1] - near[0]) + 1,), (1,), int(near[0]))
        found.append(stretch.read()[near - near[0]])
    return np.concatenate(found)[places].reshape(positions.shape)
