"""Histograms of an array's values and of its codes."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._formats.codebooks import Codebook
from ..._formats.format import Format
from .markup import Html, chart
from .reading import Part
from .text import ends

_BINS = 32
# The least width of a step, in bins. It keeps the sums in `spread` well within float64.
_THIN = 1e-3


def histograms(part: Part, size: int, has_many_scales: bool) -> list[Html]:
    """Integer codes under one scale have the shape of their values. No others do."""
    values = part.values()
    real = values[np.isfinite(values)].astype(np.float64)
    storage, seen = part.storage, part.codes.size
    codes = part.codes.reshape(-1) if storage.missing is None else part.codes[part.codes != storage.missing]

    def caption(noun: str, drawn: int) -> str:
        text = (
            f"one {noun}" if size == 1 else f"a sample of {seen:,} {noun}s" if seen < size else f"all {size:,} {noun}s"
        )
        return text + f", less {seen - drawn:,} not finite" * (drawn < seen)

    found = []
    if real.size and (has_many_scales or not storage.is_uniform):
        low, high = real.min(), real.max()
        edges = np.linspace(low, high, _BINS + 1 if high > low else 2)
        counts = np.rint(spread(part, edges)) if high > low else np.array([real.size])
        spans = (" to ".join(ends(*pair)) for pair in itertools.pairwise(edges))
        titles = (f"values {span}: about {count:,.0f}" for span, count in zip(spans, counts))
        found.append(chart(counts.tolist(), titles, ends(low, high), caption("value", real.size)))
    if codes.size and storage.is_uniform:
        found.append(_of_codes(codes.astype(np.int64), storage, caption("code", codes.size)))
    return found


def _of_codes(codes: Array, storage: Format, caption: str) -> Html:
    """It goes over the storage's whole range, to show how much of that is used. Sums never fill theirs."""
    low, high = (int(codes.min()), int(codes.max())) if storage.holds_sums else (storage.low, storage.high)
    each = -(-(high - low + 1) // _BINS)
    counts = np.bincount((codes - low) // each, minlength=(high - low) // each + 1)
    spans = (
        f"code {i}" if each == 1 else f"codes {i} to {min(i + each - 1, high)}" for i in range(low, high + 1, each)
    )
    titles = (f"{span}: {count:,}" for span, count in zip(spans, counts))
    return chart(counts.tolist(), titles, (str(low), str(high)), caption)


def spread(part: Part, edges: Array) -> Array:
    """How many finite values lie between even edges that span them all.

    Each value is spread evenly over the numbers that round to it. Counted at its own place, a value whose step is wider
    than a bin would make a spike between gaps.
    """
    values, storage, scale = part.values().astype(np.float64), part.storage, part.scale.astype(np.float64)
    below: Any = 0.0 if storage.is_float else 0.5
    above = below
    if isinstance(storage, Codebook):
        halves = np.pad(np.diff(storage.levels.astype(np.float64)) / 2, 1, "edge")
        places = np.searchsorted(storage.levels, storage.entries).clip(max=len(storage.levels) - 1)
        below, above = halves[places][part.codes], halves[places + 1][part.codes]
    if scale.size > 1:  # a part that is all alike gets a scale of 1, which says nothing of its step
        scale = np.where((scale == 1) & (values == part.intercept), 0, scale)
    known, bins = np.isfinite(values), len(edges) - 1
    least, most = values[known].min(), values[known].max()
    a, b = (
        (x[known].clip(least, most) - edges[0]) * (bins / (edges[-1] - edges[0]))
        for x in (values - below * scale, values + above * scale)
    )
    starts = np.minimum(a, b).clip(0, bins - _THIN)
    stops = np.maximum(np.maximum(a, b), starts + _THIN).clip(max=bins)
    slopes = 1 / (stops - starts)

    def ramps(points: Array) -> Array:
        """At each edge, the sum of lines that rise from 0 at those points."""
        after = np.ceil(points).astype(np.intp)
        rise, start = (np.bincount(after, weights, bins + 1).cumsum() for weights in (slopes, slopes * points))
        return np.asarray(np.arange(bins + 1) * rise - start)

    return np.asarray(np.diff(ramps(starts) - ramps(stops)).clip(0))
