"""LiteRT's default interpreter on x86: XNNPACK for the layers that it takes, and optimized kernels for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir import fixedpoint
from ..._ir.expr import F32, F64, I32, I64, Expr
from ..._ir.fixedpoint import split_multiplier
from .litert import LITERT
from .method import (
    Folder,
    Method,
    Runtime,
    Side,
    Table,
    alike,
    by_reciprocal,
    from_c,
    nearest_away,
    require,
    require_symmetric,
)
from .micro import of_dense
from .xnnpack import XNNPACK


def _either(first: Sequence[Method], second: Sequence[Method]) -> list[Method]:
    return [method._replace(otherwise=second[0]) for method in first]


def _scaled(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    """As the reference kernels scale, but the ties of the right shift go up."""
    high = fixedpoint.multiply(x, multiplier, e.at_most(shift, 0), "gemmlowp")
    return fixedpoint.shift_half_up(high, e.at_least(shift, 0).to(I64))


def _of_slopes(x: Side, out: Side, slope: Array) -> tuple[Array, ...]:
    require_symmetric(x, out)
    multiplier, shift = split_multiplier(abs(x.scale.astype(F64) * slope / out.scale))
    return (*split_multiplier(x.scale.astype(F64) / out.scale), -multiplier if slope < 0 else multiplier, shift)


def _leaky_relu(x: Expr, *parameters: Expr) -> Expr:
    """The slope's sign is in its multiplier."""
    above, below = (fixedpoint.multiply(x, *pair, "gemmlowp") for pair in (parameters[:2], parameters[2:]))
    return e.select(x < 0, below, above)


def _summed(a: Expr, b: Expr, widening: int, *parameters: Expr) -> Expr:
    """Each operand is rounded once."""
    a, b = (
        fixedpoint.multiply(x << widening, *pair, "single") for x, pair in ((a, parameters[:2]), (b, parameters[2:4]))
    )
    return fixedpoint.multiply(a + b, *parameters[4:], "gemmlowp")


def _squashing(op: str, powers: tuple[int, ...]) -> list[Method]:
    """It has other 16-bit kernels for inputs whose scales are those powers of two."""
    (wide,) = LITERT.taking(op, "int16 int16")

    def prepare(x: Side, out: Side) -> tuple[Any, ...]:
        scales = " or ".join(f"2**{power}" for power in powers)
        require(abs(np.log2(x.scale) - powers) >= 1e-3, f"an int16 input whose scale is not {scales}")
        return wide.prepare(x, out)

    return [*XNNPACK.methods[op], wide._replace(prepare=prepare)]


def _of_softmax(x: Side, out: Side, beta: Array) -> tuple[Array, Array]:
    LITERT.methods["softmax"][0].prepare(x, out, beta)  # it needs the same grids
    return from_c("expf", -x.scale * beta * np.arange(256, dtype=F32)), out.scale


def _softmax(x: Expr, fold: Folder, powers: Table, scale: Expr) -> Expr:
    power = powers(fold(e.at_least, x) - x)
    return nearest_away(power * (e.constant(1, F32) / (fold(e.add, power) * scale)))


def _of_corners(x: Side, *rest: Any) -> tuple[Array, ...]:
    """How far each pixel lies down and across, from the first of four corners, in 2,048ths."""
    return tuple(np.rint(share * 2048).astype(I32) for share in rest[-2:])


def _between(top: Expr, bottom: Expr, top_right: Expr, bottom_right: Expr, down: Expr, across: Expr) -> Expr:
    top, bottom = ((left << 11) + (right - left) * across for left, right in ((top, top_right), (bottom, bottom_right)))
    return ((top << 11) + (bottom - top) * down + (1 << 21)) >> 22


_TIES_UP = "Multiplier, rounding twice with ties up"
_BYTES = LITERT.taking("requantize", "int8 uint8, uint8 int8")[0]._replace(summary=_TIES_UP, formula=_scaled)
_DENSE = Method("int16 int8 int16", _TIES_UP, of_dense, _scaled, "multiplier shift", bound=LITERT.bound)
(_PLAIN_SUM,) = LITERT.taking("add", alike("int16", 2))
_SUM = _PLAIN_SUM._replace(summary="Three multipliers, two rounding once unless broadcast", formula=_summed)
_SLOPES = Method(
    "int16 int16",
    "Multiplier, rounding twice",
    _of_slopes,
    _leaky_relu,
    "multiplier shift slope_multiplier slope_shift",
)
_FILTERS, _WIDE = "int16 int8 int16", alike("int16", 2)
# The optimized kernels that give the reference kernels' codes.
_AS_REFERENCE = {
    "requantize": "int8 int16, int16 int8, int16 int16, int16 int32, int32 int8, int32 int16",
    **dict.fromkeys(("conv2d", "conv_transpose2d", "linear"), _FILTERS),
    **dict.fromkeys(("matmul", "subtract", "multiply"), _WIDE),
    "prelu": f"{alike('int8 uint8', 2)}, {_FILTERS}",
    **dict.fromkeys(("max_pool2d", "mean", "softmax"), "int16 int16"),
    **dict.fromkeys(("avg_pool2d", "concatenate", "relu", "hardswish"), alike("int8 uint8 int16", 1)),
}
_METHODS = {
    **XNNPACK.methods,
    "quantize": _either(
        [by_reciprocal()._replace(types="float32 int8, float32 uint8, float32 int16")], LITERT.methods["quantize"]
    ),
    "requantize": [*_either(XNNPACK.methods["requantize"], [_BYTES]), _BYTES],
    "add": [*XNNPACK.methods["add"], _SUM._replace(broadcasts=False, otherwise=_PLAIN_SUM)],
    "sigmoid": _squashing("sigmoid", (-12,)),
    "tanh": _squashing("tanh", (-12, -11)),
    "linear": _either(XNNPACK.methods["linear"], [_DENSE]),
    "matmul": _either(XNNPACK.methods["matmul"], LITERT.taking("matmul", alike("int8", 2))),
    "leaky_relu": [*_either(XNNPACK.methods["leaky_relu"], LITERT.methods["leaky_relu"]), _SLOPES],
    "resize": [Method(alike("int8 uint8", 4), "In 2,048ths, ties up", _of_corners, _between)],
    "softmax": [
        Method("int8 int8, uint8 uint8, int8 int16", "float32, in order", _of_softmax, _softmax, "powers", tables=1)
    ],
}
LITERT_DEFAULT = Runtime(
    "litert-default",
    _METHODS | {op: [*_METHODS.get(op, ()), *LITERT.taking(op, types)] for op, types in _AS_REFERENCE.items()},
    XNNPACK.bound,
)

# A model chooses these for a layer: by a 16 x 8 product's int32 bias, and for a 16-bit sum of tensors of one shape.
IN_VECTORS = Runtime(LITERT_DEFAULT.name, {"conv2d": [_DENSE], "linear": [_DENSE], "add": [_SUM]}, LITERT.bound)
