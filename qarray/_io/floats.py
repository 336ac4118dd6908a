"""The float types that NumPy lacks. float32 holds all their values exactly."""

from __future__ import annotations

import numpy as np

from .._base.checks import Array
from .._ir.elements import DType

# The integer type that holds each one's bits.
BITS: dict[str, DType] = {"bfloat16": np.dtype("<u2"), "float8_e4m3fn": np.dtype("u1"), "float8_e5m2": np.dtype("u1")}


def to_float32(bits: Array, name: str) -> Array:
    if name == "bfloat16":
        upper = bits.astype(np.uint32)
        upper <<= 16
        return upper.view(np.float32)
    byte = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":
        table = (byte << 8).view(np.float16).astype(np.float32)
    else:
        # Laid in a float16, whose exponent's bias is 8 more. There are no infinities, and one NaN of each sign.
        table = ((byte & 128) << 8 | (byte & 127) << 7).view(np.float16).astype(np.float32) * 256
        table[[127, 255]] = np.nan
    return np.asarray(table[bits])
