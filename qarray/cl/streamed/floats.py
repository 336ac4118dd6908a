"""Float products. Tensor cores multiply 16-bit floats, which hold `code - offset` exactly; the rows are made to fit."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._formats import integers
from ..._formats.format import Format
from ..._ir import expr as e
from ..._ir.expr import F32, Expr
from ..._ir.primitives import FloatProduct, Fold, Stage
from ..._ir.view import View
from ..float_gemm import factors
from ..map import elementwise
from ..reduce import folding
from ..registry import Choice, Variant
from ..runtime.lowering import Lowering
from ..tuning import NO_TILE
from ..weights import Weights
from . import launch

_F16, _BF16 = np.dtype("float16"), np.dtype("uint16")
# Past this depth, a float32 total of runs would lose accuracy; and past the second, the tensor cores' own would.
_DEEPEST, _DEEPEST_HALF = 1 << 14, 1 << 16


def _left_format(product: FloatProduct) -> Format | None:
    """If the tensor cores can take its codes or steps as they are."""
    form = factors.left_form(product)
    return form and form.storage


def is_thin(gemm: Any) -> bool:
    """Planes of bfloat16 can hold any rows, but cannot meet float16 weights."""
    weights, left = factors.weights(gemm.product), _left_format(gemm.product)
    return weights is not None and (weights.codes.dtype != _F16 or (left is not None and left.dtype != _BF16))


def is_half(gemm: Any) -> bool:
    weights, left = factors.weights(gemm.product), _left_format(gemm.product)
    if weights is None or not gemm.product.is_half:
        return False
    return weights.codes.dtype != _BF16 or (left is not None and left.dtype != _F16)


def thin(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    _run(lowering, op, "thin", *gemm)


def half(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    _run(lowering, op, "half", *gemm)


def _run(lowering: Lowering, op: str, variant: str, product: FloatProduct, then: Stage) -> None:
    weights, warpgroups = factors.weights(product), variant == "half"
    assert weights is not None
    rows, row_unit = _rows(lowering, product, weights, warpgroups)
    unit = None if weights.block else weights.scale
    if weights.block and warpgroups and weights.scale:
        batch = product.shape[:-2] if weights.matrices.extent > 1 else (1,) * (len(product.shape) - 2)
        unit = lowering.derived(_column_units, ((*batch, 1, product.columns),), weights.scale.stored())
    elif unit is not None:
        unit = unit.distinct()
    then = factors.scaled(then, product.acc, row_unit=row_unit, column_unit=unit)
    deepest, units = _DEEPEST_HALF if warpgroups else _DEEPEST, unit if weights.block else None
    launch.run(
        lowering, op, variant, rows, weights, product.acc, then, warpgroups=warpgroups, deepest=deepest, units=units
    )


def _unit(peak: Expr, headroom: int) -> Expr:
    """The power of two in which `peak` is below `2**headroom`. Its reciprocal is a normal float too."""
    return e.at_least(e.from_bits(e.bits_of(peak) & 0x7F800000) * 2.0 ** (1 - headroom), 2.0**-126)


def _column_units(lowering: Lowering, shape: tuple[int, ...], scale: View) -> View:
    """A step of up to 255 times a scale of up to 128 units stays within float16."""
    units, peak = lowering.allocate(shape, F32), Fold("peak", e.at_least, abs(e.variable("scale", F32)))
    whole, then = (*shape[:-2], scale.shape[-2], shape[-1]), Stage((_unit(peak.result, 7),), (units,), {})
    folding.run(lowering, "pack_right", whole, (len(shape) - 2,), (peak,), {"scale": scale}, then)
    return units


def _rows(lowering: Lowering, product: FloatProduct, weights: Weights, warpgroups: bool) -> tuple[View, View | None]:
    """The rows as the kernel takes them, and what each must be multiplied by."""
    a, matrices, left, wanted = product.a, weights.matrices.extent, _left_format(product), weights.codes.dtype
    value, inputs = product.left
    if wanted.itemsize == 1:
        wanted = _F16 if warpgroups or (left is not None and left.dtype != _BF16) else _BF16
    if left is not None and left.dtype == wanted and (found := launch.in_place(a, matrices)):
        return found, None

    unit = None
    if left is not None and left.dtype == wanted:
        planes = [e.variable("a", wanted)]
    elif (form := factors.left_form(product)) and left is not None and left.is_affine:
        steps, unit = integers.steps(form).to(F32), inputs["a_scale"].distinct()
        planes = [steps] if wanted == _F16 else _bfloat_planes(steps, 1)
    elif wanted == _F16:
        unit = lowering.allocate((*a.shape[:-1], 1), F32)
        peak = Fold("peak", e.at_least, e.select(abs(value) < math.inf, abs(value), 0))
        then = Stage((_unit(peak.result, 15),), (unit,), {})
        folding.run(lowering, "pack_left", a.shape, (a.ndim - 1,), (peak,), inputs, then)
        planes, inputs = [value * e.divide(1, e.variable("unit", F32))], {**inputs, "unit": unit}
    else:
        planes = _bfloat_planes(value, 2 if product.is_half or (left is not None and left.dtype == _F16) else 3)
    rows, outputs = launch.padded(lowering, len(planes), a.shape, wanted, matrices)
    elementwise.run(lowering, "pack_left", Stage(tuple(planes), tuple(outputs), inputs))
    return rows, unit


def _bfloat_planes(value: Expr, count: int) -> list[Expr]:
    """Each has the next 8 bits, so three add up to a float32. An infinity or a NaN is all in the first."""
    planes = []
    for _ in range(count):
        bits = e.select(e.equal(value, value), e.bits_of(value), 0x7FC00000)
        planes.append(bits >> 16 & 0xFFFF)
        value = e.select(abs(value) < math.inf, value - e.from_bits(bits & -0x10000), 0)
    return planes


VARIANTS = [
    Variant("half", half, frozenset({"wgmma"}), is_half, {NO_TILE: ("float large",)}),
    Variant("thin", thin, frozenset({"mma"}), is_thin, {NO_TILE: ("float vector", "float thin", "float large")}),
]
