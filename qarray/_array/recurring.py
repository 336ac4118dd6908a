"""Turns a call that keeps coming back into a shortcut, by running its handler on placeholders, as one graph."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._engine import owners, planning, shortcuts
from .._engine.parts import Delivery, Operands
from .._engine.tensor import Tensor
from .._ir import recording
from .._ir.recording import Untraceable
from . import Plain, QArray, Scalar, calls, wrap


def learn(key: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor]) -> Any:
    """The call's result, or None if its handler needs values or gives anything but arrays."""
    if not all(tensor.buffers[0].is_writable for tensor in tensors):
        return None
    work, operands = functools.partial(_handled, function, args, kwargs), Operands(tensors, must_be_writable=True)
    token = recording.recorder.set(None)
    try:
        with contextlib.suppress(Untraceable, Exception):  # an error that is the call's own comes again, eagerly
            found, parts, outcomes = planning.run(None, work, operands)
            shortcuts.keep(key, work, operands, parts, outcomes)
            return found
    finally:
        recording.recorder.reset(token)
    shortcuts.give_up(key)
    return None


def _handled(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *tensors: Tensor) -> Delivery:
    given, numbers = iter(tensors), calls.OPERANDS.get(function)
    args = [_stand_in(x, numbers, given) for x in args]
    found = function(*args, **{name: _stand_in(x, numbers, given) for name, x in kwargs.items()})
    container = type(found) if type(found) in (list, tuple) else None
    results = found if container else [found]
    if not results or not all(isinstance(x, QArray) for x in results) or any(x is y for x in results for y in args):
        raise Untraceable("a result that is no new array")
    return Delivery(tuple(x._tensor for x in results), tuple(map(_finish, results)), container)


def _stand_in(x: Any, numbers: tuple[type, ...] | None, given: Iterator[Tensor]) -> Any:
    """In the order of `calls.shortened`."""
    kind = calls.KINDS[type(x)]
    if kind == calls.SEQUENCE:
        return type(x)([_stand_in(item, numbers, given) for item in x])
    if kind == calls.NDARRAY or type(x) in (numbers or ()):
        return wrap(next(given), kind=Plain if kind == calls.NDARRAY else Scalar)
    if kind != calls.ARRAY:
        return x
    tensor = next(given)
    if tensor.buffers[0].owner is None:
        owner = owners.Owner(tensor)  # which the array keeps alive
        tensor.buffers[0].owner = weakref.ref(owner) if x.elastic else owners.FIXED
    return wrap(tensor)


def _finish(x: QArray) -> Callable[[Any], Any] | None:
    if isinstance(x, Plain):
        return None if x._held.codes.is_dense else np.ascontiguousarray if x.shape else None
    if x._version:
        raise Untraceable("an array that has been written")
    if x._held.format.is_float and x._held.buffers[0].is_writable:
        return wrap
    return _wrapping(x.elastic, x._held.buffers[0].is_writable)


@functools.cache
def _wrapping(elastic: bool, is_writable: bool) -> Callable[[Tensor], QArray]:
    def wrapped(tensor: Tensor) -> QArray:
        if not is_writable:
            tensor.buffers[0].is_writable = False
        return wrap(tensor, elastic)

    return wrap if elastic and is_writable else wrapped
