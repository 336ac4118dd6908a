"""1 to 4 float rows times 4-bit weights that are too large for the cache."""

from __future__ import annotations

from .cases import Case, Dice
from .floats import few_rows

TITLE, PEER, TARGETS = "1 to 4 float rows x int4", "NumPy float32", (4, 2)


def draw(dice: Dice) -> Case:
    return few_rows(dice, dice.pick("int4", "int4", "int4", "uint4"))
