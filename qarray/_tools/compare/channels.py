"""The error of each channel of an array, gathered a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape
from .pieces import Box

_LEAST_VALUES, _MOST_CHANNELS = 16, 1 << 18


class Channel(NamedTuple):
    """The values at one ``index`` of one ``axis``, and their RMSE over their own standard deviation."""

    axis: int
    index: int  # type: ignore[assignment]
    relative_rmse: float

    def __str__(self) -> str:
        return f"[{':, ' * self.axis}{self.index}]"


def worst_of(channels: Iterable[Channel]) -> Channel | None:
    return max(channels, key=lambda x: math.inf if math.isnan(x.relative_rmse) else x.relative_rmse, default=None)


def channel_axes(shape: Shape, blocks: Shape) -> list[int]:
    """Any axis may be that of the channels. A few values, such as one row of a narrow table, are not a channel.

    An axis with a scale for each index always counts, and so does the shortest, whose channels are the longest.
    """
    size = math.prod(shape)
    axes = [axis for axis, n in enumerate(shape) if 1 < n < size and n <= _MOST_CHANNELS]
    least = min(_LEAST_VALUES, max((size // shape[axis] for axis in axes), default=0))
    return [axis for axis in axes if size // shape[axis] >= least or (sum(blocks) == 1 and blocks[axis])]


class Channels:
    """Running sums for each index of one axis."""

    def __init__(self, axis: int, count: int) -> None:
        self._axis = axis
        self._sums = np.zeros((4, count))
        # The reference is measured from one of its own values, which keeps the digits of data far from zero.
        self._origin, self._low, self._high = np.full((3, count), np.nan)

    def add(self, box: Box, true: Array, values: Array, finite: Any) -> None:
        """`finite` is True, or a mask of the elements that count."""
        at = slice(box[self._axis].start, box[self._axis].stop)
        others = tuple(axis for axis in range(true.ndim) if axis != self._axis)
        origin = self._origin[at]
        if (unset := np.isnan(origin)).any():
            origin[unset] = np.fmax.reduce(true, others, where=finite, initial=np.nan)[unset]
        self._sums[0, at] += true.size // len(origin) if finite is True else finite.sum(others)
        gaps = true - np.expand_dims(origin, others)
        self._sums[1, at] += gaps.sum(others, where=finite)
        self._sums[2, at] += np.square(gaps, out=gaps).sum(others, where=finite)
        self._sums[3, at] += np.square(np.subtract(values, true, out=gaps), out=gaps).sum(others, where=finite)
        for ends, extreme in ((self._low, np.fmin), (self._high, np.fmax)):
            extreme(ends[at], extreme.reduce(values, others, where=finite, initial=np.nan), out=ends[at])

    def found(self) -> tuple[list[Channel], list[Channel]]:
        """The worst, if any has an error, and those that became constant. Only those whose reference varies count."""
        count, total, squares, noise = self._sums
        with np.errstate(all="ignore"):
            errors = np.where(squares > 0, np.sqrt(noise / (squares - total * total / count)), 0)
        worst = [int(errors.argmax())] if errors.any() else []
        constant = np.flatnonzero((squares > 0) & (self._low == self._high)).tolist()
        first, second = ([Channel(self._axis, i, float(errors[i])) for i in some] for some in (worst, constant))
        return first, second
