"""Whole NumPy programs, compiled on QArrays, beside the same functions on float32 arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import digits
import numpy as np
from checks import check_floats, require
from rows import QARRAY, Row, Setup, beside
from timing import finished, median_seconds

import qarray as qa

PEER, STEPS = "NumPy float32", 10


def heat(a: Any, b: Any) -> Any:
    """Jacobi's iteration on a plate."""
    for _ in range(STEPS):
        for old, new in ((a, b), (b, a)):
            new[1:-1, 1:-1] = (old[1:-1, 1:-1] + old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) * 0.2
    return a


def waves(ex: Any, ey: Any, hz: Any) -> Any:
    """Maxwell's equations in a plane, by finite differences in time."""
    for _ in range(STEPS):
        ex[:, 1:] += (hz[:, :-1] - hz[:, 1:]) * 0.5
        ey[1:] += (hz[:-1] - hz[1:]) * 0.5
        hz[:-1, :-1] += (ex[:-1, :-1] - ex[:-1, 1:] + ey[:-1, :-1] - ey[1:, :-1]) * 0.7
    return hz


def haversine(north: Any, east: Any, other_north: Any, other_east: Any) -> Any:
    along, across = np.sin((other_north - north) * 0.5), np.sin((other_east - east) * 0.5)
    chord = along * along + np.cos(north) * np.cos(other_north) * across * across
    return 2 * np.arctan2(np.sqrt(chord), np.sqrt(1 - chord))


def softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def measure(setup: Setup) -> Iterator[Row]:
    rng, side, grid = np.random.default_rng(0), setup.size(2000, 40), qa.QType("int16", 2.0**-11)
    for function, target in ((heat, 8), (waves, 8), (haversine, 3), (softmax, 3)):
        arrays = [qa.quantize(rng.random((side, side)), grid) for _ in range(function.__code__.co_argcount)]
        rivals = {
            QARRAY: functools.partial(qa.compile(function, strict=True), *arrays),
            PEER: functools.partial(function, *[q.dequantize() for q in arrays]),
        }
        work = f"{function.__name__}, {side} x {side} int16"
        check_floats(QARRAY, work, np.asarray(rivals[QARRAY]()), rivals[PEER](), 5e-3)
        yield beside(work, PEER, median_seconds(rivals | {QARRAY: finished(rivals[QARRAY])}, setup.budget(2)), target)

    floats, images, _ = digits.trained()
    rivals = {
        QARRAY: functools.partial(qa.compile(digits.forward, strict=True), images, digits.quantized(floats)),
        PEER: functools.partial(digits.forward, images, floats),
    }
    require(QARRAY, "digits", np.mean(rivals[QARRAY]() == rivals[PEER]()) > 0.99, "its classes differ")
    yield beside("digits, 899 images", PEER, median_seconds(rivals, setup.budget(2)), 1.5)
