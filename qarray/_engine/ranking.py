"""The order of values along the last axis, found on the device.

Each value and its index become one integer key that sorts as the value does, with ties going to the lower index.
A key is an int32 where both fit in one, and otherwise an int64.
"""

from __future__ import annotations

import math

import numpy as np

from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I32, I64
from .._ir.primitives import Fold
from .._ir.view import View, dense_strides
from .job import Formula, Job, plain, values
from .tensor import Tensor

_INDEX_BITS = {I32: 22, I64: 32}


def keys(x: Tensor, axes: tuple[int, ...], largest: bool, nan_wins: bool = False) -> Formula:
    """The greatest key over `axes` marks the largest value, or the smallest; `index` decodes it.

    NaN counts as the largest value, or with `nan_wins` as whichever is wanted.
    """
    if x.format.is_affine and not set(axes) & set(x.varying):
        source = plain(x.codes)
        rank = source.expr
        is_short = x.codes.dtype.itemsize == 1 and math.prod(x.shape[axis] for axis in axes) <= 1 << _INDEX_BITS[I32]
    else:
        source, is_short = values(x), False
        value = source.expr.to(F32)
        nan = -1 if nan_wins and not largest else 2**31 - 1
        bits = e.select(e.equal(value, value), e.bits_of(value + 0), nan)  # adding 0 turns -0 into 0
        rank = e.select(bits < 0, e.bitwise_xor(bits, 2**31 - 1), bits)
    layout = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    dtype = I32 if is_short else I64
    step = 1 << _INDEX_BITS[dtype]
    key = (rank if largest else ~rank).to(dtype) * step + (step - 1 - e.variable("index", I64).to(dtype))
    return source.then(key, {"index": View.counting(layout, dense_strides(layout))})


def index(key: e.Expr) -> e.Expr:
    return (~key & (1 << _INDEX_BITS[key.dtype]) - 1).to(I64)


def _indices(found: View) -> Array:
    return (~found.read() & (1 << _INDEX_BITS[found.dtype]) - 1).astype(I64)


def top(job: Job, x: Tensor, k: int, largest: bool) -> Array:
    """The indices of the first `k` values: by one pass for each, or by sorting where that takes fewer."""
    last, n = len(x.shape) - 1, x.shape[-1]
    if k == 0 or 0 in x.shape:
        return np.empty((*x.shape[:-1], k), np.int64)
    ranked, levels = keys(x, (last,), largest), (n - 1).bit_length()
    if k > max(levels * levels, 1):
        return _indices(_sorted(job, ranked, levels).sliced(last, 0, k))
    dtype = ranked.expr.dtype
    found, bound = job.allocate((*x.shape[:-1], k), dtype), View.of(np.iinfo(dtype).max, dtype)
    fold = Fold(
        "best", e.at_least, e.select(e.variable("bound", dtype) < ranked.expr, np.iinfo(dtype).min, ranked.expr)
    )
    for i in range(k):
        best, below = found.sliced(last, i, i + 1), job.allocate((*x.shape[:-1], 1), dtype)
        job.fold(
            ranked.then(fold.expr, {"bound": bound}), (last,), (fold,), (fold.result, fold.result - 1), (best, below)
        )
        bound = below
    return _indices(found)


def _sorted(job: Job, ranked: Formula, levels: int) -> View:
    """Descending, by a bitonic network over rows padded to a power of two."""
    *outer, n = ranked.shape
    shape, dtype = (*outer, 1 << levels), ranked.expr.dtype
    data = job.full(shape, View.of(np.iinfo(dtype).min, dtype))
    job.store(ranked, data.sliced(len(outer), 0, n))
    fixed = {"i": View.counting(shape, data.strides)}
    i, mine = e.variable("i", I64), e.variable("x", dtype)
    partner = e.bitwise_xor(i, e.variable("mask", I64))
    other = e.lookup("table", dtype, partner)
    exchanged = e.select(i < partner, e.at_least(mine, other), e.at_most(mine, other))
    for level in range(1, levels + 1):
        for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            moving = {"x": data, "table": data._replace(shape=(), strides=()), "mask": View.of(mask, I64)}
            data = job.compute(Formula(exchanged, fixed | moving, shape))
    return data
