"""Reshaping, which copies only where it must."""

from __future__ import annotations

from .._base.checks import Shape
from . import results
from .job import Job
from .tensor import Tensor


def viewed(x: Tensor, shape: Shape) -> Tensor | None:
    codes, grid = x.codes.try_reshape(shape), x.grid_under(shape)
    return None if codes is None or grid is None else Tensor(codes, grid)


def copied(x: Tensor, shape: Shape, job: Job) -> Tensor:
    if (grid := x.grid_under(shape)) is not None:
        return Tensor(job.copy(x.codes).reshape(shape), grid)
    wide = results.as_floats(job, x)
    return Tensor(wide.codes.reshape(shape), wide.grid)


def reshape(x: Tensor, shape: Shape, job: Job) -> Tensor:
    return viewed(x, shape) or copied(x, shape, job)
