"""Pictures of one array: its values, its errors and its channels' ranges."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from .._array import QArray
from .._base import checks
from .._base.checks import Array, Shape
from .._tools.compare.measuring import beyond
from .._tools.compare.pieces import Source, pair, pieces, read, source
from .._tools.display.histograms import spread
from .._tools.display.reading import Part, box_of, points_of, sample_index
from ._axes import not_empty, prepared, sampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES, _RUNS, _BINS = 1 << 20, 1 << 11, 128
_MOST_ERRORS, _MOST_CELLS, _SHORT = 1 << 24, 128, 8
_MOST_CHANNELS, _MOST_LINES = 1024, 64


def values(
    reference: ArrayLike,
    q: QArray | None = None,
    *,
    log: bool = False,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a histogram of real values, and of what quantizing made of them.

    Integer codes are drawn with the share that each took. If they have several scales, each value is placed by its own,
    and the axis is in codes. Floats and tables are drawn by value. Over a million values are sampled.

    Parameters
    ----------
    reference : array_like
        The real values. Given alone, it is the QArray to draw.
    q : QArray, optional
        The quantized values, in the same shape.
    log : bool
        Whether the vertical axis is logarithmic, which shows rare values.
    title : str, optional
        It is drawn as it is, never as mathematics.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> qa.plot.values(x, qa.quantize(x, "int4")).get_xlabel()
    'value'
    """
    real, quantized = pair(reference, reference if q is None else q)
    if not isinstance(quantized, QArray):
        raise TypeError(f"q must be a QArray; got {type(reference if q is None else q).__name__}")
    not_empty("q", quantized.size)
    true, part = _sample(real, quantized)
    grid = quantized._tensor.grid
    clipped = beyond(true, part, grid.storage).mean()
    if not np.isfinite(part.values()).any():
        raise ValueError("every value of q is missing or infinite, so there is nothing to plot")
    if grid.storage.is_float or not grid.storage.is_uniform:
        ax = prepared(ax, title, sampled("value", true.size, quantized.size), "density")
        _by_value(ax, None if q is None else true, part, clipped)
        return _with_legend(ax, log)
    placed = part.places(true)[np.isfinite(true)]
    codes = grid.storage.place_of(part.codes[np.isfinite(part.values())]).astype(np.int64)
    (first, last), low, high = grid.storage.place_of(np.array(grid.storage.ends)).astype(int), codes.min(), codes.max()
    # Data that uses little of its grid, as it does far from zero, is shown over its own range.
    is_narrow = grid.storage.holds_sums or (last - first > _MOST_LINES and 4 * (high - low) < last - first)
    low, high = (low, high) if is_narrow else (first, last)
    in_codes = bool(grid.blocks)
    step, zero, intercept = (1.0, 0.0, 0.0) if in_codes else map(float, (part.scale, part.offset, part.intercept))

    def at(code: Any) -> Any:
        return (code - zero) * step + intercept

    xlabel = "code, each value on its own grid" if grid.blocks else "value"
    ax = prepared(ax, title, sampled(xlabel, part.codes.size, quantized.size), "share of the values, per step")
    if q is not None and placed.size:
        # A far outlier must not squeeze the grid out of sight.
        reach = 2 * (high - low + 1)
        ends = max(min(placed.min(), low - 0.5), low - reach), min(max(placed.max(), high + 0.5), high + reach)
        counts, edges = np.histogram(placed, _BINS, ends)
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
        _mark_limits(ax, [at(end) for end in (first, last) if low <= end <= high], clipped)
    if is_narrow and not grid.storage.holds_sums:
        ax.set_xlabel(f"{ax.get_xlabel()} ({(high - low + 1) / (last - first + 1):.1%} of the grid)")
    if in_codes:
        ax.locator_params("x", integer=True)
    return _with_legend(ax, log)


def _by_value(ax: Axes, true: Array | None, part: Part, clipped: float) -> None:
    """For codes that are not evenly spaced, whose own histogram would have another shape than the values have."""
    real = part.values().astype(np.float64)
    real = real[np.isfinite(real)]
    low, high = real.min(), real.max()
    width = (high - low) or abs(high) or 1
    known = real[:0] if true is None else true[np.isfinite(true)]
    # A far outlier must not squeeze the rest out of sight.
    low, high = max(known.min(initial=low), low - 2 * width), min(known.max(initial=high), high + 2 * width)
    edges = np.linspace(low - width / 100, high + width / 100, _BINS + 1)
    step = edges[1] - edges[0]
    if known.size:
        density = np.histogram(known, edges)[0] / known.size / step
        ax.stairs(density, edges, fill=True, color="C0", alpha=0.45, label="reference")
    ax.stairs(spread(part, edges) / real.size / step, edges, color="C1", label=part.storage.name)
    if not part.storage.is_float and part.scale.size == 1:
        _mark_limits(ax, [x.item() for x in part.limits() if edges[0] <= x <= edges[-1]], clipped)


