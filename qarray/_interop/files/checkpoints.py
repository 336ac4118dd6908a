"""Layers that a safetensors checkpoint spreads over several tensors: GPTQ, AWQ, compressed-tensors and float8.

Each becomes one `(out, in)` array. The tensors' names and shapes tell most of the layout, and the folder's
configuration the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base.checks import Array, Shape
from ..._formats import scales
from ..._formats.table import FORMATS
from ..._ir.elements import POWER, unpacked, widened
from . import floats, shards
from .entries import Contents, Entry, blaming
from .foreign import Parameters, quantized

_METHODS = (None, "gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8")
# Where each of a word's eight columns lies in AWQ's GEMM layout.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_PARTS = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_global_scale"),
    *("weight_zero_point", "weight_shape", "weight_g_idx"),
)


class _UnknownError(Exception):
    """Says why a layer's tensors are left as they are."""


class _Layer(NamedTuple):
    kind: str
    shape: Shape
    read: Callable[[], Any]


def joined(contents: Contents, folder: Path) -> Contents:
    groups: dict[str, dict[str, Entry]] = {}
    for name, entry in contents.entries.items():
        if (part := name.rpartition(".")[2]) in _PARTS and entry.read:
            groups.setdefault(name.removesuffix(part), {})[part] = entry
    groups = {prefix: parts for prefix, parts in groups.items() if _reader(parts)}
    config, notes, layers = _configuration(folder), [], {}
    if (method := config.get("quant_method")) not in _METHODS:
        return contents._replace(notes=(f"its quant_method, {method!r}, is not known, so its tensors are as stored",))
    for prefix, parts in groups.items():
        try:
            with blaming(f"layer {prefix.rstrip('.')!r}", unless=_UnknownError):
                layers[prefix] = _reader(parts)(parts, _for_layer(config, prefix.rstrip(".")))
        except _UnknownError as error:
            notes.append(f"the tensors of layer {prefix.rstrip('.')!r} are as stored: {error}")
    if not config and any(layer.kind.startswith("GPTQ") for layer in layers.values()):
        notes.append("no config.json lies beside it, so its layers are taken for the first version of GPTQ's format")
    entries = {}
    for name, entry in contents.entries.items():
        part = name.rpartition(".")[2]
        if (prefix := name.removesuffix(part)) in layers and part in groups[prefix]:
            (kind, shape, read), nbytes = layers[prefix], sum(x.nbytes for x in groups[prefix].values())
            entries[f"{prefix}weight"] = Entry(kind, shape, nbytes, read)
        else:
            entries[name] = entry
    return contents._replace(entries=entries, notes=(*contents.notes, *notes))


def _reader(parts: dict[str, Entry]) -> Any:
    if parts.keys() >= {"qweight", "scales"} and "weight" not in parts:
        return _gptq_or_awq
    is_coded = "weight_packed" in parts or "8" in getattr(parts.get("weight"), "type", "")
    return _compressed if is_coded and parts.keys() & {"weight_scale", "weight_scale_inv"} else None


