"""Pictures for choosing a scheme: error against bits, against block size, and by tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.checks import Array
from .._tools.compare import Comparison, compare
from ._axes import literal, not_empty, prepared, sampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES = 1 << 20
_MOST_TENSORS, _LONGEST_NAME = 40, 56
_SQNR = "SQNR (dB), higher is better"


def error_by_bits(
    x: ArrayLike,
    bits: Iterable[int] = (2, 3, 4, 5, 6, 7, 8),
    *,
    axis: int = -1,
    block_sizes: Iterable[int] = (32,),
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The SQNR of ``x`` at each width of code: with one scale, with one per channel, and with each block size.

    Channels and blocks run along ``axis``. The fit is symmetric and clips nothing, as ``quantize`` does by default for
    signed storage; widths that have no storage are simulated. Over a million values are sampled.
    """
    widths, blocks = _integers("bits", bits, 2, 16), _integers("block_sizes", block_sizes, 1, needed=False)
    trial = _Trial(x, axis)
    schemes: dict[str, int | None] = {f"blocks of {block}": block for block in blocks}
    schemes |= {"per channel": trial.length, "per tensor": None}
    ax = prepared(ax, title, trial.labelled("bits per code"), _SQNR)
    for label, block in schemes.items():
        ax.plot(widths, trial.sqnr_db(block, widths), "o-", markersize=4, label=label)
    ax.set_xticks(widths)
    return _finished(ax, "upper left")


def error_by_block_size(
    x: ArrayLike,
    block_sizes: Iterable[int] = (8, 16, 32, 64, 128, 256),
    *,
    axis: int = -1,
    bits: int = 4,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The SQNR of ``x`` in blocks along ``axis``, each point marked with its bits per value, scales included.

    It fits and samples as ``error_by_bits`` does.
    """
    blocks, width = _integers("block_sizes", block_sizes, 1), checks.integer("bits", bits, 2, 16)
    trial = _Trial(x, axis)
    ax = prepared(ax, title, trial.labelled(f"block size along axis {trial.axis}"), _SQNR)
    found = [trial.sqnr_db(block, [width])[0] for block in blocks]
    ax.plot(blocks, found, "o-", markersize=4, label=f"{width}-bit blocks, with bits per value")
    for block, sqnr in zip(blocks, found):
        cost = width + 32 * -(-trial.length // block) / trial.length
        ax.annotate(f"{cost:.3g}", (block, sqnr), (3, 5), textcoords="offset points", fontsize="small")
    for label, size, color in (("per channel", trial.length, "C1"), ("per tensor", None, "C2")):
        ax.plot([blocks[0], blocks[-1]], trial.sqnr_db(size, [width]) * 2, "--", color=color, label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(blocks, [str(block) for block in blocks])
    ax.margins(0.12)
    bottom, top = ax.get_ylim()
    ax.set_ylim(top=top + 0.3 * (top - bottom))  # room for the legend
    return _finished(ax, "upper right")


def error_by_tensor(comparisons: Mapping[str, Comparison], *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """The SQNR of each tensor in what ``compare`` gave for two dicts: the worst 40, without those that are exact."""
    if not isinstance(comparisons, Mapping) or not all(isinstance(each, Comparison) for each in comparisons.values()):
        raise TypeError("comparisons must map names to results of compare, as compare(dict, dict) does")
    names = [name for name, each in comparisons.items() if math.isfinite(each.sqnr_db)]
    if not names:
        raise ValueError("no tensor has a finite SQNR, so there is nothing to plot")
    worst = sorted(names, key=lambda name: comparisons[name].sqnr_db)[:_MOST_TENSORS]
    xlabel = _SQNR if len(worst) == len(comparisons) else f"{_SQNR}\n({len(worst)} of {len(comparisons):,} tensors)"
    axes = prepared(ax, title, xlabel, "")
    if ax is None:
        axes.figure.figure.set_size_inches(7, 1.2 + 0.16 * len(worst))
    bars = axes.barh(range(len(worst)), [comparisons[name].sqnr_db for name in worst])
    axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")
    axes.set_yticks(range(len(worst)), [literal(_shortened(str(name))) for name in worst], fontsize="small")
    axes.set_ylim(len(worst) - 0.4, -0.6)
    axes.margins(x=0.1)
    return axes


class _Trial:
    """Some whole channels of an array, and the columns of them on which errors are measured."""

    def __init__(self, x: ArrayLike, axis: int) -> None:
        array = checks.real_array("x", x)
        self.axis = checks.axis_of(axis, array.ndim)
        not_empty("x", array.size)
        self.size, self.length = array.size, array.shape[self.axis]
        self.peak = max(float(array.max()), -float(array.min()))
        if not self.peak <= float(np.finfo(np.float32).max):
            raise ValueError("cannot fit a scale to x: it holds NaN, or a value that is infinite as float32")
        moved = np.moveaxis(array, self.axis, -1)[None]
        rows = _some(self.size // self.length, max(1, _MOST_VALUES // self.length))
        self.lines = moved[np.unravel_index(rows, moved.shape[:-1])].astype(np.float32, copy=False)
        self.columns = _some(self.length, _MOST_VALUES)
        self.values = self.lines[:, self.columns]

    def labelled(self, label: str) -> str:
        return sampled(label, self.values.size, self.size)

    def sqnr_db(self, block: int | None, widths: list[int]) -> list[float]:
        """With a scale for each `block` values of a channel, or with one in all."""
        peaks: Any = np.float32(self.peak)
        if block is not None:
            starts = np.arange(0, self.length, block)
            high, low = (extreme.reduceat(self.lines, starts, 1) for extreme in (np.maximum, np.minimum))
            peaks = np.maximum(high, -low)[:, self.columns // block]
        scales = (np.maximum(peaks / (2 ** (bits - 1) - 1), np.finfo(np.float32).tiny) for bits in widths)
        return [compare(self.values, np.rint(self.values / scale) * scale).sqnr_db for scale in scales]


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
