"""The matmul primitive. Kernels multiply raw 8-bit codes; everything else is built around them here.

Offsets leave the inner loop through row and column sums:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * (sum(a) - depth * za)

and 16-bit codes, or sums too long for int32, become several 8-bit products added up in int64.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from .._base import expr as e
from .._base.backend import INT32_DEPTH, Fold, Product, Stage
from .._base.checks import Shape
from .._base.expr import I32, I64, DType, Expr
from .._base.view import View, boxes, derived
from . import codegen, geometry, packing, reduce
from . import map as mapping
from .choice import Choice
from .geometry import Bound, Layouts
from .programs import Program
from .runtime import Launch, Runtime, Struct
from .tuning import Tile, Tuning

RAW, ROW_SUMS = e.variable("raw", I32), e.variable("a_sums", I32)
_LEAST_PACKED_BYTES = 1 << 17


def run(runtime: Runtime, chosen: Choice, op: str, product: Product, then: Stage) -> None:
    dtype = product.acc.dtype
    then = on_raw_sums(runtime, product, then, dtype, chosen if dtype == I32 and chosen.variant.gathers else None)
    if dtype == I32:
        _raw_product(runtime, chosen, op, product, then)
    else:
        mapping.run(
            runtime, op, then._replace(inputs={**then.inputs, "raw": _wide_product(runtime, chosen, op, product)})
        )


def on_raw_sums(runtime: Runtime, product: Product, then: Stage, dtype: DType, summing: Choice | None = None) -> Stage:
    """The stage that takes the variable `raw`, the sum of products of codes, where `then` takes `acc`.

    A `summing` kernel provides the sums of rows and columns itself; otherwise they are reductions.
    """
    exprs = _corrected(then.exprs, dtype, product.a_offset is not None, product.b_offset is not None)
    inputs = dict(then.inputs)
    if product.a_offset is not None:
        inputs |= {"a_zero": product.a_offset, "b_sums": _column_sums(runtime, product, dtype, summing)}
    if product.b_offset is not None:
        inputs |= {"b_zero": product.b_offset, "depth": View.of(product.depth, I32)}
        if summing is None:
            inputs["a_sums"] = _code_sums(runtime, product.depth_axes, dtype, product.a)
    return Stage(exprs, then.outputs, inputs)


@functools.cache
def _corrected(exprs: tuple[Expr, ...], dtype: DType, a_offset: bool, b_offset: bool) -> tuple[Expr, ...]:
    """`exprs` in terms of the raw sum. No step overflows: each is itself a sum of products of codes or steps."""
    acc, a_sums, b_sums = (e.variable(name, dtype) for name in ("raw", "a_sums", "b_sums"))
    za, zb, depth = (e.variable(name, I32).to(dtype) for name in ("a_zero", "b_zero", "depth"))
    if a_offset:
        acc, a_sums = acc - za * b_sums, a_sums - depth * za
    if b_offset:
        acc = acc - zb * a_sums
    return e.substituted(exprs, {e.variable("acc", dtype): acc})


def _code_sums(runtime: Runtime, depth_axes: int, dtype: DType, factor: View) -> View:
    """With one axis of length 1 for the depth."""
    outer = factor.shape[:-depth_axes]
    result = runtime.allocate(outer + (1,) * depth_axes, dtype)
    fold = Fold("sum", e.add, e.variable("x", I32).to(dtype))
    then = Stage((fold.result,), (result,), {})
    reduce.run(runtime, "code_sums", factor.shape, tuple(range(len(outer), factor.ndim)), (fold,), {"x": factor}, then)
    return result.split((*outer, 1))


def _column_sums(runtime: Runtime, product: Product, dtype: DType, summing: Choice | None) -> View:
    if summing is not None:
        return derived(_times_ones, (runtime, summing, product.depth_axes, product.a.dtype), product.b)
    sums = derived(_code_sums, (runtime, product.depth_axes, dtype), product.b)
    return sums.split((*sums.shape[:-2], 1, sums.shape[-2]))


def _times_ones(runtime: Runtime, chosen: Choice, depth_axes: int, dtype: DType, b: View) -> View:
    """The column sums, by the program that the variant's check has already compiled."""
    if chosen.variant.mixed_signs:
        dtype = np.dtype("u1" if b.dtype.kind == "i" else "i1")
    ones = View.of(np.ones((1,) * (b.ndim - depth_axes) + b.shape[-depth_axes:], dtype))
    product = Product(ones, b, depth_axes=depth_axes)
    sums = runtime.allocate(product.shape, I32)
    _raw_product(runtime, chosen, "code_sums", product, Stage((RAW,), (sums,), {}))
    return sums


