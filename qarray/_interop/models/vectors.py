"""Test vectors for hardware: each layer's integers, as `.npy` files and as text for Verilog's `$readmemh`."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._base import checks
from ..._base.checks import Array
from ..._ir.fixedpoint import split_multiplier
from ...testing._kernel import prepared
from ..files import atomic
from ..runtimes.table import RUNTIMES, runtime_for
from . import arithmetic
from .graph import Tensor
from .layer import PRODUCTS, Layer, Values, flattened
from .model import load_model

_CHUNK = 1 << 18
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write(path: str, out: Path, files: Sequence[str], count: int, seed: int, rounding: str) -> Iterator[str]:
    """Gives a line for each layer. Nothing changes unless the whole model runs; then any earlier vectors go."""
    checks.one_of("--rounding", rounding, RUNTIMES)
    model, rng = load_model(path), np.random.default_rng(checks.integer("--seed", seed, 0))
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / "manifest.json").is_file())):
        raise ValueError(f"--out must be a new or empty folder, or one with earlier vectors; got {out}")
    count = checks.integer("--count", count, 1)
    inputs = [_loaded(name) for name in files] or [_random(rng, x, count, model.layers) for x in model.inputs]
    values = dict(model._run(tuple(inputs), rounding))
    for path_before in (*out.glob("[0-9][0-9][0-9]*_*/*.npy"), *out.glob("[0-9][0-9][0-9]*_*/*.hex")):
        path_before.unlink()
        with contextlib.suppress(OSError):  # it has more in it
            path_before.parent.rmdir()
    records = []
    for layer in model.layers:
        folder = out / f"{layer.index:03}_{re.sub('[^a-z0-9]+', '_', layer.operator.lower())}"
        folder.mkdir(parents=True, exist_ok=True)
        arrays = {name: _saved(folder / name, *found) for name, *found in _arrays(layer, values, rounding)}
        fields = vars(layer._node.options) if layer._node.options else {}
        options = {key: np.asarray(x).tolist() for key, x in fields.items() if not isinstance(x, bytes)}
        records.append({"folder": folder.name, "operator": layer.operator, "options": options, "arrays": arrays})
        yield f"{folder}: {', '.join(arrays)}"
    out.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(str(out / "manifest.json")) as file:
        file.write(json.dumps({"model": Path(path).name, "rounding": rounding, "layers": records}, indent=1).encode())


def _loaded(name: str) -> Array:
    with open(name, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"cannot read {name} as an .npy file: {error}") from None


def _random(rng: np.random.Generator, tensor: Tensor, count: int, layers: list[Layer]) -> Array:
    for layer in layers:
        if tensor in layer.inputs and tensor.qtype is None and layer.operator in ("TRANSPOSE_CONV", "RESHAPE"):
            return np.array(layer.outputs[0].shape, tensor.storage)
    if tensor.storage.startswith("float"):
        return rng.uniform(-1, 1, (count, *tensor.shape)).astype(tensor.storage)
    ends = np.iinfo(tensor.storage)
    return rng.integers(ends.min, ends.max, (count, *tensor.shape), ends.dtype, endpoint=True)


def _arrays(layer: Layer, values: Values, rounding: str) -> Iterator[tuple[str, Any, Tensor | None]]:
    def numbered(word: str, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Any, Tensor]]:
        for i, x in enumerate(tensors):
            yield word + str(i) * (len(tensors) > 1), flattened(x, values[x]) if x.codes is None else x.codes, x

    yield from numbered("input", layer.inputs)
    if layer.operator in PRODUCTS[:-1]:
        constants = layer.constants[layer.operator == "TRANSPOSE_CONV" :]
        yield from ((name, x.codes, x) for name, x in zip(("weights", "bias"), constants))
    else:
        yield from numbered("constant", layer.constants)
    if layer.operator in PRODUCTS:
        yield "accumulators", layer.accumulators(*(values[x] for x in layer.inputs)), None
    yield from ((name, x, None) for name, x in _parameters(layer, values, rounding).items())
    yield from numbered("output", layer.outputs)


def _parameters(layer: Layer, values: Values, rounding: str) -> dict[str, Array]:
    """Those of the runtime's method, seen as it prepares them for an empty batch. A ratio also gives a multiplier."""
    if layer.operator not in arithmetic.OPERATORS:
        return {}
    call = arithmetic.OPERATORS[layer.operator](
        layer._operands({x: values[x][:0] for x in layer.inputs}, rounding)
    ).call
    runtime = runtime_for(call.rounding)
    seen = prepared(call, runtime) if runtime else None
    found = {name: np.ravel(x) for name, x in seen.found.items()} if seen else {}
    return found | (dict(zip(("multiplier", "shift"), split_multiplier(found["ratio"]))) if "ratio" in found else {})


def _saved(stem: Path, array: Any, tensor: Tensor | None) -> dict[str, Any]:
    codes = np.asarray(getattr(array, "codes", array), order="C")
    np.save(stem.with_suffix(".npy"), codes)
    with stem.with_suffix(".hex").open("wb") as file:
        for start in range(0, codes.size, _CHUNK):
            part = codes.reshape(-1)[start : start + _CHUNK].astype(codes.dtype.newbyteorder(">"))
            words = part.view(np.uint8).reshape(len(part), -1)
            digits = _DIGITS[np.stack([words >> 4, words & 15], -1).reshape(len(part), -1)]
            file.write(np.pad(digits, ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes())
    record: dict[str, Any] = {"type": codes.dtype.name, "shape": codes.shape} | (
        {"tensor": tensor.name} if tensor else {}
    )
    if tensor and tensor.qtype:
        record |= {"scale": np.asarray(tensor.qtype.scale).tolist(), "offset": np.asarray(tensor.qtype.offset).tolist()}
    return record
