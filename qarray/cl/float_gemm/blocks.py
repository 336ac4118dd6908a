"""8-bit rows times 4-bit weights in blocks, on x86's integer units; see `blocks.cl`."""

from __future__ import annotations

import math
from typing import Any

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import F32, Expr
from ..._ir.primitives import Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from . import cpu, factors
from .tiled import add_parts

_LANES, _FEW_ROWS = 16, 8
# Past this depth, a float32 total of the shortest passes would lose accuracy.
_DEEPEST = 1 << 14


def accepts(gemm: Any) -> bool:
    left, weights = factors.left_form(gemm.product), factors.weights(gemm.product)
    if left is None or weights is None or not left.storage.is_affine or left.storage.bits != 8:
        return False
    right = factors.right_form(gemm.product)
    return right is not None and right.storage.is_affine and weights.bits == 4 and weights.block % 32 == 0


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    (product, then), units = gemm, lowering.tuning.units
    form, weights, acc = factors.left_form(product), factors.weights(product), product.acc
    assert form is not None and weights is not None
    codes, depth, columns, down = weights.codes, product.depth, product.columns, weights.is_down
    matrices = weights.matrices.extent
    rows = math.prod(product.shape[:-1]) // matrices
    left = elementwise.dense_rows(lowering, "pack_left", product.a, (matrices, rows, depth))

    # With few rows the time goes on reading the weights, so that is done in long pieces.
    is_few = rows <= _FEW_ROWS
    high, broad = (_FEW_ROWS, 256 if down else 4096) if is_few else (192, 256)
    deep = 64 if is_few and not down else 512
    cut = cpu.cut_evenly(matrices, rows, depth, columns, high, broad, units, _DEEPEST)
    then = factors.scaled(then, acc, row_unit=product.a_inputs["a_scale"].distinct())
    parts = -(-depth // cut.deep)
    first = then if parts == 1 else Stage((acc,), (lowering.allocate((parts, *product.shape), F32),), {})
    later = [first.inputs[name] for name in e.names(first.exprs) if name != "acc"]
    layouts = geometry.layouts(later, first.outputs)
    epilogue = geometry.bind_epilogue(lowering.tuning, first.exprs, layouts, _LANES, (acc,), wide=True)

    right = factors.right_form(product)
    assert right is not None
    batch = product.shape[:-2] if matrices > 1 else ()
    offset = (right.offset - right.storage.low).to(F32)
    parameters, read = bound("parameters", (right.scale, offset), product.inputs, (*batch, depth, columns))
    centre, read_left = bound(
        "centre", ((form.storage.middle - form.offset).to(F32),), product.a_inputs, (*product.shape[:-1], 1)
    )
    program = writer.program(
        "float_matmul",
        (
            "codegen/transpose.cl",
            *["gemm/vnni.cl"] * ("vnni" in lowering.features),
            "float_gemm/cpu.cl",
            "float_gemm/blocks.cl",
        ),
        (parameters.function, centre.function, epilogue.function),
        types=("uchar",),
        REAL="float",
        DOWN=int(down),
        TILE_ROWS=high,
        TILE_COLUMNS=broad,
        STRETCH=4096 if is_few and down else deep,
        DEEP=deep,
        SLAB=16 if down else 128,
        BLOCK=math.gcd(weights.block, deep, 256),
        ODD=int(any(at % 2 for at in (codes.start, weights.matrices.strides[0], weights.pitch))),
        NIBBLES_SIGNED=int(right.storage.signed),
        A_SIGNED=int(form.storage.signed),
        A_CENTRED=int(form.has_offset or not form.storage.signed),
        B_SIGNED=0,
        B_CODE="uchar",
        B_SPACE="",
    )
    sizes = geometry.struct_of(left.start, *left.strides, matrices, rows, columns, depth, *cut)
    lying = geometry.struct_of(codes.start, weights.matrices.strides[0], weights.pitch)
    tasks = parts * matrices * -(-rows // cut.high) * -(-columns // cut.broad)
    launch = Work(program, tasks, 1, work.of(first.exprs, product.shape, depth) + matrices * depth * columns)
    arguments = [sizes, lying, left.buffer, codes.buffer, *read, *read_left]
    lowering.run(op, "blocks", launch, arguments + epilogue.arguments([*later, *first.outputs]), first.outputs)
    if parts > 1:
        add_parts(lowering, op, "blocks", first.outputs[0], then)


def bound(name: str, exprs: tuple[Expr, ...], inputs: Any, shape: tuple[int, ...]) -> tuple[geometry.Bound, list[Any]]:
    """A function whose lanes run along the last axis of `shape`, and its arguments."""
    views: list[View] = [inputs[variable] for variable in e.names(exprs)]
    operands = geometry.slots(geometry.layouts(views))
    *rows, column = geometry.axes_of(shape, operands)
    form = geometry.Form(_LANES, wide=True, aligns=False)
    found = geometry.bind(name, exprs, e.names(exprs), operands, geometry.merged(rows), column, form=form)
    return found, found.arguments(views)
