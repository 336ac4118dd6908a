"""Moves views from one primitive's elements to another's, through the dense array that the first hands the second."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._base.checks import Shape
from ..view import View, dense_strides, inverse


class _Run(NamedTuple):
    """Axes of the dense array that a view walks as one: their elements, the stride of each, and the view's block."""

    extent: int
    dense: int
    stride: int
    block: int


def dense_order(view: View) -> list[int] | None:
    """Its axes from the outermost, if it has each of the first elements of its buffer once."""
    order = sorted(range(view.ndim), key=lambda axis: -view.strides[axis])
    laid = view.transposed(order)
    is_dense = all(n == 1 or a == b for n, a, b in zip(laid.shape, laid.strides, dense_strides(laid.shape)))
    return order if is_dense and view.start == 0 and view.blocks is None else None


def _runs(view: View, out: View) -> list[_Run]:
    view, runs = view.broadcast_to(out.shape), list[_Run]()
    for axis in sorted((axis for axis, n in enumerate(out.shape) if n > 1), key=lambda axis: -out.strides[axis]):
        stride = view.strides[axis]
        run = _Run(out.shape[axis], out.strides[axis], stride, view.blocks[axis] if view.blocks and stride else 1)
        if runs and runs[-1].block == run.block == 1 and runs[-1].stride == run.stride * run.extent:
            run = run._replace(extent=runs.pop().extent * run.extent)
        runs.append(run)
    return runs


def _digits(position: int, runs: list[_Run]) -> list[int]:
    digits = []
    for run in runs:
        digit, position = divmod(position, run.dense)
        digits.append(digit)
    return digits


def through(view: View, out: View, read: View) -> View | None:
    """`view` broadcasts to the dense `out`. Gives its elements at the places that `read` has, if strides can."""
    runs = _runs(view, out)
    first = _digits(read.start, runs)
    low, high, strides, blocks = first.copy(), first.copy(), [], []
    for n, stride in zip(read.shape, read.strides):
        steps = [step if stride > 0 else -step for step in _digits(abs(stride) if n > 1 else 0, runs)]
        block = 1
        for i, (run, step) in enumerate(zip(runs, steps)):
            if step and run.block > 1:
                if step != 1 or sum(map(abs, steps)) > 1 or first[i] % run.block or high[i] != first[i]:
                    return None
                block = run.block
            (high if step > 0 else low)[i] += (n - 1) * step
        strides.append(sum(step * run.stride for step, run in zip(steps, runs)))
        blocks.append(block)
    if any(a < 0 or b >= run.extent for a, b, run in zip(low, high, runs)):
        return None
    start = view.start + sum(digit // run.block * run.stride for digit, run in zip(first, runs))
    spread = tuple(blocks) if max(blocks, default=1) > 1 else None
    return View(view.buffer, view.dtype, read.shape, tuple(strides), start, spread).distinct()


def finer(shape: Shape, read: View, out: View) -> Shape:
    """`shape`, with each axis split where `read` crosses from one axis of the dense `out` to the next."""
    split = []
    for n, stride in zip(shape, read.broadcast_to(shape).strides):
        for edge in sorted(out.strides, reverse=True) if stride else ():
            inner, rest = divmod(edge, abs(stride))
            if not rest and 1 < inner < n and n % inner == 0:
                split.append(n // inner)
                n = inner
        split.append(n)
    return tuple(split)


def back(view: View, read: View, out: View, shape: Shape) -> View | None:
    """`view` and `read` broadcast to `shape`. If `read` has each element of `out` once, gives `view` in its order."""
    if view.blocks or math.prod(shape) != out.size:
        return None
    theirs, ours = dense_order(read.broadcast_to(shape)), dense_order(out)
    if theirs is None or ours is None:
        return None
    laid = view.broadcast_to(shape).transposed(theirs).try_reshape(out.transposed(ours).shape)
    return laid and laid.transposed(inverse(ours))


def is_same(a: View, b: View, shape: Shape) -> bool:
    """Whether they have the same element at each place of `shape`."""
    a, b = a.broadcast_to(shape), b.broadcast_to(shape)
    strides = all(n == 1 or x == y for n, x, y in zip(shape, a.strides, b.strides))
    return strides and (a.buffer, a.dtype, a.start, a.blocks) == (b.buffer, b.dtype, b.start, b.blocks)
