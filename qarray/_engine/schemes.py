"""Quantizing by a named scheme's own formulas."""

from __future__ import annotations

import functools
import math

from .._formats import scales
from .._formats.schemes import Block, Scheme
from .._ir import expr as e
from .._ir.expr import F32, I32, I64, Expr
from .._ir.losses import Check
from .._ir.primitives import Fold
from .._ir.view import View
from . import fitting
from .grid import Fit, Grid, parameter_shape
from .job import Formula, Job


def codes(job: Job, real: Formula, wanted: Fit, check: Check | None) -> tuple[Grid, Formula]:
    """With no `check`, a value that the scheme cannot hold makes its scale infinite."""
    scheme, layout = wanted.scheme, parameter_shape(wanted.blocks, real.shape)
    assert scheme is not None
    grid, outputs = fitting.allocated(job, wanted, layout)
    step, low = job.allocate(layout, F32), job.allocate(layout, F32)
    for part, axes, views in fitting.parts(job, real, wanted.blocks, (step, low, *outputs)):
        index = View.counting(part.shape, tuple(int(axis in axes) for axis in range(len(part.shape))))
        folds, exprs = _parameters(scheme, part.expr.to(F32), check is None)
        job.part("range").fold(part.then(part.expr, {"index": index}), axes, folds, exprs, views)
    found = scheme.codes(real.expr.to(F32), e.variable("step", F32), e.variable("least", F32), grid.form("out"), check)
    known = {"step": grid.spread(step, real.shape), "least": grid.spread(low, real.shape)}
    return grid, real.then(found, known | grid.inputs("out", real.shape))


@functools.cache
def _parameters(scheme: Scheme, value: Expr, strict: bool) -> tuple[tuple[Fold, ...], tuple[Expr, ...]]:
    """The unrounded step and least value, and then the scale and any intercept."""
    assert scheme.step is not None
    storage, is_finite = scheme.storage, abs(value) < math.inf
    is_wild = e.equal(abs(value), math.inf) if storage.keeps_nan else ~is_finite
    known = e.select(is_finite, value, e.select(is_wild, e.constant(math.inf if strict else 0, F32), 0))
    # A key has the size, then the index with the first highest, then the sign.
    key = e.bits_of(abs(known)).to(I64) << 32 | (255 - e.variable("index", I64)) << 1 | (known < 0).to(I64)
    low, high, top = Fold("low", e.at_most, known), Fold("high", e.at_least, known), Fold("key", e.at_least, key)
    peak = e.from_bits((top.result >> 32).to(I32) | top.result.to(I32) << 31)
    total, count = Fold("total", e.add, abs(known)), Fold("count", e.add, e.equal(known, known).to(I32))
    step = scheme.step(storage, Block(low.result, high.result, peak, total.result / count.result.to(F32)))
    folds = tuple(fold for fold in (low, high, top, total, count) if fold.name in e.names((step,)))
    least = low.result if storage.has_intercept else step
    scale = scales.rounded(step, scheme.scales) if storage.is_uniform else step
    stored = [
        e.select(abs(scale) > 0, scale, int(not storage.lacks_zero)),
        *[scales.rounded(least, scheme.scales) + 0] * storage.has_intercept,
    ]
    if strict:
        stored[0] = e.select(e.at_least(abs(stored[0]), abs(stored[-1])) < math.inf, stored[0], math.inf)
    else:
        stored = [e.clamp(x, -scales.LARGEST[scheme.scales], scales.LARGEST[scheme.scales]) for x in stored]
    return folds, (step, least, *stored)
