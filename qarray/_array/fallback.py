"""Everything without a kernel: NumPy does it, on the dequantized values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._array.writes import writable
from .._base import notices, settings, tracing
from .._base.checks import Array
from .._ir import graph
from .._ir.recording import Untraceable
from . import QArray


def run(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any] = ()
) -> Any:
    """QArrays among `written` get back what NumPy writes to their values, rounded onto their grids."""
    if graph.active.get():
        raise Untraceable(f"{name}, which has no kernel for these arguments")
    policy = settings.get("fallback")
    if policy != "allow":
        message = f"{name} has no quantized form for these arguments, and runs on dequantized values"
        if policy == "error":
            raise TypeError(f"{message}; fallback='error' forbids that")
        notices.warn(message)
    targets = [target for target in written if isinstance(target, QArray)]
    for target in targets:
        writable("the output", target._tensor)
    stand_ins: dict[int, Array] = {}

    args, kwargs = [_plain(x, stand_ins) for x in args], {key: _plain(x, stand_ins) for key, x in kwargs.items()}
    before = [_plain(target, stand_ins).copy() for target in targets]
    result = tracing.timed(name, "numpy", "fallback", lambda: function(*args, **kwargs))
    for target, old in zip(targets, before):
        new = stand_ins[id(target)]
        changed = changes(new, old)
        if np.all(changed):
            target[...] = new
        else:
            target[changed] = new[changed]
    return _restored(result, targets, stand_ins)


def _plain(value: Any, stand_ins: dict[int, Array]) -> Any:
    if isinstance(value, QArray):
        if id(value) not in stand_ins:
            stand_ins[id(value)] = value.dequantize()
        return stand_ins[id(value)]
    if isinstance(value, (list, tuple, deque)) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    ):
        items = [_plain(item, stand_ins) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return tuple(items) if isinstance(value, tuple) else items
    return value


def _restored(value: Any, targets: list[QArray], stand_ins: dict[int, Array]) -> Any:
    if type(value) is tuple:
        return tuple([_restored(item, targets, stand_ins) for item in value])
    for target in targets:
        if value is stand_ins[id(target)]:
            return target
    for values in stand_ins.values() if type(value) is np.ndarray else ():
        if value is values or (value.base is not None and np.may_share_memory(value, values)):
            value.flags.writeable = False  # NumPy meant it as a view, and a write to it would be lost
    return value


def changes(new: Array, old: Array) -> Array:
    """Only these are rounded again: float32 cannot tell all int32 codes apart."""
    return (new != old) & ((new == new) | (old == old))
