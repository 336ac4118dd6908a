"""Test vectors for hardware: each layer's integers, as `.npy` files and as text for Verilog's `$readmemh`."""

from __future__ import annotations

import contextlib
import functools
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
from .layer import Layer, Values, flattened
from .loading import load_model
from .onnx_model import OnnxLayer

_CHUNK = 1 << 18
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write(path: str, out: Path, files: Sequence[str], count: int, seed: int, rounding: str | None) -> Iterator[str]:
    """Gives a line for each layer. Nothing changes unless the whole model runs; then any earlier vectors go."""
    model, rng = load_model(path), np.random.default_rng(checks.integer("--seed", seed, 0))
    rounding = checks.one_of("--rounding", model._rounding if rounding is None else rounding, RUNTIMES)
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
        options = {key: np.asarray(x).tolist() for key, x in layer._options.items() if not isinstance(x, bytes)}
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
    lengths: Any = tensor.shape
    if ... in lengths:
        raise ValueError(f"the shape of {tensor.name!r} is not known; give it in --inputs")
    first, *rest = [n or 1 for n in lengths] or [1]
    shape = (count, *lengths) if tensor._is_fixed else (count * first, *rest)
    if tensor.storage.startswith("float"):
        return rng.uniform(-1, 1, shape).astype(tensor.storage)
    if tensor.qtype is None and tensor.storage not in ("int8", "uint8"):  # indices or a mask
        return rng.integers(2, size=shape).astype(tensor.storage)
    ends = np.iinfo(tensor.storage)
    return rng.integers(ends.min, ends.max, shape, ends.dtype, endpoint=True)


def _arrays(layer: Layer, values: Values, rounding: str) -> Iterator[tuple[str, Any, Tensor | None]]:
    def numbered(word: str, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Any, Tensor]]:
        for i, x in enumerate(tensors):
            yield word + str(i) * (len(tensors) > 1), flattened(x, values[x]) if x.codes is None else x.codes, x

    yield from numbered("input", layer.inputs)
    if layer._has_weights:
        constants = layer.constants[layer.operator == "TRANSPOSE_CONV" :]
        yield from ((name, x.codes, x) for name, x in zip(("weights", "bias"), constants))
    else:
        yield from numbered("constant", layer.constants)
    if layer._has_sums:
        yield "accumulators", layer._sums(values), None
    yield from ((name, x, None) for name, x in _parameters(layer, values, rounding).items())
    yield from numbered("output", layer.outputs)


def _parameters(layer: Layer, values: Values, rounding: str) -> dict[str, Array]:
    """Those of the runtime's method, seen as it prepares them for a short batch. A ratio also gives a multiplier."""
    call: Any
    if isinstance(layer, OnnxLayer):
        call = functools.partial(layer._run, {x: values[x][:1] for x in layer.inputs})
    elif layer.operator in arithmetic.OPERATORS:
        call = arithmetic.OPERATORS[layer.operator](
            layer._operands({x: values[x][:0] for x in layer.inputs}, rounding)
        ).call
    else:
        return {}
    runtime = runtime_for(getattr(call, "rounding", rounding))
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
