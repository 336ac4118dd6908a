"""Tensor: codes with their grid. Views treat both alike, so parameters follow their codes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base.checks import Shape
from .._formats import floats
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.view import Key, View, matched_axes
from . import decisions
from .grid import Grid, parameter_shape

# These skip the constructors' Python code.
_view, _new = functools.partial(tuple.__new__, View), object.__new__


class Signature:
    """Stands for a layout, and hashes faster."""

    __slots__ = ("layout",)

    def __init__(self, *layout: Any) -> None:
        self.layout = layout


_signature = functools.lru_cache(maxsize=1 << 14)(Signature)


@functools.lru_cache(maxsize=1 << 12)
def _signature_under(signature: Signature, shape: Shape, strides: Shape) -> Signature:
    """Of another view of the same codes, which have one scale."""
    return _signature(signature.layout[0], shape, strides, *signature.layout[3:])


class Tensor:
    """Never changed. Tensors of one `signature` differ only in their `buffers` and in where their codes start."""

    __slots__ = ("buffers", "codes", "format", "grid", "signature")

    def __init__(self, codes: View, grid: Grid, signature: Signature | None = None) -> None:
        self.codes, self.grid, self.format, self.signature = codes, grid, grid.storage, signature
        self.buffers = (codes[0], *grid.buffers)

    @staticmethod
    def plain(view: View) -> Tensor:
        """An ndarray's elements, or a result that is to become one."""
        return Tensor(view, *_plain(view[1:4], view[5]))

    @property
    def layout(self) -> tuple[Any, ...]:
        """All but the buffers."""
        return self.codes[1:], self.grid.layout

    def sign(self) -> Signature:
        self.signature = _signature(*self.codes[1:4], self.codes[5], self.grid.layout)
        return self.signature

    def with_buffers(self, buffers: Iterator[Buffer]) -> Tensor:
        return Tensor(self.codes.with_buffers(buffers), self.grid.with_buffers(buffers), self.signature)

    @property
    def parameters(self) -> tuple[View | int, ...]:
        """The scale, the offset and the intercept, which broadcast to the codes."""
        grid = self.grid
        return tuple(grid.spread(view, self.shape) if view else 0 for view in (grid.scale, grid.offset, grid.intercept))

    @property
    def views(self) -> list[View]:
        """In the order of its buffers."""
        return [self.codes, *self.grid.parameters.values()]

    def with_views(self, views: Sequence[View]) -> Tensor:
        return Tensor(views[0], self.grid.with_parameters(views[1:]))

    def without(self, intercept: bool = False, missing: bool = False) -> Tensor:
        """The same codes, with no intercept added to their values, or with none missing."""
        grid = self.grid
        if intercept:
            grid = grid._replace(storage=grid.storage.with_flags(has_intercept=False), intercept=None)
        return Tensor(self.codes, grid._replace(storage=grid.storage.with_flags(missing=None)) if missing else grid)

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def varying(self) -> list[int]:
        """The axes along which the parameters really differ."""
        return [axis for axis, n in enumerate(self.grid.scale.shape) if n > 1]

    def transposed(self, order: Sequence[int]) -> Tensor:
        return Tensor(self.codes.transposed(order), self.grid.transposed(order))

    def broadcast_to(self, shape: Shape) -> Tensor:
        grid, new = self.grid, len(shape) - len(self.shape)
        if grid.blocks:
            kept = (block if n == m else 0 for block, n, m in zip(grid.blocks, self.shape, shape[new:]))
            grid = grid.changed(lambda view: view.reshape((1,) * new + view.shape), (*(0,) * new, *kept))
        return Tensor(self.codes.broadcast_to(shape), grid)

    def indexed(self, key: Key) -> Tensor:
        grid = self.grid
        if not grid.blocks:
            return Tensor(self.codes.indexed(key), grid)
        picks: list[int | range | None] = []
        blocks = []
        old = iter(enumerate(grid.blocks))
        for item in key:
            if item is None:
                picks.append(None)
                blocks.append(0)
                continue
            axis, block = next(old)
            if isinstance(item, int):
                picks.append(item // block if block else 0)
                continue
            if block > 1:
                grid, item, block = _follow_blocks(grid, axis, item, block)
            picks.append(item if block else range(1))
            blocks.append(block)
        return Tensor(self.codes.indexed(key), grid.changed(lambda view: view.indexed(picks), tuple(blocks)))

    def restrided(self, shape: Shape, strides: Shape, start: int) -> Tensor:
        """Another view of codes that have one scale."""
        found, codes = _new(Tensor), self.codes
        found.codes, found.grid = _view((codes[0], codes[1], shape, strides, start, None)), self.grid
        found.format, found.buffers = self.format, self.buffers
        found.signature = _signature_under(self.signature or self.sign(), shape, strides)
        return found

    def sliced(self, axis: int, start: int, stop: int) -> Tensor:
        return self.indexed([range(start, stop) if i == axis else range(n) for i, n in enumerate(self.shape)])

    def unblocked(self, axes: Sequence[int]) -> Tensor:
        """With a scale per index where `axes` had one per block."""
        grid = self.grid
        for axis in axes:
            if grid.blocks and grid.blocks[axis] > 1:
                grid = _taken(grid, axis, range(self.shape[axis]), grid.blocks[axis], 1)
        return Tensor(self.codes, grid)

    def per_index(self, axes: Sequence[int]) -> Tensor:
        """With a scale per index of `axes`, however they had them."""
        grid = self.unblocked(axes).grid
        blocks = tuple(1 if axis in axes else block for axis, block in enumerate(grid.blocks))
        layout = parameter_shape(blocks, self.shape)
        return Tensor(self.codes, grid.changed(lambda view: view.broadcast_to(layout), blocks))

    def grid_under(self, shape: Shape) -> Grid | None:
        """The grid after a reshape, or None if that mixes an axis that has parameters with one that has none."""
        grid = self.grid
        if not grid.blocks:
            return grid
        if 0 in shape:
            return Grid.of(grid.storage, np.ones(()), scale_type=grid.scale.dtype)
        blocks = [0] * len(shape)
        for old, new in matched_axes(self.shape, shape):
            before = [grid.blocks[axis] for axis in old]
            if len(old) == len(new) == 1:
                blocks[new[0]] = before[0]
            elif not any(axis in self.varying for axis in old):
                continue
            elif all(before[:-1]) and max(before[:-1], default=1) == 1 and before[-1]:
                if (after := _split_block(before[-1], self.shape[old[-1]], len(old), [shape[i] for i in new])) is None:
                    return None
                for axis, block in zip(new, after):
                    blocks[axis] = block
            else:
                return None
        layout = parameter_shape(tuple(blocks), shape)
        return grid.changed(
            lambda view: (
                view.try_reshape(layout)
                or graph.on_host(decisions.stored, decisions.reshaped, view.dtype, view, layout)[0]
            ),
            tuple(blocks),
        )


@functools.lru_cache(maxsize=4096)
def _plain(layout: tuple[Any, ...], blocks: Shape | None) -> tuple[Grid, Signature]:
    grid = Grid.unit(floats.plain(layout[0]))
    return grid, _signature(*layout, blocks, grid.layout)


def _split_block(block: int, extent: int, merged: int, extents: list[int]) -> list[int] | None:
    """The blocks of new axes `extents` that hold the same runs of `block` codes, if there are such."""
    if merged > 1 and extent % block:
        return None
    blocks = []
    for position, n in enumerate(reversed(extents)):
        if block % n == 0:
            blocks.append(0)
            block //= n
        elif n % block == 0 or position == len(extents) - 1:
            blocks.append(block)
            block = 1
        else:
            return None
    return blocks[::-1]


def _follow_blocks(grid: Grid, axis: int, item: range, block: int) -> tuple[Grid, range, int]:
    """A grid, the range of its parameters and the block extent that serve the codes `item` of a blocked axis."""
    if not item:
        return grid, range(0), block
    if item.step == 1 and item.start % block == 0:
        return grid, range(item.start // block, item[-1] // block + 1), block
    smaller = math.gcd(item.start, block) if item.step == 1 else 1
    return _taken(grid, axis, item[::smaller], block, smaller), range(len(item[::smaller])), smaller


def _taken(grid: Grid, axis: int, indices: range, block: int, new_block: int) -> Grid:
    blocks = (*grid.blocks[:axis], new_block, *grid.blocks[axis + 1 :])
    return grid.recomputed(decisions.taken, blocks, axis, indices, block)
