"""TFLite's products and pools of floats. Terms are added one at a time, as LiteRT's reference kernels add them.

Where only the weights are quantized, the input is quantized as it comes, and the sums are of integers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..._base.checks import Array, Shape
from ..._ir.expr import F32, F64
from ..._ops.geometry import image_axes, window_on
from ..runtimes.method import half_away
from .operands import Operands, merged, of_one_rank


def _added(total: Array, pairs: Iterable[tuple[Array, Array]]) -> Array:
    for a, b in pairs if total.size else ():
        total += a * b
    return total


def _product(a: Array, b: Array) -> Array:
    """float64 holds sums of codes exactly, in any order."""
    if a.dtype == F64:
        return (a @ b.astype(F64)).astype(F32)
    terms = ((a[..., k, None], b[..., None, k, :]) for k in range(a.shape[-1]))
    return _added(np.zeros((a[..., :0] @ b[..., :0, :]).shape, F32), terms)


def _dynamic(x: Array, axes: Shape, is_asymmetric: bool) -> tuple[Array, Array]:
    """Steps of int8, as float64, and a scale for each slice along those axes."""
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    if not is_asymmetric:
        reach = np.where(high > low, np.maximum(high, -low), F32.type(127))
        return half_away(x * (127 / reach)).astype(F64), reach / 127
    scale = np.where(high > low, (high - low) / 255, 1)
    below, above = low * (1 / scale), high * (1 / scale)
    offset = half_away(np.where(128 - below < 127 + above, -128 - below, 127 - above))
    return (np.clip(offset + half_away(x * (1 / scale)), -128, 127) - offset).astype(F64), scale


def _factors(
    given: Operands, x: Array, axes: Shape, outputs: int, is_asymmetric: bool
) -> tuple[Array, Array, Any, Any]:
    """The input and the weights, which are input 1, and then the scales of each."""
    if (grid := given.tensor(1).qtype) is None or grid.storage == "float32":
        return x, given.plain(1, "f"), 1, 1
    if grid.storage not in ("int8", "int4") or np.any(grid.offset) or grid.axis not in (None, outputs):
        raise ValueError(f"beside floats, its weights must be symmetric int8 or int4, scaled along axis {outputs}")
    steps, scale = _dynamic(x, axes, is_asymmetric)
    return steps, given.codes(1), scale, given.scales(1)


def _biased(given: Operands, sums: Array, index: int) -> Array:
    if not given.has(index):
        return sums
    return sums + given.plain(index, "f").reshape(-1, *[1] * (sums.ndim - 2), sums.shape[-1])


def _fully_connected(given: Operands) -> Array:
    rows, first = given.rows(given.plain(0, "f"))
    rows, w, scale, w_scale = _factors(given, rows, (-1,), 0, given.option("asymmetricQuantizeInputs"))
    found = _biased(given, _product(rows, w.swapaxes(1, 2)) * (scale * w_scale), 2)
    return found.reshape(len(found), *first, found.shape[-1])


def _batch_matmul(given: Operands) -> Array:
    a = given.plain(0, "f").swapaxes(-1, -1 - bool(given.option("adjX")))
    outputs = len(given.tensor(1).shape) - 1 - bool(given.option("adjY"))
    a, b, scale, b_scale = _factors(given, a, (-1,), outputs, given.option("asymmetricQuantizeInputs"))
    a, scale, b = of_one_rank(a, np.array(scale, F32, ndmin=1), b.swapaxes(-1, -1 - bool(given.option("adjY"))))
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"its factors have shapes {a.shape[1:]} and {b.shape[1:]}")
    return _product(a, b) * (scale * b_scale)


def _taps(given: Operands, x: Array, size: Shape, fill: float = 0) -> list[Array]:
    """For each place in the window, row by row, the pixels that meet it."""
    geometry, dilation = given.geometry(), given.dilation(size)
    window = window_on(x.shape, image_axes(x.shape, "NHWC"), size, geometry["stride"], geometry["padding"], dilation)
    padded = np.pad(x, [(0, 0), *window.padding, (0, 0)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, window.reach, (1, 2))
    views = views[:, :: window.stride[0], :: window.stride[1], :, :: dilation[0], :: dilation[1]]
    return [views[..., i, j] for i, j in np.ndindex(size if len(x) else (1, 1))]


def _split(x: Array, like: Array) -> Array:
    """The batch is an axis of its own again."""
    return x.reshape(*like.shape[:2], *x.shape[1:])


def _convolution(is_depthwise: bool, given: Operands) -> Array:
    images, grid = given.plain(0, "f"), given.tensor(1).qtype
    is_asymmetric = is_depthwise or (grid is not None and grid.axis is not None)
    x, _, scale, w_scale = _factors(given, merged(images, 4), (1, 2, 3), 3 * is_depthwise, is_asymmetric)
    w = given.constant(1).transpose(3, 1, 2, 0) if is_depthwise else given.constant(1)
    filters, height, width, depth = w.shape
    groups, taps = x.shape[-1] // depth, _taps(given, x, (height, width))
    if x.shape[-1] % depth or filters % groups:
        raise ValueError(f"weights of shape {given.tensor(1).shape} do not fit {x.shape[-1]} channels")
    w = w.reshape(groups, filters // groups, height * width, depth)
    terms = ((tap[..., k::depth, None], w[:, :, i, k]) for i, tap in enumerate(taps) for k in range(depth))
    sums = _added(np.zeros((*taps[0].shape[:3], *w.shape[:2]), x.dtype), terms)
    sums = sums.reshape(*sums.shape[:3], filters).astype(F32)
    scaled = sums * w_scale * scale if is_asymmetric and not is_depthwise else sums * (w_scale * scale)
    return _biased(given, _split(scaled, images), 2)


def _transposed(given: Operands) -> Array:
    """Each result takes the input's pixels in order, and so the window's places backwards. Each term is scaled."""
    images, w, shape = given.plain(2, "f"), given.constant(1), given.result_shape(0)
    x, _, scale, w_scale = _factors(given, merged(images, 4), (1, 2, 3), 0, True)
    (down, across), cuts = given.geometry()["stride"], given.cuts(images, w.shape[1:3])
    if w.shape[3] != x.shape[3]:
        raise ValueError(f"weights of shape {w.shape} do not fit {x.shape[3]} channels")
    sides = [n + before + max(after, 0) for n, (before, after) in zip(shape[1:3], cuts)]
    given.check_size("result", [*sides, len(w)])
    sums = np.zeros((len(x), *sides, len(w)), F32)
    for i, j in reversed(list(np.ndindex(w.shape[1:3]))):
        reached = sums[:, i::down, j::across][:, : x.shape[1], : x.shape[2]]
        _added(reached, ((x[..., k, None].astype(F32) * w[:, i, j, k] * w_scale, scale) for k in range(x.shape[3])))
    return _biased(given, _split(sums[:, cuts[0][0] :, cuts[1][0] :][:, : shape[1], : shape[2]], images), 3)


def _pool(ufunc: np.ufunc, given: Operands) -> Array:
    images, size = given.plain(0, "f"), (given.option("filterHeight"), given.option("filterWidth"))
    x = merged(images, 4)
    found = functools.reduce(ufunc, _taps(given, x, size, 0 if ufunc is np.add else -np.inf))
    return _split(found / sum(_taps(given, np.ones_like(x[:1, ..., :1]), size)) if ufunc is np.add else found, images)


OPERATORS: dict[str, Callable[[Operands], Array]] = {
    "CONV_2D": functools.partial(_convolution, False),
    "DEPTHWISE_CONV_2D": functools.partial(_convolution, True),
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": functools.partial(_pool, np.add),
    "MAX_POOL_2D": functools.partial(_pool, np.maximum),
}
