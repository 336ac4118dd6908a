"""NumPy's own gathers and scatters, run on the codes themselves.

Under one scale, elements move as their codes do. Where those lie in the host's memory, NumPy moves them with no
arithmetic on the indices, which a kernel would need. All other cases are left to the engine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _devices
from .._base import tracing
from .._base.checks import Array
from .._engine import elastic, results, single
from .._engine.job import Job
from .._engine.owners import Owner
from .._engine.planning import planned
from .._engine.results import Write
from .._engine.tensor import Tensor
from .._ir import graph, losses, writing
from .._ir.elements import is_packed, setter
from .._ir.view import View

_MOST_UNPACKED = 1 << 16
_PRECISE = 4.0  # steps; a fixed array warns of no value that has this many


def are_at_hand(x: Tensor) -> bool:
    codes = x.codes
    if x.grid.blocks or graph.active.get() or not _devices.leaves_to_numpy(codes):
        return False
    return not is_packed(codes.dtype) or codes.spanned_bytes <= _MOST_UNPACKED


def gathered(x: Tensor, choose: Callable[[Array], Any]) -> Tensor | None:
    """`choose` takes the codes. If it gives no array, nor does this."""
    if not are_at_hand(x):
        return None
    codes = x.codes.read()
    found = tracing.timed("gather", "numpy", "reference", lambda: choose(codes))
    if type(found) is not np.ndarray or not found.ndim:
        return None
    return Tensor((View.of if np.may_share_memory(found, codes) else View.kept)(found, x.codes.dtype), x.grid)


def set_element(array: Any, position: int, value: Any) -> bool:
    """Whether the number has been stored. It is not if its write would have more to do or to tell."""
    with writing.writes.lock:
        x, owner = array._tensor, array._owner
        if not single.is_at_hand(x) or (code := _code_of(x, owner, value)) is None:
            return False
        if owner is not None and owner.witness == position:
            return False
        if single.last_read[0] == (place := (id(buffer := x.buffers[0]), position)):
            if code == single.code_at(x, position):
                return False
            single.lost.pop(place, None)
            single.last_read[0] = 0, 0
        buffer.write(setter(x.codes[1]), position, code)
        writing.writes.mark()
    return True


def _code_of(x: Tensor, owner: Owner | None, value: Any) -> Any:
    """None if the array's parameters do not suit the number."""
    storage = x.format
    if not storage.is_uniform:
        return value if x.codes.dtype == np.float32 and abs(value) < 1e38 else None
    steps, code = single.coder(x.signature or x.sign())(x, value) if abs(value) < 1e38 else (np.nan, 0)
    steps, code = float(steps), int(code)
    if not (abs(steps) < 2**24 and storage.low <= code <= storage.high) or code == storage.missing:
        return None
    if owner is not None:
        return code if elastic.suits(owner, steps) else None
    return code if abs(steps) >= _PRECISE or abs(steps - round(steps)) <= abs(steps) / 8 else None


def scattered(array: Any, value: Any, store: Callable[[View, View], None]) -> bool:
    """Whether the write is done. `store` takes the array's codes and the value's, and checks its indices first.

    The array has one scale. `value` is a number, or a tensor that does not share the array's codes.
    """

    def write() -> bool:
        x, owner, codes = array._tensor, array._owner, None
        if owner is not None and owner.is_blank:
            return False
        losses.current.verdict = None
        if type(value) is not Tensor:
            code = _code_of(x, owner, value)
            codes = None if code is None else View.of(code, x.format.unpacked)
        elif x.format.is_uniform:
            codes = planned(_tried, x.restrided((), (), 0), value, elastic.large(x.format) if owner else _PRECISE)
        elif x.codes.dtype == np.float32:
            codes = planned(_rounded, x.restrided((), (), 0), value)
        counters = losses.current.verdict
        if codes is None or (
            counters and (counters.beyond or counters.not_finite or (owner is None and counters.error))
        ):
            return False
        store(x.codes, codes)
        # The only large values may have just been replaced.
        if type(value) is not Tensor:
            return _code_of(x, owner, value) is not None
        return owner is None or counters is None or elastic.is_in_use(owner, counters)

    return writing.in_turn(write)


def by_numpy(place: Callable[[Array, Array], None]) -> Callable[[View, View], None]:
    """A `store` for codes that are at hand."""

    def store(codes: View, new: View) -> None:
        tracing.timed("scatter", "numpy", "reference", lambda: codes.change(lambda held: place(held, new.read())))

    return store


def _tried(like: Tensor, source: Tensor, enough: float) -> View:
    job = Job.on("assign", [like, source])
    out = Tensor(job.allocate(source.shape, like.format.unpacked), like.grid)
    job.store(results.written(job, results.values_of(out, source), out, out, Write("assign"), None, enough), out.codes)
    return out.codes


def _rounded(like: Tensor, source: Tensor) -> View:
    return results.requantize(Job.on("assign", [like, source]), source, like.grid).codes
