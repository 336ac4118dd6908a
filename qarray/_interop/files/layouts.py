"""How other projects lay a quantized layer out over several tensors. Each becomes one `(out, in)` array.

The tensors' names and shapes tell most of the layout, and the folder's configuration the rest.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base.checks import Array, Shape
from ..._formats import scales
from ..._formats.format import Format
from ..._formats.qtype import QType
from ..._formats.table import FORMATS, format_of
from ..._ir.elements import unpacked
from ..._ir.expr import F32
from . import floats, safetensors
from .entries import Entry
from .foreign import Parameters, quantized

Config = dict[str, Any]
Parts = dict[str, Entry]

# Where each of a word's eight columns lies in AWQ's GEMM layout.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# What GPTQModel subtracts from whole words of zero points, borrows and all. It did so for 3 bits until its release 6.1.
_GPTQ_STEPS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
# The codes and scales of MLX's modes that have no biases, by their bits and group sizes.
_MLX_FLOATS = {
    (4, 32): ("float4_e2m1fn", "float8_e8m0fnu"),
    (8, 32): ("float8_e4m3fn", "float8_e8m0fnu"),
    (4, 16): ("float4_e2m1fn", "float8_e4m3fn"),
}
_BNB_STATES = ("weight_quant_state_bitsandbytes__nf4", "weight_quant_state_bitsandbytes__fp4")
_NO_OFFSET = np.zeros((), np.int8)


class UnknownError(Exception):
    """Says why a layer's tensors are left as they are."""


class Layer(NamedTuple):
    kind: str
    shape: Shape
    read: Callable[[], Any]


class Layout(NamedTuple):
    reader: Callable[[Parts, Config], Layer]
    parts: tuple[str, ...]  # all that it understands


