"""The dict that `load` returns, which a notebook shows as a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._array import QArray
from ..._tools.display.card import granularity
from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import counted, in_bytes, printable

_MOST_ROWS = 500


class Loaded(dict[str, Any], Tabular):
    """Arrays by name. Showing it reads none of their values. It prints and pickles as a plain dict does."""

    def _table(self) -> Table:
        rows = [(printable(name), *_cells(x)) for name, x in list(self.items())[:_MOST_ROWS]]
        return ("tensor", "storage", "shape", "scales", "bits/value", "bytes"), rows, "<<<<>>"

    def _notes(self) -> list[str]:
        arrays = [x for x in self.values() if isinstance(x, (QArray, np.ndarray))]
        size, nbytes = sum(x.size for x in arrays), sum(x.nbytes for x in arrays)
        totals = f"{counted(size, 'value')} in {in_bytes(nbytes)}" + f", at {8 * nbytes / (size or 1):.2f} bits a value"
        notes = [f"{counted(len(arrays), 'tensor')}, {sum(map(_has_scales, arrays)):,} of them quantized: {totals}"]
        return notes + [f"Showing the first {_MOST_ROWS}"] * (len(self) > _MOST_ROWS)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(Tabular.__repr__(self))

    def __copy__(self) -> Loaded:
        return Loaded(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _has_scales(x: Any) -> bool:
    return isinstance(x, QArray) and not x._tensor.format.is_float


def _cells(x: Any) -> tuple[str, ...]:
    if not isinstance(x, (QArray, np.ndarray)):
        return type(x).__name__, "", "", "", ""
    storage = x.dtype.name
    if isinstance(x, QArray):
        storage = x._tensor.format.name + " with a table" * bool(x._tensor.format.table)
    scales = granularity(x._tensor) if isinstance(x, QArray) and _has_scales(x) else ""
    return storage, str(x.shape), scales, f"{8 * x.nbytes / x.size:.2f}" if x.size else "", in_bytes(x.nbytes)
