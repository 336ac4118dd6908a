"""The safetensors container: the header's length, a JSON header, then the tensors' bytes with no gaps.

The `safetensors` package hands NumPy only copies and takes only whole dense tensors, so it can neither map a file
nor write a view piece by piece. The tests check this module against it.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape
from ..._ir.elements import DType, unpacked
from . import floats
from .entries import Entry, Source, truncated

METADATA = "__metadata__"
ALIGNMENT = 128
_LONGEST_HEADER = 100_000_000  # the format's own limit
_PIECE_BYTES = 1 << 22

_PLAIN: dict[str, DType] = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")}
_PLAIN |= {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)}
_PLAIN |= {f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
_WIDENED = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_WIDENED |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_FLOAT4 = "F4"  # two to a byte, the first in the low half
_DTYPES = _PLAIN | {tag: floats.TYPES[name] for tag, name in _WIDENED.items()}
TAGS = {dtype.name: tag for tag, dtype in _DTYPES.items()}


class Outgoing(NamedTuple):
    """A tensor to write. Its pieces are its elements in C order."""

    dtype: DType
    shape: Shape
    pieces: Iterable[Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stored(NamedTuple):
    tag: str
    shape: Shape
    start: int  # in the file
    nbytes: int

    @property
    def dtype(self) -> DType:
        return _DTYPES.get(self.tag, np.dtype(np.uint8))


def encoded(tensors: dict[str, Outgoing], metadata: dict[str, str]) -> tuple[bytes, list[Outgoing]]:
    """The header, and the tensors in the order that it gives them.

    Gaps are forbidden, so the lengths that divide best by two go first. Each tensor then starts on a multiple of
    whatever power of two, up to ALIGNMENT, divides its own length.
    """
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, ALIGNMENT))
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": TAGS[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"the names need a header of {len(text):,} bytes; safetensors allows {_LONGEST_HEADER:,}")
    return len(text).to_bytes(8, "little") + text, [tensors[name] for name in names]


def write(file: BinaryIO, header: bytes, tensors: list[Outgoing]) -> None:
    file.write(header)
    for tensor in tensors:
        for piece in tensor.pieces:
            file.write(np.ascontiguousarray(piece, tensor.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)


class Reader:
    """A file whose header has been checked against its size."""

    def __init__(self, source: Source) -> None:
        self._source = source
        if source.size < 8:
            raise truncated("the header's length", 8, source.size)
        length = int.from_bytes(source.read(0, 8).tobytes(), "little")
        if 8 + length > source.size:
            raise truncated("the header", 8 + length, source.size)
        if length > _LONGEST_HEADER:
            raise ValueError(f"its header claims {length:,} bytes; safetensors allows {_LONGEST_HEADER:,}")
        header = json_object(source.read(8, length).tobytes(), "its header")
        self.metadata = header.pop(METADATA, None) or {}
        if not isinstance(self.metadata, dict) or not all(isinstance(text, str) for text in self.metadata.values()):
            raise ValueError("its metadata is not a map of strings")
        self.tensors = {name: _stored(name, fields, 8 + length) for name, fields in header.items()}
        end = 8 + length
        for name, tensor in sorted(self.tensors.items(), key=lambda item: (item[1].start, item[1].nbytes)):
            if tensor.start + tensor.nbytes > source.size:
                raise truncated(f"tensor {name!r}", tensor.start + tensor.nbytes, source.size)
            if tensor.start != end:
                raise ValueError(f"tensor {name!r} {'overlaps another' if tensor.start < end else 'follows a gap'}")
            end += tensor.nbytes
        if end != source.size:
            raise ValueError(f"it has {source.size - end:,} stray bytes after its last tensor")

    @functools.cached_property
    def _mapping(self) -> Array:
        return self._source.mapped()

    def memory(self, tensor: Stored, word: int = 1) -> tuple[Array, int]:
        """Aligned bytes that end with the tensor's, and how many come before those.

        A tensor that does not start on a whole element, or a whole `word`, is copied instead of mapped.
        """
        if not self._source.mmap or not tensor.nbytes or tensor.start % max(word, tensor.dtype.itemsize):
            return self._source.read(tensor.start, tensor.nbytes), 0
        before = tensor.start % ALIGNMENT
        return self._mapping[tensor.start - before : tensor.start + tensor.nbytes], before

    def scan(self, tensor: Stored) -> Iterator[Array]:
        """The elements, a few at a time. Looking at them through the mapping would keep them all in memory."""
        for done in range(0, tensor.nbytes, _PIECE_BYTES):
            yield self._source.read(tensor.start + done, min(_PIECE_BYTES, tensor.nbytes - done)).view(tensor.dtype)

    def entry(self, tensor: Stored, as_saved: bool = False) -> Entry:
        """An ndarray. Unless it is wanted `as_saved`, a float that NumPy lacks is float32 or a QArray."""
        kind = "float4_e2m1fn" if tensor.tag == _FLOAT4 else tensor.dtype.name
        if tensor.tag not in (*_DTYPES, _FLOAT4):
            return Entry(tensor.tag, tensor.shape, tensor.nbytes, None, f"qarray does not read the type {tensor.tag!r}")

        def read() -> Any:
            memory, before = self.memory(tensor)
            memory = unpacked(memory[before:], 4) if tensor.tag == _FLOAT4 else memory[before:]
            array = memory.view(floats.TYPES.get(kind, tensor.dtype)).reshape(tensor.shape)
            return array if as_saved else floats.loaded(array)

        return Entry(kind, tensor.shape, tensor.nbytes, read)


def json_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in value)


def is_shape(value: Any) -> bool:
    """Whether NumPy could make an array of it. Even an empty one must not have extents that overflow."""
    return are_counts(value) and len(value) <= 64 and math.prod(n or 1 for n in value) < 1 << 60


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} comes twice")
        fields[name] = value
    return fields


def _stored(name: str, fields: Any, origin: int) -> Stored:
    tag, shape, span = (fields.get(key) if type(fields) is dict else None for key in ("dtype", "shape", "data_offsets"))
    if not (isinstance(tag, str) and shape is not None and is_shape(shape) and span and are_counts(span)):
        raise ValueError(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")
    if tag in _DTYPES:
        nbytes = math.prod(shape) * _DTYPES[tag].itemsize
    else:
        nbytes = math.prod(shape) // 2 if tag == _FLOAT4 else max(span[-1] - span[0], 0)
    if span != [span[0], span[0] + nbytes]:
        raise ValueError(f"tensor {name!r} of shape {tuple(shape)} needs {nbytes:,} bytes, but its offsets are {span}")
    return Stored(tag, tuple(shape), origin + span[0], nbytes)
