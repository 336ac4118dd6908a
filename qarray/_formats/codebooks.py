"""Formats whose codes stand for `scale * table[code]`: any table of values, and the floats of 8 bits or fewer."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I32, DType, Expr
from .._ir.losses import Check
from .format import INTEGER_RULES, Format, GridForm
from .integers import finite, usable


def _picked(values: Array, index: Expr) -> Expr:
    return e.picking(np.resize(values.astype(F32), 1 << (len(values) - 1).bit_length()).tobytes())(index)


class Codebook(Format):
    """A value goes to the nearest entry, and from halfway between two to the lower."""

    is_ordered = False

    def __init__(self, name: str, dtype: DType, entries: Array, in_bytes: Format | None, is_named: bool = True) -> None:
        self.name, self.dtype, self.low, self.high, self._in_bytes = name, dtype, 0, len(entries) - 1, in_bytes
        self.table = None if is_named else tuple(entries.tolist())
        self.entries = np.resize(entries.astype(F32), 1 << self.bits)
        self._order = np.argsort(self.entries, kind="stable")
        numbers = self._order[np.isfinite(self.entries[self._order])]
        self.levels, first = np.unique(self.entries[numbers], return_index=True)
        self._codes = numbers[first]
        self._flagged: dict[bool, Codebook] = {False: self}

    @property
    def base(self) -> Format:
        return self._flagged[False]

    def with_flags(self, **traits: Any) -> Format:
        if (key := traits.get("has_signed_scale", self.has_signed_scale)) not in self._flagged:
            new = copy.copy(self)
            new.has_signed_scale = key
            self._flagged.setdefault(key, new)
        return self._flagged[key]

    def inheriting(self, *operands: Format) -> Format:
        return self.base

    @property
    def in_bytes(self) -> Format:
        return self._in_bytes or self

    @property
    def signed(self) -> bool:
        return True

    @property
    def middle(self) -> int:
        return 0

    @property
    def is_shifted(self) -> bool:
        return bool(self.entries[0] != 0)

    @property
    def lacks_zero(self) -> bool:
        return bool(self.levels.all())

    @property
    def is_mirrored(self) -> bool:
        return np.array_equal(self.levels, -self.levels[::-1])

    @property
    def ends(self) -> tuple[int, int]:
        return int(self._codes[0]), int(self._codes[-1])

    @property
    def last_step(self) -> float:
        return float(max(np.diff(self.levels[:2])[0], np.diff(self.levels[-2:])[0]) / abs(self.levels).max())

    def places(self, unscaled: Array) -> Array:
        levels = self.levels.astype(np.float64)
        below, above = np.minimum(unscaled - levels[0], 0), np.maximum(unscaled - levels[-1], 0)
        inside = np.interp(unscaled, levels, np.arange(len(levels)))
        return np.asarray(inside + below / (levels[1] - levels[0]) + above / (levels[-1] - levels[-2]))

    def place_of(self, codes: Array) -> Array:
        return self.places(self.entries[codes].astype(np.float64))

    def ranks(self, codes: Array) -> Array:
        """Equal values have one rank, and NaN comes last."""
        return np.searchsorted(self.entries[self._order], self.entries)[codes]

    def codes_of(self, ranks: Array) -> Array:
        return np.asarray(np.minimum(self._order.take(ranks, mode="clip"), self.high), self.unpacked)

    def checked_codes(self, codes: Any) -> Array:
        return checks.integer_array("codes", codes, 0, self.high, "the table" if self.table else self.name)

    def unscaled(self, codes: Expr) -> Expr:
        return _picked(self.entries, codes)

    def decode(self, grid: GridForm) -> Expr:
        return self.unscaled(grid.codes) * grid.scale

    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str, check: Check | None = None) -> Expr:
        if rule in INTEGER_RULES:
            raise ValueError(f"rounding={rule!r} works in integers, and {self.name} here holds other values")
        if overflow == "wrap":
            raise ValueError(f"overflow='wrap' is for integers; {self.name} here holds other values, and saturates")
        value = value.to(F32)
        t = e.divide(value, grid.scale)
        t = e.select(e.equal(value, 0), value, t) if self.lacks_zero else t
        codes = self._nearest(e.nan_to_zero(t), value, overflow)
        if check is None:
            return codes
        slack, size = self.last_step * abs(self.levels).max(), abs(grid.scale)
        top = e.select(t < 0, e.constant(slack - self.levels[0], F32), slack + self.levels[-1])
        rounded = self.unscaled(codes) * grid.scale
        return check.beside(codes, value, size * self._least, size * top, rounded, "nan" * self.keeps_nan)

    @property
    def _least(self) -> float:
        return float(abs(self.levels[self.levels != 0]).min())

    def sizes(self, codes: Array, offset: int) -> Array:
        return np.nan_to_num(abs(self.entries[codes]) / self._least)

    def _nearest(self, t: Expr, value: Expr, overflow: str) -> Expr:
        """A binary search among the midpoints."""
        exact = (self.levels[:-1].astype(np.float64) + self.levels[1:]) / 2
        rounded, rounds = exact.astype(F32), (len(self.levels) - 1).bit_length()
        midpoints = np.where(rounded > exact, np.nextafter(rounded, -np.inf, dtype=F32), rounded)
        midpoints = np.pad(midpoints, (0, (1 << rounds) - len(midpoints)), "edge")
        rank = e.constant(0, I32)
        for half in (1 << i for i in reversed(range(rounds))):
            rank = rank + rank + (t > _picked(midpoints[half - 1 :: 2 * half], rank)).to(I32)
        codes = np.pad(self._codes, (0, (1 << rounds) - len(self._codes)), "edge")
        return rank if (codes == np.arange(len(codes))).all() else _picked(codes, rank).to(I32)

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        bottom, top = map(float, self.levels[[0, -1]])
        needs = [high / top] * (top > 0) + [low / bottom] * (bottom < 0)
        reach, most = e.at_least(high, -low), e.constant(max(top, -bottom), F32)
        scale = finite(usable(functools.reduce(e.at_least, needs), reach), most, reach)
        scale = e.select(reach > 0, scale, 0) if self.lacks_zero else scale
        return e.select(reach < math.inf, scale, math.inf), e.constant(0, I32)


class Minifloat(Codebook):
    """A code is a sign, an exponent and a fraction. Ties go to the even code, whatever the rule."""

    def __init__(
        self, name: str, dtype: DType, fraction: int, specials: tuple[float, ...], in_bytes: Format | None = None
    ) -> None:
        """`specials` are the values of the last positive codes."""
        self.dtype = dtype
        self.fraction, self.sign = fraction, 1 << self.bits - 1
        self._bias = (self.sign >> fraction + 1) - 1
        exponent, digits = np.divmod(np.arange(self.sign), 1 << fraction)
        sizes = np.ldexp(digits + (exponent > 0) * 2.0**fraction, np.maximum(exponent, 1) - self._bias - fraction)
        sizes[self.sign - len(specials) :] = specials
        self._last, self._has_infinity = self.sign - len(specials) - 1, math.inf in specials
        super().__init__(name, dtype, np.concatenate([sizes, -sizes]), in_bytes)

    @property
    def keeps_nan(self) -> bool:
        return self._last < self.sign - 1

    @property
    def file_dtype(self) -> DType:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    def checked_codes(self, codes: Any) -> Array:
        is_own = getattr(getattr(codes, "dtype", None), "name", None) == self.name
        return super().checked_codes(np.asarray(codes).view(np.uint8) if is_own else codes)

    def unscaled(self, codes: Expr) -> Expr:
        if self.bits <= 4:
            return super().unscaled(codes)
        # Taken as normal, a subnormal is too large by as much as it lies below the least normal value.
        size = codes & self.sign - 1
        normal = e.from_bits((size << 23 - self.fraction) + (127 - self._bias << 23))
        found = e.at_most(normal, normal + normal - 2.0 ** (1 - self._bias))
        special = e.from_bits(size << 23 - self.fraction | 0x7F800000) if self._has_infinity else math.nan
        found = e.select(size > self._last, special, found)
        found = e.from_bits(e.bits_of(found) | (codes & self.sign) << 32 - self.bits)
        return e.select(size > self._last + 1, math.nan, found) if self._has_infinity else found

    def _nearest(self, t: Expr, value: Expr, overflow: str) -> Expr:
        """Infinities saturate, unless `overflow` is "keep": that is for values that were such codes."""
        size, dropped, least = e.at_most(abs(t), float(self.levels[-1])), 23 - self.fraction, 2.0 ** (1 - self._bias)
        bits = e.bits_of(size) - (127 - self._bias << 23)
        normal = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
        codes = e.select(size < least, e.nearest(e.at_most(size, least) * (2**self.fraction / least)), normal)
        if overflow == "keep" and self._has_infinity:
            codes = e.select(abs(t) < math.inf, codes, self._last + 1)
        codes = codes | e.bits_of(t) >> 31 & self.sign
        return e.select(e.equal(value, value), codes, self.sign - 1) if self.keeps_nan else codes
