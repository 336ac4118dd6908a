"""Ranges that give up a few outliers for finer steps. They are found on the host, so all devices agree."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base import checks, tracing
from .._base.checks import Array
from .._formats.integers import TINY
from .grid import Fit, parameter_shape

# Shares of the full range that "mse" tries: close together near 1, and down to under 1%.
_SHARES = np.exp(-0.004 * np.arange(1, 36) ** 2)
_ROW_ELEMENTS = 1 << 18

Range = tuple[Array, Array]


class Method(NamedTuple):
    name: str
    percentile: float


MINMAX = Method("minmax", 99.99)


def checked_method(method: Any, percentile: Any, others: tuple[str, ...] = ()) -> Method:
    checks.one_of("method", method, ("minmax", "percentile", "mse", *others))
    if percentile is None:
        return MINMAX if method == "minmax" else Method(method, MINMAX.percentile)
    if method != "percentile":
        raise ValueError(f"percentile belongs to method='percentile'; got method={method!r}")
    if checks.real_array("percentile", percentile).ndim or not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100; got {percentile!r}")
    return Method(method, float(percentile))


class Samples:
    """One row of values for each scale."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.low, self.high = np.fmin.reduce(rows, 1, initial=0), np.fmax.reduce(rows, 1, initial=0)

    def percentile(self, percent: float, absolute: bool) -> Array:
        is_long = self.rows.shape[0] == 1 and self.rows.size > _ROW_ELEMENTS
        if is_long and (found := _bracketed(self.rows[0], percent, absolute)) is not None:
            return found
        rows = np.abs(self.rows) if absolute else self.rows
        if not (gaps := np.isnan(rows)).any():
            return np.percentile(rows, percent, axis=1)
        return np.nanpercentile(np.where(gaps.all(1, keepdims=True), 0, rows), percent, axis=1)

    def error(self, step: Array, least: Array, most: Array) -> Array:
        """The squared error, counted in each row's greatest value, with `least..most` steps to choose from."""
        x, reach = self.rows, np.maximum(np.maximum(self.high, -self.low), TINY)[:, None]
        squares = np.square((np.rint(x / step).clip(least, most) * step - x) / reach)
        return np.fmax(squares, 0).sum(1, dtype=np.float64)  # NaN counts as no error


def _bracketed(row: Array, percent: float, absolute: bool) -> Array | None:
    """A percentile in one pass, with no copy of the row: a sample brackets it, and only what lies between is kept.

    It is None if the bracket misses.
    """
    sample = row[np.random.default_rng(0).integers(row.size, size=1 << 14)]
    sample = np.sort((np.abs(sample) if absolute else sample)[~np.isnan(sample)])
    place, margin = len(sample) * percent / 100, 256  # four standard deviations of its place, or more
    low = sample[int(place - margin)] if place > margin else -np.inf
    high = sample[int(place + margin)] if place + margin < len(sample) else np.inf
    below, count, kept = 0, row.size, []
    for piece in np.array_split(row, row.size // _ROW_ELEMENTS):
        piece = np.abs(piece) if absolute else piece
        below += int(np.count_nonzero(piece < low))
        count -= int(np.count_nonzero(np.isnan(piece)))
        kept.append(piece[(low <= piece) & (piece <= high)])
    between, rank = np.concatenate(kept), (count - 1) * percent / 100
    neighbours = [math.floor(rank) - below, math.ceil(rank) - below]
    if not 0 <= neighbours[0] <= neighbours[1] < len(between):
        return None
    between.partition(neighbours)
    return np.quantile(between[None, neighbours], float(rank % 1), axis=1)


def clipped(samples: Samples, wanted: Fit, method: Method) -> Range:
    low, high = samples.low, samples.high
    if method.name == "mse" and not wanted.storage.holds_sums:
        return _least_error(samples.error, low, high, wanted)
    if method.name != "percentile":
        return low, high
    top = samples.percentile(method.percentile, wanted.symmetric)
    bottom = -top if wanted.symmetric else samples.percentile(100 - method.percentile, False)
    bottom, top = bottom.clip(low, 0), top.clip(0, high)
    sparse = bottom == top  # nearly all zeros: the few others are all there is to keep
    return np.where(sparse, low, bottom), np.where(sparse, high, top)


def _of_values(rows: Array, wanted: Fit, method: Method) -> Range:
    """With an intercept, the search is around each row's median in the place of zero."""
    if not wanted.storage.has_intercept:
        return clipped(Samples(rows), wanted, method)
    middle = Samples(rows).percentile(50, False).astype(np.float32)
    low, high = clipped(Samples(rows - middle[:, None]), wanted, method)
    return low + middle, high + middle


def _least_error(error: Callable[[Array, Array, Array], Array], low: Array, high: Array, wanted: Fit) -> Range:
    count = wanted.storage.high - wanted.storage.low

    def cost(low: Array, high: Array) -> Array:
        if wanted.symmetric:
            step = np.maximum(np.maximum(high, -low) / (count // 2), TINY)
            below = np.full_like(step, count // 2 + 1)
        else:
            step = np.maximum(high / count - low / count, TINY)
            below = np.rint(-low / step)
        return error(step[:, None], -below[:, None], count - below[:, None])

    best = cost(low, high)
    for moves_low, moves_high in [(True, True)] + [(False, True), (True, False)] * (not wanted.symmetric):
        start = low, high
        for share in _SHARES.astype(np.float32):
            tried = (start[0] * share if moves_low else start[0], start[1] * share if moves_high else start[1])
            better = (found := cost(*tried)) < best
            low, high, best = (np.where(better, new, old) for new, old in zip((*tried, found), (low, high, best)))
    return low, high


def range_of(data: Array, wanted: Fit, method: Method) -> Range:
    """The range for each of the scales that `wanted` gives `data`."""
    blocks, data = wanted.blocks, checks.finite("x", data, wanted.storage.keeps_nan)
    if data.size == 0:
        return (np.zeros(parameter_shape(blocks, data.shape), np.float32),) * 2

    def of_rows(rows: Array) -> Array:
        shape, rows = rows.shape[:-1], rows.reshape(-1, rows.shape[-1])
        pieces = np.array_split(rows, min(math.ceil(rows.size / _ROW_ELEMENTS), len(rows)))
        with np.errstate(over="ignore"):
            return np.concatenate([_of_values(piece, wanted, method) for piece in pieces], 1).reshape(2, *shape)

    def find() -> Array:
        if 0 in blocks or not blocks:
            rows = (
                np.moveaxis(data, blocks.index(1), 0).reshape(data.shape[blocks.index(1)], -1)
                if blocks
                else data.ravel()
            )
            return of_rows(rows).reshape(2, *parameter_shape(blocks, data.shape))
        block = max(blocks)
        lines = np.moveaxis(data, blocks.index(block), -1)
        whole, rest = np.split(lines, [lines.shape[-1] // block * block], -1)
        parts = [
            of_rows(part.reshape(*lines.shape[:-1], -1, min(block, part.shape[-1])))
            for part in (whole, rest)
            if part.size
        ]
        return np.moveaxis(np.concatenate(parts, -1), -1, blocks.index(block) + 1)

    found = tracing.timed(method.name, "numpy", "reference", find)
    return found[0, ...], found[1, ...]
