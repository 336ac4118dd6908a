"""Finding a weight's scale in an ONNX graph. The file does not tie them together; only the operators that use it do."""

from __future__ import annotations

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape
from ..._ir.elements import unpacked
from .foreign import Parameters
from .onnx_tensors import Constant

# For each operator and input that holds codes: the inputs of the scale and zero point, and the axis of several scales.
_INPUTS = {
    "DequantizeLinear": {0: (1, 2, 1)},
    "GatherBlockQuantized": {0: (2, 3, 1)},
    "QLinearMatMul": {0: (1, 2, -2), 3: (4, 5, -1)},
    "QLinearConv": {0: (1, 2, 1), 3: (4, 5, 0)},
    "QGemm": {0: (1, 2, 0), 3: (4, 5, 1)},
    "QLinearAdd": {0: (1, 2, 0), 3: (4, 5, 0)},
    "QLinearMul": {0: (1, 2, 0), 3: (4, 5, 0)},
    "DynamicQuantizeMatMul": {1: (2, 3, -1)},
    "MatMulIntegerToFloat": {0: (2, 4, -2), 1: (3, 5, -1)},
    "QAttention": {1: (4, 7, -1)},
}
# These take no scales, so only the input of the zero point and the axis.
_UNSCALED = {"MatMulInteger": {0: (2, -2), 1: (3, -1)}, "ConvInteger": {1: (3, 0)}}
# The input of an int32 bias, whose scale is the product of inputs 1 and 4.
_BIASES = {"QLinearConv": 8, "QGemm": 6}
# Operators that only move the codes of their first input.
_MOVES = ("Identity", "Transpose", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Expand")
# The attributes that are understood, of operators whose others might change what codes mean.
_ATTRIBUTES = {
    "QuantizeLinear": {"axis", "block_size", "output_dtype", "saturate"},
    "DequantizeLinear": {"axis", "block_size", "output_dtype"},
    "GatherBlockQuantized": {"bits", "block_size", "gather_axis", "quantize_axis"},
    "MatMulNBits": {"K", "N", "accuracy_level", "bits", "block_size"},
    "QGemm": {"alpha", "transA", "transB"},
    "QLinearConv": {"auto_pad", "channels_last", "dilations", "group", "kernel_shape", "pads", "strides"},
    "ConvInteger": {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"},
    "QAttention": {
        "do_rotary",
        "mask_filter_value",
        "num_heads",
        "past_present_share_buffer",
        "scale",
        "unidirectional",
    },
}
# Values that mean the same as leaving those out. Type 1 is float32.
_NEUTRAL = {"weight_prepacked": (0,), "precision": (0, 1)}
# Names of operators that quantize, or take codes. Any from another domain, or a function, has a dot.
_QUANTIZED = re.compile(r"Quant|Integer|NBits|Bnb|FpQ|^Q[A-Z]|\.")


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    scope: Scope

    def constant(self, index: int) -> Constant | None:
        return self.scope.constants.get(self.inputs[index]) if self.has(index) else None

    @property
    def doubt(self) -> str:
        """Of any attribute that is not understood."""
        known = _ATTRIBUTES.get(self.op, ())
        others = [name for name, x in self.attributes.items() if name not in known and x not in _NEUTRAL.get(name, ())]
        return f"qarray does not know the attribute {others[0]} of {self.op}" if others else ""

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])


class Scope:
    """A graph's names. A branch or a loop's body also sees those of the graphs around it."""

    def __init__(self, outer: Scope | None = None) -> None:
        self.constants: ChainMap[str, Constant] = outer.constants.new_child() if outer else ChainMap()
        self.makers: ChainMap[str, Node] = outer.makers.new_child() if outer else ChainMap()
        self.users: defaultdict[str, list[Node]] = defaultdict(list)


class Use(NamedTuple):
    """How an operator reads a constant. `node` is the one that takes its scale."""

    parameters: Parameters
    node: Node
    folded: tuple[Constant | None, ...] = ()
    # Where the codes are not simply the constant's elements: their type, their shape and how to get them.
    recoded: tuple[str, Shape, Callable[[], Array]] | None = None
    reader: Node | None = None  # the node that takes the codes, if that is another


