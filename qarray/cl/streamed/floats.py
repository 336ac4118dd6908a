"""Float products. Tensor cores multiply 16-bit floats, which hold `code - offset` exactly; the rows are made to fit."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._base.checks import Array, Shape
from ..._formats import integers, scales
from ..._formats.codebooks import Codebook, Minifloat
from ..._formats.format import Format
from ..._ir import expr as e
from ..._ir.elements import BFLOAT, HALF, INT4, UINT4, bits_of, narrowed, on_host
from ..._ir.expr import F32, DType, Expr
from ..._ir.primitives import Elementwise, FloatProduct, Fold
from ..._ir.view import View
from ..float_gemm import factors
from ..float_gemm.tiled import matrices_and_rows
from ..map import elementwise
from ..reduce import folding
from ..registry import Choice, Variant
from ..runtime.lowering import Lowering
from ..tuning import NO_TILE
from ..weights import Weights
from . import launch

_F16, _BF16 = np.dtype("float16"), np.dtype("uint16")
# Past this depth, a float32 total of runs would lose accuracy; and past the second, the tensor cores' own would.
_MOST_K, _MOST_K_HALF = 1 << 14, 1 << 16
_WHOLE_STAGES = 128  # a block that no stage cuts


def _left_format(product: FloatProduct) -> Format | None:
    """If the tensor cores can take its codes or steps as they are."""
    form = factors.left_form(product)
    return form.storage if form and (form.storage.is_affine or form.storage.is_float) else None


def _entries(storage: Codebook) -> tuple[Array, float]:
    """Divided by a power of two, to lie below 128; and that power."""
    unit = 2.0 ** (math.frexp(abs(storage.levels).max())[1] - 7)
    return storage.entries / np.float32(unit), unit


def _weights(product: FloatProduct, may_round: bool) -> Weights | None:
    """If the kernel can decode them."""
    form = factors.right_form(product)
    if form is None:
        return None
    if isinstance(storage := form.storage, Codebook) and not storage.keeps_nan:
        entries = _entries(storage)[0]
        if storage.bits > 4 or not (may_round or (scales.holds(entries, HALF) and scales.holds(entries, BFLOAT))):
            return None
    return factors.unpacked(product)


def _takes_gemv(gemm: Any) -> bool:
    """Planes of bfloat16 can hold any rows, but cannot meet float16 weights."""
    weights, left = _weights(gemm.product, gemm.product.is_half), _left_format(gemm.product)
    return weights is not None and (weights.codes.dtype != _F16 or (left is not None and left.dtype != _BF16))


def _takes_half(gemm: Any) -> bool:
    weights, left = _weights(gemm.product, True), _left_format(gemm.product)
    if weights is None or not gemm.product.is_half:
        return False
    return weights.codes.dtype != _BF16 or (left is not None and left.dtype != _F16)


def _lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    (product, epilogue), variant = gemm, chosen.variant.name
    product, form, warpgroups = _readable(lowering, product), factors.right_form(product), variant == "half"
    weights = factors.unpacked(product)
    assert form is not None and weights is not None
    if weights.intercept and not weights.block:  # the kernel takes intercepts only by blocks
        weights = weights._replace(block=_WHOLE_STAGES)
    storage = form.storage
    is_rounded = isinstance(storage, Codebook) and storage.bits <= 4 and not scales.holds(_entries(storage)[0], BFLOAT)
    rows, row_unit = _rows(lowering, product, weights, warpgroups or is_rounded)
    decoding, table_unit = _decoding(storage, rows.dtype)
    unit = None if weights.block else weights.scale
    if weights.block and warpgroups and weights.scale:
        batch = product.shape[:-2] if weights.matrices.extent > 1 else (1,) * (len(product.shape) - 2)
        headroom = 0 if storage.name == "float8_e5m2" else 7
        unit = _column_units(lowering, (*batch, 1, product.columns), headroom, weights)
    elif unit is not None:
        unit = unit.distinct()
    epilogue = factors.scaled(epilogue, product.acc, row_unit=row_unit, column_unit=unit, table_unit=table_unit)
    most_k, units = _MOST_K_HALF if warpgroups else _MOST_K, unit if weights.block else None
    launch.run(
        lowering,
        op,
        variant,
        rows,
        weights,
        product.acc,
        epilogue,
        warpgroups=warpgroups,
        most_k=most_k,
        units=units,
        decoding=decoding,
    )


def _readable(lowering: Lowering, product: FloatProduct) -> FloatProduct:
    """With scales and intercepts in float32, which are kept.

    The kernel widens codes of odd widths for each tile of rows. For several tiles it is quicker to do that once.
    """
    inputs, codes = dict(product.inputs), product.inputs["b"]
    if (bits := bits_of(codes.dtype)) % 4 and matrices_and_rows(product)[1] > launch.MOST_TILE_ROWS:
        wider = on_host(codes.dtype) if bits > 4 else INT4 if on_host(codes.dtype).kind == "i" else UINT4
        inputs["b"] = elementwise.converted(lowering, wider, codes)
    for name in ("b_scale", "b_intercept"):
        if (narrow := inputs.get(name)) is not None and narrow.dtype != F32:
            wide = lowering.derived(elementwise.converted, (F32,), narrow.stored())
            inputs[name] = wide._replace(shape=narrow.shape, blocks=narrow.blocks)
    return product._replace(inputs=inputs)


def _decoding(storage: Format, rows: DType) -> tuple[dict[str, int | str], View | None]:
    """The kernel's defines, and what its sums must then be multiplied by."""
    if not isinstance(storage, Codebook):
        return {}, None
    if isinstance(storage, Minifloat) and storage.bits == 8:
        return {"FRACTION": storage.fraction, "LAST_FINITE": storage.ends[1]}, None
    entries, unit = _entries(storage)
    bits = narrowed(np.resize(entries, 16), HALF if rows == _F16 else BFLOAT).view(np.uint16)
    return {"TABLE": ", ".join(map(str, bits))}, View.of(unit, F32)


