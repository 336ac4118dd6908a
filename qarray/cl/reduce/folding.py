"""The reduce primitive. Long reductions are cut into parts, whose results a further pass folds."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import Expr, names
from ..._ir.primitives import Fold, Stage
from ..._ir.view import View, inverse
from ..codegen import geometry, writer
from ..codegen.geometry import Axis, Bound, Layouts, Slot
from ..runtime.lowering import Lowering, Work
from ..tuning import Tuning

_C_FOLDS = {e.add: "PLUS", e.at_least: "AT_LEAST", e.at_most: "AT_MOST", e.maximum: "MAXIMUM"}
# The rows of a work-item that walks down columns: enough to keep partial results small, and few enough for a
# float32 sum to stay accurate.
_FEWEST_ROWS, _MOST_ROWS = 64, 256


class _Plan(NamedTuple):
    launch: Work
    sizes: bytes
    terms: Bound
    then: Bound
    parts: int
    order: Shape  # of the axes in the partial results


def run(
    lowering: Lowering,
    op: str,
    shape: Shape,
    axes: Shape,
    folds: tuple[Fold, ...],
    inputs: Mapping[str, View],
    then: Stage,
    variant: str = "portable",
) -> None:
    views = [inputs[name] for name in names(tuple(fold.expr for fold in folds))]
    later = [then.inputs[name] for name in _later_names(folds, then.exprs)]
    operands = geometry.layouts(views), geometry.layouts(later, then.outputs)
    plan = _plan(lowering.tuning, shape, axes, folds, then.exprs, *operands)
    arguments = [plan.sizes, *plan.terms.arguments(views)]
    if plan.parts == 1:
        arguments += plan.then.arguments([*later, *then.outputs])
        lowering.run(op, variant, plan.launch, arguments, then.outputs)
        return
    kept = then.outputs[0].shape
    walked = (plan.parts, *(kept[axis] for axis in plan.order))
    partials = [lowering.allocate(walked, fold.expr.dtype) for fold in folds]
    lowering.run(op, variant, plan.launch, arguments + plan.then.arguments(partials), partials)
    back = [0, *(axis + 1 for axis in inverse(plan.order))]
    run(
        lowering,
        op,
        (plan.parts, *kept),
        (0,),
        tuple(Fold(fold.name, fold.op, fold.result) for fold in folds),
        {fold.name: partial.transposed(back) for fold, partial in zip(folds, partials)},
        then._replace(outputs=tuple(output.broadcast_to((1, *kept)) for output in then.outputs)),
        variant,
    )


def _later_names(folds: tuple[Fold, ...], exprs: tuple[Expr, ...]) -> list[str]:
    return [name for name in names(exprs) if all(name != fold.name for fold in folds)]


@functools.lru_cache(maxsize=4096)
def _plan(
    tuning: Tuning,
    shape: Shape,
    axes: Shape,
    folds: tuple[Fold, ...],
    later_exprs: tuple[Expr, ...],
    layouts: Layouts,
    later_layouts: Layouts,
) -> _Plan:
    operands, later = geometry.slots(layouts), geometry.slots(later_layouts)
    mine, theirs = slice(len(operands)), slice(len(operands), None)
    every = geometry.axes_of(shape, operands + later)
    # Walk in the memory order of the largest input, and put the lanes along its nearest axis.
    largest = max(range(len(operands)), key=lambda i: geometry.count(axis for axis in every if axis.strides[i]))
    order = tuple(sorted(range(len(shape)), key=lambda i: -abs(every[i].strides[largest] or 2**63)))
    kept = geometry.merged(every[i] for i in order if i not in axes)
    folded = geometry.merged(every[i] for i in order if i in axes)
    nearest = next((i for i in reversed(order) if shape[i] > 1), None)
    across = not kept or (nearest in axes and (folded[-1].extent >= 8 or kept[-1].extent < 8))
    if kept and folded and kept[-1].extent < 4 and folded[-1].extent >= 16:
        across = True
    column = (folded if across else kept).pop() if kept or folded else geometry.unit_axis(len(operands + later))

    lanes = geometry.lanes_for(tuning.vector_bytes, operands, column)
    form = geometry.form_for(tuning, lanes, shape, operands + later)
    kept_rows, folded_rows = geometry.count(kept), geometry.count(folded)
    if (
        all(fold.op is not e.add for fold in folds)
        and math.prod(shape) <= tuning.fold_alone * tuning.group
        and across
        and not kept
    ):
        tuning = tuning._replace(fold_span=tuning.fold_alone)  # sums are kept short, to stay accurate
    cut = (_cut_across if across else _cut_down)(tuning, kept_rows, folded_rows, column.extent, lanes)
    spans = -(-column.extent // cut.span)
    row_parts = -(-folded_rows // cut.rows)
    parts = row_parts * spans if across else row_parts

    exprs, results = tuple(fold.expr for fold in folds), tuple(fold.result for fold in folds)
    bind = functools.partial(geometry.bind, form=form)
    rows = geometry.merged(axis.of(mine) for axis in kept + folded)
    terms = bind("terms", exprs, names(exprs), operands, rows, column.of(mine))
    if parts == 1:
        rows = geometry.merged(axis.of(theirs) for axis in kept)
        last = geometry.unit_axis(len(later)) if across else column.of(theirs)
        then = bind("then", later_exprs, _later_names(folds, later_exprs), later, rows, last, given=results)
    else:
        width, ones = 1 if across else column.extent, (1,) * len(folds)
        partials = [Slot(result.dtype, (), (), 0, None, False) for result in results]
        rows = [Axis(parts * kept_rows, (width,) * len(folds), ones)]
        then = bind("then", results, (), partials, rows, Axis(width, ones, ones), given=results)

    listed = " ".join(
        f"X({i}, {writer.computed_type(x.dtype)}, {_C_FOLDS[fold.op]}, {writer.literal(fold.identity, x.dtype)})"
        for i, (fold, x) in enumerate(zip(folds, exprs))
    )
    defines: dict[str, int | str] = {"GROUP": cut.group, "VECTORS": tuning.fold_vectors, "FOLDS(X)": listed}
    functions = (terms.function, then.function)
    program = writer.program("reduce", ("reduce/reduce.cl",), functions, None, ACROSS=int(across), **defines)
    kept_each = max(tuning.fold_span // (folded_rows * column.extent + 64), 1) if across and cut.group == 1 else 1
    tasks = -(-kept_rows // kept_each) * row_parts * spans
    launch = Work(program, tasks if across else -(-tasks // cut.group), cut.group, work.of(exprs, shape))
    sizes = geometry.struct_of(kept_rows, folded_rows, column.extent, cut.rows, row_parts, cut.span, spans, kept_each)
    return _Plan(launch, sizes, terms, then, parts, order)


class _Cut(NamedTuple):
    """The rows and columns of one task, and the work-items in a group."""

    rows: int
    span: int
    group: int


def _cut_across(tuning: Tuning, kept: int, rows: int, columns: int, lanes: int) -> _Cut:
    if tuning.group > 64 and rows == 1 and kept >= 16 * tuning.units and 64 * lanes < columns <= 2048 * lanes:
        return _Cut(1, columns, 64)  # enough rows to fill a GPU, with several loads for each work-item
    group = tuning.group if columns > 64 * lanes else min(tuning.group, 32)
    share = max(tuning.fold_span * group, min(kept * rows * columns * group // tuning.fold_items, group << 16))
    step = lanes * group
    return _Cut(max(share // max(columns, step), 1), -(-min(share, columns) // step) * step, group)


def _cut_down(tuning: Tuning, kept: int, rows: int, columns: int, lanes: int) -> _Cut:
    span = lanes * tuning.fold_vectors
    share = max(tuning.fold_span, kept * rows * columns // tuning.fold_items) // max(min(span, columns), lanes)
    return _Cut(min(max(share, _FEWEST_ROWS), _MOST_ROWS), span, tuning.group)
