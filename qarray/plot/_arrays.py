"""Pictures of one array: its values, its errors and its channels' ranges."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray
from .._base import checks
from .._base.checks import Array
from .._compare.measuring import beyond
from .._compare.pieces import Source, pair, pieces, read, source
from .._display.reading import Part, box_of, points_of, sample_index
from ._axes import not_empty, prepared, sampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES, _RUNS = 1 << 20, 1 << 11
_MOST_ERRORS, _MOST_CELLS = 1 << 24, 128
_MOST_CHANNELS, _MOST_LINES = 1024, 64


def values(
    reference: ArrayLike,
    q: QArray | None = None,
    *,
    log: bool = False,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of ``reference`` over the grid of ``q``, with the share of the values that each code took.

    ``values(q)`` draws only the codes. With several scales, each value is placed by its own, and the axis is in codes.
    ``log=True`` shows rare values. Over a million values are sampled.
    """
    real, quantized = pair(reference, reference if q is None else q)
    if not isinstance(quantized, QArray):
        raise TypeError(f"q must be a QArray; got {type(reference if q is None else q).__name__}")
    not_empty("q", quantized.size)
    true, part = _sample(real, quantized)
    grid = quantized._tensor.grid
    clipped = beyond(true, part, grid.storage).mean()
    if not grid.storage.is_affine:
        ax = prepared(ax, title, sampled("value", true.size, quantized.size), "values")
        drawn = {"reference": true, grid.storage.name: part.values()} if q is not None else {grid.storage.name: true}
        finite = [x[np.isfinite(x)].astype(float) for x in drawn.values()]
        ax.hist(finite, 128, histtype="step", log=log, label=list(drawn))
        ax.legend(fontsize="small")
        return ax
    placed = (true / part.scale + part.offset)[np.isfinite(true)]
    codes = part.codes.reshape(-1).astype(np.int64)
    low, high = (grid.storage.low, grid.storage.high) if not grid.storage.holds_sums else (codes.min(), codes.max())
    step, zero = (1.0, 0.0) if grid.blocks else (float(part.scale), float(part.offset))

    def at(code: Any) -> Any:
        return (code - zero) * step

    xlabel = "code, each value on its own grid" if grid.blocks else "value"
    ax = prepared(ax, title, sampled(xlabel, codes.size, quantized.size), "share of the values, per step")
    if q is not None and placed.size:
        # A far outlier must not squeeze the grid out of sight.
        reach = 2 * (high - low + 1)
        ends = max(min(placed.min(), low - 0.5), low - reach), min(max(placed.max(), high + 0.5), high + reach)
        counts, edges = np.histogram(placed, 128, ends)
        density = counts / codes.size / (edges[1] - edges[0])
        ax.stairs(density, at(edges), fill=True, color="C0", alpha=0.45, label="reference")
    each = -(-(high - low + 1) // 256)
    shares = np.bincount((codes - low) // each, minlength=(high - low) // each + 1) / codes.size / each
    if high - low < _MOST_LINES:
        levels = at(np.arange(low, high + 1))
        ax.vlines(levels, 0, 1, transform=ax.get_xaxis_transform(), color="0.5", alpha=0.3, linewidth=0.6)
        ax.vlines(levels, 0, shares, color="C1", linewidth=2)
        ax.plot(levels[shares > 0], shares[shares > 0], "o", color="C1", markersize=4, label="codes")
    else:
        ax.stairs(shares, at(low - 0.5 + each * np.arange(len(shares) + 1)), color="C1", label="codes")
    if not grid.storage.holds_sums:
        label = f"grid's ends: {100 * clipped:.3g}% clipped" if clipped else "grid's ends"
        ax.axvline(at(low), color="C3", linestyle="--", linewidth=1, label=label)
        ax.axvline(at(high), color="C3", linestyle="--", linewidth=1)
    if grid.blocks:
        ax.locator_params("x", integer=True)
    if log:
        ax.set_yscale("log")
    ax.margins(y=0.22)
    ax.legend(fontsize="small", ncols=3, loc="upper center", columnspacing=0.8, handlelength=1.2, framealpha=1)
    return ax


def error_map(
    reference: ArrayLike, q: ArrayLike, *, vmax: float | None = None, title: str | None = None, ax: Axes | None = None
) -> Axes:
    """An image of ``abs(q - reference)``, with the first axis down and the others across.

    Where a cell covers several values it shows the worst. Of over 16 million values, evenly spaced rows are read.
    ``vmax`` fixes the top of the colour scale, so that two maps can be compared.
    """
    real, quantized = pair(reference, q)
    not_empty("q", quantized.size)
    ndim = real.ndim
    if ndim < 2:
        real, quantized = (x[(None,) * (2 - ndim)] for x in (real, quantized))
    rows, *others = real.shape
    columns = math.prod(others)
    skip = -(-real.size // _MOST_ERRORS)
    chosen = range(0, rows, max(1, min(skip, rows // _MOST_CELLS)))
    worst = np.zeros((min(len(chosen), _MOST_CELLS), min(columns, _MOST_CELLS)))
    for box in pieces(quantized, (chosen, *map(range, others))):
        true = read(real, box).astype(np.float64)
        with np.errstate(invalid="ignore"):
            error = np.abs(read(quantized, box) - true).reshape(len(box[0]), -1)
        down = np.arange(box[0].start, box[0].stop, box[0].step) // chosen.step * len(worst) // len(chosen)
        flat = np.ravel_multi_index(np.ix_(*(np.arange(r.start, r.stop) for r in box[1:])), others).reshape(-1)
        error[~np.isfinite(error)] = 0
        (down, tops), (across, lefts) = _runs(down), _runs(flat * worst.shape[1] // columns)
        cells = np.ix_(down, across)
        worst[cells] = np.maximum(worst[cells], np.maximum.reduceat(np.maximum.reduceat(error, lefts, 1), tops, 0))
    xlabel = "index" if ndim < 2 else "axis 1" if ndim == 2 else f"axes 1 to {ndim - 1}, flattened"
    ax = prepared(ax, title, sampled(xlabel, len(chosen) * columns, real.size), "axis 0" if ndim > 1 else "")
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    top = (worst.max() or 1) if vmax is None else vmax
    image = ax.imshow(worst, cmap="magma", vmin=0, vmax=top, extent=extent, aspect="auto", interpolation="nearest")
    ax.locator_params(integer=True, min_n_ticks=1)
    label = "absolute error" if worst.size == real.size else "worst error in each cell"
    ax.figure.colorbar(
        image, ax=ax, label=label, extend="max" if vmax is not None and worst.max() > vmax else "neither"
    )
    return ax


def ranges(x: ArrayLike, axis: int = 0, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """The least and the greatest value at each index of ``axis``, beside the range of the whole array.

    The narrower most channels are than the whole, the more a scale per channel gains. Every finite value counts.
    """
    array = source("x", x)
    axis = checks.axis_of(axis, array.ndim)
    not_empty("x", array.size)
    count, others = array.shape[axis], tuple(i for i in range(array.ndim) if i != axis)
    each = -(-count // _MOST_CHANNELS)
    low, high = np.full((2, -(-count // each)), np.nan)
    for box in pieces(array):
        piece = read(array, box)
        if not (finite := np.isfinite(piece)).all():
            piece = np.where(finite, piece, np.nan)
        groups, starts = _runs(np.arange(box[axis].start, box[axis].stop) // each)
        for ends, extreme in ((low, np.fmin), (high, np.fmax)):
            ends[groups] = extreme(ends[groups], extreme.reduceat(extreme.reduce(piece, others), starts))
    if np.isnan(low).all():
        raise ValueError("x has no finite value, so there is nothing to plot")
    ax = prepared(ax, title, f"index of axis {axis}", "value")
    edges = np.minimum(each * np.arange(len(low) + 1), count) - 0.5
    label = "each channel" if each == 1 else f"each {each:,} channels"
    # The outline keeps an outlier visible where its channel is narrower than a pixel.
    ax.stairs(high, edges, baseline=low, fill=True, facecolor="C0", edgecolor="C0", linewidth=0.8, label=label)
    ax.use_sticky_edges = False
    ax.axhline(np.nanmin(low), color="C3", linestyle="--", linewidth=1, label="whole array")
    ax.axhline(np.nanmax(high), color="C3", linestyle="--", linewidth=1)
    ax.margins(x=0, y=0.2)
    ax.locator_params("x", integer=True)
    ax.legend(fontsize="small", ncols=2, loc="upper right")
    return ax


def _sample(real: Source, q: QArray) -> tuple[Array, Part]:
    if q.size <= _MOST_VALUES:
        box = tuple(map(range, q.shape))
        return read(real, box).astype(np.float64), box_of(q._tensor, box)
    index = sample_index(q._tensor.codes, _RUNS)
    true = points_of(real._tensor, index).values() if isinstance(real, QArray) else real[tuple(index)]
    return true.astype(np.float64), points_of(q._tensor, index)


def _runs(rising: Array) -> tuple[Array, Array]:
    """The distinct numbers, and where each starts."""
    starts = np.flatnonzero(np.diff(rising, prepend=-1))
    return rising[starts], starts
