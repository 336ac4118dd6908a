"""Pooling: reductions over a view of windows, or over whole axes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import delivered, operand
from .._base import checks
from .._base.checks import Ints, Shape
from .._engine import reductions, results, rules, runtimes
from .._engine.grid import Grid
from .._engine.job import Formula, Job, kept, plain, values
from .._engine.planning import planned, typed
from .._engine.tensor import Tensor
from .._engine.windows import Window, patches
from .._formats.format import RULES, float_rule, rule_among
from .._formats.qtype import QTypeLike
from .._interop.runtimes.method import Pool
from .._interop.runtimes.table import runtime_for
from .._ir import expr as e
from .._ir.expr import F32, I32, I64
from .._ir.recording import traceable
from .._ir.view import View, inverse
from .._ops.arguments import Padding, Result, named, target_of
from .._ops.geometry import image_axes, window_on

_WINDOW_AXES, _SMALL_WINDOW = (3, 4), 9


@traceable
def max_pool2d(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    qtype: QTypeLike | None = None,
    rounding: str = "half_even",
    layout: str = "NCHW",
) -> Result:
    """Takes the greatest value in each window. Without ``qtype`` it is exact, and has the type of ``x``.

    Parameters
    ----------
    x
        Images, with four axes.
    kernel_size, stride
        The window's size, and the step between windows, which by default is that size. Each is a number or a pair.
    padding
        As for `conv2d`. Padding is never the greatest.
    dilation
        The step between a window's elements.
    ceil_mode
        Whether a last window may hang over the edge.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.
    layout
        ``"NCHW"`` or ``"NHWC"``: the order of the axes of the images and of the result.

    Examples
    --------
    >>> x = qa.quantize([[[[1, 2], [3, 4]]]])
    >>> qa.nn.max_pool2d(x, 2).item()
    4.0
    """
    geometry = typed(kernel_size, stride, padding, dilation, ceil_mode, layout)
    return delivered(planned(_max_rounded, operand("x", x), geometry, named(qtype), rounding), qtype)


def _max_rounded(source: Tensor, geometry: Any, qtype: Any, rounding: Any) -> Tensor:
    if (runtime := runtime_for(rounding)) is not None:
        runtimes.check_grids(runtimes.checked(runtime, "max_pool2d", [source], target_of(qtype, None, source.shape)))
        return _max_pooled(source, geometry)
    rule = rule_among(RULES, rounding) if source.format.is_affine else float_rule(rounding)
    pooled = _max_pooled(source, geometry)
    target = target_of(qtype, None, pooled.shape)
    return pooled if target is None else results.requantize(Job.on("requantize", [pooled]), pooled, target, rule)


def _max_pooled(source: Tensor, geometry: Any) -> Tensor:
    kernel_size, stride, padding, dilation, ceil_mode, layout = geometry[0]
    axes = image_axes(source.shape, layout)
    window = _extended(
        source.shape, axes, _window(source.shape, axes, kernel_size, stride, padding, dilation, ceil_mode), ceil_mode
    )
    job = Job.on("max_pool2d", [source])
    images = _one_grid_per_plane(job, source.transposed(axes))
    if images.format.is_affine:
        windows = patches(job, images.codes, window, View.of(images.format.low, images.codes.dtype))
        pooled = Tensor(_greatest(job, windows), images.grid)
    elif not images.format.is_float:
        windows = patches(job, job.dense(values(images)), window, View.of(-np.inf, F32))
        pooled = results.quantize(
            job,
            plain(job.folded(plain(windows), _WINDOW_AXES, e.maximum)),
            _with_window_axes(images.grid),
            overflow="keep",
        )
        pooled = Tensor(pooled.codes, images.grid)
    else:
        lowest = View.of(images.format.nearest_codes(np.array(-np.inf)), images.codes.dtype)
        pooled = reductions.extreme(
            job, Tensor(patches(job, images.codes, window, lowest), images.grid), _WINDOW_AXES, True
        )
    codes = pooled.codes.reshape((*pooled.shape[:3], pooled.shape[5]))
    return Tensor(codes, pooled.grid).transposed(inverse(axes))


def _with_window_axes(grid: Grid) -> Grid:
    if not grid.blocks:
        return grid
    blocks = (*grid.blocks[:3], 0, 0, grid.blocks[3])
    return grid.changed(lambda view: view.reshape((*view.shape[:3], 1, 1, view.shape[3])), blocks)


def _greatest(job: Job, windows: View) -> View:
    """A small window is quicker as one expression than as a reduction."""
    height, width = windows.shape[3:5]
    if height * width > _SMALL_WINDOW:
        return job.folded(plain(windows), _WINDOW_AXES, e.at_least, windows.dtype)
    views = {f"x{i}_{j}": windows.sliced(3, i, i + 1).sliced(4, j, j + 1) for i, j in np.ndindex(height, width)}
    most = functools.reduce(e.at_least, [e.variable(name, windows.dtype) for name in views])
    return job.compute(Formula(most, views, views["x0_0"].shape), windows.dtype)


@traceable
def avg_pool2d(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    qtype: QTypeLike | None = None,
    rounding: str = "half_even",
    layout: str = "NCHW",
) -> Result:
    """Takes the mean of each window, from an exact sum of codes. Without ``qtype`` the result holds floats.

    Parameters
    ----------
    x
        Images, with four axes.
    kernel_size, stride
        The window's size, and the step between windows, which by default is that size. Each is a number or a pair.
    padding
        Real zeros to add: a number, a pair, ``((top, bottom), (left, right))``, ``"same"`` or ``"valid"``.
    ceil_mode
        Whether a last window may hang over the edge.
    count_include_pad
        Whether padding counts in the divisor.
    divisor_override
        A number to divide every sum by.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.
    layout
        ``"NCHW"`` or ``"NHWC"``: the order of the axes of the images and of the result.

    Examples
    --------
    >>> x = qa.quantize([[[[1, 2], [3, 4]]]])
    >>> qa.nn.avg_pool2d(x, 2).item()
    2.5
    """
    geometry = typed(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, layout)
    return delivered(planned(_averaged, operand("x", x), geometry, named(qtype), rounding), qtype)


def _averaged(source: Tensor, geometry: Any, qtype: Any, rounding: Any) -> Tensor:
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, layout = geometry[0]
    axes = image_axes(source.shape, layout)
    given = _window(source.shape, axes, kernel_size, stride, padding, 1, ceil_mode)
    window, image = _extended(source.shape, axes, given, ceil_mode), [source.shape[axis] for axis in axes[1:3]]
    nhwc = (source.shape[0], *window.positions(image), source.shape[axes[3]])
    back = inverse(axes)
    target = target_of(qtype, None, tuple(nhwc[axis] for axis in back))
    divisor = _counts(given, image, nhwc[1:3], count_include_pad)
    if divisor_override is not None:
        divisor = np.array(checks.integer("divisor_override", divisor_override, 1), ndmin=4)

    job = Job.on("avg_pool2d", [source])
    if (runtime := runtime_for(rounding)) is not None:
        call, is_padded = runtimes.checked(runtime, "avg_pool2d", [source], target), given.padded(image) != tuple(image)
        if divisor_override is not None or window != given:
            raise ValueError(f"rounding={runtime!r} is not known for avg_pool2d with divisor_override or ceil_mode")
        grid = source.grid.changed(lambda view: view, ())
        fill = grid.offset or View.of(0, source.codes.dtype)
        each = Tensor(patches(job, source.codes.transposed(axes), window, fill), grid)
        counts = View.of(divisor[..., None, None], I32)
        is_last = axes[3] == 3 or source.codes.shape[axes[3]] == 1 or max(image) == 1
        pool = Pool(bool(count_include_pad and is_padded), window.size == tuple(image) and not is_padded, is_last)
        pooled = runtimes.reduced(call, job, each, _WINDOW_AXES, counts, pool)
        return Tensor(pooled.codes.reshape(nhwc).transposed(back), pooled.grid.changed(lambda view: view, ()))
    rule = float_rule(rounding)
    images = _one_grid_per_plane(job, source.transposed(axes))
    blocks = images.grid.transposed(back).blocks
    if not images.format.is_affine and not images.format.is_float:  # padding may have no code, or some codes no value
        images = Tensor.plain(job.dense(values(images)))
    offset = images.grid.offset or View.of(0, images.codes.dtype)
    windows, grid = patches(job, images.codes, window, offset), images.grid.transposed(back)
    inputs = {"divisor": View.of(divisor, F32).transposed(back), "scale": grid.scale}
    if images.format.is_affine:
        wide = I32 if window.size[0] * window.size[1] << images.format.bits < 2**31 else I64
        zero = offset.reshape((offset.shape[0], 1, 1, 1, 1, offset.shape[3]) if offset.shape else ())
        terms = plain(windows).then(e.variable("x", I32).to(wide) - e.variable("zero", I32).to(wide), {"zero": zero})
    else:
        terms = values(Tensor(windows, images.grid))
    sums = plain(job.folded(terms, _WINDOW_AXES, e.add).reshape(nhwc).transposed(back))._replace(order=axes)
    total = sums.expr.to(F32) * e.variable("scale", F32) if images.format.is_affine else sums.expr
    real = sums.then(total / e.variable("divisor", F32).to(total.dtype), inputs)
    return rules.finished(job, real, source, target, blocks, rule)


@traceable
def mean(
    x: ArrayLike,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    axis: Ints | None = None,
    keepdims: bool = False,
    qtype: QTypeLike | None = None,
    rounding: str = "half_even",
) -> Result:
    """Takes the mean as a layer does: a QArray gives a QArray, where ``np.mean`` gives an ndarray.

    Parameters
    ----------
    x
        The input.
    dim, axis
        Two names for the axis or axes to average over. By default all are.
    keepdim, keepdims
        Two names for whether those axes stay, with a length of 1.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.mean(qa.quantize([[1, 2], [3, 4]]), 1)
    QArray([1.5, 3.5], storage='float32')
    """
    source = operand("x", x)
    if dim is not None and axis is not None:
        raise TypeError("dim and axis are the same thing; give one of them")
    given = axis if dim is None else dim
    listed = range(len(source.shape)) if given is None else given if np.iterable(given) else [given]
    axes = tuple(sorted({checks.axis_of(item, len(source.shape), "dim") for item in listed}))
    if any(source.shape[axis] == 0 for axis in axes):
        raise ValueError(f"x of shape {source.shape} has nothing to average over axes {axes}")
    return delivered(planned(_mean, source, axes, bool(keepdim or keepdims), named(qtype), rounding), qtype)


def _mean(source: Tensor, axes: Shape, keeps: bool, qtype: Any, rounding: Any) -> Tensor:
    shape = tuple(n for axis, n in enumerate(kept(source.shape, axes)) if keeps or axis not in axes)
    job, target = Job.on("mean", [source]), target_of(qtype, None, shape)
    if (runtime := runtime_for(rounding)) is not None:
        call = runtimes.checked(runtime, "mean", [source], target)
        found = runtimes.reduced(call, job, source, axes, None, reductions.count(source, axes))
        return Tensor(found.codes.reshape(shape), found.grid)
    rule = float_rule(rounding)
    return rules.finished(
        job, plain(reductions.mean(job, results.unrounded(source), axes).reshape(shape)), source, target, (), rule
    )


def _window(shape: Shape, axes: Shape, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Window:
    window = window_on(
        shape, axes, size, size if stride is None else stride, padding, dilation, ceil_mode=bool(ceil_mode)
    )
    if any(max(pad) > reach // 2 for pad, reach in zip(window.padding, window.reach)) or 0 in shape[1:]:
        raise ValueError(f"padding {padding} must be at most half the window {window.reach}, on x of shape {shape}")
    return window


def _extended(shape: Shape, axes: Shape, window: Window, ceil_mode: bool) -> Window:
    """With `ceil_mode`, a last window may hang over the edge if it starts before the trailing padding."""
    padding = []
    for axis, (before, after), reach, step in zip(axes[1:3], window.padding, window.reach, window.stride):
        spare = shape[axis] + before + after - reach
        more = -spare % step if ceil_mode else 0
        padding.append((before, after + (more if spare + more < shape[axis] + before else 0)))
    return window._replace(padding=(padding[0], padding[1]))


def _counts(window: Window, image: list[int], positions: Shape, with_padding: bool) -> checks.Array:
    """The number of elements in each window, as (1, rows, columns, 1)."""
    sides = []
    for n, count, size, step, (before, after) in zip(image, positions, window.size, window.stride, window.padding):
        starts = np.arange(count) * step - before
        low, high = (-before, n + after) if with_padding else (0, n)
        sides.append(np.minimum(starts + size, high) - np.maximum(starts, low))
    return np.outer(*sides)[None, :, :, None]


def _one_grid_per_plane(job: Job, images: Tensor) -> Tensor:
    if {1, 2} & set(images.varying):
        return results.as_floats(job, images)
    images = images.unblocked([0, 3])
    blocks = images.grid.blocks and (images.grid.blocks[0], 0, 0, images.grid.blocks[3])
    return Tensor(images.codes, images.grid.changed(lambda view: view, blocks))
