"""Float rows times 4- and 8-bit weights, with `precision="half"`."""

from __future__ import annotations

from . import floats
from .cases import Case, Dice

TITLE, PEER, TARGETS = "floats x quantized, half", floats.PEER, (2, 1.2)


def draw(dice: Dice) -> Case:
    return floats.draw(dice, "half")
