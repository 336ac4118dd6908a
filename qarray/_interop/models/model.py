"""`load_model`, and the model that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..._base import notices
from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import printable
from ..files import api as files
from . import graph
from .comparison import Differences, compared
from .graph import Graph, Tensor
from .layer import Layer, Values, batches, flattened, single
from .operands import on_grid

_MOST_NAMED, _LONGEST_NAME = 8, 40


def load_model(path: files.FilePath, *, signature: str | None = None) -> Model:
    """A quantized TFLite network, to run with a runtime's own integers and to compare with them layer by layer.

    It is the file's first graph, or that of ``signature``. A warning names any layers that cannot be run.
    """
    with files.tflite_source(path) as source:
        model = Model(graph.read(source, signature))
    if faults := model._faults():
        notices.warn(f"in {source.path}, qarray cannot run {faults}. The other layers can be inspected and run.")
    return model


class Model(Tabular):
    """Has ``layers``, and ``inputs`` and ``outputs``: tensors, each with a ``name``, ``shape`` and ``qtype``.

    A batch is any number of samples, one after another along a tensor's first axis. ``rounding`` is a runtime's name,
    or a dict of roundings by a layer's index or name, in which case the other layers have ``"litert"``.
    """

    def __init__(self, read: Graph) -> None:
        self.inputs, self.outputs, self.signatures = read.inputs, read.outputs, read.signatures
        self.layers: list[Layer] = []
        made = set(self.inputs)
        for index, node in enumerate(read.nodes):
            self.layers.append(Layer(index, node, made))
            made.update(node.outputs)
        if lost := [x.name for x in self.outputs if x not in made and x.codes is None]:
            raise ValueError(f"no layer makes its output {lost[0]!r}")
        self._last_use = {x: layer for layer in self.layers for x in layer.inputs if x not in self.outputs}

    def __call__(self, *inputs: Any, rounding: Any = "litert") -> Any:
        """Its output, or a tuple of them. Inputs are QArrays, integer codes of their tensor's type, or floats."""
        found = {x: value for x, value in self._run(inputs, rounding) if x in self.outputs}
        return single([flattened(x, found[x]) if x in found else on_grid(x, x.codes) for x in self.outputs])

    def tensors(self, *inputs: Any, rounding: Any = "litert") -> dict[str, Any]:
        """Every layer's outputs, by tensor name."""
        return {x.name: flattened(x, value) for x, value in self._run(inputs, rounding) if x not in self.inputs}

    def compare(self, inputs: Any, theirs: Mapping[str, Any], *, rounding: Any = "litert") -> Differences:
        """Runs each layer on *their* inputs, and compares its result with theirs, which are codes by tensor name.

        ``inputs`` is the model's one input, or a tuple of them. ``.first`` is the first layer that differs, or None.
        """
        is_listed = isinstance(inputs, (tuple, list)) and (
            len(self.inputs) > 1 or all(hasattr(x, "shape") for x in inputs)
        )
        values = batches(self.inputs, inputs if is_listed else [inputs], rounding)
        return compared(self.layers, values, theirs, self._roundings(rounding))

    def _run(self, inputs: tuple[Any, ...], rounding: Any) -> Iterator[tuple[Tensor, Any]]:
        if faults := self._faults():
            raise ValueError(f"cannot run {faults}")
        roundings, values = self._roundings(rounding), batches(self.inputs, inputs, rounding)
        yield from list(values.items())
        for layer, how in zip(self.layers, roundings):
            found: Values = layer._run({x: values[x] for x in layer.inputs}, how)
            yield from found.items()
            values = {x: value for x, value in (values | found).items() if self._last_use.get(x) is not layer}

    def _roundings(self, rounding: Any) -> list[Any]:
        if not isinstance(rounding, Mapping):
            return [rounding] * len(self.layers)
        found: list[Any] = ["litert"] * len(self.layers)
        places = {key: layer.index for layer in self.layers for key in (layer, layer.index, layer.name)}
        for key, how in rounding.items():
            if key not in places:
                raise ValueError(f"rounding names {key!r}, which is not the index or the name of a layer")
            found[places[key]] = how
        return found

    def _faults(self) -> str:
        found = [f"{layer._label} ({layer.unsupported})" for layer in self.layers if layer.unsupported]
        return "; ".join(found[:_MOST_NAMED]) + f"; and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)

    def _table(self) -> Table:
        makers = {x: str(layer.index) for layer in self.layers for x in layer.outputs}
        makers |= {x: f"input {i}" for i, x in enumerate(self.inputs)}
        rows = [("", f"input {i}", "", *_cells(x), "") for i, x in enumerate(self.inputs)]
        for layer in self.layers:
            sources = ", ".join(makers.get(x, "?") for x in layer.inputs)
            for x in layer.outputs:
                rows.append((str(layer.index), printable(layer.operator), sources, *_cells(x), layer.unsupported))
        return ("layer", "operator", "from", "tensor", "shape", "type", "scale", "offset", ""), rows, "><<<<<>><"


def _cells(tensor: Tensor) -> tuple[str, ...]:
    name, qtype = printable(tensor.name), tensor.qtype
    name = name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
    has_grid = qtype is not None and qtype.axis is None and qtype.storage != "float32"
    return (
        name,
        str(tensor.shape),
        tensor.storage,
        *((f"{qtype.scale:.6g}", str(qtype.offset)) if has_grid and qtype else ("", "")),
    )
