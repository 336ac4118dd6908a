"""The floating-point product, whose right factor is dequantized as it is read."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import Expr
from ..._ir.primitives import FloatProduct, Fold, Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..codegen.geometry import Bound, Layouts
from ..codegen.writer import Program
from ..map import elementwise
from ..reduce import folding
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from ..tuning import Tile, Tuning


def matrices_and_rows(product: FloatProduct) -> tuple[int, int]:
    """Batch axes count as more rows if they all meet one matrix of weights."""
    *batch, rows, _ = product.a.shape
    shared = all(math.prod(view.shape[:-2]) == 1 for view in product.inputs.values())
    return (1, math.prod(batch) * rows) if shared else (math.prod(batch), rows)


def add_parts(lowering: Lowering, op: str, variant: str, partials: View, then: Stage) -> None:
    """The epilogue, on the sums over the first axis."""
    fold = Fold("acc", e.add, e.variable("part", partials.dtype))
    then = then._replace(outputs=tuple(out.broadcast_to((1, *out.shape)) for out in then.outputs))
    folding.run(lowering, op, partials.shape, (0,), (fold,), {"part": partials}, then, variant)


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, then, tile = gemm.product.with_floats(lowering), gemm.then, chosen.tile
    (matrices, rows), depth, columns = matrices_and_rows(product), product.depth, product.columns
    weights = [product.inputs[name] for name in e.names((product.b,))]
    later = [then.inputs[name] for name in e.names(then.exprs) if name != "acc"]
    shape = (*(product.shape[:-2] if matrices > 1 else ()), depth, columns)
    layouts = geometry.layouts(weights), geometry.layouts(later, then.outputs)
    program, reading, epilogue = _plan(lowering.tuning, tile, product.b, shape, then.exprs, *layouts)
    left = elementwise.reshaped(lowering, op, product.a, (matrices, rows, depth))
    sizes = geometry.struct_of(left.start, *left.strides, rows, columns, depth)
    tiles = matrices * -(-rows // tile.rows) * -(-columns // tile.columns)
    launch = Work(program, tiles, tile.group, work.of(then.exprs, product.shape, 2 * depth))
    arguments = [sizes, left.buffer, *reading.arguments(weights), *epilogue.arguments([*later, *then.outputs])]
    lowering.run(op, "portable", launch, arguments, then.outputs)


def as_reduction(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    """With few rows the time goes on reading the weights, and a reduction reads them in order however they lie."""
    product, then = gemm.product.with_floats(lowering), gemm.then
    *batch, rows, depth = product.a.shape
    shape = (rows, *batch, depth, product.columns)
    rows_first = [len(batch), *range(len(batch)), len(batch) + 1]

    def kept(view: View) -> View:
        return view.transposed(rows_first).reshape((*shape[:-2], 1, shape[-1]))

    left = product.a.transposed(rows_first).reshape((*shape[:-1], 1))
    fold = Fold("acc", e.add, e.variable("left", left.dtype) * product.b)
    then = Stage(then.exprs, tuple(map(kept, then.outputs)), {name: kept(view) for name, view in then.inputs.items()})
    folding.run(lowering, op, shape, (len(shape) - 2,), (fold,), {**product.inputs, "left": left}, then, "reduction")


@functools.lru_cache(maxsize=1024)
def _plan(
    tuning: Tuning, tile: Tile, b: Expr, shape: Shape, exprs: tuple[Expr, ...], layouts: Layouts, later: Layouts
) -> tuple[Program, Bound, Bound]:
    operands = geometry.slots(layouts)
    *rows, column = geometry.axes_of(shape, operands)
    form = geometry.form_for(tuning, tile.lanes, shape, operands + geometry.slots(later))
    epilogue = geometry.bind_epilogue(tuning, exprs, later, tile.lanes, (e.variable("acc", b.dtype),), wide=form.wide)
    form = form._replace(wide=epilogue.function.wide)
    reading = geometry.bind("weights", (b,), e.names((b,)), operands, geometry.merged(rows), column, form=form)
    program = writer.program(
        "float_matmul",
        ("float_gemm/tiled.cl",),
        (reading.function, epilogue.function),
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        REAL=writer.computed_type(b.dtype),
    )
    return program, reading, epilogue
