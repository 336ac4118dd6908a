"""A summary of many batches in fixed memory, from which the same ranges can be found as from the values."""

from __future__ import annotations

import numpy as np

from .._base.checks import Array
from .clipping import Samples

# A bin is a run of float32 bit patterns: 64 to each doubling, over the 24 doublings below the greatest magnitude.
_SHIFT = 17
_BINS = 64 * 24


class Histogram(Samples):
    """Bins only ever merge into the lowest, so the order and the sizes of the batches do not matter."""

    def __init__(self, rows: int, binned: bool) -> None:
        super().__init__(np.empty((rows, 0), np.float32))
        self._first = np.zeros(rows, np.int64)  # the number of each row's lowest bin
        self._counts = np.zeros((rows, 2, _BINS if binned else 0))  # positive values, then negative ones

    def arrays(self) -> tuple[Array, ...]:
        """Its whole state, which pickles hold."""
        return self.low, self.high, self._first, self._counts

    @staticmethod
    def of(*arrays: Array) -> Histogram:
        histogram = Histogram(0, binned=False)
        histogram.low, histogram.high, histogram._first, histogram._counts = (array.copy() for array in arrays)
        return histogram

    def add(self, rows: Array, which: slice) -> None:
        """More values for some of the rows."""
        low, high, first, counts = (array[which] for array in self.arrays())
        np.fmin(low, np.fmin.reduce(rows, 1), out=low)
        np.fmax(high, np.fmax.reduce(rows, 1), out=high)
        if not counts.size:
            return
        lowest = np.maximum(_bin_of(np.maximum(high, -low)) + 1 - _BINS, 0)
        for row in np.flatnonzero(lowest > first):
            target = np.maximum(np.arange(_BINS) - (lowest[row] - first[row]), 0)
            counts[row] = [np.bincount(target, side, _BINS) for side in counts[row]]
        first[:] = lowest
        sides = 2 * np.arange(len(rows))[:, None] + (rows < 0)
        bins = sides * _BINS + np.maximum(_bin_of(rows) - lowest[:, None], 0)
        counts += np.bincount(
            bins.ravel() if not (gaps := np.isnan(rows)).any() else bins[~gaps], minlength=counts.size
        ).reshape(counts.shape)

    def _signed(self) -> tuple[Array, Array]:
        """The middles of the bins in ascending order, and their counts. The lowest bin stands for zero."""
        bits = (self._first[:, None] + np.arange(_BINS) << _SHIFT) + (1 << _SHIFT - 1)
        middles = bits.astype(np.int32).view(np.float32) * (np.arange(_BINS) > 0)
        signed = np.hstack([-middles[:, ::-1], middles]).clip(self.low[:, None], self.high[:, None])
        return signed, np.hstack([self._counts[:, 1, ::-1], self._counts[:, 0]])

    def percentile(self, percent: float, absolute: bool) -> Array:
        middles, counts = self._signed()
        if absolute:
            middles, counts = np.maximum(middles, -middles[:, ::-1])[:, _BINS:], self._counts.sum(1)
        if percent in (0, 100):
            return np.maximum(self.high, -self.low) if absolute else self.high if percent else self.low
        total = counts.cumsum(1)
        chosen = np.argmax(total > (total[:, -1:] - 1) * percent / 100, axis=1)
        return middles[np.arange(len(middles)), chosen]

    def error(self, step: Array, least: Array, most: Array) -> Array:
        """Bins are too coarse to round, so inside the range the error is that of evenly spread values."""
        middles, counts = self._signed()
        x, step = middles.astype(np.float64), step.astype(np.float64)
        inside = np.minimum(x * x, step * step / 12)
        return ((inside + np.square(x - x.clip(least * step, most * step))) * counts).sum(1)


def _bin_of(values: Array) -> Array:
    return np.abs(values).view(np.int32).astype(np.int64) >> _SHIFT
