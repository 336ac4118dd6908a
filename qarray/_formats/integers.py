"""Integers on a grid, with the formulas of docs/results.md as expressions."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I32, I64, DType, Expr
from .._ir.losses import Check
from .format import INTEGER_RULES, Format, GridForm

TINY = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_NEARLY_LARGEST = _LARGEST * (1 - 2.0**-22)
# Adding this, not 0.5, carries exactly the ties and what lies above them.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


_flagged: dict[tuple[Any, ...], Integer] = {}


class Integer(Format):
    is_uniform = is_affine = True

    def __init__(self, name: str, dtype: DType | None = None, in_bytes: Format | None = None) -> None:
        self.name, self.dtype, self._in_bytes = name, np.dtype(name) if dtype is None else dtype, in_bytes
        self.low = 0 if name.startswith("u") else -(1 << self.bits - 1)
        self.high = self.low + (1 << self.bits) - 1
        self._base = _flagged[self, None, False, False] = self

    @property
    def base(self) -> Format:
        return self._base

    @property
    def in_bytes(self) -> Format:
        return self._in_bytes.with_flags(**self._traits()) if self._in_bytes else self

    @property
    def usual_missing(self) -> int:
        """The code that a symmetric fit leaves over, or for unsigned storage the one that leaves zero its own."""
        return self.low if self.signed else self.high

    def _traits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("missing", "has_intercept", "has_signed_scale")}

    def with_flags(self, **traits: Any) -> Format:
        traits = self._traits() | traits
        traits["has_signed_scale"] &= not traits["has_intercept"]
        if (key := (self._base, *traits.values())) not in _flagged:
            new = copy.copy(self._base)
            vars(new).update(traits)
            new.is_ordered = new.missing is None
            new.is_affine = new.missing is None and not new.scale_may_be_negative
            _flagged.setdefault(key, new)
        return _flagged[key]

    def inheriting(self, *operands: Format) -> Format:
        """Fitted int32 is as fine as float32 wherever the values lie, so it needs no intercept."""
        return self.with_flags(
            missing=self.usual_missing if any(x.keeps_nan and not x.is_float for x in operands) else None,
            has_signed_scale=False,
            has_intercept=not self.holds_sums and any(x.has_intercept for x in operands),
        )

    def decode(self, grid: GridForm) -> Expr:
        value = steps(grid).to(F32) * grid.scale
        value = value + grid.intercept if self.has_intercept else value
        return value if self.missing is None else e.select(e.equal(grid.codes, self.missing), np.nan, value)

    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str, check: Check | None = None) -> Expr:
        if not self.is_affine and rule in INTEGER_RULES:
            raise ValueError(
                f"rounding={rule!r} works in integers, with no place for an intercept, signed scale or missing code"
            )
        t = in_steps(value := value.to(F32), grid, overflow)
        if self.missing is None:
            return round_steps(t, grid, rule, overflow, check, value)
        is_number = e.equal(value, value)
        check = check and check._replace(old=check.old and e.select(is_number, check.old, 0))
        codes = round_steps(e.nan_to_zero(t), grid, rule, overflow, check, value)
        if overflow == "wrap" or self.ends == (self.low, self.high) or self.holds_sums:
            # A number that lands on the missing code takes the nearer of its neighbours.
            below, above = (min(max(self.missing + side, self.ends[0]), self.ends[1]) for side in (-1, 1))
            nearer = e.select(t + grid.offset.to(F32) < self.missing, e.constant(below, I32), above)
            codes = e.select(e.equal(codes, self.missing), nearer, codes)
        else:
            codes = e.clamp(codes, *self.ends)
        return e.select(is_number, codes, self.missing)

    def checked_codes(self, codes: Any) -> Array:
        return checks.integer_array("codes", codes, self.low, self.high, self.name)

    def ranks(self, codes: Array) -> Array:
        """NaN comes last."""
        ranks = codes.astype(np.int64)
        return ranks if self.missing is None else np.where(codes == self.missing, self.high + 1, ranks)

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        first, last = self.span
        reach, count = e.at_least(high, -low), last - first
        if self.has_intercept:
            # The intercept is rounded first, so that the scale makes up for that.
            down, up = self.anchor - first, last - self.anchor
            centre = e.clamp(low * (up / count) + high * (down / count), low, high)
            scale = functools.reduce(e.at_least, [x / n for x, n in ((high - centre, up), (centre - low, down)) if n])
            return e.select(high < np.inf, usable(scale, high - low), np.inf), centre
        if symmetric:
            most = e.constant(min(last - self.middle, self.middle - first), F32)
            return finite(usable(reach / most, reach), most, reach), e.constant(self.middle, I32)
        scale = usable(e.select(high - low < np.inf, (high - low) / count, high / count - low / count), reach)
        below = e.nearest(e.clamp(-low / scale, 0, count))
        return finite(scale, e.at_least(below, count - below).to(F32), reach), below + first


class Accumulator(Integer):
    holds_sums = True

    @property
    def middle(self) -> int:
        return 0 if self.missing is None or abs(self.missing) > 2**24 else super().middle

    @property
    def anchor(self) -> int:
        return self.middle

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        """A power of two makes both conversions exact. This one puts the largest code in 2**22..2**23."""
        centre = e.clamp(low * 0.5 + high * 0.5, low, high)
        reach = e.at_least(high - centre, centre - low) if self.has_intercept else e.at_least(high, -low)
        power = e.from_bits(e.bits_of(reach) & 0x7F800000)
        scale = e.select(reach < _LARGEST, power, power * 0.5) * 2.0**-22  # the largest float would round to 2**128
        return e.select(high < np.inf, usable(scale, reach), np.inf), centre if self.has_intercept else e.constant(
            self.middle, I32
        )


@functools.cache
def steps(grid: GridForm) -> Expr:
    """`code - offset` of the variable named as the grid is, in a type that holds it."""
    codes = e.variable(grid.name, I32)
    if not grid.has_offset:
        return codes
    return codes.to(I64) - grid.offset.to(I64) if grid.storage.holds_sums else codes - grid.offset


def in_steps(value: Expr, grid: GridForm, overflow: str = "saturate") -> Expr:
    divide = e.divide if grid.storage.holds_sums or overflow == "wrap" else e.small_divide
    return divide(value - grid.intercept if grid.storage.has_intercept else value, grid.scale)


@functools.cache
def round_steps(
    t: Expr,
    grid: GridForm,
    rule: str,
    overflow: str = "saturate",
    check: Check | None = None,
    value: Expr | None = None,
) -> Expr:
    """The code for `t`, the real number of steps in `value`. NaN counts as no steps; infinities always saturate."""
    is_clamped = check is not None and overflow == "saturate" and not grid.storage.holds_sums
    if check is None:
        t = e.nan_to_zero(t)
    else:
        low, high = (e.constant(end, F32) - grid.offset.to(F32) for end in grid.storage.ends)
        t = check.of(t, value or t, low, high, grid.storage.bits, is_clamped)
    if rule != "acl" or not grid.has_offset:
        return _rounded(t, grid, rule, overflow, is_clamped)
    codes = _rounded(t + grid.offset.to(F32), grid._replace(has_offset=False), "half_even", overflow, is_clamped)
    if not grid.storage.holds_sums:
        return codes
    # float32 cannot add a fraction to a larger offset than this, or soon even a whole step. Integers can.
    is_far = (grid.offset > 2**23) | (grid.offset < -(2**23))
    return e.select(is_far, _rounded(t, grid, "even_sum", overflow), codes)


def _rounded(t: Expr, grid: GridForm, rule: str, overflow: str, is_clamped: bool = False) -> Expr:
    storage, offset = grid.storage, grid.offset
    if overflow == "wrap":
        # From 2**62 up a float32 is a multiple of 2**32, which wraps to 0.
        total = _to_int64(e.select(abs(t) < 2.0**62, t, 0), rule, offset) + offset.to(I64)
        wrapped = ((total - storage.low) & (2**storage.bits - 1)) + storage.low
        saturated = e.select(t < 0, e.constant(storage.low, I32), storage.high)
        return e.select(abs(t) < np.inf, wrapped.to(I32), saturated)
    if not storage.holds_sums:
        t = t if is_clamped else e.clamp(t, (storage.low - offset).to(F32), (storage.high - offset).to(F32))
        whole = _to_int32(t, rule)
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


def usable(scale: Expr, reach: Expr) -> Expr:
    return e.select(reach > 0, e.at_least(scale, TINY), 1)


def finite(scale: Expr, most_steps: Expr, reach: Expr) -> Expr:
    """The scale, or if the furthest code would stand for an infinity, about the largest at which it does not."""
    lowered = e.select(reach < np.inf, e.divide(_NEARLY_LARGEST, most_steps), scale)
    return e.select(scale * most_steps < np.inf, scale, lowered)
