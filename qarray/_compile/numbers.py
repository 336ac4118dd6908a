"""Numbers that are known only at run time. The host works them out at each call, with Python's own arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._array import is_number
from .._ir import recording
from .._ir.recording import StandIn, Untraceable


class Linear(NamedTuple):
    """An integer as a sum of multiples of others, by their places among the scalars, and a constant."""

    terms: frozenset[tuple[int, int]]
    constant: int

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for place, factor in other.terms:
            terms[place] = terms.get(place, 0) + times * factor
        return Linear(frozenset(x for x in terms.items() if x[1]), self.constant + times * other.constant)


_ZERO = Linear(frozenset(), 0)


def linear(x: Any) -> Linear:
    return x._linear if type(x) is Number else Linear(frozenset(), operator.index(x))


class SymbolicScalars:
    """The arguments that are numbers, then each number made from them. `values` are those of the call being traced."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.values = list(given)
        self.arguments = [Number(self, i) for i in range(len(given))]
        self._steps: list[tuple[Callable[..., Any], list[tuple[int, Any]]]] = []
        self._made: dict[Any, Number] = {}

    def apply(self, function: Callable[..., Any], *args: Any) -> Number:
        taken = [(x._place, None) if type(x) is Number else (-1, x) for x in args]
        key = (function, *[(place, type(x), repr(x)) for place, x in taken])
        if key not in self._made:
            value = function(*[x if place < 0 else self.values[place] for place, x in taken])
            if not is_number(value):
                raise Untraceable(f"a number of type {type(value).__name__}")
            self._steps.append((function, taken))
            self.values.append(value)
            self._made[key] = Number(self, len(self.values) - 1, _linear_form(function, args, value))
        return self._made[key]

    def length(self, start: Any, stop: Any) -> Number:
        """`stop - start`, as the same object however it was written."""
        form = linear(stop).plus(linear(start), -1)
        return self._made.setdefault(form, self.apply(_difference, stop, start))

    def evaluated(self, given: Sequence[Any]) -> list[Any]:
        values = list(given)
        for function, taken in self._steps:
            values.append(function(*[x if place < 0 else values[place] for place, x in taken]))
        return values


def _difference(a: Any, b: Any) -> int:
    return int(a) - int(b)


def _linear_form(function: Any, args: Sequence[Any], value: Any) -> Linear | None:
    if not isinstance(value, (int, np.integer)) or any(isinstance(x, (bool, np.bool_)) for x in args):
        return None
    if function in (operator.add, operator.sub, _difference):
        return linear(args[0]).plus(linear(args[1]), 1 if function is operator.add else -1)
    if function is operator.mul and (factors := [x for x in args if type(x) is not Number]):
        return _ZERO.plus(linear(next(x for x in args if type(x) is Number)), int(factors[0]))
    return None


class Number(StandIn):
    """Stands for a Python float or a NumPy scalar, and passes for one in `isinstance`."""

    __slots__ = ("_linear", "_place", "_scalars")
    __array_priority__ = 0.5
    shape, ndim, size = (), 0, 1

    def __init__(self, scalars: SymbolicScalars, place: int, form: Linear | None = None) -> None:
        self._scalars, self._place, self._linear = scalars, place, form or Linear(frozenset({(place, 1)}), 0)

    @property
    def _value(self) -> Any:
        return self._scalars.values[self._place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @property
    def dtype(self) -> Any:
        return self._value.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(map(_is_on_host, inputs)):
            return self._scalars.apply(ufunc, *inputs)
        return _recorder().ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _recorder()(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        if name == "astype":
            return lambda dtype: self._scalars.apply(np.dtype(dtype).type, self)
        raise Untraceable(f"the attribute .{name} of a run-time number")

    def __bool__(self) -> NoReturn:
        raise Untraceable("a branch on a run-time number")

    def __index__(self) -> NoReturn:
        raise Untraceable("a run-time number as a Python int; pass an int, which is part of the signature")

    def __float__(self) -> NoReturn:
        raise Untraceable("float() of a run-time number, as in the math module (use NumPy's function)")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise Untraceable("a run-time number in an ndarray")

    def __repr__(self) -> str:
        return f"<traced {type(self._value).__name__}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("the value of a run-time number")

    __int__ = __index__
    __str__ = __format__ = __hash__ = __round__ = _refuse


def _is_on_host(x: Any) -> bool:
    return type(x) is Number or (not isinstance(x, StandIn) and is_number(x))


def _recorder() -> Any:
    return recording.recorder.get()


def _binary(function: Callable[..., Any], reflected: bool, ufunc: np.ufunc) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        args = (other, self) if reflected else (self, other)
        if _is_on_host(other):
            return self._scalars.apply(function, *args)
        if hasattr(other, "__array_ufunc__"):
            return ufunc(*args)
        if isinstance(other, (list, tuple)):
            raise Untraceable(f"a run-time number with a {type(other).__name__}")
        return NotImplemented

    return method


def _unary(function: Callable[..., Any]) -> Callable[[Number], Number]:
    return lambda self: self._scalars.apply(function, self)


_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_ORDER = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
for _name, _ufunc in (_ARITHMETIC | _ORDER).items():
    for _side in ("", "r")[: 1 + (_name in _ARITHMETIC)]:
        setattr(
            Number, f"__{_side}{_name}__", _binary(getattr(operator, f"__{_name}__"), bool(_side), getattr(np, _ufunc))
        )
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))
