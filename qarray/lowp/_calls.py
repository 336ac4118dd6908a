"""Each function checks its arguments and returns a `Call`. Calling the function runs that; `validate` looks at it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from .._array import QArray
from .._base import checks
from .._base.checks import Shape
from .._engine.tensor import Tensor
from .._ir.expr import DType
from .._ir.view import View

P = ParamSpec("P")


class Call(NamedTuple):
    shape: Shape
    dtype: DType
    run: Callable[[], Any]


_CHECKERS: dict[Callable[..., Any], Callable[..., Call]] = {}


def validated(checker: Callable[P, Call]) -> Callable[P, Any]:
    @functools.wraps(checker)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        return checker(*args, **kwargs).run()

    call.__signature__ = inspect.signature(checker).replace(return_annotation="Any")  # type: ignore[attr-defined]
    _CHECKERS[call] = checker
    return call


def validate(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Shape, DType]:
    """Gives the ``(shape, dtype)`` that a call would return, or raises what the call would. Nothing runs.

    Parameters
    ----------
    function
        A function of `qarray.lowp`.
    *args, **kwargs
        Its arguments. No array is read, so any object with ``shape`` and ``dtype`` may stand for one.

    Examples
    --------
    >>> qa.lowp.validate(qa.lowp.im2col, np.empty((8, 3, 32, 32), np.float32), 3, padding=1)
    ((8, 1024, 27), dtype('float32'))
    """
    if not callable(function) or function not in _CHECKERS:
        names = ", ".join(sorted(known.__name__ for known in _CHECKERS))
        raise TypeError(f"function must be one of qarray.lowp's {names}; got {function!r}")
    checked = _CHECKERS[function](*args, **kwargs)
    return checked.shape, checked.dtype


class Argument(NamedTuple):
    """An array argument, of which only the shape and type are known until the call runs."""

    name: str
    value: Any
    shape: Shape
    dtype: DType

    @property
    def quantized(self) -> bool:
        return isinstance(self.value, QArray)

    def operand(self) -> Tensor:
        return self.value._tensor if self.quantized else Tensor.plain(self.view())

    def view(self) -> View:
        return View.borrow(np.asarray(self.value))

    def __str__(self) -> str:
        return f"{self.name} of shape {self.shape} and type {'QArray' if self.quantized else self.dtype}"


def argument(name: str, value: Any, types: Collection[str], ranks: Collection[int] = ()) -> Argument:
    """`types` may include "QArray". A list takes the first of them that is of its kind, if it can."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        value = checks.real_array(name, value)
        kinds = "f" if value.dtype.kind == "f" else "iuf"
        fitting = next((np.dtype(kind) for kind in types if kind != "QArray" and np.dtype(kind).kind in kinds), None)
        if fitting is not None and fitting.kind != "f":
            checks.integer_array(name, value, np.iinfo(fitting).min, np.iinfo(fitting).max, fitting.name)
        value = value if fitting is None else value.astype(fitting)
    found = Argument(name, value, tuple(value.shape), np.dtype(value.dtype).newbyteorder("="))
    if ("QArray" if found.quantized else found.dtype.name) not in types:
        raise TypeError(f"{name} must be {' or '.join(types)}; got {found}")
    if ranks and len(found.shape) not in ranks:
        raise ValueError(f"{name} must have {' or '.join(map(str, ranks))} axes; got {found}")
    return found
