"""compare: one pass over both arrays, in bounded memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from ..._array import QArray
from ..._base.checks import Array
from ..._formats.format import Format
from ..display.reading import Part, box_of
from .pieces import Source, pair, pieces, read
from .report import Comparison, Comparisons, Sums

# A fitted range may end half a step past the last code, and a little more since it was fitted in float32.
_SLACK = 2.0**-22


@overload
def compare(reference: Mapping[str, Any], q: Mapping[str, Any]) -> Comparisons: ...
@overload
def compare(reference: ArrayLike, q: ArrayLike) -> Comparison: ...
def compare(reference: Any, q: Any) -> Comparison:
    """How far the values of ``q`` lie from ``reference``: ``max_error``, ``rmse``, ``sqnr_db`` and ``clipped``.

    The two have one shape, and each may be a QArray or plain. Given two dicts, it compares the tensors that both name,
    and the result is also a mapping from those names. It works on the host, a piece at a time, and moves no array.
    """
    if isinstance(reference, Mapping) != isinstance(q, Mapping):
        kinds = f"{type(reference).__name__} and {type(q).__name__}"
        raise TypeError(f"reference and q must be two arrays or two dicts of arrays; got {kinds}")
    if not isinstance(q, Mapping):
        return _measured(*pair(reference, q))
    pairs = {name: pair(reference[name], q[name], f"[{name!r}]") for name in reference if name in q}
    if not pairs:
        raise ValueError(f"reference and q share no name; they begin {list(reference)[:3]} and {list(q)[:3]}")
    unmatched = tuple(name for name in (*reference, *q) if name not in pairs)
    return Comparisons({name: _measured(*both) for name, both in pairs.items()}, unmatched)


def beyond(reference: Array, part: Part, storage: Format) -> Array:
    """Where float64 values lie over half a step outside their grid, or have overflowed."""
    if storage.is_float:
        return np.isfinite(reference) & np.isinf(part.values())
    (first, last), places = storage.place_of(np.array(storage.ends)), part.places(reference)
    half = (
        0.5
        + (storage.high - storage.low + abs(part.intercept / np.where(part.scale, part.scale, 1.0).astype(np.float64)))
        * _SLACK
    )
    return (places < first - half) | (places > last + half)


def _measured(reference: Source, q: Source) -> Comparison:
    sums = Sums(nbytes=q.nbytes, drift=0, mean=0, spread=0)
    for box in pieces(q):
        true, clipped = read(reference, box).astype(np.float64), 0
        if isinstance(q, QArray):
            part = box_of(q._tensor, box)
            values, clipped = part.values(), int(np.count_nonzero(beyond(true, part, q._tensor.grid.storage)))
        else:
            values = read(q, box)
        size, finite = true.size, np.isfinite(true)
        if not finite.all():
            true, values = true[finite], values[finite]
        with np.errstate(over="ignore", invalid="ignore"):
            error, mean = values - true, true.sum() / max(true.size, 1)
            signal, noise, spread = (float(np.square(x).sum()) for x in (true, error, true - mean))
            largest, moments = float(np.abs(error).max(initial=0)), (float(error.sum()), float(mean), spread)
        sums = sums.plus(Sums(largest, signal, noise, size, size - true.size, clipped, 0, *moments))
    return Comparison(sums, q._tensor.grid.storage.name if isinstance(q, QArray) else q.dtype.name)
