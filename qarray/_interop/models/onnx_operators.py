"""ONNX's operators as NumPy functions, which `compile` can trace.

Each takes a node's inputs by position and its attributes by name, so its signature is the list of what is known.
Shapes and axes are ndarrays even in a trace, since they come from constants and from `Shape`.

The products and some others also take QArrays, with `how`: the `qtype` and `rounding` of an integer layer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import nn
from ..._array import QArray
from ..._formats.qtype import QType
from ..._ir import expr as e
from ..._ir.activations import ERF
from ..._ir.expr import Expr
from ..._ir.operations import Operation
from ..._ir.recording import StandIn
from ..._ops import founding
from ..._ops.elementwise import evaluate
from ..._ops.matmul import matmul
from .codes import codes_of, floats, gridded

Operator = Callable[..., Any]

TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
_NEAREST: dict[str, Operator] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# For each position `i` among `m` of the result: where it lies among the input's `n`.
_SOURCES: dict[str, Operator] = {
    "half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m: ((i + 0.5) / scale - 0.5) * (m > 1),
    "align_corners": lambda i, scale, n, m: i * (n - 1) / max(m - 1, 1),
    "asymmetric": lambda i, scale, n, m: i / scale,
}
# The values that are known, of those attributes that have others too.
CHOICES: dict[str, Any] = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "to": TYPES,
    "output_dtype": (0, 1, 2, 3, 4, 5),
    "reduction": ("none",),
    "approximate": ("none", "tanh"),
    "Pad.mode": ("constant", "reflect", "edge", "wrap"),
    "Resize.mode": ("nearest", "linear"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "nearest_mode": _NEAREST,
    "coordinate_transformation_mode": _SOURCES,
    "keep_aspect_ratio_policy": ("stretch",),
    "ConvTranspose.auto_pad": ("NOTSET", "VALID"),
    "AveragePool.dilations": ([1], [1, 1]),
    **dict.fromkeys(("stash_type", "spatial"), (1,)),
    **dict.fromkeys(("training_mode", "antialias", "exclude_outside", "select_last_index", "precision"), (0,)),
}


def ints(x: Any) -> list[int]:
    return [int(n) for n in np.ravel(x)]


def _short(x: Any) -> Any:
    """A constant scalar becomes a Python number, which kernels take as an argument."""
    return x.item() if not isinstance(x, StandIn) and isinstance(x, np.ndarray) and not x.ndim else x


def geometry(
    shape: Any, size: Any, auto_pad: str = "NOTSET", pads: Any = None, strides: Any = None, dilations: Any = None
) -> dict[str, Any]:
    """Of windows on images of that shape, as `qarray.nn` takes it. A signal is an image of one row."""
    rank = len(shape) - 2
    if rank not in (1, 2):
        raise ValueError(f"only windows along one or two axes are known; its input has shape {shape}")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:]))
    if auto_pad.startswith("SAME"):
        needs = (
            max((-(-n // step) - 1) * step + (k - 1) * gap + 1 - n, 0)
            for n, k, step, gap in zip(shape[2:], size, strides, dilations)
        )
        padding = [(n // 2, n - n // 2) if auto_pad == "SAME_UPPER" else (n - n // 2, n // 2) for n in needs]
    return {"stride": (1, *strides)[-2:], "padding": ((0, 0), *padding)[-2:], "dilation": (1, *dilations)[-2:]}


def images(x: Any) -> Any:
    return x[:, :, None] if x.ndim == 3 else x


def _like(y: Any, x: Any) -> Any:
    return y[:, :, 0] if x.ndim == 3 else y


def _conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    how: Any = None,
) -> Any:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"its kernel_shape is {kernel_shape}, but its weights have shape {w.shape}")
    windows = geometry(x.shape, w.shape[2:], auto_pad, pads, strides, dilations)
    return _like(nn.conv2d(images(x), images(w), bias, groups=group, **windows, **how or {}), x)


def _conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = (0, 0),
    pads: Any = None,
    strides: Any = None,
) -> Any:
    windows = geometry(x.shape, w.shape[2:], auto_pad, pads, strides, dilations)
    more = (0, *output_padding)[-2:]
    return _like(nn.conv_transpose2d(images(x), images(w), bias, groups=group, output_padding=more, **windows), x)


def _gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    how: Any = None,
) -> Any:
    a, b = a.T if transA else a, b.T if transB else b
    if alpha == beta == 1:
        return matmul(a, b, bias=c, **how or {})
    return floats(matmul(a, b)) * alpha + (0 if c is None else floats(c) * beta)


def _matmul(a: Any, b: Any, *, how: Any = None) -> Any:
    return matmul(a, b, **how) if how else a @ b


def _shifted(codes: Any, offset: Any, shape: tuple[int, ...]) -> Any:
    """At a scale of 1. Several offsets meet the codes in that shape."""
    if isinstance(codes, QArray):
        return codes
    if offset is None or offset.size == 1:
        return gridded(codes, QType(codes.dtype.name, 1, 0), None if offset is None else _scalar(offset, np.int32))
    offset = offset.reshape(shape) if offset.ndim == 1 else offset
    return gridded(codes.astype(np.int16) - offset.astype(np.int16), QType("int16", 1))


def _scalar(x: Any, dtype: Any) -> Any:
    return (x.reshape(()) if x.ndim else x).astype(dtype)


def _sums(weights: Any, offset: Any, axis: int) -> QType:
    """The accumulators' own grid. Onto any other, even one of equal scales, they would go through float32."""
    is_per_channel = isinstance(weights, QArray) and offset is not None and offset.size > 1
    return QType("int32", np.ones(offset.size), axis=axis) if is_per_channel else QType("int32", 1)


