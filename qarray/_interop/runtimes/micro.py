"""TensorFlow Lite Micro, with its reference kernels and with CMSIS-NN's. Most methods are LiteRT's, for fewer types."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from ..._base.checks import Array
from ..._ir.expr import F32, F64, I32
from ..._ir.fixedpoint import INT32_MAX, split_multiplier
from .litert import LITERT
from .litert_functions import _exp, _fraction, _halved, _times, shortened
from .method import Method, Runtime, Side, alike, by_table, from_c, half_away, require, require_grid


def of_dense(x: Side, w: Side, out: Side) -> tuple[Array, Array]:
    """The ratio that LiteRT keeps in float64, as a multiplier."""
    return split_multiplier(*LITERT.methods["linear"][0].prepare(x, w, out))


def _of_wide_dense(*sides: Side) -> tuple[Array, Array]:
    multiplier, shift = of_dense(*sides)
    return (shortened(multiplier) << 16).astype(I32), shift


def _of_floats(x: Side, out: Side) -> tuple[Array]:
    require(out.scale.size == 1, "one scale")
    return (out.scale,)


def _relu6(x: Side, out: Side) -> Array:
    """It clamps the input's codes, whatever the result's grid is."""
    return np.asarray(np.clip(x.steps, 0, half_away(6 / x.scale)) + x.offset - out.offset)


def _interpolated(function: Callable[[Array], Array], reach: int, offset: int) -> Array:
    """LiteRT's table of a function for a 16-bit softmax, but worked out in float32."""
    ends = np.array([-32768, 32767], F32)
    (low, high), (least, most) = (ends - offset) * (F32.type(reach) / 65535), ends * (F32.type(2) / 65535)
    step, unit = (high - low) / 512, 65536 / (most - least)
    knots = low + np.arange(513, dtype=F32) * step
    exact, middle = function(knots) * unit, half_away(function(knots[:-1] + step / 2) * unit)
    error = half_away((exact[1:] + half_away(exact[:-1])) / 2) - middle
    return np.clip(half_away(exact) - np.append(half_away(error / 2), 0), *ends).astype(I32)


def _of_wide_softmax(x: Side, out: Side, beta: Array) -> tuple[Array, ...]:
    tables = (
        _interpolated(functools.partial(from_c, "expf"), 10, 32767),
        _interpolated(lambda t: 1 / (1 + t), 1, -32768),
    )
    return (*tables, *_WIDE_SOFTMAX.prepare(x, out, beta)[2:])


def reciprocal(half: Array) -> Array:
    """From 1/2..1 in Q0.31 to Q2.29, by three of Newton's steps."""
    inverse = _times(half, -_fraction(32 / 17, 29)) + _fraction(48 / 17, 29)
    for _ in range(3):
        inverse += _times(inverse, (1 << 29) - _times(half, inverse)) << 2
    return np.asarray(inverse)


def _squashed(x: Side, out: Side, is_tanh: bool) -> Array:
    """The input becomes Q4.27, which is its double in Q5.26. Both functions follow from 2 / (1 + exp(-|x|))."""
    require_grid(out, 2.0 ** (is_tanh - 8), 0 if is_tanh else -128)
    multiplier, shift = map(int, split_multiplier(x.scale.astype(F64) * 2**27))
    require(-31 < shift <= 0 < multiplier, "an input whose scale lies in 2**-28..8")
    is_near = abs(x.steps) < (15 << 27) >> -shift
    t = _times(x.steps * is_near << -shift, multiplier)
    doubled = reciprocal((_exp(-abs(t), 27 - is_tanh) + 2**31) >> 1)
    if is_tanh:
        found = np.sign(t) * np.minimum(doubled - (1 << 29) << 2, INT32_MAX)
    else:
        found = np.minimum(doubled << 1, INT32_MAX)
        found = np.where(t == 0, 1 << 30, np.where(t < 0, INT32_MAX - found, found))
    return np.where(is_near, _halved(found, 23 + is_tanh), np.sign(x.steps) * 256)


def _squashing(op: str) -> list[Method]:
    narrow = by_table("int8 int8", "Fixed point", functools.partial(_squashed, is_tanh=op == "tanh"))
    return [narrow, *LITERT.taking(op, "int16 int16")]


(_WIDE_SOFTMAX,) = LITERT.taking("softmax", "int16 int16")
_SIGNED, _FILTERS = "int8 int16", "int8 int8 int8, int16 int8 int16"
_NARROW, _WIDE = LITERT.taking("conv2d", _FILTERS)
MICRO = Runtime(
    "tflite-micro",
    {
        "quantize": [x._replace(prepare=_of_floats) for x in LITERT.taking("quantize", "float32 int8, float32 int16")],
        "requantize": LITERT.taking(
            "requantize",
            "int8 int8, int8 uint8, uint8 int8, int8 int16, int16 int8, int16 int16, int16 int32, int32 int8, "
            "int32 int16",
        ),
        **{op: LITERT.taking(op, _FILTERS) for op in ("conv2d", "conv_transpose2d")},
        "linear": [_NARROW._replace(prepare=of_dense), _WIDE._replace(prepare=_of_wide_dense)],
        **{op: LITERT.taking(op, alike(_SIGNED, 2)) for op in ("matmul", "add", "subtract", "multiply")},
        "prelu": LITERT.taking("prelu", _FILTERS),
        **{op: LITERT.taking(op, alike(_SIGNED, 1)) for op in ("max_pool2d", "avg_pool2d", "mean")},
        "resize": LITERT.taking("resize", alike("int8", 4)),
        "softmax": [
            *LITERT.taking("softmax", "int8 int8, int8 int16"),
            _WIDE_SOFTMAX._replace(prepare=_of_wide_softmax),
        ],
        **{op: _squashing(op) for op in ("sigmoid", "tanh")},
        **{op: LITERT.taking(op, alike(_SIGNED, 1)) for op in ("relu", "leaky_relu")},
        "hardswish": LITERT.taking("hardswish", "int8 int8"),
    },
    LITERT.bound,
)

# CMSIS-NN's kernels are written to give the reference kernels' codes, and those do what it has no kernel for.
CMSIS_NN = Runtime(
    "cmsis-nn",
    {**MICRO.methods, "softmax": [*MICRO.methods["softmax"], *LITERT.taking("softmax", "uint8 uint8")]},
    MICRO.bound,
)

# A model chooses these for a layer: by a 16 x 8 product's int32 bias, and for RELU6.
WITH_32_BIT_SUMS = dataclasses.replace(
    MICRO, methods={op: [MICRO.methods[op][0]._replace(types="int16 int8 int16")] for op in ("conv2d", "linear")}
)
# Its bounds, 0 and 6, are in its table, and so are moved out of every grid's range.
WITH_RELU6 = Runtime(
    MICRO.name, {"relu": [by_table(alike(_SIGNED, 1), "Exact", _relu6)]}, lambda limit, out: (limit - 3) * 2.0**20
)
