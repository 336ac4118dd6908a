"""A network's layers. Each is one operator, with the DequantizeLinear before it and the QuantizeLinear after it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._base import foreign
from ..._base.checks import Array
from ..._formats.qtype import QType
from ..._ir.expr import I32
from ..._ops.creation import quantize
from ..runtimes.method import Method
from ..runtimes.onnxruntime import ONNXRUNTIME
from ..runtimes.table import RUNTIMES
from . import onnx_operators, qlinear
from .codes import codes_of, floats, gridded
from .network import Kind, Network, Node
from .onnx_operators import CHOICES, MOVES, OPERATORS, TYPES, Operator

Operators = Mapping[str, Callable[..., Any]]
Bounds = tuple[float | None, float | None]

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
# ONNX Runtime has 8-bit kernels of its own for these, and for the products but ConvTranspose.
ON_INTEGERS = ("Add", "Mul", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")
_BYTES, _OF_ACTIVATIONS = ("int8", "uint8"), ("int8", "uint8", "int16", "uint16")
_OF_CONSTANTS = (*_OF_ACTIVATIONS, "int32", "int4", "uint4", "int2", "uint2")
_MOST_OUTPUTS = {"DynamicQuantizeLinear": 3, "Split": np.inf}


def _wrapping(method: Method) -> Method:
    return method._replace(formula=lambda sums, *parameters: method.formula(sums.to(I32), *parameters))


# ONNX Runtime's quantizer can put a dead channel's bias at the end of int32, and its kernels' sums then wrap.
_WITH_32_BIT_SUMS = replace(
    ONNXRUNTIME,
    methods={**ONNXRUNTIME.methods, **{op: [*map(_wrapping, ONNXRUNTIME.methods[op])] for op in ("conv2d", "linear")}},
)


@dataclass(eq=False)
class Step:
    """The node's inputs are codes where they have `grids`. Its result is clipped to `bounds` and put on `result`."""

    node: Node
    grids: list[QType | None]
    function: Operator
    fault: str = ""
    is_custom: bool = False
    bounds: Bounds | None = None
    result: QType | None = None

    @property
    def moves_codes(self) -> bool:
        grid = self.grids[0] if self.node.op in MOVES and not self.is_custom else None
        return grid is not None and grid.axis is None and grid.storage in _OF_ACTIVATIONS

    def prepared(self, index: int, constant: Array) -> Any:
        """Weights become QArrays, which stay packed on their device."""
        grid, x = self.grids[index], foreign.as_array(constant)
        if grid is not None and not (self.moves_codes and index == 0):
            return gridded(x, grid)
        is_factor = self.node.op in PRODUCTS and index == 1 and x.dtype == np.float32 and not self.is_custom
        return quantize(x, "float32") if is_factor else x

    def __call__(self, operands: Sequence[Any], rounding: Any) -> list[Any]:
        """Integers go in and come out as plain arrays, apart from the constants that are `prepared`."""
        op, attributes = self.node.op, self.node.attributes
        if self.moves_codes:
            moved, grid = self.function(*operands, **attributes), self.grids[0]
            assert grid is not None
            return [self._clamped(moved) if grid == self.result else self._rounded(gridded(moved, grid), rounding)]
        given = self.on_grids(operands)
        if self.has_kernel(given):
            rounding = _WITH_32_BIT_SUMS if rounding == "onnxruntime" else rounding
            found = self.function(*given, **attributes, how={"qtype": self.result, "rounding": rounding})
            return [self._clamped(codes_of(found))]
        if self.is_custom or op not in (*PRODUCTS, *INTEGER_PRODUCTS):
            given = [floats(x) for x in given]
        found = self.function(*given, **attributes)
        first, *rest = found if isinstance(found, (tuple, list)) else [found]
        if op == "Softmax" and self.result and self._are_bytes(self.grids) and rounding == "onnxruntime":
            # Its kernel multiplies by the whole part of the scale's reciprocal.
            first = first * float(np.floor(np.float32(1) / self.result.scale) * self.result.scale)
        if self.is_custom:
            first, *rest = (self._as_array(x) for x in (first, *rest))
            if 1 + len(rest) < len(self.node.outputs):
                raise ValueError(f"its function must give {len(self.node.outputs)} results; got {1 + len(rest)}")
        return [self._rounded(first, rounding), *rest]

    def on_grids(self, operands: Sequence[Any]) -> list[Any]:
        return [gridded(x, grid) if grid and x.dtype.kind in "iu" else x for x, grid in zip(operands, self.grids)]

    def has_kernel(self, given: Sequence[Any]) -> bool:
        """Whether ONNX Runtime has an integer kernel for it. Without one, that computes in floats."""
        op, attributes = self.node.op, self.node.attributes
        if self.is_custom or self.result is None:
            return False
        if op in PRODUCTS:
            return self.has_sums(given) and self._are_bytes(self.grids[:1])
        is_ragged = attributes.get("ceil_mode") and not attributes.get("count_include_pad")
        return op in ON_INTEGERS and not is_ragged and self._are_bytes(self.grids)

    def has_sums(self, given: Sequence[Any]) -> bool:
        """Whether it is a product of 8-bit factors, whose sums have one scale for each output."""
        op, attributes = self.node.op, self.node.attributes
        if op not in PRODUCTS or op == "ConvTranspose" or self.is_custom:
            return False
        (x, w), rank = self.grids[:2], given[1].ndim
        if x is None or w is None or x.storage not in _BYTES or x.axis is not None or w.block_size is not None:
            return False
        outputs = 0 if op == "Conv" or attributes.get("transB") else rank - 1 or None
        is_plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and w._storage.bits <= 8
        is_paired = x.storage == "uint8" or w.storage.startswith("int")
        return is_plain and is_paired and (w.axis is None or w.axis % rank == outputs)

    def _are_bytes(self, grids: Sequence[QType | None]) -> bool:
        """Whether those and the result have one 8-bit storage, and one scale each."""
        storages = {x.storage if x and x.axis is None else None for x in (*grids, self.result)}
        return len(storages) == 1 and storages.pop() in _BYTES

    @staticmethod
    def _as_array(x: Any) -> Array:
        found = np.asarray(x)
        return found.astype(np.float32) if found.dtype == np.float64 else found

    def _rounded(self, x: Any, rounding: Any) -> Any:
        x = onnx_operators.clip(floats(x), *self.bounds or ())
        rule = rounding if isinstance(rounding, str) and rounding in RUNTIMES else "onnxruntime"
        return x if self.result is None else codes_of(quantize(x, self.result, rounding=rule))

    def _clamped(self, codes: Any) -> Any:
        """Rounding keeps order, so clipping the codes gives what clipping the values would."""
        assert self.result is not None
        ends, scale, offset = self.result._storage.ends, float(self.result.scale), int(self.result.offset)
        limits = (
            end if x is None else int(np.clip(np.rint(x / scale) + offset, *ends))
            for x, end in zip(self.bounds or (), ends)
        )
        return onnx_operators.clip(codes, *[None if x == end else x for x, end in zip(limits, ends)])


