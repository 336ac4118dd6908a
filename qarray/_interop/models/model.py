"""The model that `load_model` and `quantize_model` give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import printable
from .comparison import Differences, compared
from .graph import Tensor
from .layer import Layer, Values, batches, flattened, single
from .operands import on_grid

_MOST_NAMED, _LONGEST_NAME = 8, 40


class Model(Tabular):
    """A network, from `load_model` or `quantize_model`. It prints as a table of its layers.

    A batch is any number of samples, one after another along a tensor's first axis. ``rounding`` is a runtime's name,
    or a dict of roundings by a layer's index or name. Where it is not given, a TFLite network has ``"litert"``, and
    any other has ``"onnxruntime"``.

    Attributes
    ----------
    layers : list of Layer
    inputs, outputs : list of Tensor
        Each has a ``name``, ``shape``, ``storage`` and ``qtype``.
    signatures : tuple of str
        The names of a TFLite file's graphs.
    """

    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        nodes: Sequence[Any],
        layer_of: Callable[[int, Any, set[Tensor]], Layer],
        rounding: str,
    ) -> None:
        self.inputs, self.outputs, self._rounding = inputs, outputs, rounding
        self.signatures: tuple[str, ...] = ()
        self.layers: list[Layer] = []
        made = set(self.inputs)
        for index, node in enumerate(nodes):
            self.layers.append(layer_of(index, node, made))
            made.update(self.layers[-1].outputs)
        if lost := [x.name for x in self.outputs if x not in made and x.codes is None]:
            raise ValueError(f"no layer makes its output {lost[0]!r}")
        self._last_use = {x: layer for layer in self.layers for x in layer.inputs if x not in self.outputs}

    def __call__(self, *inputs: Any, rounding: Any = None) -> Any:
        """Runs the network.

        Parameters
        ----------
        *inputs : array_like
            A batch for each of its ``inputs``: a QArray, integer codes of that tensor's type, or floats.
        rounding : str or dict, optional

        Returns
        -------
        QArray, ndarray or tuple
            Its output, or a tuple of them. Floats have the storage ``"float32"``; integers with no grid are ndarrays.
        """
        found = {x: value for x, value in self._run(inputs, rounding) if x in self.outputs}
        return single([flattened(x, found[x]) if x in found else on_grid(x, x.codes) for x in self.outputs])

    def tensors(self, *inputs: Any, rounding: Any = None) -> dict[str, Any]:
        """Runs the network layer by layer, and keeps every result.

        Parameters
        ----------
        *inputs, rounding
            As for a call of the model.

        Returns
        -------
        dict
            Every layer's outputs, by tensor name.

        Examples
        --------
        >>> x = np.float32([[0, 2.55]])
        >>> qa.quantize_model(lambda x: x @ np.eye(2), [x]).tensors(x)["input_0_quantized"].codes
        array([[-128,  127]], dtype=int8)
        """
        return {x.name: flattened(x, value) for x, value in self._run(inputs, rounding) if x not in self.inputs}

    def compare(self, inputs: Any, theirs: Mapping[str, Any], *, rounding: Any = None) -> Differences:
        """Runs each layer on *their* inputs, and compares its result with theirs.

        Parameters
        ----------
        inputs : array_like or tuple
            The model's one input, or a tuple of them.
        theirs : dict
            Someone else's codes, by tensor name. Any may be missing.
        rounding : str or dict, optional

        Returns
        -------
        Differences
            A row for each layer. Its ``first`` is the first layer that differs, or None.

        Examples
        --------
        >>> x = np.float32([[0, 2.55]])
        >>> model = qa.quantize_model(lambda x: x @ np.eye(2), [x])
        >>> model.compare(x, {"input_0_quantized": np.int8([[-128, 126]])}).first.operator
        'QuantizeLinear'
        """
        is_listed = isinstance(inputs, (tuple, list)) and (
            len(self.inputs) > 1 or all(hasattr(x, "shape") for x in inputs)
        )
        values = batches(self.inputs, inputs if is_listed else [inputs], rounding or self._rounding)
        return compared(self.layers, values, theirs, self._roundings(rounding))

    def _run(self, inputs: tuple[Any, ...], rounding: Any) -> Iterator[tuple[Tensor, Any]]:
        if faults := self._faults():
            raise ValueError(f"cannot run {faults}")
        roundings, values = self._roundings(rounding), batches(self.inputs, inputs, rounding or self._rounding)
        yield from list(values.items())
        for layer, how in zip(self.layers, roundings):
            found: Values = layer._run({x: values[x] for x in layer.inputs}, how)
            yield from found.items()
            values = {x: value for x, value in (values | found).items() if self._last_use.get(x) is not layer}

    def _roundings(self, rounding: Any) -> list[Any]:
        if not isinstance(rounding, Mapping):
            return [self._rounding if rounding is None else rounding] * len(self.layers)
        found: list[Any] = [self._rounding] * len(self.layers)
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
        str(tensor.shape).replace("(Ellipsis,)", "?").replace("None", "?"),
        tensor.storage,
        *((f"{qtype.scale:.6g}", str(qtype.offset)) if has_grid and qtype else ("", "")),
    )
