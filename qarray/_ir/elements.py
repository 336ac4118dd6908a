"""The element types that NumPy has no array of. Each is a structured dtype, so that it equals no other."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.checks import Array

DType = np.dtype[Any]

# Two to a byte, the even element in the low half.
UINT4, INT4 = np.dtype([("uint4", "u1")]), np.dtype([("int4", "i1")])
# Not stored at all: an element is its own position in the buffer.
POSITION = np.dtype([("position", "i8")])


def is_nibble(dtype: DType) -> bool:
    """Whether elements share bytes."""
    return dtype.kind == "V" and dtype.itemsize == 1


def bits_of(dtype: DType) -> int:
    return 4 if is_nibble(dtype) else 8 * dtype.itemsize


def on_host(dtype: DType) -> DType:
    """The type that elements have in an ndarray."""
    return dtype[0] if dtype.kind == "V" else dtype


def bytes_for(count: int, dtype: DType) -> int:
    """Nibbles take whole 32-bit words, which is what a kernel can change atomically."""
    return -(-count // 8) * 4 if is_nibble(dtype) else count * dtype.itemsize


def packed(codes: Array) -> Array:
    flat = np.zeros(2 * bytes_for(codes.size, UINT4), np.uint8)
    flat[: codes.size] = codes.reshape(-1).view(np.uint8)
    return flat[::2] & 15 | flat[1::2] << 4


def unpacked(memory: Array, bits: int, signed: bool = False) -> Array:
    """The codes in the bytes of the last axis, lowest bits first."""
    raised = np.stack([memory << shift for shift in range(8 - bits, -1, -bits)], -1)
    raised = raised.reshape(*memory.shape[:-1], memory.shape[-1] * 8 // bits)
    return raised.view(np.int8 if signed else np.uint8) >> 8 - bits


def get_nibbles(memory: Array, positions: Array, dtype: DType) -> Array:
    raised = memory[positions >> 1] << np.where(positions & 1, np.uint8(0), np.uint8(4))
    return np.asarray(raised.view(on_host(dtype)) >> 4)


def set_nibbles(memory: Array, positions: Array, codes: Array) -> None:
    low = np.broadcast_to(codes, positions.shape).astype(np.uint8) & 15
    for half in (0, 1):
        chosen = positions & 1 == half
        at = positions[chosen] >> 1
        memory[at] = memory[at] & (0xF0 >> 4 * half) | low[chosen] << 4 * half
