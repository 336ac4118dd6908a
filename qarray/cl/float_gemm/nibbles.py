"""A few float rows times packed weights that lie along the depth, on a CPU; see `nibbles.cl`."""

from __future__ import annotations

import math
from typing import Any

from ..._formats.codebooks import Codebook
from ..._ir import expr as e
from ..._ir.elements import group_of, is_packed
from ..._ir.view import View
from ..codegen import binding, geometry
from ..registry import Choice
from ..runtime.lowering import Lowering
from ..tuning import even
from . import cpu, factors
from .tiled import weights_shape

_ROWS = 4
# The rows' part of a task stays in the first two caches.
_FLOATS = 1 << 14
# Codes are fetched this many ahead.
_AHEAD = 1 << 14
_MOST_FLAT = 128  # blocks in a column


def accepts(gemm: Any) -> bool:
    form = factors.right_form(gemm.product)
    weights = factors.unpacked(gemm.product) if form else None
    if form is None or weights is None or not is_packed(weights.codes.dtype) or not weights.is_k_contiguous:
        return False
    group = group_of(weights.codes.dtype)
    is_known = weights.bits > 1 and (form.storage.is_uniform or weights.bits <= 4)
    return is_known and not any(at % group for at in weights.layout)


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, units = gemm.product.with_floats(lowering), lowering.tuning.units
    form, weights = factors.right_form(product), factors.unpacked(product)
    assert form is not None and weights is not None
    storage, per_lane = form.storage, 8 if weights.bits in (2, 4) else 4
    depth, columns, block = product.depth, product.columns, math.gcd(weights.block, per_lane * cpu.LANES)
    cut = cpu.Cut.of(lowering, "pack_left", product, weights.matrices.extent, dense_rows=True)
    tile_m, tile_n = even(cut.rows, _ROWS, 1), cpu.column_share(columns, 2 * units)
    cut = cut.into(tile_m, tile_n, units, most_k := _FLOATS // tile_m // 256 * 256)

    def by_block(view: View) -> View:
        """With columns for rows, and an element for each of the kernel's blocks."""
        view = view.broadcast_to((*view.shape[:-2], depth, columns)).swapped()
        spread = view.blocks and (*view.blocks[:-1], max(view.blocks[-1] // block, 1))
        return view._replace(shape=(*view.shape[:-1], -(-depth // block)), blocks=spread)

    shape = (*weights_shape(product, cut.matrices)[:-2], columns, -(-depth // block))
    inputs = {name: by_block(view) for name, view in product.inputs.items() if name != "b"}
    line = (*shape[:-2], 1, columns * shape[-1])
    flat = {
        name: found
        for name, view in inputs.items()
        if max(view.blocks or (1,)) == 1 and (found := view.broadcast_to(shape).try_reshape(line))
    }
    if is_flat := shape[-1] <= _MOST_FLAT and cut.tile_k >= depth and flat.keys() == inputs.keys():
        inputs, shape = flat, line
    parameters = form.scale, form.offset - storage.low, form.intercept
    table = {"TABLE": e.listed(storage.entries)} if isinstance(storage, Codebook) else {}
    readers = [binding.reader("parameters", parameters, inputs, shape, cpu.FORM)]
    arguments = [geometry.struct_of(*weights.layout, -(-_AHEAD // cut.tile_k)), cut.left.buffer, weights.codes.buffer]
    # With more rows, making floats of the codes is shared among them, and is as quick.
    has_digits = "avx2" in lowering.features and per_lane == 8 and tile_m <= 2 and not table
    files = (*cpu.nibble_dots(lowering) * has_digits, "float_gemm/cpu.cl", "float_gemm/nibbles.cl")
    cpu.launch(
        lowering,
        op,
        gemm,
        cut,
        cpu.Kernel("nibbles", files, arguments, readers, (2, 2)),
        K_CONTIGUOUS=1,
        ROWS=tile_m,
        MOST_K=most_k,
        IS_FLAT=int(is_flat),
        MOST_FLAT=_MOST_FLAT,
        DIGITS=int(has_digits),
        BLOCK=block,
        BITS=weights.bits,
        PER_LANE=per_lane,
        SIGNED=int(storage.low < 0),
        OFFSETS_VARY=int(weights.k.strides[2] != 0),
        HAS_INTERCEPT=int(storage.has_intercept),
        CODES_CACHE=1,
        **table,
    )
