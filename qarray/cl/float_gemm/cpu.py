"""Float products on a CPU, of any shape and format. Both kernels read the weights as they lie; see `cpu.cl`."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ..._ir import expr as e
from ..._ir import work
from ..._ir.elements import is_packed
from ..._ir.expr import Expr
from ..._ir.primitives import FloatProduct, Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from .tiled import add_parts, matrices_and_rows

_LANES, _RUN, _THIN_ROWS, _THIN_COLUMNS = 16, 32, 4, 4096
# Past this depth, a float32 total of stretches would lose accuracy.
_DEEPEST = 1 << 16
_LEAST_SHARED_WORK = 1 << 17


class _Cut(NamedTuple):
    """The rows, columns and depth of one task."""

    high: int
    broad: int
    deep: int


def thin(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, then = gemm.product.with_floats(lowering), gemm.then
    (matrices, rows), units = matrices_and_rows(product), lowering.tuning.units
    if product.a.strides[-1] != 1:
        scattered, product = product.a, product._replace(a=lowering.allocate(product.a.shape, product.a.dtype))
        elementwise.copy(lowering, op, scattered, product.a)
    high = even(rows, _THIN_ROWS, 1)
    if _is_down(product):
        broad = even(product.columns, min(max(product.columns // (8 * units), _LANES), 256), _LANES)
    else:  # long pieces of each row of weights, and as many for each core
        pieces = -(-product.columns // _THIN_COLUMNS)
        pieces = -(-pieces // units) * units if product.columns >= 1024 * units and matrices == 1 else pieces
        broad = even(product.columns, -(-product.columns // pieces), 4 * _LANES)
    defines = {"ROWS": high, "TILE_COLUMNS": _THIN_COLUMNS, "FETCHES": 1 if is_packed(_codes(product).dtype) else 2}
    defines["SCALES_VARY"] = int(any(_depth_axis(product, _factors(product)["scales"]).strides))
    cut = with_depth(matrices, rows, product.depth, product.columns, high, broad, units)
    _run(lowering, op, "thin", product, then, cut, defines)


def panels(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, then, tile, units = gemm.product.with_floats(lowering), gemm.then, chosen.tile, lowering.tuning.units
    matrices, rows = matrices_and_rows(product)
    cut = cut_evenly(matrices, rows, product.depth, product.columns, tile.rows, tile.columns, units)
    _run(lowering, op, "panels", product, then, cut, {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns})


def cut_evenly(
    matrices: int, rows: int, depth: int, columns: int, high: int, broad: int, units: int, deepest: int = _DEEPEST
) -> _Cut:
    """Into tasks of at most `high` x `broad`. The longer side is cut until the cores have even shares."""
    high, broad = min(even(rows, high, 12), high), even(columns, broad, 32)
    while (tasks := matrices * -(-rows // high) * -(-columns // broad)) % units and tasks < 8 * units:
        if max(high, broad) <= 48:
            break
        if high > broad:
            high = even(rows, high - 12, 12)
        else:
            broad = even(columns, broad - 32, 32)
    return with_depth(matrices, rows, depth, columns, high, broad, units, deepest)


def even(extent: int, most: int, step: int) -> int:
    """The size, a multiple of `step`, of the fewest even pieces of about `most`."""
    return -(-extent // (-(-extent // most) * step)) * step


def with_depth(
    matrices: int, rows: int, depth: int, columns: int, high: int, broad: int, units: int, deepest: int = _DEEPEST
) -> _Cut:
    """The depth is cut too, if the outputs alone would leave cores idle."""
    tasks = matrices * -(-rows // high) * -(-columns // broad)
    parts = max(min(units // tasks, depth // 256, (rows + 4) * depth * max(columns, 16) // _LEAST_SHARED_WORK), 1)
    return _Cut(high, broad, even(depth, min(-(-depth // parts), deepest), 256))


def _codes(product: FloatProduct) -> View:
    return max(product.inputs.values(), key=lambda view: view.size)


def _is_down(product: FloatProduct) -> bool:
    """Whether the weights lie closest along the depth."""
    k, j = (abs(stride) or 2**63 for stride in _codes(product).broadcast_to(_weights_shape(product)).strides[-2:])
    return product.columns == 1 or (k < j and product.depth > 1)


def _weights_shape(product: FloatProduct) -> tuple[int, ...]:
    return (*product.shape[:-2], product.depth, product.columns)


def _depth_axis(product: FloatProduct, expr: Expr) -> geometry.Axis:
    views = [product.inputs[name] for name in e.names((expr,))]
    return geometry.axes_of(_weights_shape(product), geometry.slots(geometry.layouts((), views)))[-2]


def _factors(product: FloatProduct) -> dict[str, Expr]:
    """The weights, less any factor that holds for whole runs of the depth, and that factor."""
    b = product.b
    if b.op is e.multiply and b.args[1].op is None and b.args[1].name:
        k = _depth_axis(product, b.args[1])
        if k.strides[0] == 0 or k.blocks[0] % _RUN == 0:
            return {"weights": b.args[0], "scales": b.args[1]}
    return {"weights": b, "scales": e.constant(1, b.dtype)}


def _bound(name: str, expr: Expr, product: FloatProduct) -> tuple[writer.Function, list[Any]]:
    """The function that reads a factor of the weights, and its arguments."""
    views = [product.inputs[name] for name in e.names((expr,))]
    operands = geometry.slots(geometry.layouts(views))
    *batch, k, j = geometry.axes_of(_weights_shape(product), operands)
    line, lanes = (j, k) if _is_down(product) else (k, j)
    lines = geometry.merged([*batch, line] if matrices_and_rows(product)[0] > 1 else [line])
    form = geometry.Form(_LANES, wide=True, aligns=False)
    bound = geometry.bind(name, (expr,), e.names((expr,)), operands, lines, lanes, form=form)
    return bound.function, bound.arguments(views)


def _run(
    lowering: Lowering, op: str, variant: str, product: FloatProduct, then: Stage, cut: _Cut, defines: dict[str, int]
) -> None:
    """Where the depth is cut, the epilogue is in the pass that adds up its parts."""
    (matrices, rows), depth, columns, acc = matrices_and_rows(product), product.depth, product.columns, product.acc
    parts, down, tuning = -(-depth // cut.deep), _is_down(product), lowering.tuning
    first = then if parts == 1 else Stage((acc,), (lowering.allocate((parts, *product.shape), acc.dtype),), {})
    later = [first.inputs[name] for name in e.names(first.exprs) if name != "acc"]
    factors = _factors(product) if variant == "thin" else {"weights": product.b}
    functions, reading = zip(*(_bound(name, expr, product) for name, expr in factors.items()))
    layouts = geometry.layouts(later, first.outputs)
    epilogue = geometry.bind_epilogue(tuning, first.exprs, layouts, _LANES, (acc,), wide=True)
    program = writer.program(
        "float_matmul",
        ("codegen/transpose.cl", "float_gemm/cpu.cl", f"float_gemm/{variant}.cl"),
        (*functions, epilogue.function),
        REAL=writer.computed_type(acc.dtype),
        DOWN=int(down),
        # Two sweeps' rows do not fit in one set of the first cache, where a pitch of 4,096 bytes puts them all.
        CODES_CACHE=2 if variant == "thin" and not down else 1,
        **defines,
    )
    left = elementwise.reshaped(lowering, op, product.a, (matrices, rows, depth))
    sizes = geometry.struct_of(left.start, *left.strides, matrices, rows, columns, depth, *cut)
    tasks = parts * matrices * -(-rows // cut.high) * -(-columns // cut.broad)
    launch = Work(program, tasks, 1, work.of(first.exprs, product.shape, 2 * depth) + 4 * matrices * depth * columns)
    arguments = [sizes, left.buffer, *itertools.chain(*reading), *epilogue.arguments([*later, *first.outputs])]
    lowering.run(op, variant, launch, arguments, first.outputs)
    if parts > 1:
        add_parts(lowering, op, variant, first.outputs[0], then)
