"""ONNX Runtime's QLinear operators on x86 with AVX2 or later."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir.expr import F32, I32, Expr
from .method import (
    Folder,
    Method,
    Pool,
    Runtime,
    Side,
    alike,
    by_ratio,
    by_table,
    fused,
    greatest,
    nearest,
    require,
    total,
)

_BOTH = "int8 uint8"
# Its sigmoid is 1/2 + x P(x²) / Q(x²). The highest powers come first.
_P = (4.37031012579801e-11, 1.15627324459942e-07, 6.08574864600143e-05, 8.51377133304701e-03, 2.48287947061529e-01)
_Q = (
    *(6.10247389755681e-13, 5.76102136993427e-09, 6.29106785017040e-06),
    *(1.70198817374094e-03, 1.16817656904453e-01, 9.93151921023180e-01),
)


def _pairs(storages: str) -> str:
    return ", ".join(f"{x} {y}" for x in storages.split() for y in storages.split())


def _of_sum(a: Side, b: Side, out: Side) -> tuple[Array, ...]:
    first, second = a.scale / out.scale, b.scale / out.scale
    constant = out.offset.astype(F32) - fused(first, a.offset, second * b.offset.astype(F32))
    return first, second, constant, a.offset, b.offset, out.offset


def _sum(a: Expr, b: Expr, first: Expr, second: Expr, constant: Expr, *offsets: Expr) -> Expr:
    return (
        nearest(fused((a + offsets[0]).to(F32), first, fused((b + offsets[1]).to(F32), second, constant))) - offsets[2]
    )


def _product(a: Expr, b: Expr, ratio: Expr, offset: Expr) -> Expr:
    return nearest((a * b).to(F32) * ratio + offset.to(F32)) - offset


def _of_mean(x: Side, out: Side, count: int) -> tuple[Array]:
    ratio = x.scale / (out.scale * F32.type(count))
    require(2**-32 <= ratio < 256, "a ratio of scales within 2**-32..256, with the count")
    return (ratio,)


def _of_pool(x: Side, out: Side, pool: Pool) -> tuple[Any, ...]:
    return pool.is_whole, x.scale, out.scale, out.offset


def _pooled(x: Expr, fold: Folder, count: Expr, is_whole: bool, scale: Expr, out_scale: Expr, offset: Expr) -> Expr:
    """A window that is the whole image is a mean."""
    if is_whole:
        return nearest(total(x, fold).to(F32) * (scale / (out_scale * count.to(F32))))
    return nearest(fold(e.add, x.to(F32) * scale) / count.to(F32) / out_scale + offset.to(F32)) - offset


def _sigmoid(x: Side, out: Side) -> Array:
    t = np.clip(x.values, -18, 18)
    odd, even = (functools.reduce(lambda p, c: fused(p, t * t, c), np.array(terms, F32)) for terms in (_P, _Q))
    return np.rint(np.maximum(odd * t / even + F32.type(0.5), 0) / out.scale)


def _leaky_relu(x: Side, out: Side, slope: Array) -> Array:
    return np.rint(np.where(x.values < 0, x.values * slope, x.values) / out.scale)


_PRODUCTS = [by_ratio("int8 int8 int8, uint8 int8 uint8, uint8 uint8 uint8")]
_DIVIDED = "Divided, ties to even"
ONNXRUNTIME = Runtime(
    "onnxruntime",
    {
        "quantize": [
            Method(
                ", ".join(f"float32 {x}" for x in ("int8", "uint8", "int16", "uint16")),
                _DIVIDED,
                lambda x, out: (out.scale,),
                lambda x, scale: nearest(x / scale),
            )
        ],
        "requantize": [
            Method(
                _pairs("int8 uint8 int16 uint16"),
                _DIVIDED,
                lambda x, out: (x.scale, out.scale),
                lambda x, scale, out_scale: nearest(x.to(F32) * scale / out_scale),
            )
        ],
        **dict.fromkeys(("conv2d", "linear", "matmul"), _PRODUCTS),
        "add": [Method(alike(_BOTH, 2), "Fused multiply-adds of codes", _of_sum, _sum, broadcasts=False)],
        "multiply": [
            Method(
                alike(_BOTH, 2),
                "float32 ratio, offset before rounding",
                lambda a, b, out: (a.scale * b.scale / out.scale, out.offset.astype(I32)),
                _product,
            )
        ],
        "max_pool2d": [greatest(alike(_BOTH, 1))],
        "avg_pool2d": [Method(alike(_BOTH, 1), "float32 sums, in order", _of_pool, _pooled)],
        "mean": [
            Method(
                alike(_BOTH, 1),
                _PRODUCTS[0].summary,
                _of_mean,
                lambda x, fold, ratio: nearest(total(x, fold).to(F32) * ratio),
            )
        ],
        "sigmoid": [by_table(alike(_BOTH, 1), "A rational function", _sigmoid)],
        "leaky_relu": [by_table(alike(_BOTH, 1), _DIVIDED, _leaky_relu)],
    },
    lambda limit, out: np.rint(limit.astype(F32) / out.scale),
)
