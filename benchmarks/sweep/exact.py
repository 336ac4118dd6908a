"""8-bit codes times 8-bit weights, to exact int32 sums."""

from __future__ import annotations

import numpy as np
from checks import check, require, share_wrong
from cpu import onnx_peer
from rows import QARRAY, shape_name

import qarray as qa

from .cases import Case, Dice

TITLE, PEER, TARGETS = "exact 8-bit product", "ONNX Runtime, exact", (1.15, 0.85)


def draw(dice: Dice) -> Case:
    (m, k, n), (left, right) = dice.product(), dice.pick(*[("uint8", "int8")] * 2, ("uint8", "uint8"), ("int8", "int8"))
    za, zb = (int(dice.rng.integers(100, 156)) if storage == "uint8" else 0 for storage in (left, right))

    def both(storage: str, offset: int, shape: tuple[int, ...]) -> list:
        return [codes := dice.codes(shape, storage), qa.QArray(codes.copy(), 1.0, offset)]

    a_layout, (a, qa_a) = dice.view(dice.rows(m, k), lambda shape: both(left, za, shape))
    b_layout, (b, qa_b) = dice.view((k, n), lambda shape: both(right, zb, shape))
    work = f"{shape_name((*a.shape, n))} {left}{a_layout} x {right}{b_layout}"
    truth = (a.astype(float) - za) @ (b.astype(float) - zb)
    check(QARRAY, work, (qa_a @ qa_b).codes, truth)

    # The peer gets the same sums with uint8 on the left and either sign on the right. Some CPUs saturate on one.
    unsigned, a_offset = a.view(np.uint8), za if left == "uint8" else 128
    if left == "int8":
        unsigned ^= 128
    flipped = (b.view(np.uint8) ^ 128).view(np.int8 if right == "uint8" else np.uint8)
    peers = []
    for weights, offset in ((b, zb), (flipped, zb - 128 if right == "uint8" else 128)):
        operands = {"a": unsigned, "b": weights, "za": np.uint8(a_offset), "zb": weights.dtype.type(offset)}
        peer = onnx_peer.operator("MatMulInteger", operands, ["a"], np.int32)
        peers += [peer] * (share_wrong(peer(), truth) == 0)
    require(PEER, work, peers, "none of its paths is exact")
    return Case(work, lambda: qa_a @ qa_b, peers)