def _unit(peak: Expr, headroom: int) -> Expr:
    """The power of two in which `peak` is below `2**headroom`. Its reciprocal is a normal float too."""
    return e.at_least(e.from_bits(e.bits_of(peak) & 0x7F800000) * 2.0 ** (1 - headroom), 2.0**-126)


def _column_units(lowering: Lowering, shape: Shape, headroom: int, weights: Weights) -> View:
    """A step of up to 448 times a scale of up to 128 units stays within float16. With less `headroom`, any does.

    Beside an intercept, steps are below 256, which leaves it room for 2**14 units. It may change without the scale.
    """
    assert weights.scale is not None
    units = lowering.derived(_units_of, (shape, headroom), weights.scale.stored())
    if weights.intercept is None:
        return units
    inputs = {"a": units, "b": lowering.derived(_units_of, (shape, 14), weights.intercept.stored())}
    larger, both = e.at_least(*(e.variable(name, F32) for name in inputs)), lowering.allocate(shape, F32)
    elementwise.run(lowering, "pack_right", Elementwise((larger,), (both,), inputs))
    return both


def _units_of(lowering: Lowering, shape: Shape, headroom: int, parameter: View) -> View:
    peak = Fold("peak", e.at_least, abs(e.variable("x", F32)))
    whole, unit = (*shape[:-2], math.prod(parameter.shape[-2:-1]), shape[-1]), _unit(peak.result, headroom)
    return folding.totals(lowering, "pack_right", whole, (len(shape) - 2,), peak, {"x": parameter}, unit)


def _rows(lowering: Lowering, product: FloatProduct, weights: Weights, in_halves: bool) -> tuple[View, View | None]:
    """The rows as the kernel takes them, and what each must be multiplied by."""
    a, matrices, left, wanted = product.a, weights.matrices.extent, _left_format(product), weights.codes.dtype
    value, inputs = product.left
    if wanted.itemsize == 1:
        wanted = _F16 if in_halves or (left is not None and left.dtype != _BF16) else _BF16
    if left is not None and left.dtype == wanted and (found := launch.in_place(a, matrices)):
        return found, None

    unit = None
    if left is not None and left.dtype == wanted:
        planes = [e.variable("a", wanted)]
    elif (form := factors.left_form(product)) and left is not None and left.is_affine:
        steps, unit = integers.steps(form).to(F32), inputs["a_scale"].distinct()
        planes = [steps] if wanted == _F16 else _bfloat_planes(steps, 1)
    elif wanted == _F16:
        peak = Fold("peak", e.at_least, e.select(abs(value) < math.inf, abs(value), 0))
        unit = folding.totals(lowering, "pack_left", a.shape, (a.ndim - 1,), peak, inputs, _unit(peak.result, 15))
        planes, inputs = [value * e.divide(1, e.variable("unit", F32))], {**inputs, "unit": unit}
    else:
        planes = _bfloat_planes(value, 2 if product.is_half or (left is not None and left.dtype == _F16) else 3)
    rows, outputs = launch.padded(lowering, len(planes), a.shape, wanted, matrices)
    elementwise.run(lowering, "pack_left", Elementwise(tuple(planes), tuple(outputs), inputs))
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
    Variant("half", _lower, frozenset({"wgmma"}), _takes_half, {NO_TILE: ("float large",)}),
    Variant("thin", _lower, frozenset({"mma"}), _takes_gemv, {NO_TILE: ("float vector", "float thin", "float large")}),
]
