"""Indexing by a large mask of the array's own shape, piece by piece: its indices would outweigh the codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._ir.elements import on_host
from .._ir.view import View, boxes
from . import indexing
from .job import Job, plain
from .tensor import Tensor

_PIECE = 1 << 18


def mask_in(key: Any, shape: Shape) -> Array | None:
    """The mask, if that is all the key holds, and it takes more than one piece."""
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    is_whole = isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == shape
    return np.asarray(mask) if is_whole and mask.size > _PIECE else None


def gather(tensor: Tensor, mask: Array) -> Tensor:
    """What `indexing.gather` gives."""
    job, grid, count = Job.on("gather", [tensor]), tensor.grid, int(np.count_nonzero(mask))
    if not count:
        return indexing.gather(tensor, indexing.parse(mask, mask.shape))
    if not grid.blocks and mask.flags.c_contiguous and (flat := tensor.codes.try_reshape((mask.size,))):
        tensor, mask = Tensor(flat, grid), mask.reshape(-1)  # NumPy finds one index many times faster than several
    codes, done = job.allocate((count,), tensor.codes.dtype), 0
    varying = list(grid.parameters.values()) if tensor.varying else []
    parameters = [np.empty(count, on_host(view.dtype)) for view in varying]
    for box in boxes(mask.shape, _PIECE):
        part = mask[tuple(slice(span.start, span.stop) for span in box)]
        if not part.any():
            continue
        piece = indexing.gather(tensor.indexed(box), indexing.parse(part, part.shape))
        start, done = done, done + piece.shape[0]
        job.store(plain(piece.codes), codes.sliced(0, start, done))
        for whole, view in zip(parameters, piece.grid.parameters.values()):
            whole[start:done] = view.read()
    if parameters:
        return Tensor(codes, grid.changed(lambda view: View.of(parameters.pop(0), view.dtype), (1,)))
    return Tensor(codes, piece.grid)