def uses(weight: Constant, nodes: list[Node]) -> Iterator[Use | str]:
    """Every reading of `weight` as codes by `nodes`, or those that they hand it to; or why one cannot be followed."""
    # `axes` are the weight's own in the order that a node sees them, or None once that is not known.
    ahead: list[tuple[Node, str, list[int] | None]] = [(n, weight.name, [*range(len(weight.shape))]) for n in nodes]
    seen = set()
    while ahead:
        node, name, axes = ahead.pop()
        for index in (i for i, given in enumerate(node.inputs) if given == name):
            if node.op in _MOVES and index == 0 and id(node) not in seen:
                seen.add(id(node))
                if node.op == "Transpose" and axes is not None:
                    axes = [axes[i] for i in node.attributes.get("perm", range(len(axes))[::-1])]
                elif node.op != "Identity":
                    axes = None
                ahead += [(user, node.outputs[0], axes) for user in node.scope.users.get(node.outputs[0], ())]
            elif _takes_codes(node, index):
                unknown = f"qarray cannot tell its scale from {node.op}"
                yield node.doubt or _use(weight, node, index, axes) or unknown
            elif _may_be_codes(weight, node, index):
                yield f"qarray does not know how {node.op} reads it"


def _takes_codes(node: Node, index: int) -> bool:
    places = (*_INPUTS.get(node.op, ()), *_UNSCALED.get(node.op, ()), _BIASES.get(node.op))
    return index in places or (node.op, index) == ("MatMulNBits", 1)


def _may_be_codes(weight: Constant, node: Node, index: int) -> bool:
    """Or the floats that an unknown quantizer rounds."""
    if node.op in (*_INPUTS, *_UNSCALED, *_ATTRIBUTES) or not _QUANTIZED.search(node.op):
        return False
    is_narrow = weight.bits <= 8 and weight.kind != "bool" and math.prod(weight.shape) > 1
    return is_narrow or (index == 0 and "." in node.op and ("Quant" in node.op or "Trunc" in node.op))


def quantizing(node: Node) -> tuple[Constant, Use] | str | None:
    """Training tools export float weights, each followed by a QuantizeLinear."""
    weight, scale, zero = map(node.constant, range(3))
    if node.op != "QuantizeLinear" or weight is None or scale is None or (zero is None and node.has(2)):
        return None
    kind = zero.kind if zero else node.attributes.get("output_dtype", "uint8")
    if node.doubt or "int" not in kind or {weight.kind, scale.kind} != {"float32"}:
        return node.doubt or f"qarray does not follow QuantizeLinear from {weight.kind} to {kind}"
    axis, block_size = node.attributes.get("axis", 1), node.attributes.get("block_size")
    parameters = Parameters.of(weight.shape, scale.read(), zero.read() if zero else 0, axis, block_size)
    bits, signed = int(kind.partition("int")[2]), kind.startswith("int")
    low = -(1 << bits - 1) if signed else 0

    def codes() -> Array:
        step, offset = (parameters.spread(part, weight.shape) for part in parameters[:2])
        with np.errstate(all="ignore"):
            rounded = np.nan_to_num(np.rint(weight.read() / step)) + offset
        return np.asarray(rounded.clip(low, low + (1 << bits) - 1), f"{'i' if signed else 'u'}{-(-bits // 8)}")

    return weight, Use(parameters, node, recoded=(kind, weight.shape, codes))


