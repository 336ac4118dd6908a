"""`quantize(x, tolerance=...)`: the smallest array that is near enough to `x`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._array import QArray
from .._base.checks import Array

_BITS = (2, 3, 4, 5, 6, 7, 8, 16)
_BLOCKS = (128, 32)


def smallest(x: Array, tolerance: float, quantized: Callable[..., QArray]) -> QArray:
    """No row or column of the result has an RMS error over `tolerance` times its own standard deviation."""
    # A row runs along the last axis, and a column along all others. One of a single value has no deviation.
    lines = [
        axes for axes in ((-1,), tuple(range(x.ndim - 1))) if x.ndim and math.prod(np.take(x.shape, axes).tolist()) > 1
    ]
    allowed = [(axes, tolerance**2 * _mean(np.square(x - _mean(x, axes)), axes)) for axes in lines]

    with np.errstate(invalid="ignore"):
        lost = np.square(x.astype(np.float32) - x)
    allowed = [(axes, np.where(most > 0, most - _mean(lost, axes), 0)) for axes, most in allowed]
    if any((most < 0).any() for _, most in allowed):
        raise ValueError(f"a QArray's values are float32, which cannot hold x within {tolerance}; subtract its mean")
    x = x.astype(np.float32, copy=False)

    def excess(q: QArray) -> float:
        """How many times too large the worst error is."""
        squares = np.square(q.dequantize() - x, dtype=np.float64)
        ratios = [np.where((found := _mean(squares, axes)) > 0, found / most, 0) for axes, most in allowed]
        return math.sqrt(max([np.nanmax(ratio, initial=0) for ratio in ratios or [np.where(squares > 0, np.inf, 0)]]))

    best = quantized("float32")
    with np.errstate(divide="ignore", invalid="ignore"):
        for layout in _layouts(x.shape) if x.size else ():
            # Each bit halves the error, so one try tells which widths are worth trying.
            needed = 8 + np.log2(excess(quantized("int8", **layout)))
            for bits in (bits for bits in _BITS if bits >= min(needed - 1, 16) and x.size * bits < 8 * best.nbytes):
                if (q := quantized(f"int{bits}", **layout)).nbytes >= best.nbytes:
                    break
                if excess(q) <= 1:
                    best = q
                    break
    return best


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    """Of what is not missing."""
    return np.nansum(x, axes, np.float64, keepdims=True) / np.maximum(np.sum(x == x, axes, keepdims=True), 1)


def _layouts(shape: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """The simplest first, since it wins a tie."""
    axes = sorted({0, len(shape) - 1}) if shape else []
    cuts: list[dict[str, Any]] = [{}, *({"axis": axis} for axis in axes if len(shape) > 1)]
    cuts += [{"axis": axis, "block_size": size} for size in _BLOCKS for axis in axes if shape[axis] > size]
    for cut, include_zero in itertools.product(cuts, (True, False)):
        yield cut | {"include_zero": include_zero}
