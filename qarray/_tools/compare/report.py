"""What `compare` returns, and its tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..display.tabular import Table, Tabular
from ..display.text import counted, printable
from .channels import Channel, worst_of

_COLUMNS = ("storage", "values", "bits/value", "max error", "bias", "RMSE", "RMSE/std", "SQNR (dB)", "clipped")
_MOST_ROWS, _MOST_NAMES, _SCREENFUL = 500, 5, 12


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
    """The error of an array against its reference. It shows as a table.

    Where nothing could be measured, the errors are NaN.

    Attributes
    ----------
    worst_channel : Channel or None
        The row, column or other slice whose RMSE is the largest share of its own standard deviation, with its ``axis``,
        ``index`` and ``relative_rmse``. It is None for a vector, and where nothing differs. Every axis of up to 262,144
        indices is searched, unless its slices have under 16 values and another axis has longer ones.
    constant_channels : tuple of Channel
        Those that vary in the reference, and have a single value in ``q``.
    """

    worst_channel: Channel | None = None
    constant_channels: tuple[Channel, ...] = ()
    _is_unknown = False

    def __init__(self, sums: Sums, storage: str, worst: Channel | None, constant: Sequence[Channel]) -> None:
        self._sums, self._storage, self.worst_channel, self.constant_channels = sums, storage, worst, tuple(constant)
        self._is_unknown = sums.size > 0 and not sums.counted

    @property
    def _errors(self) -> Sums:
        unknown = dict.fromkeys(("largest", "signal", "noise", "drift", "spread"), math.nan)
        return self._sums._replace(**unknown) if self._is_unknown else self._sums  # type: ignore[arg-type]

    @property
    def max_error(self) -> float:
        """The largest absolute difference."""
        return self._errors.largest

    @property
    def rmse(self) -> float:
        """The root of the mean squared difference."""
        return math.sqrt(self._errors.noise / max(self._sums.counted, 1))

    @property
    def bias(self) -> float:
        """The mean of ``q - reference``."""
        return self._errors.drift / max(self._sums.counted, 1)

    @property
    def relative_rmse(self) -> float:
        """``rmse`` over the reference's standard deviation. Unlike ``sqnr_db``, it ignores the distance from zero."""
        noise, spread = self._errors.noise, self._errors.spread
        return math.sqrt(noise / spread) if spread else math.inf if noise else 0.0

    @property
    def sqnr_db(self) -> float:
        """``10 * log10(sum(reference**2) / sum(difference**2))``; infinite where there is no difference."""
        signal, noise = self._errors.signal, self._errors.noise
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

    def _parts(self) -> Mapping[str, Comparison]:
        return {"": self}

    def _notes(self) -> list[str]:
        notes, parts = [], self._parts().items()
        if worst := self.worst_channel:
            name = next(printable(name) for name, part in parts if part.worst_channel is worst)
            notes.append(f"Worst channel: {name}{worst}, with RMSE/std {worst.relative_rmse:.3g}")
        if constant := [f"{printable(name)}{x}" for name, part in parts for x in part.constant_channels]:
            notes.append(f"{counted(len(constant), 'channel')} became constant: {_listed(constant)}")
        if self.skipped:
            notes.append(f"NaN or infinite in the reference, and left out: {self.skipped:,}")
        return notes


class Comparisons(Comparison, Mapping[str, Comparison]):
    """A Comparison for each name. Its own figures are those of all the matched tensors together.

    If some tensors had no partner and the others are all equal, the loss is unknown, and its own errors are NaN.

    Attributes
    ----------
    unmatched : tuple of str
        The names, from either dict, that had no partner.
    """

    _renamed: Mapping[str, str] = {}

    def __init__(self, tensors: dict[str, Comparison], unmatched: tuple[str, ...], renamed: dict[str, str]) -> None:
        parts = tensors.values()
        sums = functools.reduce(Sums.plus, (each._sums for each in parts))
        worst = worst_of(each.worst_channel for each in parts if each.worst_channel)
        super().__init__(sums, "", worst, [x for each in parts for x in each.constant_channels])
        self._tensors, self.unmatched, self._renamed = tensors, unmatched, renamed
        self._is_unknown |= bool(unmatched) and sums.noise == 0

    def __getitem__(self, name: str) -> Comparison:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _table(self) -> Table:
        rows = [(printable(name), *self[name]._cells()) for name in list(self)[:_MOST_ROWS]]
        total = "(matched)" if self.unmatched else "(all)"
        return ("tensor", *_COLUMNS), [*rows, (total, *self._cells())], "<<>>>>>>>>"

    def _parts(self) -> Mapping[str, Comparison]:
        return self._tensors

    def _notes(self) -> list[str]:
        notes = []
        if self.unmatched:
            notes.append(f"Not compared, as only one of the two has them: {_listed(self.unmatched)}")
        if len(self) > _MOST_ROWS:
            notes.append(f"Showing the first {_MOST_ROWS} of {len(self):,} tensors")
        # Exact tensors, such as large indices, flatter the last row. In a long table it is also out of sight.
        differing = {name: each for name, each in self.items() if each._sums.noise != 0}
        if differing and (len(differing) < len(self) or len(self) > _SCREENFUL):
            together = Comparisons(differing, (), {}).sqnr_db
            name = min(differing, key=lambda name: np.nan_to_num(self[name].sqnr_db, nan=-math.inf))
            worst = f"The worst is {printable(name)}, with {self[name].sqnr_db:.1f} dB"
            notes.append(f"Tensors that differ: {len(differing):,}, with {together:.1f} dB together. {worst}")
        if self._renamed:
            first = " with ".join(map(printable, next(iter(self._renamed.items()))))
            notes.append(f"Matched under a longer name: {counted(len(self._renamed), 'tensor')}, such as {first}")
        return notes + super()._notes()


def _listed(names: Sequence[object]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(map(printable, names[:_MOST_NAMES])) + f" and {more:,} more" * (more > 0)
