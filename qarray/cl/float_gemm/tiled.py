"""The floating-point product, whose right factor is dequantized as it is read."""

from __future__ import annotations

import math
from typing import Any

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir import work
from ..._ir.primitives import FloatProduct, Fold, Reduction, Stage
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..map import elementwise
from ..reduce import folding
from ..registry import Choice
from ..runtime.lowering import Lowering, Work


def matrices_and_rows(product: FloatProduct) -> tuple[int, int]:
    """Batch axes count as more rows if they all meet one matrix of weights."""
    *batch, rows, _ = product.a.shape
    shared = all(math.prod(view.shape[:-2]) == 1 for view in product.inputs.values())
    return (1, math.prod(batch) * rows) if shared else (math.prod(batch), rows)


def weights_shape(product: FloatProduct, matrices: int | None = None) -> Shape:
    """With the result's batch axes, unless the kernel takes the weights as one matrix."""
    return (*(() if matrices == 1 else product.shape[:-2]), product.depth, product.columns)


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, then, tile = gemm.product.with_floats(lowering), gemm.then, chosen.tile
    (matrices, rows), depth, columns = matrices_and_rows(product), product.depth, product.columns
    shape, tuning = weights_shape(product, matrices), lowering.tuning
    operands = geometry.slots(product.inputs[name] for name in e.names((product.b,)))
    form = geometry.form_for(tuning, tile.lanes, shape, operands)
    epilogue = binding.epilogue(tuning, then, tile.lanes, (product.acc,), wide=form.wide)
    weights = binding.reader("weights", (product.b,), product.inputs, shape, form._replace(wide=epilogue.function.wide))
    program = writer.program(
        "float_matmul",
        ("float_gemm/tiled.cl",),
        (weights.function, epilogue.function),
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        REAL=writer.computed_type(product.b.dtype),
    )
    left = elementwise.reshaped(lowering, op, product.a, (matrices, rows, depth))
    sizes = geometry.struct_of(left.start, *left.strides, rows, columns, depth)
    tiles = matrices * -(-rows // tile.rows) * -(-columns // tile.columns)
    launch = Work(program, tiles, tile.group, work.of(then.exprs, product.shape, 2 * depth))
    lowering.run(op, "portable", launch, [sizes, left.buffer, *weights.arguments, *epilogue.arguments], then.outputs)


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
    inputs = {**product.inputs, "left": left}
    folding.run(lowering, op, Reduction(shape, (len(shape) - 2,), (fold,), inputs, then), "reduction")
