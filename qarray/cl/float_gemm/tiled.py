"""The floating-point product, whose right factor is dequantized as it is read."""

from __future__ import annotations

import math
from typing import Any

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir import work
from ..._ir.primitives import FloatProduct
from ..codegen import binding, geometry, writer
from ..map import elementwise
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
    product, epilogue, tile = gemm.product.with_floats(lowering), gemm.epilogue, chosen.tile
    (matrices, rows), depth, columns = matrices_and_rows(product), product.depth, product.columns
    shape, tuning = weights_shape(product, matrices), lowering.tuning
    operands = geometry.slots(product.inputs[name] for name in e.names((product.b,)))
    form = geometry.form_for(tuning, tile.lanes, shape, operands)
    finish = binding.epilogue(tuning, epilogue, tile.lanes, (product.acc,), wide=form.wide)
    weights = binding.reader("weights", (product.b,), product.inputs, shape, form._replace(wide=finish.function.wide))
    program = writer.program(
        "float_matmul",
        ("float_gemm/tiled.cl",),
        (weights.function, finish.function),
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        REAL=writer.computed_type(product.b.dtype),
    )
    left = elementwise.reshaped(lowering, op, product.a, (matrices, rows, depth))
    sizes = geometry.struct_of(left.start, *left.strides, rows, columns, depth)
    tiles = matrices * -(-rows // tile.rows) * -(-columns // tile.columns)
    launch = Work(program, tiles, tile.group, work.of(epilogue.exprs, product.shape, 2 * depth))
    lowering.run(op, "portable", launch, [sizes, left.buffer, *weights.arguments, *finish.arguments], epilogue.outputs)
