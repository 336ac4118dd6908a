"""8-bit codes times 8-bit weights, to exact int32 sums."""

from __future__ import annotations

import torch
from checks import check
from rows import QARRAY, shape_name

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "exact 8-bit product", cases.PEER, (1.5, 0.9)


def draw(dice: Dice) -> Case:
    m, k, n = cases.product_shape(dice, 1, 4096)
    left, right = dice.pick(*[("uint8", "int8")] * 2, ("uint8", "uint8"), ("int8", "int8"))

    def both(storage: str, shape: tuple[int, ...]) -> list:
        codes, offset = cases.codes(dice, shape, storage), int(dice.rng.integers(100, 156)) * (storage == "uint8")
        return [codes.to(torch.float16) - offset, cases.resident(dice, codes, 1.0, offset)]

    a_layout, (a, qa_a) = dice.view(dice.rows(m, k), lambda shape: both(left, shape))
    b_layout, (b, qa_b) = dice.view((k, n), lambda shape: both(right, shape))
    work = f"{shape_name((*a.shape, n))} {left}{a_layout} x {right}{b_layout}"
    check(QARRAY, work, cases.tensor(qa_a @ qa_b), a.double() @ b.double())
    a /= 256  # so that the peer's sums stay finite
    b /= 256
    return Case(work, lambda: qa_a @ qa_b, [lambda: a @ b])
