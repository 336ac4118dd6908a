"""TFLite's operators that round. Each gives a call of one of qarray's operations.

A layer whose result has no scale is passed to `unquantized`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import nn
from ..._array import QArray, delivered, operand
from ..._base.checks import Shape
from ..._engine import runtimes
from ..._engine.job import Job
from ..._engine.planning import planned
from ..._engine.tensor import Tensor
from ..._ir.recording import traceable
from ..._ops import creation, founding
from ..._ops.arguments import named, target_of
from ..._ops.matmul import matmul
from ..._ops.runtimes import by_runtime
from ...testing._call import Call
from ..runtimes import litert
from ..runtimes.table import runtime_for
from . import unquantized
from .operands import Operands, has_scale, merged, of_one_rank, on_grid


class Step(NamedTuple):
    """The result of the call holds the batch and then `first`, followed by the call's own axes from `rest` on."""

    call: Call
    first: Shape = ()
    rest: int = 1

    def shaped(self, result: Any, count: int) -> Any:
        return result.reshape(count, *self.first, *result.shape[self.rest :])


def _result(given: Operands) -> dict[str, Any]:
    return {"qtype": given.out.qtype, "rounding": given.rounding}


def _activated(given: Operands) -> dict[str, Any]:
    return {**_result(given), "activation": given.activation()}


def _weighted(given: Operands, x: int, w: int, bias: int, order: Shape) -> dict[str, Any]:
    """The weights with their axes in that order, outputs first; and the bias, on the grid of the sums.

    For a dense layer's weights that come at run time, zeros stand in.
    """

    def make() -> dict[str, Any]:
        weights, inputs = given.tensor(w), given.tensor(x).qtype
        is_late, grid = weights.codes is None and len(order) == 2, weights.qtype
        codes = np.zeros(weights.shape, weights.storage) if is_late else given.constant(w)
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
        dilation = given.dilation(options["w"].shape[2:])
        groups = max(x.shape[-1] // max(options["w"].shape[1], 1), 1)
        call = Call(nn.conv2d, merged(x, 4), **options, **given.geometry(), dilation=dilation, groups=groups)
        return Step(call, x.shape[1:2])

    return step


def _transposed(given: Operands) -> Step:
    """The padding is that of the convolution which would take the result back to the input."""
    options, x, geometry = _weighted(given, 2, 1, 3, (0, 3, 1, 2)), given[2], given.geometry()
    cuts = given.cuts(x, options["w"].shape[2:])
    geometry["padding"] = [(before, max(after, 0)) for before, after in cuts]
    geometry["output_padding"] = [max(-after, 0) for _, after in cuts]
    options["w"] = options["w"].swapaxes(0, 1)
    return Step(Call(nn.conv_transpose2d, merged(x, 4), **options, **geometry), x.shape[1:2])


def _fully_connected(given: Operands) -> Step:
    options, (rows, first) = _weighted(given, 0, 1, 2, (0, 1)), given.rows(given.whole(0))
    if given.tensor(1).codes is not None or not given.count:
        return Step(Call(nn.linear, merged(rows, 2), **options), first)

    def linear(x: QArray, w: QArray, qtype: Any, rounding: Any, activation: Any, bias: Any = None) -> Any:
        """Each sample has weights of its own."""
        rest = {"qtype": qtype, "rounding": rounding, "activation": activation}
        return np.concatenate([nn.linear(a, b, bias, **rest) for a, b in zip(x, w)])

    return Step(Call(linear, rows, **options | {"w": given.whole(1)}), first)


def _batch_matmul(given: Operands) -> Step:
    factors = zip(of_one_rank(given[0], given[1]), ("adjX", "adjY"))
    a, b = (x.swapaxes(-1, -2) if given.option(name) else x for x, name in factors)
    return Step(Call(matmul, a, b, **_result(given)))


def _binary(function: Callable[..., Any]) -> Callable[[Operands], Step]:
    def step(given: Operands) -> Step:
        options = _activated(given)
        if given.option("potScaleInt16") and given.out.storage == "int16" and given.rounding == "litert":
            powers = np.log2([x.scale for x in (given[0], given[1], options["qtype"])])
            options["rounding"] = (
                litert.WITH_POWERS_OF_TWO if (abs(powers - np.rint(powers)) < 1e-3).all() else "litert"
            )
        return Step(Call(function, *given.aligned(given[0], given[1]), **options))

    return step


def _divide(given: Operands) -> Step:
    step = _binary(founding.divide)(given)
    if (given.codes(1) == getattr(given[1], "offset", 0)).any():
        raise ValueError("it divides by zero")
    return step


def _pool(function: Callable[..., Any], **more: Any) -> Callable[[Operands], Step]:
    """It takes the input's codes for the result's, whatever their grids."""

    def step(given: Operands) -> Step:
        options, x = _activated(given) | given.geometry() | more, merged(on_grid(given.out, given[0]), 4)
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
    return Step(Call(nn.mean, given[0], given.reduced_axes(), bool(given.option("keepDims")), **_result(given)))


def _unary(function: Callable[..., Any], **names: str) -> Callable[[Operands], Step]:
    def step(given: Operands) -> Step:
        numbers = {ours: given.option(theirs, 1) for ours, theirs in names.items()}
        return Step(Call(function, given[0], **numbers, **_result(given)))

    return step


def in_a_model(op: str, arrays: dict[str, Any], *numbers: Any, rounding: Any, **options: Any) -> Any:
    """For an operator that has no function of its own, and so no rule but a runtime's."""
    return by_runtime(op, arrays, *numbers, rounding=rounding if runtime_for(rounding) else "litert", **options)


def _elementwise(op: str, *names: str, activation: Any = None) -> Callable[[Operands], Step]:
    """The options that are named go to the method, as numbers."""

    def step(given: Operands) -> Step:
        def function(x: QArray, qtype: Any, rounding: Any) -> Any:
            numbers = (float(given.option(name)) for name in names)
            return in_a_model(op, {"x": x}, *numbers, rounding=rounding, qtype=qtype, activation=activation)

        return Step(Call(function, given[0], **_result(given)))

    return step


def _root(op: str, given: Operands) -> Step:
    if (given.codes(0) < getattr(given[0], "offset", 0)).any():
        raise ValueError("its input has a negative value, which LiteRT refuses too")
    return _elementwise(op)(given)


def _folded(x: Tensor, op: str, axes: Shape, qtype: Any, runtime: Any) -> Tensor:
    call = runtimes.checked(runtime, op, [x], target_of(qtype, None, x.shape))
    return runtimes.reduced(call, Job.on(op, [x]), x, axes, None)


@traceable
def _over_axes(x: QArray, op: str, axes: Shape, qtype: Any, rounding: Any) -> Any:
    """`in_a_model` for an operator that reduces. The axes are kept."""
    runtime = runtime_for(rounding) or litert.LITERT
    return delivered(planned(_folded, operand("x", x), op, axes, named(qtype), runtime), qtype)


def _over_rows(op: str, given: Operands) -> Step:
    return Step(Call(_over_axes, given[0], op, (given.axis(-1, given[0].ndim - 1),), **_result(given)))


def _sum(given: Operands) -> Step:
    x, axes, keeps = given[0], given.reduced_axes(), given.option("keepDims")
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keeps or axis not in axes)
    return Step(Call(_over_axes, x, "sum", axes, **_result(given)), shape[1:], x.ndim)


