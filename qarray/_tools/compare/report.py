"""What `compare` returns, and its tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..display.tabular import Table, Tabular
from ..display.text import printable

_COLUMNS = ("storage", "values", "bits/value", "max error", "bias", "RMSE", "RMSE/std", "SQNR (dB)", "clipped")
_MOST_ROWS, _MOST_UNMATCHED = 500, 5


class Sums(NamedTuple):
    largest: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    size: int = 0
    skipped: int = 0
    clipped: int = 0
    nbytes: int = 0
    # The errors' sum, the reference's mean, and its squared distances from that. Pickles of version 1 lack them.
    drift: float = math.nan
    mean: float = math.nan
    spread: float = math.nan

    @property
    def counted(self) -> int:
        return self.size - self.skipped

    def plus(self, other: Sums) -> Sums:
        largest = float(np.maximum(self.largest, other.largest))  # unlike max, it keeps a NaN
        total = Sums._make([largest, *(a + b for a, b in zip(self[1:], other[1:]))])
        # Chan's update, which keeps the digits of data far from zero.
        gap, share = other.mean - self.mean, other.counted / max(total.counted, 1)
        return total._replace(mean=self.mean + gap * share, spread=total.spread + gap * share * self.counted * gap)


class Comparison(Tabular):
    """The error of an array against its reference. It shows as a table."""

    def __init__(self, sums: Sums, storage: str) -> None:
        self._sums, self._storage = sums, storage

    @property
    def max_error(self) -> float:
        """The largest absolute difference."""
        return self._sums.largest

    @property
    def rmse(self) -> float:
        """The root of the mean squared difference."""
        return math.sqrt(self._sums.noise / max(self._sums.counted, 1))

    @property
    def bias(self) -> float:
        """The mean of ``q - reference``."""
        return self._sums.drift / max(self._sums.counted, 1)

    @property
    def relative_rmse(self) -> float:
        """``rmse`` over the reference's standard deviation. Unlike ``sqnr_db``, it ignores the distance from zero."""
        noise, spread = self._sums.noise, self._sums.spread
        return math.sqrt(noise / spread) if spread else math.inf if noise else 0.0

    @property
    def sqnr_db(self) -> float:
        """``10 * log10(sum(reference**2) / sum(difference**2))``; infinite where there is no difference."""
        signal, noise = self._sums.signal, self._sums.noise
        if noise == 0 or signal == 0:
            return -math.inf if noise else math.inf
        return 10 * (math.log10(signal) - math.log10(noise))

    @property
    def clipped(self) -> int:
        """How many of the reference's values lie over half a step outside their grid."""
        return self._sums.clipped

    @property
    def size(self) -> int:
        """How many values there are."""
        return self._sums.size

    @property
    def skipped(self) -> int:
        """How many of the reference's values are NaN or infinite, and so are left out of the errors."""
        return self._sums.skipped

    @property
    def bits_per_value(self) -> float:
        """What is stored for each value, parameters included."""
        return 8 * self._sums.nbytes / max(self.size, 1)

    def _cells(self) -> tuple[str, ...]:
        share = f" ({100 * self.clipped / self.size:.3g}%)" if self.clipped else ""
        errors = (f"{error:.3g}" for error in (self.max_error, self.bias, self.rmse, self.relative_rmse))
        figures = f"{self.bits_per_value:.2f}", *errors, f"{self.sqnr_db:.1f}"
        return (self._storage, f"{self.size:,}", *figures, f"{self.clipped:,}{share}")

    def _table(self) -> Table:
        return _COLUMNS, [self._cells()], "<>>>>>>>>"

    def _notes(self) -> list[str]:
        return [f"NaN or infinite in the reference, and left out: {self.skipped:,}"] if self.skipped else []


class Comparisons(Comparison, Mapping[str, Comparison]):
    """A Comparison for each name. Its own figures are those of all the tensors together.

    ``unmatched`` holds the names that only one of the two dicts had.
    """

    def __init__(self, tensors: dict[str, Comparison], unmatched: tuple[str, ...]) -> None:
        super().__init__(functools.reduce(Sums.plus, (each._sums for each in tensors.values())), "")
        self._tensors, self.unmatched = tensors, unmatched

    def __getitem__(self, name: str) -> Comparison:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _table(self) -> Table:
        rows = [(printable(name), *self[name]._cells()) for name in list(self)[:_MOST_ROWS]]
        return ("tensor", *_COLUMNS), [*rows, ("(all)", *self._cells())], "<<>>>>>>>>"

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if len(self) > _MOST_ROWS:
            notes.append(f"Showing the first {_MOST_ROWS} of {len(self):,} tensors")
        if self.unmatched:
            names, more = map(printable, self.unmatched[:_MOST_UNMATCHED]), len(self.unmatched) - _MOST_UNMATCHED
            notes.append(f"In only one of the two: {', '.join(names)}{f' and {more:,} more' * (more > 0)}")
        return notes
