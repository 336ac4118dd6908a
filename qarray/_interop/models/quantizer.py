"""`quantize_model`: post-training quantization, which rewrites a float network as a QDQ one."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..._base import checks, notices
from ..._base.checks import Array
from ..._formats.qtype import QType
from ..._formats.table import name_of
from ..._ops.calibrator import Calibrator
from ..files import api as files
from . import folding, samples, sensitivity, steps, tracing
from .network import Network, kinds_of, read, upgraded
from .onnx_model import OnnxModel
from .placement import Placement
from .samples import Batch, Floats
from .sensitivity import Metric, Part, Sensitivity
from .weights import Product, Rounded

# From the narrowest to the widest.
_TYPES = {
    "weights": ("int4", "int8", "int16", "float32"),
    "activations": ("int8", "uint8", "int16", "uint16", "float32"),
}
# How each method calibrates the activations.
_METHODS = {"minmax": "minmax", "percentile": "percentile", "mse": "mse", "search": "mse", "gptq": "mse"}
_MOST_ERROR = 1 / 3  # of the outputs, before a warning

Overrides = Mapping[int | str, str | Mapping[str, str]]


def quantize_model(
    network: Callable[..., Any] | files.FilePath,
    batches: Iterable[Any],
    *,
    weights: str = "int8",
    activations: str = "int8",
    method: str = "minmax",
    overrides: Overrides | None = None,
) -> QuantizedModel:
    """Quantizes a trained float network, so that it runs on the integer kernels.

    Batch norms are folded into the weights, which get a scale for each output channel. Activations get a scale and an
    offset, calibrated on the batches. Each bias is corrected for the mean error of its weights, and fits int32.

    Parameters
    ----------
    network : callable, str or os.PathLike
        A function of NumPy's and ``qarray.nn``'s operations, or a float ONNX file.
    batches : iterable
        Sample inputs. Each batch is an array, a tuple with one for each input, or for a file a dict of them by name.
    weights : {"int8", "int4", "int16", "float32"}
    activations : {"int8", "uint8", "int16", "uint16", "float32"}
    method : {"minmax", "percentile", "mse", "search", "gptq"}
        How ranges are fitted, as in `quantize`. With the last two, the activations are fitted by ``"mse"``.
    overrides : dict, optional
        Other types for layers, by name or index: ``{3: "int16"}`` for both its weights and its activations, or
        ``{3: {"weights": "int4"}}`` for one of them.

    Returns
    -------
    Model
        Like that of `load_model`. It also has ``sensitivity``, and ``save`` writes it as a QDQ graph.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, w1, w2 = rng.normal(size=(200, 8)), rng.normal(size=(8, 16)), rng.normal(size=(16, 3))
    >>> def forward(x):
    ...     return np.maximum(x @ w1, 0) @ w2
    >>> model = qa.quantize_model(forward, np.split(x, 4))
    >>> [layer.name for layer in model.layers]
    ['input_0_quantized', 'matmul_0', 'matmul_1']
    >>> qa.compare(forward(x), model(x)).sqnr_db > 35
    True
    """
    types = _checked({"weights": weights, "activations": activations})
    checks.one_of("method", method, _METHODS)
    floats, given = _float_network(network, batches)
    placement = Placement(floats, kinds_of(floats))
    if not placement.products:
        raise ValueError(
            "the network has no convolution or matrix product with float32 weights, so nothing to quantize"
        )
    storages, owned, outline = _chosen(placement, types, {} if overrides is None else overrides)
    runs = [run for batch in given for run in outline._samples(batch, "onnxruntime")]
    products = {
        name: Product(
            node, floats.constants[node.inputs[1]], floats.constants.get([*node.inputs, ""][2]), method == "gptq"
        )
        for name, node in placement.products.items()
        if storages["weights"][name] != "float32"
    }
    calibrators = {
        root: Calibrator(QType(storage, symmetric=False), _METHODS[method])
        for root, storage in storages["activations"].items()
        if storage != "float32"
    }
    rounded = {}
    with notices.progress("Quantizing the network", len(runs) + len(products)) as advance:
        for run in runs:
            expected = _calibrate(placement, run, calibrators, products)
            advance(1)
        grids = {root: calibrator.qtype for root, calibrator in calibrators.items()}
        for name in list(products):
            node, storage = placement.products[name], storages["weights"][name]
            # Even a bias that stays a float must fit int32, since ONNX Runtime rounds it to that on loading.
            grid = grids.get(placement.roots[node.inputs[0]])
            scale = None if grid is None else float(grid.scale)
            rounded[name] = products.pop(name).rounded(storage, method, scale)
            advance(1)
    model = QuantizedModel(placement, grids, rounded, owned)
    _warn_if_far(expected, model(*runs[-1]))
    return model


def _warn_if_far(expected: list[Array], found: Any) -> None:
    """Only finite floats count, and no output whose shape depends on the values."""
    pairs = zip(expected, map(np.asarray, found if isinstance(found, tuple) else [found]))
    kept = [(x[np.isfinite(x)], y[np.isfinite(x)]) for x, y in pairs if x.dtype.kind == "f" and x.shape == y.shape]
    if kept and (error := sensitivity.relative_error(*zip(*kept))) > _MOST_ERROR:
        notices.warn(
            f"the quantized network is far from the float one: on the last batch its RMS error is {error:.0%} of the "
            "outputs. model.sensitivity(batches) names the layers that need a wider type",
            notices.RangeWarning,
        )


def _checked(types: Mapping[str, Any]) -> dict[str, str]:
    return {checks.one_of("a part", k, _TYPES): checks.one_of(k, name_of(x), _TYPES[k]) for k, x in types.items()}


def _float_network(given: Any, batches: Iterable[Any]) -> tuple[Network, list[Batch]]:
    if isinstance(given, (str, bytes, os.PathLike)):
        with files.model_source(given) as (source, is_onnx):
            if not is_onnx:
                raise ValueError("quantize_model takes a float ONNX file, and this is TFLite")
            network = read(source)
        for node in network.nodes:
            if "quantize" in node.op.lower() or node.op.startswith("QLinear"):
                raise ValueError(f"{source.path} is quantized already: it has a {node.op}; use load_model")
        if faults := OnnxModel(network)._faults():
            raise ValueError(f"in {source.path}, qarray cannot run {faults}")
        listed, network = samples.listed(batches, network.inputs), upgraded(steps.simplified(network, {}))
    elif callable(given):
        network = tracing.traced(given, listed := samples.listed(batches))
    else:
        raise TypeError(f"network must be a function, or the path of an ONNX file; got {type(given).__name__}")
    if not any(x.any() for batch in listed for x in batch):
        raise ValueError("the batches are all zeros, which tell nothing of any tensor's range; give real samples")
    network = steps.simplified(network, {})
    network = folding.with_explicit_padding(network)
    return folding.folded(network, kinds_of(network)), listed


def _chosen(
    placement: Placement, types: dict[str, str], overrides: Overrides
) -> tuple[dict[str, dict[str, str]], dict[int, list[str]], OnnxModel]:
    """The storages of the weights by node and of the activations by root, and the roots that each layer answers for.

    The last result has the final layers, but no true grids yet.
    """
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must be a dict of types by a layer's name or index; got {type(overrides).__name__}")
    roots = dict.fromkeys(placement.roots.values())
    network, origins = placement.written(dict.fromkeys(roots, QType("int8", 1)), {})
    outline, owned = OnnxModel(network), collections.defaultdict(list)
    layers = {key: layer for layer in outline.layers for key in (layer.index, layer.name)}
    makers = {origins.get(x.name): layer for layer in outline.layers for x in layer.outputs}
    for root in roots:
        owned[layers.get(placement.owners.get(root, ""), makers[root]).index].append(root)
    weights, asked = dict.fromkeys(placement.products, types["weights"]), collections.defaultdict(list)
    for key, wanted in overrides.items():
        if key not in layers:
            example = next(iter(placement.products))
            raise ValueError(
                f"overrides names {key!r}, which is not the index or the name of a layer, like {example!r}"
            )
        if not isinstance(wanted, Mapping):
            wanted = {part: wanted for part in _TYPES if name_of(wanted) in _TYPES[part]} or {"weights": wanted}
        layer, wanted = layers[key], _checked(wanted)
        if "weights" in wanted and layer.name in weights:
            weights[layer.name] = wanted["weights"]
        touched = [placement.roots[origins[x.name]] for x in (*layer.inputs, *layer.outputs) if x.name in origins]
        for root in (*touched, *owned[layer.index]) if "activations" in wanted else ():
            asked[root].append(wanted["activations"])
    widest = {root: max(asked[root] or [types["activations"]], key=_TYPES["activations"].index) for root in roots}
    return {"weights": weights, "activations": widest}, owned, outline


def _calibrate(
    placement: Placement, batch: Batch, calibrators: dict[str, Calibrator], products: dict[str, Product]
) -> list[Array]:
    """Gives the float network's outputs."""
    floats, uses, terms = Floats(placement.network), placement.network.uses(), placement.terms
    values, later = floats.start(batch), {placement.roots[name] for name in terms}

    def seen(found: Mapping[str, Any]) -> None:
        for name in filter(calibrators.__contains__, found):
            if not np.isfinite(found[name]).all():
                raise ValueError(f"the batches give NaN or an infinity in tensor {name!r}, so no grid fits it")
            if name not in later:
                calibrators[name].update(found[name])

    seen(values)
    for index, node in enumerate(step.node for step in floats.steps):
        if node.name in products:
            products[node.name].update(values[node.inputs[0]])
        for name in node.inputs:
            if name in terms and placement.roots[name] in calibrators:
                calibrators[placement.roots[name]].update(terms[name].needed(values[name], values))
        seen(found := floats.run(index, [values[name] for name in node.inputs]))
        values |= found
        uses.subtract(node.inputs)
        for name in {name for name in node.inputs if name and not uses[name]}:
            del values[name]
    return [values[name] for name in placement.network.outputs]


