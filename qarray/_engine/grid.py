"""The one parameter layout: scale and offset at the array's rank, with a block extent per axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._base import checks
from .._base.checks import Array, Shape
from .._formats.integers import GridForm
from .._formats.qtype import QType
from .._formats.table import STORAGES, Storage
from .._ir.expr import F32
from .._ir.view import View


class Grid(NamedTuple):
    """The parameters of an array. They are never written, so arrays and views share them freely.

    `blocks[axis]` neighbouring codes share a scale, or all of them if it is 0. With one scale in all, `blocks` is
    empty and the views are 0-d. `offset` has the scale's shape, or is None where every offset is known to be zero.
    """

    storage: Storage
    scale: View
    offset: View | None
    blocks: Shape = ()

    @staticmethod
    def of(storage: Storage, scale: Array, offset: Array | int = 0, blocks: Shape = ()) -> Grid:
        if not any(blocks):
            scale, offset, blocks = np.reshape(scale, ()), np.reshape(offset, ()), ()
        offset = np.asarray(offset)
        if not offset.any():
            return Grid(storage, View.of(scale, F32), None, blocks)
        if offset.size > 1 and (offset == offset.flat[0]).all():
            offset = offset.flat[0]
        return Grid(storage, View.of(scale, F32), View.of(offset, storage.unpacked).broadcast_to(scale.shape), blocks)

    def form(self, name: str) -> GridForm:
        return GridForm(name, self.storage, self.offset is not None)

    def inputs(self, name: str, shape: Shape) -> dict[str, View]:
        """The views behind the variables of `form(name)`, for an array of `shape`."""
        inputs = {f"{name}_scale": self.spread(self.scale, shape)}
        if self.offset is not None:
            inputs[f"{name}_offset"] = self.spread(self.offset, shape)
        return inputs

    def spread(self, parameter: View, shape: Shape) -> View:
        if not self.blocks or max(self.blocks) == 1:
            return parameter
        spread = tuple(n if block else 1 for n, block in zip(shape, self.blocks))
        return parameter.spread(tuple(block or 1 for block in self.blocks), spread)

    def changed(self, change: Callable[[View], View], blocks: Shape) -> Grid:
        """The same change made to scale and offset."""
        scale, offset = change(self.scale), self.offset and change(self.offset)
        if not any(blocks):
            return Grid(self.storage, scale.reshape(()), offset and offset.reshape(()))
        return Grid(self.storage, scale, offset, blocks)

    def transposed(self, order: Sequence[int]) -> Grid:
        if not self.blocks:
            return self
        return self.changed(lambda view: view.transposed(order), tuple(self.blocks[axis] for axis in order))

    def offsets(self) -> Array:
        return np.zeros((), np.int32) if self.offset is None else self.offset.read().astype(np.int32)

    def equals(self, other: Grid) -> bool:
        if self is other:
            return True
        if self.storage is not other.storage or self.blocks != other.blocks or self.scale.shape != other.scale.shape:
            return False
        return bool((self.scale.read() == other.scale.read()).all() and (self.offsets() == other.offsets()).all())

    @property
    def nbytes(self) -> int:
        """Of the parameter arrays. A single number is part of the array's description, like its shape."""
        views = (view for view in (self.scale, self.offset) if view is not None and any(view.strides))
        return sum(view.nbytes for view in views)

    def qtype(self, shape: Shape) -> QType:
        """In ONNX's terms. Parameters that vary along several axes are blocks along one more."""
        scale, offset = self.scale.read(), self.offsets()
        varying = [axis for axis, block in enumerate(self.blocks) if block]
        if not varying:
            return QType(self.storage.name, scale, offset)
        if len(varying) == 1 and max(self.blocks) == 1:
            return QType(self.storage.name, scale.reshape(-1), offset.reshape(-1), axis=varying[0])
        sizes = [block or max(n, 1) for block, n in zip(self.blocks, shape)]
        axis = max(range(len(shape)), key=lambda axis: (self.blocks[axis] > 1, sizes[axis], axis))
        full = tuple(-(-n // sizes[axis]) if i == axis else n for i, n in enumerate(shape))
        scale, offset = np.broadcast_to(scale, full), np.broadcast_to(offset, full)
        return QType(self.storage.name, scale, offset, axis=axis, block_size=sizes[axis])


class Fit(NamedTuple):
    """A grid that is still to be fitted to data."""

    storage: Storage
    symmetric: bool
    blocks: Shape = ()

    @staticmethod
    def usual(storage: Storage, blocks: Shape = ()) -> Fit:
        return Fit(storage, storage.signed, blocks if any(blocks) else ())

    def transposed(self, order: Sequence[int]) -> Fit:
        return self._replace(blocks=self.blocks and tuple(self.blocks[axis] for axis in order))


def parameter_shape(blocks: Shape, shape: Shape) -> Shape:
    return tuple(-(-n // block) if block else 1 for n, block in zip(shape, blocks))


def per_axis(axis: int, ndim: int) -> Shape:
    return tuple(int(i == axis % ndim) for i in range(ndim))


def blocks_of(axis: int | None, block_size: int | None, ndim: int) -> Shape:
    """From ONNX's terms."""
    if axis is None:
        return ()
    blocks = per_axis(checks.axis_of(axis, ndim), ndim)
    return blocks if block_size is None else tuple(block_size if here else 1 for here in blocks)


def resolve(qtype: QType, shape: Shape) -> Grid | Fit:
    """What `qtype` means for an array of `shape`."""
    storage = STORAGES[qtype.storage]
    blocks = blocks_of(qtype.axis, qtype.block_size, len(shape))
    if qtype.scale is None:
        return Fit(storage, bool(qtype.symmetric), blocks)
    layout = parameter_shape(blocks, shape)
    if blocks:
        expected = layout if qtype.block_size else (shape[blocks.index(1)],)
        if qtype.scale.shape != expected:
            cut = f"axis={qtype.axis}" + (f" and block_size={qtype.block_size}" if qtype.block_size else "")
            raise ValueError(f"with {cut}, shape {shape} needs a scale of shape {expected}; got {qtype.scale.shape}")
    return Grid.of(storage, qtype.scale.reshape(layout), qtype.offset.reshape(layout), blocks)
