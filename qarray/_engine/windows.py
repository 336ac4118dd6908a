"""Sliding windows over images, as views. Images here are always (N, H, W, C), whatever their memory order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._base.checks import Shape
from .._ir.primitives import Border
from .._ir.view import View, dense_strides
from .job import Job

Pair = tuple[int, int]


class Window(NamedTuple):
    """Each field is for the height, then the width. `padding` is (before, after) for each."""

    size: Pair
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair

    @property
    def reach(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilation))

    def padded(self, image: Sequence[int]) -> Shape:
        return tuple(n + sum(pad) for n, pad in zip(image, self.padding))

    def positions(self, image: Sequence[int]) -> Shape:
        return tuple((n - reach) // step + 1 for n, reach, step in zip(self.padded(image), self.reach, self.stride))


def patches(job: Job, images: View, window: Window, fill: View) -> View:
    """(N, rows, columns, window height, window width, C), on a copy with channels side by side if need be.

    `fill`, which broadcasts to (N, 1, 1, C), is what lies outside the images.
    """
    view, border = patches_within(job, images, window, fill)
    return view if border is None else view._replace(buffer=border.padded(job).buffer)


def patches_within(job: Job, images: View, window: Window, fill: View) -> tuple[View, Border | None]:
    """`patches`, but with the padding still to be done, as a `Product` takes them."""
    count, height, width, channels = images.shape
    border = Border(images, fill, *zip(*window.padding))
    pads = border.shape != images.shape
    if pads:
        images = View(images.buffer, images.dtype, border.shape, dense_strides(border.shape))
    elif channels > 1 and images.strides[3] != 1:
        images = job.part("pad").copy(images)
    n, y, x, c = images.strides
    strides = (n, y * window.stride[0], x * window.stride[1], y * window.dilation[0], x * window.dilation[1], c)
    shape = (count, *window.positions((height, width)), *window.size, channels)
    return images._replace(shape=shape, strides=strides), border if pads else None
