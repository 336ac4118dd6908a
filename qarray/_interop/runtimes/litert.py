"""LiteRT's reference kernels: products, elementwise arithmetic and averages."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir import fixedpoint
from ..._ir.expr import F32, F64, I32, I64, Expr
from ..._ir.fixedpoint import split_multiplier
from . import litert_elementary, litert_functions
from .method import (
    Folder,
    Method,
    Pool,
    Runtime,
    Side,
    alike,
    by_table,
    greatest,
    half_away,
    nearest_away,
    require,
    require_grid,
    require_symmetric,
    total,
)

_ALL, _TWICE = "int8 uint8 int16", "Multiplier, rounding twice"
_scaled = functools.partial(fixedpoint.multiply, rule="gemmlowp")
_multiplying = functools.partial(Method, names="multiplier shift")
_scaled_once = functools.partial(fixedpoint.multiply_wide, rule="single")


def _no_wide_offsets(*sides: Side) -> None:
    require_symmetric(*(side for side in sides if side.storage.bits == 16))


def _exact_ratio(x: Side, w: Side, out: Side) -> Array:
    return x.scale.astype(F64) * w.scale / out.scale


def _of_filters(x: Side, w: Side, out: Side) -> tuple[Array, Array]:
    require_symmetric(w, role="weights")
    _no_wide_offsets(x, out)
    return split_multiplier(_exact_ratio(x, w, out))


def _of_tensors(x: Side, w: Side, out: Side) -> tuple[Array, Array]:
    require(w.scale.size == 1, f"{w.storage.name} with one scale there")
    require_symmetric(*[x, w, out] * (x.storage.bits == 16))
    return split_multiplier(_exact_ratio(x, w, out))


def _in_16_bits(prepare: Any, *sides: Side) -> tuple[Array, Array]:
    multiplier, shift = prepare(*sides)
    return (litert_functions.shortened(multiplier) << 16).astype(I32), shift


def _of_dense(x: Side, w: Side, out: Side) -> tuple[Array]:
    require(w.scale.size == 1 or w.storage.signed, "uint8 weights with one scale")
    require_symmetric(*[w] * (w.scale.size > 1 or x.storage.bits == 16), role="weights")
    _no_wide_offsets(x, out)
    return (_exact_ratio(x, w, out),)


def _of_sum(a: Side, b: Side, out: Side) -> tuple[Any, ...]:
    """Both operands are widened, and brought to twice the larger scale."""
    _no_wide_offsets(a, b, out)
    widening, common = 15 if out.storage.bits == 16 else 20, 2 * np.maximum(a.scale, b.scale).astype(F64)
    ratios = (a.scale / common, b.scale / common, common / (out.scale.astype(F64) * 2**widening))
    return (widening, *(x for ratio in ratios for x in split_multiplier(ratio)))


def _summed(op: Callable[[Expr, Expr], Expr], a: Expr, b: Expr, widening: int, *parameters: Expr) -> Expr:
    return _scaled(
        op(_scaled(a << widening, *parameters[:2]), _scaled(b << widening, *parameters[2:4])), *parameters[4:]
    )


def _of_squared_difference(a: Side, b: Side, out: Side) -> tuple[Any, ...]:
    common = 2 * np.maximum(a.scale, b.scale).astype(F64)
    ratios = (a.scale / common, b.scale / common, common * common / (out.scale * 2**14))
    return (7, *(x for ratio in ratios for x in split_multiplier(ratio)))


def _squared_difference(a: Expr, b: Expr) -> Expr:
    return (a - b) * (a - b)


def _of_powers(a: Side, b: Side, out: Side) -> tuple[Array, Array]:
    require_symmetric(a, b, out)
    left, right = (np.rint(np.log2(out.scale) - np.log2(x.scale)).astype(I32) for x in (a, b))
    require(min(left, right) == 0 and max(left, right) < 32, "one operand on the result's scale, and none coarser")
    return left, right


def _summed_powers(op: e.Op, a: Expr, b: Expr, left: Expr, right: Expr) -> Expr:
    return op(*(fixedpoint.shift_half_away(x.to(I64), shift.to(I64)) for x, shift in ((a, left), (b, right))))


def _of_product(a: Side, b: Side, out: Side) -> tuple[Array, Array]:
    _no_wide_offsets(a, b, out)
    return split_multiplier(_exact_ratio(a, b, out))


def _of_prelu(x: Side, slope: Side, out: Side) -> tuple[Array, ...]:
    return (*_of_ratio(x, out), *_of_product(x, slope, out))


def _prelu(x: Expr, slope: Expr, *parameters: Expr) -> Expr:
    return e.select(x < 0, _scaled(x * slope, *parameters[2:]), _scaled(x, *parameters[:2]))


def _of_pool(x: Side, out: Side, pool: Pool) -> tuple[Array]:
    require(not pool.includes_padding, "count_include_pad=False")
    require_grid(out, float(x.scale), int(x.offset))
    return (x.offset,)


def _pooled(x: Expr, fold: Folder, count: Expr, offset: Expr) -> Expr:
    """The mean of the codes themselves, with ties away from code 0."""
    count, offset = count.to(I64), offset.to(I64)
    codes = total(x, fold) + count * offset
    size = e.quotient(abs(codes) + (count >> 1), count)
    return e.select(codes < 0, -size, size) - offset


def _of_ratio(x: Side, out: Side) -> tuple[Array, Array]:
    return split_multiplier(x.scale.astype(F64) / out.scale)


def _totalled(x: Expr, fold: Folder, *parameters: Expr) -> Expr:
    return _scaled(total(x, fold), *parameters)


def _of_mean(x: Side, out: Side, count: int) -> tuple[Array, Array]:
    """The multiplier is divided by the count, rounding down."""
    _no_wide_offsets(x, out)
    multiplier, shift = map(int, _of_ratio(x, out))
    more = min(count.bit_length() - 1, 32, 31 - shift)
    return np.array((multiplier << more) // count, I32), np.array(shift + more, I32)


def _rescaled(x: Side, out: Side) -> Array:
    ratio = x.scale * (1 / out.scale)
    return half_away((x.steps + x.offset).astype(F32) * ratio - x.offset.astype(F32) * ratio)


def _of_corners(x: Side, *rest: Any) -> tuple[Array, ...]:
    """The numbers say how far each pixel lies down and across, from the first of four corners."""
    return (*rest[-2:], x.offset)


def _between(*terms: Expr) -> Expr:
    down, across, offset = (terms[4] * 1024).to(I64), (terms[5] * 1024).to(I64), terms[6].to(I64)
    shares = [y * x for x in (1024 - across, across) for y in (1024 - down, down)]
    found = functools.reduce(e.add, [(x.to(I64) + offset) * share for x, share in zip(terms, shares)])
    return fixedpoint.shift_half_away(found, e.constant(20, I64)) - offset


def _between_floats(*terms: Expr) -> Expr:
    down, across, offset = terms[4:]
    shares = [(y, x) for x in (1 - across, across) for y in (1 - down, down)]
    found = functools.reduce(e.add, [(code + offset).to(F32) * y * x for code, (y, x) in zip(terms, shares)])
    return (found + 0.5).to(I32) - offset


def _sums(op: Callable[..., Expr], storages: str = _ALL, prepare: Callable[..., Any] = _of_sum) -> list[Method]:
    names = "widening a_multiplier a_shift b_multiplier b_shift multiplier shift"
    return [Method(alike(storages, 2), "Three multipliers", prepare, functools.partial(_summed, op), names)]


_SHORT = "16-bit multiplier, rounding once"
_CONVOLUTIONS = [
    _multiplying("int8 int8 int8", _TWICE, _of_filters, _scaled),
    _multiplying("uint8 uint8 uint8", _TWICE, _of_tensors, _scaled),
    _multiplying("int16 int8 int16", _SHORT, functools.partial(_in_16_bits, _of_filters), _scaled_once),
]
_REQUANTIZED = "int8 int8, int8 uint8, uint8 int8, uint8 uint8, int8 int16, int16 int8, int16 int16, int16 int32, "

LITERT = Runtime(
    "litert",
    {
        "quantize": [
            Method(
                "float32 int8, float32 uint8, float32 int16",
                "Divided, ties away",
                lambda x, out: (out.scale,),
                lambda x, scale: nearest_away(x / scale),
            )
        ],
        "requantize": [_multiplying(_REQUANTIZED + "int32 int8, int32 int16", _TWICE, _of_ratio, _scaled)],
        "conv2d": _CONVOLUTIONS,
        "conv_transpose2d": _CONVOLUTIONS,
        "linear": [
            Method(
                "int8 int8 int8, uint8 uint8 uint8, int16 int8 int16",
                "float64 ratio, ties away",
                _of_dense,
                lambda acc, ratio: nearest_away(acc.to(F64) * ratio),
                "ratio",
                needs_float64=True,
            )
        ],
        "matmul": [
            _multiplying("int8 int8 int8", _TWICE, _of_tensors, _scaled),
            _multiplying(
                "int16 int16 int16, int16 int8 int16", _SHORT, functools.partial(_in_16_bits, _of_tensors), _scaled_once
            ),
        ],
        "add": _sums(e.add),
        "subtract": _sums(e.subtract),
        "squared_difference": _sums(_squared_difference, "int8", _of_squared_difference),
        "multiply": [_multiplying(alike(_ALL, 2), _TWICE, _of_product, lambda a, b, *rest: _scaled(a * b, *rest))],
        "prelu": [
            _multiplying(
                alike("int8 uint8", 2) + ", int16 int8 int16",
                _TWICE,
                _of_prelu,
                _prelu,
                names="multiplier shift slope_multiplier slope_shift",
            )
        ],
        "max_pool2d": [greatest(alike(_ALL, 1))],
        "avg_pool2d": [Method(alike(_ALL, 1), "Of codes, ties away", _of_pool, _pooled)],
        "mean": [_multiplying(alike(_ALL, 1), _TWICE, _of_mean, _totalled)],
        "sum": [_multiplying(alike(_ALL, 1), _TWICE, _of_ratio, _totalled)],
        "concatenate": [by_table(alike("uint8", 1), "float32, ties away", _rescaled)],
        "resize": [
            Method(alike("int8 int16", 4), "In 1,024ths, ties away", _of_corners, _between),
            Method(alike("uint8", 4), "float32, ties up", _of_corners, _between_floats),
        ],
        **litert_functions.METHODS,
        **litert_elementary.METHODS,
    },
    lambda limit, out: half_away(limit.astype(F32) / out.scale),
)

# A model chooses these for a layer: by a 16 x 8 convolution's int32 bias, and by a sum's `pot_scale_int16`.
WITH_32_BIT_SUMS = dataclasses.replace(
    LITERT,
    methods=dict.fromkeys(
        ("conv2d", "conv_transpose2d"), (_multiplying("int16 int8 int16", _TWICE, _of_filters, _scaled),)
    ),
)
WITH_POWERS_OF_TWO = dataclasses.replace(
    LITERT,
    methods={
        op.name: [Method(alike("int16", 2), "Shifts", _of_powers, functools.partial(_summed_powers, op))]
        for op in (e.add, e.subtract)
    },
)