class QuantizedModel(OnnxModel):
    """The `Model` that `quantize_model` gives. It keeps the float network, for `sensitivity`."""

    def __init__(
        self, placement: Placement, grids: dict[str, QType], rounded: dict[str, Rounded], owned: dict[int, list[str]]
    ) -> None:
        super().__init__(placement.written(grids, rounded)[0])
        self._placement, self._grids, self._rounded, self._owned = placement, grids, rounded, owned

    def __call__(self, *inputs: Any, rounding: Any = None) -> Any:
        if self._placement.network.needs_its_batch and len(self._samples(inputs, rounding or "onnxruntime")) > 1:
            raise ValueError(
                f"the function's results depend on its batch's size, so the model takes only {self.inputs[0].shape}; "
                "calibrate it on batches of the size that you will use"
            )
        return super().__call__(*inputs, rounding=rounding)

    def sensitivity(self, batches: Iterable[Any], metric: Metric | None = None) -> Sensitivity:
        """What each layer's weights and activations cost when they alone are quantized, and the rest is float.

        A layer's activations are its result, as the next layers read it.

        Parameters
        ----------
        batches : iterable
            Sample inputs, as for `quantize_model`.
        metric : callable, optional
            ``metric(expected, found)`` gives a number for the float network's output and the changed one's. It may
            be an error or a score. By default it is the RMS error, as a share of the output's RMS.

        Returns
        -------
        Sensitivity
            Rows of ``layer``, ``weights`` and ``activations``, the worst first. It prints as a table, and has ``plot``.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x, w1, w2 = rng.normal(size=(200, 8)), rng.normal(size=(8, 16)), rng.normal(size=(16, 3))
        >>> w1[:, 0], w2[0] = w1[:, 0] * 100, w2[0] / 100
        >>> qa.quantize_model(lambda x: np.maximum(x @ w1, 0) @ w2, [x]).sensitivity([x])[0].layer.name
        'matmul_0'
        """
        if metric is not None and not callable(metric):
            raise TypeError(f"metric must be a function of the expected and the found outputs; got {metric!r}")
        given, parts = samples.listed(batches, [x.name for x in self.inputs]), []
        for layer in self.layers:
            if layer.name in self._rounded:
                (weights, bias), node = self._rounded[layer.name], self._placement.products[layer.name]
                parts.append(Part(layer, dict(zip(node.inputs[1:], (weights.dequantize(), bias))), {}))  # type: ignore[arg-type]
            if grids := {root: self._grids[root] for root in self._owned.get(layer.index, ()) if root in self._grids}:
                parts.append(Part(layer, {}, grids))
        runs = [run for batch in given for run in self._samples(batch, "onnxruntime")]
        return sensitivity.measured(self._placement, parts, runs, metric)
