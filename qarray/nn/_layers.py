"""The layers that have weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QArray, operand
from .._base import checks
from .._base.checks import Shape
from .._base.recording import traceable
from .._engine import convolution, local, product
from .._engine.job import Job
from .._engine.planning import planned, typed
from .._engine.tensor import Tensor
from .._ir.expr import F32
from .._ir.view import inverse
from .._ops.arguments import clamp_of, delivered, named
from .._ops.geometry import image_axes, window_on
from .._ops.matmul import epilogue_of, matmul


@traceable
def linear(
    x: Any, w: Any, bias: Any = None, *, activation: Any = None, qtype: Any = None, rounding: str = "half_even"
) -> Any:
    """``matmul(x, w.T, ...)``, for ``w`` of shape ``(outputs, inputs)``."""
    w = w if isinstance(w, QArray) else checks.real_array("w", w)
    if w.ndim != 2 or np.shape(x)[-1:] != w.shape[1:]:
        raise ValueError(f"w must be (outputs, inputs), with the inputs of x of shape {np.shape(x)}; got {w.shape}")
    return matmul(x, w.T, bias=bias, activation=activation, qtype=qtype, rounding=rounding)


@traceable
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    qtype: Any = None,
    rounding: str = "half_even",
    layout: str = "NCHW",
) -> Any:
    """Cross-correlates images with ``w`` of shape ``(O, C / groups, kh, kw)``, in either layout.

    ``padding`` adds real zeros: a number, a pair, ``((top, bottom), (left, right))``, ``"same"`` or ``"valid"``.
    ``bias``, of shape ``(O,)``, and the result follow ``qarray.matmul``.
    """
    operands = operand("x", x), operand("w", w), None if bias is None else operand("bias", bias, F32)
    geometry = typed(stride, padding, dilation, groups, layout)
    return delivered(planned(_convolved, *operands, geometry, *clamp_of(activation), named(qtype), rounding), None)


def _convolved(images: Tensor, filters: Tensor, bias: Tensor | None, geometry: Any, *arguments: Any) -> Tensor:
    stride, padding, dilation, groups, layout = geometry[0]
    axes, groups = image_axes(images.shape, layout), checks.integer("groups", groups, 1)
    shapes = f"x of shape {images.shape} ({layout}) and w of shape {filters.shape}"
    if len(filters.shape) != 4 or 0 in filters.shape:
        raise ValueError(f"w must be (O, C / groups, kh, kw), none of them 0; got {shapes}")
    count, channels = filters.shape[0], images.shape[axes[3]]
    if count % groups or channels != filters.shape[1] * groups:
        raise ValueError(f"with groups={groups}, filters must divide evenly and channels must match; got {shapes}")
    window = window_on(images.shape, axes, filters.shape[2:], stride, padding, dilation, f" of w {filters.shape}")
    nhwc = (images.shape[0], *window.positions([images.shape[axis] for axis in axes[1:3]]), count)
    shape = tuple(nhwc[axis] for axis in inverse(axes))
    if bias is not None:
        bias = _checked_bias(bias, (count,), shapes).indexed([range(count), *[None] * (3 - axes[3])])
    how = epilogue_of([images, filters], None, shape, bias, *arguments)
    job = Job.on("conv2d", [images, filters], product.work(shape, math.prod(filters.shape[1:])))
    return convolution.convolve(job, images, filters, window, groups, axes, how)


def locally_connected2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    activation: Any = None,
    qtype: Any = None,
    rounding: str = "half_even",
) -> Any:
    """Like ``conv2d`` on NCHW images, but with other weights at each of the ``P`` output positions.

    ``w`` is ``(P, O, C, kh, kw)`` and ``bias`` is ``(P, O)``; positions count along rows.
    """
    images, filters = operand("x", x, F32), operand("w", w, F32)
    axes = image_axes(images.shape)
    shapes = f"x of shape {images.shape} and w of shape {filters.shape}"
    if len(filters.shape) != 5 or 0 in filters.shape or filters.shape[2] != images.shape[1]:
        raise ValueError(f"w must be (P, O, C, kh, kw), none of them 0, with the channels of x; got {shapes}")
    window = window_on(images.shape, axes, filters.shape[3:], stride, padding, 1, f" of w {filters.shape}")
    height, width = window.positions(images.shape[2:])
    if filters.shape[0] != height * width:
        raise ValueError(f"w needs weights for {height} x {width} = {height * width} positions; got {shapes}")
    shape = (images.shape[0], filters.shape[1], height, width)
    addend = None if bias is None else _checked_bias(operand("bias", bias, F32), filters.shape[:2], shapes)
    how = epilogue_of([images, filters], None, shape, None, *clamp_of(activation), named(qtype), rounding)
    how = how._replace(bias=addend)
    job = Job.on("locally_connected2d", [images, filters], product.work(shape, math.prod(filters.shape[2:])))
    if images.format.is_uniform and filters.format.is_uniform:
        images, filters = product.narrowed(job, images, filters, (), (1,))
    return delivered(local.layer(job, images, filters, window, how), None)


def _checked_bias(bias: Tensor, shape: Shape, shapes: str) -> Tensor:
    if bias.shape != shape:
        raise ValueError(f"bias must have shape {shape} for {shapes}; got {bias.shape}")
    return bias
