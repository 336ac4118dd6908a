"""Pictures for choosing a scheme: error against bits, against block size, and by tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.checks import Array, Shape
from .._formats.table import FORMATS, INT8
from .._tools.compare import Comparison, compare
from .._tools.display.text import counted
from ._axes import literal, not_empty, prepared, sampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES = 1 << 20
_MOST_TENSORS, _LONGEST_NAME = 40, 56
_SQNR = "SQNR (dB), higher is better"
# In an array of three or more axes, a shorter axis is taken for the side of a filter.
_LEAST_LINE = 8

# The least and the greatest value under the scale of each sampled value.
Ranges = tuple[Any, Any]


def error_by_bits(
    x: ArrayLike,
    bits: Iterable[int] = (2, 3, 4, 5, 6, 7, 8),
    *,
    axis: int = -1,
    channel_axis: int | None = None,
    block_sizes: Iterable[int] = (32,),
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the SQNR of an array at each width of code: with one scale, with one per channel, and in blocks.

    It fits as ``quantize`` does by default for signed integers. Over a million values are sampled.

    Parameters
    ----------
    x : array_like
        Real values, such as a layer's weights.
    bits : iterable of int
        The widths, from 2 to 16. Those that have no storage are simulated.
    axis : int
        The axis that blocks run along, normally the one that a matmul sums over. If it is the side of a convolution's
        filter, which has under 8 values, blocks run through all the weights of a channel instead.
    channel_axis : int, optional
        The axis that has a scale for each index. In a matrix it is by default the other axis. With more axes it is the
        first, as in PyTorch's filters, or the last if the first is ``axis`` or is a filter's side, as in Keras's.
    block_sizes : iterable of int
        A curve is drawn for each.
    title : str, optional
        It is drawn as it is, never as mathematics.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> w = np.random.default_rng(0).normal(size=(64, 64, 3, 3))
    >>> [line.get_label() for line in qa.plot.error_by_bits(w, axis=1).lines]
    ['blocks of 32 along axis 1', 'per channel (axis 0)', 'per tensor']
    """
    widths, blocks = _integers("bits", bits, 2, 16), _integers("block_sizes", block_sizes, 1, needed=False)
    trial = _Trial(x, axis, channel_axis)
    sizes = (min(block, trial.length) for block in blocks)
    schemes = {f"blocks of {size} {trial.along}": trial.in_blocks(size) for size in sizes} | trial.wider
    ax = prepared(ax, title, trial.labelled("bits per code, without the scales"), _SQNR)
    for label, ranges in schemes.items():
        ax.plot(widths, [trial.sqnr_db(ranges, width) for width in widths], "o-", markersize=4, label=label)
    ax.set_xticks(widths)
    return _finished(ax, "upper left")