def layout_of(parts: Parts) -> Layout | None:
    if parts.keys() >= {"qweight", "scales"}:
        return Layout(_gptq_or_awq, ("qweight", "qzeros", "scales", "g_idx"))
    if parts.keys() >= {"weight_blocks", "weight_scale"}:
        return Layout(_gpt_oss, ("weight_blocks", "weight_scale"))
    if parts.keys() >= {"weight", "weight_absmax", "weight_quant_map"} and parts.keys() & _BNB_STATES:
        maps = ("weight_absmax", "weight_quant_map", "weight_nested_absmax", "weight_nested_quant_map")
        return Layout(_bitsandbytes, ("weight", *maps, *_BNB_STATES))
    kind = parts["weight"].type if "weight" in parts else ""
    if kind == "uint32" and "scales" in parts:
        return Layout(_mlx, ("weight", "scales", "biases"))
    if "weight_scale" in parts and ("weight_packed" in parts or "8" in kind or kind == "float4_e2m1fn"):
        more = ("weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
        return Layout(_compressed, ("weight" if kind else "weight_packed", "weight_scale", *more))
    return None


def _array(entry: Entry) -> Array:
    assert entry.read is not None
    return np.asarray(entry.read())


def _fields(words: Array, bits: int, count: int) -> Array:
    """The first codes in each row, lowest bits first."""
    return unpacked(np.ascontiguousarray(words).view(np.uint8), bits)[..., :count]


def _gptq_or_awq(parts: Parts, config: Config) -> Layer:
    words, scale, zeros = parts["qweight"], parts["scales"], parts.get("qzeros")
    layout = config.get("checkpoint_format") or config.get("version") or config.get("format")
    if layout not in (None, "gptq", "gptq_v2", "gemm", "gemv") or config.get("is_marlin_format"):
        raise UnknownError(f"its layout, {layout or 'marlin'!r}, is not known")
    if zeros is None or {words.type, zeros.type} != {"int32"} or {len(x.shape) for x in (words, scale, zeros)} != {2}:
        raise UnknownError("GPTQ and AWQ have matrices of int32 for qweight and qzeros")
    (rows, columns), (groups, width) = words.shape, scale.shape
    stated = config.get("group_size", config.get("q_group_size"))
    if layout != "gemv" and width == columns > 0 and zeros.shape[0] == groups and config.get("quant_method") != "awq":
        return _gptq(parts, 32 * zeros.shape[1] // width, config, is_lowered=layout != "gptq_v2")
    if width == 8 * columns and zeros.shape == (groups, columns) and layout != "gemv":

        def by_output(entry: Entry) -> Array:
            found = _fields(_array(entry), 4, width).reshape(-1, columns, 8)[..., _AWQ_PLACES]
            return found.reshape(-1, width).T

        size = _group_size(rows, groups, stated)
        read = lambda: _grouped(by_output(words), FORMATS["uint4"], _array(scale).T, by_output(zeros), size)  # noqa: E731
        return Layer("AWQ uint4", (width, rows), read)
    size = stated if type(stated) is int else 0
    if layout != "gemv" or groups != rows or size < 1:
        raise UnknownError(f"qweight of shape {words.shape} and scales of shape {scale.shape} fit no known layout")

    def read_rows() -> Any:  # each row's parameters are padded
        count = -(-8 * columns // size)
        codes, offset = _fields(_array(words), 4, 8 * columns), _fields(_array(zeros), 4, count)
        return _grouped(codes, FORMATS["uint4"], _array(scale)[:, :count], offset, size)

    return Layer("AWQ uint4", (rows, 8 * columns), read_rows)


def _gptq(parts: Parts, bits: int, config: Config, is_lowered: bool) -> Layer:
    """Codes are packed down the inputs. The first version of the format stores each zero point less one."""
    (rows, width), groups = parts["qweight"].shape, parts["scales"].shape[0]
    if bits not in _GPTQ_STEPS:
        raise UnknownError(f"its shapes would mean {bits} bits")
    depth = parts["g_idx"].shape[0] if "g_idx" in parts else 32 * rows // bits
    order = _order(parts.get("g_idx"))
    grouping = _group_size(depth, groups, config.get("group_size")) if order is None else order
    release = re.search(r"gptqmodel:(\d+)\.(\d+)", str(config.get("meta")))
    if bits == 3:
        is_by_words = release is not None and (int(release[1]), int(release[2])) < (6, 1)
    else:  # The two ways differ only for a zero point of 0, which AutoGPTQ's own packer cannot store.
        is_by_words = release is not None or config.get("sym") is False

    def read() -> Any:
        codes, zeros = _fields(_array(parts["qweight"]).T, bits, depth), _array(parts["qzeros"]).view(np.uint32)
        if is_lowered and is_by_words:
            offset = _fields(zeros + np.resize(np.array(_GPTQ_STEPS[bits], np.uint32), zeros.shape[1]), bits, width)
        else:
            offset = _fields(zeros, bits, width) + np.uint8(is_lowered) & (1 << bits) - 1
        return _grouped(codes, FORMATS[f"uint{bits}"], _array(parts["scales"]).T, offset.T, grouping)

    return Layer(f"GPTQ uint{bits}", (width, depth), read)


def _order(entry: Entry | None) -> Array | None:
    """The group of each input. Packers that were given none leave zeros there, or -1."""
    return order if entry and ((order := _array(entry)) > 0).any() else None


def _group_size(extent: int, groups: int, *stated: Any) -> int:
    """The stated size that gives so many groups, or else the power of two that does so evenly."""
    if groups == 1:
        return max(extent, 1)
    fitting = {size for size in stated if type(size) is int and size > 0 and -(-extent // size) == groups}
    if len(fitting) == 1:
        return fitting.pop()
    if fitting or not groups or extent % groups or (extent // groups).bit_count() != 1:
        raise UnknownError(f"no configuration beside it says how {extent} weights make {groups} groups")
    return extent // groups


def _grouped(
    codes: Array, storage: Format, scale: Array, offset: Array, groups: int | Array, intercept: Array | None = None
) -> Any:
    """`groups` is their size along the inputs, or the group of each input. The scale has the codes' rank."""
    if not isinstance(groups, int):
        depth, count = codes.shape[-1], scale.shape[-1]
        if groups.shape != (depth,) or not 0 <= groups.min() <= groups.max() < count:
            raise ValueError(f"its g_idx does not give each of {depth} inputs one of {count} groups")
        # The longest blocks within which the group never changes.
        size = int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or len(groups)
        scale, offset = scale[..., groups[::size]], offset[..., groups[::size]] if offset.size > 1 else offset
        groups = size
    varying = [axis for axis, n in enumerate(scale.shape) if n > 1] or [0]
    if len(varying) == 1 and scale.size in (1, codes.shape[varying[0]]):
        parameters = Parameters.of(codes.shape, scale.reshape(-1), offset.reshape(-1), varying[0])
    else:
        shape = (*codes.shape[:-1], scale.shape[-1])
        offset = np.broadcast_to(offset, shape) if offset.size > 1 else offset
        parameters = Parameters.of(codes.shape, np.broadcast_to(scale, shape), offset, -1, groups)
    narrow = [x for x in scales.TYPES.values() if scale.size > 1 and scales.holds(parameters.scale, x)]
    scale_type = min(narrow, key=lambda x: x.itemsize, default=F32)
    intercept = None if intercept is None else intercept.astype(F32).reshape(parameters.scale.shape)
    return quantized(codes, storage, parameters, scale_type, intercept)


def _scales(entry: Entry, kind: str = "float8_e8m0fnu") -> Array:
    """As float32. Plain bytes are floats of that kind."""
    found = _array(entry)
    return (found.view(floats.TYPES[kind]) if found.dtype == np.uint8 else found).astype(F32)


def _mlx(parts: Parts, config: Config) -> Layer:
    """Each row is a stream of codes. With biases, a code stands for `scale * code + bias`."""
    words, scale, bias = parts["weight"], parts["scales"], parts.get("biases")
    bits, size = config.get("bits"), config.get("group_size")
    if type(bits) is not int or type(size) is not int or not 2 <= bits <= 8:
        raise UnknownError("no configuration beside it gives MLX's group size, and a width of 2 to 8 bits")
    shape = (*scale.shape[:-1], math.prod(scale.shape[-1:]) * size)
    if words.shape != (*shape[:-1], shape[-1] * bits / 32) or (bias and bias.shape != scale.shape):
        raise UnknownError(f"its shapes do not fit the configuration's {bits} bits in groups of {size}")
    if (scale.type == "uint8") == bool(bias) or not (bias or (bits, size) in _MLX_FLOATS):
        raise UnknownError(f"its scales, of {scale.type}, fit none of MLX's modes")
    storage, kind = (f"uint{bits}", scale.type) if bias else _MLX_FLOATS[bits, size]

    def read() -> Any:
        codes, intercept = _fields(_array(words), bits, shape[-1]), _array(bias) if bias else None
        return _grouped(codes, FORMATS[storage], _scales(scale, kind), _NO_OFFSET, size, intercept)

    return Layer(f"MLX {storage}", shape, read)


def _bitsandbytes(parts: Parts, config: Config) -> Layer:
    """Blocks run through the flattened weights, and a byte's high half comes first. Scales may be codes themselves."""
    text = next(parts[name] for name in _BNB_STATES if name in parts)
    state = safetensors.json_object(_array(text).tobytes(), "its quant_state")
    shape, block = tuple(state["shape"]), state["blocksize"]
    count = math.prod(shape)
    if (parts["weight"].nbytes, parts["weight_absmax"].shape) != (-(-count // 2), (-(-count // block),)):
        raise UnknownError(f"its tensors do not hold shape {shape} in blocks of {block}")

    def read() -> Any:
        pairs = _stored(parts["weight"]).reshape(-1).view(np.uint8)
        codes = _fields(pairs >> 4 | pairs << 4, 4, count).reshape(shape)
        scale, table = _array(parts["weight_absmax"]), _array(parts["weight_quant_map"])
        if "nested_offset" in state:
            outer = _array(parts["weight_nested_absmax"])[np.arange(len(scale)) // state["nested_blocksize"]]
            scale = _array(parts["weight_nested_quant_map"])[scale] * outer + F32.type(state["nested_offset"])
        size = math.gcd(shape[-1], block)
        scale = scale[np.arange(0, count, size) // block].reshape(*shape[:-1], shape[-1] // size)
        is_nf4 = np.array_equal(table, QType("nf4").table)  # type: ignore[arg-type]
        return _grouped(codes, FORMATS["nf4"] if is_nf4 else format_of("uint4", table=table), scale, _NO_OFFSET, size)

    return Layer(f"bitsandbytes {state['quant_type']}", shape, read)


def _stored(entry: Entry) -> Array:
    """Its elements, or those of a narrow float's bits."""
    assert entry.read is not None
    return found.codes if isinstance(found := entry.read(), QArray) else found


def _gpt_oss(parts: Parts, config: Config) -> Layer:
    """MXFP4, with an axis for the 16 bytes of each block."""
    blocks, scale = parts["weight_blocks"], parts["weight_scale"]
    if blocks.type != "uint8" or blocks.shape != (*scale.shape, 16) or not scale.shape:
        raise UnknownError(f"blocks of shape {blocks.shape} and scales of shape {scale.shape} are not MXFP4")
    shape = (*scale.shape[:-1], 32 * scale.shape[-1])

    def read() -> Any:
        codes = _fields(_array(blocks), 4, 32).reshape(shape)
        return _grouped(codes, FORMATS["float4_e2m1fn"], _scales(scale), _NO_OFFSET, 32)

    return Layer("MXFP4", shape, read)


def _compressed(parts: Parts, config: Config) -> Layer:
    """compressed-tensors' layouts, which take in those of float8 and float4 checkpoints."""
    data, scale = parts.get("weight_packed") or parts["weight"], parts["weight_scale"]
    stated = [x["weights"] for x in config["config_groups"] if type(x.get("weights")) is dict]
    storage, shape, bits = data.type, data.shape, 8
    counts = scale.shape + (1,) * (len(shape) - len(scale.shape))
    is_whole = len(scale.shape) == len(shape) or all(count in (1, n) for count, n in zip(counts, shape))
    if len(shape) < 2 or len(counts) > len(shape) or not is_whole or "marlin" in str(config.get("format")):
        raise UnknownError(f"weights of shape {data.shape} and scales of shape {scale.shape} fit no known layout")
    is_power, bytes_to_a_scale = scale.type in ("uint8", "float8_e8m0fnu"), shape[-1] / max(counts[-1], 1)
    is_float8 = config.get("quant_method") == "fp8"  # whose int8 tensors cannot be integers
    if storage == "uint8" or (storage == "int8" and (is_float8 or (is_power and bytes_to_a_scale == 16))):
        storage, shape, bits = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1]), 4
        is_nvfp4 = not is_power and ("weight_packed" in parts or scale.type == "float8_e4m3fn")
        if bytes_to_a_scale != (8 if is_nvfp4 else 16) or not (is_power or is_nvfp4 or is_float8):
            raise UnknownError("its packed bytes are neither MXFP4 nor NVFP4")
    elif "weight_packed" in parts and data.type == "int32" and "weight_shape" in parts and len(shape) == 2:
        shape = tuple(_array(parts["weight_shape"]).tolist())
        widths = [n for n in range(2, 9) if data.shape[1] in (-(-shape[1] * n // 32), -(-shape[1] // (32 // n)))]
        named = [n for n in widths if any(x.get("num_bits") == n for x in stated)]
        usual = [n for n in widths if len(widths) == 1 or (n in (4, 8) and shape[1] * n == 32 * data.shape[1])]
        if len(widths := named if stated else usual) != 1:
            raise UnknownError("no configuration beside it gives its codes a width of 2 to 8 bits")
        storage, bits = f"int{widths[0]}", widths[0]
    elif "weight_packed" in parts or (storage != "int8" and storage not in floats.TYPES):
        raise UnknownError(f"its codes, of {data.type}, have no known layout")
    blocks = [config.get("weight_block_size"), *(x.get("block_structure") for x in stated)]
    high, wide = ([x[axis] for x in blocks if type(x) is list and len(x) == 2] for axis in (0, 1))
    sizes = [_group_size(n, count, *high) for n, count in zip(shape[:-1], counts)]
    sizes.append(_group_size(shape[-1], counts[-1], *wide, *(x.get("group_size") for x in stated)))
    return Layer(storage, shape, functools.partial(_read_compressed, parts, storage, bits, shape, sizes))


def _read_compressed(parts: Parts, storage: str, bits: int, shape: Shape, sizes: list[int]) -> Any:
    """`sizes` are the extents of the tile that shares a scale."""
    scale = _scales(parts["weight_scale"])
    scale = scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))
    if "weight_global_scale" in parts:
        scale = scale / _scales(parts["weight_global_scale"]).reshape(())
    if "weight_scale_2" in parts:
        scale = scale * _scales(parts["weight_scale_2"]).reshape(-1, *[1] * (len(shape) - 1))

    def signed(words: Array, count: int) -> Array:
        """Codes count from the lowest, and either fill their words or leave the bits at each one's top."""
        if words.shape[1] == -(-count * bits // 32):
            found = _fields(words, bits, count)
        else:
            found = _fields(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]
        return (found - np.uint8(1 << bits - 1)).view(np.int8)

    codes = _stored(parts.get("weight_packed") or parts["weight"])
    if codes.dtype == np.int32:
        codes = signed(codes, shape[1])
    elif codes.shape != shape:
        codes = _fields(codes, 4, shape[-1])
    offset = _array(parts["weight_zero_point"]) if "weight_zero_point" in parts else _NO_OFFSET
    if (
        offset.dtype == np.int32
        and offset.ndim == 2
        and (("weight_packed" in parts and len(offset) == 1) or offset.shape != scale.shape)
    ):
        offset = signed(offset.T, len(scale)).T
    offset = offset.reshape(scale.shape if offset.size > 1 else ())
    # A QArray's blocks lie along one axis, and an array that no QArray holds is scaled weight by weight.
    for axis in range(len(shape) - (storage in FORMATS)):
        if 1 < scale.shape[axis] < shape[axis]:
            owners = np.arange(shape[axis]) // sizes[axis]
            scale, offset = scale.take(owners, axis), offset.take(owners, axis) if offset.ndim else offset
    if storage not in FORMATS:
        return (codes - offset) * scale
    order = _order(parts.get("weight_g_idx"))
    return _grouped(codes, FORMATS[storage], scale, offset, sizes[-1] if order is None else order)
