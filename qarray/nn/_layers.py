"""The layers that have weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QArray, delivered, operand
from .._base import checks
from .._base.checks import Shape
from .._engine import convolution, local, product
from .._engine.job import Job
from .._engine.planning import planned, typed
from .._engine.tensor import Tensor
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F32
from .._ir.recording import traceable
from .._ir.view import inverse
from .._ops.arguments import clamp_of, named
from .._ops.geometry import image_axes, spreading_window, window_on
from .._ops.matmul import Layer, epilogue_of, job_of, matmul


@traceable
def linear(
    x: Any, w: Any, bias: Any = None, *, activation: Any = None, qtype: Any = None, rounding: Any = "half_even"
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
    rounding: Any = "half_even",
    layout: str = "NCHW",
) -> Any:
    """Cross-correlates images with ``w`` of shape ``(O, C / groups, kh, kw)``, in either layout.

    ``padding`` adds real zeros: a number, a pair, ``((top, bottom), (left, right))``, ``"same"`` or ``"valid"``.
    ``bias``, of shape ``(O,)``, and the result follow ``qarray.matmul``.
    """
    operands, geometry = _operands(x, w, bias, rounding), typed(stride, padding, dilation, groups, layout)
    how = (*clamp_of(activation), named(qtype), rounding)
    return delivered(planned(_convolved, "conv2d", *operands, geometry, *how), qtype)


def _operands(x: Any, w: Any, bias: Any, rounding: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """A runtime's 64-bit bias needs float64."""
    dtype = None if runtime_for(rounding) else F32
    return operand("x", x), operand("w", w), None if bias is None else operand("bias", bias, dtype)


def _convolved(op: str, images: Tensor, filters: Tensor, bias: Tensor | None, geometry: Any, *arguments: Any) -> Tensor:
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
    how = epilogue_of(
        [images, filters], None, shape, bias, *arguments, layer=Layer(op, 0, (count, *[1] * (3 - axes[3])), groups)
    )
    job = job_of(op, [images, filters], shape, math.prod(filters.shape[1:]), how)
    return convolution.convolve(job, images, filters, window, groups, axes, how)


@traceable
def conv_transpose2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    activation: Any = None,
    qtype: Any = None,
    rounding: Any = "half_even",
    layout: str = "NCHW",
) -> Any:
    """The transpose of ``conv2d``, for ``w`` of shape ``(C, O / groups, kh, kw)``. The rest follows that function.

    ``padding`` is cut from the result's edges, and ``output_padding`` added at their ends. With ``"same"`` the result
    is ``stride`` times the size of the images.
    """
    geometry = typed(stride, padding, output_padding, dilation, groups, layout)
    how = (*clamp_of(activation), named(qtype), rounding)
    return delivered(planned(_transposed, *_operands(x, w, bias, rounding), geometry, *how), qtype)


def _transposed(images: Tensor, filters: Tensor, bias: Tensor | None, geometry: Any, *arguments: Any) -> Tensor:
    """A convolution of the images, spread out among zeros, with the filters turned about."""
    stride, padding, output_padding, dilation, groups, layout = geometry[0]
    axes, groups = image_axes(images.shape, layout), checks.integer("groups", groups, 1)
    channels, shapes = images.shape[axes[3]], f"x of shape {images.shape} ({layout}) and w of shape {filters.shape}"
    if (
        len(filters.shape) != 4
        or 0 in (*filters.shape, *images.shape[1:])
        or filters.shape[0] != channels
        or channels % groups
    ):
        raise ValueError(f"w must be (C, O / groups, kh, kw), none of them 0, and groups must divide C; got {shapes}")
    window = spreading_window(images.shape, axes, filters.shape[2:], stride, padding, output_padding, dilation)
    job = Job.on("conv_transpose2d", [images, filters])
    images = convolution.spread(job.part("pad"), images.transposed(axes), window).transposed(inverse(axes))
    filters = convolution.turned(job.part("copy"), filters, groups)
    return _convolved("conv_transpose2d", images, filters, bias, typed(1, 0, dilation, groups, layout), *arguments)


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
    return delivered(local.layer(job, images, filters, window, how), qtype)


def _checked_bias(bias: Tensor, shape: Shape, shapes: str) -> Tensor:
    if bias.shape != shape:
        raise ValueError(f"bias must have shape {shape} for {shapes}; got {bias.shape}")
    return bias
