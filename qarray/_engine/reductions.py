"""Statistics of a tensor over some axes, which every result keeps at length 1."""

from __future__ import annotations

import math

from .._base.checks import Shape
from .._formats.format import encode
from .._ir import expr as e
from .._ir.elements import bits_of
from .._ir.expr import F32, I32, I64, DType, Expr
from .._ir.primitives import Fold
from .._ir.view import View
from . import ranking
from .job import Formula, Job, kept, plain, steps, values
from .tensor import Tensor


def count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _kept_grid(x: Tensor, axes: Shape) -> Tensor | None:
    """`x` cut to the result's shape, if its codes are integers whose parameters are the same all along `axes`."""
    if not x.format.is_affine or set(axes) & set(x.varying) or 0 in x.shape:
        return None
    return x.indexed([0 if axis in axes else range(n) for axis, n in enumerate(x.shape)]).indexed(
        [None if axis in axes else range(n) for axis, n in enumerate(x.shape)]
    )


def total(job: Job, x: Tensor, axes: Shape, divisor: float = 1) -> View:
    """The sum over `divisor`."""
    terms, finish, inputs = _summing(x, axes)
    return _finished(job, terms, axes, finish, divisor, inputs)


def _summing(x: Tensor, axes: Shape) -> tuple[Formula, Expr, dict[str, View]]:
    """The terms, the total in terms of their "sum", and its variables. Under one scale the codes are summed exactly."""
    result = _kept_grid(x, axes)
    if result is None:
        return values(x), e.variable("sum", F32), {}
    codes, form = plain(x.codes), result.grid.form("out")
    dtype = I32 if count(x, axes) << bits_of(x.codes.dtype) <= 2**31 else I64
    whole = e.variable("sum", dtype).to(I64) - e.variable("count", I64) * form.offset.to(I64)
    inputs = result.grid.inputs("out", result.shape) | {"count": View.of(count(x, axes), I64)}
    return codes.then(codes.expr.to(dtype)), whole.to(F32) * form.scale, inputs


def mean(job: Job, x: Tensor, axes: Shape) -> View:
    return total(job, x, axes, count(x, axes))


def variance(job: Job, x: Tensor, axes: Shape, ddof: float, root: bool) -> View:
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


def extreme(job: Job, x: Tensor, axes: Shape, largest: bool) -> Tensor:
    """On the grid of `x` if one grid holds all along `axes`, and otherwise plain."""
    op, result, real = e.at_least if largest else e.at_most, _kept_grid(x, axes), values(x)
    if result is not None:
        return Tensor(job.folded(plain(x.codes), axes, op, x.codes.dtype), result.grid)
    if not x.format.is_float:
        return Tensor.plain(job.folded(real, axes, op))
    fold = Fold("most", e.maximum, real.expr if largest else -real.expr)  # only this fold keeps NaN
    codes = encode(fold.result if largest else -fold.result, x.grid.form("out"), "half_even")
    return Tensor(_folded(job, real, axes, fold, codes, {}, x.codes.dtype), x.grid)


def position(job: Job, x: Tensor, axes: Shape, largest: bool) -> View:
    keys = ranking.keys(x, axes, largest, nan_wins=True)
    fold = Fold("best", e.at_least, keys.expr)
    return _folded(job, keys, axes, fold, ranking.index(fold.result), {})


def _finished(job: Job, terms: Formula, axes: Shape, finish: Expr, divisor: float, inputs: dict[str, View]) -> View:
    expr, inputs = finish / e.variable("divisor", F32), inputs | {"divisor": View.of(divisor, F32)}
    return _folded(job, terms, axes, Fold("sum", e.add, terms.expr), expr, inputs)


def _folded(
    job: Job, terms: Formula, axes: Shape, fold: Fold, expr: Expr, inputs: dict[str, View], dtype: DType | None = None
) -> View:
    out = job.allocate(kept(terms.shape, axes), expr.dtype if dtype is None else dtype)
    job.fold(terms, axes, (fold,), (expr,), (out,), inputs)
    return out
