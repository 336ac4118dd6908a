"""The work of `fitted`, with no type named for the results."""

from __future__ import annotations

from . import fitted
from .cases import Case, Dice

TITLE, PEER, TARGETS = "defaults, reductions, rows", fitted.PEER, (1.5, 0.8)


def draw(dice: Dice) -> Case:
    return fitted.draw(dice, None)