def _matmul_integer(a: Any, b: Any, a_offset: Any = None, b_offset: Any = None) -> Any:
    return codes_of(matmul(_shifted(a, a_offset, (-1, 1)), _shifted(b, b_offset, (-1,)), qtype=_sums(b, b_offset, -1)))


def _conv_integer(x: Any, w: Any, x_offset: Any = None, w_offset: Any = None, **attributes: Any) -> Any:
    weights, how = _shifted(w, w_offset, (-1, *[1] * (w.ndim - 1))), {"qtype": _sums(w, w_offset, 1)}
    return codes_of(_conv(_shifted(x, x_offset, ()), weights, **attributes, how=how))


def _along(x: Any, parameter: Any, axis: int, block_size: int = 0) -> Any:
    """A scale or an offset, in the shape that meets `x`."""
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if parameter.size > 1 else parameter.reshape(())


def _quantize(
    x: Any,
    scale: Any,
    offset: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    """For scales that are no constants. `saturate` concerns only float8."""
    ends = np.iinfo(TYPES[output_dtype or 2] if offset is None else offset.dtype)
    steps = np.rint(x / _along(x, scale, axis, block_size))
    steps = steps if offset is None else steps + _along(x, offset, axis, block_size)
    return np.clip(steps, ends.min, ends.max).astype(ends.dtype)


def _dequantize(x: Any, scale: Any, offset: Any = None, *, axis: int = 1, block_size: int = 0) -> Any:
    steps = x.astype(np.float32) - (0 if offset is None else _along(x, offset, axis, block_size).astype(np.float32))
    return (steps * _along(x, scale, axis, block_size)).astype(scale.dtype)


def _scale_of_range(low: Expr, high: Expr) -> Expr:
    width = e.maximum(high, 0) - e.minimum(low, 0)
    return e.select(e.equal(width, 0), 1, width / 255)


def _rounded_within(x: Expr, low: Any, high: Any) -> Expr:
    return e.nearest(e.clamp(x, low, high)).to(x.dtype)


_SCALE = Operation("scale", _scale_of_range)
_OFFSET = Operation("offset", lambda low, high: _rounded_within(-low / _scale_of_range(low, high), 0, 255))
_CODES = Operation("quantize", lambda x, scale, offset: _rounded_within(x / scale, -offset, 255 - offset) + offset)


def _quantize_dynamically(x: Any) -> tuple[Any, ...]:
    ends = {"low": x.min(), "high": x.max()}
    scale, offset = evaluate(_SCALE, ends), evaluate(_OFFSET, ends)
    return evaluate(_CODES, {"x": x, "scale": scale, "offset": offset}).astype(np.uint8), scale, offset.astype(np.uint8)


def _max_pool(
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    """`storage_order` concerns only the indices, which are not given."""
    windows, is_coded = geometry(x.shape, kernel_shape, auto_pad, pads, strides, dilations), x.dtype.kind in "iu"
    given = gridded(x, QType(x.dtype.name, 1, 0)) if is_coded else x
    y = _like(nn.max_pool2d(images(given), (1, *kernel_shape)[-2:], ceil_mode=bool(ceil_mode), **windows), x)
    return codes_of(y) if is_coded else y


def _average_pool(
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
    how: Any = None,
) -> Any:
    windows, size = geometry(x.shape, kernel_shape, auto_pad, pads, strides), (1, *kernel_shape)[-2:]
    given, padding = images(x), windows["padding"]
    if how and ceil_mode:  # the 8-bit kernel counts a window's overhang as padding
        sides = zip(given.shape[2:], size, windows["stride"], padding)
        overhangs = [(a, b, (k - n - a - b) % step, k) for n, k, step, (a, b) in sides]
        margins = [(a, b + more * (b + more < k)) for a, b, more, k in overhangs]
        given, padding, ceil_mode = np.pad(given, [(0, 0), (0, 0), *margins]), 0, 0
    rest = windows["stride"], padding, bool(ceil_mode), bool(count_include_pad)
    return _like(nn.avg_pool2d(given, size, *rest, **how or {}), x)


def _reduction(function: Operator) -> Operator:
    def reduced(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        listed = () if axes is None else tuple(ints(axes))
        found = function(x, axis=listed if listed or noop_with_empty_axes else None, keepdims=bool(keepdims))
        return found if found.dtype == x.dtype else found.astype(x.dtype)

    return reduced


def _position(function: Operator) -> Operator:
    return lambda x, *, axis=0, keepdims=1, select_last_index=0: function(x, axis=axis, keepdims=bool(keepdims))


def _per_channel(x: Any, *parameters: Any) -> list[Any]:
    return [p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters]


def _batch_norm(
    x: Any,
    gain: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    gain, bias, mean = _per_channel(x, gain / np.sqrt(variance + epsilon), bias, mean)
    return (x - mean) * gain + bias


def _instance_norm(x: Any, gain: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    gain, bias = _per_channel(x, gain, bias)
    return nn.layer_norm(x, x.shape[2:], eps=epsilon) * gain + bias


def _layer_norm(
    x: Any, gain: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    inner = x.shape[axis:]
    if all(p is None or p.shape == inner for p in (gain, bias)):
        return nn.layer_norm(x, inner, gain, bias, epsilon)
    return nn.layer_norm(x, inner, eps=epsilon) * gain + (0 if bias is None else bias)


def _log_softmax(x: Any, *, axis: int = -1) -> Any:
    x = x - x.max(axis=axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=axis, keepdims=True))


def over_last_axes(function: Operator) -> Operator:
    """Before operator set 13, a softmax takes all the axes from its own to the last as one."""
    return lambda x, *, axis=1: function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


def _add(a: Any, b: Any, *, how: Any = None) -> Any:
    """Where one operand is constant along the innermost run of elements, ONNX Runtime takes it as the second."""
    if not how:
        return a + b
    shape = np.broadcast_shapes(a.shape, b.shape)
    inner = max((axis for axis, n in enumerate(shape) if n > 1), default=0) - len(shape)
    if shape and (a.ndim < -inner or a.shape[inner] < shape[inner]):
        a, b = b, a
    return founding.add(np.broadcast_to(a, shape), np.broadcast_to(b, shape), **how)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(x: Any, exponent: Any) -> Any:
    if type(exponent := _short(exponent)) in (int, float) and exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return np.power(x, exponent).astype(x.dtype)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, _short(min))
    return x if max is None else np.minimum(x, _short(max))


def _reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(ints(shape))])


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    key, starts = [slice(None)] * x.ndim, ints(starts)
    axes, steps = range(len(starts)) if axes is None else ints(axes), [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(axes, starts, ints(ends), ints(steps), strict=True):
        n = x.shape[axis]
        key[axis] = slice(min(max(start, -n), n), min(max(end, -n - 1), n), step)
    return x[tuple(key)]


def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 1) -> tuple[Any, ...]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else ints(split)
    return tuple(np.split(x, ints(np.cumsum(sizes[:-1])), axis))


def _pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    pads, margins = ints(pads), [(0, 0)] * x.ndim
    for i, axis in enumerate(range(x.ndim) if axes is None else ints(axes)):
        margins[axis] = pads[i], pads[i + len(pads) // 2]
    x = x[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, margins))]
    fill = {"constant_values": np.ravel(value)[0].item()} if mode == "constant" and value is not None else {}
    return np.pad(x, [(max(before, 0), max(after, 0)) for before, after in margins], mode, **fill)  # type: ignore[call-overload]


def _resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    """`roi`, `cubic_coeff_a` and `extrapolation_value` concern only modes that are refused."""
    dtype = x.dtype
    for i, axis in enumerate(axes or range(x.ndim)):
        n = x.shape[axis]
        m = int(np.float32(n) * scales[i]) if sizes is None else int(sizes[i])
        scale = scales[i] if sizes is None else np.float32(m) / np.float32(n)
        if scale == 1:
            continue
        at = np.clip(_SOURCES[coordinate_transformation_mode](np.arange(m, dtype=np.float32), scale, n, m), 0, n - 1)
        if mode == "nearest":
            x = np.take(x, _NEAREST[nearest_mode](at).astype(np.int64), axis)
        else:
            below, share = at.astype(np.int64), _along(x, at - np.floor(at), axis)
            x = np.take(x, below, axis) * (1 - share) + np.take(x, np.minimum(below + 1, n - 1), axis) * share
    return x if x.dtype == dtype else x.astype(dtype)


def _columns(indices: Any) -> list[Any]:
    return [indices[..., i] for i in range(indices.shape[-1])]


def _gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    return x[(*np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *_columns(indices))]


def _gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    key = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return x[tuple(key)]


def _scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    """Only the positions are scattered, which with constant indices happens once."""
    source = np.full(x.shape, -1)
    source[tuple(_columns(indices))] = np.arange(updates.size).reshape(updates.shape)
    return np.where(source < 0, x, updates.reshape(-1)[source]) if updates.size else x


def _local_response_norm(x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Any:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = functools.reduce(np.add, [squares[:, i : i + x.shape[1]] for i in range(size)])
    return x / (total * (alpha / size) + bias) ** beta


def _depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), k = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, k, k, c // k**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // k**2, k, k, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // k**2, h * k, w * k)


def _constant(
    *, value: Any = None, value_float: Any = None, value_floats: Any = None, value_int: Any = None, value_ints: Any = ()
) -> Any:
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64) if value is None else value


