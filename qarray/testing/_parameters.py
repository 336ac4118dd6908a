"""A QType's numbers, one per element."""

from __future__ import annotations

import numpy as np

from .._base.checks import Array, Shape
from .._formats.format import Format
from .._formats.qtype import QType


def per_element(qtype: QType, shape: Shape) -> tuple[Array, ...]:
    """The float32 scale, int64 offset and intercept of every element of an array of `shape`."""
    return tuple(_spread(x, qtype, shape) for x in (qtype.scale, qtype.offset.astype(np.int64), qtype.intercept))


def float_values(storage: Format, codes: Array) -> Array:
    """Of a float storage, which has no parameters."""
    return storage.values(codes, np.ones(()), np.zeros(()))


def _spread(parameter: Array, qtype: QType, shape: Shape) -> Array:
    if qtype.axis is not None:
        axis = qtype.axis % len(shape)
        if qtype.block_size is None:
            parameter = parameter.reshape(-1, *[1] * (len(shape) - 1 - axis))
        else:
            parameter = parameter.take(np.arange(shape[axis]) // qtype.block_size, axis)
    return np.broadcast_to(parameter, shape)