@functools.cache
def _unshifted(exprs: tuple[Expr, ...], shift: int) -> tuple[Expr, ...]:
    """`exprs` for a kernel that saw each left code plus `shift`."""
    return e.substituted(exprs, {RAW: RAW - e.variable("shifted_sums", I32) * shift})


def _byte_planes(codes: View) -> list[tuple[View, int]]:
    """Views of the codes' bytes, each with the shift that gives its weight."""
    if codes.dtype.itemsize == 1:
        return [(codes, 0)]
    low = View(codes.buffer, np.dtype("uint8"), codes.shape, tuple(2 * s for s in codes.strides), 2 * codes.start)
    return [(low, 0), (low._replace(dtype=np.dtype(f"{codes.dtype.kind}1"), start=low.start + 1), 8)]


def _wide_product(runtime: Runtime, chosen: Choice, op: str, product: Product) -> View:
    total = runtime.allocate(product.shape, I64)
    expr = e.variable("so_far", I64) + RAW.to(I64) * e.variable("weight", I64)
    so_far = View.of(0, I64)
    stretches = boxes(product.a.shape[-product.depth_axes :], INT32_DEPTH)
    for stretch, *planes in itertools.product(stretches, _byte_planes(product.a), _byte_planes(product.b)):
        a, b = (view.indexed([*map(range, view.shape[: -len(stretch)]), *stretch]) for view, _ in planes)
        inputs = {"so_far": so_far, "weight": View.of(1 << sum(shift for _, shift in planes), I64)}
        _raw_product(runtime, chosen, op, product._replace(a=a, b=b), Stage((expr,), (total,), inputs))
        so_far = total
    return total


def rows_of(product: Product) -> int:
    return math.prod(product.shape[_matrix_axes(product) : -1])


def _matrix_axes(product: Product) -> int:
    """The leading axes that tell right matrices apart. Later batch axes count as more rows."""
    return max((axis + 1 for axis in range(len(product.shape) - 2) if product.b.shape[axis] > 1), default=0)


