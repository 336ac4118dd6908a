"""Finds the shortcut for a whole call of NumPy's: its handler, with everything that it plans, as one function.

The key has the signature of each array, and the value of anything else. `recurring.py` writes the shortcuts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import notices, settings
from .._engine import shortcuts
from .._engine.tensor import Tensor
from .._ir import graph, recording
from .._ir.expr import BOOL, F32
from .._ir.view import View
from .._ir.writing import writes

ARRAY, VALUE, NUMBER, SEQUENCE, NDARRAY = range(1, 6)
KINDS: dict[type, int] = {  # QArray adds itself
    **dict.fromkeys((type(None), type(...), bool, str, type, np.int32, np.int64, type(F32)), VALUE),
    **dict.fromkeys((int, float, np.float32, np.float64), NUMBER),
    **dict.fromkeys((list, tuple), SEQUENCE),
    np.ndarray: NDARRAY,
}
# The functions whose ndarrays are operands, each with the types of number that are too.
OPERANDS: dict[Any, tuple[type, ...]] = {}
_MOST_ITEMS = 8

# Takes the key, the function, its arguments and keywords, and the tensors among them.
Learn = Callable[..., Any]


def shortened(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], learn: Learn | None = None) -> Any:
    """The result, or None if no shortcut takes the call and `learn` does not either."""
    if graph.active.get() is not None or writes.is_under_way or notices.are_errors_watched():
        return None
    tensors: list[Tensor] = []
    clock, key = writes.clock, [function, settings.current(), *kwargs]
    if not _described((*args, *kwargs.values()) if kwargs else args, OPERANDS.get(function), key, tensors):
        return None
    shortcut = shortcuts.kept.get(whole := tuple(key))
    if (recorder := recording.recorder.get()) is not None and not (
        hasattr(recorder, "leaves") and recorder.leaves(function, tensors, shortcut)
    ):
        return None
    found = shortcut and shortcut(*tensors)
    if found is None and learn is not None and shortcuts.is_due(whole):
        found = learn(whole, function, args, kwargs, tensors)
    # Otherwise another thread may have changed an operand's parameters meanwhile.
    return found if writes.clock == clock and not writes.is_under_way else None


def _described(items: Sequence[Any], numbers: tuple[type, ...] | None, key: list[Any], tensors: list[Tensor]) -> bool:
    for x in items:
        kind = KINDS.get(type(x))
        if kind == ARRAY:
            owner = x._owner
            tensor = x._held if owner is None or owner.version == x._version else x._tensor
            key += tensor.signature or tensor.sign(), owner is None
            tensors.append(tensor)
        elif kind == NUMBER and numbers and type(x) in numbers:
            key.append(NUMBER)
            tensors.append(number(x))
        elif kind == NDARRAY and numbers is not None and (x.dtype is F32 or x.dtype is BOOL) and x.ndim:
            tensors.append(tensor := Tensor.plain(View.borrow(x)))
            key.append(tensor.signature)
        elif kind == SEQUENCE and len(x) <= _MOST_ITEMS and numbers is None:
            key += type(x), len(x)
            if not _described(x, None, key, tensors):
                return False
        elif kind in (VALUE, NUMBER):
            key += type(x), x or repr(x)  # which tells 0.0 from -0.0
        else:
            return False
    return True


def number(value: Any) -> Tensor:
    """As float32. The tensor of a number that was used lately is used again, with all that was derived from it."""
    found = _number(value or repr(float(value)))
    return found if found.buffers[0].home is None else _number.__wrapped__(value)


@functools.lru_cache(maxsize=256)
def _number(value: Any) -> Tensor:
    if -1e38 < (value := float(value)) < 1e38:
        return Tensor.plain(View.of(value, F32))
    with np.errstate(over="ignore"):
        return Tensor.plain(View.of(value, F32))
