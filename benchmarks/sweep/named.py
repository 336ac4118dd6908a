"""Sums and products of 8-bit arrays, onto a named grid."""

from __future__ import annotations

import numpy as np
from checks import check
from cpu import by_hand, onnx_peer
from cpu.elementwise import ADD, MULTIPLY
from rows import QARRAY, shape_name

import qarray as qa

from .cases import Case, Dice

TITLE, PEER, TARGETS = "elementwise, named grid", onnx_peer.ORT, (1.0, 0.8)


def draw(dice: Dice) -> Case:
    (ours, ufunc, ort_name, _, grid), shape = dice.pick(ADD, MULTIPLY), dice.shape(2**16, 2**25)
    other = dice.pick(shape, shape, shape[-1:], (*shape[:-1], 1))
    b = dice.codes(other, "uint8")
    layout, (a, left) = dice.view(shape, lambda s: [codes := dice.codes(s, "uint8"), qa.QArray(codes, 0.021, 121)])
    right, work = qa.QArray(b, 0.033, 131), f"{ufunc.__name__} {shape_name(shape)}{layout} and {shape_name(other)}"
    operands = {"a": a, "a_scale": np.float32(0.021), "a_offset": np.uint8(121)}
    operands |= {"b": b, "b_scale": np.float32(0.033), "b_offset": np.uint8(131)}
    operands |= {"scale": grid.scale, "offset": np.uint8(grid.offset)}
    peer = onnx_peer.operator(ort_name, operands, ["a", "b"], np.uint8, "com.microsoft")
    real = ufunc((a - np.float32(121)) * np.float32(0.021), (b - np.float32(131)) * np.float32(0.033))
    truth = by_hand.rounded(real, grid.scale, np.float32(grid.offset)).astype(np.float32)
    check(QARRAY, work, ours(left, right, qtype=grid).codes, truth)
    check(PEER, work, peer(), truth, 1)
    return Case(work, lambda: ours(left, right, qtype=grid), [peer])
