"""The one parameter layout: scale, offset and intercept at the array's rank, with a block extent per axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import checks
from .._base.checks import Array, Shape
from .._base.lru import token
from .._formats import scales
from .._formats.format import Format, GridForm
from .._formats.qtype import QType, as_qtype, traits_of
from .._formats.schemes import Scheme
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.expr import F32, DType
from .._ir.view import View
from . import decisions

_ZERO = View.of(0, np.dtype(np.int32))


class Grid(NamedTuple):
    """The parameters of an array. They are shared freely: an elastic array copies its own before it writes them.

    `blocks[axis]` neighbouring codes share a scale, or all of them if it is 0. With one scale in all, `blocks` is
    empty and the views are 0-d. `offset` has the scale's shape, or is None where every offset is known to be zero.
    So has `intercept`, which is None unless the format has one. It and the scale may have a narrow element type.
    """

    storage: Format
    scale: View
    offset: View | None
    blocks: Shape = ()
    intercept: View | None = None

    @staticmethod
    def of(
        storage: Format,
        scale: Array,
        offset: Array | int = 0,
        blocks: Shape = (),
        intercept: Any = 0,
        scale_type: DType = F32,
    ) -> Grid:
        """Intercepts are stored as the scales are, if that keeps them."""

        def shared(numbers: Any, dtype: DType) -> View:
            numbers = np.asarray(numbers)
            is_one = numbers.size > 1 and (numbers == numbers.flat[0]).all()
            return View.of(numbers.flat[0] if is_one else numbers, dtype).broadcast_to(scale.shape)

        offsets = shared(offset, storage.unpacked) if np.any(offset) else None
        intercepts = None
        if storage.has_intercept:
            intercepts = shared(intercept, scale_type if scales.holds(intercept, scale_type) else F32)
        return Grid(storage, View.of(scale, scale_type), offsets, blocks, intercepts)

    @staticmethod
    @functools.cache
    def unit(storage: Format) -> Grid:
        """The one grid of a format that has no parameters."""
        return Grid(storage, View.of(1, F32), None)

    @property
    def parameters(self) -> dict[str, View]:
        """Those that it has, by the names of their fields, in the order of its buffers."""
        found = {"scale": self.scale, "offset": self.offset, "intercept": self.intercept}
        return {} if self.storage.is_float else {name: view for name, view in found.items() if view is not None}

    def with_parameters(self, views: Iterable[View]) -> Grid:
        return self._replace(**dict(zip(self.parameters, views)))  # type: ignore[arg-type]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        storage, scale, offset, _, intercept = self
        found = () if storage.is_float else (scale[0],) if offset is None else (scale[0], offset[0])
        return found if intercept is None else (*found, intercept[0])

    @property
    def layout(self) -> tuple[Any, ...]:
        """All but the buffers."""
        storage, scale, offset, blocks, intercept = self
        return storage, scale[1:], offset and offset[1:], blocks, intercept and intercept[1:]

    def with_buffers(self, buffers: Iterator[Buffer]) -> Grid:
        storage, scale, offset, blocks, intercept = self
        if storage.is_float:
            return self
        scale, offset = scale.with_buffers(buffers), offset and offset.with_buffers(buffers)
        return tuple.__new__(Grid, (storage, scale, offset, blocks, intercept and intercept.with_buffers(buffers)))

    def form(self, name: str) -> GridForm:
        return GridForm(name, self.storage, self.offset is not None)

    def inputs(self, name: str, shape: Shape) -> dict[str, View]:
        """The views behind the variables of `form(name)`, for an array of `shape`."""
        return {f"{name}_{field}": self.spread(view, shape) for field, view in self.parameters.items()}

    def spread(self, parameter: View, shape: Shape) -> View:
        if not self.blocks or max(self.blocks) == 1:
            return parameter
        spread = tuple(n if block else 1 for n, block in zip(shape, self.blocks))
        return parameter.spread(tuple(block or 1 for block in self.blocks), spread)

    def recomputed(self, function: Callable[..., tuple[Array]], blocks: Shape, *args: Any) -> Grid:
        """Each parameter rearranged by that host call, and stored as it was."""
        return self.changed(lambda view: graph.on_host(decisions.stored, function, view.dtype, view, *args)[0], blocks)

    def changed(self, change: Callable[[View], View], blocks: Shape) -> Grid:
        """The same change made to each parameter."""
        if self.storage.is_float:
            return self
        views = [change(view) for view in self.parameters.values()]
        if not any(blocks):
            views, blocks = [view.reshape(()) for view in views], ()
        return self.with_parameters(views)._replace(blocks=blocks)

    def transposed(self, order: Sequence[int]) -> Grid:
        if not self.blocks:
            return self
        return self.changed(lambda view: view.transposed(order), tuple(self.blocks[axis] for axis in order))

    def equals(self, *others: Grid) -> bool:
        """Whether each code stands for the same value in all."""
        pairs = []
        for other in (other for other in others if other != self):
            if (self.storage, self.blocks, self.scale.shape) != (other.storage, other.blocks, other.scale.shape):
                return False
            pairs += [self.scale, other.scale, self.offset or _ZERO, other.offset or _ZERO]
            pairs += filter(None, [self.intercept, other.intercept])
        return not pairs or (graph.can_read(*pairs) and graph.on_host(decisions.are_equal, *pairs)[0])

    @property
    def nbytes(self) -> int:
        """Of the parameter arrays. A single number is part of the array's description, like its shape."""
        return sum(view.nbytes for view in self.parameters.values() if any(view.strides))

    def in_onnx_terms(self, shape: Shape) -> tuple[int | None, int | None, Shape]:
        """The axis, the block size, and the shape to which the parameters are broadcast for those.

        Parameters that vary along several axes are blocks along one more.
        """
        if sum(self.blocks) <= 1:
            return self.blocks.index(1) if any(self.blocks) else None, None, self.scale.shape
        sizes = [block or max(n, 1) for block, n in zip(self.blocks, shape)]
        axis = max(range(len(shape)), key=lambda axis: (self.blocks[axis] > 1, sizes[axis], axis))
        return axis, sizes[axis], tuple(-(-n // sizes[axis]) if i == axis else n for i, n in enumerate(shape))

    def qtype(self, shape: Shape) -> QType:
        axis, block_size, layout = self.in_onnx_terms(shape)
        arrays: dict[str, Any] = {name: x.read() for name, x in ({"scale": self.scale} | self.parameters).items()}
        if axis is not None:
            arrays = {name: np.broadcast_to(x, layout) if block_size else x.reshape(-1) for name, x in arrays.items()}
        traits = traits_of(self.storage, self.scale.dtype)
        return QType(self.storage.name, axis=axis, block_size=block_size, **arrays, **traits)


class Fit(NamedTuple):
    """A grid that is still to be fitted to data."""

    storage: Format
    symmetric: bool
    blocks: Shape = ()
    scales: DType = F32
    scheme: Scheme | None = None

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
        if qtype.scale is None or qtype._storage.is_float:
            return qtype
        parameters = Grid.of(qtype._storage, np.asarray(qtype.scale), qtype.offset, (), qtype.intercept, qtype._scales)
        qtype._named = NamedGrid(parameters, qtype.axis, qtype.block_size)
    return qtype._named


def resolve(qtype: Wanted, shape: Shape) -> Grid | Fit:
    """What `qtype` means for an array of `shape`."""
    qtype = wanted(qtype) if isinstance(qtype, QType) else qtype
    blocks = blocks_of(qtype.axis, qtype.block_size, len(shape))
    if isinstance(qtype, QType):
        if (storage := qtype._storage).is_float:
            return Grid.unit(storage)
        if qtype._scheme and not qtype._scheme.block:
            blocks = tuple(1 - block for block in blocks) if len(shape) > 1 else ()
        return Fit(storage, bool(qtype.symmetric), blocks, qtype._scales, qtype._scheme)
    layout, given = parameter_shape(blocks, shape), qtype.grid.scale.shape
    if not blocks:
        return qtype.grid
    if given != (expected := layout if qtype.block_size else (shape[blocks.index(1)],)):
        cut = f"axis={qtype.axis}" + (f" and block_size={qtype.block_size}" if qtype.block_size else "")
        raise ValueError(f"with {cut}, shape {shape} needs a scale of shape {expected}; got {given}")
    return qtype.grid.changed(lambda view: view.reshape(layout), blocks)


def usual(storage: Format, blocks: Shape = ()) -> Grid | Fit:
    """Where a result in that format goes if the caller names no grid."""
    if storage.is_float:
        return Grid.unit(storage)
    return Fit(storage, storage.is_symmetric, blocks if any(blocks) else ())
