"""`quantize` onto a named grid, and `dequantize`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from checks import check
from rows import QARRAY, Row, Setup, beside
from timing import finished, median_seconds

import qarray as qa

from . import onnx_peer
from .by_hand import Plain
from .onnx_peer import ORT


def measure(setup: Setup) -> Iterator[Row]:
    count, size = setup.size((1 << 24, "16M"), (1 << 16, "64K"))
    plain = Plain.random(count, 0.021, 121)
    q, parameters = plain.qarray(), {"scale": plain.scale, "offset": np.uint8(plain.offset)}
    grid, x = q.qtype, (np.random.default_rng(0).random(count, np.float32) - 0.5) * 5.8  # a little past both ends

    work, truth = f"quantize {size}, named grid", (np.rint(x / plain.scale) + plain.offset).clip(0, 255)
    rivals = {
        QARRAY: finished(lambda: qa.quantize(x, grid)),
        ORT: onnx_peer.operator("QuantizeLinear", {"x": x, **parameters}, ["x"], np.uint8),
    }
    check(QARRAY, work, rivals[QARRAY]().codes, truth)
    check(ORT, work, rivals[ORT](), truth)
    yield beside(work, ORT, median_seconds(rivals, setup.budget(2.5)), 1.0)

    work, truth = f"dequantize {size}", plain.values()
    rivals = {
        QARRAY: q.dequantize,
        ORT: onnx_peer.operator("DequantizeLinear", {"x": plain.codes, **parameters}, ["x"], np.float32),
    }
    for name, call in rivals.items():
        check(name, work, call(), truth)
    yield beside(work, ORT, median_seconds(rivals, setup.budget(2.5)), 1.0)
