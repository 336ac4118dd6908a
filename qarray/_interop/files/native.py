"""qarray's own format: safetensors, with metadata that says which tensors make up an array. See docs/file-format.md."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._array import QArray, wrap
from ..._base import checks
from ..._base.checks import Array, Shape
from ..._engine.grid import Grid, blocks_of, parameter_shape
from ..._engine.tensor import Tensor
from ..._formats import scales
from ..._formats.qtype import QType, traits_of
from ..._formats.table import format_of
from ..._ir import elements
from ..._ir.buffer import Buffer
from ..._ir.elements import DType
from ..._ir.expr import F32
from ..._ir.view import View, boxes, dense_strides
from . import atomic, floats, safetensors
from .entries import Contents, Entry, Source, blaming, granularity, unused
from .safetensors import Outgoing, Reader, Stored

VERSION = 4
_VERSION_KEY, _CONTENTS_KEY = "qarray.version", "qarray.contents"
_PIECE = 1 << 20  # elements written at a time


def save(path: str, arrays: dict[str, Any], bare: bool, metadata: Mapping[str, str]) -> None:
    if own := [key for key in metadata if key.startswith("qarray.")]:
        raise ValueError(f"the metadata key {own[0]!r} is qarray's own, as are all that begin so")
    tensors: dict[str, Outgoing] = {}
    taken = {safetensors.METADATA, *arrays}

    def add(name: str, tensor: Outgoing, own: bool = False) -> str:
        name = name if own else unused(name, taken)
        taken.add(name)
        tensors[name] = tensor
        return name

    records = []
    for name, array in arrays.items():
        data = _codes(array) if isinstance(array, QArray) else _plain(np.asarray(array))
        record: dict[str, Any] = {"name": name, "data": add(name, data, own=name != safetensors.METADATA)}
        if isinstance(array, QArray):
            fields, parameters = _described(array)
            record |= fields | {field: add(f"{name}.{field}", tensor) for field, tensor in parameters.items()}
        records.append(record)
    contents = json.dumps({"bare": bare, "arrays": records}, ensure_ascii=False, separators=(",", ":"))
    header, ordered = safetensors.encoded(tensors, {_VERSION_KEY: str(VERSION), _CONTENTS_KEY: contents, **metadata})
    with atomic.replacing(path) as file:
        safetensors.write(file, header, ordered)


def check(name: Any, array: Any, what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the keys of a dict to save must be strings; got {name!r}")
    if any("\ud800" <= character <= "\udfff" for character in name):
        raise ValueError(f"the key {name!r} cannot be written as UTF-8")
    if isinstance(array, QArray):
        return
    if not isinstance(array, (np.ndarray, np.generic)):
        raise TypeError(f"{what} must be a QArray or an ndarray; got {type(array).__name__}")
    if array.dtype.name not in safetensors.TAGS:
        raise TypeError(f"{what} has dtype {array.dtype}; a file can hold {', '.join(safetensors.TAGS)}")
    if checks.mask_of(array) is not None:
        raise TypeError(f"{what} has masked elements, which a file cannot hold; fill them first")


def _plain(array: Array) -> Outgoing:
    keys = (tuple(slice(run.start, run.stop) for run in box) for box in boxes(array.shape, _PIECE))
    return Outgoing(array.dtype, array.shape, (array[key] for key in keys))


def _described(array: QArray) -> tuple[dict[str, Any], dict[str, Outgoing]]:
    """Its record's fields, and its parameters. They may be as many as the codes, and `array.qtype` would copy them."""
    grid, shape = array._tensor.grid, array.shape
    axis, block_size, layout = grid.in_onnx_terms(shape)
    stored = layout if axis is None or block_size else (shape[axis],)
    parameters = {}
    for field, view in grid.parameters.items():
        if field != "offset":
            dtype = view.dtype if view.dtype == grid.scale.dtype else F32
            pieces = map(functools.partial(_narrowed, dtype), _pieces(view.broadcast_to(layout)))
            parameters[field] = Outgoing(_in_file(dtype), stored, pieces)
        elif (offsets := view.distinct().read()).any():
            if offsets.min() == offsets.max():
                parameters[field] = _plain(np.asarray(offsets.flat[0], grid.storage.unpacked))
            else:
                parameters[field] = Outgoing(grid.storage.unpacked, stored, _pieces(view.broadcast_to(layout)))

    fields = {"storage": grid.storage.name, "shape": shape, "axis": axis, "block_size": block_size}
    traits = {key: x for key, x in traits_of(grid.storage, grid.scale.dtype).items() if key != "include_zero"}
    return fields | {"offset": None, "scale": None} | traits | ({"elastic": True} if array.elastic else {}), parameters


