"""The range pass: finds a grid for a formula's values, without leaving the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from .._base.checks import Shape
from .._formats import scales
from .._formats.format import Format
from .._ir import expr as e
from .._ir.expr import F32, Expr
from .._ir.primitives import Elementwise, Fold
from .._ir.view import View
from .grid import Fit, Grid, parameter_shape
from .job import Formula, Job, plain


def fit(job: Job, formula: Formula, wanted: Fit, strict: bool = False) -> Grid:
    """NaN and infinities are skipped. With `strict`, any that the format cannot hold make the scale infinite."""
    job, storage, blocks = job.part("range"), wanted.storage, wanted.blocks
    job.check_room(formula.shape, storage.dtype)
    grid, outputs = allocated(job, wanted, parameter_shape(blocks, formula.shape))
    for part, axes, views in parts(job, formula, blocks, outputs):
        folds, low, high = _range(part.expr, storage, wanted.symmetric, strict)
        job.fold(part, axes, folds, fitted(wanted._replace(blocks=()), low, high, strict), views)
    return grid


def ranges(job: Job, formula: Formula, storage: Format, blocks: Shape) -> tuple[View, View]:
    """The range that each part's grid must cover."""
    job, layout = job.part("range"), parameter_shape(blocks, formula.shape)
    outputs = job.allocate(layout, F32), job.allocate(layout, F32)
    for part, axes, views in parts(job, formula, blocks, outputs):
        folds, *ends = _range(part.expr, storage, False, False)
        job.fold(part, axes, folds, tuple(ends), views)
    return outputs


def from_range(job: Job, low: View, high: View, wanted: Fit) -> Grid:
    """The grid for ranges found elsewhere, laid out as its parameters are."""
    exprs = fitted(wanted._replace(blocks=()), e.variable("low", F32), e.variable("high", F32), True)
    grid, outputs = allocated(job, wanted, low.shape)
    if low.size:
        job.map("range", Elementwise(exprs, outputs, {"low": low, "high": high}))
    return grid


def blank(wanted: Fit, shape: Shape) -> Grid:
    """What zeros of that shape are fitted to."""
    storage, layout = wanted.storage, parameter_shape(wanted.blocks, shape)
    code = storage.anchor if storage.has_intercept else storage.middle if wanted.symmetric else storage.span[0]
    offset = View.of(code, storage.unpacked) if code or not (wanted.symmetric or storage.has_intercept) else None
    grid = Grid(
        storage,
        View.of(int(not storage.lacks_zero), wanted.scales),
        offset,
        wanted.blocks,
        View.of(0, F32) if storage.has_intercept else None,
    )
    return grid.changed(lambda view: view.broadcast_to(layout), wanted.blocks)


def like(grid: Grid) -> Fit:
    """For other values, in the format and layout of that grid."""
    return Fit(grid.storage, grid.offset is None and not grid.storage.has_intercept, grid.blocks, grid.scale.dtype)


def allocated(job: Job, wanted: Fit, layout: Shape) -> tuple[Grid, tuple[View, ...]]:
    """The grid, and those of its parameters that are still to be computed."""
    storage, scale = wanted.storage, job.allocate(layout, wanted.scales)
    if not wanted.symmetric and not storage.has_intercept:
        offset = job.allocate(layout, storage.unpacked)
        return Grid(storage, scale, offset, wanted.blocks), (scale, offset)
    code = storage.anchor if storage.has_intercept else storage.middle
    fixed = View.of(code, storage.unpacked).broadcast_to(layout) if code else None
    intercept = job.allocate(layout, wanted.scales if wanted.scheme else F32) if storage.has_intercept else None
    return Grid(storage, scale, fixed, wanted.blocks, intercept), (scale, intercept) if intercept else (scale,)


@functools.cache
def fitted(wanted: Fit, low: Expr, high: Expr, strict: bool) -> tuple[Expr, ...]:
    """A narrow scale is rounded up, so that it clips nothing. Unless it is `strict`, it stops at the type's largest."""
    scale, *rest = wanted.storage.fitted(low, high, wanted.symmetric)[: 1 if wanted.symmetric else 2]
    if wanted.scales == F32:
        return scale, *rest
    scale, largest = scales.rounded(scale, wanted.scales, up=True), scales.LARGEST[wanted.scales]
    if wanted.scheme and rest:
        scale = e.select(abs(rest[0]) > largest, math.inf, scale)
        rest = [scales.rounded(e.clamp(rest[0], -largest, largest), wanted.scales) + 0]
    return scale if strict else e.at_most(scale, largest), *rest


@functools.cache
def _range(value: Expr, storage: Format, symmetric: bool, strict: bool) -> tuple[tuple[Fold, ...], Expr, Expr]:
    """The folds, and the ends of the range in terms of them."""
    value, symmetric = value.to(F32), symmetric and (storage.is_uniform or storage.is_mirrored)
    is_finite, is_flagged = abs(value) < math.inf, e.equal(abs(value), math.inf) if storage.keeps_nan else None
    if storage.has_intercept:
        wild = e.constant(math.inf if strict else -math.inf, F32)
        wild = wild if is_flagged is None or not strict else e.select(is_flagged, wild, -math.inf)
        top = Fold("high", e.at_least, e.select(is_finite, value, wild))
        bottom = Fold("low", e.at_most, e.select(is_finite, value, math.inf))
        has_any, has_finite = top.result > -math.inf, bottom.result < math.inf
        return (top, bottom), e.select(has_finite, bottom.result, 0), e.select(has_any, top.result, 0)
    wild = e.constant(math.inf if strict else 0, F32)
    value = e.select(is_finite, value, wild if is_flagged is None or not strict else e.select(is_flagged, wild, 0))
    folds = (Fold("high", e.at_least, abs(value) if symmetric else value), Fold("low", e.at_most, value))
    high = e.at_least(folds[0].result, 0)
    return (folds[:1], e.constant(0, F32), high) if symmetric else (folds, e.at_most(folds[1].result, 0), high)


def parts(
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
