"""8-bit rows times 4-bit weights in blocks, on x86's integer units; see `blocks.cl`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._ir import packings, work
from ..._ir.expr import F32
from ..._ir.primitives import Gemm
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from . import cpu, factors
from .tiled import weights_shape

_PANELS = "float_gemm/nibble_panels.cl"
_FEW_ROWS = 8
# Past this depth, a float32 total of runs would lose accuracy.
_MOST_K = 1 << 13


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
    shape = weights_shape(product, cut.matrices)
    readers = [
        binding.reader("scales", (right.scale,), product.inputs, shape, cpu.FORM),
        binding.reader("offsets", (right.offset.to(F32),), product.inputs, shape, cpu.FORM),
        binding.reader(
            "centre",
            ((left.storage.middle - left.offset).to(F32),),
            product.a_inputs,
            (*product.shape[:-1], 1),
            cpu.FORM,
        ),
    ]
    layout = geometry.struct_of(*weights.layout, cut.columns, cut.depth)
    packing = {"K_CONTIGUOUS": int(k_contiguous), "ODD": int(any(at % 2 for at in weights.layout))}
    packing["NIBBLES_SIGNED"] = int(right.storage.signed)
    nbytes = 64 + cut.matrices * -(-cut.columns // 32) * 2 * 64 * (-(-cut.depth // 256) * 32 + 1)
    details = nbytes, layout, cut.matrices * -(-cut.columns // 128), tuple(packing.items())
    kept = [lowering.packing(nbytes, _kept_codes, details, weights.codes)]
    for i, view in enumerate((weights.scale, weights.offset), 1):
        is_strided = view is not None and weights.k.strides[i] and abs(weights.columns.strides[i]) > 1
        if view is None or not is_strided or weights.k.blocks[i] != weights.block:
            kept.append(packings.ABSENT.buffer)
        else:
            stored = view.broadcast_to(shape if cut.matrices > 1 else view.shape).stored()
            kept.append(lowering.packing(4 * (stored.size + 32), _kept_parameters, (), stored))
    files = (*cpu.nibble_dots(lowering), "float_gemm/cpu.cl", _PANELS, "float_gemm/blocks.cl")
    cpu.launch(
        lowering,
        op,
        Gemm(product, factors.scaled(epilogue, product.acc, row_unit=product.a_inputs["a_scale"].distinct())),
        cut.evenly(tile_m, tile_n, lowering.tuning.units, _MOST_K),
        cpu.Kernel("blocks", files, [layout, cut.left.buffer, weights.codes.buffer, *kept], readers, (1, 1)),
        types=("uchar",),
        TILE_ROWS=tile_m,
        TILE_COLUMNS=tile_n,
        K_BLOCK=4096 if is_few else 512,
        BLOCK=math.gcd(weights.block, 64 if is_few and not k_contiguous else 256),
        WEIGHTS_BLOCK=weights.block or 1,
        HAS_OFFSETS=int(right.has_offset),
        A_SIGNED=int(left.storage.signed),
        A_CENTRED=int(left.has_offset or not left.storage.signed),
        **packing,
    )


def _kept_codes(lowering: Lowering, nbytes: int, layout: bytes, tasks: int, defines: Any, codes: View) -> View:
    packed = lowering.allocate((nbytes,), np.dtype("uint8"))
    program = writer.program(
        "keep", ("codegen/transpose.cl", _PANELS), LANES=cpu.LANES, WIDE=1, KEEPS=1, **dict(defines)
    )
    launch = Work(program, tasks, 1, work.of((), codes.shape))
    lowering.run("pack_right", "blocks", launch, [layout, codes.buffer, packed.buffer], [packed])
    return packed


def _kept_parameters(lowering: Lowering, stored: View) -> View:
    """With room for a last vector."""
    packed = lowering.allocate((16 + stored.size + cpu.LANES,), F32)
    elementwise.copy(lowering, "pack_right", View.of(1, F32), packed.sliced(0, 0, 1))
    elementwise.copy(lowering, "pack_right", stored, packed.sliced(0, 16, 16 + stored.size).reshape(stored.shape))
    return packed
