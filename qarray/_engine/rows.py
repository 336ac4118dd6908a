"""Results in which each element depends on statistics of its row, such as a softmax."""

from __future__ import annotations

import math

from .._base.checks import Shape
from .._formats.format import encode
from .._ir import expr as e
from .._ir.expr import F32, Expr
from .._ir.primitives import Fold
from . import fitting, results
from .grid import Fit, Grid
from .job import Formula, Job, kept, plain
from .tensor import Tensor


def scaled(
    job: Job, real: Formula, axes: Shape, folds: tuple[Fold, ...], target: Grid | Fit, largest: Expr | None = None
) -> Tensor:
    """`real` on the target. It uses the results of `folds` over `axes`, each of which may use those before it.

    If no value is negative, `largest` may give a row's largest from those results.
    """
    if isinstance(target, Grid):
        out = results.destination(job, target, real.shape, real.order)
        codes, inputs = encode(real.expr, target.form("out"), "half_even"), target.inputs("out", real.shape)
        job.fold(real, axes, folds[-1:], (codes,), (out.codes,), {**real.inputs, **inputs}, folds[:-1])
        return out

    # A fitted grid depends on every row, so the statistics go through memory, and so does each row's range.
    statistics, rounds, last = _of_rows(real, folds), folds[:-1], folds[-1:]
    ends: tuple[Expr, ...] = ()
    if largest is not None and not target.blocks:
        ends = (largest,)
    elif not target.blocks:
        value = real.expr.to(F32)
        value = e.select(abs(value) < math.inf, value, 0)
        rounds, last = folds, (Fold("high", e.at_least, value), Fold("low", e.at_most, value))
        ends = tuple(fold.result for fold in last)
    shape = kept(real.shape, axes)
    ranges = job.allocate((len(ends), *shape), ends[0].dtype if ends else F32)
    known = {f"statistic{i}": job.allocate(shape, x.dtype) for i, x in enumerate(statistics)}
    outputs = (*known.values(), *(ranges.indexed([i, *map(range, shape)]) for i in range(len(ends))))
    job.fold(real, axes, last, (*statistics, *ends), outputs, real.inputs, rounds)
    (expr,) = e.substituted((real.expr,), {x: e.variable(name, x.dtype) for x, name in zip(statistics, known)})
    grid = fitting.fit(job, plain(ranges), target) if ends else target
    return results.quantize(job, real.then(expr, known), grid)


def _of_rows(real: Formula, folds: tuple[Fold, ...]) -> list[Expr]:
    """The largest parts of the formula that use a fold's result, and are the same all along a row."""
    folded = {fold.name for fold in folds}
    fixed = folded | {name for name, view in real.inputs.items() if not view.shape}
    nodes = e.ordered((real.expr,))
    uniform = {node for node in nodes if fixed >= {*e.names((node,))}}
    parts = [arg for node in nodes if node not in uniform for arg in node.args if arg in uniform]
    return [part for part in dict.fromkeys(parts) if folded & {*e.names((part,))}]
