"""A graph of ONNX's operators. Files are read into it, functions are traced into it, and `save` writes it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array
from ..files import onnx as onnx_file
from ..files.entries import Source, blaming, optional, unused
from ..files.onnx_tensors import Constant

OPSET = 21  # the first with 16-bit and 4-bit codes
_MOST_IN_A_SHAPE = 64  # shape inference is not shown the values of larger constants


class Node(NamedTuple):
    """An input that is left out has an empty name. `label` is the file's operator, if this node stands for another."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    name: str = ""
    domain: str = ""
    label: str = ""


class Kind(NamedTuple):
    """A length that is not fixed has a name, or is None. So is the whole shape, if its rank is not known."""

    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None


class Network(NamedTuple):
    """`declared` has the kinds of the inputs and outputs, and perhaps of other tensors."""

    nodes: list[Node]
    constants: dict[str, Array]
    inputs: list[str]
    outputs: list[str]
    declared: dict[str, Kind]
    opsets: dict[str, int]
    needs_its_batch: bool = False  # a longer one may not be run in parts

    def uses(self) -> collections.Counter[str]:
        return collections.Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])

    def namer(self) -> Callable[[str], str]:
        """A function that gives names which no tensor or node has yet."""
        taken = {*self.inputs, *self.constants, *(name for node in self.nodes for name in (node.name, *node.outputs))}

        def fresh(name: str) -> str:
            taken.add(name := unused(name, taken))
            return name

        return fresh

    def pruned(self) -> Network:
        """With only what the outputs need."""
        needed, nodes = set(self.outputs), []
        for node in self.nodes[::-1]:
            if needed.intersection(filter(None, node.outputs)):
                nodes.append(node)
                needed.update(node.inputs)
        return self._replace(nodes=nodes[::-1], constants={k: x for k, x in self.constants.items() if k in needed})


def package() -> Any:
    return optional("onnx", "onnx", "an ONNX graph")


def read(source: Source) -> Network:
    onnx, model = onnx_file.parsed(source)
    with blaming("it is not valid ONNX"):
        if model.functions:
            model = optional("onnx.inliner", "onnx", source.path).inline_local_functions(model)
        return _of_proto(onnx, model, source.path)


def _of_proto(onnx: Any, model: Any, path: str) -> Network:
    def array(proto: Any) -> Array:
        with blaming(f"tensor {proto.name!r}"):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
            return Constant(onnx, proto, proto.name, path).read().astype(dtype, copy=False)

    def value(attribute: Any) -> Any:
        found = onnx.helper.get_attribute_value(attribute)
        if isinstance(found, onnx.TensorProto):
            return array(found)
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    graph, nodes, names = model.graph, [], set[str]()
    constants = {x.name: array(x) for x in graph.initializer}
    for x in graph.node:
        names.add(name := unused(x.name or next(iter(x.output), x.op_type), names))
        attributes = {attribute.name: value(attribute) for attribute in x.attribute}
        nodes.append(Node(x.op_type, list(x.input), list(x.output), attributes, name, _domain(x.domain)))
    inputs, outputs = [x.name for x in graph.input if x.name not in constants], [x.name for x in graph.output]
    declared = _kinds(onnx, [*graph.value_info, *graph.output, *graph.input])
    for name in (name for name in inputs if name not in declared):
        raise ValueError(f"its input {name!r} is not a tensor")
    opsets = {"": 1} | {_domain(x.domain): x.version for x in model.opset_import}
    return Network(nodes, constants, inputs, outputs, declared, opsets)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _kinds(onnx: Any, infos: Iterable[Any]) -> dict[str, Kind]:
    found = {}
    for info in infos:
        if (given := info.type.tensor_type).elem_type:
            shape = tuple(x.dim_value if x.dim_value > 0 else x.dim_param or None for x in given.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(given.elem_type)
            found[info.name] = Kind(dtype, shape if given.HasField("shape") else None)
    return found


def proto_of(network: Network) -> Any:
    onnx = package()
    helper = onnx.helper

    def info(name: str) -> Any:
        dtype, shape = network.declared.get(name, Kind(np.dtype(np.float32), None))
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    def attribute(name: str, x: Any) -> Any:
        if isinstance(x, list) and not x:
            return helper.make_attribute(name, x, attr_type=onnx.AttributeProto.INTS)
        return helper.make_attribute(name, onnx.numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x)

    nodes = [helper.make_node(x.op, x.inputs, x.outputs, x.name, domain=x.domain) for x in network.nodes]
    for made, node in zip(nodes, network.nodes):
        made.attribute.extend(attribute(*pair) for pair in node.attributes.items())
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in network.constants.items()]
    graph = helper.make_graph(nodes, "network", [*map(info, network.inputs)], [*map(info, network.outputs)], constants)
    opsets = [helper.make_opsetid(*pair) for pair in network.opsets.items()]
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="qarray.Model")


def kinds_of(network: Network) -> dict[str, Kind]:
    """Of every tensor, by ONNX's shape inference. What an operator from outside ONNX makes is taken as declared."""
    onnx = package()
    known = {name: Kind(x.dtype, x.shape) for name, x in network.constants.items()}
    small = {name: x for name, x in network.constants.items() if x.size <= _MOST_IN_A_SHAPE}
    nodes = [node for node in network.nodes if not node.domain and onnx.defs.has(node.op, network.opsets[""])]
    made = [name for node in network.nodes for name in node.outputs if name]
    given = {*network.inputs, *known, *made} - {*small, *(name for node in nodes for name in node.outputs)}
    outline = Network(nodes, small, sorted(given), [], network.declared | known, network.opsets)
    with blaming("its shapes cannot be worked out"):
        graph = onnx.shape_inference.infer_shapes(proto_of(outline), data_prop=True).graph
    inferred = _kinds(onnx, graph.value_info)
    found = dict.fromkeys(made, Kind(np.dtype(np.float32), None)) | inferred | network.declared
    return found | {name: kind for name, kind in inferred.items() if kind.shape is not None} | known


def upgraded(network: Network) -> Network:
    """With the operators of `OPSET` or later."""
    if network.opsets[""] >= OPSET:
        return network
    onnx = package()
    with blaming(f"the onnx package cannot convert it to operator set {OPSET}"):
        return _of_proto(onnx, onnx.version_converter.convert_version(proto_of(network), OPSET), "")
