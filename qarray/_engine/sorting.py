"""Sorting on the device, for codes of 8 bits or fewer."""

from __future__ import annotations

from .._ir import graph
from .._ir.primitives import Sort
from .._ir.view import dense_strides, inverse
from .job import Job, plain
from .tensor import Tensor


def takes(x: Tensor) -> bool:
    return x.format.is_affine and x.format.is_ordered and x.format.bits <= 8 and x.codes.size > 0


def sorted_along(x: Tensor, axis: int) -> Tensor:
    """In C order. One grid must hold all along `axis`."""
    job, dtype = Job.on("sort", [x]), x.format.in_bytes.dtype
    order = (*range(axis), *range(axis + 1, len(x.shape)), axis)
    rows = x.codes.transposed(order)
    if rows.dtype != dtype or rows.strides != dense_strides(rows.shape):
        rows = job.compute(plain(rows), dtype)
    out, flat = job.allocate(rows.shape, dtype), (rows.size // x.shape[axis], x.shape[axis])
    graph.add(job.backend, job.op, Sort(rows.reshape(flat), out.reshape(flat)))
    if dtype != x.codes.dtype or axis != len(order) - 1:
        out = job.compute(plain(out.transposed(inverse(order))), x.codes.dtype)
    return Tensor(out, x.grid)
