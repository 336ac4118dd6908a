"""Statistics of a tensor over some axes, which every result keeps at length 1."""

from __future__ import annotations

import math

from .._base.checks import Shape
from .._formats import floats
from .._formats.format import encode
from .._ir import expr as e
from .._ir.elements import bits_of
from .._ir.expr import BOOL, F32, F64, I32, I64, DType, Expr
from .._ir.primitives import Fold
from .._ir.view import View, dense_strides
from . import moments, ranking
from .grid import Grid
from .job import Formula, Job, kept, order_of, plain, steps, values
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
        return (
            (real := values(x)._replace(order=order_of([x], x.shape) if x.format.is_plain else None)),
            e.variable("sum", real.expr.dtype),
            {},
        )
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
    dtype = real.expr.dtype
    apart = real.expr - finish / e.variable("all", dtype)
    first, squares = Fold("sum", e.add, terms.expr), Fold("squares", e.add, apart * apart)
    result, out = squares.result / e.variable("divisor", dtype), job.allocate(kept(x.shape, axes), dtype)
    real, divisor = (
        real.then(real.expr, inputs | {"all": View.of(n, dtype)}),
        {"divisor": View.of(n - min(ddof, n), dtype)},
    )
    job.fold(real, axes, (squares,), (e.sqrt(result) if root else result,), (out,), divisor, (first,))
    return out


def norm(job: Job, x: Tensor, axes: Shape, order: float) -> View:
    """Of order 1, 2 or infinity."""
    real = values(x)
    if order != 2:
        return job.folded(real.then(abs(real.expr)), axes, e.add if order == 1 else e.maximum)
    return _finished(job, real.then(real.expr * real.expr), axes, e.sqrt(e.variable("sum", real.expr.dtype)), 1, {})


def nonzero(job: Job, x: Tensor, axes: Shape, at_least: int | None = None) -> View:
    """The count, or whether it is at least that."""
    terms = steps(x) if x.format.is_affine else values(x)
    fold, needed = Fold("count", e.add, terms.expr.to(BOOL).to(I64)), View.of(at_least or 0, I64)
    expr = fold.result if at_least is None else ~(fold.result < e.variable("needed", I64))
    return _folded(job, terms, axes, fold, expr, {"needed": needed})


def extreme(job: Job, x: Tensor, axes: Shape, largest: bool, skips: bool = False) -> Tensor:
    """On the grid of `x` if one grid holds all along `axes`, and otherwise plain."""
    op, result, real = e.at_least if largest else e.at_most, under_one_grid(x, axes), values(x)
    if result is not None and x.format.is_affine:
        return Tensor(job.folded(plain(x.codes), axes, op, x.codes.dtype), result.grid)
    if result is None and not x.format.keeps_nan:
        real = real.then(real.expr.to(I32)) if real.expr.dtype == BOOL else real
        return Tensor.plain(job.folded(real, axes, op, x.codes.dtype if x.format.is_plain else F32))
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
    if x.codes.dtype in (I64, F64):
        return _position_of_best(job, x, axes, largest)
    keys, real = ranking.keys(x, axes, largest, nan_wins=True), values(x).expr
    if not (skips and x.format.keeps_nan):
        fold = Fold("best", e.at_least, keys.expr)
        return _folded(job, keys, axes, fold, ranking.index(fold.result), {})
    fold = Fold("best", e.at_least, e.select(e.equal(real, real), keys.expr, -(2**63)))
    return _folded(job, keys, axes, fold, e.select(fold.result > -(2**63), ranking.index(fold.result), -1), {})


def _position_of_best(job: Job, x: Tensor, axes: Shape, largest: bool) -> View:
    """For values that leave no room for an index beside them."""
    real, best = values(x), values(extreme(job, x, axes, largest), "best")
    layout = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    wins = e.equal(real.expr, best.expr) | e.not_equal(real.expr, real.expr)
    known = {**best.inputs, "index": View.counting(layout, dense_strides(layout))}
    return job.folded(real.then(e.select(wins, e.variable("index", I64), 2**62), known), axes, e.at_most)


def _finished(job: Job, terms: Formula, axes: Shape, finish: Expr, divisor: float, inputs: dict[str, View]) -> View:
    if divisor != 1:
        finish, inputs = (
            finish / e.variable("divisor", finish.dtype),
            inputs | {"divisor": View.of(divisor, finish.dtype)},
        )
    return _folded(job, terms, axes, Fold("sum", e.add, terms.expr), finish, inputs)


def _folded(
    job: Job, terms: Formula, axes: Shape, fold: Fold, expr: Expr, inputs: dict[str, View], dtype: DType | None = None
) -> View:
    out = job.allocate(kept(terms.shape, axes), expr.dtype if dtype is None else dtype, terms.order)
    job.fold(terms, axes, (fold,), (expr,), (out,), inputs)
    return out