def error_by_block_size(
    x: ArrayLike,
    block_sizes: Iterable[int] = (8, 16, 32, 64, 128, 256),
    *,
    axis: int = -1,
    channel_axis: int | None = None,
    bits: int = 4,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the SQNR of an array at each block size. Each point is marked with its bits per value, scales included.

    It fits and samples as ``error_by_bits`` does.

    Parameters
    ----------
    x : array_like
        Real values, such as a layer's weights.
    block_sizes : iterable of int
        The sizes to try.
    axis, channel_axis : int
        The axis that blocks run along, and that of the channels, as in ``error_by_bits``.
    bits : int
        The width of a code, from 2 to 16.
    title : str, optional
        It is drawn as it is, never as mathematics.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> w = np.random.default_rng(0).normal(size=(8, 256))
    >>> [text.get_text() for text in qa.plot.error_by_block_size(w, [8, 32]).texts]
    ['8', '5']
    """
    blocks, width = _integers("block_sizes", block_sizes, 1), checks.integer("bits", bits, 2, 16)
    trial = _Trial(x, axis, channel_axis)
    blocks = sorted({min(block, trial.length) for block in blocks})
    ax = prepared(ax, title, trial.labelled(f"block size {trial.along}"), _SQNR)
    found = [trial.sqnr_db(trial.in_blocks(block), width) for block in blocks]
    ax.plot(blocks, found, "o-", markersize=4, label=f"{width}-bit blocks, with bits per value")
    for block, sqnr in zip(blocks, found):
        cost = width + (32 if _is_symmetric(width) else 40) * -(-trial.length // block) / trial.length
        ax.annotate(f"{cost:.3g}", (block, sqnr), (3, 5), textcoords="offset points", fontsize="small")
    for (label, ranges), color in zip(trial.wider.items(), ("C1", "C2")):
        ax.plot([blocks[0] / 1.2, blocks[-1] * 1.2], [trial.sqnr_db(ranges, width)] * 2, "--", color=color, label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(blocks, [str(block) for block in blocks])
    ax.margins(0.05, 0.12)
    bottom, top = ax.get_ylim()
    ax.set_ylim(top=top + 0.3 * (top - bottom))  # room for the legend
    return _finished(ax, "upper right")


def error_by_tensor(comparisons: Mapping[str, Comparison], *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws the SQNR of a model's 40 worst tensors. Those that are exact are left out.

    Parameters
    ----------
    comparisons : mapping
        What ``compare`` gave for two dicts.
    title : str, optional
        It is drawn as it is, never as mathematics. So are the tensors' names.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(32, 32))
    >>> model = {"even": x, "spiky": x**3}
    >>> ax = qa.plot.error_by_tensor(qa.compare(model, qa.quantize(model, "int8")))
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['spiky', 'even']
    """
    if not isinstance(comparisons, Mapping) or not all(isinstance(each, Comparison) for each in comparisons.values()):
        raise TypeError("comparisons must map names to results of compare, as compare(dict, dict) does")
    found = {name: each.sqnr_db for name, each in comparisons.items() if each.sqnr_db != math.inf}
    unmatched = len(getattr(comparisons, "unmatched", ()))
    remarks = [f"{counted(unmatched, 'name')} unmatched"] * bool(unmatched)
    if not found:
        raise ValueError(
            f"no tensor has a finite SQNR, so there is nothing to plot{''.join('; ' + x for x in remarks)}"
        )
    worst = sorted(found, key=lambda name: -math.inf if math.isnan(found[name]) else found[name])[:_MOST_TENSORS]
    remarks = [f"the worst {len(worst)} of {len(comparisons):,} tensors"] * (len(worst) < len(comparisons)) + remarks
    axes = prepared(ax, title, _SQNR + f"\n({'; '.join(remarks)})" * bool(remarks), "")
    if ax is None:
        axes.figure.figure.set_size_inches(7, 1.2 + 0.16 * len(worst))
    bars = axes.barh(range(len(worst)), [found[name] if math.isfinite(found[name]) else 0 for name in worst])
    axes.bar_label(bars, [f"{found[name]:.1f}" for name in worst], padding=2, fontsize="small")
    axes.set_yticks(range(len(worst)), [literal(_shortened(str(name))) for name in worst], fontsize="small")
    axes.set_ylim(len(worst) - 0.4, -0.6)
    axes.margins(x=0.1)
    return axes


class _Trial:
    """Some whole lines along the axis of the blocks, and the columns of them on which errors are measured."""

    def __init__(self, x: ArrayLike, axis: int, channel_axis: int | None) -> None:
        array = checks.real_array("x", x)
        axis = checks.axis_of(axis, array.ndim)
        channel = (
            _usual_channel(array.shape, axis) if channel_axis is None else checks.axis_of(channel_axis, array.ndim)
        )
        not_empty("x", array.size)
        if not max(float(array.max()), -float(array.min())) <= float(np.finfo(np.float32).max):
            raise ValueError("cannot fit a scale to x: it holds NaN, or a value that is infinite as float32")
        self.along, label = f"along axis {axis}", f"per channel (axis {channel})"
        if array.ndim > 2 and array.shape[axis] < _LEAST_LINE:
            array = np.moveaxis(array, channel, 0).reshape(array.shape[channel], -1)
            self.along, axis, channel = "through each channel", 1, 0
        self.size, self.length = array.size, array.shape[axis]
        moved = np.moveaxis(array, axis, -1)[None]
        rows = np.unravel_index(_some(self.size // self.length, max(1, _MOST_VALUES // self.length)), moved.shape[:-1])
        self.lines = moved[rows].astype(np.float32, copy=False)
        self.columns = _some(self.length, _MOST_VALUES)
        self.values = self.lines[:, self.columns]
        # The ranges that a sampled value shares with its whole channel, and with the whole array.
        self.wider: dict[str, Ranges] = {}
        if array.ndim > 1:
            others = tuple(i for i in range(array.ndim) if i != channel)
            owners = self.columns if channel == axis else rows[1 + channel - (channel > axis)][:, None]
            self.wider[label] = array.min(others)[owners], array.max(others)[owners]
        self.wider["per tensor"] = array.min(), array.max()

    def labelled(self, label: str) -> str:
        return sampled(label, self.values.size, self.size)

    def in_blocks(self, block: int) -> Ranges:
        starts, owners = np.arange(0, self.length, block), self.columns // block
        low, high = (extreme.reduceat(self.lines, starts, 1)[:, owners] for extreme in (np.minimum, np.maximum))
        return low, high

    def sqnr_db(self, ranges: Ranges, bits: int) -> float:
        low, high = np.minimum(ranges[0], 0, dtype=np.float64), np.maximum(ranges[1], 0, dtype=np.float64)
        steps = 2**bits - 1
        scale = np.maximum(high, -low) / (steps // 2) if _is_symmetric(bits) else (high - low) / steps
        scale = np.maximum(scale, np.finfo(np.float32).tiny)
        codes = np.rint(self.values / scale)
        if not _is_symmetric(bits):
            codes = codes.clip(first := np.rint(low / scale), first + steps)
        return compare(self.values.ravel(), (codes * scale).ravel()).sqnr_db


def _is_symmetric(bits: int) -> bool:
    return FORMATS.get(f"int{bits}", INT8).is_symmetric


def _usual_channel(shape: Shape, axis: int) -> int:
    is_last = axis == 0 or (len(shape) > 2 and shape[0] < _LEAST_LINE <= shape[-1])
    return len(shape) - 1 if is_last else 0


def _some(count: int, most: int) -> Array:
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).integers(count, size=most))


def _integers(name: str, given: Any, low: int, high: int | None = None, needed: bool = True) -> list[int]:
    numbers = sorted({checks.integer(name, each, low, high) for each in (given if np.iterable(given) else [given])})
    if needed and not numbers:
        raise ValueError(f"{name} must hold at least one number")
    return numbers


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _finished(ax: Axes, corner: Literal["upper left", "upper right"]) -> Axes:
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small", loc=corner)
    return ax
