"""What `advise` returns, and its tables."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._formats.qtype import QType, describe
from ..display import markup
from ..display.text import aligned, printable
from .lines import Loss

Table = tuple[str, Sequence[str], list[Sequence[str]], str]


class Trial(NamedTuple):
    """One input in one storage, while the others are plain. `fault` is what the function raised."""

    qtype: QType | None
    nbytes: int
    error: float
    fault: str


class Advice:
    """``qtypes`` has a QType for each input, or None where it is best left as it is. Together they give ``error``.

    ``nbytes`` is their size. ``trials`` has, by input name, what each storage gave alone. ``lines`` are where the next
    smaller storages lose accuracy, the worst first. It shows as tables.
    """

    def __init__(
        self,
        names: Sequence[str],
        qtypes: tuple[QType | None, ...],
        error: float,
        tolerance: float,
        trials: Mapping[int, list[Trial]],
        smaller: tuple[QType | None, ...],
        smaller_error: float,
        lines: list[Loss],
    ) -> None:
        self.qtypes, self.error, self.tolerance, self.lines = qtypes, error, tolerance, lines
        self.trials = {names[i]: row for i, row in trials.items()}
        self._chosen = {names[i]: next(x for x in row if x.qtype == qtypes[i]) for i, row in trials.items()}
        self.nbytes = sum(trial.nbytes for trial in self._chosen.values())
        self._smaller = (
            ", ".join(f"{names[i]} as {_label(smaller[i])}" for i in trials) + f", the error is {smaller_error:.2g}"
        )

    def _tables(self) -> list[Table]:
        before = sum(row[-1].nbytes for row in self.trials.values())
        title = f"{self.nbytes:,} bytes in place of {before:,}, "
        title += f"with an error of {self.error:.2g} (tolerance {self.tolerance:g})"
        rows: list[Sequence[str]] = [
            (
                name * (not i),
                _label(x.qtype),
                f"{x.nbytes:,}",
                f"{x.error:.2g}",
                "advised" * (x is self._chosen[name]) or printable(x.fault[:80]),
            )
            for name, row in self.trials.items()
            for i, x in enumerate(row)
            if x.qtype is not None or x is self._chosen[name]
        ]
        tables: list[Table] = [(title, ("input", "storage", "bytes", "error alone", ""), rows, "<<>><")]
        if self.lines:
            rows = [
                (
                    str(x.line),
                    printable(x.source),
                    *("" if math.isnan(n) else f"{n:.2g}" for n in (x.before, x.after)),
                    x.warning.partition(". ")[0],
                )
                for x in self.lines
            ]
            tables.append(
                (f"With {self._smaller}. It arises at", ("line", "code", "before", "after", ""), rows, "><>><")
            )
        return tables

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join([title, *aligned([header, *rows], align)]) for title, header, rows, align in self._tables()
        )

    def _repr_html_(self) -> str:
        parts = [
            (markup.tag("div", title), markup.table(header, rows, align))
            for title, header, rows, align in self._tables()
        ]
        return markup.output(*itertools.chain(*parts))


def _label(qtype: QType | None) -> str:
    return "plain" if qtype is None else qtype.storage + f" ({', '.join(describe(qtype))})" * bool(describe(qtype))
