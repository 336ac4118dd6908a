"""The elementwise operations, one record each. Dispatch, `fuse`, both backends, the docs and the tests read them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.checks import Array
from . import expr as e
from .evaluation import evaluate
from .expr import Expr, Op


@dataclass(frozen=True, eq=False)
class Operation:
    """`formula` takes float expressions, except that the first `conditions` of them are truth values.

    One that `picks` always gives one of its other arguments, so it can work on codes. One that is not `basic` is a
    library function, whose last bits differ among devices; for 8-bit codes NumPy's values come from a table.
    """

    name: str
    formula: Callable[..., Expr]
    conditions: int = 0
    picks: bool = False
    basic: bool = True

    def in_numpy(self, *args: Array) -> Array:
        """By the ufunc of that name, if there is one."""
        if hasattr(np, self.name):
            return getattr(np, self.name)(*args)
        variables = [e.variable(f"x{i}", x.dtype) for i, x in enumerate(args)]
        return evaluate((self.formula(*variables),), {f"x{i}": x for i, x in enumerate(args)})[0]


_floor, _fmod = e.library(np.floor, "floor"), Op("fmod", np.fmod, "FMOD({T}, {0}, {1})", built_in="fmod")
_copysign = e.library(np.copysign, "copysign")
_exp2, _log1p = e.library(np.exp2, "exp2"), e.library(np.log1p, "log1p")


def _is_nan(x: Expr) -> Expr:
    return e.not_equal(x, x)


def _at_most(x: Expr, y: Expr) -> Expr:
    return (x < y) | e.equal(x, y)


def _sign(x: Expr) -> Expr:
    return e.select(x > 0, 1, e.select(x < 0, -1, abs(x)))


def _crosses(rest: Expr, y: Expr) -> Expr:
    """Whether C's remainder has the wrong sign for Python's."""
    return e.not_equal(rest, 0) & e.bitwise_xor(rest < 0, y < 0)


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = _fmod(x, y)
    return e.select(_crosses(rest, y), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    rest = _fmod(x, y)
    nearly_whole = (x - rest) / y - _crosses(rest, y).to(x.dtype)
    whole = _floor(nearly_whole)
    return e.select(e.equal(y, 0), x / y, whole + (nearly_whole - whole > 0.5).to(x.dtype))


def _log_add(exp: Op, unit: float) -> Callable[[Expr, Expr], Expr]:
    return lambda x, y: e.maximum(x, y) + _log1p(exp(e.select(e.equal(x, y), 0, -abs(x - y)))) * unit


_BASIC: dict[np.ufunc, Callable[..., Expr]] = {
    np.add: e.add,
    np.subtract: e.subtract,
    np.multiply: e.multiply,
    np.divide: e.divide,
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.fmod: _fmod,
    np.negative: e.negative,
    np.positive: e.positive,
    np.conjugate: e.positive,
    np.absolute: e.absolute,
    np.fabs: e.absolute,
    np.square: lambda x: x * x,
    np.sqrt: e.sqrt,
    np.reciprocal: lambda x: e.divide(1, x),
    np.sign: _sign,
    np.copysign: _copysign,
    np.heaviside: lambda x, y: e.select(e.equal(x, 0), y, e.maximum(_sign(x), 0)),
    np.floor: _floor,
    np.ceil: e.library(np.ceil, "ceil"),
    np.trunc: e.library(np.trunc, "trunc"),
    np.rint: e.library(np.rint, "rint"),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * np.deg2rad(x.dtype.type(1))),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * np.rad2deg(x.dtype.type(1))),
    np.less: e.less,
    np.greater: lambda x, y: y < x,
    np.less_equal: _at_most,
    np.greater_equal: lambda x, y: _at_most(y, x),
    np.equal: e.equal,
    np.not_equal: e.not_equal,
    np.isnan: _is_nan,
    np.isinf: lambda x: e.equal(abs(x), math.inf),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.signbit: lambda x: _copysign(1, x) < 0,
}
_PICKING: dict[np.ufunc, Callable[..., Expr]] = {
    np.maximum: e.maximum,
    np.minimum: e.minimum,
    np.fmax: lambda x, y: e.select(_is_nan(y), x, e.at_least(x, y)),
    np.fmin: lambda x, y: e.select(_is_nan(y), x, e.at_most(x, y)),
}
_LOGICAL: dict[np.ufunc, Callable[..., Expr]] = {
    np.logical_and: e.bitwise_and,
    np.logical_or: e.bitwise_or,
    np.logical_xor: e.bitwise_xor,
    np.logical_not: e.invert,
}
_SAME_IN_C = "exp exp2 expm1 log log2 log10 log1p cbrt hypot sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"
_LIBRARY: dict[np.ufunc, Callable[..., Expr]] = {
    **{getattr(np, name): e.library(getattr(np, name), name) for name in _SAME_IN_C.split()},
    **{getattr(np, f"arc{name}"): e.library(getattr(np, f"arc{name}"), f"a{name}") for name in _INVERSES.split()},
    np.power: e.library(np.power, "pow"),
    np.logaddexp: _log_add(e.exp, 1),
    np.logaddexp2: _log_add(_exp2, 1 / math.log(2)),
}

UFUNCS: dict[Any, Operation] = {
    **{ufunc: Operation(ufunc.__name__, formula) for ufunc, formula in _BASIC.items()},
    **{ufunc: Operation(ufunc.__name__, formula, picks=True) for ufunc, formula in _PICKING.items()},
    **{ufunc: Operation(ufunc.__name__, formula, conditions=ufunc.nin) for ufunc, formula in _LOGICAL.items()},
    **{ufunc: Operation(ufunc.__name__, formula, basic=False) for ufunc, formula in _LIBRARY.items()},
}
SQUARED_DIFFERENCE = Operation("squared_difference", lambda x, y: (x - y) * (x - y))
PRELU = Operation("prelu", lambda x, y: e.select(x > 0, x, y * x))
CLIP = Operation("clip", lambda x, low, high: e.minimum(e.maximum(x, low), high), picks=True)
WHERE = Operation("where", e.select, conditions=1, picks=True)
# To decimals, and to tens or more. Each takes that power of ten.
_rint = UFUNCS[np.rint].formula
ROUND_TO = (
    Operation("round", lambda x, ten: _rint(x * ten) / ten),
    Operation("round", lambda x, ten: _rint(x / ten) * ten),
)

# NumPy gives these powers exactly, and so must a device whose `pow` does not.
_POWERS = {2: np.square, 0.5: np.sqrt, 1: np.positive, -1: np.reciprocal}


def for_ufunc(ufunc: Any, inputs: tuple[Any, ...]) -> tuple[Operation, tuple[Any, ...]]:
    if ufunc is np.power and type(inputs[1]) in (int, float) and inputs[1] in _POWERS:
        return UFUNCS[_POWERS[inputs[1]]], inputs[:1]
    return UFUNCS[ufunc], inputs


@functools.cache
def clamped(operation: Operation) -> Operation:
    """With two more arguments, which bound its result."""
    return Operation(operation.name, lambda x, y, low, high: CLIP.formula(operation.formula(x, y), low, high))


def for_clip(x: Any, low: Any, high: Any) -> tuple[Operation, tuple[Any, ...]]:
    """A bound may be None."""
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return (UFUNCS[np.positive], (x,)) if bound is None else (UFUNCS[ufunc], (x, bound))
    return CLIP, (x, low, high)
