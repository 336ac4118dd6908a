"""Scaling by an integer multiplier and a shift: `x * multiplier / 2**31 / 2**shift`."""

from __future__ import annotations

import functools

import numpy as np

from .._base.checks import Array
from . import expr as e
from .expr import I64, Expr

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def split_multiplier(real: Array) -> tuple[Array, Array]:
    """int32 multipliers in 2**30..2**31 and right shifts. What is too small to move any int32 becomes (0, 0)."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carried = multiplier == 2.0**31
    shift = -(exponent + carried)
    multiplier = np.where(shift > 31, 0, np.where(carried, 2.0**30, multiplier))
    return multiplier.astype(np.int32), np.where(shift > 31, 0, shift).astype(np.int32)


def shift_half_up(x: Expr, shift: Expr) -> Expr:
    return (x + ((e.constant(1, I64) << shift) >> 1)) >> shift


def shift_half_away(x: Expr, shift: Expr) -> Expr:
    return shift_half_up(x - ((x < 0) & (shift > 0)).to(I64), shift)


@functools.cache
def multiply(x: Expr, multiplier: Expr, shift: Expr, rule: str) -> Expr:
    """The int64 result for an `x` that is first saturated to int32. A negative shift goes left and never wraps."""
    product = e.clamp(x.to(I64), INT32_MIN, INT32_MAX) * multiplier.to(I64)
    shift = shift.to(I64)
    # gemmlowp rounds at bit 31 and again after its right shift; a left shift only moves the first rounding.
    first = (e.at_most(shift, 0) if rule == "gemmlowp" else shift) + 31
    whole = shift_half_up(product, e.at_least(first, 0))
    if rule == "gemmlowp":
        # The product of two INT32_MIN is the one that gemmlowp saturates.
        whole = e.select(shift < 0, whole, shift_half_away(e.at_most(whole, INT32_MAX), e.at_least(shift, 0)))
    # Past 2**33 every storage saturates, whatever its offset.
    return e.clamp(whole, -(2**33), 2**33) << e.clamp(-first, 0, 29)


@functools.cache
def multiply_wide(x: Expr, multiplier: Expr, shift: Expr, rule: str) -> Expr:
    """`multiply` for an `x` of up to 2**61, with the whole product. Past 2**33 a result is only on the right side."""
    x, multiplier, shift = e.clamp(x.to(I64), -(2**61), 2**61), multiplier.to(I64), shift.to(I64)
    part = (x & INT32_MAX) * multiplier
    above, below = (x >> 31) * multiplier + (part >> 31), part & INT32_MAX
    left, right = e.clamp(-shift, 0, 31), e.at_least(shift, 1)
    most = e.constant(2**34, I64) >> left
    raised = (e.clamp(above, -most, most) << left) + shift_half_up(below, 31 - left)
    lowered = shift_half_away(above + (below >> 30), right) if rule == "gemmlowp" else shift_half_up(above, right)
    return e.select(shift > 0, lowered, raised)
