"""LiteRT's reference kernels: roots, quotients, logarithms, and the functions that it keeps in tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir import fixedpoint
from ..._ir.expr import F32, F64, I32, I64, Expr
from ..._ir.fixedpoint import INT32_MAX, INT32_MIN, split_multiplier
from .litert_functions import _distances, _fraction, _interpolated, _looked_up, _reciprocal, _scaled, _times, _top_bit
from .method import (
    Folder,
    Method,
    Side,
    Table,
    alike,
    by_table,
    from_c,
    half_away,
    require_grid,
    require_symmetric,
)

_multiplied = functools.partial(fixedpoint.multiply, rule="gemmlowp")
_ROOT_HALF = _fraction(math.sqrt(1 / 2))


def gelu(x: Array, is_approximate: Array | bool) -> Array:
    """Of float32, with its steps in LiteRT's order."""
    if is_approximate:
        return 0.5 * x * (1 + from_c("tanhf", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * from_c("erfcf", x * -math.sqrt(1 / 2))


def elu(x: Array) -> Array:
    return np.where(x < 0, from_c("expm1f", x), x)


def comparable(steps: Array, scale: Array, coarsest: Array | None = None) -> Array:
    """A comparison sees 8-bit values in 256ths, and int16 ones in 8,192ths of the `coarsest` operand's scale."""
    if coarsest is None:
        return _scaled(steps.astype(I64) << 8, scale)
    return _scaled(steps.astype(I64) << 14, scale.astype(F64) / coarsest / 2)


def _log(x: Array, out: Side) -> Array:
    return np.where(x > 0, from_c("logf", x), out.values[0])


def _rsqrt(x: Array, out: Side) -> Array:
    return np.where(x > 0, 1 / np.sqrt(x), out.values[-1])


def _tabulated(storages: str, function: Callable[..., Array]) -> list[Method]:
    """`function` takes float32 values, the result's `Side`, and any numbers."""

    def narrow(x: Side, out: Side, *numbers: Array) -> Array:
        with np.errstate(all="ignore"):
            return half_away(function(x.values, out, *numbers) * (1 / out.scale))

    def wide(x: Side, out: Side, *numbers: Array) -> tuple[Array]:
        require_symmetric(x, out)
        (low, high), gain = x.values[[0, -1]], F32.type(65536) / np.ptp(out.values)
        with np.errstate(all="ignore"):
            return (_interpolated(lambda t: function(t, out, *numbers), low, high, gain),)

    bytes_ = storages.replace("int16", "").strip()
    return [by_table(alike(bytes_, 1), "float32, ties away", narrow)] * bool(bytes_) + [
        Method("int16 int16", "An interpolated table", wide, lambda x, knots: _looked_up(knots, x), "knots", tables=1)
    ] * ("int16" in storages)


def _abs(x: Side, out: Side) -> Array:
    return _scaled(abs(x.steps), x.scale.astype(F64) / out.scale)


def _sqrt(x: Side, out: Side) -> Array:
    return np.trunc(np.sqrt(np.maximum(x.values, 0)) / out.scale)


def _inverse_root(n: Expr) -> tuple[Expr, Expr]:
    """As a multiplier and a right shift. The int64 is brought into 1/4..1, in Q3.28, for five of Newton's steps."""
    pairs = ((30 - _top_bit(e.at_least(n, 1))) >> 1) - 1
    within = (e.at_least(n, 1) << e.at_least(pairs * 2, 0)) >> e.at_least(pairs * -2, 0)
    half, x = ((within >> 1) + 1) >> 1, e.constant(1 << 28, I64)
    for _ in range(5):
        cube = e.at_most(_times(_times(x, x), x) << 6, INT32_MAX)
        x = (_times(x, 3 << 27) - _times(half, cube)) << 3
    multiplier = _times(x, _ROOT_HALF) << e.at_least(pairs - 11, 0)
    return e.select(n > 1, multiplier, INT32_MAX), e.at_least(11 - pairs, 0)


def _of_rsqrt(x: Side, out: Side) -> tuple[Array, Array]:
    return split_multiplier(1 / (np.sqrt(x.scale.astype(F64)) * out.scale))


def _narrow_rsqrt(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    inverse, more = _inverse_root(x.to(I64))
    root = _multiplied(e.constant(1, I64), inverse, more - 20)
    return e.select(x > 0, _multiplied(root, multiplier, shift + 20), INT32_MAX)


def _of_unit_rows(x: Side, out: Side) -> tuple[()]:
    require_grid(out, 1 / 128, out.storage.low + 128)
    return ()


def _unit_rows(early: int, x: Expr, fold: Folder) -> Expr:
    """Of the 7 bits of the result's fraction, so many are gained before the product, and the rest after it."""
    multiplier, shift = _inverse_root(fold(e.add, (x * x).to(I64)))
    return _multiplied(x * (1 << early), multiplier, shift - (7 - early))


def _of_quotient(a: Side, b: Side, out: Side) -> tuple[Array, Array]:
    return split_multiplier(a.scale / (b.scale.astype(F64) * out.scale))


def _quotient(a: Expr, b: Expr, multiplier: Expr, shift: Expr) -> Expr:
    """The dividend is shifted to fill 32 bits, and multiplied by the reciprocal of the divisor's size."""
    a, b = e.select(b < 0, -a, a).to(I64), e.at_least(abs(b), 1).to(I64)
    top, room = _top_bit(b), 31 - _top_bit(e.at_least(abs(a) * 2 - (a < 0).to(I64), 1))
    found = _times(a * (e.constant(1, I64) << room), _reciprocal(b << 30 - top))
    found, shift = _times(found, multiplier.to(I64)), shift.to(I64) + top + room
    return e.select(shift > 31, 0, fixedpoint.shift_half_away(found, shift & 31))


def _logarithm(total: Expr) -> Expr:
    """From Q12.19, at least 1, to Q5.26: a multiple of half of log 2, and a rational function about 2**-0.25."""
    top, lower, fourth = _top_bit(total), _top_bit(_times(total, _ROOT_HALF)), 2**0.25
    rest = e.at_most(e.at_most(_times(total << 30 - top, _ROOT_HALF) << 1, total << 30 - lower), INT32_MAX)
    power = e.at_least(top * 4 - 75, lower * 4 - 73) * (1 << 23)
    middle, gap = (rest + (_fraction(1 / fourth) + 1)) >> 1, (rest - _fraction(1 / fourth)) * 2
    square = _times(gap, gap)
    above = _times(gap, rest) + _times(_times(gap, square), _fraction(11 / 240 * fourth))
    factor = gap + _fraction(2 / fourth - fourth) + _times(square, _fraction(fourth / 20))
    below = _times(middle, factor) + _times(gap, _fraction(fourth / 4))
    ratio = _times(fixedpoint.shift_half_away(above, e.constant(6, I64)), _reciprocal((below + (1 << 31)) >> 1))
    return (_times(power, _fraction(math.log(2))) + ratio) * 2


def _of_log_softmax(x: Side, out: Side) -> tuple[Array, Array]:
    require_grid(out, 1 / 16, out.storage.high)
    exponents, powers = _distances(x, 1)
    return powers, np.where(exponents > 0, INT32_MIN, exponents).astype(I32)


def _log_softmax(x: Expr, fold: Folder, powers: Table, exponents: Table) -> Expr:
    below = fold(e.at_least, x) - x
    total = fold(e.add, (powers(below).to(I64) + (1 << 11)) >> 12)
    return fixedpoint.shift_half_away(exponents(below).to(I64) - _logarithm(total), e.constant(22, I64))


METHODS = {
    "abs": [by_table(alike("int8 int16", 1), "Multiplier, rounding twice", _abs)],
    "sqrt": [by_table(alike("int8 int16", 1), "float32, rounding down", _sqrt)],
    "rsqrt": [
        Method("int8 int8", "Fixed point", _of_rsqrt, _narrow_rsqrt, "multiplier shift"),
        *_tabulated("int16", _rsqrt),
    ],
    "exp": _tabulated("int8 int16", lambda x, out: from_c("expf", x)),
    "log": _tabulated("int8 int16", _log),
    "elu": _tabulated("int8", lambda x, out: elu(x)),
    "gelu": _tabulated("int8 uint8 int16", lambda x, out, is_approximate: gelu(x, is_approximate)),
    "divide": [Method(alike("int8 uint8 int16", 2), "Fixed point", _of_quotient, _quotient, "multiplier shift")],
    "l2_normalize": [
        Method(types, "Fixed point", _of_unit_rows, functools.partial(_unit_rows, early))
        for types, early in (("int8 int8", 0), ("uint8 uint8", 7))
    ],
    "log_softmax": [
        Method(alike("int8 uint8", 1), "Fixed point", _of_log_softmax, _log_softmax, "powers exponents", tables=2)
    ],
}
