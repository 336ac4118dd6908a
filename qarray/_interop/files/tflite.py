"""TFLite, through LiteRT's schema. Nothing in the model is run."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from ..._base.checks import Array, Shape
from ..._ir.elements import unpacked
from . import floats
from .entries import Contents, Entry, Source, blaming, optional, truncated, unused
from .foreign import Parameters, from_numbers

_VERSION = 3
_DEEPEST, _MOST_INLINED = 16, 1 << 20  # composite operators within one another; their tensors and operators
_PACKED = {"int4": 4, "uint4": 4, "int2": 2}
_NOT_NUMBERS = ("string", "resource", "variant")


def parsed(source: Source) -> tuple[Any, Any, list[Array]]:
    """The schema, the model, and the bytes of its buffers."""
    schema = optional("ai_edge_litert.schema_py_generated", "tflite", source.path)
    memory = source.mapped()
    damaged = "it is truncated, or not valid TFLite"
    with blaming(damaged):
        root = schema.Model.GetRootAs(memory.data, 0)
        version, identifier = root.Version(), memory[4:8].tobytes()
    if version > _VERSION or identifier > b"TFL3":
        raise ValueError(f"it has TFLite schema version {version} ({identifier!r}); qarray reads version {_VERSION}")
    with blaming(damaged):
        model = schema.ModelT.InitFromObj(root)
        if not model.subgraphs:
            raise ValueError("it has no graph")
        steps = (step for graph in model.subgraphs for step in graph.operators or ())
        if any(step.opcodeIndex >= len(model.operatorCodes or ()) for step in steps):  # as when its end is zeros
            raise ValueError("it uses an operator that it does not list")
    return schema, model, [_bytes(buffer, memory) for buffer in model.buffers or ()]


def inlined(schema: Any, model: Any, graph: Any) -> Any:
    """The graph, with each composite operator replaced by the operators of the subgraph that defines it."""
    found = copy.copy(graph)
    found.tensors, found.operators, budget = list(graph.tensors or ()), [], _MOST_INLINED
    waiting = [(step, 0) for step in graph.operators or ()][::-1]
    while waiting:
        step, depth = waiting.pop()
        if not isinstance(step.builtinOptions2, schema.StableHLOCompositeOptionsT):
            found.operators.append(step)
            continue
        body = model.subgraphs[step.builtinOptions2.decompositionSubgraphIndex]
        ends = listed(body.inputs) + listed(body.outputs)
        places = {-1: -1} | dict(zip(ends, listed(step.inputs) + listed(step.outputs), strict=True))
        made = {i for inner in body.operators or () for i in listed(inner.outputs)}
        if len(set(ends)) < len(ends) or not made.issuperset(listed(body.outputs)):  # it passes a tensor on
            found.operators.append(step)
            continue
        if (budget := budget - len(body.tensors) - len(body.operators)) < 0 or depth > _DEEPEST:
            raise ValueError("its composite operators nest too deeply")
        for index, tensor in enumerate(body.tensors):
            if index not in places:
                places[index] = len(found.tensors)
                found.tensors.append(tensor)
        for inner in map(copy.copy, body.operators[::-1]):
            inner.inputs, inner.outputs = ([places[i] for i in listed(x)] for x in (inner.inputs, inner.outputs))
            waiting.append((inner, depth + 1))
    return found


def contents(source: Source) -> Contents:
    schema, model, buffers = parsed(source)
    entries: dict[str, Entry] = {}
    for graph in model.subgraphs:
        constants = Constants(schema, graph.tensors or [], buffers)
        found = {}
        for index, tensor in enumerate(constants.tensors):
            name = (tensor.name or b"").decode(errors="replace") or f"tensor {index}"
            with blaming(f"tensor {name!r}"):
                found[index] = name, constants.entry(tensor)
        for index, (name, entry) in found.items():
            if entry is not None and index not in constants.folded:
                entries[unused(name, entries)] = entry
    return Contents("TFLite", entries)


def _bytes(buffer: Any, memory: Array) -> Array:
    """Models past 2 GB keep their data after the flatbuffer."""
    if buffer.offset <= 1:
        return memory[:0] if buffer.data is None else buffer.data
    if buffer.offset + buffer.size > memory.size:
        raise truncated("a buffer", buffer.offset + buffer.size, memory.size)
    return memory[buffer.offset : buffer.offset + buffer.size]


def listed(vector: Any) -> list[Any]:
    return [] if vector is None else np.asarray(vector).tolist()


class Constants:
    """The tensors of one graph that have data in the file."""

    def __init__(self, schema: Any, tensors: list[Any], buffers: list[Array]) -> None:
        self.tensors, self._buffers = tensors, buffers
        self.folded: set[int] = set()  # those that are another's scales or zero points
        self._kinds = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}

    def entry(self, tensor: Any) -> Entry | None:
        kind, shape, memory = self.kind(tensor), tuple(listed(tensor.shape)), self._memory(tensor)
        if getattr(tensor, "externalBuffer", 0):
            return Entry(kind, shape, 0, None, "its data is in another file")
        if not memory.size or kind in _NOT_NUMBERS:
            return None
        if tensor.sparsity is not None:
            return Entry(kind, shape, memory.size, None, "it is sparse")
        self._check(tensor)
        given = tensor.quantization if "int" in kind else None
        if given is not None and given.detailsType:
            parameters = self._blocks(given.details, shape)
            if parameters is None:
                return Entry(kind, shape, memory.size, None, "qarray does not know its kind of quantization")
        elif given is not None and listed(given.scale):
            # Old converters gave a bias the axis of its weights.
            axis = 0 if len(shape) == 1 else given.quantizedDimension
            parameters = Parameters.of(shape, given.scale, np.array(listed(given.zeroPoint) or 0), axis)
        else:
            return Entry(kind, shape, memory.size, lambda: floats.loaded(self._stored(tensor)))
        nbytes = memory.size + parameters.scale.nbytes
        return Entry(kind, shape, nbytes, lambda: from_numbers(self.array(tensor), kind, parameters), parameters.note)

    def _blocks(self, details: Any, shape: Shape) -> Parameters | None:
        """Blocks lie along the last axis. Their scales and zero points are tensors, and -1 stands for none."""
        if type(details).__name__ != "BlockwiseQuantizationT" or details.blockSize < 1 or not shape:
            return None
        if listed(getattr(details, "blockShape", None)) not in ([], [1] * (len(shape) - 1) + [details.blockSize]):
            return None
        scale = self._folded(details.scales).reshape(*shape[:-1], -1)
        offset = 0 if details.zeroPoints < 0 else self._folded(details.zeroPoints)
        return Parameters.of(shape, scale, offset, -1, details.blockSize)

    def _folded(self, index: int) -> Array:
        if not 0 <= index < len(self.tensors):
            raise ValueError(f"its parameters are in tensor {index}, but the graph has {len(self.tensors)}")
        self.folded.add(index)
        self._check(self.tensors[index])
        return self.array(self.tensors[index])

    def kind(self, tensor: Any) -> str:
        if tensor.type not in self._kinds:
            raise ValueError(f"it has type number {tensor.type}; a newer ai-edge-litert package may know it")
        return self._kinds[tensor.type]

    def _memory(self, tensor: Any) -> Array:
        if tensor.buffer and tensor.buffer >= len(self._buffers):
            raise ValueError(f"its data is in buffer {tensor.buffer}, but the file has {len(self._buffers)}")
        return self._buffers[tensor.buffer] if self._buffers else np.empty(0, np.uint8)

    def _check(self, tensor: Any) -> None:
        kind, shape, held = self.kind(tensor), tuple(listed(tensor.shape)), self._memory(tensor).size
        bits = _PACKED.get(kind) or 8 * np.dtype(floats.TYPES.get(kind, kind)).itemsize
        needed = -(-math.prod(shape) * bits // 8)
        if needed > held or min(shape, default=0) < 0:
            raise ValueError(f"shape {shape} of {kind} needs {needed:,} bytes, but its buffer has {held:,}")

    def array(self, tensor: Any) -> Array:
        """In a type that NumPy has."""
        stored = self._stored(tensor)
        return stored.astype(np.float32) if stored.dtype.name in floats.TYPES else stored

    def _stored(self, tensor: Any) -> Array:
        kind, shape, memory = self.kind(tensor), listed(tensor.shape), self._memory(tensor)
        count = math.prod(shape)
        if kind in _PACKED:
            return unpacked(memory, _PACKED[kind], signed=kind.startswith("int"))[:count].reshape(shape)
        return np.frombuffer(memory, np.dtype(floats.TYPES.get(kind, kind)), count).reshape(shape).copy()
