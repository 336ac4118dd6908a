"""Launches `streamed.cl`: how the weights lie, which tile they get, and how the depth is cut."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._base.checks import Shape
from ..._ir import work
from ..._ir.elements import on_host
from ..._ir.expr import I32, DType, Expr
from ..._ir.primitives import Elementwise
from ..._ir.view import View
from ..codegen import binding, geometry, hopper, writer
from ..runtime.lowering import Lowering, Work
from ..tuning import even
from ..weights import FAR, Weights

_PLAIN_LOCAL_BYTES = 48 * 1024
_MOST_PARTS, MOST_TILE_ROWS = 64, 128
# Multiply-adds to a unit of work; see `_ir/work.py`.
_SPEED = 32


class Tile(NamedTuple):
    """A work-group's rows and columns, the depth of a stage, the stages, and the groups on a multiprocessor."""

    rows: int
    columns: int
    step: int
    stages: int
    resident: int


def _bits(weights: Weights) -> int:
    """Of a code in local memory."""
    return -(-weights.bits // 4) * 4


def _bytes(weights: Weights, rows: int, columns: int, step: int, row_bytes: int) -> tuple[int, int]:
    """Of a stage and of its parameters; see `staging.cl` and `weights.cl`."""
    stage = rows * step * row_bytes + columns * step * _bits(weights) // 8
    stage += 0 if weights.is_aligned else 16 * (columns if weights.is_k_contiguous else step)
    runs = step // math.gcd(step, weights.block) if weights.block else 0
    return stage, (3 if weights.intercept else 2 if weights.offset else 1) * runs * 4 * (columns + 8)


def _tile(weights: Weights, a: View, warpgroups: bool) -> Tile:
    planes, _, rows, _ = a.shape
    step, row_bytes = 128 // a.dtype.itemsize, planes * a.dtype.itemsize
    if warpgroups:
        tile_m, tile_n = even(rows, MOST_TILE_ROWS, 32), 256 if rows > 64 and weights.columns.extent > 128 else 128
        each, resident = sum(_bytes(weights, tile_m, tile_n, step, a.dtype.itemsize)) + 16, 256 // tile_n
        return Tile(tile_m, tile_n, step, min((hopper.LOCAL_BYTES // resident - 2048) // each, 8), resident)
    tile_m = even(rows, 64, 8)
    tile_m = tile_m if tile_m <= 32 else -(-tile_m // 16) * 16
    if _bits(weights) == 4 and tile_m * row_bytes <= 32 and not (weights.intercept and weights.block % 32):
        step = 128
    while True:
        stage, parameters = _bytes(weights, tile_m, 128, step, row_bytes)
        if (stages := (_PLAIN_LOCAL_BYTES - 128 - 2 * parameters) // stage) >= 2:
            return Tile(tile_m, 128, step, min(stages, 4), 4 if tile_m <= 32 else 2)
        tile_m = -(-tile_m // 16) * 8


def _tile_k(tile: Tile, tiles: int, depth: int, most_k: int, units: int) -> int:
    """The depth of a task. Cutting it fills the device evenly, but each part has a start and sums to pass on."""

    def cost(tile_k: int) -> float:
        parts = -(-depth // tile_k)
        # A multiprocessor with few groups cannot hide their waits.
        rounds = -(-tiles * parts // units)
        turns = -(-rounds // tile.resident) * tile.resident * 0.6 + rounds * 0.4
        passing = (parts > 1) * tile.rows * (2 * turns + parts / 2 * tile.resident)
        return turns * (tile_k + 256) + passing

    fewest = -(-depth // most_k)
    return min((-(-depth // (n * tile.step)) * tile.step for n in range(fewest, fewest + _MOST_PARTS)), key=cost)


def run(
    lowering: Lowering,
    op: str,
    variant: str,
    a: View,
    weights: Weights,
    acc: Expr,
    epilogue: Elementwise,
    *,
    warpgroups: bool,
    most_k: int = 1 << 24,
    units: View | None = None,
    decoding: Mapping[str, int | str] = {},
) -> None:
    """`a` is `(planes, matrices, rows, depth)`, in rows that start on 16-byte boundaries; uint16 is bfloat16.

    No task sums more than `most_k` terms. `units` are what the kernel divides each column's scales by.
    `decoding` has the defines for codes that are not integers.
    """
    (planes, matrices, rows, depth), (out, *_) = a.shape, epilogue.outputs
    codes, scale, offset, intercept, batch, k, n, _ = weights
    tile = _tile(weights, a, warpgroups)
    tiles = matrices * -(-rows // tile.rows) * -(-n.extent // tile.columns)
    tile_k = _tile_k(tile, tiles, depth, most_k, lowering.tuning.units)
    parts = -(-depth // tile_k)

    is_transposed = out.shape[-2] == rows > 1 and out.strides[-2] == 1 and out.strides[-1] != 1
    order = (*range(out.ndim - 2), out.ndim - 1, out.ndim - 2) if is_transposed else ()
    lanes = 4 if out.dtype.itemsize >= 4 else 8
    finish = binding.epilogue(lowering.tuning, epilogue, lanes, (acc,), order)
    files = ("codegen/hopper.cl",) * warpgroups + tuple(
        f"streamed/{name}.cl"
        for name in ("staging", "weights", "wgmma" if warpgroups else "mma", "infinities", "streamed")
    )
    program = writer.program(
        "streamed",
        files,
        (finish.function,),
        hopper.for_sm_90a if warpgroups else None,
        WARPGROUPS=int(warpgroups),
        ROWS=tile.rows,
        GROUP=tile.columns,
        STEP=tile.step,
        STAGES=tile.stages,
        RESIDENT=tile.resident,
        EXACT=int(acc.dtype == I32),
        A_SIGNED=int(a.dtype == np.int8),
        BFLOAT=int(a.dtype == np.uint16),
        PLANES=planes,
        BITS=_bits(weights),
        PACKED_BITS=weights.bits,
        SIGNED=int(on_host(codes.dtype).kind == "i"),
        K_CONTIGUOUS=int(weights.is_k_contiguous),
        ALIGNED=int(weights.is_aligned),
        BLOCK=weights.block,
        RUN=math.gcd(tile.step, weights.block),
        HAS_OFFSET=int(offset is not None),
        HAS_INTERCEPT=int(intercept is not None),
        SCALES_K_CONTIGUOUS=int(abs(k.strides[1]) < abs(n.strides[1])),
        TRANSPOSED=int(is_transposed),
        AHEAD='"256B"' if weights.is_aligned and weights.bits > 4 else '"128B"',
        **decoding,
    )
    numbers = [a.dtype.itemsize * x // 16 for x in (a.start, a.strides[1], a.strides[0], a.strides[2])]
    numbers += weights.layout
    for i, view in enumerate((scale, offset, intercept), 1):
        numbers += [view.start if view else 0, batch.strides[i], k.strides[i], n.strides[i]]
    sizes = geometry.struct_of(*numbers, matrices, rows, n.extent, depth, tile_k, parts)
    shared = []
    if parts > 1:
        shared = [lowering.allocate((parts, tiles, tile.rows, tile.columns), I32), View.of(np.zeros(tiles, I32))]
    read = [a, codes, scale if weights.block else None, offset, intercept, units, *(shared or (None, None))]
    arguments = [sizes, *((view or codes).buffer for view in read), *finish.arguments]
    amount = work.of(epilogue.exprs, out.shape, planes * depth // _SPEED) + matrices * depth * n.extent
    # A launch that stopped between slices would leave its counts unfinished.
    launch = Work(program, tiles * parts, tile.columns * (1 + warpgroups), amount, divisible=parts == 1)
    lowering.run(op, variant, launch, arguments, [*epilogue.outputs, *shared])


def in_place(a: View, matrices: int) -> View | None:
    """Rows `(..., depth)` as `run` takes them, if they lie that way."""
    found = a.try_reshape((1, matrices, a.size // matrices // a.shape[-1], a.shape[-1]))
    if found is None or found.strides[-1] != 1 or abs(found.strides[-2]) >= FAR:
        return None
    moves = [found.start, *(stride for n, stride in zip(found.shape[:-1], found.strides) if n > 1)]
    return None if any(x * a.dtype.itemsize % 16 for x in moves) else found


def padded(lowering: Lowering, planes: int, shape: Shape, dtype: DType, matrices: int) -> tuple[View, list[View]]:
    """New rows as `run` takes them, and each plane in `shape`."""
    depth, line = shape[-1], 128 // dtype.itemsize
    rows = math.prod(shape[:-1]) // matrices
    whole = lowering.allocate((planes, matrices, rows, -(-depth // line) * line), dtype).sliced(3, 0, depth)
    return whole, [whole.sliced(0, i, i + 1).reshape(shape) for i in range(planes)]
