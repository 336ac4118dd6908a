"""The formats beyond whole bytes and nibbles of integers, and arrays of them whose values are known independently."""

import ml_dtypes
import numpy as np
from truth import F32, untraced

import qarray as qa

FLOATS = ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
IQ4_NL = F32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# Unsorted, uneven, and of other lengths than their storages'.
TABLES = {"uint2": F32([0, -1.5, 2]), "uint4": IQ4_NL, "uint7": np.random.default_rng(0).normal(size=100).astype(F32)}


def entries(storage, table=None):
    """The value of each code at scale 1, or None for integers."""
    if storage in FLOATS:
        return np.arange(1 << int(storage[5]), dtype=np.uint8).view(getattr(ml_dtypes, storage)).astype(F32)
    return qa.QType("nf4").table if storage == "nf4" else table


def drawn(rng, storage, shape, axis=None, block_size=None, *, table=None, offsets=True, intercept=False, **more):
    """A QArray of random finite codes, and its values."""
    levels, layout = entries(storage, table), ()
    if axis is not None:
        axis %= len(shape)
        layout = [-(-n // block_size) if i == axis else n for i, n in enumerate(shape)] if block_size else shape[axis]

    def spread(x):
        if axis is None:
            return x
        if block_size is None:
            return x.reshape(-1, *[1] * (len(shape) - 1 - axis))
        return x.take(np.arange(shape[axis]) // block_size, axis)

    scale = np.asarray(np.ldexp(rng.integers(128, 256, layout), rng.integers(-10, -7, layout)), F32)
    if more.get("scale_dtype") == "float8_e8m0fnu":
        scale = np.asarray(np.ldexp(1.0, np.frexp(scale)[1]), F32)
    if more.get("signed_scale"):
        scale = scale * np.asarray(rng.choice([-1, 1], layout), F32)
    offset, shift = np.zeros(layout, int), np.asarray(rng.integers(-99, 99, layout) / 8 * intercept, F32)
    if levels is None:
        bits = int(storage.partition("int")[2])
        low = -(1 << bits - 1) * (storage[0] == "i")
        codes = rng.integers(low, low + (1 << bits), shape)
        offset = np.asarray(rng.integers(low, low + (1 << bits), layout)) if offsets else offset
        unscaled = (codes - spread(offset)).astype(F32)
    else:
        unscaled = levels[codes := rng.choice(np.flatnonzero(np.isfinite(levels)), shape)]
    more |= {"axis": axis, "block_size": block_size, "table": table, "intercept": shift if intercept else None}
    q = untraced(lambda: qa.QArray(codes, scale, offset, storage=storage, **more))
    return q, unscaled * spread(scale) + spread(shift)
