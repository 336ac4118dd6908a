"""Turns a NumPy function into a network, by calling it on stand-ins that record each operation as ONNX's nodes."""

from __future__ import annotations

import collections
import contextvars
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import nn
from ..._array.methods import Methods
from ..._base.checks import Array, Shape
from ..._ir import recording
from ..._ir.activations import GELU
from ..._ir.operations import UFUNCS
from ..._ops.arguments import bounds_of
from ..._ops.elementwise import evaluate
from ..._ops.geometry import spreading_window, window_on
from ..._ops.matmul import matmul
from .network import OPSET, Kind, Network, Node
from .onnx_operators import BINARY, OPERATORS, REDUCTIONS, UNARY, ints

_NCHW, _NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Traced(Methods):
    """A tensor of the network, with its value for the batch at hand."""

    __slots__ = ("name", "tracer", "value")

    def __init__(self, tracer: Tracer, name: str, value: Any) -> None:
        self.tracer, self.name, self.value = tracer, name, np.asarray(value)

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (out,) = kwargs.pop("out", [None])
        if method != "__call__" or kwargs or not (out is None or isinstance(out, Traced)):
            raise _refusal(f"np.{ufunc.__name__} with a method, with keywords, or in place on an ndarray")
        found = self.tracer(ufunc, inputs, {})
        if out is not None:
            out.name, out.value = found.name, found.value
        return found if out is None else out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer(operator.getitem, (self, key), {})

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if np.dtype(dtype).kind != "f":
            raise _refusal(f"astype({np.dtype(dtype)})")
        return _float(self)

    def copy(self) -> Traced:
        return Traced(self.tracer, self.name, self.value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise _refusal("the values of its input, as a branch, an assignment, np.asarray(x) or table[x] does")

    dequantize = __setitem__ = __array__


def _refusal(what: str) -> TypeError:
    return TypeError(f"the network's function cannot be traced, because it uses {what}")


class Tracer:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Array] = {}
        self.constants: dict[str, Array] = {}
        self._counts = collections.Counter[str]()

    def __call__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As the recorder of qarray's own functions, it also gets their calls on constants."""
        token = recording.recorder.set(None)
        try:
            if not _has_traced((args, kwargs)):
                return function(*args, **kwargs)
            name = getattr(function, "__name__", function)
            if function not in _RULES:
                raise _refusal(f"{name}, which has no ONNX form here")
            try:
                inspect.signature(_RULES[function]).bind(*args, **kwargs)
            except TypeError as error:
                raise _refusal(f"{name} in a way that has no ONNX form here: {error}") from None
            return _RULES[function](*args, **kwargs)
        finally:
            recording.recorder.reset(token)

    def add(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Traced:
        name, names = f"{op.lower()}_{self._counts[op]}", []
        self._counts[op] += 1
        while inputs[-1] is None:  # ONNX Runtime crashes on some inputs that are named but empty
            inputs = inputs[:-1]
        for i, x in enumerate(inputs):
            names.append(x.name if isinstance(x, Traced) else "" if x is None else f"{name}.{i}")
            if x is not None and not isinstance(x, Traced):
                self.constants[names[-1]] = self.values[names[-1]] = np.array(x)
        self.nodes[name] = Node(op, names, [name], attributes, name)
        self.values[name] = np.asarray(OPERATORS[op](*[self.values.get(x) for x in names], **attributes))
        return Traced(self, name, self.values[name])


def _has_traced(x: Any) -> bool:
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, (tuple, list)) else ()
    return isinstance(x, Traced) or any(map(_has_traced, parts))


def _node(op: str, *inputs: Any, **attributes: Any) -> Traced:
    return next(x for x in inputs if isinstance(x, Traced)).tracer.add(op, inputs, attributes)


def _float(x: Any) -> Any:
    if isinstance(x, Traced):
        return x if x.dtype == np.float32 else _node("Cast", x, to=1)
    return None if x is None else np.asarray(x, np.float32)


def _on_floats(op: str, *inputs: Any, **attributes: Any) -> Traced:
    return _node(op, *map(_float, inputs), **attributes)


