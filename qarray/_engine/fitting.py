"""The range pass: finds a grid for a formula's values, without leaving the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from .._base.checks import Shape
from .._formats.format import Format
from .._ir import expr as e
from .._ir.expr import F32, Expr
from .._ir.primitives import Fold, Stage
from .._ir.view import View
from .grid import Fit, Grid, parameter_shape
from .job import Formula, Job, plain


def fit(job: Job, formula: Formula, wanted: Fit, strict: bool = False) -> Grid:
    """NaN and infinities are skipped, or with `strict` make the scale infinite for the caller to find."""
    job, storage, blocks = job.part("range"), wanted.storage, wanted.blocks
    job.check_room(formula.shape, storage.dtype)
    grid, outputs = _allocated(job, wanted, parameter_shape(blocks, formula.shape))
    for part, axes, views in _parts(job, formula, blocks, outputs):
        job.fold(part, axes, *_range(part.expr, storage, wanted.symmetric, strict), views)
    return grid


def from_range(job: Job, low: View, high: View, wanted: Fit) -> Grid:
    """The grid for ranges found elsewhere, laid out as its parameters are."""
    exprs = wanted.storage.fitted(e.variable("low", F32), e.variable("high", F32), wanted.symmetric)
    grid, outputs = _allocated(job, wanted, low.shape)
    if low.size:
        job.map("range", Stage(exprs[: len(outputs)], outputs, {"low": low, "high": high}))
    return grid


def _allocated(job: Job, wanted: Fit, layout: Shape) -> tuple[Grid, tuple[View, ...]]:
    """The grid, and those of its parameters that are still to be computed."""
    storage, scale = wanted.storage, job.allocate(layout, F32)
    if not wanted.symmetric:
        offset = job.allocate(layout, storage.unpacked)
        return Grid(storage, scale, offset, wanted.blocks), (scale, offset)
    middle = View.of(storage.middle, storage.unpacked).broadcast_to(layout) if storage.middle else None
    return Grid(storage, scale, middle, wanted.blocks), (scale,)


@functools.cache
def _range(value: Expr, storage: Format, symmetric: bool, strict: bool) -> tuple[tuple[Fold, ...], tuple[Expr, ...]]:
    value = value.to(F32)
    value = e.select(abs(value) < math.inf, value, math.inf if strict else 0)
    folds = (Fold("high", e.at_least, abs(value) if symmetric else value), Fold("low", e.at_most, value))
    high = e.at_least(folds[0].result, 0)
    low = e.constant(0, F32) if symmetric else e.at_most(folds[1].result, 0)
    scale, offset = storage.fitted(low, high, symmetric)
    return (folds[:1], (scale,)) if symmetric else (folds, (scale, offset))


def _parts(
    job: Job, formula: Formula, blocks: Shape, outputs: tuple[View, ...]
) -> Iterator[tuple[Formula, Shape, tuple[View, ...]]]:
    """Reductions that between them give every block's parameters: whole blocks, then a short last one."""
    shape = formula.shape
    if not blocks:
        yield formula, tuple(range(len(shape))), tuple(view.broadcast_to((1,) * len(shape)) for view in outputs)
        return
    shared = [axis for axis, block in enumerate(blocks) if not block]
    block = max(blocks)
    if block == 1:
        yield formula, tuple(shared), outputs
        return
    cut, data = blocks.index(block), job.dense(formula)
    axes = tuple(sorted([cut + 1, *(axis + (axis > cut) for axis in shared)]))
    whole, rest = divmod(shape[cut], block)
    for first, count, size in ((0, whole, block), (whole, int(rest > 0), rest)):
        part = data.sliced(cut, first * block, first * block + count * size)
        views = [view.sliced(cut, first, first + count) for view in outputs]
        yield (
            plain(part.reshape((*shape[:cut], count, size, *shape[cut + 1 :]))),
            axes,
            tuple(view.reshape((*view.shape[: cut + 1], 1, *view.shape[cut + 1 :])) for view in views),
        )
