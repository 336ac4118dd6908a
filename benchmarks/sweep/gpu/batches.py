"""9 to 64 float16 rows times 4-bit weights, in half precision."""

from __future__ import annotations

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "9 to 64 rows x int4, half", cases.PEER, (1.8, 1.0)


def draw(dice: Dice) -> Case:
    storage = dice.pick("int4", "int4", "int4", "uint4")
    return cases.float_product(dice, cases.product_shape(dice, 9, 64), storage, "half")
