"""What `explain` gives."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.checks import Shape
from .._tools.display.markup import note, output, table

_HEADER, _MOST_ROWS = ("", "kernel", "variant", "result", "fused", "lines"), 200
_SPLITS = ("splits", "line", "cause", "ms")


class Row(NamedTuple):
    """One launch. `fused` has each operation's name and the user's line."""

    op: str
    variant: str
    shape: Shape | None
    fused: list[tuple[str, str]]

    @property
    def cells(self) -> tuple[str, ...]:
        counts = collections.Counter(op for op, _ in self.fused)
        files: dict[str, set[int]] = collections.defaultdict(set)
        for _, line in self.fused:
            file, _, number = line.rpartition(":")
            files[os.path.basename(file)] |= {int(number)} if file else set()
        lines = "; ".join(f"{file}: {', '.join(map(str, sorted(numbers)))}" for file, numbers in files.items() if file)
        ops = ", ".join(op + f" x{count}" * (count > 1) for op, count in counts.items())
        return self.op, self.variant, str(self.shape), ops, lines


class Split(NamedTuple):
    """A place at which queued work had to run, and how long that took."""

    line: str
    cause: str
    seconds: float


class Explanation:
    """A compiled function's plan for one signature. Printing it shows what was fused into each launch, or the splits.

    ``launches`` counts those of one call, and ``runs_python`` says whether its Python runs on each. If it does,
    ``splits`` has each place where queued work had to run. If not, ``peak_bytes`` is the memory of its results and
    intermediate arrays.
    """

    def __init__(
        self, device: str, rows: list[Row], peak_bytes: Any, cause: str = "", splits: Sequence[Split] = ()
    ) -> None:
        self.device, self.launches, self.peak_bytes, self._rows = device, len(rows), peak_bytes, rows
        self.runs_python, self.splits, self._cause = bool(cause), list(splits), cause

    def _summary(self) -> str:
        text = f"{self.launches:,} launch{'es' * (self.launches != 1)} on {self.device}"
        if self.runs_python:
            return f"{text}. The function's Python runs on each call, because {self._cause}."
        return f"{text}, in {self.peak_bytes:,} bytes" + f"; the first {_MOST_ROWS}" * (self.launches > _MOST_ROWS)

    def _table(self) -> list[tuple[str, ...]]:
        """With its header."""
        if not self.runs_python:
            return [_HEADER, *((str(i), *row.cells) for i, row in enumerate(self._rows[:_MOST_ROWS], 1))]
        alike = collections.defaultdict(list)
        for split in self.splits:
            alike[os.path.basename(split.line), split.cause].append(split.seconds)
        rows = [(str(len(times)), *place, f"{sum(times) * 1e3:.3f}") for place, times in alike.items()]
        return [_SPLITS, *rows[:_MOST_ROWS]]

    def __repr__(self) -> str:
        rows = self._table()
        widths = [min(max(map(len, column)), 48) for column in zip(*rows)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)
        return "\n".join([self._summary(), *lines])

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        return output(note(self._summary()), table(header, rows, ">" + "<" * (len(header) - 1)))
