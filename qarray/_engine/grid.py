"""The one parameter layout: scale and offset at the array's rank, with a block extent per axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import checks
from .._base.checks import Array, Shape
from .._base.lru import token
from .._formats.format import Format, GridForm
from .._formats.qtype import QType, as_qtype
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.expr import F32
from .._ir.view import View
from . import decisions

_ZERO = View.of(0, np.dtype(np.int32))


class Grid(NamedTuple):
    """The parameters of an array. They are never written, so arrays and views share them freely.

    `blocks[axis]` neighbouring codes share a scale, or all of them if it is 0. With one scale in all, `blocks` is
    empty and the views are 0-d. `offset` has the scale's shape, or is None where every offset is known to be zero.
    """

    storage: Format
    scale: View
    offset: View | None
    blocks: Shape = ()

    @staticmethod
    def of(storage: Format, scale: Array, offset: Array | int = 0, blocks: Shape = ()) -> Grid:
        offset = np.asarray(offset)
        if not offset.any():
            return Grid(storage, View.of(scale, F32), None, blocks)
        if offset.size > 1 and (offset == offset.flat[0]).all():
            offset = offset.flat[0]
        return Grid(storage, View.of(scale, F32), View.of(offset, storage.unpacked).broadcast_to(scale.shape), blocks)

    @staticmethod
    @functools.cache
    def unit(storage: Format) -> Grid:
        """The one grid of a format that has no parameters."""
        return Grid(storage, View.of(1, F32), None)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        storage, scale, offset, _ = self
        return () if not storage.is_affine else (scale[0],) if offset is None else (scale[0], offset[0])

    @property
    def layout(self) -> tuple[Any, ...]:
        """All but the buffers."""
        return self.storage, self.scale[1:], self.offset and self.offset[1:], self.blocks

    def with_buffers(self, buffers: Iterator[Buffer]) -> Grid:
        storage, scale, offset, blocks = self
        if not storage.is_affine:
            return self
        return tuple.__new__(
            Grid, (storage, scale.with_buffers(buffers), offset and offset.with_buffers(buffers), blocks)
        )

    def form(self, name: str) -> GridForm:
        return GridForm(name, self.storage, self.offset is not None)

    def inputs(self, name: str, shape: Shape) -> dict[str, View]:
        """The views behind the variables of `form(name)`, for an array of `shape`."""
        inputs = {f"{name}_scale": self.spread(self.scale, shape)} if self.storage.is_affine else {}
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
        if not self.storage.is_affine:
            return self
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

    def equals(self, *others: Grid) -> bool:
        pairs = []
        for other in (other for other in others if other != self):
            if (self.storage, self.blocks, self.scale.shape) != (other.storage, other.blocks, other.scale.shape):
                return False
            pairs += [self.scale, other.scale, self.offset or _ZERO, other.offset or _ZERO]
        return not pairs or graph.on_host(decisions.are_equal, *pairs)[0]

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

    storage: Format
    symmetric: bool
    blocks: Shape = ()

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


class NamedGrid:
    """A QType's scale and offset as an operand, so that one plan serves every QType of their layout.

    Until `resolve` lays it out for an array, the views of `grid` have the QType's own shapes.
    """

    __slots__ = ("axis", "block_size", "buffers", "grid", "signature")

    def __init__(self, parameters: Grid, axis: int | None, block_size: int | None) -> None:
        self.grid, self.axis, self.block_size, self.buffers = parameters, axis, block_size, parameters.buffers
        self.signature: object = None

    def sign(self) -> object:
        self.signature = token(self.grid.layout, self.axis, self.block_size)
        return self.signature

    def with_buffers(self, buffers: Iterator[Buffer]) -> NamedGrid:
        return NamedGrid(self.grid.with_buffers(buffers), self.axis, self.block_size)


# A `qtype` argument, as planning takes it.
Wanted = NamedGrid | QType


def wanted(value: Any) -> Wanted:
    qtype = value if type(value) is QType else as_qtype(value)
    if qtype._named is None:
        if qtype.scale is None or not qtype._storage.is_affine:
            return qtype
        parameters = Grid.of(qtype._storage, np.asarray(qtype.scale), qtype.offset)
        qtype._named = NamedGrid(parameters, qtype.axis, qtype.block_size)
    return qtype._named


def resolve(qtype: Wanted, shape: Shape) -> Grid | Fit:
    """What `qtype` means for an array of `shape`."""
    qtype = wanted(qtype) if isinstance(qtype, QType) else qtype
    blocks = blocks_of(qtype.axis, qtype.block_size, len(shape))
    if isinstance(qtype, QType):
        storage = qtype._storage
        return Fit(storage, bool(qtype.symmetric), blocks) if storage.is_affine else Grid.unit(storage)
    layout, given = parameter_shape(blocks, shape), qtype.grid.scale.shape
    if not blocks:
        return qtype.grid
    if given != (expected := layout if qtype.block_size else (shape[blocks.index(1)],)):
        cut = f"axis={qtype.axis}" + (f" and block_size={qtype.block_size}" if qtype.block_size else "")
        raise ValueError(f"with {cut}, shape {shape} needs a scale of shape {expected}; got {given}")
    return qtype.grid.changed(lambda view: view.reshape(layout), blocks)


def usual(storage: Format, blocks: Shape = ()) -> Grid | Fit:
    """Where a result in that format goes if the caller names no grid."""
    return Fit(storage, storage.signed, blocks if any(blocks) else ()) if storage.is_affine else Grid.unit(storage)
