"""An array of few bits under one scale has few possible values, so counting its codes tells all about their order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._base.checks import Array
from .._ir import expr as e
from .._ir import graph
from .._ir.elements import on_host
from .._ir.expr import I32, I64
from .._ir.primitives import Count
from .._ir.view import View
from .job import Job, order_of, plain
from .planning import planned
from .tensor import Tensor


class Counts(NamedTuple):
    """The codes that occur, their values, and how often each occurs. They are in the order of the values, NaN last."""

    codes: Array
    values: Array
    counts: Array


def takes(x: Tensor) -> bool:
    """With far fewer elements than codes, the table would cost more than it saves."""
    if x.format.is_float or x.varying or x.format.bits > 16:
        return False
    return x.codes.size >= max(2**x.format.bits // 2, 1 << 9)


def counted(x: Tensor) -> Counts:
    counts, storage = planned(_counted, x).read(), x.format
    codes = np.flatnonzero(counts != 0)
    counts, codes = counts[codes], (codes + _lowest(x)).astype(storage.unpacked)
    parameters: list[Any] = [view.read().flat[0] if isinstance(view, View) else view for view in x.parameters]
    values = storage.values(codes, *parameters)
    if not (values[:-1] < values[1:]).all():
        order = np.argsort(values, kind="stable")
        codes, values, counts = codes[order], values[order], counts[order]
    return Counts(codes, values, counts)


def _lowest(x: Tensor) -> int:
    return -(2 ** (x.format.bits - 1)) if on_host(x.codes.dtype).kind == "i" else 0


def _counted(x: Tensor) -> View:
    job = Job.on("count", [x])
    out = job.allocate((2**x.format.bits,), I64)
    graph.add(job.backend, job.op, Count(x.codes, out, _lowest(x)))
    return out


def mapped(x: Tensor, codes: Array, entries: Array) -> Array:
    """For each element, the entry that goes with its code."""
    table = np.zeros(2**x.format.bits, entries.dtype)
    table[codes.astype(np.intp) - _lowest(x)] = entries
    return planned(_looked_up, x, View.over(table)).read()


def _looked_up(x: Tensor, table: View) -> View:
    codes = plain(x.codes)._replace(order=order_of([x], x.shape))
    found = e.lookup("table", table.dtype, codes.expr.to(I32) - _lowest(x))
    return Job.on("gather", [x]).compute(
        codes.then(found, {"table": table._replace(shape=(), strides=())}), table.dtype
    )
