"""Reading GGUF. The `gguf` package gives its types' sizes, and the values of those that no QArray holds.

The header is read here. The package's own reader trusts each count, so a false one can keep it busy for ever, and it
takes seconds over a vocabulary.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Shape
from . import floats, ggml
from .entries import Contents, Entry, Source, granularity, optional, truncated
from .foreign import Parameters, quantized

_STRING, _ARRAY = 8, 9
# Metadata's numbers, by the numbers of their types, and tensors' by their names.
NUMBERS = {
    i: np.dtype(f"<{x}")
    for i, x in enumerate(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "-", "-", "u8", "i8", "f8"])
    if x != "-"
}
PLAIN = {
    name: np.dtype(f"<{name[0].lower()}{int(name[1:]) // 8}")
    for name in ["F16", "F32", "F64", "I8", "I16", "I32", "I64"]
}
PLAIN["BF16"] = floats.TYPES["bfloat16"]


class _Tensor(NamedTuple):
    name: str
    shape: Shape
    number: int  # of its type
    start: int


def contents(source: Source) -> Contents:
    gguf = optional("gguf", "gguf", source.path)
    header, entries = _Header(source, gguf.GGUF_VERSION), {}
    for name, shape, number, start in header.tensors:
        if name in entries:
            raise ValueError(f"it is not valid GGUF: tensor {name!r} comes twice")
        if number not in gguf.GGML_QUANT_SIZES:
            entries[name] = Entry("unknown", shape, 0, None, f"it has type number {number}; a newer gguf may know it")
            continue
        kind, (block, size) = gguf.GGMLQuantizationType(number), gguf.GGML_QUANT_SIZES[number]
        nbytes, start = math.prod(shape) // block * size, header.origin + start
        if (shape or (1,))[-1] % block:
            raise ValueError(f"it is not valid GGUF: tensor {name!r}, {kind.name} of shape {shape}, cuts a block")
        if not _is_known(gguf, kind):
            entries[name] = Entry(kind.name, shape, nbytes, None, f"neither qarray nor gguf reads {kind.name}")
            continue
        if start + nbytes > source.size:
            raise truncated(f"tensor {name!r}", start + nbytes, source.size)
        note = granularity(len(shape) - 1, ggml.KINDS[kind.name].group) if kind.name in ggml.KINDS else ""
        read = functools.partial(_read, gguf, source, kind, shape, start, nbytes)
        entries[name] = Entry(kind.name, shape, nbytes, read, note)
    return Contents(f"GGUF version {header.version}", entries, metadata=header.metadata)


@functools.cache
def _is_known(gguf: Any, kind: Any) -> bool:
    try:
        if kind.name not in PLAIN and kind.name not in ggml.KINDS:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@np.errstate(all="ignore")
def _read(gguf: Any, source: Source, kind: Any, shape: Shape, start: int, nbytes: int) -> Any:
    memory = source.read(start, nbytes)
    if kind.name in PLAIN:
        return floats.loaded(memory.view(PLAIN[kind.name]).reshape(shape))
    blocks, known = memory.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]), ggml.KINDS.get(kind.name)
    if known:
        codes, *numbers = known.parts(blocks)
        if kind.name == "Q8_K" or all(np.isfinite(x).all() for x in numbers):
            scale, *intercept = (x.reshape(*shape[:-1], shape[-1] // known.group) for x in numbers)
            parameters = Parameters.of(shape, scale, known.offset, -1, known.group)
            return quantized(codes.reshape(shape), known.storage, parameters, known.scales, *intercept)
    return gguf.dequantize(blocks, kind).reshape(shape) if nbytes else np.empty(shape, np.float32)


class _Header:
    """Each count is checked against the file's size."""

    def __init__(self, source: Source, newest: int) -> None:
        self._memory, self._size, self._at = source.mapped().data, source.size, 4
        self.version = version = self._number("<I")
        if version and not version & 0xFFFF:
            raise ValueError("it is big-endian GGUF, which qarray does not read")
        if version > newest:
            raise ValueError(f"it has GGUF version {version}; upgrade gguf, which reads version {newest}")
        if version < 2:
            raise ValueError(f"it has GGUF version {version}, which the gguf package no longer reads")
        tensors, keys = self._count("tensors", 24), self._count("metadata keys", 13)
        self.metadata = {self._text(): self._value(self._number("<I")) for _ in range(keys)}
        if len(self.metadata) < keys:
            raise ValueError("it is not valid GGUF: a metadata key comes twice")
        self.tensors = [self._tensor() for _ in range(tensors)]
        alignment = self.metadata.get("general.alignment", np.uint32(32))
        if type(alignment) is not np.uint32 or int(alignment).bit_count() != 1:
            raise ValueError(f"it is not valid GGUF: its alignment, {alignment}, is not a uint32 power of two")
        self.origin = self._at + -self._at % int(alignment)

    def _tensor(self) -> _Tensor:
        name, rank = self._text(), self._number("<I")
        if rank > 64:
            raise ValueError(f"tensor {name[:256]!r} claims {rank:,} axes")
        return _Tensor(
            name, tuple([self._number("<Q") for _ in range(rank)][::-1]), self._number("<I"), self._number("<Q")
        )

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self._text()
        if kind in NUMBERS:
            number = np.frombuffer(self._take(NUMBERS[kind].itemsize), NUMBERS[kind])[0]
            return bool(number) if NUMBERS[kind].kind == "b" else number
        if kind != _ARRAY or depth > 64 or (inner := self._number("<I")) > max(NUMBERS):
            raise ValueError(f"it is not valid GGUF: its metadata is damaged at byte {self._at:,}")
        count = self._count("metadata values", NUMBERS[inner].itemsize if inner in NUMBERS else 8)
        if inner in NUMBERS:
            return np.frombuffer(self._take(count * NUMBERS[inner].itemsize), NUMBERS[inner]).copy()
        return [self._value(inner, depth + 1) for _ in range(count)]

    def _count(self, what: str, least: int) -> int:
        count = self._number("<Q")
        if self._at + count * least > self._size:
            raise truncated(f"{count:,} {what}", self._at + count * least, self._size)
        return count

    def _text(self) -> str:
        """Some vocabularies have bytes that are not UTF-8, and these are written back as they were."""
        return str(self._take(self._number("<Q")), "utf-8", "surrogateescape")

    def _number(self, form: str) -> int:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _take(self, count: int) -> memoryview:
        start, self._at = self._at, self._at + count
        if self._at > self._size:
            raise truncated("the header", self._at, self._size)
        return self._memory[start : self._at]
