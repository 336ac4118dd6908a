"""Sliding windows over images, as views. Images here are always (N, H, W, C), whatever their memory order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._base.checks import Shape
from .._base.view import View
from .job import Job, plain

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
    count, height, width, channels = images.shape
    (top, _), (left, _) = window.padding
    shape = (count, *window.padded((height, width)), channels)
    if shape != images.shape:
        padded = job.part("pad").full(shape, fill, images.dtype)
        job.part("pad").store(plain(images), padded.sliced(1, top, top + height).sliced(2, left, left + width))
        images = padded
    elif channels > 1 and images.strides[3] != 1:
        images = job.part("pad").copy(images)
    n, y, x, c = images.strides
    strides = (n, y * window.stride[0], x * window.stride[1], y * window.dilation[0], x * window.dilation[1], c)
    return images._replace(shape=(count, *window.positions((height, width)), *window.size, channels), strides=strides)
