"""TFLite's operators that round. Each gives a call of one of qarray's operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import nn
from ..._array import QArray
from ..._base.checks import Shape
from ..._ops import creation, founding
from ..._ops.matmul import matmul
from ..._ops.runtimes import by_runtime
from ...testing._call import Call
from ..runtimes import litert
from ..runtimes.table import runtime_for
from .operands import Operands, merged, on_grid

_ACTIVATIONS = {0: None, 1: "relu", 2: (-1, 1), 3: "relu6"}
_PADDINGS = {0: "same", 1: "valid"}


class Step(NamedTuple):
    """The result of the call holds the batch and then `first`, followed by the call's own axes from `rest` on."""

    call: Call
    first: Shape = ()
    rest: int = 1

    def shaped(self, result: Any, count: int) -> Any:
        return result.reshape(count, *self.first, *result.shape[self.rest :])


def _result(given: Operands) -> dict[str, Any]:
    if given.out.qtype is None or given.out.qtype.storage == "float32":
        raise ValueError(f"its result is {given.out.storage} with no scale, and only quantized layers are run")
    return {"qtype": given.out.qtype, "rounding": given.rounding}


def _activated(given: Operands) -> dict[str, Any]:
    if (number := given.option("fusedActivationFunction")) not in _ACTIVATIONS:
        raise ValueError(f"its fused activation, number {number}, is not known")
    return {**_result(given), "activation": _ACTIVATIONS[number]}


def _geometry(given: Operands) -> dict[str, Any]:
    stride = given.option("strideH", 1), given.option("strideW", 1)
    return {"stride": stride, "padding": _PADDINGS.get(given.option("padding"), "unknown"), "layout": "NHWC"}


def _weighted(given: Operands, x: int, w: int, bias: int, order: Shape) -> dict[str, Any]:
    """The weights with their axes in that order, outputs first; and the bias, on the grid of the sums."""

    def make() -> dict[str, Any]:
        codes, grid, inputs = given.constant(w), given.tensor(w).qtype, given.tensor(x).qtype
        if grid is None or inputs is None or "float32" in (grid.storage, inputs.storage):
            raise ValueError("its input and weights are not both quantized")
        if codes.ndim != len(order) or grid.axis not in (None, order[0]):
            raise ValueError(f"its weights must have {len(order)} axes, and any scales along axis {order[0]}")
        # A scale of zero makes the multiplier zero.
        is_used, axis = ~np.asarray(given.tensor(w)._void), None if grid.axis is None else 0
        codes = codes.transpose(order)
        codes = np.where(
            is_used.reshape(-1, *[1] * (codes.ndim - 1)), codes, np.reshape(grid.offset, (-1, *[1] * (codes.ndim - 1)))
        )
        found: dict[str, Any] = {"w": QArray(codes, grid.scale, grid.offset, axis=axis, storage=grid.storage)}
        if given.has(bias):
            steps, scale = given.constant(bias).ravel() * is_used, inputs.scale * grid.scale
            if steps.dtype not in (np.int32, np.int64):
                raise ValueError(f"its bias is {steps.dtype}, not int32 or int64")
            found["bias"] = QArray(steps, scale, axis=axis) if steps.dtype == np.int32 else steps * np.float64(scale)
        return found

    found = _activated(given) | given.once("weights", make)
    is_narrow = given.tensor(bias).storage == "int32" if given.has(bias) else given.option("quantizedBiasType") == 2
    if given.rounding == "litert" and given.tensor(x).storage == "int16" and is_narrow and len(order) == 4:
        found["rounding"] = litert.WITH_32_BIT_SUMS
    return found


