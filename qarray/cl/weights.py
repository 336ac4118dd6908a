"""How a product's weights lie, for the kernels that read their codes without a generated function."""

from __future__ import annotations

from typing import NamedTuple

from .._base.checks import Shape
from .._ir.elements import bits_of
from .._ir.expr import I32
from .._ir.view import View
from .codegen import geometry
from .codegen.geometry import Axis

# Kernels keep positions within a tile in 32 bits.
FAR = 1 << 26


class Weights(NamedTuple):
    """The codes, and any parameters, with their walks over matrices, the depth and the columns."""

    codes: View
    scale: View | None
    offset: View | None
    intercept: View | None
    matrices: Axis
    k: Axis
    columns: Axis
    block: int  # 0 if a column has one grid

    @property
    def bits(self) -> int:
        return bits_of(self.codes.dtype)

    @property
    def is_k_contiguous(self) -> bool:
        return self.k.strides[0] == 1

    @property
    def pitch(self) -> int:
        return (self.columns if self.is_k_contiguous else self.k).strides[0]

    @property
    def layout(self) -> tuple[int, int, int]:
        """Where the codes start, how far apart their matrices are, and how far their lines."""
        return self.codes.start, self.matrices.strides[0], self.pitch

    @property
    def is_aligned(self) -> bool:
        """Whether every line starts on a 16-byte boundary, and has nibbles or whole bytes."""
        return self.bits % 4 == 0 and not any(at * self.bits % 128 for at in self.layout)


def weights_of(
    shape: Shape, codes: View, scale: View | None = None, offset: View | None = None, intercept: View | None = None
) -> Weights | None:
    """For views that broadcast to `(..., depth, columns)`, if a row or a column lies side by side."""
    views = [view or View.of(0, I32) for view in (codes, scale, offset, intercept)]
    *batch, k, columns = geometry.axes_of(shape, geometry.slots((), views))
    batch = geometry.merged(batch) if any(any(axis.strides) for axis in batch) else []
    block = max(k.blocks) if any(k.strides[1:]) else 0
    found = Weights(codes, scale, offset, intercept, batch[0] if batch else geometry.unit_axis(4), k, columns, block)
    if (
        len(batch) > 1
        or max(found.matrices.blocks + columns.blocks) > 1
        or max(k.extent, *map(abs, k.strides + columns.strides)) >= FAR
    ):
        return None
    if found.block % 16 or not (found.is_k_contiguous or columns.strides[0] == 1 or columns.extent == 1):
        return None
    return found
