"""XNNPACK on x86, as LiteRT calls it by default."""

from __future__ import annotations

import math

import numpy as np

from ..._base.checks import Array
from ..._ir.expr import F32, F64, I32, I64, Expr
from .method import (
    Folder,
    Method,
    Runtime,
    Side,
    alike,
    by_ratio,
    by_reciprocal,
    by_table,
    from_c,
    greatest,
    nearest,
    require,
    require_symmetric,
    total,
)

_BOTH = "int8 uint8"


def _check_weights(x: Side, w: Side, out: Side) -> None:
    require_symmetric(*[w] * w.storage.signed, role="weights")
    require(w.storage.signed or w.scale.size == 1, "uint8 weights with one scale")
    require(x.scale * w.scale / out.scale < 256, "a ratio of scales below 256")


def _of_sum(sign: int, a: Side, b: Side, out: Side) -> tuple[Array, ...]:
    """The larger multiplier has 21 bits."""
    ratios = np.array([a.scale / out.scale, b.scale / out.scale])
    require((ratios >= 2**-10) & (ratios < 256), "each operand's scale within 2**-10..256 times the result's")
    shift = 21 - np.frexp(ratios.max())[1]
    first, second = np.rint(np.ldexp(ratios, shift)).astype(I32)
    return first, second * I32.type(sign), shift.astype(I32), I32.type(1 << shift - 1)


def _sums(sign: int) -> list[Method]:
    def formula(a: Expr, b: Expr, first: Expr, second: Expr, shift: Expr, half: Expr) -> Expr:
        return (a * first + b * second + half) >> shift

    names = "a_multiplier b_multiplier shift"
    return [Method(alike(_BOTH, 2), "21-bit multipliers, ties up", lambda *x: _of_sum(sign, *x), formula, names)]


def _of_product(a: Side, b: Side, out: Side) -> tuple[Array]:
    ratio = a.scale * b.scale / out.scale
    require(2**-16 <= ratio < 256, "a ratio of scales within 2**-16..256")
    return (ratio,)


def _quantized(real: Array, out: Side) -> Array:
    return np.rint(real * (1 / out.scale) + out.offset.astype(F32)) - out.offset


def _scaled(x: Side, ratio: Array, shift: int = 8) -> Array:
    """By a multiplier with so many bits after the point, with ties up."""
    require(2**-8 <= abs(ratio) < 2**7, "ratios of scales within 2**-8..128")
    return (x.steps * int(np.rint(2**shift * ratio)) + (1 << shift - 1)) >> shift


def _requantized(x: Side, out: Side) -> Array:
    ratio = x.scale / out.scale
    return _scaled(x, ratio, 15 - max(math.frexp(ratio)[1], 0))


def _leaky_relu(x: Side, out: Side, slope: Array) -> Array:
    return np.where(x.steps < 0, _scaled(x, x.scale / out.scale * slope), _scaled(x, x.scale / out.scale))


def _sigmoid(x: Side, out: Side) -> Array:
    power = np.exp(np.clip(x.values.astype(F64), -100, 100))
    return _quantized((power / (1 + power)).astype(F32), out)


def _tanh(x: Side, out: Side) -> Array:
    return _quantized(from_c("tanhf", x.values), out)


def _of_mean(x: Side, out: Side, count: int) -> tuple[Array, ...]:
    ratio = x.scale / out.scale * (1 / F32.type(count))
    whole = x.offset.astype(I64) * count
    return ratio, whole, out.offset.astype(F32) - whole.astype(F32) * ratio, out.offset


def _mean(x: Expr, fold: Folder, ratio: Expr, whole: Expr, constant: Expr, offset: Expr) -> Expr:
    """Of the codes themselves."""
    return nearest((total(x, fold) + whole).to(F32) * ratio + constant) - offset


_PRODUCTS = [by_ratio(alike(_BOTH, 2), _check_weights)]
_TABLE, _SHORT = "float32, offset before rounding", "Multiplier in 256ths, ties up"
XNNPACK = Runtime(
    "xnnpack",
    {
        "quantize": [by_reciprocal()],
        "requantize": [by_table(alike(_BOTH, 1), "15-bit multiplier, ties up", _requantized)],
        **dict.fromkeys(("conv2d", "conv_transpose2d", "linear"), _PRODUCTS),
        "matmul": [by_ratio("int8 int8 int8", _check_weights)],
        "add": _sums(1),
        "subtract": _sums(-1),
        "multiply": [
            Method(
                alike(_BOTH, 2),
                _PRODUCTS[0].summary,
                _of_product,
                lambda a, b, ratio: nearest((a * b).to(F32) * ratio),
                "ratio",
            )
        ],
        "max_pool2d": [greatest(alike(_BOTH, 1))],
        "mean": [Method(alike(_BOTH, 1), _TABLE, _of_mean, _mean)],
        "sigmoid": [by_table(alike(_BOTH, 1), _TABLE, _sigmoid)],
        "tanh": [by_table(alike(_BOTH, 1), _TABLE, _tanh)],
        "leaky_relu": [by_table(alike(_BOTH, 1), _SHORT, _leaky_relu)],
    },
    lambda limit, out: np.rint(limit.astype(F32) / out.scale + out.offset.astype(F32)) - out.offset,
)
