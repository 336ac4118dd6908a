"""Other projects' quantized tensors as QArrays. Their rules for scales are looser than qarray's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base import checks
from ..._base.checks import Array, Shape
from ..._formats import scales
from ..._formats.format import Format
from ..._formats.table import FORMATS
from ..._ir.expr import F32, DType
from .entries import granularity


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


def from_numbers(numbers: Array, kind: str, parameters: Parameters) -> QArray | Array:
    """For codes that have been read as the numbers that they are."""
    if kind == "int64":
        if numbers.size and not -(2**31) <= numbers.min() <= numbers.max() < 2**31:
            return _values(numbers, parameters, np.float64)
        kind = "int32"
    if (storage := FORMATS.get(kind)) is None or storage.is_float:
        return _values(numbers, parameters)
    codes = numbers if storage.is_uniform else numbers.astype(storage.file_dtype).view(np.uint8)
    return quantized(codes, storage, parameters)


def quantized(
    codes: Array, storage: Format, parameters: Parameters, scale_type: DType = F32, intercept: Array | None = None
) -> QArray | Array:
    """A QArray wherever one holds the values exactly, and otherwise float32."""
    scale, offset, axis, block_size = parameters
    low, high = (storage.low, storage.high) if storage.is_uniform else (0, 0)
    if not (((low <= offset) & (offset <= high) & (offset == np.rint(offset))).all() and np.isfinite(scale).all()):
        numbers = codes if storage.is_uniform else storage.values(codes, np.ones((), F32), np.zeros(()))
        values = _values(numbers, parameters)
        return values if intercept is None else values + parameters.spread(intercept, codes.shape)
    offset = offset.astype(storage.unpacked)
    if (zero := scale == 0).any() and not storage.lacks_zero:
        is_void = parameters.spread(zero, codes.shape)
        if storage.keeps_nan:
            is_void = is_void & np.isfinite(storage.values(codes, np.ones((), F32), np.zeros(())))
        zeros = parameters.spread(offset, codes.shape) if storage.is_uniform else storage.nearest_codes(np.zeros(()))
        codes, scale = np.where(is_void, zeros, codes), np.where(zero, F32.type(1), scale)
    return QArray(
        codes,
        scale,
        offset,
        axis=axis,
        block_size=block_size,
        storage=storage.name,
        table=storage.table,
        intercept=intercept,
        include_zero=None if intercept is None else False,
        scale_dtype=scales.NAMES[scale_type],
        signed_scale=bool((scale < 0).any()),
    )


@np.errstate(all="ignore")
def _values(numbers: Array, parameters: Parameters, dtype: Any = np.float32) -> Array:
    steps = numbers.astype(np.float64) - parameters.spread(parameters.offset, numbers.shape)
    return np.asarray(steps.astype(dtype) * parameters.spread(parameters.scale, numbers.shape))
