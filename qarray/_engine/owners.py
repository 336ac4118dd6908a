"""What an elastic array and its views share.

Its parameters are at first shared with other arrays, as any are. Before its first write it copies them, and from then
on changes them where they lie, until a result shares them again. Views notice a change by the owner's `version`.

The `owner` of a buffer of codes is None while no array has it, `FIXED`, or a weak reference to an `Owner`. The
buffers of parameters have that reference while they are private.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._formats.format import Format
from .._ir import expr as e
from .._ir import graph
from .._ir.buffer import Buffer, SharedBuffer
from .._ir.elements import bytes_for
from .._ir.expr import F32, I64, DType
from .._ir.view import View, dense_strides, inverse
from .._ir.writing import writes
from .grid import Grid
from .job import Job, order_of, plain
from .planning import planned
from .tensor import Tensor


def FIXED() -> None:
    """Like a reference to no owner."""


class Owner:
    """`root` is the whole array. If it has several scales, its codes are dense in C order.

    Each scale covers one *part*. `debts` has, for each part, the work of looking at it that writes have not yet paid
    for. `witness` is the position of a code that was last seen to be large.
    """

    __slots__ = ("__dict__", "__weakref__", "root", "version")

    debts: Array | None = None
    witness: int | None = None
    stalls = 0  # increments in a row that changed nothing
    is_blank = False  # made as zeros, so that its first values choose its scale
    # Inside a compiled function: whether the function asked for this array's storage, and its number as an argument.
    is_asked = False
    argument: int | None = None

    def __init__(self, root: Tensor) -> None:
        self.root, self.version = root, 0

    def changed(self, root: Tensor | None = None) -> None:
        """After a change to the parameters, or with another `root`."""
        if root is not None:
            root.buffers[0].owner, self.root = weakref.ref(self), root
        self.version = writes.mark()

    @property
    def is_private(self) -> bool:
        codes, *parameters = self.root.buffers
        return all([buffer.owner is codes.owner for buffer in parameters]) and type(codes) is not SharedBuffer


def adopted(x: Tensor) -> tuple[Tensor, Owner]:
    """A new array as an elastic one. Any other that has these parameters must copy them before it writes."""
    root = x
    if x.grid.blocks and not _is_dense(x.codes):
        order = order_of([x], x.shape) or tuple(range(len(x.shape)))
        root = x.transposed(order)
        codes = root.codes if _is_dense(root.codes, loosely=True) else planned(_copied, root.codes, root.codes.dtype)
        root = Tensor(codes._replace(strides=dense_strides(codes.shape)), root.grid)
        x = root.transposed(inverse(order))
    owner = Owner(root)
    for buffer in root.buffers:
        buffer.owner = None
    root.buffers[0].owner = weakref.ref(owner)
    return x, owner


def _is_dense(codes: View, loosely: bool = False) -> bool:
    """Whether it fills its buffer in C order. An axis of length 1 may `loosely` have any stride."""
    if codes.start or (not graph.active.get() and codes.buffer.nbytes != bytes_for(codes.size, codes.dtype)):
        return False
    return codes.is_dense if loosely else codes.strides == dense_strides(codes.shape)


def writable_grid(grid: Grid, storage: Format | None = None) -> Grid:
    """The layout in which any parameters can be written: dense, and with offsets unless the format is symmetric.

    With a `storage`, which is the grid's own with flags, it is also ready to be scaled or shifted. The views still
    lie in the old buffers.
    """
    scale_type, storage = F32 if storage else grid.scale.dtype, storage or grid.storage
    offset, intercept = grid.offset, grid.intercept
    if offset is None and storage.is_uniform and (storage.has_intercept or storage.middle):
        offset = View.of(0, storage.unpacked)
    if intercept is None and storage.has_intercept:
        intercept = View.of(0, F32)
    grid = Grid(storage, grid.scale, offset, grid.blocks, intercept)
    types = {"scale": scale_type, "offset": storage.unpacked, "intercept": F32}
    shape = grid.scale.shape
    return grid.with_parameters(
        View(x.buffer, types[name], shape, dense_strides(shape)) for name, x in grid.parameters.items()
    )


def own(owner: Owner, storage: Format | None = None) -> None:
    """Before a write: the array gets writable parameters of its own, and codes that are not also the user's."""
    root = owner.root
    if owner.is_private and storage is None:
        return
    layout = writable_grid(root.grid, storage)
    if owner.is_private and layout.layout == root.grid.layout:
        return
    codes, old = root.codes, root.grid.parameters
    if type(codes.buffer) is SharedBuffer:
        codes = codes._replace(buffer=Buffer(codes.buffer.nbytes, codes.buffer.bytes.copy()))
    copies = [_private(old.get(name) or View.of(0, x.dtype), x) for name, x in layout.parameters.items()]
    owner.changed(Tensor(codes, layout.with_parameters(copies)))
    for copy in copies:
        copy.buffer.owner = codes.buffer.owner