def _convolution(order: Shape) -> Callable[[Operands], Step]:
    def step(given: Operands) -> Step:
        options, x = _weighted(given, 0, 1, 2, order), given[0]
        dilation = given.option("dilationHFactor", 1), given.option("dilationWFactor", 1)
        given.check_size("window", [(n - 1) * step + 1 for n, step in zip(options["w"].shape[2:], dilation)])
        groups = max(x.shape[-1] // max(options["w"].shape[1], 1), 1)
        call = Call(nn.conv2d, merged(x, 4), **options, **_geometry(given), dilation=dilation, groups=groups)
        return Step(call, x.shape[1:2])

    return step


def _transposed(given: Operands) -> Step:
    """The padding is that of the convolution which would take the result back to the input."""
    options, x, geometry, cuts = _weighted(given, 2, 1, 3, (0, 3, 1, 2)), given[2], _geometry(given), []
    given.check_size("result", given.result_shape(0))
    for n, wanted, size, step in zip(
        x.shape[2:4], given.result_shape(0)[1:3], options["w"].shape[2:], geometry["stride"]
    ):
        excess = (n - 1) * step + size - wanted
        cuts.append((max(excess, 0) // 2, excess - max(excess, 0) // 2))
    geometry["padding"] = [(before, max(after, 0)) for before, after in cuts]
    geometry["output_padding"] = [max(-after, 0) for _, after in cuts]
    options["w"] = options["w"].swapaxes(0, 1)
    return Step(Call(nn.conv_transpose2d, merged(x, 4), **options, **geometry), x.shape[1:2])


def _fully_connected(given: Operands) -> Step:
    options, x = _weighted(given, 0, 1, 2, (0, 1)), given[0]
    rows, spare = divmod(math.prod(x.shape[1:]), max(depth := options["w"].shape[1], 1))
    if given.option("weightsFormat") or spare:
        raise ValueError("its weights are shuffled" if not spare else f"its input is not rows of {depth}")
    first = x.shape[1:-1] if given.option("keepNumDims") else (rows,)
    return Step(Call(nn.linear, x.reshape(len(x) * rows, depth), **options), first)


def _aligned(given: Operands) -> list[Any]:
    rank = max(given[0].ndim, given[1].ndim)
    return [x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in (given[0], given[1])]


def _batch_matmul(given: Operands) -> Step:
    a, b = (x.swapaxes(-1, -2) if given.option(name) else x for x, name in zip(_aligned(given), ("adjX", "adjY")))
    return Step(Call(matmul, a, b, **_result(given)))


def _binary(function: Callable[..., Any]) -> Callable[[Operands], Step]:
    def step(given: Operands) -> Step:
        options = _activated(given)
        if given.option("potScaleInt16") and given.out.storage == "int16" and given.rounding == "litert":
            powers = np.log2([x.scale for x in (given[0], given[1], options["qtype"])])
            options["rounding"] = (
                litert.WITH_POWERS_OF_TWO if (abs(powers - np.rint(powers)) < 1e-3).all() else "litert"
            )
        return Step(Call(function, *_aligned(given), **options))

    return step


def _pool(function: Callable[..., Any], **more: Any) -> Callable[[Operands], Step]:
    """It takes the input's codes for the result's, whatever their grids."""

    def step(given: Operands) -> Step:
        options, x = _activated(given) | _geometry(given) | more, merged(on_grid(given.out, given[0]), 4)
        options["kernel_size"] = given.option("filterHeight"), given.option("filterWidth")
        given.check_size("window", options["kernel_size"])
        if (activation := options.pop("activation")) is None:
            return Step(Call(function, x, **options), given[0].shape[1:2])

        def activated(x: QArray, rounding: Any) -> Any:
            pooled = function(x, **options | {"rounding": rounding})
            return by_runtime("relu", {"x": pooled}, rounding="litert", qtype=x.qtype, activation=activation)

        return Step(Call(activated, x, given.rounding), given[0].shape[1:2])

    return step


def _mean(given: Operands) -> Step:
    axes = [given.axis(axis, given[0].ndim - 1) for axis in given.numbers(1)]
    return Step(Call(nn.mean, given[0], axes, bool(given.option("keepDims")), **_result(given)))


def _unary(function: Callable[..., Any], **names: str) -> Callable[[Operands], Step]:
    def step(given: Operands) -> Step:
        numbers = {ours: given.option(theirs, 1) for ours, theirs in names.items()}
        return Step(Call(function, given[0], **numbers, **_result(given)))

    return step


def in_a_model(op: str, arrays: dict[str, Any], *numbers: Any, rounding: Any, **options: Any) -> Any:
    """For an operator that has no function of its own, and so no rule but a runtime's."""
    return by_runtime(op, arrays, *numbers, rounding=rounding if runtime_for(rounding) else "litert", **options)


def _relu(activation: Any) -> Callable[[Operands], Step]:
    def relu(x: QArray, qtype: Any, rounding: Any) -> Any:
        return in_a_model("relu", {"x": x}, rounding=rounding, qtype=qtype, activation=activation)

    return _unary(relu)


OPERATORS: dict[str, Callable[[Operands], Step]] = {
    "CONV_2D": _convolution((0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": _convolution((3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "ADD": _binary(founding.add),
    "SUB": _binary(founding.subtract),
    "MUL": _binary(founding.multiply),
    "PRELU": _binary(founding.prelu),
    "AVERAGE_POOL_2D": _pool(nn.avg_pool2d, count_include_pad=False),
    "MAX_POOL_2D": _pool(nn.max_pool2d),
    "MEAN": _mean,
    "QUANTIZE": _unary(creation.quantize),
    "SOFTMAX": _unary(nn.softmax, beta="beta"),
    "LOGISTIC": _unary(nn.sigmoid),
    "TANH": _unary(nn.tanh),
    "LEAKY_RELU": _unary(nn.leaky_relu, negative_slope="alpha"),
    "HARD_SWISH": _unary(nn.hardswish),
    "RELU": _relu("relu"),
    "RELU6": _relu("relu6"),
    "RELU_N1_TO_1": _relu((-1, 1)),
    "RELU_0_TO_1": _relu((0, 1)),
}
