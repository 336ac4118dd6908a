"""LiteRT's reference kernels: activations and softmax. A number in Qm.n has m whole bits, and n of fraction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir import fixedpoint
from ..._ir.expr import F32, F64, I32, I64, Expr
from ..._ir.fixedpoint import INT32_MAX, split_multiplier
from .method import Folder, Method, Side, Table, alike, by_table, from_c, half_away, require, require_symmetric

_LOW, _HIGH = -(2**15), 2**15 - 1


def shortened(multiplier: Array) -> Array:
    """Its top 16 bits, rounded."""
    return np.minimum((multiplier.astype(I64) + (1 << 15)) >> 16, _HIGH)


def _times(a: Any, b: Any, bits: int = 31) -> Any:
    """The product of int64 arrays or expressions, one of them with so many bits of fraction. Ties go up."""
    return (a * b + (1 << bits - 1)) >> bits


def _halved(x: Array, times: int) -> Array:
    """Ties go away from zero."""
    return (x + (1 << times - 1) - (x < 0)) >> times if times else x


def _scaled(x: Array, ratio: Array) -> Array:
    multiplier, shift = map(int, split_multiplier(ratio))
    require(shift > -16, "a finer input, or a coarser result")
    return _halved(_times(x << max(-shift, 0), multiplier), max(shift, 0))


def _fraction(value: float, bits: int = 31) -> int:
    return round(value * 2**bits)


def _leaky_relu(x: Side, out: Side, slope: Array) -> Array:
    require_symmetric(*[x, out] * (x.storage.bits == 16))
    below = _scaled(x.steps, abs(x.scale.astype(F64) * slope / out.scale)) * (-1 if slope < 0 else 1)
    return np.where(x.steps < 0, below, _scaled(x.steps, x.scale.astype(F64) / out.scale))


def _relu(x: Side, out: Side) -> Array:
    """The activation does the rest."""
    return _scaled(x.steps, x.scale.astype(F64) / out.scale)


def _hardswish(x: Side, out: Side) -> Array:
    """In 16 bits: the input times a gate, which runs from -1 at -3 to 1 at 3."""
    fine, fine_scale = x.steps << 7, x.scale / F32.type(128)
    multiplier, shift = split_multiplier(fine_scale / out.scale)
    require(shift >= 0, "a result whose scale is above 1/128 of the input's")
    gate_multiplier, gate_shift = split_multiplier(fine_scale / F32.type(3 / 32768))
    gate = np.clip(fine << max(-int(gate_shift) - 1, 0), _LOW, _HIGH)
    gate = _times(gate, shortened(gate_multiplier), 15)
    gate = np.clip(gate << 1, _LOW, _HIGH) if gate_shift < 0 else _halved(gate, int(gate_shift))
    require(max(shift, gate_shift) < 16, "scales nearer to each other, and to 1")
    product = ((gate - _LOW) >> 1) * _times(fine, shortened(multiplier), 15)
    return _halved(np.sign(product) * (abs(product) >> 15), int(shift))


def _sigmoid(x: Side, out: Side) -> Array:
    require(out.scale == 1 / 256, "a result of scale 1/256")
    return half_away(1 / (1 + from_c("expf", -x.values)) * (1 / out.scale))


def _tanh(x: Side, out: Side) -> Array:
    return half_away(from_c("tanhf", x.values) * (1 / out.scale))


@functools.cache
def _sigmoids() -> Array:
    """Of `i / 24`, in Q0.16. Each is raised by half of what interpolating to the next would lose."""
    exact = 65536 / (1 + np.exp(-np.arange(512) / 48))
    knots = exact[:-2:2] + (exact[1:-1:2] - (exact[:-2:2] + exact[2::2]) / 2) / 2
    return np.append(np.rint(knots), 65535).astype(I64)


def _wide_sigmoid(x: Side, out: Side, is_tanh: bool) -> Array:
    """The input becomes 12,288ths, and the table is interpolated. tanh(x) is 2 sigmoid(2x) - 1."""
    require_symmetric(x)
    require(abs(np.log2(out.scale) + 15) < 1e-3 and out.offset == 0, "a result of scale 1/32768 and offset 0")
    power = round(float(np.log2(x.scale)))
    if abs(np.log2(x.scale) - power) < 1e-3 and power in (-12, -12 + is_tanh):
        multiplier, shift = 3 << power + 12, 0
    else:
        real = float(x.scale) * 12288
        shift = next((n for n in range(31) if real * 2**n > _HIGH / 2), 31)
        multiplier = int(real * 2**shift)
    require(0 < multiplier < 1 << 16 and shift < 31, "an input whose scale lies in 1.3e-9..5")
    scaled, bits = (x.steps * multiplier + (1 << shift >> 1)) >> shift, 9 - is_tanh
    index, rest, table = abs(scaled) >> bits, abs(scaled) & (1 << bits) - 1, _sigmoids()
    first, second = (table[np.minimum(index + i, 255)] for i in (0, 1))
    found = np.where(index < 255, (first << bits) + rest * (second - first), 0xFFFF << 8 if is_tanh else _HIGH << 10)
    if is_tanh:
        return (np.where(scaled < 0, (1 << 23) - found - 1, found - (1 << 23)) + (1 << 7)) >> 8
    return (np.where(scaled < 0, (1 << 25) - found - 1, found) + (1 << 9)) >> 10


def _exp(x: Array, bits: int = 26) -> Array:
    """From at most 0, with `bits` of fraction, to Q0.31: a series for the last quarter, and a factor for each bit."""
    within = (x & (1 << bits - 2) - 1) - (1 << bits - 2)
    t, centre = (within << 31 - bits) + (1 << 28), _fraction(math.exp(-1 / 8))
    square = _times(t, t)
    higher = _times(_halved(_times(square, square), 2) + _times(square, t), _fraction(1 / 3))
    found = np.minimum(centre + _times(centre, t + _halved(higher + square, 1)), INT32_MAX)
    for power in range(-2, 31 - bits):
        found = np.where((within - x) >> bits + power & 1, _times(found, _fraction(math.exp(-(2.0**power)))), found)
    return np.where(x == 0, INT32_MAX, found)


def _distances(x: Side, beta: Array | float) -> tuple[Array, Array]:
    """For each distance below a row's greatest code: its exponent in Q5.26, and its power. Far ones give 1 and 0."""
    real = min(float(beta) * float(x.scale) * 2**26, INT32_MAX)
    require(real > 1, "a scale times beta above 2**-26")
    (multiplier, shift), below = map(int, split_multiplier(np.array(real))), np.arange(256)
    is_near = below <= (31 << 26) >> -shift
    exponents = _times(-below * is_near << -shift, multiplier)
    return np.where(is_near, exponents, 1), (_exp(exponents) * is_near).astype(I32)


