"""The order of values along the last axis, found on the device.

Each value and its index become one int64 key that sorts as the value does, with ties going to the lower index.
"""

from __future__ import annotations

import numpy as np

from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I64
from .._ir.primitives import Fold
from .._ir.view import View, dense_strides
from .job import Formula, Job, plain, values
from .tensor import Tensor

_INDEX_MASK = 2**32 - 1
_LOWEST = -(2**63)


def keys(x: Tensor, axes: tuple[int, ...], largest: bool, nan_wins: bool = False) -> Formula:
    """The greatest key over `axes` marks the largest value, or the smallest; `index` decodes it.

    NaN counts as the largest value, or with `nan_wins` as whichever is wanted.
    """
    if x.format.is_affine and not set(axes) & set(x.varying):
        source = plain(x.codes)
        rank = source.expr
    else:
        source = values(x)
        value = source.expr.to(F32)
        nan = -1 if nan_wins and not largest else 2**31 - 1
        bits = e.select(e.equal(value, value), e.bits_of(value + 0), nan)  # adding 0 turns -0 into 0
        rank = e.select(bits < 0, e.bitwise_xor(bits, 2**31 - 1), bits)
    layout = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    countdown = _INDEX_MASK - e.variable("index", I64)
    key = (rank if largest else ~rank).to(I64) * 2**32 + countdown
    return source.then(key, {"index": View.counting(layout, dense_strides(layout))})


def index(key: e.Expr) -> e.Expr:
    return _INDEX_MASK - (key & _INDEX_MASK)


def _indices(found: View) -> Array:
    return _INDEX_MASK - (found.read() & _INDEX_MASK)


def top(job: Job, x: Tensor, k: int, largest: bool) -> Array:
    """The indices of the first `k` values: by one pass for each, or by sorting where that takes fewer."""
    last, n = len(x.shape) - 1, x.shape[-1]
    if k == 0 or 0 in x.shape:
        return np.empty((*x.shape[:-1], k), np.int64)
    ranked, levels = keys(x, (last,), largest), (n - 1).bit_length()
    if k > max(levels * levels, 1):
        return _indices(_sorted(job, ranked, levels).sliced(last, 0, k))
    found = job.allocate((*x.shape[:-1], k), I64)
    bound = View.of(2**63 - 1, I64)
    fold = Fold("best", e.at_least, e.select(e.variable("bound", I64) < ranked.expr, _LOWEST, ranked.expr))
    for i in range(k):
        best, below = found.sliced(last, i, i + 1), job.allocate((*x.shape[:-1], 1), I64)
        job.fold(
            ranked.then(fold.expr, {"bound": bound}), (last,), (fold,), (fold.result, fold.result - 1), (best, below)
        )
        bound = below
    return _indices(found)


def _sorted(job: Job, ranked: Formula, levels: int) -> View:
    """Descending, by a bitonic network over rows padded to a power of two."""
    *outer, n = ranked.shape
    shape = (*outer, 1 << levels)
    data = job.full(shape, View.of(_LOWEST, I64))
    job.store(ranked, data.sliced(len(outer), 0, n))
    fixed = {"i": View.counting(shape, data.strides)}
    i, mine = e.variable("i", I64), e.variable("x", I64)
    partner = e.bitwise_xor(i, e.variable("mask", I64))
    other = e.lookup("table", I64, partner)
    exchanged = e.select(i < partner, e.at_least(mine, other), e.at_most(mine, other))
    for level in range(1, levels + 1):
        for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            moving = {"x": data, "table": data._replace(shape=(), strides=()), "mask": View.of(mask, I64)}
            data = job.compute(Formula(exchanged, fixed | moving, shape))
    return data
