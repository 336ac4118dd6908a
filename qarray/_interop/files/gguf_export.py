"""Writing GGUF, through the `gguf` package."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base.checks import Array
from . import atomic, ggml
from .entries import blaming, optional
from .gguf import NUMBERS, PLAIN

_MOST_AXES, _LONGEST_NAME = 4, 63
_TYPE_NUMBERS = {dtype.name: number for number, dtype in NUMBERS.items()}
_KINDS = {dtype.name: kind for kind, dtype in PLAIN.items()}


def save(path: str, arrays: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    gguf, metadata = optional("gguf", "gguf", path), dict(metadata)
    architecture = metadata.pop("general.architecture", "qarray")
    if not isinstance(architecture, str):
        raise TypeError(f"metadata 'general.architecture' must be a string; got {architecture!r}")
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in metadata.items():
        with blaming(f"metadata {key!r}"):
            if key == "general.alignment":
                writer.add_custom_alignment(int(value))
            elif key.startswith("split."):
                raise ValueError("it describes shards, and this is one whole file")
            else:
                writer.add_key_value(key, *_typed(gguf.GGUFValueType, value, key.startswith(f"{architecture}.")))
    for name, array in arrays.items():
        with blaming(f"tensor {name!r}"):
            if len(name.encode()) > _LONGEST_NAME or array.ndim > _MOST_AXES:
                raise ValueError(f"GGUF has names of up to {_LONGEST_NAME} bytes, and up to {_MOST_AXES} axes")
            kind, data = _encoded(array)
            # Given bytes, the writer would work the shape out from theirs.
            writer.add_tensor(name, data.reshape(-1).view(np.int8), array.shape, gguf.GGMLQuantizationType[kind])
        if kind not in PLAIN and "general.quantization_version" not in metadata:
            metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with atomic.replacing(path) as file:
        try:
            writer.write_header_to_file(Path(file.name))
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _encoded(array: Any) -> tuple[str, Array]:
    if isinstance(array, QArray):
        if not array._tensor.format.is_float:
            return ggml.encoded(array)
        array = array.codes.view(array._tensor.format.file_dtype)
    if (kind := _KINDS.get(array.dtype.name)) is None:
        raise ValueError(f"GGUF has no type for {array.dtype.name}")
    return kind, np.ascontiguousarray(array, PLAIN[kind])


def _typed(types: Any, value: Any, is_the_models: bool) -> tuple[Any, ...]:
    """The value, its type, and that of its items. Python's numbers get the types that llama.cpp's keys mostly have."""
    if isinstance(value, str):
        return _text(value), types.STRING
    if isinstance(value, (list, tuple, np.ndarray)) and np.ndim(value) == 1:
        if not len(value):
            raise ValueError("the gguf package cannot write an empty list")
        if all(isinstance(item, str) for item in value):
            return [_text(item) for item in value], types.ARRAY, types.STRING
    numbers = np.asarray(value)
    if numbers.ndim > 1 or numbers.dtype.name not in _TYPE_NUMBERS:
        raise ValueError(f"GGUF holds numbers, truth values, strings, and lists of one of those; got {value!r:.80}")
    if not isinstance(value, (np.ndarray, np.generic)) and numbers.dtype.kind != "b":
        numbers = _narrowed(numbers, is_the_models)
    kind = types(_TYPE_NUMBERS[numbers.dtype.name])
    return (numbers.tolist(), types.ARRAY, kind) if numbers.ndim else (numbers.item(), kind)


@np.errstate(all="ignore")
def _narrowed(numbers: Array, is_the_models: bool) -> Array:
    """In 32 bits if they read back as they were written, as 1e-5 does. llama.cpp takes a model's fractions only so."""
    for kind in ["float32"] if numbers.dtype.kind == "f" else ["int32"] if numbers.ndim else ["uint32", "int32"]:
        narrow = numbers.astype(kind)
        is_kept = narrow == numbers
        if kind == "float32":
            is_kept |= (numbers % 1 != 0) & (is_the_models | (narrow.astype(str).astype(float) == numbers))
        if is_kept.all():
            return narrow
    return numbers


def _text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
