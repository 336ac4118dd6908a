"""The elementwise primitive: expressions evaluated at every element."""

from __future__ import annotations

import functools

from ..._base.checks import Shape
from ..._ir import work
from ..._ir.expr import I32, DType, Expr, names, variable
from ..._ir.primitives import Elementwise
from ..._ir.view import View, inverse
from ..codegen import geometry, writer
from ..codegen.geometry import Bound, Slots
from ..runtime.lowering import Lowering, Work
from ..tuning import Tuning

# Where some operand is strided, a work-item takes a tile this wide, whose cache lines its rows share.
_STRIDED_SPAN = 64


def run(lowering: Lowering, op: str, kernel: Elementwise, variant: str = "portable") -> None:
    inputs = [kernel.inputs[name] for name in names(kernel.exprs)]
    launch, bound, sizes = _plan(lowering.tuning, kernel.exprs, geometry.slots(inputs, kernel.outputs))
    arguments, written = [sizes, *bound.arguments([*inputs, *kernel.outputs])], list(kernel.outputs)
    if kernel.note is not None:
        page, first, later = lowering.counted(lowering.counters, kernel.note)
        arguments += [page, geometry.Struct([geometry.field(View(first, I32, (), ()))], geometry.struct_of(later))]
        written.append(View(page, I32, (), ()))
    lowering.run(op, variant, launch, arguments, written)


def copy(lowering: Lowering, op: str, source: View, target: View) -> None:
    run(lowering, op, Elementwise((variable("x", source.dtype),), (target,), {"x": source}))


def reshaped(lowering: Lowering, op: str, view: View, shape: Shape, dense_rows: bool = False) -> View:
    """`view` under another shape, copied only if strides cannot describe that, or give it `dense_rows`."""
    if (same := view.try_reshape(shape)) is not None and (same.strides[-1] == 1 or not dense_rows):
        return same
    dense = lowering.allocate(view.shape, view.dtype)
    copy(lowering, op, view, dense)
    return dense.reshape(shape)


@functools.lru_cache(maxsize=4096)
def _plan(tuning: Tuning, exprs: tuple[Expr, ...], operands: Slots) -> tuple[Work, Bound, bytes]:
    shape = operands[-1].shape
    axes = geometry.merged(sorted(geometry.axes_of(shape, operands), key=lambda axis: -abs(axis.strides[-1])))
    if len(axes) > 1 and axes[-1].extent < 8 and axes[-2].extent >= 16:
        axes[-2:] = axes[-1], axes[-2]  # too short to fill a vector
    *rows, column = axes or [geometry.unit_axis(len(operands))]
    lanes = geometry.lanes_for(tuning.vector_bytes, operands, column)
    form = geometry.form_for(tuning, lanes, shape, operands)
    is_skewed = geometry.is_skewed(form, operands, rows, column, len(names(exprs))) and not tuning.span
    form = form._replace(aligns=form.aligns and not is_skewed)
    bound = geometry.bind("elementwise", exprs, names(exprs), operands, rows, column, form=form)

    row_count = geometry.count(rows)
    tiled = row_count > 1 and any(abs(stride) > 1 for stride in column.strides)
    span = max(min(tuning.span, _STRIDED_SPAN) if tiled else tuning.span, lanes)
    spans = -(-column.extent // span) + is_skewed
    rows_each = max(tuning.span // max(min(span, column.extent), lanes), 1)
    items = spans * -(-row_count // rows_each)
    program = writer.program(
        "map", ("map/map.cl",), (bound.function,), LOOPS=int(tuning.span > 0), SKEWED=int(is_skewed)
    )
    ahead = (
        (0, tuning.ahead) if tuning.span or column.extent > 4 * tuning.ahead else (-(-tuning.ahead // column.extent), 0)
    )
    sizes = geometry.struct_of(row_count, column.extent, rows_each, span, spans, *ahead)
    launch = Work(program, -(-items // tuning.group), tuning.group, work.of(exprs, shape), merges=True)
    return launch, bound, sizes


def converted(lowering: Lowering, dtype: DType, view: View) -> View:
    """In a wider type, and in the order in which the elements lie."""
    source = view.distinct()
    order = sorted(range(view.ndim), key=lambda axis: -abs(source.strides[axis]))
    whole = lowering.allocate(source.transposed(order).shape, dtype).transposed(inverse(order))
    copy(lowering, "unpack", source, whole)
    return whole.broadcast_to(view.shape)
