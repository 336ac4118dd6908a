"""The kernels that can do an 8-bit product, best first, with the packing that each one reads."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..._ir.expr import DType
from ..tuning import Tile


@dataclass(frozen=True, eq=False)
class Variant:
    """The left factor is read as rows of `left_type` (None: its own) that start at multiples of `run` codes.

    The right factor is read as `[panel][depth / run][panel's columns][run]`, padded with zeros.
    The variant's tiles are in `tuning.py`.
    """

    name: str
    files: tuple[str, ...]
    needs: frozenset[str]
    left_type: DType | None
    run: int
    panels: bool  # whether a panel has as many columns as the tile has lanes, or just one
    signs: str | None = None  # whether the factors' signs must be "alike" or "unlike"
    line: int = 0  # packed rows longer than this are padded to a multiple of it
    gathers: bool = False  # whether the kernel itself aligns, widens, shifts and sums the rows of the left factor
    reads_patches: bool = False  # whether the left factor may be a convolution's view of an image
    speed: int = 1  # multiply-adds to a unit of work; see `_base/work.py`
    defines: Callable[[Tile], dict[str, int]] = lambda _: {}  # with RESIDENT, so many groups per unit do all the tiles
    rewrite: Callable[[bytes], bytes] | None = None

    def supports(self, features: frozenset[str]) -> bool:
        return self.needs <= features

    @property
    def step(self) -> str | None:
        """The file with its instruction, if it is one that `gemm/microkernel.cl` drives."""
        return self.files[-2] if self.files[-1] == "gemm/microkernel.cl" else None

    def shift_for(self, left: DType, right: DType) -> int:
        """What to add to the left codes, to give them the sign that the instruction wants."""
        if self.signs is None or (left == right) == (self.signs == "alike"):
            return 0
        return 128 if left.kind == "i" else -128


def _for_sm_90a(binary: bytes) -> bytes:
    """NVIDIA's OpenCL compiler knows neither sm_90a nor more than 48 KB of local memory, but its loader does.

    So the kernel hides such instructions in comments and declares a small array; this lifts both disguises.
    """
    ptx = re.sub(rb"\.target\s+sm_90\b", b".target sm_90a", binary)
    ptx = re.sub(rb"/\*sm_90a(.*?)\*/", rb"\1", ptx, flags=re.DOTALL)
    wanted = re.search(rb"/\*local_bytes (\d+) replaces (\d+), resident (\d+)\*/", ptx)
    if wanted is None:
        raise RuntimeError("the driver's PTX lacks the kernel's request for local memory")
    ptx = re.sub(rb"(\.reqntid[^\n]*\n)", rb"\1.minnctapersm %s\n" % wanted[3], ptx)
    return ptx.replace(b"[%s]" % wanted[2], b"[%s]" % wanted[1])


def _wgmma_defines(tile: Tile) -> dict[str, int]:
    local_bytes = tile.stages * (tile.rows + tile.columns) * 128 + 2048
    return {"LINE": 128, "WARP_COLUMNS": tile.columns, "RESIDENT": 228 * 1024 // local_bytes}


_MMA = Variant(
    "mma",
    files=("gemm/gemm.cl", "gemm/staging.cl", "gemm/mma.cl"),
    needs=frozenset({"mma"}),
    left_type=None,
    run=16,
    line=128,
    panels=False,
    reads_patches=True,
    speed=64,
    defines=lambda _: {"LINE": 64, "WARP_COLUMNS": 32},
)
_WGMMA = replace(
    _MMA,
    name="wgmma",
    files=("gemm/gemm.cl", "gemm/staging.cl", "gemm/wgmma.cl"),
    needs=frozenset({"wgmma"}),
    defines=_wgmma_defines,
    rewrite=_for_sm_90a,
)
_AVX2 = Variant(
    "avx2",
    files=("gemm/gemm.cl", "gemm/avx2.cl", "gemm/microkernel.cl"),
    needs=frozenset({"avx2"}),
    left_type=None,
    run=2,
    panels=True,
    gathers=True,
    reads_patches=True,
)
_VNNI = replace(
    _AVX2,
    name="vnni",
    files=("gemm/gemm.cl", "gemm/vnni.cl", "gemm/microkernel.cl"),
    needs=frozenset({"vnni"}),
    run=4,
    signs="unlike",
)
_NEON = replace(
    _VNNI,
    name="neon",
    files=("gemm/gemm.cl", "gemm/neon.cl", "gemm/microkernel.cl"),
    needs=frozenset({"neon"}),
    signs="alike",
)
_DOT = replace(
    _VNNI,
    name="dot",
    files=("gemm/gemm.cl", "gemm/khr_dot.cl", "gemm/microkernel.cl"),
    needs=frozenset({"dot"}),
    gathers=False,
    reads_patches=False,
)
_PORTABLE = Variant(
    "portable",
    files=("gemm/gemm.cl", "gemm/portable.cl"),
    needs=frozenset(),
    left_type=np.dtype("float32"),
    run=1,
    panels=True,
)

VARIANTS = {variant.name: variant for variant in (_WGMMA, _MMA, _VNNI, _AVX2, _NEON, _DOT, _PORTABLE)}
