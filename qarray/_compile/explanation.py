"""What `explain` gives."""

from __future__ import annotations

import collections
import os
from typing import NamedTuple

from .._base.checks import Shape
from .._tools.display.markup import note, output, table

_HEADER, _MOST_ROWS = ("", "kernel", "variant", "result", "fused", "lines"), 200


class Row(NamedTuple):
    """One launch. `fused` has each operation's name and the user's line."""

    op: str
    variant: str
    shape: Shape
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


class Explanation:
    """A compiled function's plan for one signature. Printing it shows what was fused into each launch.

    ``launches`` counts those of one call. ``peak_bytes`` is the memory of its results and intermediate arrays.
    """

    def __init__(self, device: str, rows: list[Row], peak_bytes: int) -> None:
        self.device, self.launches, self.peak_bytes, self._rows = device, len(rows), peak_bytes, rows

    def _summary(self) -> str:
        text = f"{self.launches:,} launch{'es' * (self.launches != 1)} on {self.device}, in {self.peak_bytes:,} bytes"
        return text + f"; the first {_MOST_ROWS}" * (self.launches > _MOST_ROWS)

    def _table(self) -> list[tuple[str, ...]]:
        return [(str(i), *row.cells) for i, row in enumerate(self._rows[:_MOST_ROWS], 1)]

    def __repr__(self) -> str:
        rows = [_HEADER, *self._table()]
        widths = [min(max(len(row[i]) for row in rows), 48) for i in range(len(_HEADER))]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)
        return "\n".join([self._summary(), *lines])

    def _repr_html_(self) -> str:
        return output(note(self._summary()), table(_HEADER, self._table(), "><<<<<"))