def _raw_product(runtime: Runtime, chosen: Choice, op: str, product: Product, then: Stage) -> None:
    """Runs the kernel, with the sum of raw codes as the stage's variable `raw`."""
    (variant, tile), shape, depth = chosen, product.shape, product.depth
    depth_shape, distinct = product.a.shape[-product.depth_axes :], _matrix_axes(product)
    rows, columns = rows_of(product), shape[-1]
    b = product.b.broadcast_to(shape[:distinct] + product.b.shape[distinct:])
    right = packing.right(runtime, variant, tile.lanes, b, product.depth_axes)
    a = product.a.broadcast_to(shape[:-1] + depth_shape)

    # Moving the left codes by half their range changes their sign.
    shift = (128 if a.dtype.kind == "i" else -128) if variant.mixed_signs and a.dtype == b.dtype else 0
    if shift:
        sums = {"shifted_sums": _column_sums(runtime, product, I32, chosen if variant.gathers else None)}
        then = Stage(_unshifted(then.exprs, shift), then.outputs, {**then.inputs, **sums})
    kernel_shift, shift = (shift, 0) if variant.gathers else (0, shift)
    lying = (
        None
        if shift
        else packing.left_in_border(variant, product) or packing.left_as_it_lies(variant, a, product.depth_axes)
    )
    fill = [geometry.field(product.border.fill)] if product.border else []
    inputs = [then.inputs[name] for name in e.names(then.exprs) if name in then.inputs]
    layouts, patches = geometry.layouts(inputs, then.outputs), variant.gathers or bool(lying and not lying.is_plain)
    program, bound = _plan(chosen, runtime.tuning, a.dtype, b.dtype, kernel_shift, patches, then.exprs, layouts)
    epilogue = bound.arguments([*inputs, *then.outputs])
    resident = variant.defines(tile).get("RESIDENT", math.inf) * runtime.tuning.units

    most = math.prod(shape[:-1])
    if lying is None:
        # Packing goes in pieces that are small beside the operands: a convolution's patches never exist at once.
        room = max((a.buffer.nbytes + then.outputs[0].nbytes) // 3 + b.size // 2, _LEAST_PACKED_BYTES)
        most = max(min(room, runtime.tuning.packed_bytes) // (depth * (variant.left_type or a.dtype).itemsize), 1)
    first = 0
    for box in boxes(shape[:-1], most):
        left = lying or packing.left(runtime, variant, a.indexed([*box, *map(range, depth_shape)]), depth, shift)
        count = math.prod(map(len, box))
        height = min(count, rows)
        cut = _cut(tile, count // height, height, columns, runtime.tuning.units)
        b_start = right.start + first // rows * right.step
        if left.is_plain:
            left = left._replace(width=count)
        sizes = geometry.struct_of(*left[1:], b_start, right.pitch, right.step, height, columns, depth, first, *cut)
        arguments = [Struct(fill, sizes) if fill else bytes(8) + sizes, left.buffer, right.buffer, *epilogue]
        runtime.run(op, variant.name, Launch(program, int(min(cut[2], resident)), tile.group), arguments, then.outputs)
        first += count
        del left, arguments  # so that the next piece takes the same memory


def _cut(tile: Tile, matrices: int, rows: int, columns: int, units: int) -> tuple[int, int, int]:
    """The rows and columns of a tile, and the number of tiles. On a CPU they are even, and fill every core."""
    down, across = -(-rows // tile.rows), -(-columns // tile.columns)
    if tile.group > 1:
        return tile.rows, tile.columns, matrices * down * across
    while True:
        high, broad = -(-rows // (6 * down)) * 6, -(-columns // (16 * across)) * 16
        tiles = matrices * -(-rows // high) * -(-columns // broad)
        if tiles % units == 0 or tiles >= 6 * units or (high <= 24 and broad <= 32):
            return high, broad, tiles
        down, across = (down + 1, across) if high > 24 else (down, across + 1)


@functools.lru_cache(maxsize=4096)
def _plan(
    chosen: Choice,
    tuning: Tuning,
    a: DType,
    b: DType,
    shift: int,
    patches: bool,
    exprs: tuple[Expr, ...],
    layouts: Layouts,
) -> tuple[Program, Bound]:
    variant, tile = chosen
    # Where no panel fixes them, lanes make up one vector of the result.
    lanes = tile.lanes if variant.panels else min(max(tuning.vector_bytes // layouts[-1][0].itemsize, 4), tile.lanes)
    row_sums = variant.gathers and ROW_SUMS in e.ordered(exprs)
    bound = bind_epilogue(tuning, exprs, layouts, lanes, given=(RAW, ROW_SUMS) if row_sums else (RAW,))
    program = codegen.program(
        "matmul",
        variant.files,
        (bound.function,),
        variant.rewrite,
        GROUP=tile.group,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        STAGES=tile.stages,
        PATCHES=int(patches),
        GATHERS=int(variant.gathers),
        ROW_SUMS=int(row_sums),
        A_SHIFT=shift,
        A_SIGNED=int(variant.left_type is None and a.kind == "i"),
        B_SIGNED=int(b.kind == "i"),
        **variant.defines(tile),
    )
    return program, bound


def bind_epilogue(
    tuning: Tuning,
    exprs: tuple[Expr, ...],
    layouts: Layouts,
    lanes: int,
    order: Shape = (),
    given: tuple[Expr, ...] = (RAW,),
) -> Bound:
    """The kernels' `epilogue` over the result's axes in `order`."""
    operands = geometry.slots(layouts)
    shape = operands[-1].shape
    axes, form = geometry.axes_of(shape, operands), geometry.form_for(tuning, lanes, shape, operands)
    *rows, column = [axes[i] for i in order] or axes
    variables = [name for name in e.names(exprs) if all(name != x.name for x in given)]
    rows = geometry.merged(rows)
    return geometry.bind("epilogue", exprs, variables, operands, rows, column, form=form, given=given)