def _of_softmax(x: Side, out: Side, beta: Array) -> tuple[Array]:
    usual, lowest = 2.0**-out.storage.bits, out.storage.low
    require(
        abs(out.scale / usual - 1) <= 1e-3 and out.offset == lowest, f"a result of scale {usual} and offset {lowest}"
    )
    return _distances(x, beta)[1:]


def _top_bit(x: Expr) -> Expr:
    """Of a positive int64."""
    guess = ((e.bits_of(x.to(F32)) >> 23) - 127).to(I64)
    return guess - (x < e.constant(1, I64) << guess).to(I64)


def _reciprocal(half: Expr) -> Expr:
    """Of a number in 1..2, from its half, by three of Newton's steps. Both are in Q0.31."""
    inverse = _times(half, -_fraction(32 / 17, 29)) + _fraction(48 / 17, 29)
    for _ in range(3):
        inverse += _times(inverse, (1 << 29) - _times(half, inverse)) << 2
    return e.at_most(inverse << 1, INT32_MAX)


def _softmax(bits: int, x: Expr, fold: Folder, powers: Table) -> Expr:
    """The sum, in Q12.19, is brought into 1..2."""
    power = powers(fold(e.at_least, x) - x).to(I64)
    total = fold(e.add, (power + (1 << 11)) >> 12)
    top = _top_bit(total)
    half = (total << 30 - e.at_most(top, 30)) >> e.at_least(top - 30, 0)
    return fixedpoint.shift_half_up(_times(_reciprocal(half), power), top + 12 - bits)


