"""Reshaping, which copies only where it must."""

from __future__ import annotations

from .._base.checks import Shape
from . import results
from .job import Job
from .tensor import Tensor


def reshape(tensor: Tensor, shape: Shape, copy: bool | None = None) -> Tensor:
    grid = tensor.grid_under(shape)
    codes = None if copy or grid is None else tensor.codes.reshaped(shape)
    if grid is not None and codes is not None:
        return Tensor(codes, grid)
    if copy is False:
        raise ValueError(f"cannot reshape this array from {tensor.shape} to {shape} without a copy")
    job = Job.on("reshape", [tensor])
    if grid is None:
        wide = results.widened(job, tensor)
        return Tensor(wide.codes.split(shape), wide.grid)
    return Tensor(job.copy(tensor.codes).split(shape), grid)
