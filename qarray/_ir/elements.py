"""The element types that NumPy has no array of. Each is a structured dtype, so that it equals no other."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.checks import Array

DType = np.dtype[Any]

# Codes with no gaps between them: element `i` starts at bit `i * width`, counting from the first byte's lowest.
PACKED: dict[str, DType] = {
    f"{sign}int{bits}": np.dtype([(f"{sign}int{bits}", "u1" if sign else "i1")])
    for bits in range(1, 8)
    for sign in ("u", "")[: 1 + (bits > 1)]
}
UINT4, INT4 = PACKED["uint4"], PACKED["int4"]
_WIDTHS = {dtype: int(name[-1]) for name, dtype in PACKED.items()}
# Scales in fewer bits. They are read as float32, and only values that they hold are written to them.
HALF, BFLOAT, POWER = np.dtype([("float16", "f2")]), np.dtype([("bfloat16", "u2")]), np.dtype([("e8m0", "u1")])
_NARROW = frozenset((HALF, BFLOAT, POWER))
# Not stored at all: an element is its own position in the buffer.
POSITION = np.dtype([("position", "i8")])
_MOST_LOOKED_UP = 1 << 16  # bytes; a table is quicker than shifts, but NumPy first widens each index to 8 bytes


def is_packed(dtype: DType) -> bool:
    """Whether elements share bytes."""
    return dtype.kind == "V" and dtype in _WIDTHS


def is_narrow(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype in _NARROW


def bits_of(dtype: DType) -> int:
    return _WIDTHS[dtype] if is_packed(dtype) else 8 * dtype.itemsize


def group_of(dtype: DType) -> int:
    """The fewest elements that fill whole bytes."""
    return 8 // math.gcd(bits_of(dtype), 8)


def on_host(dtype: DType) -> DType:
    """The type that elements have in an ndarray."""
    return dtype if dtype.kind != "V" else np.dtype(np.float32) if dtype in _NARROW else dtype[0]


def bytes_for(count: int, dtype: DType) -> int:
    """Packed codes take whole 32-bit words, which is what a kernel can change atomically."""
    return -(-count * _WIDTHS[dtype] // 32) * 4 if is_packed(dtype) else count * dtype.itemsize


def narrowed(values: Array, dtype: DType) -> Array:
    """Floats that the type holds, as an array of it."""
    values = np.asarray(values, np.float32)
    if not is_narrow(dtype):
        return values
    raw = values if dtype == HALF else values.view(np.uint32) >> np.uint32(16 if dtype == BFLOAT else 23)
    return np.asarray(raw.astype(dtype[0])).view(dtype)


def widened(stored: Array) -> Array:
    """The opposite of `narrowed`. E8M0's code 0 is 2**-127."""
    raw = stored.view(stored.dtype[0])
    if stored.dtype == HALF:
        return raw.astype(np.float32)
    bits = raw.astype(np.uint32)
    return np.asarray(bits << 16 if stored.dtype == BFLOAT else np.maximum(bits << 23, 1 << 22), np.uint32).view("f4")


