"""Joining tensors, and padding one with constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._base.checks import Array, Shape
from .._formats.table import FLOAT32, INT32
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, DType
from .._ir.view import View
from . import decisions, fitting, results
from .grid import Fit, Grid, parameter_shape, usual
from .job import Job, plain, values
from .tensor import Tensor


def concatenate(axis: int, shape: Shape, *given: Tensor) -> Tensor:
    """On the pieces' own parameters if those can be joined too. Otherwise on fitted int32, or float32 with floats."""
    job = Job.on("concatenate", given, math.prod(shape))
    pieces = [piece for piece in given if piece.shape[axis]] or given[:1]
    joined = _joined_grid(pieces, axis)
    joined = joined and joined.beside(*[piece.grid for piece in given])
    wider = joined or (None if all(piece.format.is_uniform for piece in pieces) else Grid.unit(FLOAT32))
    job.check_room(shape, (wider.storage if wider else INT32).dtype)
    out = results.destination(job, wider or _covering(job, pieces), shape)
    start = 0
    for piece in pieces:
        part = out.sliced(axis, start, start + piece.shape[axis])
        if joined is None:
            results.quantize(job, values(piece), part)
        else:
            job.store(plain(piece.codes), part.codes)
        start += piece.shape[axis]
    return out


def _covering(job: Job, pieces: Sequence[Tensor]) -> Grid:
    """The fitted int32 grid for all the pieces."""
    reaches = job.allocate((len(pieces),), F32)
    for i, piece in enumerate(pieces):
        real, axes = values(piece), tuple(range(len(piece.shape)))
        reach = job.part("range").folded(real.then(abs(real.expr)), axes, e.at_least)
        job.store(plain(reach.reshape((1,))), reaches.sliced(0, i, i + 1))
    return fitting.fit(job, plain(reaches), Fit(results.wide(*pieces), symmetric=True))


def _joined_grid(pieces: Sequence[Tensor], axis: int) -> Grid | None:
    grids = [piece.grid for piece in pieces]
    if any(grid.storage.rigid is not grids[0].storage.rigid for grid in grids):
        return None
    along = {grid.blocks[axis] if grid.blocks else 0 for grid in grids}
    if along == {0}:
        return grids[0] if grids[0].equals(*grids[1:]) else None
    # Pieces with one scale fit any layout. The others must agree on every other axis.
    layouts = {grid.blocks[:axis] + grid.blocks[axis + 1 :] for grid in grids if grid.blocks}
    if len(layouts) > 1:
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
    """`widths` and `constants` are (before, after) for each axis. A zero or NaN that has a code keeps the grid."""
    shape = tuple(int(n + before + after) for n, (before, after) in zip(x.shape, widths))
    inside = [range(before, before + n) for n, (before, _) in zip(x.shape, widths.tolist())]
    is_missing = x.format.missing is not None and np.isnan(constants).all()
    if x.codes.size and (is_missing or not (constants.any() or x.format.is_shifted)):
        x = x.unblocked([axis for axis, pair in enumerate(widths) if pair.any()])
        margins = tuple(tuple(pair) if block else (0, 0) for pair, block in zip(widths.tolist(), x.grid.blocks))
        grid = x.grid
        if margins:
            grid = grid.recomputed(decisions.padded, grid.blocks, margins)
        out = results.destination(job, grid, shape)
        if is_missing:
            job.store(plain(View.of(x.format.missing, x.codes.dtype)), out.codes)
        else:
            results.filled(job, out)
        job.store(plain(x.codes), out.codes.indexed(inside))
        return out
    real = job.allocate(shape, F32)
    job.store(values(x), real.indexed(inside))
    for axis, (span, pair) in enumerate(zip(inside, constants)):
        for (start, stop), constant in zip(((0, span.start), (span.stop, shape[axis])), pair):
            job.store(plain(View.of(constant, F32)), real.sliced(axis, start, stop))
    return results.quantize(job, plain(real), usual(x.format if x.format.is_float else results.wide(x)))
