"""1 to 8 float16 rows times 4-bit weights."""

from __future__ import annotations

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "1 to 8 rows x int4", cases.PEER, (2.5, 1.2)


def draw(dice: Dice) -> Case:
    storage = dice.pick("int4", "int4", "int4", "uint4")
    return cases.float_product(dice, cases.product_shape(dice, 1, 8), storage, "highest")