def _narrowed(dtype: DType, values: Array) -> Array:
    return np.asarray(elements.narrowed(values, dtype), order="C").view(_in_file(dtype))


def _in_file(scale_type: DType) -> DType:
    return np.dtype(floats.TYPES.get(scales.NAMES[scale_type], scales.NAMES[scale_type]))


def _codes(array: QArray) -> Outgoing:
    view = array._tensor.codes
    if elements.is_packed(view.dtype):
        return Outgoing(
            np.dtype(np.uint8),
            (elements.bytes_for(view.size, view.dtype),),
            _packed(_pieces(view), elements.bits_of(view.dtype)),
        )
    dtype = array._tensor.format.file_dtype
    return Outgoing(dtype, view.shape, (piece.view(dtype) for piece in _pieces(view)))


def _pieces(view: View) -> Iterator[Array]:
    if view.size > _PIECE:
        view = view.on_host()
    for box in boxes(view.shape, _PIECE):
        yield view.indexed(box).read()


def _packed(pieces: Iterator[Array], bits: int) -> Iterator[Array]:
    """Codes that do not fill a word wait for the next piece."""
    waiting = np.empty(0, np.uint8)
    for piece in pieces:
        codes = np.concatenate([waiting, piece.reshape(-1).view(np.uint8)])
        whole = codes.size // 32 * 32
        yield elements.packed(codes[:whole], bits)
        waiting = codes[whole:]
    yield elements.packed(waiting, bits)


def contents(source: Source) -> Contents:
    reader = Reader(source)
    version = reader.metadata.get(_VERSION_KEY)
    if version is None and _CONTENTS_KEY not in reader.metadata:
        return Contents(
            "safetensors",
            {name: reader.entry(tensor) for name, tensor in reader.tensors.items()},
            metadata=reader.metadata,
        )
    if version not in [str(number) for number in range(1, VERSION + 1)]:
        if version and version.isdecimal() and int(version) > VERSION:
            raise ValueError(f"it has format version {version}; upgrade qarray, which reads version {VERSION}")
        raise ValueError(f"{_VERSION_KEY} is {version!r}, which is not a format version")
    listed = safetensors.json_object(reader.metadata.get(_CONTENTS_KEY, ""), _CONTENTS_KEY)
    bare, records = listed.get("bare"), listed.get("arrays")
    if not isinstance(bare, bool) or not isinstance(records, list) or (bare and len(records) != 1):
        raise ValueError(f"{_CONTENTS_KEY} does not list the file's arrays")
    entries = {}
    unclaimed = dict(reader.tensors)
    for record in records:
        name = record.get("name") if isinstance(record, dict) else None
        if not isinstance(name, str) or name in entries:
            raise ValueError(f"{_CONTENTS_KEY} has an array with no name of its own")
        with blaming(f"array {name!r}"):
            data = _claim(unclaimed, record, "data")
            entries[name] = (
                _quantized(reader, record, data, unclaimed) if "storage" in record else reader.entry(data, True)
            )
    if unclaimed:
        raise ValueError(f"tensor {next(iter(unclaimed))!r} is not in {_CONTENTS_KEY}")
    metadata = {key: x for key, x in reader.metadata.items() if key not in (_VERSION_KEY, _CONTENTS_KEY)}
    return Contents(f"qarray format {version}", entries, bare, metadata)


def _claim(unclaimed: dict[str, Stored], record: dict[str, Any], field: str) -> Stored:
    name = record.get(field)
    if not isinstance(name, str) or name not in unclaimed:
        raise ValueError(f"its {field} tensor, {name!r}, is missing or belongs to another array")
    return unclaimed.pop(name)


def _expect(field: str, tensor: Stored, dtype: DType, shape: Shape) -> None:
    tag = safetensors.TAGS[dtype.name]
    if (tensor.tag, tensor.shape) != (tag, shape):
        raise ValueError(f"its {field} must be {tag} of shape {shape}; got {tensor.tag} of shape {tensor.shape}")


