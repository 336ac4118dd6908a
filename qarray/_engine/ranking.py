"""The order of values along the last axis, found on the device.

Each value and its index become one integer key that sorts as the value does, with ties going to the lower index.
A key is an int32 where both fit in one, and otherwise an int64.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from .._base.checks import Shape
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I32, I64, DType
from .._ir.primitives import Select
from .._ir.view import View, dense_strides
from .job import Formula, Job, plain, values
from .tensor import Tensor

_INDEX_BITS = {I32: 22, I64: 32}


def keys(x: Tensor, axes: Shape, largest: bool, nan_wins: bool = False) -> Formula:
    """The greatest key over `axes` marks the largest value, or the smallest; `index` decodes it.

    NaN counts as the largest value, or with `nan_wins` as whichever is wanted.
    """
    if not x.format.is_affine or set(axes) & set(x.varying):
        return keys_of(values(x), axes, largest, nan_wins)
    is_short = x.format.bits <= 8 and math.prod(x.shape[axis] for axis in axes) <= 1 << _INDEX_BITS[I32]
    return keys_of(plain(x.codes), axes, largest, dtype=I32 if is_short else I64)


def keys_of(
    source: Formula, axes: Shape, largest: bool, nan_wins: bool = False, first: int = 0, dtype: DType = I64
) -> Formula:
    """For int32 or floats, whose indices start at `first`."""
    layout, step = tuple(n if axis in axes else 1 for axis, n in enumerate(source.shape)), 1 << _INDEX_BITS[dtype]
    key = _rank_of(source.expr, largest, nan_wins).to(dtype) * step + (step - 1 - e.variable("index", I64).to(dtype))
    return source.then(key, {"index": View.counting(layout, dense_strides(layout))._replace(start=first)})


def _rank_of(value: e.Expr, largest: bool, nan_wins: bool = False) -> e.Expr:
    """An int32 that is the greater, the more the value is wanted."""
    if value.dtype != I32:
        real, nan = value.to(F32), -1 if nan_wins and not largest else 0x7FC00000
        value = _in_order(e.select(e.equal(real, real), e.bits_of(real + 0), nan))  # adding 0 turns -0 into 0
    return value if largest else ~value


def float_of(key: e.Expr, largest: bool) -> e.Expr:
    """The value that an int64 key was made of."""
    rank = (key >> 32).to(I32)
    return e.from_bits(_in_order(rank if largest else ~rank))


def _in_order(bits: e.Expr) -> e.Expr:
    return e.select(bits < 0, e.bitwise_xor(bits, 2**31 - 1), bits)


def index(key: e.Expr) -> e.Expr:
    return (~key & (1 << _INDEX_BITS[key.dtype]) - 1).to(I64)


def picked(rows: View, position: e.Expr, known: Mapping[str, View], name: str = "table") -> Formula:
    """The elements at `position` along the last axis. The first view that is `known` has the result's shape."""
    starts = View.counting((*rows.shape[:-1], 1), (*rows.strides[:-1], 0))
    at = e.variable(f"{name}_row", I64) + position * e.variable(f"{name}_step", I64)
    inputs = {name: rows._replace(shape=(), strides=()), f"{name}_row": starts}
    inputs |= {f"{name}_step": View.of(rows.strides[-1], I64), **known}
    return Formula(e.lookup(name, rows.dtype, at), inputs, next(iter(known.values())).shape)


def select(job: Job, ranked: Formula, out: View) -> None:
    if out.size:
        graph.add(job.backend, job.op, Select(ranked.expr, ranked.inputs, ranked.shape, out))


def top(job: Job, x: Tensor, k: int, largest: bool) -> Formula:
    """The indices of the first `k` values along the last axis."""
    ranked = keys(x, (len(x.shape) - 1,), largest)
    found = plain(job.allocate((*x.shape[:-1], k), ranked.expr.dtype), "key")
    select(job, ranked, found.inputs["key"])
    return found.then(index(found.expr))


def indices(op: str, x: Tensor, k: int, largest: bool) -> View:
    job = Job.on(op, [x])
    return job.compute(top(job, x, k, largest))
