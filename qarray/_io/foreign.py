"""Other projects' quantized tensors as QArrays. Their rules for scales are looser than qarray's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._array import QArray
from .._base import checks
from .._base.checks import Array, Shape
from .._formats.table import FORMATS
from .entries import granularity

_WIDER = {"int2": "int4", "uint2": "uint4"}


class Parameters(NamedTuple):
    """As in QType, but a scale may be any float, and an offset any number."""

    scale: Array
    offset: Array
    axis: int | None = None
    block_size: int | None = None

    @staticmethod
    def of(shape: Shape, scale: Array, offset: Array | int, axis: int, block_size: int | None = None) -> Parameters:
        """Checked against the codes' shape. A single scale needs no axis, so a meaningless one is let pass."""
        with np.errstate(over="ignore"):
            scale, offset = scale.astype(np.float32), np.asarray(offset)
        if offset.size not in (1, scale.size):
            raise ValueError(f"it has {scale.size} scales but {offset.size} zero points")
        offset = offset.reshape(() if offset.size == 1 else scale.shape)
        if scale.size == 1 and not block_size:
            return Parameters(scale.reshape(()), offset)
        axis = checks.axis_of(axis, len(shape))
        expected: Shape = (shape[axis],)
        if block_size:
            checks.integer("block_size", block_size, 1)
            expected = tuple(-(-n // block_size) if i == axis else n for i, n in enumerate(shape))
        if scale.shape != expected:
            cut = granularity(axis, block_size or None)
            raise ValueError(f"shape {shape}, quantized {cut}, needs scales of shape {expected}; got {scale.shape}")
        return Parameters(scale, offset, axis, block_size or None)

    @property
    def note(self) -> str:
        return granularity(self.axis, self.block_size)

    def equals(self, other: Parameters) -> bool:
        if self[2:] != other[2:] or not np.array_equal(self.scale, other.scale, equal_nan=True):
            return False
        return bool((self.offset == other.offset).all())

    def spread(self, parameter: Array, shape: Shape) -> Array:
        """Something shaped like the scale, made to broadcast against the codes."""
        if self.axis is None or parameter.ndim == 0:
            return parameter
        if self.block_size is None:
            return parameter.reshape([-1 if i == self.axis else 1 for i in range(len(shape))])
        return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)


def quantized(codes: Array, kind: str, parameters: Parameters) -> QArray | Array:
    """The values `scale * (codes - offset)`: a QArray wherever one holds them exactly, and otherwise float32."""
    scale, offset, axis, block_size = parameters
    storage = FORMATS.get(_WIDER.get(kind, kind))
    storage = storage if storage and storage.is_affine else None
    on_a_grid = storage and ((storage.low <= offset) & (offset <= storage.high) & (offset == np.rint(offset))).all()
    if storage is None or not on_a_grid or not np.isfinite(scale).all():
        with np.errstate(all="ignore"):
            steps = codes.astype(np.float64) - parameters.spread(offset, codes.shape)
            return np.asarray(steps.astype(np.float32) * parameters.spread(scale, codes.shape))
    offset = offset.astype(storage.unpacked)
    if (negative := scale < 0).any():
        # The lowest code has no opposite, so codes and offset are mirrored within the storage's range instead.
        mirror = storage.low + storage.high
        codes = np.where(parameters.spread(negative, codes.shape), mirror - codes, codes)
        offset = np.where(negative, mirror - offset, offset)
    if (zero := scale == 0).any():
        codes = np.where(parameters.spread(zero, codes.shape), parameters.spread(offset, codes.shape), codes)
    scale = np.where(zero, np.float32(1), np.abs(scale))
    return QArray(codes, scale, offset, axis=axis, block_size=block_size, storage=storage.name)
