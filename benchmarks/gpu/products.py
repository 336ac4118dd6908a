"""The 8-bit product: plain beside Triton and cuBLASLt, then with an epilogue and on odd shapes beside itself."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator

import numpy as np
import torch
from checks import ROUNDED, check, unrounded
from rows import QARRAY, Row, Setup, shape_name
from timing import Call

import qarray as qa

from .bench import Bench, grid_for

Shape = tuple[int, int, int]
SHAPES = [((4096, 4096, 4096), (4095, 4097, 4099)), ((8192, 8192, 8192), (8191, 8193, 8190))]
TRITON, CUBLAS, PLAIN = "Triton, best tiling", "torch._int_mm", "its own plain product"
MMA, EPILOGUE, ODD = "mma", "epilogue", "odd"


def plain(bench: Bench, shape: Shape) -> tuple[Call, torch.Tensor, torch.Tensor, torch.Tensor]:
    """qarray's checked int8 x int8 product, its factors' codes, and the exact sums."""
    m, k, n = shape
    a, b = bench.codes("int8", m, k), bench.codes("int8", k, n)
    left, right, truth = bench.resident(a, 1.0), bench.resident(b, 1.0), a.double() @ b.double()
    check(QARRAY, shape_name(shape), bench.tensor(left @ right), truth)
    return (lambda: left @ right), a, b, truth


def layer(bench: Bench, shape: Shape) -> Call:
    """uint8 factors with offsets, a scale per column, a bias on the accumulators' grid, ReLU and a uint8 result."""
    m, k, n = shape
    a, b, steps = bench.codes("uint8", m, k), bench.codes("uint8", k, n), bench.integers(-(1 << 18), 1 << 18, n)
    a_scale, b_scales = float(np.float32(0.021)), bench.scales(0.002, n)
    scales = b_scales * a_scale
    real = (((a.double() - 121) @ (b.double() - 131) + steps) * scales.double()).relu()
    left, right = bench.resident(a, a_scale, 121), bench.resident(b, b_scales, 131, axis=1)
    bias, grid = bench.resident(steps, scales, axis=0), grid_for(real)

    def call() -> qa.QArray:
        return qa.matmul(left, right, bias=bias, activation="relu", qtype=grid)

    check(QARRAY, f"{shape_name(shape)} with an epilogue", bench.tensor(call()), unrounded(real, grid), ROUNDED)
    return call


def best_triton(bench: Bench, a: torch.Tensor, b: torch.Tensor, truth: torch.Tensor) -> tuple[str, Call] | None:
    """The fastest tiling for `a @ b.T`. One that this card cannot run is named and passed over."""
    if not bench.cuda or importlib.util.find_spec("triton") is None:
        print("  Triton is left out: it needs to be installed, and a GPU.")
        return None
    from . import triton_peer

    calls = {}
    for tiling in triton_peer.TILINGS:
        try:
            call = triton_peer.product(a, b, tiling, torch.cuda.get_device_properties(0).multi_processor_count)
            result = call()
            check("Triton", str(tiling), result, truth)
            result.fill_(-1)  # the next tiling may be given the same memory
            calls[str(tiling)] = call
        except Exception as error:
            print(f"  Triton's {tiling} is left out: {type(error).__name__}: {str(error)[-300:]}")
    if not calls:
        return None
    seconds = bench.seconds(calls, rest=0.02)
    best = min(seconds, key=seconds.get)
    return best, calls[best]


def one_size(bench: Bench, shape: Shape, odd: Shape) -> Iterator[Row]:
    ours, a, b, truth = plain(bench, shape)
    work = f"product {shape_name(shape)}"
    # Both peers want the right factor contiguous along the summed axis.
    columns = b.T.contiguous()
    rivals = {QARRAY: ours, CUBLAS: lambda: torch._int_mm(a, columns.T)}
    check(CUBLAS, work, rivals[CUBLAS](), truth)
    rivals |= {EPILOGUE: layer(bench, shape), ODD: plain(bench, odd)[0]}
    if triton := best_triton(bench, a, columns, truth):
        rivals[TRITON] = triton[1]
    if bench.cuda and bench.setup.variant is None and torch.cuda.get_device_capability() == (9, 0):

        def by_mma() -> object:
            with qa.options(variant="mma"):
                return ours()

        check(QARRAY, f"{work} by mma", bench.tensor(by_mma()), truth)
        rivals[MMA] = by_mma

    seconds = bench.seconds(rivals, rest=0.05)
    tops = {name: 2 * math.prod(odd if name == ODD else shape) / seconds[name] / 1e12 for name in rivals}

    def row(work: str, one: str, other: str, target: float | None = None, remark: str = "") -> Row:
        peer, note = PLAIN if other == QARRAY else other, f"{tops[one]:.0f} and {tops[other]:.0f} TOPS{remark}"
        return Row(work, peer, tops[one] / tops[other], target, note=note, seconds=(seconds[one], seconds[other]))

    if shape[0] == 8192:
        yield Row(work, "", tops[QARRAY], 1450, "TOPS")
    if triton:
        yield row(work, QARRAY, TRITON, 1.05, f"; {triton[0]}")
    yield row(work, QARRAY, CUBLAS)
    if MMA in rivals:
        yield row(f"{work}, variant mma", MMA, CUBLAS)
    yield row(f"{work}, offsets, bias, ReLU, uint8", EPILOGUE, QARRAY, 0.95)
    yield row(f"product {shape_name(odd)}", ODD, QARRAY, 0.85)


def measure(setup: Setup) -> Iterator[Row]:
    bench = Bench(setup)
    for shape, odd in setup.size(SHAPES, [((256, 256, 256), (255, 257, 259))]):
        yield from one_size(bench, shape, odd)
