"""A few float rows times packed weights that lie along the depth, on a CPU; see `nibbles.cl`."""

from __future__ import annotations

import math
from typing import Any

from ..._formats.codebooks import Codebook
from ..._ir import expr as e
from ..._ir import work
from ..._ir.elements import group_of, is_packed
from ..._ir.expr import F32
from ..._ir.primitives import Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from . import blocks, cpu, factors
from .tiled import add_parts

_LANES, _ROWS = 16, 4
# The rows' part of a task stays in the first two caches.
_FLOATS = 1 << 14
# Codes are fetched this many ahead.
_AHEAD = 1 << 14


def accepts(gemm: Any) -> bool:
    form, weights = factors.right_form(gemm.product), factors.weights(gemm.product)
    if form is None or weights is None or not is_packed(weights.codes.dtype) or not weights.is_down:
        return False
    moves, group = (weights.codes.start, weights.matrices.strides[0], weights.pitch), group_of(weights.codes.dtype)
    return (form.storage.is_uniform or weights.bits <= 4) and not any(at % group for at in moves)


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, then, units = gemm.product.with_floats(lowering), gemm.then, lowering.tuning.units
    form, weights, acc = factors.right_form(product), factors.weights(product), product.acc
    assert form is not None and weights is not None
    depth, columns, matrices = product.depth, product.columns, weights.matrices.extent
    storage, per_lane = form.storage, 8 if weights.bits == 4 else 4
    rows, block = math.prod(product.shape[:-1]) // matrices, math.gcd(weights.block, per_lane * _LANES)
    left = elementwise.dense_rows(lowering, "pack_left", product.a, (matrices, rows, depth))
    high = cpu.even(rows, _ROWS, 1)
    broad = cpu.even(columns, min(max(columns // (4 * units), _LANES), 256), _LANES)
    cut = cpu.with_depth(matrices, rows, depth, columns, high, broad, units, deepest := _FLOATS // high // 256 * 256)
    parts = -(-depth // cut.deep)
    first = then if parts == 1 else Stage((acc,), (lowering.allocate((parts, *product.shape), F32),), {})
    later = [first.inputs[name] for name in e.names(first.exprs) if name != "acc"]
    layouts = geometry.layouts(later, first.outputs)
    epilogue = geometry.bind_epilogue(lowering.tuning, first.exprs, layouts, _LANES, (acc,), wide=True)

    def by_block(view: View) -> View:
        """With columns for rows, and an element for each of the kernel's blocks."""
        view = view.broadcast_to((*view.shape[:-2], depth, columns)).swapped()
        spread = view.blocks and (*view.blocks[:-1], max(view.blocks[-1] // block, 1))
        return view._replace(shape=(*view.shape[:-1], -(-depth // block)), blocks=spread)

    shape = (*(product.shape[:-2] if matrices > 1 else ()), columns, -(-depth // block))
    inputs = {name: by_block(view) for name, view in product.inputs.items() if name != "b"}
    exprs = (form.scale, (form.offset - storage.low).to(F32), form.intercept)
    parameters, read = blocks.bound("parameters", exprs, inputs, shape)
    table = {"TABLE": e.listed(storage.entries)} if isinstance(storage, Codebook) else {}
    program = writer.program(
        "float_matmul",
        ("codegen/transpose.cl", "float_gemm/cpu.cl", "float_gemm/nibbles.cl"),
        (parameters.function, epilogue.function),
        REAL="float",
        DOWN=1,
        ROWS=high,
        DEEPEST=deepest,
        BLOCK=block,
        BITS=weights.bits,
        PER_LANE=per_lane,
        SIGNED=int(storage.low < 0),
        OFFSETS_VARY=int(weights.k.strides[2] != 0),
        HAS_INTERCEPT=int(storage.has_intercept),
        CODES_CACHE=1,
        **table,
    )
    sizes = geometry.struct_of(left.start, *left.strides, matrices, rows, columns, depth, *cut)
    lying = geometry.struct_of(weights.codes.start, weights.matrices.strides[0], weights.pitch, -(-_AHEAD // cut.deep))
    tasks = parts * matrices * -(-rows // cut.high) * -(-columns // cut.broad)
    launch = Work(program, tasks, 1, work.of(first.exprs, product.shape, 2 * depth) + 2 * matrices * depth * columns)
    arguments = [sizes, lying, left.buffer, weights.codes.buffer, *read]
    lowering.run(op, "nibbles", launch, arguments + epilogue.arguments([*later, *first.outputs]), first.outputs)
    if parts > 1:
        add_parts(lowering, op, "nibbles", first.outputs[0], then)
