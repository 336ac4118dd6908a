"""Sums, means and variances that count their terms: for missing codes, for intercepts, and for skipping NaN.

Under one grid they are taken in steps, where sums are exact and the distance from zero costs no digits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._base.checks import Shape
from .._ir import expr as e
from .._ir.expr import BOOL, F32, I32, I64, Expr
from .._ir.primitives import Fold
from .._ir.view import View
from .job import Formula, Job, kept, steps, values
from .tensor import Tensor


def under_one_grid(x: Tensor, axes: Shape) -> Tensor | None:
    """`x` cut to the result's shape, if it has parameters, and they are the same all along `axes`."""
    if x.format.is_float or set(axes) & set(x.varying) or 0 in x.shape:
        return None
    return x.indexed([0 if axis in axes else range(n) for axis, n in enumerate(x.shape)]).indexed(
        [None if axis in axes else range(n) for axis, n in enumerate(x.shape)]
    )


class _Terms(NamedTuple):
    """A value is `x * scale + intercept`. The folds give the `total` and the `number` of those that are `known`."""

    x: Formula
    known: Expr
    folds: tuple[Fold, ...]
    total: Expr
    number: Expr
    scale: Expr
    intercept: Expr
    inputs: dict[str, View]


def _terms(x: Tensor, axes: Shape, skips: bool) -> _Terms:
    n, result, missing = math.prod(x.shape[axis] for axis in axes), under_one_grid(x, axes), x.format.missing
    result = result if x.format.is_uniform else None
    inputs, everything = {"all": View.of(n, I64)}, e.variable("all", I64)
    if result is None:
        terms, scale, intercept = values(x), e.constant(1, F32), e.constant(0, F32)
        terms = terms.then(terms.expr.to(F32))
        known = e.equal(terms.expr, terms.expr) if x.format.keeps_nan else None
    else:
        terms, form = steps(x), result.grid.form("out")
        terms = terms.then(terms.expr.to(I32 if n << x.format.bits < 2**31 else I64))
        scale, intercept, inputs = form.scale, form.intercept, inputs | result.grid.inputs("out", result.shape)
        known = None if missing is None else e.not_equal(x.grid.form("x").codes, missing)
    if known is None:
        fold = Fold("sum", e.add, terms.expr)
        return _Terms(
            terms, e.constant(True, BOOL), (fold,), fold.result.to(F32), everything.to(F32), scale, intercept, inputs
        )
    folds = (
        Fold("sum", e.add, e.select(known, terms.expr, 0)),
        Fold("known", e.add, known.to(I32 if n < 2**31 else I64)),
    )
    whole, count = folds[0].result.to(F32), folds[1].result
    whole = whole if skips else e.select(count.to(I64) < everything, math.nan, whole)
    return _Terms(terms, known, folds, whole, count.to(F32), scale, intercept, inputs)


def _folded(job: Job, terms: _Terms, axes: Shape, *exprs: Expr) -> tuple[View, ...]:
    outputs = tuple(job.allocate(kept(terms.x.shape, axes), F32) for _ in exprs)
    job.fold(terms.x, axes, terms.folds, exprs, outputs, terms.inputs)
    return outputs


def total(job: Job, x: Tensor, axes: Shape, skips: bool = False) -> View:
    terms = _terms(x, axes, skips)
    return _folded(job, terms, axes, terms.total * terms.scale + terms.number * terms.intercept)[0]


def mean(job: Job, x: Tensor, axes: Shape, skips: bool = False) -> View:
    terms = _terms(x, axes, skips)
    return _folded(job, terms, axes, terms.total / terms.number * terms.scale + terms.intercept)[0]


def variance(job: Job, x: Tensor, axes: Shape, ddof: float, root: bool, skips: bool = False) -> View:
    terms = _terms(x, axes, skips)
    centre, count = _folded(job, terms, axes, terms.total / terms.number, terms.number)
    apart = terms.x.expr.to(F32) - e.variable("centre", F32)
    squares = Fold("squares", e.add, e.select(terms.known, apart * apart, 0))
    freedom = e.variable("count", F32) - e.variable("ddof", F32)
    # Where NumPy skips NaN it gives NaN for too few values, and otherwise divides by zero.
    freedom = e.select(freedom > 0, freedom, math.nan if skips else 0)
    spread = squares.result / freedom + e.variable("centre", F32) * 0
    result = e.sqrt(spread) * abs(terms.scale) if root else spread * terms.scale * terms.scale
    inputs = terms.inputs | {"centre": centre, "count": count, "ddof": View.of(ddof, F32)}
    return _folded(
        job, terms._replace(x=terms.x.then(apart, {"centre": centre}), folds=(squares,), inputs=inputs), axes, result
    )[0]
