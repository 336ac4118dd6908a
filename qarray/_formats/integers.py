"""Integers on a grid, with the formulas of docs/results.md as expressions."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I32, I64, DType, Expr
from .format import Format, GridForm

TINY = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_NEARLY_LARGEST = _LARGEST * (1 - 2.0**-22)
# Adding this, not 0.5, carries exactly the ties and what lies above them.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


class Integer(Format):
    is_affine = True

    def __init__(self, name: str, dtype: DType | None = None, in_bytes: Format | None = None) -> None:
        self.name, self.dtype, self._in_bytes = name, np.dtype(name) if dtype is None else dtype, in_bytes
        self.low = 0 if name.startswith("u") else -(1 << self.bits - 1)
        self.high = self.low + (1 << self.bits) - 1

    @property
    def in_bytes(self) -> Format:
        return self._in_bytes or self

    def decode(self, grid: GridForm) -> Expr:
        return steps(grid).to(F32) * grid.scale

    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str) -> Expr:
        divide = e.divide if self.holds_sums or overflow == "wrap" else e.small_divide
        return round_steps(divide(value.to(F32), grid.scale), grid, rule, overflow)

    def checked_codes(self, codes: Any) -> Array:
        return checks.integer_array("codes", codes, self.low, self.high, self.name)

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        reach, count = e.at_least(high, -low), self.high - self.low
        if symmetric:
            most = e.constant(self.high - self.middle, F32)
            return _finite(_usable(reach / most, reach), most, reach), e.constant(self.middle, I32)
        scale = _usable(e.select(high - low < np.inf, (high - low) / count, high / count - low / count), reach)
        below = e.nearest(e.clamp(-low / scale, 0, count))
        return _finite(scale, e.at_least(below, count - below).to(F32), reach), below + self.low


class Accumulator(Integer):
    holds_sums = True

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        """A power of two makes both conversions exact. This one puts the largest code in 2**22..2**23."""
        reach = e.at_least(high, -low)
        power = e.from_bits(e.bits_of(reach) & 0x7F800000)
        scale = e.select(reach < _LARGEST, power, power * 0.5) * 2.0**-22  # the largest float would round to 2**128
        return _usable(scale, reach), e.constant(0, I32)


@functools.cache
def steps(grid: GridForm) -> Expr:
    """`code - offset` of the variable named as the grid is, in a type that holds it."""
    codes = e.variable(grid.name, I32)
    if not grid.has_offset:
        return codes
    return codes.to(I64) - grid.offset.to(I64) if grid.storage.holds_sums else codes - grid.offset


@functools.cache
def round_steps(t: Expr, grid: GridForm, rule: str, overflow: str = "saturate") -> Expr:
    """The code for a real number of steps `t`. NaN counts as no steps; infinities always saturate."""
    t = e.nan_to_zero(t)
    if rule != "acl" or not grid.has_offset:
        return _rounded(t, grid, rule, overflow)
    codes = _rounded(t + grid.offset.to(F32), grid._replace(has_offset=False), "half_even", overflow)
    if not grid.storage.holds_sums:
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
    if not storage.holds_sums:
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


def _usable(scale: Expr, reach: Expr) -> Expr:
    return e.select(reach > 0, e.at_least(scale, TINY), 1)


def _finite(scale: Expr, most_steps: Expr, reach: Expr) -> Expr:
    """The scale, or if the furthest code would stand for an infinity, about the largest at which it does not."""
    lowered = e.select(reach < np.inf, e.divide(_NEARLY_LARGEST, most_steps), scale)
    return e.select(scale * most_steps < np.inf, scale, lowered)
