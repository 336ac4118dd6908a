"""The one expression type. Every elementwise formula is written once with it, and run by every backend.

An expression computes in five types: bool, int32, int64, float32 and float64. Narrower inputs are widened as
they are loaded, and outputs wrap as they are stored. Equal expressions are the same object, so they hash fast.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .elements import DType as DType
from .elements import on_host

BOOL, I32, I64, F32, F64 = (np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64"))


@dataclass(frozen=True, eq=False)
class Op:
    """One scalar operation, as NumPy computes it and as OpenCL C does.

    In `c`, `{0}`, `{1}`... are the arguments, `{T}` is the result's scalar type.
    The capitalised macros are those of `vector.cl`, `library.cl`, `elementary.cl` and `division.cl` in `cl/codegen`.
    """

    name: str
    numpy: Callable[..., Any]
    c: str
    result: DType | None = None  # None: the arguments' type
    c_by_one_number: str | None = None  # used instead where the last argument is the same in every lane
    built_in: str | None = None  # the function of the driver's library that it calls

    def __call__(self, *args: Expr | float) -> Expr:
        dtype = next(arg.dtype for arg in args if isinstance(arg, Expr))
        return _node(self, tuple(_typed(arg, dtype) for arg in args), dtype if self.result is None else self.result)


@dataclass(frozen=True, eq=False)
class Expr:
    """An operation on other expressions, or a leaf: a named input or a constant."""

    op: Op | None
    args: tuple[Expr, ...]
    dtype: DType
    name: str | None = None
    value: Any = None

    def __add__(self, other: Expr | float) -> Expr:
        return add(self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return subtract(self, other)

    def __rsub__(self, other: float) -> Expr:
        return subtract(other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return multiply(self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return divide(self, other)

    def __neg__(self) -> Expr:
        return negative(self)

    def __abs__(self) -> Expr:
        return absolute(self)

    def __invert__(self) -> Expr:
        return invert(self)

    def __and__(self, other: Expr | int) -> Expr:
        return bitwise_and(self, other)

    def __or__(self, other: Expr | int) -> Expr:
        return bitwise_or(self, other)

    def __lshift__(self, other: Expr | int) -> Expr:
        return left_shift(self, other)

    def __rshift__(self, other: Expr | int) -> Expr:
        return right_shift(self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return less(self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return less(other, self)

    def to(self, dtype: DType) -> Expr:
        """Converted as C converts: floats truncate (and must be in range), integers wrap."""
        if dtype == self.dtype:
            return self
        if self.dtype == BOOL:
            return select(self, constant(1, dtype), 0)
        return not_equal(self, 0) if dtype == BOOL else CASTS[dtype](self)


_interned: dict[tuple[Any, ...], Expr] = {}


def _node(op: Op | None, args: tuple[Expr, ...], dtype: DType, name: str | None = None, value: Any = None) -> Expr:
    key = (op, args, dtype, name, None if value is None else value.tobytes())
    return _interned.get(key) or _interned.setdefault(key, Expr(op, args, dtype, name, value))


def _typed(arg: Expr | float, dtype: DType) -> Expr:
    if not isinstance(arg, Expr):
        return constant(arg, dtype)
    if arg.dtype != dtype:
        raise TypeError(f"an expression mixes {arg.dtype} and {dtype}")
    return arg


@functools.cache
def computed_dtype(dtype: DType) -> DType:
    """The type that elements of `dtype` are computed in."""
    dtype = on_host(dtype)
    if dtype.kind == "b" or dtype.itemsize == 8:
        return dtype
    return F32 if dtype.kind == "f" else I32


@functools.cache
def variable(name: str, dtype: DType) -> Expr:
    return _node(None, (), computed_dtype(dtype), name=name)


def constant(value: float, dtype: DType) -> Expr:
    """A number that is part of a formula. Users' numbers are variables, so that they compile nothing."""
    return _node(None, (), dtype, value=dtype.type(value))


