"""The 8-bit product: uint8 x uint8 with offsets, to exact int32 sums."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np
from checks import check, check_floats, share_wrong, unrounded
from rows import QARRAY, Row, Setup, beside, shape_name
from timing import finished, median_seconds

import qarray as qa

from . import onnx_peer, torch_peer

SHAPES = [
    (256, 256, 256),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (128, 768, 3072),
    (512, 384, 1536),
    (1, 4096, 4096),
    (8, 4096, 4096),
    (4096, 4096, 16),
    (1000, 1001, 999),
]
EXACT, FLOATS, SIGNED, TORCH = "ONNX Runtime, exact", "NumPy float32", "ONNX Runtime, uint8 x int8", "PyTorch linear"
EACH_TARGET, MEAN_TARGET = {EXACT: 0.85, FLOATS: 1.5}, {EXACT: 1.15, FLOATS: 1.5}
ERRORS = {SIGNED: "{:.1%} of its sums are wrong", TORCH: "{:.1%} of its codes are off by over 1"}
A_OFFSET, B_OFFSET = 121, 131


def one_shape(setup: Setup, shape: tuple[int, int, int], with_torch: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Each rival's seconds, and the share of wrong outputs of those that may saturate."""
    (m, k, n), work, rng = shape, shape_name(shape), np.random.default_rng(0)
    a, b = rng.integers(0, 256, (m, k), np.uint8), rng.integers(0, 256, (k, n), np.uint8)
    left, right = qa.QArray(a, 1.0, A_OFFSET), qa.QArray(b, 1.0, B_OFFSET)
    x, w = a - np.float32(A_OFFSET), b - np.float32(B_OFFSET)
    truth = x.astype(np.float64) @ w.astype(np.float64)
    # The peers' fastest paths want int8 weights without an offset.
    signed = (b ^ 128).view(np.int8)
    signed_truth = truth + (B_OFFSET - 128) * x.sum(axis=1, keepdims=True, dtype=np.float64)

    operands = {"a": a, "b": b, "a_offset": np.uint8(A_OFFSET), "b_offset": np.uint8(B_OFFSET)}
    rivals = {
        QARRAY: finished(lambda: left @ right),
        EXACT: onnx_peer.operator("MatMulInteger", operands, ["a"], np.int32),
        FLOATS: lambda: x @ w,
        SIGNED: onnx_peer.operator("MatMulInteger", operands | {"b": signed, "b_offset": np.int8(0)}, ["a"], np.int32),
    }
    check(QARRAY, work, rivals[QARRAY]().codes, truth)
    check(EXACT, work, rivals[EXACT](), truth)
    check_floats(FLOATS, work, rivals[FLOATS](), truth)
    wrong = {SIGNED: share_wrong(rivals[SIGNED](), signed_truth)}
    if with_torch:
        out = qa.QType("uint8", abs(signed_truth).max() / 127, 128)
        rivals[TORCH] = torch_peer.linear(a, A_OFFSET, signed, out)
        wrong[TORCH] = share_wrong(torch_peer.codes_of(rivals[TORCH]()), np.rint(unrounded(signed_truth, out)), 1)
    return median_seconds(rivals, setup.budget(2.2)), wrong


def measure(setup: Setup) -> Iterator[Row]:
    with_torch = torch_peer.available()
    ratios: dict[str, list[float]] = {}
    errors: dict[str, list[float]] = {}
    for shape in setup.size(SHAPES, [(64, 64, 64), (1, 256, 96), (33, 65, 31)]):
        seconds, wrong = one_shape(setup, shape, with_torch)
        for peer in (name for name in seconds if name != QARRAY):
            note = ""
            if peer in wrong:
                errors.setdefault(peer, []).append(wrong[peer])
                note = ERRORS[peer].format(wrong[peer])
            target = EACH_TARGET.get(peer)
            row = beside(f"product {shape_name(shape)}", peer, seconds, target, note=note, charted=peer in EACH_TARGET)
            ratios.setdefault(peer, []).append(row.value)
            yield row
    for peer, found in ratios.items():
        note = ERRORS[peer].format(statistics.mean(errors[peer])) if peer in errors else ""
        yield Row("product, geometric mean", peer, statistics.geometric_mean(found), MEAN_TARGET.get(peer), note=note)
