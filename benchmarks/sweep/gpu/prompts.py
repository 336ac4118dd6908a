"""65 to 4,096 float16 rows times 4- and 8-bit weights, in half precision."""

from __future__ import annotations

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "more rows, half", cases.PEER, (0.85, 0.6)


def draw(dice: Dice) -> Case:
    storage = dice.pick("int8", "int8", "uint8", "int4", "int4", "uint4")
    return cases.float_product(dice, cases.product_shape(dice, 65, 4096), storage, "half")