def step_of(node: Node, network: Network, operators: Operators) -> Step:
    """With no conversions. Its `fault` names anything about the node that is not known."""
    while node.inputs and not node.inputs[-1]:
        node = node._replace(inputs=node.inputs[:-1])
    grids: list[QType | None] = [None] * len(node.inputs)
    if (custom := custom_for(node, operators)) is not None:
        return Step(node, grids, custom, _unknown(custom, node), is_custom=True)
    if node.domain or node.op not in OPERATORS:
        return Step(node, grids, MOVES["Identity"], "qarray lacks this operator")
    function, opset = OPERATORS[node.op], network.opsets[""]
    if node.op in ("Softmax", "LogSoftmax") and opset < 13:
        function = onnx_operators.over_last_axes(function)
    if node.op == "Split":
        node = node._replace(attributes={"num_outputs": len(node.outputs)} | node.attributes)
    if node.op == "Dropout" and len(node.inputs) == 3 and not network.constants.get(node.inputs[2], np.True_).any():
        node = node._replace(inputs=node.inputs[:1])
    faults = [_unknown(OPERATORS["Conv"], node._replace(inputs=node.inputs[:2]))] * (node.op == "ConvInteger")
    faults += [_unknown(function, node), "its attribute 'how' is not known" * ("how" in node.attributes)]
    for name, value in node.attributes.items():
        if value.__class__ is not np.ndarray and (choices := CHOICES.get(f"{node.op}.{name}", CHOICES.get(name))):
            faults.append(f"its {name} {value!r} is not known" * (value not in list(choices)))
    weights = network.constants.get(node.inputs[1]) if node.op.startswith("Conv") and len(node.inputs) > 1 else None
    if len(node.attributes.get("kernel_shape", ())) > 2 or np.ndim(weights) > 4:  # type: ignore[arg-type]
        faults.append("only windows along one or two axes are known")
    faults.append("its form before operator set 11 is not known" * (node.op == "Resize" and opset < 11))
    return Step(node, grids[: len(node.inputs)], function, next(filter(None, faults), ""))


def custom_for(node: Node, operators: Operators) -> Operator | None:
    return operators.get(f"{node.domain}.{node.op}", operators.get(node.op))


def _unknown(function: Operator, node: Node) -> str:
    try:
        inspect.signature(function).bind(*node.inputs, **node.attributes)
    except TypeError as error:
        words = str(error).replace("got an unexpected keyword argument", "has the unknown attribute")
        return f"it {words}" if words != str(error) else f"its inputs and attributes do not fit: {words}"
    except ValueError:  # it has no signature
        return "".join(f"it has the unknown attribute {name!r}" for name in list(node.attributes)[:1])
    return ""


