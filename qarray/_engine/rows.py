"""Results in which each element depends on statistics of its row, such as a softmax."""

from __future__ import annotations

import math

from .._base.checks import Shape
from .._formats.format import encode
from .._ir import expr as e
from .._ir.expr import F32, Expr
from .._ir.primitives import Elementwise, Fold, Reduction
from . import fitting, results
from .grid import Fit, Grid
from .job import Formula, Job, plain
from .tensor import Tensor


def scaled(
    job: Job,
    real: Formula,
    axes: Shape,
    folds: tuple[Fold, ...],
    target: Grid | Fit,
    largest: Expr | None = None,
    rule: str = "half_even",
) -> Tensor:
    """`real` on the target. It uses the results of `folds` over `axes`, each of which may use those before it.

    If no value is negative, `largest` may give a row's largest from those results.
    """
    if isinstance(target, Grid):
        out = results.destination(job, target, real.shape, real.order)
        codes, inputs = encode(real.expr, target.form("out"), rule), target.inputs("out", real.shape)
        job.fold(real, axes, folds[-1:], (codes,), (out.codes,), {**real.inputs, **inputs}, folds[:-1])
        return out

    # A fitted grid depends on every row, so the statistics go through memory, and so does each row's range.
    whole = Reduction(real.shape, axes, folds[-1:], real.inputs, Elementwise((real.expr,), (), {}), folds[:-1])
    first, rest = whole.stored(job, len(folds))
    exprs, outputs, last, earlier = first.epilogue.exprs, first.epilogue.outputs, first.folds, first.earlier
    by_rows = not target.blocks and not target.storage.has_intercept
    if by_rows:
        ends: tuple[Expr, ...] = (largest,) if largest else ()
        if largest is None:
            value = e.select(abs(real.expr.to(F32)) < math.inf, real.expr.to(F32), 0)
            last, earlier = (Fold("high", e.at_least, value), Fold("low", e.at_most, value)), folds
            ends = tuple(fold.result for fold in last)
        ranges = job.allocate((len(ends), *whole.kept), ends[0].dtype)
        exprs += ends
        outputs += tuple(ranges.indexed([i, *map(range, whole.kept)]) for i in range(len(ends)))
    job.fold(real, axes, last, exprs, outputs, first.epilogue.inputs, earlier)
    grid = fitting.fit(job, plain(ranges), target) if by_rows else target
    return results.quantize(job, real.then(rest.epilogue.exprs[0], rest.epilogue.inputs), grid, rule, is_fitted=True)
