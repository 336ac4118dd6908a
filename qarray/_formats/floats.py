"""Floats as formats. They round to nearest with ties to even, whatever the rule, and overflow to infinity."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import expr as e
from .._ir.expr import F32, I32, DType, Expr
from .._ir.losses import Check
from .format import Format, GridForm

# The least normal float32, and the largest values that do not round to an infinity.
_LEAST, _HALF_OVERFLOWS, _BFLOAT_OVERFLOWS = 2.0**-126, 65519.996, (2 - 2.0**-8 - 2.0**-23) * 2.0**127


def _as_half(value: Expr) -> Expr:
    """Rounded to float16's 11 bits, which is all that a check needs to know."""
    bits = e.bits_of(value)
    return e.from_bits((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000)


class Float(Format):
    """A type that NumPy and the kernels' loads and stores know. A code is its own value."""

    is_float = True

    def __init__(self, name: str, dtype: Any, infinity: int) -> None:
        """`infinity` is the bit pattern that follows that of the largest value."""
        self.name, self.dtype, self.low, self.high = name, np.dtype(dtype), 1 - infinity, infinity - 1

    def decode(self, grid: GridForm) -> Expr:
        return grid.codes

    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str, check: Check | None = None) -> Expr:
        codes = value.to(grid.codes.dtype)
        if check is None or self.bits > 16:
            return codes
        return check.beside(codes, value.to(F32), _LEAST, _HALF_OVERFLOWS, _as_half(value.to(F32)), keeps="both")

    def checked_codes(self, codes: Any) -> Array:
        array = checks.real_array("codes", codes)
        with np.errstate(over="ignore"):
            held = array.astype(self.dtype, copy=False)
        if held is not array and not np.array_equal(held, array, equal_nan=True):
            raise ValueError(f"codes must be values that {self.name} holds exactly; `quantize` rounds other values")
        return held

    def ranks(self, codes: Array) -> Array:
        """Both zeros have rank 0, and every NaN the one after infinity's."""
        bits = codes.view(f"i{self.dtype.itemsize}").astype(np.int64)
        magnitude = bits & (1 << self.bits - 1) - 1
        return np.where(magnitude > self.high + 1, self.high + 2, np.where(bits < 0, -magnitude, magnitude))

    def codes_of(self, ranks: Array) -> Array:
        return (
            np.asarray(abs(ranks) + (ranks < 0) * (1 << self.bits - 1))
            .astype(f"u{self.dtype.itemsize}")
            .view(self.dtype)
        )


class BFloat16(Float):
    """A code is the upper half of a float32's bits."""

    is_ordered = False

    def __init__(self) -> None:
        super().__init__("bfloat16", np.uint16, 0x7F80)

    def decode(self, grid: GridForm) -> Expr:
        return e.from_bits(grid.codes << 16)

    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str, check: Check | None = None) -> Expr:
        value = value.to(F32)
        bits = e.bits_of(e.select(e.equal(value, value), value, np.inf))
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        codes = e.select(e.equal(value, value), rounded, e.constant(0x7FC0, I32)) & 0xFFFF
        if check is None:
            return codes
        return check.beside(codes, value, _LEAST, _BFLOAT_OVERFLOWS, e.from_bits(codes << 16), keeps="both")

    def checked_codes(self, codes: Any) -> Array:
        return checks.integer_array("codes", codes, 0, 0xFFFF, "bfloat16's bit patterns")

    @property
    def file_dtype(self) -> DType:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)


class Plain(Float):
    """An ndarray's elements, of any type, for the length of one call. As a result it is read back to the host."""

    is_plain = True

    @property
    def keeps_nan(self) -> bool:
        return self.dtype.kind == "f"


@functools.cache
def plain(dtype: DType) -> Format:
    return Plain(dtype.name, dtype, 0)