def _configuration(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("quant_config.json", "quantize_config.json", "config.json"):
        if (folder / name).is_file():
            fields: Any = shards.json_file(folder / name)
            inner = fields.get("quantization_config") or fields.get("compression_config")
            fields = inner if name == "config.json" else fields
            found |= {k: x.lower() if type(x) is str else x for k, x in fields.items()} if type(fields) is dict else {}
    return found


def _for_layer(config: dict[str, Any], name: str) -> dict[str, Any]:
    """With a list of the groups that name the layer, or else of all."""
    groups = config.get("config_groups")
    listed = [x for x in groups.values() if type(x) is dict] if type(groups) is dict else []
    own = [x for x in listed if type(x.get("targets")) is list and name in x["targets"]]
    return config | {"config_groups": own or listed}


def _array(entry: Entry) -> Array:
    assert entry.read is not None
    return np.asarray(entry.read())


def _fields(words: Array, bits: int, count: int) -> Array:
    """The first codes in each row, lowest bits first."""
    return unpacked(np.ascontiguousarray(words).view(np.uint8), bits)[:, :count]


def _gptq_or_awq(parts: dict[str, Entry], config: dict[str, Any]) -> _Layer:
    words, scale, zeros = parts["qweight"], parts["scales"], parts.get("qzeros")
    layout = config.get("checkpoint_format") or config.get("version") or config.get("format")
    if layout not in (None, "gptq", "gptq_v2", "gemm", "gemv") or config.get("is_marlin_format"):
        raise _UnknownError(f"its layout, {layout or 'marlin'!r}, is not known")
    if zeros is None or {words.type, zeros.type} != {"int32"} or {len(x.shape) for x in (words, scale, zeros)} != {2}:
        raise _UnknownError("GPTQ and AWQ have matrices of int32 for qweight and qzeros")
    (rows, columns), (groups, width) = words.shape, scale.shape
    stated = config.get("group_size", config.get("q_group_size"))
    if layout != "gemv" and width == columns > 0 and zeros.shape[0] == groups and config.get("quant_method") != "awq":
        return _gptq(parts, 32 * zeros.shape[1] // width, config, is_lowered=layout != "gptq_v2")
    if width == 8 * columns and zeros.shape == (groups, columns) and layout != "gemv":

        def by_output(entry: Entry) -> Array:
            found = _fields(_array(entry), 4, width).reshape(-1, columns, 8)[..., _AWQ_PLACES]
            return found.reshape(-1, width).T

        size = _group_size(rows, groups, stated)
        read = lambda: _grouped(by_output(words), "uint4", _array(scale).T, by_output(zeros), size)  # noqa: E731
        return _Layer("AWQ uint4", (width, rows), read)
    size = stated if type(stated) is int else 0
    if layout != "gemv" or groups != rows or size < 1:
        raise _UnknownError(f"qweight of shape {words.shape} and scales of shape {scale.shape} fit no known layout")

    def read_rows() -> Any:  # each row's parameters are padded
        count = -(-8 * columns // size)
        codes, offset = _fields(_array(words), 4, 8 * columns), _fields(_array(zeros), 4, count)
        return _grouped(codes, "uint4", _array(scale)[:, :count], offset, size)

    return _Layer("AWQ uint4", (rows, 8 * columns), read_rows)


def _gptq(parts: dict[str, Entry], bits: int, config: dict[str, Any], is_lowered: bool) -> _Layer:
    """Codes are packed down the inputs. The first version of the format stores each zero point less one."""
    (rows, width), order = parts["qweight"].shape, parts.get("g_idx")
    if bits not in (2, 3, 4, 8):
        raise _UnknownError(f"its shapes would mean {bits} bits")
    depth = order.shape[0] if order else 32 * rows // bits
    size = None if order else _group_size(depth, parts["scales"].shape[0], config.get("group_size"))

    def read() -> Any:
        codes = _fields(_array(parts["qweight"]).T, bits, depth)
        offset = _fields(_array(parts["qzeros"]), bits, width) + np.uint8(is_lowered) & (1 << bits) - 1
        return _grouped(codes, f"uint{bits}", _array(parts["scales"]).T, offset.T, size or _array(parts["g_idx"]))

    return _Layer(f"GPTQ uint{bits}", (width, depth), read)


def _group_size(extent: int, groups: int, *stated: Any) -> int:
    """The stated size that gives so many groups, or else the power of two that does so evenly."""
    if groups == 1:
        return max(extent, 1)
    fitting = {size for size in stated if type(size) is int and size > 0 and -(-extent // size) == groups}
    if len(fitting) == 1:
        return fitting.pop()
    if fitting or not groups or extent % groups or (extent // groups).bit_count() != 1:
        raise _UnknownError(f"no configuration beside it says how {extent} weights make {groups} groups")
    return extent // groups


def _grouped(codes: Array, storage: str, scale: Array, offset: Array, groups: int | Array) -> Any:
    """`groups` is their size along the inputs, or the group of each input."""
    if not isinstance(groups, int):
        if groups.shape != codes.shape[1:] or not 0 <= groups.min(initial=0) <= groups.max(initial=0) < scale.shape[1]:
            raise ValueError(f"its g_idx does not give each of {codes.shape[1]} inputs one of {scale.shape[1]} groups")
        # The longest blocks within which the group never changes.
        size = int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or max(len(groups), 1)
        scale, offset = scale[:, groups[::size]], offset[:, groups[::size]] if offset.size > 1 else offset
        groups = size
    if scale.shape[1] == 1:
        parameters = Parameters.of(codes.shape, scale.reshape(-1), offset.reshape(-1), 0)
    else:
        parameters = Parameters.of(codes.shape, scale, offset, 1, groups)
    narrow = [x for x in scales.TYPES.values() if scale.size > 1 and scales.holds(parameters.scale, x)]
    return quantized(codes, FORMATS[storage], parameters, min(narrow, key=lambda x: x.itemsize, default=np.dtype("f4")))


def _compressed(parts: dict[str, Entry], config: dict[str, Any]) -> _Layer:
    """compressed-tensors' layouts, which take in those of float8 checkpoints."""
    data, scale = parts.get("weight_packed") or parts["weight"], parts.get("weight_scale") or parts["weight_scale_inv"]
    stated = [x["weights"] for x in config["config_groups"] if type(x.get("weights")) is dict]
    if len(data.shape) != 2 or len(scale.shape) > 2 or "marlin" in str(config.get("format")):
        raise _UnknownError(f"weights of shape {data.shape} and scales of shape {scale.shape} fit no known layout")
    storage, shape, bits = data.type, data.shape, 8
    if "weight_packed" in parts and data.type == "uint8":
        storage, shape, bits = "float4_e2m1fn", (shape[0], 2 * shape[1]), 4
        if shape[1] != (32 if scale.type in ("uint8", "float8_e8m0fnu") else 16) * (*scale.shape, 1, 1)[1]:
            raise _UnknownError("its packed bytes are neither MXFP4 nor NVFP4")
    elif "weight_packed" in parts and data.type == "int32" and "weight_shape" in parts:
        shape = tuple(_array(parts["weight_shape"]).tolist())
        widths = [n for n in range(2, 9) if data.shape[1] in (-(-shape[1] * n // 32), -(-shape[1] // (32 // n)))]
        named = [n for n in widths if any(x.get("num_bits") == n for x in stated)]
        usual = [n for n in widths if len(widths) == 1 or (n in (4, 8) and shape[1] * n == 32 * data.shape[1])]
        if len(widths := named if stated else usual) != 1:
            raise _UnknownError("no configuration beside it gives its codes a width of 2 to 8 bits")
        storage, bits = f"int{widths[0]}", widths[0]
    elif "weight_packed" in parts or (storage != "int8" and storage not in floats.TYPES):
        raise _UnknownError(f"its codes, of {data.type}, have no known layout")
    down, across = (*scale.shape, 1, 1)[:2]
    blocks = [config.get("weight_block_size"), *(x.get("block_structure") for x in stated)]
    high, broad = ([x[axis] for x in blocks if type(x) is list and len(x) == 2] for axis in (0, 1))
    rows = _group_size(shape[0], down, *high)
    size = _group_size(shape[1], across, *broad, *(x.get("group_size") for x in stated))
    return _Layer(storage, shape, functools.partial(_read_compressed, parts, storage, bits, shape, rows, size))


def _read_compressed(parts: dict[str, Entry], storage: str, bits: int, shape: Shape, rows: int, size: int) -> Any:
    scale = _array(parts.get("weight_scale") or parts["weight_scale_inv"])
    scale = widened(scale.view(POWER)) if scale.dtype == np.uint8 else scale.astype(np.float32)
    scale = scale.reshape((*scale.shape, 1, 1)[:2])
    if "weight_global_scale" in parts:
        scale = scale / _array(parts["weight_global_scale"]).astype(np.float32).reshape(())

    def signed(words: Array, count: int) -> Array:
        """Codes count from the lowest, and either fill their words or leave the bits at each one's top."""
        if words.shape[1] == -(-count * bits // 32):
            found = _fields(words, bits, count)
        else:
            found = _fields(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]
        return (found - np.uint8(1 << bits - 1)).view(np.int8)

    if "weight_packed" in parts:
        words = _array(parts["weight_packed"])
        codes = signed(words, shape[1]) if words.dtype == np.int32 else _fields(words, 4, shape[1])
    else:
        codes = parts["weight"].read()  # type: ignore[misc]
        codes = codes.codes if isinstance(codes, QArray) else codes
    offset = _array(parts["weight_zero_point"]) if "weight_zero_point" in parts else np.zeros((), np.int8)
    if (
        offset.dtype == np.int32
        and offset.ndim == 2
        and (("weight_packed" in parts and len(offset) == 1) or offset.shape != scale.shape)
    ):
        offset = signed(offset.T, len(scale)).T
    if 1 < len(scale) < shape[0]:
        owners = np.arange(shape[0]) // rows
        scale, offset = scale[owners], offset.reshape(scale.shape)[owners] if offset.size > 1 else offset
    elif scale.shape[1] > 1:
        scale = np.broadcast_to(scale, (shape[0], scale.shape[1]))
    order = _array(parts["weight_g_idx"]) if "weight_g_idx" in parts else np.array([-1])
    if storage not in FORMATS:
        values = codes * scale[:, np.arange(shape[1]) // size]
        return values if not offset.any() else values - (offset * scale)[:, np.arange(shape[1]) // size]
    return _grouped(codes, storage, scale, offset, size if (order < 0).all() else order)