def lookup(name: str, dtype: DType, position: Expr, count: int | None = None) -> Expr:
    """The element that lies `position` elements after the 0-d view `name` in its buffer.

    With a `count`, the table has that many float32 elements, a power of two up to 256, and positions are int32.
    """
    return _node(LOOKUP, (position,), computed_dtype(dtype), name, count and np.int32(count))


def placed(value: Expr, position: Expr, condition: Expr) -> Expr:
    """As a kernel's only expression: `value`, stored where the condition holds, so far after the output's start.

    The output has whole bytes, and strides of 0. Elements that are stored in one place must be equal.
    """
    return _node(PLACED, (value, position.to(I64), condition), value.dtype)


def shifted(value: Expr, distance: Expr) -> Expr:
    """As a kernel's only expression: `value`, stored `distance` whole-byte elements further on in the output's buffer.

    The distance is an int64 number on the host.
    """
    return _node(SHIFTED, (value, distance), value.dtype)


def select(condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    dtype = next(arg.dtype for arg in (yes, no) if isinstance(arg, Expr))
    return _node(_SELECT, (_typed(condition, BOOL), _typed(yes, dtype), _typed(no, dtype)), dtype)


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return at_most(at_least(x, low), high)


@functools.cache
def ordered(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Every node under `roots` once, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return tuple(seen)


@functools.cache
def names(roots: tuple[Expr, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for node in ordered(roots) if node.name is not None))


@functools.cache
def tables(roots: tuple[Expr, ...]) -> frozenset[str | None]:
    return frozenset(node.name for node in ordered(roots) if node.op is LOOKUP)


def substituted(roots: tuple[Expr, ...], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    new = dict(replacements)
    for node in ordered(roots):
        if node not in new:
            new[node] = _node(node.op, tuple(new[arg] for arg in node.args), node.dtype, node.name, node.value)
    return tuple(new[root] for root in roots)


@functools.lru_cache(maxsize=4096)
def renamed(roots: tuple[Expr, ...], new_names: tuple[str, ...]) -> tuple[Expr, ...]:
    """With those in the place of `names(roots)`."""
    name, new = dict(zip(names(roots), new_names)), dict[Expr, Expr]()
    for node in ordered(roots):
        args = tuple([new[arg] for arg in node.args])
        new[node] = _node(node.op, args, node.dtype, node.name and name[node.name], node.value)
    return tuple(new[root] for root in roots)


# Those that `cl/codegen/elementary.cl` has.
_ELEMENTARY = "exp exp2 expm1 log log2 log10 log1p pow cbrt sin cos tan sinh cosh tanh atan atan2 atanh"


@functools.cache
def library(ufunc: np.ufunc, c_name: str) -> Op:
    macro = "OWN" if c_name in _ELEMENTARY.split() else "CALL"
    call = f"{macro}({{T}}, {c_name}, {{0}})" if ufunc.nin == 1 else f"{macro}_2({{T}}, {c_name}, {{0}}, {{1}})"
    return Op(ufunc.__name__, ufunc, call, built_in=c_name)


@functools.cache
def picking(table: bytes) -> Op:
    """The float32 of those that an index picks. There are a power of two of them."""
    values = np.frombuffer(table, F32)

    def text(part: Any) -> str:
        if (half := len(part) // 2) > 8:
            return f"(({{0}} & {half}) != 0 ? {text(part[half:])} : {text(part[:half])})"
        return f"picked({listed(part)}, {{0}})"

    return Op("picking", functools.partial(np.take, values, mode="wrap"), text(values), F32)


def listed(values: Any) -> str:
    """Up to 16 floats as a vector of OpenCL C, repeated to fill it."""
    return f"(float16)({', '.join(f'{float(x).hex()}f' for x in np.resize(values, 16))})"


def _cast(dtype: DType) -> Op:
    return Op(f"to_{dtype}", operator.methodcaller("astype", dtype), "CONVERT({T}, {0})", dtype)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """float64 holds the product. An inexact sum takes its odd neighbour, which then rounds as the exact one would."""
    product, addend = np.multiply(a, b, dtype=F64), np.asarray(c, F64)
    total = np.asarray(product + addend)
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    is_moved = (abs(lost) > 0) & (total.view(I64) & 1 == 0)
    return np.where(is_moved, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(F32)[()]


def _nan_to_zero(x: Any) -> Any:
    is_nan = x != x
    return np.where(is_nan, x.dtype.type(0), x)[()] if np.count_nonzero(is_nan) else x


def _comparison(ufunc: np.ufunc, symbol: str) -> Op:
    return Op(ufunc.__name__, ufunc, f"CONVERT(int, {{0}} {symbol} {{1}})", BOOL)


CASTS = {dtype: _cast(dtype) for dtype in (I32, I64, F32, F64)}
LOOKUP = Op("lookup", np.take, "")
SHIFTED = Op("shifted", lambda value, _: value, "{0}")
PLACED = Op("placed", lambda value, *_: value, "{0}")
_SELECT = Op("select", np.where, "SELECT({T}, {0}, {1}, {2})")

add = Op("add", np.add, "{0} + {1}")
subtract = Op("subtract", np.subtract, "{0} - {1}")
multiply = Op("multiply", np.multiply, "{0} * {1}")
divide = Op("divide", np.divide, "DIVIDE_{T}({0}, {1})")
quotient = Op("quotient", np.floor_divide, "{0} / {1}")  # of integers, the first not negative and the second positive
negative = Op("negative", np.negative, "-{0}")
positive = Op("positive", np.positive, "{0}")
absolute = Op("absolute", np.absolute, "ABS_{T}({0})")
maximum = Op("maximum", np.maximum, "MAXIMA_{T}({0}, {1})")
minimum = Op("minimum", np.minimum, "(({0} < {1}) | ({0} != {0})) ? {0} : {1}")
sqrt = Op("sqrt", np.sqrt, "SQRT_{T}({0})")
fma = Op("fma", _fma, "FMA({0}, {1}, {2})")  # float32 `a * b + c`, rounded once
exp = library(np.exp, "exp")

# Cheaper than maximum and minimum: the bound must not be NaN, and a NaN first argument gives the bound.
at_least = Op("at_least", np.fmax, "AT_LEAST({T}, {0}, {1})")
at_most = Op("at_most", np.fmin, "AT_MOST({T}, {0}, {1})")
# float32 to the nearest int32, ties to even. The argument must be in range.
nearest = Op("nearest", lambda x: np.rint(x).astype(I32), "NEAREST({0})", I32)
# Need be right only where the quotient lies between 2**-20 and 2**20 in size, and otherwise on the same side of that.
small_divide = Op("small_divide", np.divide, "DIVIDE_{T}({0}, {1})", c_by_one_number="SMALL_DIVIDE({0}, {1})")
nan_to_zero = Op("nan_to_zero", _nan_to_zero, "{0} == {0} ? {0} : SPLAT({T}, 0)")
bits_of = Op("bits_of", lambda x: x.view(I32), "AS(int, {0})", I32)
from_bits = Op("from_bits", lambda x: x.view(F32), "AS(float, {0})", F32)

invert = Op("invert", np.invert, "~{0}")
bitwise_and = Op("bitwise_and", np.bitwise_and, "{0} & {1}")
bitwise_or = Op("bitwise_or", np.bitwise_or, "{0} | {1}")
bitwise_xor = Op("bitwise_xor", np.bitwise_xor, "{0} ^ {1}")
left_shift = Op("left_shift", np.left_shift, "{0} << {1}")
right_shift = Op("right_shift", np.right_shift, "{0} >> {1}")

less = _comparison(np.less, "<")
equal = _comparison(np.equal, "==")
not_equal = _comparison(np.not_equal, "!=")
