"""A TFLite file's graph, as tensors and nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape
from ..._formats.qtype import QType
from ..files import tflite
from ..files.entries import Source, blaming, unused

_CODED = ("int4", "int8", "uint8", "int16", "int32")


@dataclass(eq=False)
class Tensor:
    """One of a model's arrays. `storage` is the type of its elements, and a constant has those as `codes`.

    `qtype` is its grid, if it is quantized or float32. In an ONNX graph, a length in its `shape` that is not fixed is
    None, and the shape is `(...,)` if not even its rank is known.
    """

    name: str
    shape: Shape
    storage: str
    qtype: QType | None
    codes: Array | None = field(default=None, repr=False)
    _fault: str = field(default="", repr=False)  # why no layer can use it
    _void: Any = field(default=False, repr=False)  # the channels whose scale is zero

    @property
    def size(self) -> int:
        """The number of its elements, or 0 if its shape is not fixed."""
        return math.prod(self.shape) if self._is_fixed else 0

    @property
    def _is_fixed(self) -> bool:
        return not {None, ...}.intersection(self.shape)

    def _fits(self, shape: Shape, first: int = 0) -> bool:
        """Whether an array of that shape could be this tensor, from that axis on."""
        own: Any = self.shape
        return own == (...,) or (
            len(shape) == len(own) and all(n in (None, m) for n, m in zip(own[first:], shape[first:]))
        )


class Node(NamedTuple):
    """An input that is left out is None. `options` is the schema's table."""

    operator: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any


class Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    signatures: tuple[str, ...]


def read(source: Source, signature: str | None) -> Graph:
    schema, model, buffers = tflite.parsed(source)
    places = {_text(x.signatureKey): x.subgraphIndex for x in model.signatureDefs or ()}
    if signature is not None and signature not in places:
        raise ValueError(f"it has no signature {signature!r}; it has {', '.join(map(repr, places)) or 'none'}")
    operators = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    with blaming("it is not valid TFLite"):
        graph = tflite.inlined(schema, model, model.subgraphs[0 if signature is None else places[signature]])
    constants, tensors = tflite.Constants(schema, graph.tensors or [], buffers), dict[str, Tensor]()
    for index, tensor in enumerate(constants.tensors):
        name = unused(_text(tensor.name) or f"tensor {index}", tensors)
        with blaming(f"tensor {name!r}"):
            tensors[name] = _tensor(name, tensor, constants)
    listed: dict[int, Any] = dict(enumerate(tensors.values()))

    def chosen(indices: Any, may_lack: bool = False) -> list[Any]:
        return [None if may_lack and i == -1 else listed[i] for i in tflite.listed(indices)]

    with blaming("it is not valid TFLite"):
        nodes = []
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            number = max(code.builtinCode, code.deprecatedBuiltinCode)
            name = _text(code.customCode) or operators.get(number, f"operator {number}")
            nodes.append(Node(name, chosen(operator.inputs, True), chosen(operator.outputs), operator.builtinOptions))
        return Graph(chosen(graph.inputs), chosen(graph.outputs), nodes, tuple(places))


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _tensor(name: str, tensor: Any, constants: tflite.Constants) -> Tensor:
    kind, shape, given = constants.kind(tensor), tuple(tflite.listed(tensor.shape)), tensor.quantization
    found, entry = Tensor(name, shape, kind, QType(kind) if kind == "float32" else None), constants.entry(tensor)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if entry is not None and entry.read is None:
        found._fault = entry.note
    elif given is not None and given.detailsType:
        found._fault = "it is quantized in blocks"
    elif entry is not None or (kind, shape) == ("int32", (0,)):  # the shape of a scalar has no bytes
        found.codes = constants.array(tensor)
        found.codes.flags.writeable = False
    if kind in _CODED and given is not None and tflite.listed(given.scale) and not found._fault:
        scale, offset = np.asarray(given.scale, np.float32), np.array(tflite.listed(given.zeroPoint) or [0])
        axis = None if scale.size == 1 else 0 if len(shape) == 1 else given.quantizedDimension
        if found.codes is not None:
            found._void, scale = scale == 0, np.where(scale == 0, np.float32(1), scale)
        try:
            offset = offset[0] if offset.size == 1 else offset
            found.qtype = QType(kind, scale[0] if axis is None else scale, offset, axis=axis)
        except ValueError as error:
            found._fault = str(error)
    return found
