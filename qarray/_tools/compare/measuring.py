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
from .channels import Channels, channel_axes, worst_of
from .matching import matched
from .pieces import Source, pair, pieces, read
from .report import Comparison, Comparisons, Sums

# A fitted range may end half a step past the last code, and a little more since it was fitted in float32.
_SLACK = 2.0**-22


@overload
def compare(reference: Mapping[str, Any], q: Mapping[str, Any]) -> Comparisons: ...
@overload
def compare(reference: ArrayLike, q: ArrayLike) -> Comparison: ...
def compare(reference: Any, q: Any) -> Comparison:
    """Measures how far the values of ``q`` lie from those of ``reference``.

    It reads every value, on the host and a piece at a time, and moves no array.

    Parameters
    ----------
    reference : array_like or dict
        The true values. Those that are NaN or infinite are left out.
    q : array_like or dict
        What stands for them, in the same shape. Each of the two may be a QArray or a plain array. The tensors of two
        dicts are matched by name, and a QArray also matches a name that its own extends, as ``w_quantized`` does ``w``.

    Returns
    -------
    Comparison
        It shows as a table, and has ``max_error``, ``bias``, ``rmse``, ``relative_rmse``, ``sqnr_db``, ``clipped``,
        ``worst_channel`` and ``constant_channels``. For two dicts it is also a mapping from the reference's names to
        each tensor's own comparison, and ``unmatched`` holds the names that had no partner.

    Examples
    --------
    >>> x = np.array([[100, 0.1], [-50, 0.2], [127, 0.3]])
    >>> found = qa.compare(x, qa.quantize(x, "int8"))
    >>> round(found.max_error, 2), [str(channel) for channel in found.constant_channels]
    (0.3, ['[:, 1]'])
    """
    if isinstance(reference, Mapping) != isinstance(q, Mapping):
        kinds = f"{type(reference).__name__} and {type(q).__name__}"
        raise TypeError(f"reference and q must be two arrays or two dicts of arrays; got {kinds}")
    if not isinstance(q, Mapping):
        return _measured(*pair(reference, q))
    names = matched(reference, q)
    if not names:
        raise ValueError(f"reference and q share no name; they begin {list(reference)[:3]} and {list(q)[:3]}")
    pairs = {name: _orientations(reference[name], q[other], name, other) for name, other in names.items()}
    taken = set(names.values())
    unmatched = tuple(dict.fromkeys(name for name in (*reference, *q) if name not in names and name not in taken))
    renamed = {name: other for name, other in names.items() if name != other}
    return Comparisons({name: _nearest(both) for name, both in pairs.items()}, unmatched, renamed)


def _orientations(reference: Any, q: Any, name: Any, other: Any) -> list[tuple[Source, Source]]:
    """A quantizer that renames a matrix may also transpose it, as ONNX Runtime's does for Gemm."""
    if name == other or q.ndim != 2:
        return [pair(reference, q, f"[{name!r}]")]
    return [pair(reference, x, f"[{name!r}]") for x in (q, q.T) if x.shape == reference.shape]


def _nearest(pairs: list[tuple[Source, Source]]) -> Comparison:
    """The wrong way round, a square matrix is off by more than its own deviation."""
    found = _measured(*pairs[0])
    if len(pairs) > 1 and found.relative_rmse > 1 and (turned := _measured(*pairs[1])).rmse < found.rmse / 2:
        return turned
    return found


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
    blocks = q._tensor.grid.blocks if isinstance(q, QArray) else ()
    channels = [Channels(axis, q.shape[axis]) for axis in channel_axes(q.shape, blocks)]
    for box in pieces(q):
        true, clipped = read(reference, box).astype(np.float64), 0
        if isinstance(q, QArray):
            part = box_of(q._tensor, box)
            values, clipped = part.values(), int(np.count_nonzero(beyond(true, part, q._tensor.grid.storage)))
        else:
            values = read(q, box)
        size, finite = true.size, np.isfinite(true)
        is_whole = bool(finite.all())
        with np.errstate(over="ignore", invalid="ignore"):
            for each in channels:
                each.add(box, true, values if values.dtype.kind == "f" else values.astype(float), is_whole or finite)
        if not is_whole:
            true, values = true[finite], values[finite]
        with np.errstate(over="ignore", invalid="ignore"):
            error, mean = values - true, true.sum() / max(true.size, 1)
            signal, noise, spread = (float(np.square(x).sum()) for x in (true, error, true - mean))
            largest, moments = float(np.abs(error).max(initial=0)), (float(error.sum()), float(mean), spread)
        sums = sums.plus(Sums(largest, signal, noise, size, size - true.size, clipped, 0, *moments))
    storage = q._tensor.grid.storage.name if isinstance(q, QArray) else q.dtype.name
    found = [each.found() for each in channels]
    return Comparison(
        sums, storage, worst_of(x for some, _ in found for x in some), [x for _, some in found for x in some]
    )
