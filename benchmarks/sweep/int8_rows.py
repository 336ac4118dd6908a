"""1 to 4 float rows times 8-bit weights that are too large for the cache."""

from __future__ import annotations

from .cases import Case, Dice
from .floats import few_rows

TITLE, PEER, TARGETS = "1 to 4 float rows x int8", "NumPy float32", (3, 2)


def draw(dice: Dice) -> Case:
    return few_rows(dice, dice.pick("int8", "int8", "int8", "uint8"))