def _mark_limits(ax: Axes, limits: list[float], clipped: float) -> None:
    label = f"limits: {100 * clipped:.3g}% clipped" if clipped else "limits"
    for i, limit in enumerate(limits):
        ax.axvline(limit, color="C3", linestyle="--", linewidth=1, label=None if i else label)


def _with_legend(ax: Axes, log: bool) -> Axes:
    if log:
        ax.set_yscale("log")
    ax.margins(y=0.22)
    ax.legend(fontsize="small", ncols=3, loc="upper center", columnspacing=0.8, handlelength=1.2, framealpha=1)
    return ax


def error_map(
    reference: ArrayLike,
    q: ArrayLike,
    *,
    axes: tuple[int, int] | None = None,
    vmax: float | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws ``abs(q - reference)`` as an image of up to 128 by 128 cells.

    A cell shows the worst of the values that it covers, along any other axes too. Of over 16 million values, evenly
    spaced rows are read.

    Parameters
    ----------
    reference, q : array_like
        Two arrays of one shape. Each may be a QArray or plain.
    axes : (int, int), optional
        The axes that go down and across. By default they are the last two that are not short, such as a field's
        latitude and longitude.
    vmax : float, optional
        The top of the colour scale. Give two maps the same one to compare them.
    title : str, optional
        It is drawn as it is, never as mathematics.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(20, 30))
    >>> qa.plot.error_map(x, qa.quantize(x, "int4", axis=0)).images[0].get_array().shape
    (20, 30)
    """
    real, quantized = pair(reference, q)
    not_empty("q", quantized.size)
    ndim = real.ndim
    if ndim < 2:
        real, quantized = (x[(None,) * (2 - ndim)] for x in (real, quantized))
    shown = _image_axes(real.shape) if axes is None else normalize_axis_tuple(axes, ndim, "axes")
    if len(shown) != 2:
        raise ValueError(f"axes must name two axes; got {axes!r}")
    real, quantized = (x.transpose([*(i for i in range(x.ndim) if i not in shown), *shown]) for x in (real, quantized))
    *others, rows, columns = real.shape
    skip = -(-real.size // _MOST_ERRORS)
    chosen = range(0, rows, max(1, min(skip, rows // _MOST_CELLS)))
    worst = np.zeros((min(len(chosen), _MOST_CELLS), min(columns, _MOST_CELLS)))
    for box in pieces(quantized, (*map(range, others), chosen, range(columns))):
        true = read(real, box).astype(np.float64)
        with np.errstate(invalid="ignore"):
            error = np.abs(read(quantized, box) - true).reshape(-1, len(box[-2]), len(box[-1]))
        error = np.where(np.isfinite(error), error, 0).max(0)
        down = np.arange(box[-2].start, box[-2].stop, box[-2].step) // chosen.step * len(worst) // len(chosen)
        (down, tops), (across, lefts) = (
            _runs(down),
            _runs(np.arange(box[-1].start, box[-1].stop) * worst.shape[1] // columns),
        )
        cells = np.ix_(down, across)
        worst[cells] = np.maximum(worst[cells], np.maximum.reduceat(np.maximum.reduceat(error, lefts, 1), tops, 0))
    xlabel = sampled("index" if ndim < 2 else f"axis {shown[1]}", real.size // rows * len(chosen), real.size)
    ax = prepared(ax, title, xlabel, f"axis {shown[0]}" if ndim > 1 else "")
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    top = (worst.max() or 1) if vmax is None else vmax
    image = ax.imshow(worst, cmap="magma", vmin=0, vmax=top, extent=extent, aspect="auto", interpolation="nearest")
    ax.locator_params(integer=True, min_n_ticks=1)
    label = "absolute error" if worst.size == real.size else "worst error in each cell"
    ax.figure.colorbar(
        image, ax=ax, label=label, extend="max" if vmax is not None and worst.max() > vmax else "neither"
    )
    return ax


def _image_axes(shape: Shape) -> Shape:
    return tuple(sorted(sorted(range(len(shape)), key=lambda axis: min(shape[axis], _SHORT))[-2:]))


def ranges(x: ArrayLike, axis: int = 0, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws the least and the greatest value of each channel, beside the range of the whole array.

    The narrower most channels are than the whole, the more a scale per channel gains. Every finite value counts.

    Parameters
    ----------
    x : array_like
        A QArray or a plain array.
    axis : int
        The axis of the channels.
    title : str, optional
        It is drawn as it is, never as mathematics.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> qa.plot.ranges([[1, -2], [30, 4]], axis=1).get_xlabel()
    'index of axis 1'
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
