"""The floating-point product, whose right factor is dequantized as it is read."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir.expr import Expr
from ..._ir.primitives import Fold, Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..codegen.geometry import Bound, Layouts
from ..codegen.writer import Program
from ..map import elementwise
from ..reduce import folding
from ..runtime.queue import Launch, Runtime
from ..tuning import Tuning
from . import gemv

_FEW_ROWS = 4


def run(runtime: Runtime, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> None:
    *batch, rows, depth = a.shape
    columns = out.shape[-1]
    views = [inputs[name] for name in e.names((b,))]
    if all(math.prod(view.shape[:-2]) == 1 for view in views):
        batch, rows = [1] * len(batch), rows * math.prod(batch)
    if gemv.attempt(runtime, op, a, b, inputs, out):
        return
    if rows <= _FEW_ROWS or columns == 1:
        _dot_products(runtime, op, a, b, inputs, out)
        return
    tuning, matrices = runtime.tuning, math.prod(batch)
    tile = tuning.floating
    program, bound = _plan(tuning, b, (*batch, depth, columns), geometry.layouts(views))
    left = elementwise.reshaped(runtime, op, a, (matrices, rows, depth))
    sizes = geometry.struct_of(left.start, *left.strides, out.start, rows, columns, depth)
    tiles = matrices * -(-rows // tile.rows) * -(-columns // tile.columns)
    launch = Launch(program, tiles, tile.group, 2 * out.size * depth)
    runtime.run(op, "portable", launch, [sizes, left.buffer, out.buffer, *bound.arguments(views)], [out])


def _dot_products(runtime: Runtime, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> None:
    """With few rows the time goes on reading the weights, and a reduction reads them in order however they lie."""
    *batch, rows, depth = a.shape
    shape = (rows, *batch, depth, out.shape[-1])
    rows_first = [len(batch), *range(len(batch)), len(batch) + 1]
    left = a.transposed(rows_first).reshape((*shape[:-1], 1))
    fold = Fold("sum", e.add, e.variable("left", a.dtype) * b)
    then = Stage((fold.result,), (out.transposed(rows_first).reshape((*shape[:-2], 1, shape[-1])),), {})
    folding.run(runtime, op, shape, (len(shape) - 2,), (fold,), {**inputs, "left": left}, then)


@functools.lru_cache(maxsize=1024)
def _plan(tuning: Tuning, b: Expr, shape: Shape, layouts: Layouts) -> tuple[Program, Bound]:
    operands = geometry.slots(layouts)
    *rows, column = geometry.axes_of(shape, operands)
    tile = tuning.floating
    form = geometry.form_for(tuning, tile.lanes, shape, operands)
    bound = geometry.bind("weights", (b,), e.names((b,)), operands, geometry.merged(rows), column, form=form)
    program = writer.program(
        "float_matmul",
        ("float_gemm/tiled.cl",),
        (bound.function,),
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        REAL=writer.computed_type(b.dtype),
    )
    return program, bound