def _or_unquantized(quantized: Callable[[Operands], Step], given: Operands) -> Step:
    if has_scale(given.out):
        return quantized(given)

    def function(qtype: Any, rounding: Any, activation: Any) -> Any:
        """It takes what the quantized calls do, but has nothing to round."""
        return on_grid(given.out, unquantized.result(given, activation))

    if given.node.operator not in unquantized.OPERATORS:
        raise ValueError(f"its result is {given.out.storage} with no scale")
    return Step(Call(function, **_activated(given)))


_QUANTIZED: dict[str, Callable[[Operands], Step]] = {
    "CONV_2D": _convolution((0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": _convolution((3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "ADD": _binary(founding.add),
    "SUB": _binary(founding.subtract),
    "MUL": _binary(founding.multiply),
    "DIV": _divide,
    "SQUARED_DIFFERENCE": _binary(founding.squared_difference),
    "PRELU": _binary(founding.prelu),
    "AVERAGE_POOL_2D": _pool(nn.avg_pool2d, count_include_pad=False),
    "MAX_POOL_2D": _pool(nn.max_pool2d),
    "MEAN": _mean,
    "SUM": _sum,
    "LOG_SOFTMAX": functools.partial(_over_rows, "log_softmax"),
    "L2_NORMALIZATION": functools.partial(_over_rows, "l2_normalize"),
    "QUANTIZE": _unary(creation.quantize),
    "SOFTMAX": _unary(nn.softmax, beta="beta"),
    "LOGISTIC": _unary(nn.sigmoid),
    "TANH": _unary(nn.tanh),
    "LEAKY_RELU": _unary(nn.leaky_relu, negative_slope="alpha"),
    "HARD_SWISH": _unary(nn.hardswish),
    "RELU": _elementwise("relu", activation="relu"),
    "RELU6": _elementwise("relu", activation="relu6"),
    "RELU_N1_TO_1": _elementwise("relu", activation=(-1, 1)),
    "RELU_0_TO_1": _elementwise("relu", activation=(0, 1)),
    "GELU": _elementwise("gelu", "approximate"),
    **{op.upper(): _elementwise(op) for op in ("abs", "exp", "log", "elu")},
    **{op.upper(): functools.partial(_root, op) for op in ("sqrt", "rsqrt")},
}
OPERATORS: dict[str, Callable[[Operands], Step]] = {
    name: functools.partial(_or_unquantized, step) for name, step in _QUANTIZED.items()
}
