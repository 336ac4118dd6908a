"""The search for the grid of least squared error, on the device.

Each trial is a pass that rounds the values on one grid for each part, finds by least squares the scale and any
intercept that suit those codes best, and keeps them where they beat the best so far.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from .._base import notices
from .._formats import scales
from .._formats.format import GridForm, decode, encode
from .._ir import expr as e
from .._ir.expr import F32, I32, DType, Expr
from .._ir.primitives import Elementwise, Fold
from .._ir.view import View
from . import fitting
from .grid import Fit, Grid
from .job import Formula, Job, plain

# How far the ends of the range may lie past the last codes, in steps. Large parts may also give up far more.
_BEYOND = np.arange(-0.4, 2.3, 0.2)
_LARGE_PART, _SMALL_SHARES = 256, np.exp(-0.012 * np.arange(2, 21) ** 2)
_REFINEMENTS = 3


def with_signs(wanted: Fit) -> Fit:
    """Where the codes reach further on one side, a block's scale can turn that side to its peak."""
    storage = wanted.storage
    if wanted.scheme or not wanted.symmetric or storage.bits >= 8 or storage.is_mirrored:
        return wanted
    return wanted._replace(storage=storage.with_flags(has_signed_scale=True))


def fit(job: Job, real: Formula, wanted: Fit, strict: bool = False, weights: View | None = None) -> Grid:
    """Squared errors count as much as their `weights`, which broadcast to the values."""
    job, data = job.part("search"), plain(job.dense(real.then(real.expr.to(F32))))
    first = fitting.fit(job, data, wanted, strict)
    if wanted.storage.holds_sums or 0 in real.shape:
        return first
    low, high = fitting.ranges(job, data, wanted.storage, wanted.blocks)
    trials = _trials(wanted, math.prod(real.shape) // low.size)
    best, error = first, View.of(math.inf, F32).broadcast_to(low.shape)
    with notices.progress("Searching for scales", 1 + len(trials) + _REFINEMENTS) as advance:
        for shares in (None, *trials, *[None] * _REFINEMENTS):
            trial = best if shares is None else _trial(job, wanted, low, high, shares)
            best, error = _tried(job, data, weights, wanted, trial, best, error, first.scale)
            advance(1)
    return best


def _trials(wanted: Fit, size: int) -> list[tuple[float, float, float]]:
    """The shares of the lower and upper ends to keep, and the scale's sign."""
    storage = wanted.storage
    shares = 1 / (1 + _BEYOND * storage.last_step)
    if size > _LARGE_PART and storage.last_step < 0.6:
        shares = np.concatenate([shares, _SMALL_SHARES[shares.min() > _SMALL_SHARES]])
    elif size > _LARGE_PART:
        shares = np.concatenate([shares[:6], _SMALL_SHARES[3:]])
    if wanted.symmetric:
        return [(share, share, sign) for sign in (1, -1)[: 1 + storage.has_signed_scale] for share in shares]
    return [trial for share in shares for trial in ((share, share, 1), (share, 1, 1), (1, share, 1))]


def _trial(job: Job, wanted: Fit, low: View, high: View, shares: tuple[float, float, float]) -> Grid:
    grid, outputs = fitting.allocated(job, wanted, low.shape)
    numbers = {name: View.of(x, F32) for name, x in zip(("low_share", "high_share", "sign"), shares)}
    job.map(job.op, Elementwise(_shrunk(wanted._replace(blocks=())), outputs, {"low": low, "high": high, **numbers}))
    return grid


@functools.cache
def _shrunk(wanted: Fit) -> tuple[Expr, ...]:
    low, high, sign = (e.variable(name, F32) for name in ("low", "high", "sign"))
    centre = low * 0.5 + high * 0.5 if wanted.storage.has_intercept else e.constant(0, F32)
    low = centre + (low - centre) * e.variable("low_share", F32)
    high = centre + (high - centre) * e.variable("high_share", F32)
    scale, *rest = fitting.fitted(wanted, e.select(sign < 0, -high, low), e.select(sign < 0, -low, high), False)
    return (scale * sign, *rest)


def _tried(
    job: Job, data: Formula, weights: View | None, wanted: Fit, trial: Grid, best: Grid, error: View, unit: View
) -> tuple[Grid, View]:
    fields = ["scale", "intercept" if wanted.storage.has_intercept else "offset"][: 2 - wanted.symmetric]
    varying = {name: best.parameters[name] for name in fields}
    folds, exprs = _pass(trial.form("trial"), tuple((name, view.dtype) for name, view in varying.items()))
    known = {f"trial_{name}": view for name, view in trial.parameters.items()}
    known |= {f"best_{name}": view for name, view in varying.items()} | {"error": error, "unit": unit}
    outputs = [job.allocate(error.shape, view.dtype) for view in (*varying.values(), error)]
    weighed = plain((weights or View.of(1, F32)).broadcast_to(data.shape))
    pieces = (fitting.parts(job, x, best.blocks, (*outputs, *known.values())) for x in (data, weighed))
    for (part, axes, views), (weight, _, _) in zip(*pieces):
        inputs = dict(zip(known, views[len(outputs) :]))
        terms = part.then(part.expr, inputs | {"weight": weight.inputs["x"]})
        job.fold(terms, axes, folds, exprs, views[: len(outputs)], inputs)
    return best._replace(**dict(zip(varying, outputs))), outputs[-1]  # type: ignore[arg-type]


@functools.cache
def _pass(trial: GridForm, fields: tuple[tuple[str, DType], ...]) -> tuple[tuple[Fold, ...], tuple[Expr, ...]]:
    """In the trial's steps, a value is its code's `q` plus `r`. The new grid takes it for `q + a * q + b`."""
    x, types, zero, one = e.variable("x", F32), dict(fields), e.constant(0, F32), e.constant(1, F32)
    unscaled = {trial.codes: encode(x, trial, "half_even"), trial.scale: one, trial.intercept: zero}
    (q,) = e.substituted((decode(trial),), unscaled)
    is_finite, weight = abs(x) < math.inf, e.variable("weight", F32)
    r, q = (e.select(is_finite, term, 0) for term in ((x - trial.intercept) / trial.scale - q, q))
    terms = {"rr": r * r, "rq": r * q, "qq": q * q}
    terms |= {"r": r, "q": q, "n": is_finite.to(F32)} if "intercept" in types else {}
    folds = tuple(Fold(f"sum_{name}", e.add, term * weight) for name, term in terms.items())
    rr, rq, qq, r, q, n = (*(fold.result for fold in folds), zero, zero, one)[:6]
    a = (rq * n - r * q) / (qq * n - q * q)
    scale = scales.rounded(trial.scale + trial.scale * e.select(abs(a) < 0.5, a, 0), types["scale"])
    scale = e.select((abs(scale) > 0) & (abs(scale) < math.inf), scale, trial.scale)
    a, b = (scale - trial.scale) / trial.scale, zero
    found = {"scale": scale, "offset": trial.offset}
    if "intercept" in types:
        found["intercept"] = scales.rounded(trial.intercept + trial.scale * ((r - a * q) / n), types["intercept"])
        b = (found["intercept"] - trial.intercept) / trial.scale
    size = trial.scale / e.variable("unit", F32)
    error = (rr + a * (a * qq - rq * 2) + b * (b * n + (a * q - r) * 2)) * size * size
    wins = (error < e.variable("error", F32)) & (abs(e.variable("unit", F32)) < math.inf)
    kept = [e.select(wins, found[name], e.variable(f"best_{name}", I32 if name == "offset" else F32)) for name in types]
    return folds, (*kept, e.select(wins, error, e.variable("error", F32)))