def _whole(numbers: Any) -> Array:
    return np.array(ints(numbers), np.int64)


def _untransposed(x: Traced) -> tuple[Traced, Sequence[int]]:
    node = x.tracer.nodes.get(x.name)
    if node is None or node.op != "Transpose":
        return x, range(x.ndim)
    return Traced(x.tracer, node.inputs[0], x.tracer.values[node.inputs[0]]), node.attributes["perm"]


def _transposed(x: Any, order: Sequence[int]) -> Any:
    """Two in a row become one, so that layers with their channels last follow each other directly."""
    if not isinstance(x, Traced):
        return np.transpose(x, order)
    x, earlier = _untransposed(x)
    order = [earlier[axis] for axis in order]
    return x.copy() if order == sorted(order) else _node("Transpose", x, perm=order)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if any(isinstance(x, Traced) or np.ndim(x) for x in (low, high)):
        a = a if low is None else _on_floats("Max", a, low)
        return a if high is None else _on_floats("Min", a, high)
    x, order = _untransposed(a)
    is_relu = low == 0 and high in (None, math.inf)
    return _transposed(_on_floats("Relu", x) if is_relu else _on_floats("Clip", x, low, high), order)


def _activated(x: Traced, activation: Any) -> Any:
    return x if activation is None else _clip(x, *bounds_of(activation))


def _on_images(x: Any, layout: str, layer: Callable[[Any], Traced]) -> Any:
    if layout not in ("NCHW", "NHWC"):
        raise ValueError(f"layout must be 'NCHW' or 'NHWC'; got {layout!r}")
    return layer(x) if layout == "NCHW" else _transposed(layer(_transposed(x, _NCHW)), _NHWC)


def _windows(x: Any, size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False) -> Any:
    window = window_on(x.shape, _NHWC, size, size if stride is None else stride, padding, dilation, ceil_mode=ceil_mode)
    found = {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}
    return {name: ints(x) for name, x in (found | {"pads": np.transpose(window.padding)}).items()}


def _conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    layout: str = "NCHW",
) -> Any:
    def layer(x: Any) -> Traced:
        return _on_floats("Conv", x, w, bias, group=groups, **_windows(x, np.shape(w)[2:], stride, padding, dilation))

    return _activated(_on_images(x, layout, layer), activation)


def _conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    activation: Any = None,
    layout: str = "NCHW",
) -> Any:
    def layer(x: Any) -> Traced:
        """The window's padding is that of the plain convolution which does the same."""
        window = spreading_window(x.shape, _NHWC, np.shape(w)[2:], stride, padding, output_padding, dilation)
        cuts = np.subtract(window.reach, 1) - np.transpose(window.padding)
        found = {"strides": window.stride, "dilations": window.dilation, "pads": np.maximum(cuts, 0)}
        found |= {"output_padding": np.maximum(-cuts[1], 0)}
        return _on_floats("ConvTranspose", x, w, bias, group=groups, **{name: ints(x) for name, x in found.items()})

    return _activated(_on_images(x, layout, layer), activation)


def _max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    layout: str = "NCHW",
) -> Any:
    given = kernel_size, stride, padding, dilation, ceil_mode
    return _on_images(x, layout, lambda x: _on_floats("MaxPool", x, ceil_mode=int(ceil_mode), **_windows(x, *given)))


def _average_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: str = "NCHW",
) -> Any:
    def layer(x: Any) -> Traced:
        windows = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
        if tuple(windows["kernel_shape"]) == x.shape[2:] and not any(windows["pads"]):
            return _on_floats("GlobalAveragePool", x)
        del windows["dilations"]
        flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
        return _on_floats("AveragePool", x, **flags, **windows)

    return _on_images(x, layout, layer)


