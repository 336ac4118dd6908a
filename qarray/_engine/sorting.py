"""Sorting on the device. Codes of 8 bits or fewer are counted, and on a GPU all else is ranked."""

from __future__ import annotations

from .._ir import graph
from .._ir.expr import I64
from .._ir.primitives import Sort
from .._ir.view import View, dense_strides, inverse
from . import decisions, ranking
from .job import Job, plain
from .tensor import Tensor


def is_ranked(x: Tensor) -> bool:
    """On a CPU, NumPy's own sorts are the fastest for what cannot be counted, but a compiled function cannot stop."""
    return 0 < x.codes.size < 2**32 and (bool(graph.recorder()) or Job.on("sort", [x]).backend.device.kind == "gpu")


def rises(x: Tensor) -> bool:
    """Whether larger codes stand for larger values."""
    return not x.format.scale_may_be_negative or (
        graph.can_read(x.grid.scale) and graph.on_host(decisions.are_positive, x.grid.scale)[0]
    )


def merges(x: Tensor) -> bool:
    """Whether different codes may have one float32 value, so that their order is not the values' stable one."""
    if x.format.holds_sums or x.grid.intercept is None:
        return x.format.holds_sums
    given = x.grid.scale, x.grid.intercept
    return not (all(map(graph.can_read, given)) and graph.on_host(decisions.are_apart, *given, 2**x.format.bits)[0])


def takes(x: Tensor) -> bool:
    return is_counted(x) or is_ranked(x)


def is_counted(x: Tensor) -> bool:
    return not x.format.is_float and x.format.is_ordered and x.format.bits <= 8 and x.codes.size > 0


def is_quick(x: Tensor, axis: int | None) -> bool:
    """Whether sorting it, or all of it with None, takes less than NumPy's partition of its values."""
    is_even = not x.varying if axis is None else axis not in x.varying
    return (is_even and x.format.is_ordered and not x.format.is_float and x.format.bits <= 16) or is_ranked(x)


def counts_order(x: Tensor) -> bool:
    return not x.format.is_float and x.format.is_ordered and x.format.bits <= 16 and 0 < x.codes.size < 2**32


def order_along(x: Tensor, axis: int) -> View:
    """The stable order of codes for which it `counts_order`, on any device but a GPU."""
    job, order = Job.on("argsort", [x]), (*range(axis), *range(axis + 1, len(x.shape)), axis)
    rows, dtype = x.codes.transposed(order), x.format.in_bytes.dtype
    if rows.dtype != dtype or not rows.is_dense:
        rows = job.compute(plain(rows), dtype)
    out, flat = job.allocate(rows.shape, I64), (rows.size // x.shape[axis], x.shape[axis])
    graph.add(job.backend, job.op, Sort(rows.reshape(flat), out.reshape(flat)))
    return out.transposed(inverse(order))


def sorted_along(x: Tensor, axis: int) -> Tensor:
    """In C order. One grid must hold all along `axis`."""
    job, dtype = Job.on("sort", [x]), x.format.in_bytes.dtype
    order = (*range(axis), *range(axis + 1, len(x.shape)), axis)
    rows = x.codes.transposed(order)
    if not is_counted(x):
        ranks = ranking.top(job, x.transposed(order), x.shape[axis], largest=False)
        out = job.allocate(x.shape, x.codes.dtype)
        job.store(ranking.picked(rows, ranks.expr, ranks.inputs), out.transposed(order))
        return Tensor(out, x.grid)
    if rows.dtype != dtype or rows.strides != dense_strides(rows.shape):
        rows = job.compute(plain(rows), dtype)
    out, flat = job.allocate(rows.shape, dtype), (rows.size // x.shape[axis], x.shape[axis])
    graph.add(job.backend, job.op, Sort(rows.reshape(flat), out.reshape(flat)))
    if dtype != x.codes.dtype or axis != len(order) - 1:
        out = job.compute(plain(out.transposed(inverse(order))), x.codes.dtype)
    return Tensor(out, x.grid)