def _private(parameter: View, like: View) -> View:
    parameter = parameter.broadcast_to(like.shape)
    if graph.active.get() is None and parameter.buffer.is_on_host:
        return View.of(parameter.read(), like.dtype)
    return planned(_copied, parameter, like.dtype)


def _copied(view: View, dtype: DType) -> View:
    return Job.on("copy", [view]).compute(plain(view), dtype)


def rebased(codes: View, blocks: Shape, root: Tensor) -> Tensor:
    """A view of the root's codes, with the root's present parameters. One that cuts blocks gets copies of those."""
    codes = codes._replace(buffer=root.codes.buffer)
    if not root.grid.blocks:
        return Tensor(codes, root.grid)
    if 0 in codes.shape:
        return Tensor(codes, root.grid.changed(lambda view: View.of(1, view.dtype), ()))
    firsts = first_codes(codes, blocks)

    def moved(parameter: View) -> View:
        at = parts_at(firsts, root, parameter.strides)
        first = int(at.flat[0])
        strides = tuple(int(at.take([min(n, 2) - 1], axis).flat[0]) - first for axis, n in enumerate(at.shape))
        view = View(parameter.buffer, parameter.dtype, at.shape, strides, parameter.start + first)
        is_strided = (view.positions() == at + parameter.start).all()
        return view if is_strided else planned(_looked_up, parameter._replace(shape=(), strides=()), View.of(at, I64))

    return Tensor(codes, root.grid.changed(moved, blocks))


def _looked_up(table: View, positions: View) -> View:
    index = plain(positions)
    found = index.then(e.lookup("table", table.dtype, index.expr), {"table": table})
    return Job.on("spread", [table, positions]).compute(found, table.dtype)


def first_codes(codes: View, blocks: Shape) -> Array:
    """For each scale of a view with those blocks, the position of the first code under it."""
    firsts = codes.indexed([range(0, n, block or n) for n, block in zip(codes.shape, blocks)] or [0] * codes.ndim)
    return firsts.positions()


def parts_at(positions: Array, root: Tensor, strides: Any = None) -> Array:
    """For positions of the root's codes, the numbers of their parts in C order, or by other `strides`."""
    found = np.zeros(positions.shape, np.int64)
    steps = strides or dense_strides(root.grid.scale.shape)
    for n, block, stride, step in zip(root.shape, root.grid.blocks, root.codes.strides, steps):
        if block:
            found += positions // stride % n // block * step
    return found


def part_size(x: Tensor) -> int:
    """Of all but a short last block."""
    return math.prod(min(block or n, n) for n, block in zip(x.shape, x.grid.blocks or (0,) * len(x.shape)))


def fills_its_parts(view: Tensor, root: Tensor) -> bool:
    """Whether the view has every code of each part that it touches."""
    if view.codes.size == root.codes.size or not root.grid.blocks:
        return view.codes.size == root.codes.size and view.buffers == root.buffers
    if view.buffers != root.buffers or part_size(view) != part_size(root):
        return False
    if not any(block > 1 and n % block for n, block in zip(view.shape, view.grid.blocks)):
        return True
    axis = root.grid.blocks.index(max(root.grid.blocks))  # a short last block must be the root's too
    return (view.codes.extent[1] - 1) // root.codes.strides[axis] % root.shape[axis] == root.shape[axis] - 1
