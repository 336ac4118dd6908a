"""Reshaping, which copies only where it must."""

from __future__ import annotations

from .._base.checks import Shape
from .._base.view import View
from . import results
from .job import Job, Operand
from .tensor import Tensor


def viewed(x: Operand, shape: Shape) -> Operand | None:
    if isinstance(x, View):
        return x.reshaped(shape)
    codes, grid = x.codes.reshaped(shape), x.grid_under(shape)
    return None if codes is None or grid is None else Tensor(codes, grid)


def copied(x: Operand, shape: Shape, job: Job) -> Operand:
    if isinstance(x, View):
        return job.copy(x).split(shape)
    if (grid := x.grid_under(shape)) is not None:
        return Tensor(job.copy(x.codes).split(shape), grid)
    wide = results.widened(job, x)
    return Tensor(wide.codes.split(shape), wide.grid)


def reshape(x: Operand, shape: Shape, job: Job) -> Operand:
    return viewed(x, shape) or copied(x, shape, job)