def _matmul(a: Any, b: Any, *, bias: Any = None, activation: Any = None) -> Any:
    """Weights are brought to the right, and made a matrix, which is where they are quantized."""
    if not isinstance(a, Traced) and np.ndim(a) in (1, 2):
        y = _matmul(b if b.ndim == 1 else b.mT, np.transpose(a))
        y = y.mT if np.ndim(a) == 2 and b.ndim > 1 else y
    elif not isinstance(b, Traced) and np.ndim(b) == 1:
        y = _matmul(a, np.asarray(b)[:, None])[..., 0]
    else:
        y = _on_floats("MatMul", a, b)
    return _activated(y if bias is None else y + bias, activation)


def _dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or np.ndim(b) not in (1, 2):
        raise _refusal("np.dot where it differs from np.matmul")
    return _matmul(a, b)


def _reduction(op: str) -> Callable[..., Any]:
    def reduced(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
        axes = sorted(range(a.ndim)[i] for i in (range(a.ndim) if axis is None else ints(axis)))
        if op == "ReduceMean" and a.ndim == 4 and axes == [2, 3]:
            pooled = _on_floats("GlobalAveragePool", a)
            return pooled if keepdims else _node("Flatten", pooled)
        return _node(op, _float(a), _whole(axes), keepdims=int(keepdims))

    return reduced


def _variance(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    centred = a - a.mean(axis=axis, keepdims=True)
    return (centred * centred).mean(axis=axis, keepdims=keepdims)


def _normalized(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    inner = ints(normalized_shape)
    gain = np.ones(inner) if weight is None else weight
    return _on_floats("LayerNormalization", x, gain, bias, axis=-len(inner), epsilon=float(eps))


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    squares = (x * x).mean(axis=tuple(range(-len(ints(normalized_shape)), 0)), keepdims=True)
    y = x / np.sqrt(squares + (np.finfo(np.float32).eps if eps is None else eps))
    return y if weight is None else y * weight


def _softmax(x: Any, dim: int = -1, *, axis: int | None = None, beta: float = 1) -> Any:
    return _on_floats("Softmax", x if beta == 1 else x * beta, axis=dim if axis is None else axis)


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *, is_causal: bool | str = False, scale: Any = None
) -> Any:
    scores = query @ np.swapaxes(key, -1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    rows, columns = scores.shape[-2:]
    causal = np.tri(rows, columns, (columns - rows) * (is_causal == "lower_right"), bool) if is_causal else None
    for mask in (x for x in (attn_mask, causal) if x is not None):
        scores = np.where(mask, scores, np.finfo(np.float32).min) if mask.dtype == bool else scores + mask
    return _softmax(scores) @ value


def _evaluated(
    operation: Any, arguments: dict[str, Any], qtype: Any = None, out: Any = None, *_: Any, **__: Any
) -> Any:
    """qarray's activations and elementwise functions. Their rounding does not bear on floats."""
    x, *rest = arguments.values()
    ufunc = next((ufunc for ufunc, known in UFUNCS.items() if known is operation), None)
    if qtype is not None or out is not None:
        raise _refusal(f"{operation.name} with qtype or out")
    if ufunc is not None:
        return ufunc(x, *rest)
    if "low" in arguments and hasattr(np, operation.name):
        return _clip(getattr(np, operation.name)(x, rest[0]), *rest[1:])
    if operation.name not in _ACTIVATIONS:
        raise _refusal(f"{operation.name}, which has no ONNX form here")
    return _ACTIVATIONS[operation.name](x, *rest, *[operation] * (operation.name == "gelu"))


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: _on_floats("Sigmoid", x),
    "silu": lambda x: x * _on_floats("Sigmoid", x),
    "hardswish": lambda x: _on_floats("HardSwish", x),
    "leaky_relu": lambda x, slope: _on_floats("LeakyRelu", x, alpha=float(slope)),
    "gelu": lambda x, operation: _on_floats("Gelu", x, approximate="none" if operation is GELU["none"] else "tanh"),
}


def _reshaped(x: Traced, shape: Shape) -> Any:
    return _node("Reshape", x, _whole(shape))


def _like_reshape(function: Any) -> Callable[..., Any]:
    def reshaped(a: Traced, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, str) and x != "C" for x in (*args, *kwargs.values())):
            raise _refusal(f"{function.__name__} in another order than C")
        return _reshaped(a, function(a.value, *args, **kwargs).shape)

    return reshaped


def _like_transpose(function: Any) -> Callable[..., Any]:
    """On an array whose axes have the lengths 0, 1, 2 and so on, the result's shape is the order."""
    return lambda a, *args, **kwargs: _transposed(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)


def _indexed(x: Traced, key: Any) -> Any:
    key = key if isinstance(key, tuple) else (key,)
    if not all(i is None or i is ... or isinstance(i, (slice, int, np.integer)) for i in key):
        raise _refusal("an index that is not made of integers and slices")
    shape, key = x.value[key].shape, [i for i in key if i is not None]
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [slice(None)] * (x.ndim - len(key) + (... in key))
    for axis, i in enumerate(key):
        if (span := i if isinstance(i, slice) else slice(i, i + 1 or None)) != slice(None):
            step, far = span.step or 1, (1 << 62) * (-1 if (span.step or 1) < 0 else 1)
            numbers = -far if span.start is None else span.start, far if span.stop is None else span.stop, axis, step
            x = _node("Slice", x, *map(_whole, numbers))
    return x if x.shape == shape else _reshaped(x, shape)


def _split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ends = np.cumsum([0, *(part.shape[axis] for part in np.split(ary.value, indices_or_sections, axis))])
    return [_node("Slice", ary, *map(_whole, (start, stop, axis))) for start, stop in itertools.pairwise(ends)]


def _pad(array: Traced, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "wrap") or np.ndim(constant_values):
        raise _refusal(f"np.pad with mode {mode!r} and constant_values {constant_values}")
    margins = _whole(np.broadcast_to(pad_width, (array.ndim, 2)).T)
    return _node("Pad", _float(array), margins, _float(constant_values), mode=mode)


def _argmax(a: Traced, axis: int, *, keepdims: bool = False) -> Any:
    return _node("ArgMax", a, axis=axis, keepdims=int(keepdims))


def _plain(op: str) -> Callable[..., Any]:
    convert = (lambda x: x) if op in ("And", "Or", "Not") else _float
    return lambda *inputs: _node(op, *map(convert, inputs))


_UFUNCS: dict[str, Any] = {"Add": np.add, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, **UNARY, **BINARY}
_RULES: dict[Any, Callable[..., Any]] = {
    **{ufunc: _plain(op) for op, ufunc in _UFUNCS.items()},
    **{function: _reduction(op) for op, function in REDUCTIONS.items()},
    **{function: _like_reshape(function) for function in (np.reshape, np.ravel, np.squeeze, np.expand_dims)},
    **{f: _like_transpose(f) for f in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)},
    np.maximum: lambda a, b: _clip(a, b) if isinstance(a, Traced) else _clip(b, a),
    np.minimum: lambda a, b: _clip(a, None, b) if isinstance(a, Traced) else _clip(b, None, a),
    np.clip: _clip,
    np.square: lambda x: x * x,
    np.where: lambda condition, a, b: _node("Where", condition, _float(a), _float(b)),
    np.var: _variance,
    np.std: lambda a, axis=None, *, keepdims=False: np.sqrt(_variance(a, axis, keepdims=keepdims)),
    np.argmax: _argmax,
    np.concatenate: lambda arrays, axis=0: _on_floats("Concat", *arrays, axis=axis),
    np.stack: lambda arrays, axis=0: np.concatenate([np.expand_dims(x, axis) for x in arrays], axis),
    np.split: _split,
    np.pad: _pad,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.dot: _dot,
    np.matmul: _matmul,
    matmul: _matmul,
    operator.getitem: _indexed,
    evaluate: _evaluated,
    nn.linear: lambda x, w, bias=None, *, activation=None: _matmul(
        x, np.transpose(w), bias=bias, activation=activation
    ),
    nn.conv2d: _conv,
    nn.conv_transpose2d: _conv_transpose,
    nn.max_pool2d: _max_pool,
    nn.avg_pool2d: _average_pool,
    nn.mean: lambda x, dim=None, keepdim=False, *, axis=None, keepdims=False: x.mean(
        axis=axis if dim is None else dim, keepdims=keepdim or keepdims
    ),
    nn.softmax: _softmax,
    nn.layer_norm: _normalized,
    nn.rms_norm: _rms_norm,
    nn.scaled_dot_product_attention: _attention,
}


