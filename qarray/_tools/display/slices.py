"""The sections of a QArray's repr that show its elements: values, codes beside them, and other slices."""

from __future__ import annotations

import math
import sys

import numpy as np

from ..._base.checks import Array, Shape
from ..._engine.tensor import Tensor
from .markup import Html, note, section, tag
from .reading import points_of
from .text import aligned

_MOST_VALUES, _EDGE = 100, 3
_ROWS, _COLUMNS, _SLICES = 10, 5, 8
_MONOSPACE = "margin:0;padding:0;font-family:monospace;font-size:12px;white-space:pre"


def sections(tensor: Tensor) -> list[Html]:
    """The tensor is not empty."""
    outer = tensor.shape[:-2]
    count, first = math.prod(outer), (0,) * len(outer)
    found = [_values(tensor)]
    if not tensor.format.is_float:
        found.append(section(f"Codes, in brackets beside the values{_at(first)}", _matrix(tensor, first)))
    if count > 1:
        shown = min(count - 1, _SLICES)
        flat = (1 + i * (count - 2) // max(shown - 1, 1) for i in range(shown))
        places = (tuple(map(int, np.unravel_index(i, outer))) for i in flat)
        slices = (section(_index(place), _matrix(tensor, place)) for place in places)
        more = [note("Index the array to see any other.")] * (shown < count - 1)
        found.append(section("Other slices" + f": {shown} of {count - 1:,}" * bool(more), *slices, *more))
    return found


def _values(tensor: Tensor) -> Html:
    """All of a small array, or else the corners of its first matrix."""
    shape, whole = tensor.shape, tensor.codes.size <= _MOST_VALUES
    fixed = 0 if whole else max(len(shape) - 2, 0)
    lines = [np.arange(n) if whole or n <= 2 * _EDGE else np.r_[: _EDGE + 1, n - _EDGE : n] for n in shape[fixed:]]
    values = points_of(tensor, [*np.zeros(fixed, np.int64), *np.ix_(*lines)]).values()
    text = np.array2string(values, max_line_width=110, threshold=sys.maxsize if whole else 0, edgeitems=_EDGE)
    return section(f"Values{_at((0,) * fixed)}", tag("pre", text, style=_MONOSPACE), is_open=text.count("\n") < 16)


def _matrix(tensor: Tensor, place: Shape) -> Html:
    """The corners of the last two axes at that place, with their indices. A vector is one column."""
    sizes = tensor.shape[len(place) :]
    lines = [_corners(n, most) for n, most in zip(sizes, (_ROWS, _COLUMNS))]
    part = points_of(tensor, [*np.array(place, np.int64), *np.ix_(*lines)])
    down, across = [*lines, np.zeros(1, int), np.zeros(1, int)][:2]
    values, codes = (x.reshape(len(down), len(across)) for x in (part.values(), part.codes))
    width = 0 if tensor.format.is_float else max(len(str(code)) for code in codes.flat) + 2

    def cell(i: int, j: int) -> str:
        return str(values[i, j]) + f" {f'({codes[i, j]})':>{width}}" * bool(width)

    def gapped(index: Array) -> list[int | None]:
        return [x for i in range(len(index)) for x in ([None, i] if i and index[i] > index[i - 1] + 1 else [i])]

    rows = [["", *("…" if j is None else f"{across[j]}{' ' * (width + 1) * bool(width)}" for j in gapped(across))]]
    for i in gapped(down):
        cells = ("…" if i is None or j is None else cell(i, j) for j in gapped(across))
        rows.append(["…" if i is None else f"{down[i]}:" * bool(sizes), *cells])
    return tag("div", "\n".join(aligned(rows[len(sizes) < 2 :], ">" * len(rows[0]))), style=_MONOSPACE)


def _corners(n: int, most: int) -> Array:
    return np.arange(n) if n <= most else np.asarray(np.r_[: most - 2, n - 2 : n])


def _index(place: Shape) -> str:
    return f"[{', '.join(map(str, place))}]"


def _at(place: Shape) -> str:
    return f" at {_index(place)}" if place else ""
