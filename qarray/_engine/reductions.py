"""Statistics of a tensor over some axes, which every result keeps at length 1."""

from __future__ import annotations

import math

from .._base.checks import Shape
from .._formats import floats
from .._formats.format import encode
from .._ir import expr as e
from .._ir.elements import bits_of
from .._ir.expr import F32, I32, I64, DType, Expr
from .._ir.primitives import Fold
from .._ir.view import View
from . import moments, ranking
from .grid import Grid
from .job import Formula, Job, kept, plain, steps, values
from .moments import under_one_grid
from .tensor import Tensor


def count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _counts_terms(x: Tensor, skips: bool) -> bool:
    return (skips and x.format.keeps_nan) or not (x.format.is_affine or x.format.is_float)


def total(job: Job, x: Tensor, axes: Shape, skips: bool = False) -> View:
    """Here and below, with `skips` NaN is left out."""
    return moments.total(job, x, axes, skips) if _counts_terms(x, skips) else _divided(job, x, axes, 1)


def _divided(job: Job, x: Tensor, axes: Shape, divisor: float) -> View:
    terms, finish, inputs = _summing(x, axes)
    return _finished(job, terms, axes, finish, divisor, inputs)


def _summing(x: Tensor, axes: Shape) -> tuple[Formula, Expr, dict[str, View]]:
    """The terms, the total in terms of their "sum", and its variables. Under one scale the codes are summed exactly."""
    result = under_one_grid(x, axes)
    if result is None:
        return values(x), e.variable("sum", F32), {}
    codes, form = plain(x.codes), result.grid.form("out")
    dtype = I32 if count(x, axes) << bits_of(x.codes.dtype) <= 2**31 else I64
    whole = e.variable("sum", dtype).to(I64) - e.variable("count", I64) * form.offset.to(I64)
    inputs = result.grid.inputs("out", result.shape) | {"count": View.of(count(x, axes), I64)}
    return codes.then(codes.expr.to(dtype)), whole.to(F32) * form.scale, inputs


def mean(job: Job, x: Tensor, axes: Shape, skips: bool = False) -> View:
    return moments.mean(job, x, axes, skips) if _counts_terms(x, skips) else _divided(job, x, axes, count(x, axes))


def variance(job: Job, x: Tensor, axes: Shape, ddof: float, root: bool, skips: bool = False) -> View:
    if _counts_terms(x, skips):
        return moments.variance(job, x, axes, ddof, root, skips)
    n, real, (terms, finish, inputs) = count(x, axes), values(x), _summing(x, axes)
    apart = real.expr - finish / e.variable("all", F32)
    first, squares = Fold("sum", e.add, terms.expr), Fold("squares", e.add, apart * apart)
    result, out = squares.result / e.variable("divisor", F32), job.allocate(kept(x.shape, axes), F32)
    real, divisor = real.then(real.expr, inputs | {"all": View.of(n, F32)}), {"divisor": View.of(n - min(ddof, n), F32)}
    job.fold(real, axes, (squares,), (e.sqrt(result) if root else result,), (out,), divisor, (first,))
    return out


def norm(job: Job, x: Tensor, axes: Shape, order: float) -> View:
    """Of order 1, 2 or infinity."""
    real = values(x)
    if order != 2:
        return job.folded(real.then(abs(real.expr)), axes, e.add if order == 1 else e.maximum)
    return _finished(job, real.then(real.expr * real.expr), axes, e.sqrt(e.variable("sum", F32)), 1, {})


def nonzero(job: Job, x: Tensor, axes: Shape, at_least: int | None = None) -> View:
    """The count, or whether it is at least that."""
    terms = steps(x) if x.format.is_affine else values(x)
    fold, needed = Fold("count", e.add, e.not_equal(terms.expr, 0).to(I64)), View.of(at_least or 0, I64)
    expr = fold.result if at_least is None else ~(fold.result < e.variable("needed", I64))
    return _folded(job, terms, axes, fold, expr, {"needed": needed})


def extreme(job: Job, x: Tensor, axes: Shape, largest: bool, skips: bool = False) -> Tensor:
    """On the grid of `x` if one grid holds all along `axes`, and otherwise plain."""
    op, result, real = e.at_least if largest else e.at_most, under_one_grid(x, axes), values(x)
    if result is not None and x.format.is_affine:
        return Tensor(job.folded(plain(x.codes), axes, op, x.codes.dtype), result.grid)
    if result is None and not x.format.keeps_nan:
        return Tensor.plain(job.folded(real, axes, op))
    signed = real.expr if largest else -real.expr
    folds = [Fold("most", e.at_least if skips else e.maximum, signed)]  # only the latter keeps NaN
    found = folds[0].result if largest else -folds[0].result
    if skips:
        folds.append(Fold("known", e.at_least, e.equal(signed, signed).to(F32)))
        found = e.select(folds[1].result > 0, found, math.nan)
    grid = result.grid if result else x.grid if x.format.is_float else Grid.unit(floats.plain(F32))
    out = Tensor(job.allocate(kept(x.shape, axes), grid.storage.dtype), grid)
    codes = encode(found, grid.form("out"), "half_even", "keep")
    job.fold(real, axes, tuple(folds), (codes,), (out.codes,), grid.inputs("out", out.shape))
    return out


def position(job: Job, x: Tensor, axes: Shape, largest: bool, skips: bool = False) -> View:
    """With `skips`, -1 where all are NaN."""
    keys, real = ranking.keys(x, axes, largest, nan_wins=True), values(x).expr
    if not (skips and x.format.keeps_nan):
        fold = Fold("best", e.at_least, keys.expr)
        return _folded(job, keys, axes, fold, ranking.index(fold.result), {})
    fold = Fold("best", e.at_least, e.select(e.equal(real, real), keys.expr, -(2**63)))
    return _folded(job, keys, axes, fold, e.select(fold.result > -(2**63), ranking.index(fold.result), -1), {})


def _finished(job: Job, terms: Formula, axes: Shape, finish: Expr, divisor: float, inputs: dict[str, View]) -> View:
    expr, inputs = finish / e.variable("divisor", F32), inputs | {"divisor": View.of(divisor, F32)}
    return _folded(job, terms, axes, Fold("sum", e.add, terms.expr), expr, inputs)


def _folded(
    job: Job, terms: Formula, axes: Shape, fold: Fold, expr: Expr, inputs: dict[str, View], dtype: DType | None = None
) -> View:
    out = job.allocate(kept(terms.shape, axes), expr.dtype if dtype is None else dtype)
    job.fold(terms, axes, (fold,), (expr,), (out,), inputs)
    return out
