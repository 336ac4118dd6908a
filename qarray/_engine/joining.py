"""Joining tensors, and padding one with constants."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from .._base.checks import Array, Shape
from .._formats import floats
from .._formats.table import FLOAT32
from .._ir import graph
from .._ir.elements import group_of
from .._ir.expr import F32, DType
from .._ir.view import View
from . import decisions, exact, results
from .grid import Grid, parameter_shape
from .job import Job, order_of, plain, values
from .tensor import Tensor


def concatenate(axis: int, shape: Shape, *given: Tensor) -> Tensor:
    """On the pieces' own parameters if those can be joined too, and otherwise in float32. An ndarray gives one."""
    job, order = Job.on("concatenate", given, math.prod(shape)), None
    pieces = [piece for piece in given if piece.shape[axis]] or given[:1]
    if any(x.format.is_plain for x in given):
        joined, types = None, [x.codes.dtype if x.format.is_plain else F32 for x in given]
        orders = {order_of([x], x.shape) if x.format.is_plain else None for x in given}
        grid, order = Grid.unit(floats.plain(np.result_type(*types))), orders.pop() if len(orders) == 1 else None
    else:
        grid = (joined := _joined_grid(pieces, axis)) or Grid.unit(FLOAT32)
    lengths = [math.prod(piece.shape[axis:]) for piece in pieces]
    out, start = _destination(job, grid, shape, order, lengths), 0
    for piece in pieces:
        part = out.sliced(axis, start, start + piece.shape[axis])
        if joined is None:
            results.quantize(job, values(results.unrounded(piece)), part)
        else:
            job.store(plain(piece.codes), part.codes)
        start += piece.shape[axis]
    return _packed(job, out)


def _destination(job: Job, grid: Grid, shape: Shape, order: Shape | None, lengths: Iterable[int]) -> Tensor:
    """Pieces of those lengths would share bytes of packed codes, which is slow. So those are packed afterwards."""
    if any(n % group_of(grid.storage.dtype) for n in lengths):
        return Tensor(job.allocate(shape, grid.storage.unpacked, order), grid)
    return results.destination(job, grid, shape, order)


def _packed(job: Job, x: Tensor) -> Tensor:
    return x if x.codes.dtype == x.format.dtype else Tensor(job.compute(plain(x.codes), x.format.dtype), x.grid)


def _joined_grid(pieces: Sequence[Tensor], axis: int) -> Grid | None:
    grids = [piece.grid for piece in pieces]
    if any(grid.storage is not grids[0].storage for grid in grids):
        return None
    along = {grid.blocks[axis] if grid.blocks else 0 for grid in grids}
    if along == {0}:
        return grids[0] if grids[0].equals(*grids[1:]) else None
    # Pieces with one scale fit any layout. The others must agree on every other axis.
    layouts = {grid.blocks[:axis] + grid.blocks[axis + 1 :] for grid in grids if grid.blocks}
    if len(layouts) > 1 or not graph.can_read(*[view for grid in grids for view in grid.parameters.values()]):
        return None
    others, block = layouts.pop(), max(along)
    if along - {0, block} or any(piece.shape[axis] % block for piece in pieces[:-1]):
        pieces, block = [piece.unblocked([axis]) for piece in pieces], 1
    blocks = (*others[:axis], block, *others[axis:])

    def joined(field: str, dtype: DType) -> View | None:
        given = [x for p in pieces for x in (parameter_shape(blocks, p.shape), getattr(p.grid, field) or 0)]
        return graph.on_host(decisions.joined, axis, dtype, *given)[0]

    def common(field: str) -> DType:
        types = {getattr(grid, field).dtype for grid in grids}
        return types.pop() if len(types) == 1 else F32

    storage, scale = grids[0].storage, joined("scale", common("scale"))
    assert scale is not None
    offset = joined("offset", storage.unpacked) if any(grid.offset for grid in grids) else None
    intercept = joined("intercept", common("intercept")) if storage.has_intercept else None
    return Grid(storage, scale, offset and offset.broadcast_to(scale.shape), blocks, intercept)


def pad(job: Job, x: Tensor, widths: Array, constants: Array) -> Tensor:
    """`widths` and `constants` are (before, after) for each axis. Constants that have codes keep the parameters."""
    shape = tuple(int(n + before + after) for n, (before, after) in zip(x.shape, widths))
    inside = [range(before, before + n) for n, (before, _) in zip(x.shape, widths.tolist())]
    dtype = x.codes.dtype if x.format.is_plain else F32
    distinct = [View.of(constant, dtype) for constant in np.unique(constants)]
    if not x.format.is_float and not (x.codes.size and exact.has_codes(x.grid, distinct)):
        x = results.as_floats(job, x)
    x = x.unblocked([axis for axis, pair in enumerate(widths) if pair.any()])
    margins = tuple(tuple(pair) if block else (0, 0) for pair, block in zip(widths.tolist(), x.grid.blocks))
    grid = x.grid.recomputed(decisions.padded, x.grid.blocks, margins) if margins else x.grid
    out = _destination(job, grid, shape, None, [*x.shape[-1:], *widths[-1:].ravel().tolist()])
    if len(distinct) == 1:
        results.quantize(job, plain(distinct[0]), out, overflow="keep")
    job.store(plain(x.codes), out.codes.indexed(inside))
    for axis, (span, pair) in enumerate(zip(inside, constants)) if len(distinct) > 1 else ():
        for (start, stop), constant in zip(((0, span.start), (span.stop, shape[axis])), pair):
            results.quantize(job, plain(View.of(constant, dtype)), out.sliced(axis, start, stop), overflow="keep")
    return _packed(job, out)