def _use(weight: Constant, node: Node, index: int, axes: list[int] | None) -> Use | None:
    attributes, scaling, block_size = node.attributes, node, None
    if node.op == "MatMulNBits":
        return _n_bits(weight, node) if node.constant(1) is weight else None
    if _BIASES.get(node.op) == index:
        left, right = node.constant(1), node.constant(4)
        if left is None or right is None:
            return None
        product = left.read().reshape(-1) * right.read().reshape(-1) * np.float32(attributes.get("alpha", 1))
        fits = product.size == 1 or (axes is not None and weight.shape[-1:] == product.shape)
        return Use(Parameters.of(weight.shape, product, 0, -1), node) if fits else None
    if index in _INPUTS.get(node.op, ()):
        at, zero_at, axis = _INPUTS[node.op][index]
        scale = node.constant(at)
    else:
        zero_at, axis = _UNSCALED[node.op][index]
        scale, scaling = _later_scale(node, node.inputs[1 - index])
    if node.op == "DequantizeLinear":
        axis, block_size = attributes.get("axis", axis), attributes.get("block_size")
    elif node.op == "GatherBlockQuantized":
        axis, block_size = attributes.get("quantize_axis", axis), attributes.get("block_size", 128)
        blocks = [
            -(-n // max(block_size, 1)) if i == axis % len(weight.shape) else n for i, n in enumerate(weight.shape)
        ]
        # uint8 is packed in a way of its own, and floats may have scales of other shapes.
        if weight.kind == "uint8" or block_size < 1 or scale is None or scale.shape != tuple(blocks):
            return None
    elif node.op == "QGemm" and index == 3 and attributes.get("transB"):
        axis = 0
    zero = node.constant(zero_at)
    if scale is None or (zero is None and node.has(zero_at)):
        return None
    scales, zeros = scale.read(), zero.read() if zero else np.zeros((), np.int8)
    if scales.size == 1 and zeros.size > 1:
        scales = np.broadcast_to(scales.reshape(()), zeros.shape)
    if scales.size == 1:
        block_size = None
    elif axes is None or (not block_size and scales.size not in scales.shape):
        return None
    elif block_size:
        back = np.argsort(axes)
        scales, zeros, axis = scales.transpose(back), zeros.transpose(back) if zeros.size > 1 else zeros, axes[axis]
    else:
        scales, axis = scales.reshape(-1), axes[axis]
    return Use(Parameters.of(weight.shape, scales, zeros, axis, block_size), scaling, (scale, zero), reader=node)


def _later_scale(node: Node, activation: str) -> tuple[Constant | None, Node]:
    """Integer sums are cast to floats, then multiplied by the product of the activation's scale and the weight's."""
    scope = node.scope
    quantizer = scope.makers.get(activation)
    if quantizer is None or quantizer.op not in ("DynamicQuantizeLinear", "QuantizeLinear"):
        theirs = []
    else:
        theirs = (quantizer.inputs if quantizer.op == "QuantizeLinear" else quantizer.outputs)[1:2]

    def after(nodes: list[Node], op: str) -> list[Node]:
        return [user for before in nodes for user in scope.users.get(before.outputs[0], ()) if user.op == op]

    for multiply in after(after([node, *after([node], "Add")], "Cast"), "Mul"):
        for product in map(scope.makers.get, multiply.inputs):
            if product is not None and product.op == "Mul":
                known = [product.constant(i) for i, name in enumerate(product.inputs) if name not in theirs]
                if len(found := [constant for constant in known if constant is not None]) == 1:
                    return found[0], product
    return None, node


def _n_bits(weight: Constant, node: Node) -> Use | None:
    """ONNX Runtime's MatMulNBits keeps each column of a (K, N) matrix as whole blocks of packed codes."""
    depth, columns, block_size = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, scale, zero = node.attributes.get("bits", 4), node.constant(2), node.constant(3)
    if bits not in (2, 4, 8) or scale is None or (zero is None and node.has(3)) or node.has(4):
        return None
    blocks = -(-depth // block_size)
    if weight.kind != "uint8" or math.prod(weight.shape) * 8 != columns * blocks * block_size * bits:
        raise ValueError(f"shape {weight.shape} of {weight.kind} does not hold {depth} x {columns} {bits}-bit codes")
    zeros = np.asarray(1 << bits - 1)
    if zero is not None:
        zeros = zero.read().reshape(columns, math.prod(zero.shape) // max(columns, 1) if columns else blocks)
        zeros = (unpacked(zeros, bits)[:, :blocks] if zero.kind == "uint8" else zeros).T
    parameters = Parameters.of((depth, columns), scale.read().reshape(columns, blocks).T, zeros, 0, block_size)

    def codes() -> Array:
        return unpacked(weight.read().reshape(columns, blocks * block_size * bits // 8), bits)[:, :depth].T

    return Use(parameters, node, (scale, zero), (f"uint{bits}", (depth, columns), codes))
