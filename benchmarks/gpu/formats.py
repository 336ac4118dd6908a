"""float8 times float8 beside cuBLASLt, and rows times weights of each family of format beside float16."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from checks import require
from rows import QARRAY, Row, Setup, beside, shape_name

import qarray as qa

from .bench import Bench

SCALED, HALVES = "torch._scaled_mm", "PyTorch float16"
ROWS = qa.QType("float8_e4m3fn", axis=0)
WEIGHTS = {name: name for name in ("q4_0", "q4_1", "q5_0", "q8_0", "mxfp4", "mxfp8")} | {"float8": ROWS}
WEIGHTS["nf4"] = qa.QType("nf4", axis=1, block_size=64)


def error(found: torch.Tensor, truth: torch.Tensor) -> float:
    """The root mean square, as a share of the result's."""
    return float((found.double() - truth).norm() / truth.norm())


def product(bench: Bench, shape: tuple[int, int, int]) -> Row:
    m, k, n = shape
    a, b = (torch.randn(rows, k, device=bench.where).mul(64).to(torch.float8_e4m3fn) for rows in (m, n))
    scale, truth = torch.tensor(1 / 64, device=bench.where), a.double() @ b.double().T / 4096
    left, right = (bench.resident(x.view(torch.uint8), 1 / 64, storage="float8_e4m3fn") for x in (a, b))
    errors = [
        error(bench.tensor(left @ right.T), truth),
        error(torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32), truth),
    ]
    rivals = {
        QARRAY: lambda: qa.matmul(left, right.T, qtype="float16"),
        SCALED: lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float16),
    }
    work = f"float8 {shape_name(shape)}"
    for name, found in ((QARRAY, bench.tensor(rivals[QARRAY]())), (SCALED, rivals[SCALED]())):
        require(name, work, error(found, truth) < 2e-3, "it is far off")
    seconds = bench.seconds(rivals, rest=0.05)
    note = f"{2 * m * k * n / seconds[QARRAY] / 1e12:.0f} TFLOPS; error {errors[0]:.1e}, the peer's {errors[1]:.1e}"
    return beside(work, SCALED, seconds, 0.9 if m == 8192 else None, note=note)


def weights(bench: Bench, name: str, w: np.ndarray, rows: int) -> Row:
    q = qa.quantize(w, WEIGHTS[name])
    x, real = torch.randn(rows, w.shape[1], device=bench.where).half(), bench.tensor(q.dequantize())
    row, halves = bench.resident(x, 1, storage="float16"), real.half()

    def ours() -> qa.QArray:
        with qa.options(precision="half"):
            return row @ q.T

    work = f"{name} {shape_name((rows, *w.shape[::-1]))}"
    require(QARRAY, work, error(bench.tensor(ours()), x.double() @ real.double().T) < 2e-3, "it is far off")
    rivals = {QARRAY: ours, HALVES: lambda: x @ halves.T}
    rivals[HALVES]()
    return beside(work, HALVES, bench.seconds(rivals), {("q5_0", 1): 1.6, ("q4_0", 512): 0.85}.get((name, rows)))


def measure(setup: Setup) -> Iterator[Row]:
    bench = Bench(setup)
    for shape in setup.size([(8192,) * 3, (4096,) * 3, (2000, 14336, 4096)], [(256,) * 3]) if bench.cuda else ():
        yield product(bench, shape)
    w = np.random.default_rng(0).standard_normal(setup.size((28672, 8192), (96, 128)), np.float32)
    for name in WEIGHTS:
        yield weights(bench, name, w, 1)
    for name in ("q4_0", "q4_1", "q5_0"):
        yield weights(bench, name, w, 512)
