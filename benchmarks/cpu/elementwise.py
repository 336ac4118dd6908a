"""Elementwise arithmetic on uint8, onto a named grid, fitted, and with no type named."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from checks import ROUNDED, check, check_fit, unrounded
from rows import QARRAY, Row, Setup, beside
from timing import finished, median_seconds

import qarray as qa

from . import by_hand, onnx_peer, torch_peer
from .by_hand import Plain
from .onnx_peer import ORT
from .torch_peer import TORCH

FLOATS = "NumPy float32"
# qarray's function, NumPy's, ONNX Runtime's, PyTorch's, and a grid that few results overflow.
ADD = (qa.add, np.add, "QLinearAdd", "add", qa.QType("uint8", 0.047, 127))
MULTIPLY = (qa.multiply, np.multiply, "QLinearMul", "mul", qa.QType("uint8", 0.083, 126))


def named(setup: Setup, work: str, operation: tuple, a: Plain, b: Plain, with_torch: bool) -> Row:
    ours, ufunc, ort_name, torch_name, grid = operation
    left, right = a.qarray(), b.qarray()
    truth = by_hand.rounded(ufunc(a.values(), b.values()), grid.scale, np.float32(grid.offset)).astype(np.float32)
    operands = {"a": a.codes, "a_scale": a.scale, "a_offset": np.uint8(a.offset)}
    operands |= {"b": b.codes, "b_scale": b.scale, "b_offset": np.uint8(b.offset)}
    operands |= {"scale": grid.scale, "offset": np.uint8(grid.offset)}
    rivals = {
        QARRAY: finished(lambda: ours(left, right, qtype=grid)),
        ORT: onnx_peer.operator(ort_name, operands, ["a", "b"], np.uint8, "com.microsoft"),
    }
    check(QARRAY, work, rivals[QARRAY]().codes, truth)
    # The peers order their float32 steps differently, which moves a code near a tie.
    check(ORT, work, rivals[ORT](), truth, 1)
    if with_torch:
        rivals[TORCH] = torch_peer.binary(torch_name, left, right, grid)
        check(TORCH, work, torch_peer.codes_of(rivals[TORCH]()), truth, 1)
    seconds = median_seconds(rivals, setup.budget(2.5))
    faster, *slower = sorted(seconds.keys() - {QARRAY}, key=seconds.get)
    note = "".join(f"{seconds[peer] / seconds[QARRAY]:.2f}x {peer}" for peer in slower)
    return beside(work, faster, seconds, 1.0, note=note)


def fitted(setup: Setup, work: str, operation: tuple, a: Plain, b: Plain) -> Row:
    ours, ufunc, *_ = operation
    left, right, x, y = a.qarray(), b.qarray(), a.values(), b.values()
    rivals = {QARRAY: finished(lambda: ours(left, right, qtype="uint8")), FLOATS: lambda: ufunc(x, y)}
    result, real = rivals[QARRAY](), rivals[FLOATS]()
    check_fit(work, result.qtype, float(real.min()), float(real.max()))
    check(QARRAY, work, result.codes, unrounded(real, result.qtype), ROUNDED)
    return beside(work, FLOATS, median_seconds(rivals, setup.budget(2)), 2.5)


def default(setup: Setup, work: str, operation: tuple, a: Plain, b: Plain) -> Row:
    ufunc, left, right, x, y = operation[1], a.qarray(), b.qarray(), a.values(), b.values()
    rivals = {QARRAY: finished(lambda: ufunc(left, right)), FLOATS: lambda: ufunc(x, y)}
    result, real = rivals[QARRAY](), rivals[FLOATS]()
    check(QARRAY, work, result.codes, unrounded(real, result.qtype), ROUNDED + 0.005)  # the steps are finer
    return beside(work, FLOATS, median_seconds(rivals, setup.budget(2)), 1.0)


def measure(setup: Setup) -> Iterator[Row]:
    side, with_torch = setup.size(4096, 256), torch_peer.available()
    a, b = Plain.random((side, side), 0.021, 121), Plain.random((side, side), 0.033, 131)
    size = setup.size("16M", "64K")
    cases = [
        (f"add {size}", ADD, b),
        (f"multiply {size}", MULTIPLY, b),
        (f"add {size} and a broadcast row", ADD, Plain.random(side, 0.033, 131)),
    ]
    for work, operation, other in cases:
        yield named(setup, f"{work}, named grid", operation, a, other, with_torch)
    for work, operation, other in cases:
        yield fitted(setup, f"{work}, fitted", operation, a, other)
    for work, operation, other in cases[:2]:
        yield default(setup, f"{work}, no type named", operation, a, other)
