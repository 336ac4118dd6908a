"""From codes to values and back: the formulas of docs/results.md, as expressions.

A grid called `g` brings the variables `g_scale` and, unless every offset is zero, `g_offset`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._ir import expr as e
from .._ir.expr import F32, I32, I64, Expr
from .table import Storage

FLOAT_RULES = ("half_even", "acl", "half_away")
INTEGER_RULES = ("gemmlowp", "single")
RULES = FLOAT_RULES + INTEGER_RULES
OVERFLOWS = ("saturate", "wrap")

TINY = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_NEARLY_LARGEST = _LARGEST * (1 - 2.0**-22)
# Adding this, not 0.5, carries exactly the ties and what lies above them.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


class GridForm(NamedTuple):
    """What an expression must know of a grid: everything but the numbers."""

    name: str
    storage: Storage
    has_offset: bool

    @property
    def scale(self) -> Expr:
        return e.variable(f"{self.name}_scale", F32)

    @property
    def offset(self) -> Expr:
        return e.variable(f"{self.name}_offset", I32) if self.has_offset else e.constant(0, I32)


@functools.cache
def steps(grid: GridForm) -> Expr:
    """`code - offset` of the variable named as the grid is, in a type that holds it."""
    codes = e.variable(grid.name, I32)
    if not grid.has_offset:
        return codes
    return codes.to(I64) - grid.offset.to(I64) if grid.storage.bits == 32 else codes - grid.offset


@functools.cache
def decode(grid: GridForm) -> Expr:
    return steps(grid).to(F32) * grid.scale


@functools.cache
def encode(value: Expr, grid: GridForm, rule: str, overflow: str = "saturate") -> Expr:
    divide = e.small_divide if grid.storage.bits < 32 and overflow == "saturate" else e.divide
    return round_steps(divide(value.to(F32), grid.scale), grid, rule, overflow)


@functools.cache
def round_steps(t: Expr, grid: GridForm, rule: str, overflow: str = "saturate") -> Expr:
    """The code for a real number of steps `t`. NaN counts as no steps; infinities always saturate."""
    t = e.select(e.equal(t, t), t, 0)
    if rule != "acl" or not grid.has_offset:
        return _rounded(t, grid, rule, overflow)
    codes = _rounded(t + grid.offset.to(F32), grid._replace(has_offset=False), "half_even", overflow)
    if grid.storage.bits < 32:
        return codes
    # float32 cannot add a fraction to a larger offset than this, or soon even a whole step. Integers can.
    is_far = (grid.offset > 2**23) | (grid.offset < -(2**23))
    return e.select(is_far, _rounded(t, grid, "even_sum", overflow), codes)


def _rounded(t: Expr, grid: GridForm, rule: str, overflow: str) -> Expr:
    storage, offset = grid.storage, grid.offset
    if overflow == "wrap":
        # From 2**62 up a float32 is a multiple of 2**32, which wraps to 0.
        total = _to_int64(e.select(abs(t) < 2.0**62, t, 0), rule, offset) + offset.to(I64)
        wrapped = ((total - storage.low) & (2**storage.bits - 1)) + storage.low
        saturated = e.select(t < 0, e.constant(storage.low, I32), storage.high)
        return e.select(abs(t) < np.inf, wrapped.to(I32), saturated)
    if storage.bits < 32:
        whole = _to_int32(e.clamp(t, (storage.low - offset).to(F32), (storage.high - offset).to(F32)), rule)
        return whole + offset if grid.has_offset else whole
    if grid.has_offset:
        return saturate(_to_int64(e.clamp(t, -(2.0**33), 2.0**33), rule, offset), grid)
    return e.select(t < 2.0**31, _to_int32(e.clamp(t, -(2.0**31), 2.0**31 - 128), rule), storage.high)


def saturate(whole: Expr, grid: GridForm) -> Expr:
    """The code for an int64 number of steps."""
    return e.clamp(whole + grid.offset.to(I64), grid.storage.low, grid.storage.high).to(I32)


def _to_int32(t: Expr, rule: str) -> Expr:
    if rule == "half_away":
        return (t + e.select(t < 0, e.constant(-_ALMOST_HALF, F32), _ALMOST_HALF)).to(I32)
    return e.nearest(t)


def _to_int64(t: Expr, rule: str, offset: Expr) -> Expr:
    """Under "even_sum", a tie goes to the number whose sum with the offset is even."""
    has_fraction = abs(t) < 2.0**23
    small = e.select(has_fraction, t, 0)
    whole = _to_int32(small, rule)
    if rule == "even_sum":
        whole += ((small - whole.to(F32)) * 2).to(I32) * (offset & 1)
    return e.select(has_fraction, whole.to(I64), t.to(I64))


@functools.cache
def fitted(low: Expr, high: Expr, storage: Storage, symmetric: bool) -> tuple[Expr, Expr]:
    """The scale and offset for values in `low..high`, a range that includes 0."""
    reach = e.at_least(high, -low)
    middle = (storage.low + storage.high + 1) // 2
    count = storage.high - storage.low
    if storage.bits == 32:
        # A power of two makes both conversions exact; this one puts the largest code in 2**22..2**23.
        # Only the largest float would round up to 2**128.
        power = e.from_bits(e.bits_of(reach) & 0x7F800000)
        scale = e.select(reach < _LARGEST, power, power * 0.5) * 2.0**-22
    elif symmetric:
        scale = _finite(reach / (storage.high - middle), e.constant(storage.high - middle, F32), reach)
    else:
        scale = e.select(high - low < np.inf, (high - low) / count, high / count - low / count)
    scale = e.select(reach > 0, e.at_least(scale, TINY), 1)
    if symmetric:
        return scale, e.constant(middle, I32)
    below = e.nearest(e.clamp(-low / scale, 0, count))
    if storage.bits < 32:
        scale = _finite(scale, e.at_least(below, count - below).to(F32), reach)
    return scale, below + storage.low


def _finite(scale: Expr, most_steps: Expr, reach: Expr) -> Expr:
    """The scale, or if the furthest code would stand for an infinity, about the largest at which it does not."""
    return e.select((scale * most_steps < np.inf) | ~(reach < np.inf), scale, e.divide(_NEARLY_LARGEST, most_steps))
