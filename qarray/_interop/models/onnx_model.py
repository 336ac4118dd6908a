"""The `Model` of a graph of ONNX's operators."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import foreign
from ..._base.checks import Array
from ..._compile import compile
from ..._compile.explanation import Explanation
from ..._formats.qtype import QType
from ..._ops.creation import quantize
from ..files import atomic
from ..files.api import FilePath
from . import program, steps
from .codes import gridded
from .graph import Tensor
from .layer import Layer, Values, batches, flattened, single
from .model import Model
from .network import Kind, Network, kinds_of, proto_of
from .onnx_operators import MOVES
from .operands import count_of
from .steps import Operators, Step

ROUNDING = "onnxruntime"
_MOST_COPIED = 1 << 12  # a smaller constant is part of each plan, and a larger one is an argument that all plans share


class OnnxLayer(Layer):
    def __init__(self, index: int, step: Step, tensors: Mapping[str, Tensor], made: set[Tensor]) -> None:
        node, self._step, self._rounding = step.node, step, ROUNDING
        self.index, self.name, self.unsupported = index, node.name, step.fault
        self.operator = node.label or f"{node.domain}.{node.op}".removeprefix(".")
        self._given = [tensors[name] if name else None for name in node.inputs]
        self.outputs = [tensors[name] for name in node.outputs]
        self.inputs = list(dict.fromkeys(x for x in self._given if x and x.codes is None))
        self.constants = [x for x in self._given if x and x.codes is not None]
        self._prepared: dict[int, Any] = {}
        try:
            self._check_tensors(made)
            for i, x in enumerate(self._given):
                if x and x.codes is not None:
                    self._prepared[i] = step.prepared(i, x.codes)
        except (ValueError, TypeError) as error:
            self.unsupported = self.unsupported or str(error)

    @property
    def _options(self) -> dict[str, Any]:
        clip = {"clip": list(self._step.bounds)} if self._step.bounds else {}
        return self._step.node.attributes | clip

    @property
    def _has_sums(self) -> bool:
        return self._step.has_sums([self._prepared.get(i, np.empty((0, 0))) for i in range(len(self._given))])

    @property
    def _computes_on_floats(self) -> bool:
        return self.operator != "DequantizeLinear"

    @property
    def _has_weights(self) -> bool:
        return self._step.node.op in steps.PRODUCTS and 1 in self._prepared and 0 not in self._prepared

    def _sums(self, values: Values) -> Any:
        step, how = self._step, {"rounding": ROUNDING}
        parts = [step.function(*step.on_grids(x), **step.node.attributes, how=how) for x in self._samples(values)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _samples(self, values: Values) -> list[list[Any]]:
        arrays: dict[Tensor, Any] = {x: getattr(values[x], "codes", values[x]) for x in self.inputs}
        return [
            self._listed({x: array[i % len(array), ...] for x, array in arrays.items()}, self._prepared)
            for i in range(count_of(values))
        ]

    def _listed(self, arrays: Mapping[Tensor, Any], constants: Mapping[int, Any]) -> list[Any]:
        return [constants[i] if i in constants else x and arrays[x] for i, x in enumerate(self._given)]

    def _results(self, values: Values, rounding: Any) -> list[Any]:
        found = [self._step(operands, rounding) for operands in self._samples(values)]
        return [_presented(x, np.stack(parts)) for x, parts in zip(self.outputs, zip(*found))]


def _presented(tensor: Tensor, array: Any) -> Any:
    """As users see it: a QArray, unless it has no grid."""
    if array.dtype == np.float32:
        return quantize(array, "float32")
    return gridded(array, tensor.qtype) if tensor.qtype and array.dtype.kind in "iu" else array


def _tensor(name: str, kind: Kind, constant: Array | None) -> Tensor:
    shape: Any = (...,) if kind.shape is None else tuple(n if isinstance(n, int) else None for n in kind.shape)
    codes = None if constant is None else foreign.as_array(constant).view()
    if codes is not None:
        codes.flags.writeable = False
    return Tensor(name, shape, kind.dtype.name, QType("float32") if kind.dtype == np.float32 else None, codes)


def _tensors(network: Network, kinds: Mapping[str, Kind], listed: Sequence[Step]) -> dict[str, Tensor]:
    """An integer tensor has the grid on which it is made, or else the first on which it is read."""
    used = [name for step in listed for name in (*step.node.inputs, *step.node.outputs)]
    tensors = {
        name: _tensor(name, kinds.get(name, Kind(np.dtype(np.float32), None)), network.constants.get(name))
        for name in (*network.inputs, *network.outputs, *used)
    }
    for step in listed:
        (first, *_), inputs = step.node.outputs, step.node.inputs
        pairs = [*zip(inputs, step.grids), (first, step.result)]
        if step.node.op in MOVES and inputs and not (step.grids[0] or step.result or step.is_custom):
            pairs.append((first, tensors[inputs[0]].qtype))
        for name, grid in pairs:
            tensor = tensors.get(name)
            if tensor and grid and not tensor.qtype and (grid.axis is None or tensor.codes is not None):
                tensor.qtype = grid
    return tensors


class OnnxModel(Model):
    """A `Model` whose layers are ONNX's operators. A call of it is compiled whole."""

    def __init__(self, network: Network, operators: Operators | None = None) -> None:
        self._network, operators = network, operators or {}
        network = steps.simplified(network, operators)
        kinds = kinds_of(network)
        listed = steps.grouped(network, kinds, operators)
        tensors = _tensors(network, kinds, listed)
        inputs, outputs = ([tensors[name] for name in names] for names in (network.inputs, network.outputs))
        super().__init__(inputs, outputs, listed, lambda i, step, made: OnnxLayer(i, step, tensors, made), ROUNDING)
        self._steps = [layer for layer in self.layers if isinstance(layer, OnnxLayer)]
        self._places = [
            [i for i, x in layer._prepared.items() if _is_argument(layer._step, i, x)] for layer in self._steps
        ]
        self._weights = [layer._prepared[i] for layer, places in zip(self._steps, self._places) for i in places]
        self._is_whole = not any(layer.unsupported or layer._step.is_custom for layer in self._steps)
        used = {node.op for node in network.nodes}
        self._refuses_nan = "QuantizeLinear" in used and "IsNaN" not in used
        self._compiled = compile(program.trusted(self._forward))

    def __call__(self, *inputs: Any, rounding: Any = None) -> Any:
        rounding = ROUNDING if rounding is None else rounding
        for tensor, x in zip(self.inputs, inputs if self._refuses_nan else ()):
            if isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isnan(x.min(initial=0)):
                raise ValueError(f"input {tensor.name!r} holds NaN, which the network's integers have no code for")
        if not (self._is_whole and isinstance(rounding, str)):
            return super().__call__(*inputs, rounding=rounding)
        runs = [self._compiled(arrays, self._weights, rounding) for arrays in self._samples(inputs, rounding)]
        if len(runs) == 1:
            return single(runs[0])
        codes = ([getattr(part, "codes", part) for part in parts] for parts in zip(*runs))
        return single([flattened(x, _presented(x, np.stack(parts))) for x, parts in zip(self.outputs, codes)])

    def explain(self, *inputs: Any) -> Explanation:
        """The plan that a call with those inputs replays, as `compile` explains it.

        Parameters
        ----------
        *inputs : array_like
            As for a call of the model.

        Returns
        -------
        Explanation
            It prints as a table of launches. Its ``runs_python`` is False if the network is compiled whole.
        """
        if not self._is_whole:
            raise ValueError(f"it has no plan: {self._faults() or 'with operators of your own it runs layer by layer'}")
        return self._compiled.explain(self._samples(inputs, ROUNDING)[0], self._weights, ROUNDING)

    def save(self, path: FilePath) -> None:
        """Writes the graph as an ONNX file. That of `quantize_model` has the QDQ form.

        Parameters
        ----------
        path : str or os.PathLike
            Its name must end in ``.onnx``. An earlier file stays whole until the new one is.
        """
        if not (name := os.fsdecode(path)).lower().endswith(".onnx"):
            raise ValueError(f"a model is saved as ONNX, so its name must end in .onnx; got {name}")
        if sum(x.nbytes for x in self._network.constants.values()) >= 1 << 31:
            raise ValueError(f"cannot save to {name}: an ONNX file must be under 2 GB")
        data = proto_of(self._network).SerializeToString()
        with atomic.replacing(name) as file:
            file.write(data)

    def _samples(self, inputs: Sequence[Any], rounding: Any) -> list[list[Array]]:
        """The inputs of each run. A graph whose batch size is fixed takes a longer batch in several."""
        if len(inputs) == len(self.inputs) and all(
            type(x) is np.ndarray and x.dtype == tensor.storage and tensor._fits(x.shape)
            for tensor, x in zip(self.inputs, inputs)
        ):
            return [list(inputs)]
        values = batches(self.inputs, inputs, rounding)
        arrays: list[Any] = [getattr(x, "codes", x) for x in values.values()]
        return [[x[i % len(x), ...] for x in arrays] for i in range(count_of(values))]

    def _forward(self, inputs: Sequence[Any], weights: Sequence[Any], rounding: str) -> list[Any]:
        values, rest = dict(zip(self.inputs, inputs)), iter(weights)
        for layer, places in zip(self._steps, self._places):
            operands = layer._listed(values, layer._prepared | {i: next(rest) for i in places})
            with layer._named():
                values.update(zip(layer.outputs, layer._step(operands, rounding)))
            for x in layer.inputs:
                if self._last_use.get(x) is layer:
                    del values[x]
        return [_presented(x, values[x] if x.codes is None else x.codes) for x in self.outputs]


def _is_argument(step: Step, index: int, x: Any) -> bool:
    """A table that is looked up at traced indices must be traced too."""
    is_table = step.node.op.startswith("Gather") and index == 0
    return x.size > _MOST_COPIED or is_table or (isinstance(x, QArray) and x.ndim > 1)
