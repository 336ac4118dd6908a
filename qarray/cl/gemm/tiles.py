"""Launches a variant's kernel on raw 8-bit codes: its factors, its tiles and its epilogue."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..._ir import expr as e
from ..._ir import work
from ..._ir.elements import bits_of, on_host
from ..._ir.expr import I32, DType, Expr
from ..._ir.primitives import Product, Stage
from ..._ir.view import boxes
from ..codegen import geometry, writer
from ..codegen.geometry import Bound, Layouts, Struct
from ..codegen.writer import Program
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from ..tuning import Tile, Tuning
from . import packing
from .variant import GemmVariant

RAW, ROW_SUMS = e.variable("raw", I32), e.variable("a_sums", I32)
_LEAST_PACKED_BYTES = 1 << 17
_FEW_ROWS = (1, 2, 3, 4, 6, 8, 12, 24)


class _Walk(NamedTuple):
    """A kernel's tile and files. On a CPU the `defines` say how much of the depth and columns it takes at a time."""

    tile: Tile
    files: tuple[str, ...]
    defines: tuple[tuple[str, int], ...]


def rows_of(product: Product) -> int:
    return math.prod(product.shape[_matrix_axes(product) : -1])


def _matrix_axes(product: Product) -> int:
    """The leading axes that tell right matrices apart. Later batch axes count as more rows."""
    return max((axis + 1 for axis in range(len(product.shape) - 2) if product.b.shape[axis] > 1), default=0)


