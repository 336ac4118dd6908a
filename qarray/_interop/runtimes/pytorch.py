"""PyTorch's quantized operators with its x86 engine, on a CPU with AVX-512 VNNI and no AMX."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir.expr import F32, F64, I32, Expr
from .method import (
    Folder,
    Method,
    Pool,
    Runtime,
    Side,
    alike,
    by_reciprocal,
    by_table,
    fused,
    greatest,
    nearest,
    require,
    require_grid,
    require_symmetric,
    total,
)

_BOTH = "int8 uint8"
_MOST_GROUPS = 100  # oneDNN does convolutions of up to so many, and FBGEMM the others


def _of_linear(x: Side, w: Side, out: Side, bias: Array, groups: int) -> tuple[Array, ...]:
    scale = x.scale * w.scale
    return (scale / out.scale, *((bias, 1 / scale) if w.scale.size == 1 else (bias / scale, F32.type(1))))


def _linear(acc: Expr, ratio: Expr, bias: Expr, inverse: Expr) -> Expr:
    return nearest(fused(bias, inverse, acc.to(F32)) * ratio)


def _of_convolution(x: Side, w: Side, out: Side, bias: Array, groups: int) -> tuple[Array, ...]:
    """The input's scale is handed on as its reciprocal."""
    require_symmetric(w, role="weights")
    if groups > _MOST_GROUPS:  # with one scale, how the bias is rounded depends on the shapes
        require(w.scale.size > 1 or not bias.any(), f"a scale for each filter, or no bias, past {_MOST_GROUPS} groups")
        one, scale = F32.type(1), x.scale * w.scale
        return one, one, bias / scale, scale / out.scale, I32.type(0)
    return 1 / (1 / x.scale), w.scale, bias, 1 / out.scale, out.offset


def _convolution(acc: Expr, x_scale: Expr, w_scale: Expr, bias: Expr, inverse: Expr, offset: Expr) -> Expr:
    return nearest((acc.to(F32) * x_scale * w_scale + bias) * inverse + offset.to(F32)) - offset


def _of_sum(a: Side, b: Side, out: Side) -> tuple[Array, ...]:
    return (*(p for x in (a, b) for p in (x.offset, x.scale, -x.scale * x.offset.astype(F32))), 1 / out.scale)


def _sum(a: Expr, b: Expr, *parameters: Expr) -> Expr:
    first, second = (fused((x + p[0]).to(F32), p[1], p[2]) for x, p in ((a, parameters), (b, parameters[3:])))
    return nearest((first + second) * parameters[-1])


def _of_pool(x: Side, out: Side, pool: Pool) -> tuple[Array, ...]:
    """With channels last it adds the offset after rounding, and otherwise before."""
    require_grid(out, float(x.scale), int(x.offset))
    return (np.zeros_like(x.offset) if pool.is_channels_last else x.offset,)


def _pooled(x: Expr, fold: Folder, count: Expr, offset: Expr) -> Expr:
    return nearest(total(x, fold).to(F32) * e.divide(1, count.to(F32)) + offset.to(F32)) - offset


def _activation(function: Any, error: float = 0) -> list[Method]:
    """Its own `function` may be off by that share, and is then not known where that could move a code."""

    def steps(x: Side, out: Side, *numbers: Array) -> Array:
        real = function(x.values, *numbers).astype(F32)
        low, high = (np.rint(real * F32.type(1 + side * error) * (1 / out.scale)) for side in (-1, 1))
        require((low == high) | (x.steps == 0), "grids on which no value lies within its function's error of a tie")
        return np.rint(real * (1 / out.scale))

    return [by_table(alike(_BOTH, 1), "Times `1 / scale`, ties to even", steps)]


PYTORCH = Runtime(
    "pytorch",
    {
        "quantize": [by_reciprocal()],
        "conv2d": [
            Method("uint8 int8 uint8", "float32 values and bias", _of_convolution, _convolution, takes_bias=True)
        ],
        "linear": [Method("uint8 int8 uint8", "float32 ratio and bias", _of_linear, _linear, takes_bias=True)],
        "add": [Method(alike(_BOTH, 2), "float32 values", _of_sum, _sum)],
        "multiply": [
            Method(
                alike(_BOTH, 2),
                "float32 ratio, ties to even",
                lambda a, b, out: (a.scale * b.scale * (1 / out.scale),),
                lambda a, b, ratio: nearest((a * b).to(F32) * ratio),
                "ratio",
            )
        ],
        "max_pool2d": [greatest(alike(_BOTH, 1))],
        "avg_pool2d": [Method(alike(_BOTH, 1), "Times `1 / count`", _of_pool, _pooled)],
        "sigmoid": _activation(lambda x: 1 / (1 + np.exp(-x.astype(F64))), 2**-23),
        "tanh": _activation(lambda x: np.tanh(x.astype(F64)), 2**-23),
        "leaky_relu": _activation(lambda x, slope: np.where(x < 0, x * slope, x)),
        "hardswish": _activation(lambda x: x * np.clip(x + 3, 0, 6) / 6),
    },
    lambda limit, out: np.rint(limit.astype(F32) * (1 / out.scale)),
)
