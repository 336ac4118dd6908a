"""The tables of functions that qarray does itself, and what their handlers share."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._base import settings
from .._base.checks import Array
from .._formats.table import FLOAT32
from .._ir.recording import StandIn
from .._ir.writing import writes
from . import QArray, is_number

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

ON_DEVICE: dict[Any, Handler] = {}
REARRANGING: dict[Any, Handler] = {}
COUNTING: dict[Any, Handler] = {}  # these take only some formats, and finish on the host
COMPILED: dict[Any, Handler] = {}  # these make ndarrays, and so need a kernel only inside a compiled function
PLANNED: set[Any] = set()  # those for which a whole eager call may become one graph
_TYPES = ("out", "dtype")


def named(names: str) -> list[Any]:
    """NumPy's functions of those dotted names, less any that this version lacks."""
    found = []
    for name in names.split():
        *modules, last = name.split(".")
        found.append(vars(functools.reduce(getattr, modules, np)).get(last))
    return [function for function in found if function is not None]


def handles(table: dict[Any, Handler], names: str, passes: str = "") -> Callable[[H], H]:
    """`passes` names the arguments that the handler understands among its `*args` and `**kwargs`."""

    def register(handler: H) -> H:
        table.update({function: guarded(function, handler, passes) for function in named(names)})
        PLANNED.update(named(names) * (table is ON_DEVICE or table is REARRANGING))
        return handler

    return register


def handles_each(table: dict[Any, Handler], names: str, passes: str = "") -> Callable[[H], H]:
    """For a handler that takes NumPy's own function as its first argument."""

    def register(handler: H) -> H:
        for function in named(names):
            table[function] = guarded(function, functools.partial(handler, function), passes)
        PLANNED.update(named(names) * (table is ON_DEVICE or table is REARRANGING))
        return handler

    return register


def guarded(function: Any, handler: Handler, passes: str) -> Handler:
    """Leaves a call to NumPy if it has an argument that the handler does not name, such as one that NumPy added.

    Where the call names its result's type, nothing on the way is rounded to less than float32.
    """

    @functools.cache
    def limits() -> tuple[set[str], float]:
        own = inspect.signature(handler).parameters.values()
        known = {p.name for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} | {*passes.split()}
        if not any(p.kind is p.VAR_POSITIONAL for p in own):
            return known, sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in own)
        theirs = enumerate(parameters_of(function))
        unknown = (i for i, p in theirs if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in known)
        return known, next(unknown, math.inf)

    @functools.cache
    def types() -> list[tuple[int, str]]:
        own = enumerate(inspect.signature(handler).parameters.values())
        return [(i if p.kind is not p.KEYWORD_ONLY else sys.maxsize, p.name) for i, p in own if p.name in _TYPES]

    def call(*args: Any, **kwargs: Any) -> Any:
        known, most = limits()
        if len(args) > most or not known.issuperset(kwargs):
            return NotImplemented
        for i, name in types():
            if (args[i] if i < len(args) else kwargs.get(name)) is not None:
                with settings.overriding({"result": FLOAT32}):
                    return handler(*args, **kwargs)
        return handler(*args, **kwargs)

    return call


def parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # before NumPy 2.4, functions written in C have no signature
        return []


def stand_in(x: Any) -> Any:
    """For a QArray, an ndarray of that shape with no memory behind it, on which NumPy can check arguments."""
    return _empty(x.dtype, x.shape) if isinstance(x, QArray) else x


@functools.lru_cache(maxsize=256)
def _empty(dtype: Any, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)


def all_quantized(*arrays: Any) -> bool:
    """Inside a compiled function, its ndarrays count too."""
    return all(isinstance(x, QArray) for x in arrays)


def holds_nan(*arrays: Any) -> bool:
    return any(isinstance(x, QArray) and x._tensor.format.keeps_nan for x in arrays)


def is_real(value: Any) -> bool:
    """Subclasses of ndarray, such as masked arrays, are left to NumPy, which keeps their behaviour."""
    if isinstance(value, (QArray, StandIn)) or (is_number(value) and not isinstance(value, np.longdouble)):
        return True
    if type(value) not in (np.ndarray, np.memmap, list, tuple):
        return False
    array: Array = np.asarray(value)
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8


def is_float32(dtype: Any) -> bool:
    return dtype is None or np.dtype(dtype) == np.float32


def into(out: Any, result: Any) -> Any:
    if out is None or result is NotImplemented:
        return result
    if np.shape(out) != np.shape(result):
        raise ValueError(f"out must have the result's shape {np.shape(result)}; got {np.shape(out)}")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        return NotImplemented  # whether that is allowed depends on the function
    writes.mark()
    np.copyto(out, result)
    return out