def run(lowering: Lowering, chosen: Choice, op: str, product: Product, then: Stage, shift: int = 0) -> None:
    """The stage's variable `raw` is the sum of products of right codes with left codes plus `shift`."""
    (variant, tile), shape, depth = chosen, product.shape, product.depth
    depth_shape, distinct = product.a.shape[-product.depth_axes :], _matrix_axes(product)
    rows, columns = rows_of(product), shape[-1]
    b = product.b.broadcast_to(shape[:distinct] + product.b.shape[distinct:])
    right = packing.right_in_place(variant, b, product.depth_axes)
    right = right or packing.right(lowering, variant, tile.lanes, b, product.depth_axes)
    tile = (walk := _walk(variant, tile, right.is_down, rows, depth)).tile
    a = product.a.broadcast_to(shape[:-1] + depth_shape)

    kernel_shift, shift = (shift, 0) if variant.gathers else (0, shift)
    in_place = packing.left_in_border(variant, product)
    if in_place is None and not shift:
        in_place = packing.left_in_place(variant, a, product.depth_axes)
    fill = [geometry.field(product.border.fill)] if product.border else []
    inputs = [then.inputs[name] for name in e.names(then.exprs) if name in then.inputs]
    layouts, patches = (
        geometry.layouts(inputs, then.outputs),
        variant.gathers or bool(in_place and not in_place.is_plain),
    )
    panels = min(variant.most_panels, -(-columns // tile.lanes))
    program, bound = _plan(
        variant, walk, lowering.tuning, a.dtype, b.dtype, kernel_shift, patches, panels, then.exprs, layouts
    )
    epilogue = bound.arguments([*inputs, *then.outputs])
    resident = variant.defines(tile).get("RESIDENT", math.inf) * lowering.tuning.units

    most = math.prod(shape[:-1])
    if in_place is None:
        # Packing goes in pieces that are small beside the operands: a convolution's patches never exist at once.
        room = max((a.spanned_bytes + then.outputs[0].nbytes) // 3 + b.size // 2, _LEAST_PACKED_BYTES)
        most = max(min(room, lowering.tuning.packed_bytes) // (depth * (variant.left_type or a.dtype).itemsize), 1)
    first = 0
    for box in boxes(shape[:-1], most):
        left = in_place or packing.left(lowering, variant, a.indexed([*box, *map(range, depth_shape)]), depth, shift)
        count = math.prod(map(len, box))
        height = min(count, rows)
        cut = _cut(tile, variant.rows, count // height, height, columns, lowering.tuning.units)
        b_start = right.start + first // rows * right.step
        if left.is_plain:
            left = left._replace(width=count)
        sizes = geometry.struct_of(*left[1:], b_start, right.pitch, right.step, height, columns, depth, first, *cut)
        arguments = [Struct(fill, sizes) if fill else bytes(8) + sizes, left.buffer, right.buffer, *epilogue]
        effort = work.of(then.exprs, (count, columns), depth // variant.speed)
        launch = Work(program, int(min(cut[2], resident)), tile.group, effort, divisible=resident == math.inf)
        lowering.run(op, variant.name, launch, arguments, then.outputs)
        first += count
        del left, arguments  # so that the next piece takes the same memory


def _walk(variant: GemmVariant, tile: Tile, is_down: bool | None, rows: int, depth: int) -> _Walk:
    if not variant.gathers:
        return _Walk(tile, variant.files, (("PACKS", 0),))
    start = (*variant.files[:-1], "gemm/gather.cl")
    if is_down is None:  # packed panels are shared through the cache, so few rows lose nothing
        return _Walk(tile._replace(rows=96), (*start, variant.files[-1]), (("PACKS", 0), ("STRETCH", 2048)))
    start, layout = (*start, "codegen/transpose.cl", "gemm/panels.cl"), (("PACKS", 1), ("DOWN", int(is_down)))
    if variant.step and rows <= (24 if is_down and depth >= 1024 else 12):
        tile = tile._replace(rows=next(n for n in _FEW_ROWS if n >= rows), columns=256 if is_down else 4096)
        return _Walk(tile, (*start, "gemm/direct.cl"), (*layout, ("STRETCH", 2048), ("SLAB", 0)))
    stretch, slab = (1024, 32) if is_down else (512, 128)
    return _Walk(tile, (*start, variant.files[-1]), (*layout, ("STRETCH", stretch), ("SLAB", slab)))


def _cut(tile: Tile, step: int, matrices: int, rows: int, columns: int, units: int) -> tuple[int, int, int]:
    """The rows and columns of a tile, and the number of tiles. On a CPU they are even, and fill every core."""
    down, across = -(-rows // tile.rows), -(-columns // tile.columns)
    if tile.group > 1:
        return tile.rows, tile.columns, matrices * down * across
    while True:
        high, broad = min(-(-rows // (step * down)) * step, tile.rows), -(-columns // (32 * across)) * 32
        tiles = matrices * -(-rows // high) * -(-columns // broad)
        if -tiles % units * 8 <= tiles or (high <= max(step, 24) and broad <= 32):
            return high, broad, tiles
        is_tall = high > max(step, 24) and (2 * high > broad or broad <= 32)
        down, across = (down + 1, across) if is_tall else (down, across + 1)


@functools.lru_cache(maxsize=4096)
def _plan(
    variant: GemmVariant,
    walk: _Walk,
    tuning: Tuning,
    a: DType,
    b: DType,
    shift: int,
    patches: bool,
    panels: int,
    exprs: tuple[Expr, ...],
    layouts: Layouts,
) -> tuple[Program, Bound]:
    tile = walk.tile
    # Where no panel fixes them, lanes make up one vector of the result.
    lanes = tile.lanes if variant.panels else min(max(tuning.vector_bytes // layouts[-1][0].itemsize, 4), tile.lanes)
    row_sums = variant.gathers and ROW_SUMS in e.ordered(exprs)
    bound = geometry.bind_epilogue(tuning, exprs, layouts, lanes, (RAW, ROW_SUMS) if row_sums else (RAW,))
    program = writer.program(
        "matmul",
        walk.files,
        (bound.function,),
        variant.rewrite,
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        STAGES=tile.stages,
        PATCHES=int(patches),
        MOST_PANELS=panels,
        GATHERS=int(variant.gathers),
        ROW_SUMS=int(row_sums),
        A_SHIFT=shift,
        A_SIGNED=int(variant.left_type is None and a.kind == "i"),
        B_SIGNED=int(on_host(b).kind == "i"),
        B_BITS=bits_of(b),
        **dict(walk.defines),
        **variant.defines(tile),
    )
    return program, bound
