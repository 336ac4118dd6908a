"""Between ONNX's plain integer arrays and QArrays. Inside a compiled function, neither way copies anything."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._array import QArray, delivered, lifted, wrap
from ..._engine.grid import Grid, resolve
from ..._engine.tensor import Tensor
from ..._formats.qtype import QType
from ..._ir.recording import StandIn, traceable
from ..._ops.creation import dequantize


def gridded(codes: Any, qtype: QType, offset: Any = None) -> Any:
    """`offset` is an int32 scalar that is known only at run time, and takes the place of the type's own."""
    if isinstance(codes, StandIn) or isinstance(offset, StandIn):
        return _gridded(codes, qtype, offset if isinstance(offset, StandIn) or offset is None else np.asarray(offset))
    layout: dict[str, Any] = {"axis": qtype.axis, "block_size": qtype.block_size, "storage": qtype.storage}
    return QArray(codes, qtype.scale, qtype.offset if offset is None else offset, **layout)


@traceable
def _gridded(codes: Any, qtype: QType, offset: Any) -> QArray:
    grid = resolve(qtype, codes.shape)
    assert isinstance(grid, Grid)
    if offset is not None:
        grid = Grid(grid.storage, grid.scale, lifted(offset)._tensor.codes)
    return wrap(Tensor(lifted(codes)._tensor.codes, grid), False)


def codes_of(x: Any) -> Any:
    return _codes_of(x) if isinstance(x, StandIn) else x.codes


@traceable
def _codes_of(x: Any) -> Any:
    return delivered(Tensor.plain(x._tensor.codes))


def floats(x: Any) -> Any:
    """A QArray's values. Anything else is left as it is."""
    return dequantize(x) if isinstance(x, QArray) else x