def _recorded(function: Callable[..., Any], batch: Sequence[Array]) -> tuple[Network, dict[str, Array]]:
    tracer, context = Tracer(), contextvars.copy_context()
    tracer.values |= (inputs := {f"input_{i}": x for i, x in enumerate(batch)})
    context.run(recording.recorder.set, tracer)
    found = context.run(function, *[Traced(tracer, *pair) for pair in inputs.items()])
    results = found if isinstance(found, (tuple, list)) else [found]
    if not results or not all(isinstance(x, Traced) for x in results):
        raise TypeError("the network's function must give an array that depends on its inputs, or a tuple of them")
    outputs = [x.name for x in results]
    network = Network([*tracer.nodes.values()], tracer.constants, [*inputs], outputs, {}, {"": OPSET})
    return network.pruned(), tracer.values


def _cuts_a_free_axis(node: Node, values: dict[str, Array], others: dict[str, Array]) -> bool:
    """As a loop over chunks of the batch does. How often that loop runs is not in the trace."""
    return values[node.inputs[3]].tolist() == [0] and len(values[node.inputs[0]]) != len(others[node.inputs[0]])


def _freed(network: Network, values: dict[str, Array], other: Network, others: dict[str, Array]) -> Network | None:
    """One network for both batches' shapes, if the two differ only in the shapes that they give to Reshape."""
    if network.nodes != other.nodes:
        return None
    constants = dict(network.constants)
    for node in network.nodes:
        if node.op == "Slice" and _cuts_a_free_axis(node, values, others):
            return None
        for i, name in enumerate(node.inputs):
            if name in constants and not np.array_equal(values[name], others[name], equal_nan=True):
                if (node.op, i) != ("Reshape", 1) or len(values[name]) != len(others[name]):
                    return None
                before = [*zip(values[node.inputs[0]].shape, others[node.inputs[0]].shape)]
                pairs = enumerate(zip(values[name], others[name]))
                constants[name] = _whole(
                    [n if n == m else 0 if [(n, m)] == before[j : j + 1] else -1 for j, (n, m) in pairs]
                )
                if np.count_nonzero(constants[name] < 0) > 1:
                    return None
    return network._replace(constants=constants)


