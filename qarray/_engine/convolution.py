"""Convolution, as a product whose left factor is a view of patches."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._base import checks
from .._base.checks import Shape
from .._formats import floats
from .._formats.table import INT8
from .._ir import expr as e
from .._ir.expr import F32, I32
from .._ir.primitives import FloatProduct, Product
from .._ir.view import View, boxes, inverse
from . import epilogue, moments, results, shaping
from .epilogue import Epilogue
from .grid import Grid
from .job import Formula, Job, Sums, float_type, plain, values
from .product import Terms, expanded, factors, is_exact, unpacked
from .tensor import Tensor
from .windows import Window, patches, patches_within

_FLOAT_TILE = 1 << 15


def convolve(job: Job, x: Tensor, w: Tensor, window: Window, groups: int, nhwc: Shape, how: Epilogue) -> Tensor:
    """`x` and the result have the axes N, H, W, C at `nhwc`. `w` is (O, C / groups, height, width)."""
    x, w, how = factors(x, w, how)
    images = x.transposed(nhwc)
    if not is_exact(x, w) or any(images.varying) or any(w.varying):  # scales along a summed axis
        real = plain(_float_sums(job, images, w, window, groups).transposed(inverse(nhwc)))._replace(order=nhwc)
        is_done = how == Epilogue(target=Grid.unit(floats.plain(real.expr.dtype)), rule=how.rule)
        return Tensor.plain(real.inputs["x"]) if is_done else epilogue.rounded(job.part("epilogue"), real, how)
    images, w = unpacked(job, images).unblocked([0]), unpacked(job, w).unblocked([0])
    x_scale, x_offset = (view and view.reshape((view.size, 1, 1, 1)) for view in images.grid[1:3])
    w_scale, w_offset = (view and view.reshape((1, 1, 1, view.size)) for view in w.grid[1:3])
    assert x_scale is not None and w_scale is not None

    def by_group(view: View) -> View:
        """From (N, H, W, O) to the product's (groups, N, H, W, O / groups)."""
        filters = view.shape[3]
        split = (1, 1) if filters == 1 else (groups, filters // groups)
        return view.reshape((*view.shape[:3], *split)).transposed((3, 0, 1, 2, 4))

    a, border = patches_within(job, images.codes, window, x_offset or View.of(0, images.codes.dtype))
    a = _grouped(a, groups)
    b = w.codes.transposed((0, 2, 3, 1)).reshape((groups, 1, 1, w.shape[0] // groups, *a.shape[4:]))
    product = Product(
        a, b, x_offset and by_group(x_offset), w_offset and by_group(w_offset), depth_axes=3, border=border
    )
    shape = (*a.shape[1:4], w.shape[0])
    sums = Sums(product, lambda view: by_group(view.transposed(nhwc)))
    acc = epilogue.accumulators(sums, tuple(shape[axis] for axis in inverse(nhwc)))._replace(order=nhwc)
    scales = [scale.transposed(inverse(nhwc)) for scale in (x_scale, w_scale)]
    if images.format.is_affine and w.format.is_affine:
        return epilogue.finish(job, acc, (images, w), scales[0], scales[1], how)
    return epilogue.rounded(job, _expanded(job, acc, images, w, scales, window, groups, nhwc), how)


def spread(job: Job, images: Tensor, window: Window) -> Tensor:
    """Images (N, H, W, C) with zeros around their pixels, which lie a stride apart. Negative padding cuts them."""
    images = unpacked(job, results.with_zero(job, images)).unblocked([0])
    grid = images.grid.changed(lambda view: view, images.grid.blocks and (images.grid.blocks[0], 0, 0, 0))
    sides, taken, places = [], [], []
    for n, step, (before, after) in zip(images.shape[1:3], window.stride, window.padding):
        sides.append(before + (n - 1) * step + 1 + after)
        first = max(-(before // step), 0)
        taken.append(range(first, max(min(-((before - sides[-1]) // step), n), first)))
        places.append(range(before + first * step, before + taken[-1].stop * step, step))
    out = results.filled(job, results.destination(job, grid, (images.shape[0], *sides, images.shape[3])))
    if all(taken):
        count, channels = range(images.shape[0]), range(images.shape[3])
        job.store(plain(images.codes.indexed([count, *taken, channels])), out.codes.indexed([count, *places, channels]))
    return out


def turned(job: Job, filters: Tensor, groups: int) -> Tensor:
    """A transposed convolution's (C, O / groups, height, width) as a convolution's."""
    channels, count, *sides = filters.shape
    split = shaping.reshape(filters, (groups, channels // groups, count, *sides), job).transposed((0, 2, 1, 3, 4))
    joined = shaping.reshape(split, (groups * count, channels // groups, *sides), job)
    return joined.indexed([*map(range, joined.shape[:2]), *(range(n - 1, -1, -1) for n in sides)])


def _expanded(
    job: Job, acc: Formula, images: Tensor, w: Tensor, scales: list[View], window: Window, groups: int, nhwc: Shape
) -> Formula:
    """With intercepts and missing codes. Padding has no intercept, so each total is a convolution with ones."""

    def ones(shape: Shape) -> Tensor:
        return Tensor(job.full(shape, View.of(1, INT8.dtype)), Grid.of(INT8, np.ones(())))

    def summed(x: Tensor, filters: Tensor) -> View:
        """With an index for each of the result's channels."""
        how = Epilogue(target=Grid.unit(floats.plain(F32)))
        found = convolve(job.part("sum"), x, filters, window, groups, (0, 1, 2, 3), how).codes
        each = found.indexed([*map(range, found.shape), None]).broadcast_to(
            (*found.shape, w.shape[0] // found.shape[3])
        )
        shape = (*found.shape[:3], w.shape[0])
        return (each.try_reshape(shape) or job.copy(each).reshape(shape)).transposed(inverse(nhwc))

    def with_nan(total: View | None, x: Tensor, count: Callable[[Tensor], View]) -> View | None:
        if x.format.missing is None:
            return total
        marks = plain(x.codes).then(e.equal(plain(x.codes).expr, x.format.missing).to(I32))
        found = plain(count(Tensor(job.compute(marks, INT8.dtype), Grid.of(INT8, np.ones(())))), "count")
        known = plain(total or View.of(0, F32))
        return job.compute(found.then(e.select(found.expr > 0, np.nan, known.expr), known.inputs))

    def of_images(x: Tensor) -> View:
        return summed(x, ones((groups, *w.shape[1:])))

    def of_filters(x: Tensor) -> View:
        return summed(ones((1, *images.shape[1:])), x)

    def of_whole_filters(x: Tensor) -> View:
        return moments.total(job.part("sum"), x, (1, 2, 3)).reshape((1, 1, 1, w.shape[0])).transposed(inverse(nhwc))

    a, b = images.grid.intercept, w.grid.intercept
    x_total, w_total = b and of_images(images.without(True, True)), a and of_filters(w.without(True, True))
    if w.format.missing is not None:  # NaN times the padding is NaN too
        flags = plain(of_whole_filters(w.without(intercept=True)), "flags")
        known = plain(w_total or View.of(0, F32))
        shape = checks.broadcast(flags=flags.shape, known=known.shape)
        w_total = job.compute(flags.then(flags.expr * 0 + known.expr, known.inputs)._replace(shape=shape))
    left = Terms(
        scales[0], a and a.reshape((a.size, 1, 1, 1)).transposed(inverse(nhwc)), with_nan(x_total, images, of_images)
    )
    right = Terms(scales[1], b and b.reshape((1, 1, 1, b.size)).transposed(inverse(nhwc)), w_total)
    return expanded(acc, left, right, of_images(ones((1, *images.shape[1:]))) if a and b else View.of(0, F32))


def _float_sums(job: Job, x: Tensor, w: Tensor, window: Window, groups: int) -> View:
    """`x` and the result are (N, H, W, C). Patches are gathered a tile at a time."""
    dtype = float_type(x, w)
    images, filters = values(x), values(w.transposed((2, 3, 1, 0)))
    a = _grouped(patches(job, job.dense(images.then(images.expr.to(dtype))), window, View.of(0, dtype)), groups)
    depth, width = math.prod(a.shape[4:]), w.shape[0] // groups
    b = plain(job.compute(filters, dtype).reshape((depth, groups, width)).transposed((1, 0, 2)), "b")
    out = job.allocate((*a.shape[1:4], groups, width), dtype)
    most = max(_FLOAT_TILE, (a.spanned_bytes + out.nbytes) // 16) // (groups * depth)
    for box in boxes(a.shape[1:4], max(most, 1)) if out.size else ():
        rows = math.prod(map(len, box))
        tile = job.part("pack_left").copy(a.indexed([range(groups), *box, *map(range, a.shape[4:])]))
        product = FloatProduct(tile.reshape((groups, rows, depth)), b.expr, b.inputs, width)
        sums = job.compute(epilogue.accumulators(Sums(product, lambda view: view), product.shape))
        part = out.indexed([*box, range(groups), range(width)]).transposed((3, 0, 1, 2, 4))
        job.store(plain(sums.reshape(part.shape)), part)
    return out.reshape((*a.shape[1:4], w.shape[0]))


def _grouped(windows: View, groups: int) -> View:
    """(groups, N, rows, columns, window height, window width, C / groups)."""
    return windows.reshape((*windows.shape[:5], groups, windows.shape[5] // groups)).transposed((5, 0, 1, 2, 3, 4, 6))
