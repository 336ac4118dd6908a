"""`__array_function__`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._ir import graph
from .._ir.writing import consistently
from . import QArray, calls, dask, fallback, recurring, scatters, tables
from .handlers import COMPILED, COUNTING, ON_DEVICE, PLANNED, REARRANGING, named, parameters_of

_WRITE_THEIR_FIRST = set(named("copyto put putmask place put_along_axis fill_diagonal"))


def dispatch(function: Any, types: Iterable[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_pure = function in PLANNED and _written(function, args, kwargs) is None
    if is_pure and (found := calls.shortened(function, args, kwargs, recurring.learn)) is not None:
        return found
    if not all(issubclass(kind, (QArray, np.ndarray)) for kind in types):
        return function(*args, **kwargs) if dask.register() else NotImplemented
    name = f"np.{function.__name__}"
    tables.check_allowed(function, name)
    handler = (
        ON_DEVICE.get(function)
        or REARRANGING.get(function)
        or (COMPILED if graph.active.get() else COUNTING).get(function)
    )
    if handler and (result := consistently(handler, args, kwargs)) is not NotImplemented:
        return result
    target = _written(function, args, kwargs)
    if scatters.attempt(name, function, args, kwargs, target):
        return None
    return fallback.run(name, function, args, kwargs, [target])


def _written(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The argument that the call changes, if any."""
    in_place = function is np.nan_to_num and not (args[1] if len(args) > 1 else kwargs.get("copy", True))
    if function in _WRITE_THEIR_FIRST or in_place:
        return args[0] if args else next((kwargs[name] for name in ("a", "arr", "dst", "x") if name in kwargs), None)
    position = _out_position(function)
    return args[position] if position is not None and position < len(args) else kwargs.get("out")


@functools.cache
def _out_position(function: Any) -> int | None:
    if not (parameters := parameters_of(function)):
        return 2 if function in (np.dot, np.concatenate) else None
    return next((i for i, p in enumerate(parameters) if p.name == "out" and p.kind is not p.KEYWORD_ONLY), None)
