"""8-bit rows times 4-bit weights in blocks, on x86's integer units; see `blocks.cl`."""

from __future__ import annotations

import math
from typing import Any

from ..._ir.expr import F32
from ..._ir.primitives import Gemm
from ..codegen import binding, geometry
from ..registry import Choice
from ..runtime.lowering import Lowering
from . import cpu, factors
from .tiled import weights_shape

_FEW_ROWS = 8
# Past this depth, a float32 total of the shortest passes would lose accuracy.
_MOST_K = 1 << 14


def accepts(gemm: Any) -> bool:
    left, right = factors.left_form(gemm.product), factors.right_form(gemm.product)
    if left is None or right is None or not (left.storage.is_affine and right.storage.is_affine):
        return False
    weights = factors.unpacked(gemm.product)
    return weights is not None and left.storage.bits == 8 and weights.bits == 4 and weights.block % 32 == 0


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, epilogue = gemm
    left, right, weights = factors.left_form(product), factors.right_form(product), factors.unpacked(product)
    assert left is not None and right is not None and weights is not None
    cut = cpu.Cut.of(lowering, "pack_left", product, weights.matrices.extent, dense_rows=True)

    # With few rows the time goes on reading the weights, so that is done in long pieces.
    is_few, k_contiguous = cut.rows <= _FEW_ROWS, weights.is_k_contiguous
    tile_m, tile_n = (_FEW_ROWS, 256 if k_contiguous else 4096) if is_few else (192, 256)
    slab_k = 64 if is_few and not k_contiguous else 512
    parameters = right.scale, (right.offset - right.storage.low).to(F32)
    centre = (left.storage.middle - left.offset).to(F32)
    readers = [
        binding.reader("parameters", parameters, product.inputs, weights_shape(product, cut.matrices), cpu.FORM),
        binding.reader("centre", (centre,), product.a_inputs, (*product.shape[:-1], 1), cpu.FORM),
    ]
    files = (*["gemm/vnni.cl"] * ("vnni" in lowering.features), "float_gemm/cpu.cl", "float_gemm/blocks.cl")
    arguments = [geometry.struct_of(*weights.layout), cut.left.buffer, weights.codes.buffer]
    cpu.launch(
        lowering,
        op,
        Gemm(product, factors.scaled(epilogue, product.acc, row_unit=product.a_inputs["a_scale"].distinct())),
        cut.evenly(tile_m, tile_n, lowering.tuning.units, _MOST_K),
        cpu.Kernel("blocks", files, arguments, readers, (1, 1)),
        types=("uchar",),
        K_CONTIGUOUS=int(k_contiguous),
        TILE_ROWS=tile_m,
        TILE_COLUMNS=tile_n,
        K_BLOCK=4096 if is_few and k_contiguous else slab_k,
        SLAB_K=slab_k,
        SLAB=16 if k_contiguous else 128,
        BLOCK=math.gcd(weights.block, slab_k, 256),
        ODD=int(any(at % 2 for at in weights.layout)),
        NIBBLES_SIGNED=int(right.storage.signed),
        A_SIGNED=int(left.storage.signed),
        A_CENTRED=int(left.has_offset or not left.storage.signed),
        B_SIGNED=0,
        B_CODE="uchar",
        B_SPACE="",
    )
