"""int8 products in Triton, fed by tensor descriptors: a program per tile, or persistent ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

DEPTH = 128


class Tiling(NamedTuple):
    """A persistent tiling has `resident` programs on each multiprocessor.

    They store a tile in `pieces`, since those share memory with the next tile's loads.
    """

    rows: int
    columns: int
    stages: int
    warps: int
    resident: int = 0
    pieces: int = 1

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}, {self.stages} stages" + (", persistent" if self.resident else "")


TILINGS = [
    Tiling(128, 256, 4, 8),
    Tiling(256, 128, 4, 8),
    Tiling(128, 128, 3, 4),
    Tiling(128, 256, 3, 8, resident=1, pieces=2),
    Tiling(128, 256, 4, 8, resident=1, pieces=4),
    Tiling(256, 128, 4, 8, resident=1, pieces=4),
    Tiling(128, 128, 3, 4, resident=2, pieces=4),
]


@triton.jit
def _corner(tile, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down bands of 2048 rows, so that those in flight share their operands in L2."""
    BAND: tl.constexpr = 2048 // ROWS
    in_band = BAND * tl.cdiv(n, COLUMNS)
    top = tile // in_band * BAND
    height = tl.minimum(tl.cdiv(m, ROWS) - top, BAND)
    return (top + tile % in_band % height) * ROWS, tile % in_band // height * COLUMNS


@triton.jit
def _store(c, row, column, sums, PIECES: tl.constexpr):
    if PIECES == 1:
        c.store([row, column], sums)
    else:
        HALF: tl.constexpr = sums.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, HALF)), (0, 2, 1)))
        _store(c, row, column, left, PIECES // 2)
        _store(c, row, column + HALF, right, PIECES // 2)


@triton.jit
def _sums(a, b, row, column, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for step in range(tl.cdiv(k, DEPTH)):
        sums = tl.dot(a.load([row, step * DEPTH]), b.load([column, step * DEPTH]).T, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def _product(
    a, b, c, m, n, k,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PIECES: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    if PROGRAMS == 0:
        row, column = _corner(tl.program_id(0), m, n, ROWS, COLUMNS)
        sums = _sums(a, b, row, column, k, ROWS, COLUMNS, DEPTH)
        i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        tl.store(c + i * n + j, sums, mask=(i < m) & (j < n))
    else:
        # The stores count tiles for themselves, which leaves the pipeliner free to run the loads ahead of them.
        stored = tl.program_id(0) - PROGRAMS
        for tile in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS), PROGRAMS, flatten=True):
            row, column = _corner(tile, m, n, ROWS, COLUMNS)
            sums = _sums(a, b, row, column, k, ROWS, COLUMNS, DEPTH)
            stored += PROGRAMS
            row, column = _corner(stored, m, n, ROWS, COLUMNS)
            _store(c, row, column, sums, PIECES)


def product(a: torch.Tensor, b: torch.Tensor, tiling: Tiling, multiprocessors: int):
    """A call that gives `a @ b.T`. Both are contiguous along the summed axis."""
    (m, k), n, (rows, columns, stages, warps, resident, pieces) = a.shape, len(b), tiling
    left, right = TensorDescriptor.from_tensor(a, [rows, DEPTH]), TensorDescriptor.from_tensor(b, [columns, DEPTH])
    tiles, programs = triton.cdiv(m, rows) * triton.cdiv(n, columns), resident * multiprocessors
    launch = _product[(min(tiles, programs or tiles),)]

    def call() -> torch.Tensor:
        c = torch.empty((m, n), dtype=torch.int32, device=a.device)
        out = TensorDescriptor.from_tensor(c, [rows, columns // pieces]) if resident else c
        launch(left, right, out, m, n, k, rows, columns, DEPTH, pieces, programs, num_stages=stages, num_warps=warps)
        return c

    return call
