"""ONNX, through the `onnx` package. Nothing in the model is run."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from . import floats, onnx_graph
from .entries import Contents, Entry, Source, blaming, optional, unused
from .foreign import from_numbers
from .onnx_export import PRODUCER
from .onnx_graph import Node, Scope, Use
from .onnx_tensors import Constant

_DOMAINS = ("", "ai.onnx", "com.microsoft")


def parsed(source: Source) -> tuple[Any, Any]:
    """The `onnx` package, and the file's model."""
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
    return onnx, model


def contents(source: Source) -> Contents:
    onnx, model = parsed(source)
    found = _Model(onnx, model, source)
    entries, metadata = found.entries(), {_text(x.key): _text(x.value) for x in model.metadata_props}
    return Contents(
        "ONNX",
        found.as_saved(entries) if model.producer_name == PRODUCER else entries,
        False,
        metadata,
        tuple(found.notes),
    )


class _Model:
    def __init__(self, onnx: Any, model: Any, source: Source) -> None:
        self._onnx, self._path, self._graph = onnx, source.path, model.graph
        self.notes: list[str] = []
        self._nodes: list[Node] = []
        self._users: dict[Constant, list[Node]] = {}  # for every constant, in the file's order
        self._minor: set[Constant] = set()  # the scalars, shapes and indices among Constant nodes
        self._sparse: list[Any] = []
        self._walk(model.graph, Scope())
        for function in model.functions:
            self._walk(function, Scope())

    def as_saved(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """`save` gives each array's name to the output that has its values."""
        outputs = dict.fromkeys(_text(output.name) for output in self._graph.output)
        names = {}
        for node in self._nodes:
            if node.op in ("DequantizeLinear", "Cast") and node.constant(0) and node.outputs[0] in outputs:
                names[node.inputs[0]] = node.outputs[0]
        renamed = {names.get(name, name): entry for name, entry in entries.items()}
        in_order = {name: renamed[name] for name in outputs if name in renamed} | renamed
        return in_order if len(renamed) == len(entries) else entries

    def entries(self) -> dict[str, Entry]:
        chosen: dict[Constant, Use] = {}
        doubts: dict[Constant, str] = {}
        folded_by: defaultdict[Constant | None, set[int]] = defaultdict(set)
        for constant, users in self._users.items():
            with blaming(f"tensor {constant.name!r}"):
                readings = list(onnx_graph.uses(constant, users))
            found = [use for use in readings if isinstance(use, Use)]
            # Codes that two operators scale differently have no one value.
            if found and all(use.parameters.equals(found[0].parameters) for use in found[1:]):
                chosen[constant] = found[0]
                for use in found:
                    for parameter in use.folded:
                        folded_by[parameter] |= {id(use.node), id(use.reader)}
            elif readings:
                doubts[constant] = "its operators give it different scales" if found else str(readings[0])
        entries: dict[str, Entry] = {}
        for constant, users in self._users.items():
            folded = users and all(id(user) in folded_by[constant] for user in users)
            if constant in chosen:
                entries[unused(constant.name, entries)] = self._quantized(constant, chosen[constant])
            elif not folded and constant not in self._minor:
                plain = Entry(constant.kind, constant.shape, constant.nbytes, functools.partial(self._plain, constant))
                entries[unused(constant.name, entries)] = plain
                if constant in doubts:
                    self.notes.append(f"tensor {constant.name!r} is as stored, and not its values: {doubts[constant]}")
        for node in self._nodes:
            with blaming(f"the {node.op} that makes {node.outputs}"):
                if isinstance(made := onnx_graph.quantizing(node), str):
                    self.notes.append(f"tensor {node.outputs[0]!r} is left out: {made}")
                elif made is not None:
                    entries[unused(node.outputs[0], entries)] = self._quantized(*made)._replace(nbytes=0)
        for sparse in self._sparse:
            entry = Entry("sparse", tuple(sparse.dims), sparse.ByteSize(), None, "it is sparse")
            entries[unused(_text(sparse.values.name), entries)] = entry
        return entries

    def _plain(self, constant: Constant) -> Any:
        array = constant.read()
        return floats.loaded(array.astype(floats.TYPES.get(constant.kind, array.dtype), copy=False))

    def _quantized(self, constant: Constant, use: Use) -> Entry:
        kind, shape, codes = use.recoded or (constant.kind, constant.shape, constant.read)
        nbytes = constant.nbytes + sum(parameter.nbytes for parameter in use.folded if parameter is not None)
        return Entry(kind, shape, nbytes, lambda: from_numbers(codes(), kind, use.parameters), use.parameters.note)

    def _walk(self, graph: Any, scope: Scope) -> None:
        """Or the body of a function."""
        for proto in getattr(graph, "initializer", ()):
            self._add(proto, _text(proto.name), scope)
        self._sparse += getattr(graph, "sparse_initializer", ())
        for proto in graph.node:
            op = proto.op_type if proto.domain in _DOMAINS else f"{_text(proto.domain)}.{_text(proto.op_type)}"
            node = Node(op, [*map(_text, proto.input)], [*map(_text, proto.output)], {}, scope)
            if not node.outputs and proto.domain in _DOMAINS:
                raise ValueError(f"it is not valid ONNX: its {_text(op)} node {_text(proto.name)!r} has no output")
            for attribute in proto.attribute:
                if attribute.ref_attr_name:  # each call of the function has its own
                    node.attributes[f"{attribute.name} from its caller"] = None
                    continue
                with blaming(f"attribute {attribute.name!r} of node {proto.name!r}"):
                    node.attributes[_text(attribute.name)] = self._value(attribute)
                for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self._walk(inner, Scope(scope))
            if op == "Constant":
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
            if form == "sparse_value" or form.endswith("caller"):
                self.notes.append(f"tensor {node.outputs[0]!r} is left out: it is sparse, or an argument of a function")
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
