"""The types that scales are stored in, and rounding to them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._base.checks import Array, one_of
from .._ir import elements
from .._ir import expr as e
from .._ir.elements import BFLOAT, HALF, POWER
from .._ir.evaluation import evaluate
from .._ir.expr import F32, DType, Expr
from .table import name_of

TYPES: dict[str, DType] = {"float32": F32, "float16": HALF, "bfloat16": BFLOAT, "float8_e8m0fnu": POWER}
NAMES = {dtype: name for name, dtype in TYPES.items()}
LEAST = {F32: 2.0**-126, HALF: 2.0**-24, BFLOAT: 2.0**-126, POWER: 2.0**-127}
LARGEST = {F32: float(np.finfo(F32).max), HALF: 65504.0, BFLOAT: 255 * 2.0**120, POWER: 2.0**127}
# The bits of a float32's fraction that each lacks.
_DROPPED = {HALF: 13, BFLOAT: 16, POWER: 23}


def type_of(value: Any) -> DType:
    return F32 if value is None else TYPES[one_of("scale_dtype", name_of(value), TYPES)]


def rounded(x: Expr, dtype: DType, up: bool = False) -> Expr:
    """To the nearest value of the type, or `up` from zero. Past the largest that is an infinity."""
    if dtype == F32:
        return x
    size, dropped = e.at_most(abs(x), math.inf), _DROPPED[dtype]
    bits, unit = e.bits_of(size), 1 << dropped
    found = e.from_bits((bits + unit - 1 if up else bits + (unit // 2 - 1) + (bits >> dropped & 1)) & -unit)
    if dtype == HALF:
        steps = e.at_most(size, 2.0**-14) * 2.0**24
        whole = e.nearest(steps).to(F32)
        whole = e.select(whole < steps, whole + 1, whole) if up else whole
        found = e.select(size < 2.0**-14, whole * 2.0**-24, e.select(found > 65504, math.inf, found))
    return e.from_bits(e.bits_of(found) | e.bits_of(x) & -(2**31))


def holds(values: Array, dtype: DType) -> bool:
    """Whether the type has each of the float32 values."""
    with np.errstate(over="ignore", under="ignore"):
        return dtype == F32 or bool((elements.widened(elements.narrowed(values, dtype)) == values).all())


def nearest(scale: Array, dtype: DType) -> Array:
    """A user's scales as they will be stored."""
    with np.errstate(all="ignore"):
        found = np.asarray(evaluate((rounded(e.variable("x", F32), dtype),), {"x": scale})[0])
    if (bad := ~np.isfinite(found) | ((found == 0) & (scale != 0))).any() or not holds(found, dtype):
        got = scale[bad][0] if bad.any() else scale.min()
        raise ValueError(f"a {NAMES[dtype]} scale lies in {LEAST[dtype]:.3g}..{LARGEST[dtype]:.3g}; got {got!s}")
    return found