def traced(function: Callable[..., Any], batches: Sequence[Sequence[Array]]) -> Network:
    """It is traced twice, so that the batch's size stays free, and so does any length in which the batches differ.

    If the function depends on those lengths in another way than by reshaping, they are fixed at the first batch's.
    """
    first = batches[0]
    network, values = _recorded(function, first)
    expected = function(*[x.copy() for x in first])
    for name, wanted in zip(network.outputs, expected if isinstance(expected, (tuple, list)) else [expected]):
        slack = 1e-3 * np.abs(wanted := np.asarray(wanted, np.float64)).max(initial=0)
        is_close = wanted.shape == values[name].shape and np.allclose(values[name], wanted, 0, slack, True)
        if values[name].dtype.kind == "f" and not is_close:
            raise _refusal(
                "random numbers, state, writes through views or integer arithmetic: its trace's result differs"
            )
    second = next((batch for batch in batches if any(x.shape[1:] != y.shape[1:] for x, y in zip(batch, first))), first)
    second = [x[np.arange(2 + (len(y) == 2)) % len(x)] for x, y in zip(second, first)]
    try:
        other, others = _recorded(function, second)
    except (ValueError, IndexError):
        other, others = network, values
    if (free := _freed(network, values, other, others)) is None:
        others = values
    declared = {}
    for name in (*network.outputs, *network.inputs):
        lengths = zip(values[name].shape, others[name].shape)
        declared[name] = Kind(values[name].dtype, tuple(n if n == m else None for n, m in lengths))
    return (free or network)._replace(declared=declared, needs_its_batch=free is None)