def _quantized(reader: Reader, record: dict[str, Any], data: Stored, unclaimed: dict[str, Stored]) -> Entry:
    """Builds on the file's own bytes. QArray's constructor would copy them, and so defeat a mapping."""
    storage = format_of(record["storage"], table=record.get("table"))
    if not safetensors.is_shape(record.get("shape")):
        raise ValueError(f"its shape is {record.get('shape')!r}")
    shape, axis, block_size = tuple(record["shape"]), record.get("axis"), record.get("block_size")
    if axis is not None:
        checks.integer("axis", axis, 0, len(shape) - 1)
    if block_size is not None:
        if axis is None:
            raise ValueError("it has a block_size but no axis")
        checks.integer("block_size", block_size, 1, (1 << 63) - 1)
    blocks = blocks_of(axis, block_size, len(shape))
    layout = parameter_shape(blocks, shape)
    if elements.is_packed(storage.dtype):
        _expect("data", data, np.dtype(np.uint8), (elements.bytes_for(math.prod(shape), storage.dtype),))
    else:
        _expect("data", data, storage.file_dtype, shape)
    if storage.is_float:
        if any(record.get(field) is not None for field in ("scale", "offset", "axis", "intercept", "missing")):
            raise ValueError(f"it has a scale, an offset or an axis, which {storage.name} does not take")
        unit = Grid.unit(storage)
        return Entry(
            storage.name, shape, data.nbytes, lambda: wrap(Tensor(_view(reader, data, storage.dtype, shape), unit))
        )
    scale = _claim(unclaimed, record, "scale")
    scale_type = scales.type_of(record.get("scale_dtype"))
    _expect("scale", scale, _in_file(scale_type), layout if axis is None or block_size else (shape[axis],))
    offset = None if record.get("offset") is None else _claim(unclaimed, record, "offset")
    if offset is not None:
        if not storage.is_uniform:
            raise ValueError("it has an offset, which only integers take")
        _expect("offset", offset, storage.unpacked, offset.shape and scale.shape)
    intercept = None if record.get("intercept") is None else _claim(unclaimed, record, "intercept")
    intercept_type = scale_type if intercept and intercept.tag == scale.tag else F32
    if intercept is not None:
        _expect("intercept", intercept, _in_file(intercept_type), scale.shape)
    if isinstance(missing := record.get("missing"), bool):
        raise ValueError(f"its missing code is {missing!r}")
    traits = {field: record.get(field) for field in ("elastic", "table", "scale_dtype", "signed_scale")}
    storage = QType(storage.name, include_zero=not intercept, missing=missing, **traits)._storage

    def read() -> QArray:
        for piece in (piece.astype(F32, copy=False) for piece in reader.scan(scale)):
            least = (abs(piece) if storage.scale_may_be_negative else piece).min()
            if not ((least > 0 or (least == 0 and storage.lacks_zero)) and abs(piece).max() < np.inf):
                wanted = "nonzero" if storage.scale_may_be_negative else "positive"
                raise ValueError(f"its scales are not all {wanted} and finite")
        if intercept and not all(np.isfinite(piece).all() for piece in reader.scan(intercept)):
            raise ValueError("its intercepts are not all finite")
        offsets, codes = None, _view(reader, data, storage.dtype, shape)
        if storage.table and len(storage.table) < 1 << storage.bits:
            storage.checked_codes(codes.read())
        if offset is not None:
            for piece in reader.scan(offset) if storage.bits < 8 else ():
                checks.integer_array("offset", piece, storage.low, storage.high, storage.name)
            offsets = _view(reader, offset, storage.unpacked, offset.shape and layout).broadcast_to(layout)
        intercepts = intercept and _view(reader, intercept, intercept_type, layout)
        return wrap(
            Tensor(codes, Grid(storage, _view(reader, scale, scale_type, layout), offsets, blocks, intercepts)),
            bool(traits["elastic"]),
        )

    nbytes = data.nbytes + scale.nbytes + sum(x.nbytes for x in (offset, intercept) if x)
    return Entry(storage.name, shape, nbytes, read, granularity(axis, block_size))


def _view(reader: Reader, tensor: Stored, dtype: DType, shape: Shape) -> View:
    """Kernels may take a buffer's first byte as aligned, so a mapped view can start a little way into its buffer."""
    memory, before = reader.memory(tensor, word=4 if elements.is_packed(dtype) else 1)
    start, spare = divmod(8 * before, elements.bits_of(dtype))
    if spare:
        memory, start = memory[before:].copy(), 0
    return View(Buffer(memory.nbytes, memory), dtype, shape, dense_strides(shape), start)