def _unary(function: Operator) -> Operator:
    return lambda x: function(x)


def _binary(function: Operator) -> Operator:
    return lambda a, b: function(a, b)


def _of_many(function: Operator) -> Operator:
    return lambda *parts: functools.reduce(function, parts)


UNARY = {"Abs": np.absolute, "Neg": np.negative, "Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Tanh": np.tanh}
UNARY |= {"Sin": np.sin, "Cos": np.cos, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign}
UNARY |= {"Reciprocal": np.reciprocal, "Not": np.logical_not, "IsNaN": np.isnan}
BINARY: dict[str, np.ufunc] = {"Sub": np.subtract, "Equal": np.equal, "And": np.logical_and, "Or": np.logical_or}
BINARY |= {"Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal}
REDUCTIONS: dict[str, Operator] = {"ReduceMean": np.mean, "ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}

# These only pick and rearrange the elements of their first input, so they can work on its codes.
MOVES: dict[str, Operator] = {
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Transpose": lambda x, *, perm=None: np.transpose(x, perm),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(ints(axes))),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(ints(axes))),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape)))),
    "Tile": lambda x, repeats: np.tile(x, ints(repeats)),
    "Slice": _slice,
    "Gather": lambda x, indices, *, axis=0: x[(*[slice(None)] * range(x.ndim)[axis], _short(indices))],
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "DepthToSpace": _depth_to_space,
    "MaxPool": _max_pool,
}
OPERATORS: dict[str, Operator] = {
    **MOVES,
    **{name: _unary(function) for name, function in UNARY.items()},
    **{name: _binary(function) for name, function in BINARY.items()},
    **{name: _reduction(function) for name, function in REDUCTIONS.items()},
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Add": _add,
    "Mul": lambda a, b, *, how=None: founding.multiply(a, b, **how) if how else a * b,
    "Div": _divide,
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else a % b,
    "Pow": _power,
    "Sum": _of_many(np.add),
    "Max": _of_many(np.maximum),
    "Min": _of_many(np.minimum),
    "Where": lambda condition, a, b: np.where(condition, a, b),
    "Cast": lambda x, *, to, saturate=1: x.astype(TYPES[to], copy=False),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": clip,
    "LeakyRelu": lambda x, *, alpha=0.01, how=None: nn.leaky_relu(x, alpha, **how or {}),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Elu": lambda x, *, alpha=1.0: np.where(x < 0, np.expm1(np.minimum(x, 0)) * alpha, x),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Sigmoid": lambda x, *, how=None: nn.sigmoid(x, **how or {}),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: clip(x * alpha + beta, 0, 1),
    "HardSwish": _unary(nn.hardswish),
    "Gelu": lambda x, *, approximate="none": nn.gelu(x, approximate),
    "Erf": lambda x: evaluate(ERF, {"x": x}),
    "Softmax": lambda x, *, axis=-1: nn.softmax(x, axis),
    "LogSoftmax": _log_softmax,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x, *, how=None: nn.mean(x, tuple(range(2, x.ndim)), True, **how or {}),
    "GlobalMaxPool": lambda x: x.max(axis=tuple(range(2, x.ndim)), keepdims=True),
    "ReduceProd": _reduction(np.prod),
    "ReduceL2": _reduction(lambda x, **axes: np.sqrt(np.sum(x * x, **axes))),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "CumSum": lambda x, axis: np.cumsum(x, ints(axis)[0]).astype(x.dtype),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _local_response_norm,
    "ScatterND": _scatter_nd,
    "Dropout": lambda x, ratio=None, *, seed=0: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Split": _split,
    "Pad": _pad,
    "Resize": _resize,
    "Trilu": lambda x, k=0, *, upper=1: (np.triu if upper else np.tril)(x, ints(k)[0]),
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, *, value=None: np.full(ints(shape), np.float32(0) if value is None else value[0]),
}
