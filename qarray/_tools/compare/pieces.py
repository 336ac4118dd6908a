"""QArrays and ndarrays alike, read a piece at a time on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import checks, foreign
from ..._base.checks import Array
from ..._ir.view import boxes, inverse
from ..display.reading import box_of

Source = QArray | Array
Box = tuple[range, ...]

_PIECE = 1 << 16


def source(name: str, value: Any) -> Source:
    value = foreign.unlabelled(value)
    return value if isinstance(value, QArray) else checks.real_array(name, checks.filled(value))


def pair(reference: Any, q: Any, where: str = "") -> tuple[Source, Source]:
    left, right = source(f"reference{where}", reference), source(f"q{where}", q)
    if left.shape != right.shape:
        raise ValueError(f"reference{where} has shape {left.shape}, but q{where} has shape {right.shape}")
    return left, right


def pieces(x: Source, within: Box | None = None) -> Iterator[Box]:
    """Small boxes that cover `x`, or a box of it, in the order of its memory."""
    whole = tuple(map(range, x.shape)) if within is None else within
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    if math.prod(map(len, whole)):
        for box in boxes(tuple(len(whole[axis]) for axis in order), _PIECE):
            yield tuple(r[box[i].start : box[i].stop] for r, i in zip(whole, inverse(order)))


def read(x: Source, box: Sequence[range]) -> Array:
    if isinstance(x, QArray):
        return box_of(x._tensor, box).values()
    return np.asarray(x[tuple(slice(r.start, r.stop, r.step) for r in box)])
