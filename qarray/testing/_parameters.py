"""A QType's numbers, one per element."""

from __future__ import annotations

import numpy as np

from .._base.checks import Array, Shape
from .._formats.qtype import QType


def per_element(qtype: QType, shape: Shape) -> tuple[Array, Array]:
    """The float32 scale and int64 offset of every element of an array of `shape`."""
    return _spread(qtype.scale, qtype, shape), _spread(qtype.offset.astype(np.int64), qtype, shape)


def intercepts(qtype: QType, shape: Shape) -> Array:
    return _spread(qtype.intercept, qtype, shape)


def _spread(parameter: Array, qtype: QType, shape: Shape) -> Array:
    if qtype.axis is not None:
        axis = qtype.axis % len(shape)
        if qtype.block_size is None:
            parameter = parameter.reshape(-1, *[1] * (len(shape) - 1 - axis))
        else:
            parameter = parameter.take(np.arange(shape[axis]) // qtype.block_size, axis)
    return np.broadcast_to(parameter, shape)
