"""Running sums, and what follows from those of a mask: where each chosen element goes."""

from __future__ import annotations

import numpy as np

from .._ir import expr as e
from .._ir import graph
from .._ir.elements import on_host
from .._ir.expr import BOOL, F32, I32, I64, DType, Expr
from .._ir.primitives import Elementwise, Scan, Term
from .._ir.view import View
from . import results, rules
from .job import Formula, Job, plain, steps, values
from .tensor import Tensor


def _scan(job: Job, terms: Formula, axis: int, epilogue: Expr, inputs: dict[str, View], out: View) -> None:
    if 0 not in terms.shape:
        kernel = Elementwise(
            (epilogue,), (out,), {name: view.broadcast_to(terms.shape) for name, view in inputs.items()}
        )
        graph.add(job.backend, job.op, Scan(Term(terms.inputs, terms.expr, terms.shape), axis, kernel))


def running_sums(x: Tensor, axis: int, skips: bool) -> Tensor:
    """Codes under one scale are summed exactly. With `skips`, NaN counts as zero."""
    job, x, inputs = Job.on("cumsum", [x]), results.unrounded(x), {}
    if x.format.is_affine and axis not in x.varying and not x.format.holds_sums and max(x.grid.blocks, default=0) <= 1:
        terms, inputs = steps(x), {"scale": x.grid.scale}
        terms = terms.then(terms.expr.to(I32 if x.shape[axis] << x.format.bits < 2**31 else I64))
        found = e.variable("acc", terms.expr.dtype).to(F32) * e.variable("scale", F32)
    else:
        terms = values(x)
        terms = terms.then(e.nan_to_zero(terms.expr)) if skips else terms
        found = e.variable("acc", terms.expr.dtype)
    out = job.allocate(x.shape, found.dtype)
    _scan(job, terms, axis, found, inputs, out)
    return rules.of_floats(job, out, [x])


def _places(mask: View) -> tuple[Formula, Expr]:
    """The terms to sum, and how many chosen elements come before each one that is chosen."""
    dtype: DType = I32 if mask.size < 2**31 else I64
    chosen = plain(mask._replace(dtype=np.dtype(np.uint8)), "mask")
    return chosen.then(e.at_most(chosen.expr, 1).to(dtype)), e.variable("acc", dtype) - 1


def compacted(job: Job, source: View, mask: View, room: int) -> View:
    """The elements where a mask is true, at the start of that many. Both are vectors."""
    (terms, place), x = _places(mask), plain(source)
    out = job.allocate((room,), on_host(source.dtype))
    stored = e.placed(x.expr, place, e.variable("mask", BOOL))
    _scan(job, terms, 0, stored, {**x.inputs, "mask": mask}, out._replace(shape=mask.shape, strides=(0,)))
    return out


def expanded(source: Tensor, mask: View) -> View:
    """The opposite, for dense float32 elements. Where the mask is false, the result has some other of them."""
    job, (terms, place) = Job.on("scatter", [source, mask]), _places(mask)
    out, found = job.allocate(mask.shape, F32), e.lookup("table", F32, e.at_least(place, 0).to(I64))
    _scan(job, terms, 0, found, {"table": source.codes._replace(shape=(), strides=())}, out)
    return out
