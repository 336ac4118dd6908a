"""The array that an elastic view belongs to. It owns its parameters, and a write changes them where they lie."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np

from .._base.checks import Array, Shape
from .._ir import expr as e
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.elements import bytes_for, on_host
from .._ir.expr import I64
from .._ir.primitives import Backend
from .._ir.view import View, dense_strides
from .job import Job, order_of, plain
from .planning import planned
from .tensor import Tensor


class Owner:
    """What an elastic array's codes know of it. Its codes are dense in C order, and so are its parameters.

    A view that cuts blocks has copies of the parameters. `cuts` has, by the buffer of such a view's scales, where each
    comes from and the copies' other buffers. `debts` has, for each part, the work of looking at it that writes have
    not yet paid for.
    """

    __slots__ = ("cuts", "debts", "grid", "layout", "signature")

    def __init__(self, root: Tensor) -> None:
        self.layout, self.grid, self.signature = root.codes[1:], root.grid, root.sign()
        self.cuts: weakref.WeakKeyDictionary[Buffer, tuple[View, list[Buffer]]] = weakref.WeakKeyDictionary()
        self.debts: Array | None = None


def root_of(view: Tensor) -> Tensor:
    buffer = view.codes.buffer
    return Tensor(View(buffer, *buffer.owner.layout), buffer.owner.grid)


def adopted(x: Tensor) -> Tensor:
    """An elastic tensor on its way to the user: a new array gets its own parameters, and a view keeps up with them."""
    buffer = x.codes.buffer
    if 0 in x.shape:
        return x
    if (owner := getattr(buffer, "owner", None)) is None:
        is_whole = buffer.nbytes == bytes_for(x.codes.size, x.codes.dtype)
        root, view = split(Job.on("copy", [x]), x, is_whole)
        root.codes.buffer.owner = Owner(root)
        return view
    if x.grid.scale.buffer is owner.grid.scale.buffer or x.grid.scale.buffer in owner.cuts:
        return x
    sources = View.of(parts_of(x, root_of(x)), I64)
    copies = [planned(_looked_up, view, sources) for view in owner.grid.parameters.values()]
    owner.cuts[copies[0].buffer] = sources, [view.buffer for view in copies[1:]]
    return Tensor(x.codes, x.grid.with_parameters(copies))


def split(job: Job, x: Tensor, is_whole: bool) -> tuple[Tensor, Tensor]:
    """A root for a new array, and that array as a view of it. `is_whole` says that its buffer holds nothing else."""
    order = order_of([x], x.shape) or tuple(range(len(x.shape)))
    root = x.transposed(order)
    flat = root.codes.try_reshape((root.codes.size,))
    is_dense = is_whole and flat is not None and not flat.start and (flat.size == 1 or flat.strides == (1,))
    codes, grid = root.codes if is_dense else job.copy(root.codes), root.grid
    if grid.offset is None and (grid.storage.anchor if grid.storage.has_intercept else grid.storage.middle):
        grid = grid._replace(offset=View.of(0, grid.storage.unpacked).broadcast_to(grid.scale.shape))
    copies = [_private(job, view) for view in grid.parameters.values()]
    root = Tensor(codes._replace(strides=dense_strides(codes.shape)), grid.with_parameters(copies))
    return root, root.transposed(sorted(range(len(order)), key=order.__getitem__))


def _private(job: Job, parameter: View) -> View:
    if graph.active.get() is None and parameter.buffer.is_on_host:
        return View.of(parameter.read(), on_host(parameter.dtype))
    return _copied(parameter, job.backend) if graph.active.get() else planned(_copied, parameter, job.backend)


def _copied(parameter: View, backend: Backend) -> View:
    return Job("copy", backend).compute(plain(parameter), on_host(parameter.dtype))


def refresh(codes: Buffer) -> None:
    """After a write."""
    for scales, (sources, others) in list(codes.owner.cuts.items()):
        for copy, view in zip((scales, *others), codes.owner.grid.parameters.values()):
            planned(_looked_up, view, sources, View(copy, view.dtype, sources.shape, sources.strides))


def _looked_up(parameter: View, sources: View, out: View | None = None) -> View:
    job, index = Job.on("spread", [parameter, sources]), plain(sources)
    found = index.then(
        e.lookup("table", parameter.dtype, index.expr), {"table": parameter._replace(shape=(), strides=())}
    )
    if out is None:
        return job.compute(found, parameter.dtype)
    job.store(found, out)
    return out


def parts_of(view: Tensor, root: Tensor) -> Array:
    """For each of a view's scales, the position of the root's."""
    if view.grid.scale.buffer is root.grid.scale.buffer:
        return view.grid.scale.positions()
    codes, blocks = view.codes, view.grid.blocks
    firsts = codes.indexed([range(0, n, block or n) for n, block in zip(codes.shape, blocks)] or [0] * codes.ndim)
    return parts_at(firsts.positions(), root)


def parts_at(positions: Array, root: Tensor) -> Array:
    """For positions of the root's codes, those of its scales."""
    found = np.zeros(positions.shape, np.int64)
    for n, block, stride, step in zip(root.shape, root.grid.blocks, root.codes.strides, root.grid.scale.strides):
        if block:
            found += positions // stride % n // block * step
    return found


def around(view: View, root: Tensor) -> tuple[Tensor, View]:
    """A box of the root's parts that holds the view, and where the view would lie in a dense array of that shape."""
    shape, blocks = root.shape, root.grid.blocks or (0,) * len(root.shape)
    first = _index(view.start, shape)
    moves = [
        [b - a for a, b in zip(first, _index(view.start + stride, shape))] if n > 1 else [0] * len(shape)
        for n, stride in zip(view.shape, view.strides)
    ]
    box = []
    for axis, (n, block) in enumerate(zip(shape, blocks)):
        reaches = [move[axis] * (count - 1) for move, count in zip(moves, view.shape)]
        low, high = (first[axis] + sum(end(reach, 0) for reach in reaches) for end in (min, max))
        if not 0 <= low <= high < n:  # a reshape has merged axes
            low, high = (position // root.codes.strides[0] for position in (view.extent[0], view.extent[1] - 1))
            rows = _covering(low, high, 1, shape[0], blocks[0])
            start = view.start - rows.start * root.codes.strides[0]
            return root.sliced(0, rows.start, rows.stop), view._replace(start=start)
        box.append(_covering(low, high, math.gcd(*(move[axis] for move in moves)) or 1, n, block))
    steps = dense_strides(tuple(map(len, box)))

    def distance(move: Sequence[int]) -> int:
        return sum(n // span.step * step for n, span, step in zip(move, box, steps))

    start = distance([i - span.start for i, span in zip(first, box)])
    return root.indexed(box), view._replace(strides=tuple(map(distance, moves)), start=start)


def _covering(low: int, high: int, step: int, extent: int, block: int) -> range:
    if block == 1:
        return range(low, high + 1, step)
    return range(low // block * block, min((high // block + 1) * block, extent)) if block else range(extent)


def _index(position: int, shape: Shape) -> list[int]:
    return [position // stride % n for n, stride in zip(shape, dense_strides(shape))]


def part_size(x: Tensor) -> int:
    """Of all but a short last block."""
    return math.prod(min(block or n, n) for n, block in zip(x.shape, x.grid.blocks or (0,) * len(x.shape)))
