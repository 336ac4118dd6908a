"""`topk`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._array import QArray, operand
from .._base import checks
from .._base.checks import Array
from .._engine import ranking
from .._engine.job import Job
from .._ir.expr import F32
from ._normalization import dim_of


class TopK(NamedTuple):
    values: Any
    indices: Array


def topk(
    x: Any, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True, *, axis: int | None = None
) -> TopK:
    """The ``k`` largest values along ``dim`` (or ``axis``; by default the last), exactly, and their int64 indices.

    They always come in order, and equal values in the order of their indices. An ndarray is ranked as float32.
    """
    source = operand("x", x, F32)
    ndim = len(source.shape)
    dim = dim_of(dim, axis, ndim)
    k = checks.integer("k", k, 0, source.shape[dim])
    rows = source.transposed([*range(dim), *range(dim + 1, ndim), dim])
    indices = np.moveaxis(ranking.top(Job.on("topk", [source]), rows, k, bool(largest)), -1, dim)
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[dim] = indices
    return TopK((x if isinstance(x, QArray) else np.asarray(x))[tuple(key)], indices)
