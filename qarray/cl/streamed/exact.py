"""The exact product of bytes with weights of 2 to 8 bits, which are never packed."""

from __future__ import annotations

from typing import Any

from ..._ir.elements import bits_of, is_packed
from ..._ir.expr import I32
from ..._ir.primitives import Product
from ..gemm import offsets, packing, tiles
from ..map import elementwise
from ..registry import Choice, Variant
from ..runtime.lowering import Lowering
from ..weights import Weights, weights_of
from . import launch

_FEW_ROWS, _LEAST_COLUMNS = 64, 96


def _weights(product: Product) -> Weights | None:
    *batch, _, columns = product.shape
    return weights_of((*batch, product.depth, columns), product.b.swapped())


def accepts(gemm: Any) -> bool:
    product: Product = gemm.product
    is_simple = product.depth_axes == 1 and product.acc.dtype == I32 and bits_of(product.b.dtype) > 1
    return is_simple and _weights(product) is not None


def suits(gemm: Any) -> bool:
    """With many rows, the kernels that read both factors from local memory are faster, if they need no packing."""
    product: Product = gemm.product
    if tiles.rows_of(product) <= _FEW_ROWS:
        return True
    if bits_of(product.b.dtype) % 4:  # it would widen them again for each tile of rows
        return False
    return product.shape[-1] >= _LEAST_COLUMNS and (
        is_packed(product.b.dtype) or not packing.is_readable(product.b, 16)
    )


def lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, epilogue = gemm
    weights, a = _weights(product), product.a.broadcast_to((*product.shape[:-1], product.depth))
    assert weights is not None
    matrices = weights.matrices.extent
    rows = None if is_packed(a.dtype) else launch.in_place(a, matrices)
    if rows is None:
        rows, (inside,) = launch.padded(lowering, 1, a.shape, product.types[0], matrices)
        elementwise.copy(lowering, "pack_left", a, inside)
    epilogue = offsets.on_raw_sums(lowering, product, epilogue, I32)
    warpgroups = "wgmma" in lowering.features and rows.shape[2] > 32
    launch.run(lowering, op, "streamed", rows, weights, tiles.RAW, epilogue, warpgroups=warpgroups)


VARIANT = Variant("streamed", lower, frozenset({"mma"}), accepts, suits=suits)