def packed(codes: Array, bits: int) -> Array:
    """In C order, and padded to whole words."""
    group, size = 8 // math.gcd(bits, 8), -(-codes.size * bits // 32) * 4
    if bits == 1 and codes.size % 32 == 0:
        return np.packbits(codes.reshape(-1) & 1, bitorder="little")
    if bits == 4 and codes.size % 8 == 0:
        pairs = np.ascontiguousarray(codes).reshape(-1).view("<u2") & 0x0F0F
        return (pairs | pairs >> 4).astype(np.uint8)
    flat = np.zeros(-(-codes.size // 32) * 32, np.uint8)
    np.bitwise_and(codes.reshape(-1).view(np.uint8), (1 << bits) - 1, flat[: codes.size])
    groups, memory = flat.reshape(-1, group), np.zeros((flat.size // group, group * bits // 8), np.uint8)
    for i in range(group):
        byte, shift = divmod(i * bits, 8)
        memory[:, byte] |= groups[:, i] << shift
        if shift + bits > 8:
            memory[:, byte + 1] |= groups[:, i] >> 8 - shift
    return memory.reshape(-1)[:size]


def unpacked(memory: Array, bits: int, signed: bool = False) -> Array:
    """The codes in the bytes of the last axis, lowest bits first."""
    if bits in (1, 2, 4) and memory.size <= _MOST_LOOKED_UP:
        return codes_by_byte(bits, signed).take(memory).view(np.int8 if signed else np.uint8)
    return _shifted_out(memory, bits, signed)


@functools.cache
def codes_by_byte(bits: int, signed: bool) -> Array:
    return _shifted_out(np.arange(256, dtype=np.uint8), bits, signed).view(f"u{8 // bits}")


def _shifted_out(memory: Array, bits: int, signed: bool) -> Array:
    group, outer, count = 8 // math.gcd(bits, 8), memory.shape[:-1], memory.shape[-1] * 8 // bits
    each = group * bits // 8
    if spare := -memory.shape[-1] % each:
        memory = np.concatenate([memory, np.zeros((*outer, spare), np.uint8)], -1)
    groups = memory.reshape(*outer, memory.shape[-1] // each, each)
    raised = np.empty((*groups.shape[:-1], group), np.uint8)
    for i in range(group):
        byte, shift = divmod(i * bits, 8)
        if (over := shift + bits - 8) > 0:
            raised[..., i] = groups[..., byte] >> over | groups[..., byte + 1] << 8 - over
        else:
            raised[..., i] = groups[..., byte] << -over
    codes = raised.reshape(*outer, groups.shape[-2] * group)[..., :count]
    return codes.view(np.int8 if signed else np.uint8) >> 8 - bits


def get_packed(memory: Array, positions: Array, dtype: DType) -> Array:
    bits = bits_of(dtype)
    first = positions * bits
    both = memory[first >> 3] | memory[first + bits - 1 >> 3].astype(np.uint16) << 8
    raised = np.asarray(both >> (first & 7) << 8 - bits).astype(np.uint8)
    return np.asarray(raised.view(on_host(dtype)) >> 8 - bits)


def set_packed(memory: Array, positions: Array, codes: Array, dtype: DType) -> None:
    """Elements that start at the same bit of their bytes never share one."""
    bits, group = bits_of(dtype), group_of(dtype)
    mask, places = (1 << bits) - 1, positions & group - 1
    low = np.broadcast_to(codes, positions.shape).astype(np.uint8) & mask
    for i in range(group):
        chosen, shift = places == i, i * bits % 8
        at, new = positions[chosen] * bits >> 3, low[chosen]
        memory[at] = memory[at] & (~(mask << shift) & 255) | new << shift
        if shift + bits > 8:
            memory[at + 1] = memory[at + 1] & (~(mask >> 8 - shift) & 255) | new >> 8 - shift


@functools.cache
def getter(dtype: DType) -> Callable[[Array, int], Any]:
    """It takes bytes and a position, and gives that element as a Python number."""
    if not is_packed(dtype):
        unpack, size = struct.Struct(dtype.char).unpack_from, dtype.itemsize
        return lambda memory, position: unpack(memory, position * size)[0]  # type: ignore[arg-type]
    bits = bits_of(dtype)
    mask, sign = (1 << bits) - 1, (dtype[0].kind == "i") << bits - 1

    def get(memory: Array, position: int) -> int:
        first = position * bits
        both = memory.item(first >> 3) | memory.item(first + bits - 1 >> 3) << 8
        return (both >> (first & 7) & mask ^ sign) - sign

    return get


@functools.cache
def setter(dtype: DType) -> Callable[[Array, int, Any], None]:
    """It takes bytes, a position and a number that the type holds, and stores that in one step."""
    if not is_packed(dtype):
        pack, size = struct.Struct(dtype.char).pack_into, dtype.itemsize
        return lambda memory, position, code: pack(memory, position * size, code)  # type: ignore[arg-type]
    bits = bits_of(dtype)
    mask = (1 << bits) - 1

    def put(memory: Array, position: int, code: int) -> None:
        held, shift = memory.data[position * bits >> 3 : (position * bits + bits + 7) >> 3], position * bits & 7
        both = int.from_bytes(held, "little") & ~(mask << shift) | (code & mask) << shift
        held[:] = both.to_bytes(len(held), "little")

    return put
