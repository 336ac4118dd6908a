"""Launches a variant's kernel on raw 8-bit codes: its factors, its tiles and its epilogue."""

from __future__ import annotations

import math
from typing import Any

from ..._ir import expr as e
from ..._ir import packings, work
from ..._ir.expr import I32
from ..._ir.primitives import Elementwise, Product
from ..._ir.view import boxes
from ..codegen import binding, geometry, writer
from ..codegen.geometry import Struct
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from ..tuning import Tile
from . import packing
from .variant import GemmVariant

RAW, ROW_SUMS = e.variable("raw", I32), e.variable("a_sums", I32)
_LEAST_PACKED_BYTES = 1 << 17
# Of more steps than this, a CPU's kernel has one copy, which takes less time to compile.
_SHORT_EPILOGUE = 48
_FEW_ROWS = (1, 2, 3, 4, 6, 8, 12, 24)


def rows_of(product: Product) -> int:
    return math.prod(product.shape[_matrix_axes(product) : -1])


def _matrix_axes(product: Product) -> int:
    """The leading axes that tell right matrices apart. Later batch axes count as more rows."""
    return max((axis + 1 for axis in range(len(product.shape) - 2) if product.b.shape[axis] > 1), default=0)


def run(lowering: Lowering, chosen: Choice, op: str, product: Product, epilogue: Elementwise, shift: int = 0) -> None:
    """The epilogue's variable `raw` is the sum of products of right codes with left codes plus `shift`."""
    (variant, tile), shape, depth = chosen, product.shape, product.depth
    depth_shape, distinct = product.a.shape[-product.depth_axes :], _matrix_axes(product)
    rows, columns = rows_of(product), shape[-1]
    b = product.b.broadcast_to(shape[:distinct] + product.b.shape[distinct:])
    right = packing.right_in_place(variant, b, product.depth_axes)
    right = right or packing.right(lowering, variant, tile.lanes, b, product.depth_axes)
    panels = _panels(variant.most_panels, -(-columns // tile.lanes))
    tile, files, walk = _walk(variant, tile, right.is_k_contiguous, rows, depth, panels)
    kept = (
        [packing.kept(lowering, variant, b) if op != "code_sums" else packings.ABSENT.buffer] if walk["PACKS"] else []
    )
    a = product.a.broadcast_to(shape[:-1] + depth_shape)

    kernel_shift, shift = (shift, 0) if variant.gathers else (0, shift)
    in_place = packing.left_in_border(variant, product)
    if in_place is None and not shift:
        in_place = packing.left_in_place(variant, a, product.depth_axes)
    fill = [geometry.field(product.border.fill)] if product.border else []

    # Where no panel fixes them, lanes make up one vector of the result.
    lanes = tile.lanes
    if not variant.panels:
        lanes = min(max(lowering.tuning.vector_bytes // epilogue.outputs[-1].dtype.itemsize, 4), lanes)
    row_sums = variant.gathers and ROW_SUMS in e.ordered(epilogue.exprs)
    finish = binding.epilogue(lowering.tuning, epilogue, lanes, (RAW, ROW_SUMS) if row_sums else (RAW,))
    program = writer.program(
        "matmul",
        files,
        (finish.function,),
        variant.rewrite,
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        STAGES=tile.stages,
        PATCHES=int(variant.gathers or bool(in_place and not in_place.is_plain)),
        MOST_PANELS=panels,
        ACROSS="UNROLL" if len(e.ordered(epilogue.exprs)) <= _SHORT_EPILOGUE else "ROLLED",
        GATHERS=int(variant.gathers),
        ROW_SUMS=int(row_sums),
        A_SHIFT=kernel_shift,
        A_SIGNED=int(variant.left_type is None and a.dtype.kind == "i"),
        **packing.right_defines(b),
        **walk,
        **variant.defines(tile),
    )
    resident = variant.defines(tile).get("RESIDENT", math.inf) * lowering.tuning.units

    most = math.prod(shape[:-1])
    if in_place is None:
        # Packing goes in pieces that are small beside the operands: a convolution's patches never exist at once.
        room = max((a.spanned_bytes + epilogue.outputs[0].nbytes) // 3 + b.size // 2, _LEAST_PACKED_BYTES)
        most = max(min(room, lowering.tuning.packed_bytes) // (depth * (variant.left_type or a.dtype).itemsize), 1)
    first = 0
    for box in boxes(shape[:-1], most):
        left = in_place or packing.left(lowering, variant, a.indexed([*box, *map(range, depth_shape)]), depth, shift)
        count = math.prod(map(len, box))
        height = min(count, rows)
        cut = _cut(tile, variant.rows, count // height, height, columns, lowering.tuning.units, 16 * max(panels, 2))
        b_start = right.start + first // rows * right.step
        if left.is_plain:
            left = left._replace(width=count)
        sizes = geometry.struct_of(*left[1:], b_start, right.pitch, right.step, height, columns, depth, first, *cut)
        arguments = [
            Struct(fill, sizes) if fill else bytes(8) + sizes,
            left.buffer,
            right.buffer,
            *kept,
            *finish.arguments,
        ]
        effort = work.of(epilogue.exprs, (count, columns), depth // variant.speed)
        launch = Work(program, int(min(cut[2], resident)), tile.group, effort, divisible=resident == math.inf)
        lowering.run(op, variant.name, launch, arguments, epilogue.outputs)
        first += count
        del left, arguments  # so that the next piece takes the same memory


def _panels(most: int, count: int) -> int:
    """How many go side by side. Four are a little faster than two, unless much of the last four is wasted."""
    return min(most, count if count <= 4 else 4 if -count % 4 < 2 or count > 24 else 2)


def _walk(
    variant: GemmVariant, tile: Tile, is_k_contiguous: bool | None, rows: int, depth: int, panels: int
) -> tuple[Tile, tuple[str, ...], dict[str, Any]]:
    """The kernel's tile, files and defines. On a CPU those say how much of the depth and columns it takes at a time."""
    if not variant.gathers:
        return tile, variant.files, {"PACKS": 0}
    start = (*variant.files[:-1], "gemm/gather.cl")
    if is_k_contiguous is None:  # packed panels are shared through the cache, so few rows lose nothing
        return tile._replace(rows=96), (*start, variant.files[-1]), {"PACKS": 0, "K_BLOCK": 2048}
    start = (*start, "codegen/transpose.cl", "gemm/panels.cl")
    layout = {"PACKS": 1, "K_CONTIGUOUS": int(is_k_contiguous)}
    if variant.step and rows <= (24 if is_k_contiguous and depth >= 1024 else 12):
        tile = tile._replace(rows=next(n for n in _FEW_ROWS if n >= rows), columns=256 if is_k_contiguous else 4096)
        return tile, (*start, "gemm/direct.cl"), layout | {"K_BLOCK": 2048, "SLAB": 0}
    k_block, slab = (1024, 16 * max(panels, 2)) if is_k_contiguous else (1024, 128 if panels != 3 else 48)
    return tile, (*start, variant.files[-1]), layout | {"K_BLOCK": k_block, "SLAB": slab}


def _cut(tile: Tile, step: int, matrices: int, rows: int, columns: int, units: int, wide: int) -> tuple[int, int, int]:
    """The rows and columns of a tile, and the number of tiles. On a CPU they are even, and fill every core."""
    down, across = -(-rows // tile.rows), -(-columns // tile.columns)
    if tile.group > 1:
        return tile.rows, tile.columns, matrices * down * across
    while True:
        tile_m, tile_n = min(-(-rows // (step * down)) * step, tile.rows), -(-columns // (wide * across)) * wide
        tiles = matrices * -(-rows // tile_m) * -(-columns // tile_n)
        if -tiles % units * 16 <= tiles or (tile_m <= max(step, 24) and tile_n <= wide):
            return tile_m, tile_n, tiles
        is_tall = tile_m > max(step, 24) and (2 * tile_m > tile_n or tile_n <= wide)
        down, across = (down + 1, across) if is_tall else (down, across + 1)
