"""Results that show as a table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from . import markup
from .text import aligned

# The header, the rows, and "<" or ">" for each column.
Table = tuple[Sequence[str], Sequence[Sequence[str]], str]


class Tabular(ABC):
    """One table with notes below it, the same in a terminal and in a notebook."""

    @abstractmethod
    def _table(self) -> Table: ...

    def _notes(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        header, rows, align = self._table()
        return "\n".join([*aligned([header, *rows], align), *self._notes()])

    def _repr_html_(self) -> str:
        table = markup.tag("div", markup.table(*self._table()), style="max-height:480px;overflow:auto")
        return markup.output(table, *map(markup.note, self._notes()))
