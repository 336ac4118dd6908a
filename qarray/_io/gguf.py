"""GGUF, through the `gguf` package."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np

from .._base.checks import Shape
from .entries import Contents, Entry, Source, blaming, granularity, optional, truncated
from .foreign import Parameters, quantized

_BLOCK = 32
_LOSSLESS = ("Q8_0", "Q4_0")
_STRING, _ARRAY = 8, 9
# The least bytes that a metadata value takes, by the number of its type.
_LEAST = dict(enumerate((1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8)))


def contents(source: Source) -> Contents:
    gguf = optional("gguf", "gguf", source.path)
    version = _Header(source).check(gguf)
    with blaming("it is not valid GGUF"):
        tensors = gguf.GGUFReader(source.file).tensors
    entries = {}
    for tensor in tensors:
        kind, shape = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
        note = granularity(len(shape) - 1, _BLOCK) if kind in _LOSSLESS else ""
        entries[tensor.name] = Entry(kind, shape, tensor.n_bytes, functools.partial(_read, gguf, tensor, shape), note)
    return Contents(f"GGUF version {version}", entries)


def _read(gguf: Any, tensor: Any, shape: Shape) -> Any:
    kind, data = tensor.tensor_type.name, np.asarray(tensor.data)
    if data.dtype != np.uint8:
        return data.copy()
    if kind not in _LOSSLESS:
        with np.errstate(all="ignore"):
            return gguf.dequantize(data, tensor.tensor_type) if data.size else np.empty(shape, np.float32)
    # A block is a float16 scale and 32 codes. Q4_0 has the first 16 in the low halves of its bytes.
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    scale, body = blocks[:, :2].copy().view("<f2").reshape(*shape[:-1], shape[-1] // _BLOCK), blocks[:, 2:]
    if kind == "Q8_0":
        codes, storage, offset = body.view(np.int8), "int8", 0
    else:
        codes, storage, offset = np.concatenate([body & 15, body >> 4], axis=1), "uint4", 8
    return quantized(codes.reshape(shape), storage, Parameters.of(shape, scale, offset, -1, _BLOCK))


class _Header:
    """Checks each count against the file's size. GGUFReader trusts them, and a false one can keep it busy for ever."""

    def __init__(self, source: Source) -> None:
        self._memory, self._size, self._at = source.mapped().data, source.size, 4

    def check(self, gguf: Any) -> int:
        version = self._number("<I")
        if version and not version & 0xFFFF:
            raise ValueError("it is big-endian GGUF, which qarray does not read")
        if version > gguf.GGUF_VERSION:
            raise ValueError(f"it has GGUF version {version}; upgrade gguf, which reads version {gguf.GGUF_VERSION}")
        if version < 2:
            raise ValueError(f"it has GGUF version {version}, which the gguf package no longer reads")
        tensors, keys, alignment = self._count("tensors", 24), self._count("metadata keys", 13), 32
        for _ in range(keys):
            key, kind = self._text(), self._number("<I")
            if bytes(key[:32]) == b"general.alignment" and kind == gguf.GGUFValueType.UINT32:
                alignment = self._number("<I") or 1
            else:
                self._skip(kind, 1)
        ends = [self._tensor(gguf.GGML_QUANT_SIZES) for _ in range(tensors)]
        origin = self._at + -self._at % alignment
        for name, end in ends:
            if origin + end > self._size:
                raise truncated(f"tensor {name!r}", origin + end, self._size)
        return version

    def _tensor(self, sizes: dict[int, tuple[int, int]]) -> tuple[str, int]:
        name, rank = bytes(self._text()[:256]).decode(errors="replace"), self._number("<I")
        if rank > 64:
            raise ValueError(f"tensor {name!r} claims {rank:,} axes")
        count, kind = math.prod([self._number("<Q") for _ in range(rank)]), self._number("<I")
        if kind not in sizes:
            raise ValueError(f"tensor {name!r} has type number {kind}; a newer gguf package may know it")
        return name, self._number("<Q") + count * sizes[kind][1] // sizes[kind][0]

    def _skip(self, kind: int, count: int, depth: int = 0) -> None:
        if kind not in _LEAST or depth > 64:
            raise ValueError(f"it is not valid GGUF: its metadata is damaged at byte {self._at:,}")
        if kind not in (_STRING, _ARRAY):
            self._take(count * _LEAST[kind])
            return
        for _ in range(count):
            if kind == _STRING:
                self._text()
            else:
                inner = self._number("<I")
                self._skip(inner, self._count("metadata values", _LEAST.get(inner, 0)), depth + 1)

    def _count(self, what: str, least: int) -> int:
        count = self._number("<Q")
        if self._at + count * least > self._size:
            raise truncated(f"{count:,} {what}", self._at + count * least, self._size)
        return count

    def _text(self) -> memoryview:
        return self._take(self._number("<Q"))

    def _number(self, form: str) -> int:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _take(self, count: int) -> memoryview:
        start, self._at = self._at, self._at + count
        if self._at > self._size:
            raise truncated("the header", self._at, self._size)
        return self._memory[start : self._at]
