"""Named schemes: a storage in blocks, with the very formulas by which their owners fit and round."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._ir import expr as e
from .._ir.elements import HALF, POWER
from .._ir.expr import F32, I32, DType, Expr
from .._ir.losses import Check
from . import scales
from .format import Format, GridForm, encode
from .integers import round_steps
from .table import FORMATS, IQ4_NL, SIGNS

BLOCK = 32


class Block(NamedTuple):
    """`peak` is the first of its values that are furthest from zero, and `size` their mean distance from it."""

    low: Expr
    high: Expr
    peak: Expr
    size: Expr


class Scheme(NamedTuple):
    """`step` gives a block's scale before it is stored. With none, the scale is searched for.

    With no `block`, all the values along the axis are one.
    """

    name: str
    storage: Format
    scales: DType
    step: Callable[[Any, Block], Expr] | None
    block: int | None = BLOCK

    def codes(self, value: Expr, step: Expr, low: Expr, grid: GridForm, check: Check | None) -> Expr:
        """GGML multiplies by the reciprocal of the step as it was before it became a float16."""
        storage = self.storage
        if not storage.is_uniform:
            return encode(value, grid, "half_even", "saturate", check)
        if check is not None:
            most = scales.LARGEST[self.scales] * (1 if storage.has_intercept else storage.high - storage.middle)
            value = check.of(value, value, e.constant(-most, F32), e.constant(most, F32), storage.bits, False)
        t = (value - low if storage.has_intercept else value) * e.divide(1, step)
        t = e.select(abs(scales.rounded(step, self.scales)) > 0, e.nan_to_zero(t), 0)
        if storage.signed:
            return round_steps(t, grid, "half_away")
        return e.clamp(t + (0.5 if storage.has_intercept else storage.middle + 0.5), 0, storage.high).to(I32)


def _symmetric(storage: Format, block: Block) -> Expr:
    return abs(block.peak) / storage.high


def _peak_lowest(storage: Format, block: Block) -> Expr:
    return block.peak / -storage.middle


def _whole_range(storage: Format, block: Block) -> Expr:
    return (block.high - block.low) / storage.high


def _shared_exponent(storage: Any, block: Block) -> Expr:
    """OCP MX, section 6.3: the peak's power of two over that of the largest element."""
    power = e.from_bits(e.bits_of(block.peak) & 0x7F800000) * 2.0 ** -math.floor(math.log2(storage.levels[-1]))
    return e.select(abs(block.peak) > 0, e.at_least(power, scales.LEAST[POWER]), e.constant(0, F32))


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q8_0", FORMATS["int8"], HALF, _symmetric),
        Scheme("q4_0", FORMATS["uint4"].with_flags(has_signed_scale=True), HALF, _peak_lowest),
        Scheme("q5_0", FORMATS["uint5"].with_flags(has_signed_scale=True), HALF, _peak_lowest),
        Scheme("q4_1", FORMATS["uint4"].with_flags(has_intercept=True), HALF, _whole_range),
        Scheme("q5_1", FORMATS["uint5"].with_flags(has_intercept=True), HALF, _whole_range),
        Scheme("iq4_nl", IQ4_NL.with_flags(has_signed_scale=True), HALF, None),
        Scheme("mxfp4", FORMATS["float4_e2m1fn"], POWER, _shared_exponent),
        Scheme("mxfp8", FORMATS["float8_e4m3fn"], POWER, _shared_exponent),
        Scheme("binary", SIGNS, F32, lambda _, block: block.size, None),  # which has the least squared error
    )
}
