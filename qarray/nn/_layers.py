"""The layers that have weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray, delivered, operand
from .._base import checks
from .._base.checks import Ints, Shape
from .._engine import convolution, local, product
from .._engine.job import Job
from .._engine.planning import planned, typed
from .._engine.tensor import Tensor
from .._formats.qtype import QTypeLike
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F32
from .._ir.recording import traceable
from .._ir.view import inverse
from .._ops.arguments import Activation, Padding, Result, Rounding, clamp_of, named
from .._ops.geometry import image_axes, spreading_window, window_on
from .._ops.matmul import Layer, epilogue_of, job_of, matmul


@traceable
def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    qtype: QTypeLike | None = None,
    rounding: Rounding = "half_even",
) -> Result:
    """Computes a fully connected layer: ``matmul(x, w.T)``.

    Parameters
    ----------
    x
        Inputs, with the features last.
    w
        Weights of shape ``(outputs, inputs)``.
    bias
        Real values, one for each output.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Returns
    -------
    QArray or ndarray
        As for `qarray.matmul`.

    Examples
    --------
    >>> qa.nn.linear(np.float32([1, 2]), qa.quantize([[3, 4]]), np.float32([0.5]))
    array([11.5], dtype=float32)
    """
    w = w if isinstance(w, QArray) else checks.real_array("w", w)
    if w.ndim != 2 or np.shape(x)[-1:] != w.shape[1:]:
        raise ValueError(f"w must be (outputs, inputs), with the inputs of x of shape {np.shape(x)}; got {w.shape}")
    return matmul(x, w.T, bias=bias, activation=activation, qtype=qtype, rounding=rounding)


@traceable
def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    activation: Activation | None = None,
    qtype: QTypeLike | None = None,
    rounding: Rounding = "half_even",
    layout: str = "NCHW",
) -> Result:
    """Cross-correlates images with filters.

    Parameters
    ----------
    x
        Images, with four axes.
    w
        Filters of shape ``(O, C / groups, kh, kw)``, in either layout.
    bias
        Real values of shape ``(O,)``.
    stride, dilation
        The step between windows, and between the elements of one: a number or a pair.
    padding
        Real zeros to add: a number, a pair, ``((top, bottom), (left, right))``, ``"same"`` or ``"valid"``.
    groups
        How many separate groups the channels form.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.
    layout
        ``"NCHW"`` or ``"NHWC"``: the order of the axes of the images and of the result.

    Returns
    -------
    QArray or ndarray
        As for `qarray.matmul`.

    Examples
    --------
    >>> x = qa.quantize([[[[1, 2], [3, 4]]]])
    >>> qa.nn.conv2d(x, qa.quantize([[[[1, 10]]]])).codes.tolist()
    [[[[21], [43]]]]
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
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    activation: Activation | None = None,
    qtype: QTypeLike | None = None,
    rounding: Rounding = "half_even",
    layout: str = "NCHW",
) -> Result:
    """Computes the transpose of `conv2d`. It costs what a convolution of the result's size does.

    Parameters
    ----------
    x
        Images, with four axes.
    w
        Filters of shape ``(C, O / groups, kh, kw)``.
    bias
        Real values of shape ``(O,)``.
    stride, dilation
        Those of the convolution that is transposed.
    padding
        What is cut from the result's edges. With ``"same"`` the result is ``stride`` times the images' size.
    output_padding
        What is added at the end of the result's rows and columns.
    groups
        How many separate groups the channels form.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.
    layout
        ``"NCHW"`` or ``"NHWC"``: the order of the axes of the images and of the result.

    Returns
    -------
    QArray or ndarray
        As for `qarray.matmul`.

    Examples
    --------
    >>> x = qa.quantize([[[[1, 2], [3, 4]]]])
    >>> qa.nn.conv_transpose2d(x, qa.quantize([[[[1, 1], [1, 1]]]]), stride=2).shape
    (1, 1, 4, 4)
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
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    activation: Activation | None = None,
    qtype: QTypeLike | None = None,
    rounding: str = "half_even",
) -> Result:
    """Convolves as `conv2d` does, with other weights at each of the ``P`` output positions, counted along rows.

    Parameters
    ----------
    x
        Images in NCHW layout.
    w
        Weights of shape ``(P, O, C, kh, kw)``.
    bias
        Real values of shape ``(P, O)``.
    stride, padding
        As for `conv2d`.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule.

    Returns
    -------
    QArray or ndarray
        As for `qarray.matmul`.

    Examples
    --------
    >>> x = qa.quantize([[[[1, 2], [3, 4]]]])
    >>> w = qa.quantize(np.reshape([1, 1, 1, 10], (4, 1, 1, 1, 1)))
    >>> qa.nn.locally_connected2d(x, w).codes.tolist()
    [[[[1, 2], [3, 40]]]]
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
