"""The budget for weights that are kept a second time, in the order in which a kernel reads them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from .buffer import Buffer, moving
from .view import View

# Past about the size of the last cache, the time goes on reading the weights, in whichever order they lie.
BUDGET = 1 << 25
# Packing takes as long as a few products with few rows.
USES = 4
# What a kernel gets in place of a packing. A real one starts with a word that is not zero.
ABSENT = View.of(np.zeros(16, np.int32))

_kept: weakref.WeakSet[Buffer] = weakref.WeakSet()


def kept_bytes() -> int:
    with moving:
        return sum(buffer.nbytes for buffer in _kept)


def found(weights: Buffer, key: Hashable, nbytes: int, pack: Callable[[], Buffer]) -> Buffer:
    """The packing, once those weights have been used again unchanged, and if there is room.

    None is ever put out for another, since a model beyond the budget would then pack every layer in every call. Room
    comes free when weights are written or deleted, which those that wait look for ever more rarely.
    """
    uses = weights.remember((key, "uses"), lambda: [0])
    uses[0] += 1
    if uses[0] < USES or uses[0] & uses[0] - 1 or kept_bytes() + nbytes > BUDGET:
        return ABSENT.buffer
    packed = weights.remember(key, pack, lambda made: made.nbytes)
    with moving:
        _kept.add(packed)
    return packed
