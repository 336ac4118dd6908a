"""What an 8-bit product kernel says of itself: its files, and the packing that it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..._ir.expr import DType
from ..registry import Variant
from ..tuning import Tile


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmVariant(Variant):
    """The left factor is read as rows of `left_type` (None: its own) that start at multiples of `run` codes.

    The right factor is read as `[panel][depth / run][panel's columns][run]`, padded with zeros.
    """

    files: tuple[str, ...]
    left_type: DType | None
    run: int
    panels: bool  # whether a panel has as many columns as the tile has lanes, or just one
    most_panels: int = 1  # that it multiplies side by side
    signs: str | None = None  # whether the factors' signs must be "alike" or "unlike"
    words: int = 1  # runs that it takes at a time
    rows: int = 12  # that a tile should have a multiple of
    line: int = 0  # packed rows longer than this are padded to a multiple of it
    # Whether the kernel itself aligns, widens, shifts and sums left rows, and packs plain matrices.
    gathers: bool = False
    reads_patches: bool = False  # whether the left factor may be a convolution's view of an image
    pads_left: bool = False  # with zeros too, since anything else may be NaN
    speed: int = 1  # multiply-adds to a unit of work; see `_ir/work.py`
    defines: Callable[[Tile], dict[str, int]] = lambda _: {}  # with RESIDENT, so many groups per unit do all the tiles
    rewrite: Callable[[bytes], bytes] | None = None

    @property
    def step(self) -> str | None:
        """The file with its instruction, if it is one that `gemm/microkernel.cl` drives."""
        return self.files[-2] if self.files[-1] == "gemm/microkernel.cl" and self.words == 1 else None

    def shift_for(self, left: DType, right: DType) -> int:
        """What to add to the left codes, to give them the sign that the instruction wants."""
        if self.signs is None or (left == right) == (self.signs == "alike"):
            return 0
        return 128 if left.kind == "i" else -128
