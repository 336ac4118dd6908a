"""The arguments that describe images and the windows on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Shape
from .._engine.windows import Pair, Window

# Where each layout keeps the axes N, H, W and C.
_LAYOUTS = {"NCHW": (0, 2, 3, 1), "NHWC": (0, 1, 2, 3)}


def image_axes(shape: Shape, layout: Any = "NCHW") -> Shape:
    axes = _LAYOUTS[checks.one_of("layout", layout, _LAYOUTS)]
    if len(shape) != 4:
        raise ValueError(f"x must have the 4 axes {layout}; got shape {shape}")
    return axes


def pair(name: str, value: Any, least: int) -> Pair:
    first, second = (checks.integer(name, item, least) for item in _two(name, value))
    return first, second


def _two(name: str, value: Any) -> tuple[Any, ...]:
    items = tuple(value) if np.iterable(value) and not isinstance(value, str) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{name} must be one number or a pair; got {value!r}")
    return items


def window_on(
    shape: Shape,
    axes: Shape,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    of: str = "",
    ceil_mode: bool = False,
) -> Window:
    """`of` describes the weights that gave the size, for the error. `ceil_mode` lets a window hang over the edge."""
    image = shape[axes[1]], shape[axes[2]]
    none = ((0, 0), (0, 0))
    window = Window(pair("kernel_size", size, 1), pair("stride", stride, 1), none, pair("dilation", dilation, 1))
    if not isinstance(padding, str):
        rows, columns = (pair("padding", item, 0) for item in _two("padding", padding))
        window = window._replace(padding=(rows, columns))
    elif checks.one_of("padding", padding, ("same", "valid")) == "same":
        totals = [
            max((n - 1) // step * step + reach - n, 0) for n, step, reach in zip(image, window.stride, window.reach)
        ]
        rows, columns = ((total // 2, total - total // 2) for total in totals)
        window = window._replace(padding=(rows, columns))
    if min(window.positions([n + (step - 1) * ceil_mode for n, step in zip(image, window.stride)])) < 1:
        raise ValueError(
            f"the window{of} spans {window.reach}, more than x of shape {shape} has with its padding: "
            f"{window.padded(image)}"
        )
    return window


def spreading_window(
    shape: Shape, axes: Shape, size: Any, stride: Any, padding: Any, more: Any, dilation: Any
) -> Window:
    """For a transposed convolution. Its padding, which may be negative, is that of the images once they are spread."""
    window = Window(
        pair("kernel_size", size, 1), pair("stride", stride, 1), ((0, 0), (0, 0)), pair("dilation", dilation, 1)
    )
    if not isinstance(padding, str):
        cuts = [pair("padding", item, 0) for item in _two("padding", padding)]
    elif checks.one_of("padding", padding, ("same", "valid")) == "same":
        totals = [reach - step for reach, step in zip(window.reach, window.stride)]
        cuts = [(max(total, 0) // 2, total - max(total, 0) // 2) for total in totals]
    else:
        cuts = [(0, 0), (0, 0)]
    margins = []
    for axis, reach, step, cut, extra in zip(
        axes[1:3], window.reach, window.stride, cuts, pair("output_padding", more, 0)
    ):
        if (shape[axis] - 1) * step + reach + extra <= sum(cut):
            raise ValueError(f"padding {padding!r} leaves nothing of the result, for x of shape {shape}")
        margins.append((reach - 1 - cut[0], reach - 1 - cut[1] + extra))
    return window._replace(padding=(margins[0], margins[1]))