def simplified(network: Network, operators: Operators) -> Network:
    """With QLinear operators written out, and all work on constants done, except for dequantizing them."""
    fresh, nodes = network.namer(), []
    network = network._replace(constants=dict(network.constants))
    for given in network.nodes:
        for node in [given] if custom_for(given, operators) else qlinear.expanded(given, network, fresh):
            is_constant = all(name in network.constants for name in node.inputs if name)
            step = step_of(node, network, operators) if is_constant and node.op != "DequantizeLinear" else None
            if step is None or step.fault or step.is_custom or _code_fault(node, network):
                nodes.append(node)
                continue
            operands = [foreign.as_array(network.constants[name]) if name else None for name in step.node.inputs]
            try:
                network.constants.update(zip(node.outputs, map(np.asarray, step(operands, "onnxruntime"))))
            except (ValueError, TypeError, IndexError) as error:
                raise ValueError(f"its node {node.name!r}, {node.op}, is damaged: {error}") from None
    return network._replace(nodes=nodes).pruned()


def _code_fault(node: Node, network: Network) -> str:
    offset = network.constants.get(node.inputs[2]) if node.op == "QuantizeLinear" and len(node.inputs) > 2 else None
    is_known = offset is None or offset.dtype.name in _OF_ACTIVATIONS
    return "" if offset is None or is_known else f"rounding to {offset.dtype.name} is not known"


def _grid(
    network: Network, storage: str, scale: Array | None, offset: str, axis: int = 1, block_size: int = 0, **_: Any
) -> QType | None:
    """If its parameters are constants that a QArray can have."""
    if scale is None or scale.dtype != np.float32 or (offset and offset not in network.constants):
        return None
    zero = foreign.as_array(network.constants[offset]) if offset else np.array(0)
    with contextlib.suppress(ValueError):
        if scale.size == zero.size == 1:
            return QType(storage, scale.item(), zero.item())
        zero = np.broadcast_to(zero, scale.shape)
        return QType(storage, scale, zero, axis=axis, block_size=block_size or None)
    return None


def bounds_of(node: Node, network: Network) -> Bounds | None:
    """Of a Relu, or of a Clip between constants."""
    if node.op == "Relu":
        return 0.0, None
    names = [*node.inputs[1:], "", ""][:2]
    if node.op != "Clip" or any(name and name not in network.constants for name in names):
        return None
    low, high = (
        network.constants[name].item() if name else node.attributes.get(key) for name, key in zip(names, ("min", "max"))
    )
    return low, high


def grouped(network: Network, kinds: Mapping[str, Kind], operators: Operators) -> list[Step]:
    """A DequantizeLinear joins each step that reads it. A clip, and then a QuantizeLinear, join the step before."""
    steps, uses = [], network.uses()
    sources: dict[str, tuple[str, QType]] = {}
    unfinished: dict[str, Step] = {}  # by their one result, which is floats that have one use
    for node in network.nodes:
        step = step_of(node, network, operators)
        node, is_own = step.node, not (step.fault or step.is_custom)
        first, scale, offset, *_ = [*node.inputs, "", "", ""]
        grid, identity = None, node._replace(op="Identity", inputs=[first], attributes={}, label=node.label or node.op)
        if is_own and node.op == "DequantizeLinear" and first in kinds:
            if (storage := kinds[first].dtype.name) in _OF_CONSTANTS:
                grid = _grid(network, storage, network.constants.get(scale), offset, **node.attributes)
            if grid is not None:
                sources[node.outputs[0]] = first, grid
                if node.outputs[0] in network.outputs:
                    steps.append(Step(identity, [grid], MOVES["Identity"]))
                continue
        elif is_own and node.op == "QuantizeLinear":
            storage = kinds[offset].dtype.name if offset in kinds else TYPES[node.attributes.get("output_dtype") or 2]
            if fault := _code_fault(node, network):
                step.fault, is_own = fault, False
            elif grid := _grid(network, storage, network.constants.get(scale), offset, **node.attributes):
                step = Step(identity, [None], MOVES["Identity"], result=grid)
        elif is_own and (extra := [x for i, x in enumerate(node.outputs) if i >= _MOST_OUTPUTS.get(node.op, 1) and x]):
            step.fault = "".join([f"its output {name!r} is not known" for name in extra if uses[name]][:1])
            step.node = node if step.fault else node._replace(outputs=node.outputs[:1])
        before, bounds = unfinished.get(first) if is_own else None, bounds_of(node, network) if is_own else None
        if before and (step.node.op == "Identity" or (bounds and not before.bounds)):
            before.node = before.node._replace(outputs=node.outputs)
            before.bounds, before.result = before.bounds or bounds, step.result
            step = before
        else:
            step.grids = [sources[name][1] if name in sources else None for name in step.node.inputs]
            step.node = step.node._replace(inputs=[sources.get(name, [name])[0] for name in step.node.inputs])
            steps.append(step)
        if is_own and node.op in INTEGER_PRODUCTS and node.inputs[1] in network.constants:
            offset = [*node.inputs, "", ""][3]
            ones = np.ones(np.shape(network.constants.get(offset, 0)), np.float32)
            axis = 0 if node.op == "ConvInteger" else -1
            step.grids[1] = _grid(network, kinds[node.inputs[1]].dtype.name, ones, offset, axis)
        result, *others = step.node.outputs
        if not (others or step.fault or step.result) and uses[result] == 1 and kinds[result].dtype == np.float32:
            unfinished[result] = step
    return steps
