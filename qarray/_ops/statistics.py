"""NumPy's statistics that follow exactly from integers: from counts of the codes, their order, or their products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._array import QArray, is_number
from .._array.handlers import COUNTING, Handler, handles, handles_each, holds_nan, into
from .._base import checks
from .._base.checks import Array
from .._engine import counting, product, sorting
from .._engine.counting import Counts
from .._engine.job import Job, steps
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir.view import View

# How far from the lower neighbour to the upper each method of `np.quantile` goes, for the rank that it is between.
_METHODS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda rank: rank % 1,
    "lower": np.zeros_like,
    "higher": lambda rank: np.ceil(rank % 1),
    "nearest": lambda rank: np.rint(rank) - np.floor(rank),
    "midpoint": lambda rank: np.ceil(rank % 1) / 2,
}
_FEW = np.zeros(2, np.float32)


def _counts(a: Any) -> Counts | None:
    return counting.counted(a._tensor) if type(a) is QArray and counting.takes(a._tensor) else None


def _neighbours(a: Any, shares: Array, axis: Any, skips: bool) -> tuple[Array, Array, Array] | None:
    """The ranks that lie at those shares of the sorted values, and the values below and above each rank."""
    if type(a) is not QArray or not a.size or not a.ndim or isinstance(axis, (tuple, list)):
        return None
    if (axis is None or (a.ndim == 1 and axis in (0, -1))) and (found := _counts(a)):
        is_known = found.values == found.values
        if not (is_known.all() or (skips and is_known.any())):
            return None
        ends = found.counts[is_known].cumsum()
        ranks = shares * (ends[-1] - 1)
        below, above = found.values[
            ends.searchsorted(np.stack([np.floor(ranks), np.ceil(ranks)]).astype(np.int64), "right")
        ]
        return ranks, below, above
    axis = None if axis is None else checks.axis_of(axis, a.ndim)
    if not sorting.is_quick(a._tensor, axis) or (skips and holds_nan(a)):
        return None
    rows: Any = a
    rows = np.sort(rows, None) if axis is None else np.sort(np.moveaxis(rows, axis, -1))
    ranks = shares * (last := rows.shape[-1] - 1)
    wanted = np.concatenate([np.floor(ranks), np.ceil(ranks), [last]]).astype(np.intp)
    picked = np.moveaxis(rows[..., wanted].dequantize(), -1, 0)
    picked = np.where(np.isnan(picked[-1]), picked[-1], picked) if holds_nan(a) else picked
    return ranks, picked[: len(ranks)], picked[len(ranks) : -1]


def _kept(found: Any, a: QArray, axis: Any, keepdims: Any) -> Any:
    if not keepdims:
        return found[()]
    kept = [1 if axis is None or i == axis % a.ndim else n for i, n in enumerate(a.shape)]
    return found.reshape(*found.shape[: found.ndim - (axis is not None) * (a.ndim - 1)], *kept)


@handles_each(COUNTING, "median nanmedian")
def _median(
    function: Handler, a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False
) -> Any:
    if (found := _neighbours(a, np.array([0.5]), axis, function is np.nanmedian)) is None:
        return NotImplemented
    (rank,), below, above = found
    return into(out, _kept(((below + above) / 2 if rank % 1 else below)[0, ...], a, axis, keepdims is True))


@handles_each(COUNTING, "quantile percentile nanquantile nanpercentile")
def _quantile(
    function: Handler,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    method: Any = "linear",
    keepdims: Any = False,
) -> Any:
    if isinstance(q, QArray) or method not in _METHODS:
        return NotImplemented
    shares = np.asarray(q) / (100 if "percentile" in function.__name__ else 1)
    is_usual = type(q) is float and 0 <= shares <= 1
    dtype = _FEW.dtype if is_usual else np.asarray(function(_FEW, q, method=method)).dtype  # which also checks `q`
    if (found := _neighbours(a, shares.astype(np.float64).ravel(), axis, "nan" in function.__name__)) is None:
        return NotImplemented
    ranks, below, above = found
    way = _METHODS[method](ranks).astype(dtype).reshape(-1, *[1] * (below.ndim - 1))
    if method in ("linear", "midpoint"):  # from the nearer end, as NumPy goes
        between = np.where(way < 0.5, below + (above - below) * way, above - (above - below) * (1 - way))
    else:
        between = np.where(way, above, below)
    return into(out, _kept(between.astype(dtype).reshape(shares.shape + below.shape[1:]), a, axis, keepdims is True))


@handles_each(COUNTING, "histogram histogram_bin_edges", passes="density")
def _histogram(function: Handler, a: Any, bins: Any = 10, range: Any = None, **options: Any) -> Any:
    if isinstance(bins, (str, QArray)) or not (found := _counts(a)):
        return NotImplemented
    return function(found.values, bins, range, weights=found.counts, **options)


@handles(COUNTING, "unique")
def _unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,
) -> Any:
    if return_index or axis is not None or (holds_nan(ar) and not equal_nan) or not (found := _counts(ar)):
        return NotImplemented
    values, places = np.unique(found.values, return_inverse=True)  # two codes may have one value
    more = [counting.mapped(ar._tensor, found.codes, places)] if return_inverse else []
    if return_counts:
        more.append(np.add.reduceat(found.counts, places.searchsorted(np.arange(len(values)))))
    return (values, *more) if more else values


@handles_each(COUNTING, "unique_values unique_counts unique_inverse")
def _unique_parts(function: Handler, x: Any, /) -> Any:
    wanted = function is np.unique_inverse, function is np.unique_counts
    found = _unique(x, False, *wanted, equal_nan=False)
    return type(function(_FEW))(*found) if type(found) is tuple else found


@handles_each(COUNTING, "intersect1d setdiff1d setxor1d union1d")
def _of_sets(function: Handler, ar1: Any, ar2: Any) -> Any:
    found = [None if holds_nan(x) else _counts(x) for x in (ar1, ar2)]
    if not any(found):
        return NotImplemented
    return function(*[x.values if x else np.asarray(given) for x, given in zip(found, (ar1, ar2))])


@handles(COUNTING, "isin")
def _isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    if not (found := _counts(element)):
        return NotImplemented
    others = np.asarray(test_elements) if isinstance(test_elements, QArray) else test_elements
    return counting.mapped(element._tensor, found.codes, np.isin(found.values, others, invert=invert))


@handles(COUNTING, "digitize")
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    if is_number(bins) or not (found := _counts(x)):
        return NotImplemented
    return counting.mapped(x._tensor, found.codes, np.digitize(found.values, np.asarray(bins), right))


@handles_each(COUNTING, "cov corrcoef")
def _covariance(
    function: Handler, m: Any, /, y: Any = None, rowvar: Any = True, *, bias: Any = False, ddof: Any = None
) -> Any:
    """From the exact products of the codes, so that it is as accurate as NumPy's float64."""
    if type(m) is not QArray or y is not None or m.ndim != 2 or min(m.shape) < 2:
        return NotImplemented
    x = m._tensor if rowvar else m.T._tensor
    n, ddof = x.shape[1], int(not bias) if ddof is None else ddof
    if not x.format.is_affine or x.format.holds_sums or 1 in x.varying or type(ddof) is not int or not ddof < n < 2**30:
        return NotImplemented
    if x.codes.size < 1 << 12 or (function is np.corrcoef and (bias or ddof != 1)):
        return NotImplemented
    sums, totals = planned(_products, x := x.unblocked([0])).read(), planned(_totals, x).read()
    # The means are taken out in integers as far as they are whole, so that nothing cancels in floats.
    whole, rest = np.divmod(totals, n)
    centred = sums - whole * totals.T - rest * whole.T - rest * rest.T / n
    scale = x.grid.scale.read().astype(np.float64).reshape(-1, 1)
    found = centred * (scale * scale.T) / (n - ddof)
    if function is np.corrcoef:
        spread = np.sqrt(found.diagonal())
        found = np.clip(found / spread[:, None] / spread, -1, 1)
    return found


def _products(x: Tensor) -> View:
    shape = (x.shape[0],) * 2
    return Job.on("cov", [x], product.work(shape, x.shape[1])).compute(product.sums(x, x, shape))


def _totals(x: Tensor) -> View:
    terms = steps(x)
    return Job.on("cov", [x]).folded(terms.then(terms.expr.to(e.I64)), (1,), e.add)
