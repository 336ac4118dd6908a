"""ONNX, through the `onnx` package. Nothing in the model is run."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from . import onnx_graph
from .entries import Contents, Entry, Source, blaming, optional, unused
from .foreign import quantized
from .onnx_graph import Node, Scope, Use
from .onnx_tensors import Constant

_DOMAINS = ("", "ai.onnx", "com.microsoft")


def contents(source: Source) -> Contents:
    onnx = optional("onnx", "onnx", source.path)
    with blaming("it is truncated, or not valid ONNX"):
        if source.size >= 1 << 31:
            raise ValueError("a model's own file is always under 2 GB")
        source.file.seek(0)
        model = onnx.load_model_from_string(source.file.read())
        if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
            raise ValueError("its graph or its list of operator sets is missing")
    if model.ir_version > onnx.IR_VERSION:
        raise ValueError(f"it has ONNX IR version {model.ir_version}; upgrade onnx, which reads {onnx.IR_VERSION}")
    return Contents("ONNX", _Model(onnx, model.graph, source.path).entries())


class _Model:
    def __init__(self, onnx: Any, graph: Any, path: str) -> None:
        self._onnx, self._path = onnx, path
        self._nodes: list[Node] = []
        self._users: dict[Constant, list[Node]] = {}  # for every constant, in the file's order
        self._minor: set[Constant] = set()  # the scalars, shapes and indices among Constant nodes
        self._sparse: list[Any] = []
        self._walk(graph, Scope())

    def entries(self) -> dict[str, Entry]:
        chosen: dict[Constant, Use] = {}
        folded_by: defaultdict[Constant | None, set[int]] = defaultdict(set)
        for constant, users in self._users.items():
            with blaming(f"tensor {constant.name!r}"):
                found = list(onnx_graph.uses(constant, users))
            # Codes that two operators scale differently have no one value.
            if found and all(use.parameters.equals(found[0].parameters) for use in found[1:]):
                chosen[constant] = found[0]
                for use in found:
                    for parameter in use.folded:
                        folded_by[parameter] |= {id(use.node), id(use.reader)}
        entries: dict[str, Entry] = {}
        for constant, users in self._users.items():
            folded = users and all(id(user) in folded_by[constant] for user in users)
            if constant in chosen:
                entries[unused(constant.name, entries)] = _quantized(constant, chosen[constant])
            elif not folded and constant not in self._minor:
                plain = Entry(constant.kind, constant.shape, constant.nbytes, constant.read)
                entries[unused(constant.name, entries)] = plain
        for node in self._nodes:
            with blaming(f"the {node.op} that makes {node.outputs}"):
                if (made := onnx_graph.quantizing(node)) is not None:
                    entries[unused(node.outputs[0], entries)] = _quantized(*made)._replace(nbytes=0)
        for sparse in self._sparse:
            entry = Entry("sparse", tuple(sparse.dims), sparse.ByteSize(), None, "it is sparse")
            entries[unused(_text(sparse.values.name), entries)] = entry
        return entries

    def _walk(self, graph: Any, scope: Scope) -> None:
        for proto in graph.initializer:
            self._add(proto, _text(proto.name), scope)
        self._sparse += graph.sparse_initializer
        for proto in graph.node:
            op = proto.op_type if proto.domain in _DOMAINS else ""
            node = Node(op, [*map(_text, proto.input)], [*map(_text, proto.output)], {}, scope)
            for attribute in proto.attribute:
                with blaming(f"attribute {attribute.name!r} of node {proto.name!r}"):
                    node.attributes[attribute.name] = self._value(attribute)
                if attribute.HasField("g"):
                    self._walk(attribute.g, Scope(scope))
            if op == "Constant" and node.outputs:
                self._add_node(node)
            self._nodes.append(node)
            scope.makers.update(dict.fromkeys(node.outputs, node))
            for name in dict.fromkeys(node.inputs):
                scope.users[name].append(node)
                if name in scope.constants:
                    self._users[scope.constants[name]].append(node)

    def _value(self, attribute: Any) -> Any:
        if attribute.name == "output_dtype":
            return self._onnx.TensorProto.DataType.Name(attribute.i).lower() if attribute.i else "uint8"
        return self._onnx.helper.get_attribute_value(attribute)

    def _add_node(self, node: Node) -> None:
        for form, value in node.attributes.items():
            if form in ("value_float", "value_floats"):
                value = self._onnx.numpy_helper.from_array(np.asarray(value, np.float32))
            if isinstance(value, self._onnx.TensorProto):
                constant = self._add(value, node.outputs[0], node.scope)
                if constant is not None and (not constant.shape or constant.kind == "int64"):
                    self._minor.add(constant)

    def _add(self, proto: Any, name: str, scope: Scope) -> Constant | None:
        if proto.data_type == self._onnx.TensorProto.STRING:
            return None
        with blaming(f"tensor {name!r}"):
            constant = scope.constants[name] = Constant(self._onnx, proto, name, self._path)
        self._users[constant] = []
        return constant


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _quantized(constant: Constant, use: Use) -> Entry:
    kind, shape, codes = use.recoded or (constant.kind, constant.shape, constant.read)
    nbytes = constant.nbytes + sum(parameter.nbytes for parameter in use.folded if parameter is not None)
    return Entry(kind, shape, nbytes, lambda: quantized(codes(), kind, use.parameters), use.parameters.note)
