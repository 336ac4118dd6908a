"""Reshaping, which copies only where it must."""

from __future__ import annotations

from .._base.checks import Shape
from .._ir.view import View
from . import results
from .job import Job, Operand
from .tensor import Tensor


def viewed(x: Operand, shape: Shape) -> Operand | None:
    if isinstance(x, View):
        return x.try_reshape(shape)
    codes, grid = x.codes.try_reshape(shape), x.grid_under(shape)
    return None if codes is None or grid is None else Tensor(codes, grid)


def copied(x: Operand, shape: Shape, job: Job) -> Operand:
    if isinstance(x, View):
        return job.copy(x).reshape(shape)
    if (grid := x.grid_under(shape)) is not None:
        return Tensor(job.copy(x.codes).reshape(shape), grid)
    wide = results.as_int32(job, x)
    return Tensor(wide.codes.reshape(shape), wide.grid)


def reshape(x: Operand, shape: Shape, job: Job) -> Operand:
    return viewed(x, shape) or copied(x, shape, job)
