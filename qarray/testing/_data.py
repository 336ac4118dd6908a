"""Dense data that shrinks.

Drawing each element is too slow for a large array, and a constant fill hides indexing errors. So an array is a window
on an endless table of noise, and only the window, the table's seed and a texture are drawn. An element depends on its
place in the table alone: when Hypothesis narrows the window from either end, the elements that fail stay as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st

from .._base.checks import Array, Shape
from .._formats.format import Format
from .._formats.qtype import QType
from ._parameters import float_values, per_element

T = TypeVar("T")
Window = Sequence[range]

# Every small size, then both sides of the usual tile and vector widths.
_SIZES = sorted({*range(1, 10), *(n + d for n in (16, 24, 32, 48, 64, 96, 128, 256, 1024, 4096) for d in (-1, 0, 1))})
FLOAT_REACH = 128  # so that a float16 holds the product of two values
_SEEDS = st.integers(0, 2**16 - 1)


def pick(draw: st.DrawFn, *choices: T) -> T:
    """Shrinks towards the first. Repeating a choice makes it more likely."""
    # Hypothesis prefers fewer draws to smaller ones. Skipping this one would make it grow sides until no room is left.
    choices = choices * 2 if len(choices) == 1 else choices
    return choices[draw(_indices(len(choices)))]


@functools.cache
def _indices(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


def side(draw: st.DrawFn, most: int, least: int = 1) -> range:
    """One side of a window, of `least` to `most` elements."""
    length = pick(draw, least, *(n for n in _SIZES if least < n <= most))
    # These seldom cut anything. Shrinking lowers one to drop the end, and the other to drop the start.
    stop, count = (min(draw(_cuts(least)), length) for _ in range(2))
    return range(max(stop - count, 0), stop)


@functools.cache
def _cuts(least: int) -> st.SearchStrategy[int]:
    return st.integers(least, 2**16)


def shape_of(window: Window) -> Shape:
    return tuple(map(len, window))


def noise(draw: st.DrawFn, window: Window) -> Array:
    """63 random bits for each element."""
    bits = np.full(1, draw(_SEEDS), np.uint64)
    for places in window:
        bits = _mixed(bits)[..., None] + np.arange(places.start, places.stop).astype(np.uint64)
    return (_mixed(bits) >> 1).astype(np.int64).reshape(shape_of(window))


def _mixed(bits: Array) -> Array:
    """The SplitMix64 hash. It is here, not NumPy's, so that no release of NumPy changes a stored example."""
    bits = bits + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def scattered(draw: st.DrawFn, numbers: Sequence[Any], window: Window) -> Array:
    return np.asarray(numbers)[noise(draw, window) % len(numbers)]


def codes(draw: st.DrawFn, window: Window, qtype: QType, low: int, high: int) -> Array:
    """int64 codes in `low..high`."""
    texture = pick(draw, *["uniform"] * 9, *["small"] * 3, *["ends"] * 2, "low", "high")
    # Mostly every bit is kept. Fewer are for shrinking, towards code 0.
    width = qtype._storage.bits
    dropped = pick(draw, width - 2, width // 2, *[0] * 22)
    bits = noise(draw, window)
    chance, bits = bits & 15, bits >> 4
    if texture == "uniform":
        found = np.where(chance == 0, low, np.where(chance == 1, high, low + bits % (high - low + 1)))
    elif texture == "small":
        # Few steps from zero, so that results do not all saturate. Each magnitude is as likely as the next.
        reach = 1 << (bits % width)
        found = per_element(qtype, shape_of(window))[1] + (bits >> 5) % (2 * reach + 1) - reach
    else:
        found = np.where(chance < {"low": 0, "ends": 8, "high": 16}[texture], high, low)
    return np.asarray(np.clip(np.sign(found) * (np.abs(found) >> dropped), low, high))


def floats(draw: st.DrawFn, window: Window, storage: Format, low: float, high: float) -> Array:
    """The codes of values in `low..high`: zeros, small whole numbers, and numbers of many sizes that use every bit."""
    first, last = (_rank_from(storage, end, side) for end, side in ((low, 1), (high, -1)))
    bits = noise(draw, window)
    digits, size, kind = (
        (bits >> 8 & (1 << 25) - 1) - 2.0**24,
        bits >> 3 & 15,
        np.minimum(bits & 7, pick(draw, 0, 1, *[7] * 9)),
    )
    real = np.where(kind == 0, 0, np.where(kind == 1, digits // 2**21, digits * 2.0 ** (size - 32.0)))
    real = np.where((low <= real) & (real <= high), real, low + (high - low) * (digits / 2**25 + 0.5))
    return storage.codes_of(np.clip(storage.ranks(storage.nearest_codes(real)), first, last))


def _rank_from(storage: Format, end: float, side: int) -> int:
    """Of the finite value nearest to `end` on that side of it."""
    code = storage.nearest_codes(np.array(end))
    rank = int(storage.ranks(code)) + side * int((float(float_values(storage, code)) - end) * side < 0)
    return min(max(rank, storage.low), storage.high)


def _between_floats(draw: st.DrawFn, window: Window, storage: Format) -> Array:
    """Values of the storage, the ties between them, and a hair to either side of those."""
    rank, which = storage.ranks(floats(draw, window, storage, -FLOAT_REACH, FLOAT_REACH)), noise(draw, window) & 3
    value, neighbour = (float_values(storage, storage.codes_of(r)).astype(np.float64) for r in (rank, rank + 1))
    tie = ((value + neighbour) / 2).astype(np.float32)
    return np.choose(which, [value, tie, np.nextafter(tie, tie + 1), np.nextafter(tie, tie - 1)]).astype(np.float32)


def reals(draw: st.DrawFn, window: Window, qtype: QType) -> Array:
    """Finite float32 values on the grid, at its ties, a hair from its ties, in between, and past its ends."""
    kind, (scale, offset, intercept) = qtype._storage.base, per_element(qtype, shape_of(window))
    if kind.is_float:
        return _between_floats(draw, window, kind)
    levels = getattr(kind, "levels", None)
    steps = codes(draw, window, qtype, kind.low, kind.high if levels is None else len(levels) - 1) - offset
    kinds = pick(draw, 1, 2, 4, 6, 7, 8, 8, 8, 8, 8, 8, 8)  # how many of the eight below are in use
    bits = noise(draw, window)
    which, bits = np.minimum(bits & 7, kinds - 1), bits >> 3
    half, between, far = (bits & 1) - 0.5, (bits >> 1) % 1024 / 1024 - 0.5, 2.0 ** ((bits >> 1) % 40)
    steps = steps + np.choose(which, [0, half, half, half, half, half, between, 2 * half * far])
    if levels is not None:
        beyond = np.minimum(steps, 0) + np.maximum(steps - len(levels) + 1, 0)
        steps = np.interp(steps, np.arange(len(levels)), levels) + beyond * kind.last_step * abs(levels).max()
    largest = np.finfo(np.float32).max
    with np.errstate(over="ignore", under="ignore"):
        x = np.clip(steps * scale.astype(np.float64) + intercept, -largest, largest).astype(np.float32)
        nudged = np.nextafter(x, np.where(which == 4, -largest, largest))
    return np.where((which == 4) | (which == 5), nudged, x)