def _interpolated(function: Callable[[Array], Array], low: Any, high: Any, gain: Any = 32768) -> Array:
    """513 values times `gain`, each moved by half of the error that interpolation would make beside it.

    They are computed in the type of `low` and `high`.
    """
    step = (high - low) / 512
    knots = low + np.arange(513, dtype=type(step)) * step
    exact, middle = function(knots) * gain, half_away(function(knots[:-1] + step / 2) * gain)
    error = half_away((exact[1:] + half_away(exact[:-1])) / 2) - middle
    last = half_away(function(np.array([high])) * gain)
    return np.clip(np.append(half_away(exact[:-1]) - half_away(error / 2), last), _LOW, _HIGH).astype(I32)


def _looked_up(table: Table, x: Expr) -> Expr:
    x = e.clamp(x, _LOW, _HIGH).to(I32)
    first, second = (table((x >> 7) + i) for i in (256, 257))
    return (first + (((second - first) * (x & 127) + 64) >> 7)).to(I64)


def _of_wide_softmax(x: Side, out: Side, beta: Array) -> tuple[Array, ...]:
    require_symmetric(x, out)
    require(abs(out.scale * 32768 - 1) <= 1e-3, "a result of scale 1/32768")
    tables = _interpolated(np.exp, -10, 0), _interpolated(lambda x: 1 / (1 + x), 0, 1)
    return (*tables, *split_multiplier(x.scale.astype(F64) * beta / (10 / 65535)))


def _wide_softmax(x: Expr, fold: Folder, powers: Table, inverses: Table, multiplier: Expr, shift: Expr) -> Expr:
    power = _looked_up(powers, fixedpoint.multiply(x - fold(e.at_least, x), multiplier, shift, "gemmlowp") + _HIGH)
    total = fold(e.add, power)
    top = e.at_most(_top_bit(total), 30)
    inverse = _looked_up(inverses, (((total << 30 - top) + (1 << 13)) >> 14) - (3 << 15))
    return fixedpoint.shift_half_up(power * inverse, top)


def _squashing(narrow: Callable[..., Array], is_tanh: bool) -> list[Method]:
    return [
        by_table(alike("int8 uint8", 1), "float32, ties away", narrow),
        by_table(alike("int16", 1), "An interpolated table", functools.partial(_wide_sigmoid, is_tanh=is_tanh)),
    ]


METHODS = {
    "softmax": [
        Method(alike("int8 uint8", 1), "Fixed point", _of_softmax, functools.partial(_softmax, 8), "powers", tables=1),
        Method("int8 int16", "Fixed point", _of_softmax, functools.partial(_softmax, 16), "powers", tables=1),
        Method(
            alike("int16", 1),
            "Interpolated tables",
            _of_wide_softmax,
            _wide_softmax,
            "powers inverses multiplier shift",
            tables=2,
        ),
    ],
    "sigmoid": _squashing(_sigmoid, False),
    "tanh": _squashing(_tanh, True),
    "relu": [by_table(alike("int8 uint8 int16", 1), "Multiplier, rounding twice", _relu)],
    "leaky_relu": [by_table(alike("int8 uint8 int16", 1), "Multiplier, rounding twice", _leaky_relu)],
    "hardswish": [by_table(alike("int8 uint8", 1), "16-bit fixed point", _hardswish)],
}
