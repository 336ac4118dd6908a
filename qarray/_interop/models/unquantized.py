"""TFLite's arithmetic on floats, plain integers and booleans. It runs in NumPy, in the order of LiteRT's own steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir.expr import F32, F64, I64
from ..runtimes.litert_elementary import elu, gelu
from ..runtimes.method import from_c
from . import float_products
from .operands import Operands

_LIMITS = {"relu": (0, None), "relu6": (0, 6)}


def clamped(x: Array, activation: Any) -> Array:
    return x if activation is None else np.clip(x, *_LIMITS.get(activation, activation))


def _each(
    function: Callable[..., Array], kinds: str = "f", count: int = 1, **names: Any
) -> Callable[[Operands], Array]:
    """An elementwise function of so many inputs, and then of the options named, which have those defaults."""

    def operator(given: Operands) -> Array:
        arrays = given.aligned(*(given.plain(i, kinds) for i in range(count)))
        return function(*arrays, *(given.option(name, default) for name, default in names.items()))

    return operator


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Operands], Array]:
    def checked(a: Array, b: Array) -> Array:
        if b.dtype.kind != "f" and not b.all():
            raise ValueError("it divides by zero")
        return function(a, b)

    return _each(checked, "fi", 2)


def _quotient(a: Array, b: Any) -> Array:
    """That of integers is rounded towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _floor_quotient(a: Array, b: Array) -> Array:
    return np.floor(a.astype(F64) / b).astype(F32) if a.dtype.kind == "f" else a // b


def _power(given: Operands) -> Array:
    """One whole exponent for all is taken by squaring."""
    a, b = given.aligned(given.plain(0, "fi"), given.plain(1, "fi"))
    if a.dtype.kind != "f":
        return a**b
    is_one = given.tensor(1).codes is not None and b.size == 1 and given.tensor(0).shape != given.tensor(1).shape
    if not is_one or b.item() < 1 or not b.item().is_integer():
        return from_c("powf", a, b)
    found = a
    for bit in f"{int(b.item()):b}"[1:]:
        found = found * found * a if bit == "1" else found * found
    return found


def _sigmoid(x: Array) -> Array:
    power = from_c("expf", np.where(x < -9, x, -x))
    return np.where(x < -9, power, np.where(x > 16.619047, F32.type(1), 1 / (1 + power)))


def _in_order(ufunc: np.ufunc, x: Array) -> Array:
    """Over the last axis, which is kept. NumPy's own reductions take floats in another order."""
    return ufunc.accumulate(x, -1)[..., -1:] if x.shape[-1] else ufunc.reduce(x, -1, keepdims=True)


def _reducing(function: Callable[[Array], Any], kinds: str = "fi") -> Callable[[Operands], Array]:
    def operator(given: Operands) -> Array:
        x, axes = given.plain(0, kinds), given.reduced_axes()
        rest = [n for axis, n in enumerate(x.shape) if axis not in axes]
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*rest, math.prod(x.shape[axis] for axis in axes))
        found = function(rows).reshape(rest)
        return np.expand_dims(found, axes) if given.option("keepDims") else found

    return operator


def _mean(x: Array) -> Array:
    return _quotient(_in_order(np.add, x if x.dtype.kind == "f" else x.astype(I64)), x.shape[-1])


def _softmax(x: Array, beta: float) -> Array:
    powers = from_c("expf", (x - x.max(-1, keepdims=True)) * beta)
    return powers / _in_order(np.add, powers)


def _log_softmax(x: Array) -> Array:
    below = x - x.max(-1, keepdims=True)
    return below - from_c("logf", _in_order(np.add, from_c("expf", below)))


def _cumsum(given: Operands) -> Array:
    x = given.plain(0, "fi")
    axis, step = given.axis(given.numbers(1)[0], x.ndim - 1), -1 if given.option("reverse") else 1
    sums = np.cumsum(np.moveaxis(x, axis, 0)[::step], 0, x.dtype)
    sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]]) if given.option("exclusive") else sums
    return np.moveaxis(sums[::step], 0, axis)


def _add_n(given: Operands) -> Array:
    return functools.reduce(np.add, [given.plain(i, "fi") for i in range(len(given.node.inputs))])


def _range(given: Operands) -> Array:
    first, stop, step = (given.constant(i).reshape(())[()] for i in range(3))
    if not step or not 0 <= (steps := (float(stop) - float(first)) / float(step)) < math.inf:
        raise ValueError(f"steps of {step} do not lead from {first} to {stop}")
    given.check_size("result", [count := math.ceil((stop - first) / step if step.dtype == F32 else steps)])
    return np.cumsum(np.where(np.arange(count), step, first), dtype=step.dtype)[None]


OPERATORS: dict[str, Callable[[Operands], Array]] = {
    **float_products.OPERATORS,
    "ADD": _each(np.add, "fi", 2),
    "SUB": _each(np.subtract, "fi", 2),
    "MUL": _each(np.multiply, "fiu", 2),
    "DIV": _dividing(_quotient),
    "FLOOR_DIV": _dividing(_floor_quotient),
    "FLOOR_MOD": _dividing(np.mod),
    "POW": _power,
    "SQUARED_DIFFERENCE": _each(lambda a, b: np.square(a - b), "fi", 2),
    "PRELU": _each(lambda x, slope: np.where(x >= 0, x, x * slope), "f", 2),
    "ADD_N": _add_n,
    "LOGICAL_AND": _each(np.logical_and, "b", 2),
    "LOGICAL_OR": _each(np.logical_or, "b", 2),
    "LOGICAL_NOT": _each(np.logical_not, "b"),
    "ABS": _each(np.abs, "fi"),
    "SIGN": _each(np.sign, "fi"),
    "FLOOR": _each(np.floor),
    "CEIL": _each(np.ceil),
    "ROUND": _each(np.rint),
    "SQUARE": _each(np.square),
    "SQRT": _each(np.sqrt),
    "RSQRT": _each(lambda x: 1 / np.sqrt(x)),
    **{name: _each(functools.partial(from_c, f"{name.lower()}f")) for name in ("EXP", "LOG", "SIN", "COS", "TANH")},
    "LOGISTIC": _each(_sigmoid),
    "GELU": _each(gelu, approximate=False),
    "ELU": _each(elu),
    "LEAKY_RELU": _each(lambda x, slope: np.where(x > 0, x, x * slope), alpha=1),
    "HARD_SWISH": _each(lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "RELU": _each(lambda x: clamped(x, "relu")),
    "RELU6": _each(lambda x: clamped(x, "relu6")),
    "RELU_N1_TO_1": _each(lambda x: clamped(x, (-1, 1))),
    "RELU_0_TO_1": _each(lambda x: clamped(x, (0, 1))),
    "SOFTMAX": _each(_softmax, beta=1),
    "LOG_SOFTMAX": _each(_log_softmax),
    "L2_NORMALIZATION": _each(lambda x: x / np.maximum(np.sqrt(_in_order(np.add, x * x)), 1e-6)),
    "MEAN": _reducing(_mean),
    "SUM": _reducing(functools.partial(_in_order, np.add)),
    "REDUCE_PROD": _reducing(functools.partial(_in_order, np.multiply)),
    "REDUCE_ANY": _reducing(lambda x: x.any(-1), "b"),
    "REDUCE_ALL": _reducing(lambda x: x.all(-1), "b"),
    "CUMSUM": _cumsum,
    "RANGE": _range,
}


def result(given: Operands, activation: Any = None) -> Array:
    """Overflow and NaN pass in silence, as they do in LiteRT."""
    with np.errstate(all="ignore"):
        return clamped(OPERATORS[given.node.operator](given), activation)
