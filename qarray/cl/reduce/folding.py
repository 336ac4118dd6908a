"""The reduce primitive. Long reductions are cut into parts, whose results a further pass folds."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._base.checks import Shape
from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import Expr, names
from ..._ir.primitives import Elementwise, Fold, Reduction
from ..._ir.view import View, inverse
from ..codegen import geometry, writer
from ..codegen.geometry import Axis, Bound, Slot, Slots
from ..map import elementwise
from ..runtime.lowering import Lowering, Work
from ..tuning import Tuning

_C_FOLDS = {e.add: "PLUS", e.at_least: "AT_LEAST", e.at_most: "AT_MOST", e.maximum: "MAXIMUM"}
# The rows of a work-item that walks down columns: enough to keep partial results small, and few enough for a
# float32 sum to stay accurate.
_FEWEST_ROWS, _MOST_ROWS = 64, 256


class _Plan(NamedTuple):
    launch: Work
    sizes: bytes
    rounds: tuple[Bound, ...]
    epilogue: Bound
    parts: int
    order: Shape  # of the axes in the partial results


def run(lowering: Lowering, op: str, reduction: Reduction, variant: str = "portable") -> None:
    shape, axes, folds, inputs, epilogue, earlier = reduction
    every = (*earlier, *folds)
    views = {name: inputs[name] for name in _read_by(earlier, tuple(fold.expr for fold in every))}
    later = [epilogue.inputs[name] for name in _read_by(every, epilogue.exprs)]
    operands = geometry.slots(views.values()), geometry.slots(later, epilogue.outputs)
    plan = _plan(lowering.tuning, shape, axes, earlier, folds, epilogue.exprs, reduction.spreads, *operands)
    if plan is None:
        for step in reduction.in_steps(lowering):
            if isinstance(step, Elementwise):
                elementwise.run(lowering, op, step, variant)
            else:
                run(lowering, op, step, variant)
        return
    arguments: list[Any] = [plan.sizes]
    for bound in plan.rounds:
        arguments += bound.arguments([views[name] for name in _read_by(earlier, bound.function.exprs)])
    if plan.parts == 1:
        arguments += plan.epilogue.arguments([*later, *epilogue.outputs])
        lowering.run(op, variant, plan.launch, arguments, epilogue.outputs)
        return
    kept = epilogue.outputs[0].shape
    walked = (plan.parts, *(kept[axis] for axis in plan.order))
    partials = [lowering.allocate(walked, fold.expr.dtype) for fold in folds]
    lowering.run(op, variant, plan.launch, arguments + plan.epilogue.arguments(partials), partials)
    back = [0, *(axis + 1 for axis in inverse(plan.order))]
    join_parts(lowering, op, folds, [partial.transposed(back) for partial in partials], epilogue, variant)


def join_parts(
    lowering: Lowering, op: str, folds: Sequence[Fold], partials: Sequence[View], epilogue: Elementwise, variant: str
) -> None:
    """Folds each fold's partial results over their first axis, and hands the totals to `epilogue`."""
    again = tuple(fold._replace(expr=fold.result) for fold in folds)
    inputs = {fold.name: partial for fold, partial in zip(folds, partials)}
    epilogue = epilogue._replace(outputs=tuple(output.broadcast_to((1, *output.shape)) for output in epilogue.outputs))
    run(lowering, op, Reduction(partials[0].shape, (0,), again, inputs, epilogue), variant)


def totals(
    lowering: Lowering,
    op: str,
    shape: Shape,
    axes: Shape,
    fold: Fold,
    inputs: Mapping[str, View],
    result: Expr | None = None,
) -> View:
    """A new array of the fold's totals, or of an expression in them. It keeps the axes at length 1."""
    out = lowering.allocate(tuple(1 if axis in axes else n for axis, n in enumerate(shape)), fold.expr.dtype)
    run(lowering, op, Reduction(shape, axes, (fold,), inputs, Elementwise((result or fold.result,), (out,), {})))
    return out


def _read_by(folds: tuple[Fold, ...], exprs: tuple[Expr, ...]) -> list[str]:
    """The variables that are no fold's result."""
    return [name for name in names(exprs) if all(name != fold.name for fold in folds)]


