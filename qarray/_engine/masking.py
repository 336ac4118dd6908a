"""Indexing by a large mask of the array's own shape, on the device: its indices would outweigh the codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _devices
from .._base.checks import Array, Shape
from .._ir.elements import on_host
from .._ir.view import View
from . import conversion, indexing, scans
from .job import Job, plain
from .planning import planned
from .tensor import Tensor


def mask_in(key: Any, shape: Shape) -> Array | None:
    """The mask, if that is all the key holds, and it is large."""
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    is_whole = isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == shape
    return np.asarray(mask) if is_whole and mask.size > _devices.TINY else None


def gather(tensor: Tensor, mask: Array) -> Tensor:
    """What `indexing.gather` gives."""
    if not (count := int(np.count_nonzero(mask))):
        return indexing.gather(tensor, indexing.parse(mask, mask.shape))
    chosen, grid = View.borrow(mask.reshape(-1)), tensor.grid
    grain = 1 << max(count.bit_length() - 5, 5)  # so that a few plans serve for all counts

    def taken(view: View) -> View:
        return planned(_taken, tensor, view.broadcast_to(mask.shape), chosen, count + -count % grain).sliced(
            0, 0, count
        )

    if not tensor.varying:
        return Tensor(taken(tensor.codes), grid.changed(lambda view: view, ()))
    return Tensor(taken(tensor.codes), grid.changed(lambda view: taken(grid.spread(view, mask.shape)), (1,)))


def _taken(array: Tensor, view: View, mask: View, room: int) -> View:
    job = Job.on("gather", [array])
    flat = None if view.blocks else view.try_reshape(mask.shape)
    flat = flat or job.compute(plain(view), on_host(view.dtype)).reshape(mask.shape)
    found = scans.compacted(job, flat, mask, room)
    return job.compute(plain(found), view.dtype) if found.dtype != view.dtype else found


def spread(source: Tensor, mask: Array) -> Tensor:
    """Float32 values in the mask's shape, which where it is true are those of a vector."""
    floats = planned(conversion.dequantized, source)
    found = planned(scans.expanded, Tensor.plain(floats._replace(shape=(), strides=())), View.borrow(mask.reshape(-1)))
    return Tensor.plain(found.reshape(mask.shape))
