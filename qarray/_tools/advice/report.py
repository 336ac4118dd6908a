"""What `advise` returns, and its tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._formats.qtype import QType, describe, name_of
from ..._ops.creation import quantize
from ..display import markup
from ..display.text import aligned, counted, printable
from .inputs import float_arrays, replaced
from .lines import Loss

# With more arrays than this, the table has only what is advised.
_FEW = 3

Table = tuple[str, Sequence[str], list[Sequence[str]], str]


class Trial(NamedTuple):
    """One input in one storage, while the others are plain. `fault` is what the function raised."""

    qtype: QType | None
    nbytes: int
    error: float
    fault: str


class Advice:
    """What ``advise`` found. It shows as tables.

    Attributes
    ----------
    qtypes : tuple
        For each input a QType, or None where it is best left as it is. An input that holds arrays has its QTypes nested
        in the same way, with an object's attributes as a dict.
    error : float
        What those types give together.
    nbytes : int
        The size of the arrays in those types.
    trials : dict
        By each array's name, the ``qtype``, ``nbytes`` and ``error`` of each storage while the other arrays are plain.
    lines : list
        Where the next smaller storages lose accuracy, the worst first. Each has the ``line`` number, the ``source``,
        the error ``before`` and ``after``, and any ``warning``.
    """

    def __init__(
        self,
        qtypes: tuple[Any, ...],
        error: float,
        tolerance: float,
        trials: dict[str, list[Trial]],
        steps: Sequence[int],
        smaller_error: float,
        lines: list[Loss],
    ) -> None:
        self.qtypes, self.error, self.tolerance, self.trials, self.lines = qtypes, error, tolerance, trials, lines
        self._chosen = {name: trials[name][n] for name, n in zip(trials, steps)}
        self.nbytes = sum(trial.nbytes for trial in self._chosen.values())
        each = [f"{printable(name)} as {_label(trials[name][max(n - 1, 0)].qtype)}" for name, n in zip(trials, steps)]
        smaller = ", ".join(each) if len(each) <= _FEW else "the next smaller storage for each array"
        self._smaller = f"{smaller}, the error is {smaller_error:.2g}"

    def quantize(self, *inputs: Any) -> tuple[Any, ...]:
        """Quantizes a function's inputs as advised.

        Parameters
        ----------
        *inputs
            Those that ``advise`` was given, or others that are nested in the same way.

        Returns
        -------
        tuple
            Copies of the inputs, with QArrays where those were advised.

        Examples
        --------
        >>> x = np.sin(np.arange(64.0))
        >>> (q,) = qa.advise(np.exp, x, storages=["int4", "int8"]).quantize(x)
        >>> q.qtype.storage
        'int8'
        """
        if len(inputs) != len(self.qtypes):
            raise TypeError(f"the advice is for {counted(len(self.qtypes), 'input')}; got {len(inputs)}")
        new: dict[int, Any] = {}
        for path, x in float_arrays(inputs).items():
            try:
                qtype = functools.reduce(lambda part, key: part and part[key], path, self.qtypes)
            except (LookupError, TypeError):
                qtype = ()
            if isinstance(qtype, QType):
                new[id(x)] = quantize(x, qtype)
            elif qtype is not None:
                raise ValueError(f"input {path[0]} is not nested as the one that advise was given")
        return tuple(replaced(inputs, new))

    def _trials(self, title: str, is_whole: bool) -> Table:
        rows: list[Sequence[str]] = []
        for name, row in self.trials.items():
            chosen = self._chosen[name]
            for i, x in enumerate(x for x in row if x is chosen or (is_whole and x.qtype is not None)):
                remark = "advised" * (x is chosen and is_whole) or printable(x.fault[:80])
                rows.append((printable(name) * (not i), _label(x.qtype), f"{x.nbytes:,}", f"{x.error:.2g}", remark))
        return title, ("input", "storage", "bytes", "error alone", ""), rows, "<<>><"

    def _tables(self) -> list[Table]:
        before = sum(row[-1].nbytes for row in self.trials.values())
        title = f"{self.nbytes:,} bytes in place of {before:,}, "
        title += f"with an error of {self.error:.2g} (tolerance {self.tolerance:g})"
        tables = [self._trials(title, len(self.trials) <= _FEW)]
        if self.lines:
            rows: list[Sequence[str]] = [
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
            markup.tag("div", title, markup.table(header, rows, align), style="margin-bottom:8px")
            for title, header, rows, align in self._tables()
        ]
        if len(self.trials) > _FEW:
            title, header, rows, align = self._trials("Every storage that was tried", True)
            parts.append(markup.section(title, markup.table(header, rows, align)))
        return markup.output(*parts)


def _label(qtype: QType | None) -> str:
    return "plain" if qtype is None else name_of(qtype) + f" ({', '.join(describe(qtype))})" * bool(describe(qtype))