@functools.lru_cache(maxsize=4096)
def _plan(
    tuning: Tuning,
    shape: Shape,
    axes: Shape,
    earlier: tuple[Fold, ...],
    folds: tuple[Fold, ...],
    later_exprs: tuple[Expr, ...],
    spreads: bool,
    operands: Slots,
    later: Slots,
) -> _Plan | None:
    """None if several rounds are asked for, and a task cannot have all the elements of its result."""
    theirs = range(len(operands), len(operands + later))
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

    lanes = geometry.lanes_for(tuning.vector_bytes, operands + later * spreads, column)
    form = geometry.form_for(tuning, lanes, shape, operands + later)
    kept_rows, folded_rows = geometry.count(kept), geometry.count(folded)
    if (
        all(fold.op is not e.add for fold in folds)
        and math.prod(shape) <= tuning.fold_alone * tuning.group
        and across
        and not kept
    ):
        tuning = tuning._replace(fold_span=tuning.fold_alone)  # sums are kept short, to stay accurate
    if earlier or spreads:
        longest = tuning.fold_whole if kept_rows >= tuning.units else tuning.fold_whole // 8
        if not across or len(earlier) > 2 or folded_rows * column.extent > longest:
            return None
        cut = _Cut(folded_rows, column.extent, _team(tuning, kept_rows, column.extent, lanes))
    else:
        cut = (_cut_across if across else _cut_down)(tuning, kept_rows, folded_rows, column.extent, lanes)
    spans = -(-column.extent // cut.span)
    row_parts = -(-folded_rows // cut.rows)
    parts = row_parts * spans if across else row_parts

    lead = len(operands + later) - 1 if spreads else largest
    is_skewed = across and cut.team > 1 and geometry.is_skewed(form, operands + later, kept + folded, column, lead)
    form = form._replace(aligns=form.aligns and not is_skewed)
    every_fold, rounds, bounds = (*earlier, *folds), [*((fold,) for fold in earlier), folds], []
    variables, bind = _read_by(earlier, tuple(x.expr for x in every_fold)), functools.partial(geometry.bind, form=form)
    for i, exprs in enumerate(tuple(fold.expr for fold in each) for each in rounds):
        read, given = _read_by(earlier, exprs), tuple(fold.result for fold in earlier[:i])
        mine = [variables.index(name) for name in read]
        *rows, last = (axis.of(mine) for axis in (*kept, *folded, column))
        name = f"terms{i}" if i < len(earlier) else "terms"
        bounds.append(bind(name, exprs, read, [operands[i] for i in mine], geometry.merged(rows), last, given=given))
    results = tuple(fold.result for fold in every_fold)
    if parts == 1:
        rows = geometry.merged(axis.of(theirs) for axis in kept + folded * spreads)
        last = geometry.unit_axis(len(later)) if across and not spreads else column.of(theirs)
        epilogue = bind("epilogue", later_exprs, _read_by(every_fold, later_exprs), later, rows, last, given=results)
    else:
        width, ones = 1 if across else column.extent, (1,) * len(folds)
        partials = [Slot(result.dtype, (), (), 0, None, False) for result in results]
        rows = [Axis(parts * kept_rows, (width,) * len(folds), ones)]
        epilogue = bind("epilogue", results, (), partials, rows, Axis(width, ones, ones), given=results)

    defines: dict[str, int | str] = {"EARLIER": len(earlier), "SPREADS": int(spreads), "SKEWED": int(is_skewed)}
    for bound, each in zip(bounds, rounds):
        defines[f"{bound.function.name}_FOLDS(X)"] = " ".join(_listed(every_fold.index(fold), fold) for fold in each)
    group = max(cut.team, min(tuning.group, 128)) if across else tuning.group
    defines |= {"GROUP": group, "TEAM": cut.team, "VECTORS": tuning.fold_vectors}
    functions = (*(bound.function for bound in bounds), epilogue.function)
    files = ("reduce/folds.cl", "reduce/across.cl" if across else "reduce/down.cl")
    program = writer.program("reduce", files, functions, None, **defines)
    kept_each = max(tuning.fold_span // (folded_rows * column.extent + 64), 1) if across and group == 1 else 1
    tasks = -(-kept_rows // kept_each) * row_parts * spans
    amount = work.of((*(fold.expr for fold in every_fold), *later_exprs * spreads), shape)
    sizes = geometry.struct_of(kept_rows, folded_rows, column.extent, cut.rows, row_parts, cut.span, spans, kept_each)
    launch = Work(program, -(-tasks * cut.team // group), group, amount, merges=True)
    return _Plan(launch, sizes, tuple(bounds), epilogue, parts, order)


def _listed(number: int, fold: Fold) -> str:
    dtype = fold.expr.dtype
    return f"X({number}, {writer.computed_type(dtype)}, {_C_FOLDS[fold.op]}, {writer.literal(fold.identity, dtype)})"


class _Cut(NamedTuple):
    """The rows and columns of one task, and the work-items that share it."""

    rows: int
    span: int
    team: int


def _team(tuning: Tuning, kept: int, columns: int, lanes: int) -> int:
    """Each work-item has several loads, as far as there are enough rows to fill the device."""
    vectors = -(-columns // lanes)
    wanted = max(vectors // 8, min(vectors, 4), min(vectors, tuning.fold_items // (4 * kept)))
    return min(1 << wanted.bit_length() - 1, tuning.group)


def _cut_across(tuning: Tuning, kept: int, rows: int, columns: int, lanes: int) -> _Cut:
    team = _team(tuning, kept * rows, columns, lanes)
    if team > 1 and rows == 1 and kept >= 4 * tuning.units and columns <= tuning.fold_whole:
        return _Cut(1, columns, team)
    share = max(tuning.fold_span * team, min(kept * rows * columns * team // tuning.fold_items, team << 16))
    step = lanes * team
    return _Cut(max(share // max(columns, step), 1), -(-min(share, columns) // step) * step, team)


def _cut_down(tuning: Tuning, kept: int, rows: int, columns: int, lanes: int) -> _Cut:
    span = lanes * tuning.fold_vectors
    share = max(tuning.fold_span, kept * rows * columns // tuning.fold_items) // max(min(span, columns), lanes)
    return _Cut(min(max(share, _FEWEST_ROWS), _MOST_ROWS), span, 1)
