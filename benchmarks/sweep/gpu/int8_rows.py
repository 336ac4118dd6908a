"""1 to 8 float16 rows times 8-bit weights."""

from __future__ import annotations

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "1 to 8 rows x int8", cases.PEER, (1.6, 1.2)


def draw(dice: Dice) -> Case:
    storage = dice.pick("int8", "int8", "int8", "uint8")
    return cases.float_product(dice, cases.product_shape(dice, 1, 8), storage, "highest")
