"""ResNet-18's 3 x 3 layers, channels last, with bias and ReLU: uint8 in and out, beside cuDNN in float16."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from checks import ROUNDED, check, check_floats, unrounded
from rows import QARRAY, Row, Setup, beside
from torch.nn import functional

import qarray as qa

from .bench import Bench, grid_for

LAYERS = [(64, 56), (128, 28), (256, 14), (512, 7)]
CUDNN, BARE = "cuDNN float16", "cuDNN, no bias or ReLU"
SCALE, OFFSET = float(np.float32(0.021)), 121


def exact_sums(images: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """NHWC images and (O, C, 3, 3) filters in float64, as nine plain products."""
    side, padded = images.shape[1], functional.pad(images, (0, 0, 1, 1, 1, 1))
    return sum(padded[:, i : i + side, j : j + side].contiguous() @ filters[:, :, i, j].T for i, j in np.ndindex(3, 3))


def one_layer(bench: Bench, batch: int, channels: int, side: int) -> Iterator[Row]:
    work = f"3x3 layer, {batch} x {side}² x {channels}"
    images, filters = bench.codes("uint8", batch, side, side, channels), bench.codes("int8", channels, channels, 3, 3)
    filter_scales, steps = bench.scales(0.002, channels), bench.integers(-(1 << 16), 1 << 16, channels)
    scales = filter_scales * SCALE
    bare = exact_sums(images.double() - OFFSET, filters.double()) * scales.double()
    real = (bare + steps * scales.double()).relu()

    x, w = bench.resident(images, SCALE, OFFSET), bench.resident(filters, filter_scales, axis=0)
    bias, grid = bench.resident(steps, scales, axis=0), grid_for(real)
    rivals = {QARRAY: lambda: qa.nn.conv2d(x, w, bias, padding=1, activation="relu", qtype=grid, layout="NHWC")}
    check(QARRAY, work, bench.tensor(rivals[QARRAY]()), unrounded(real, grid), ROUNDED)

    hx = ((images.float() - OFFSET) * SCALE).half().permute(0, 3, 1, 2)
    hw = (filters * filter_scales[:, None, None, None]).half().contiguous(memory_format=torch.channels_last)
    hb = (steps * scales).half()
    peers = {
        BARE: lambda: functional.conv2d(hx, hw, padding=1),
        "separate": lambda: functional.conv2d(hx, hw, hb, padding=1).relu_(),
        "fused": lambda: torch.cudnn_convolution_relu(hx, hw, hb, (1, 1), (1, 1), (1, 1), 1),
    }
    for name, call in peers.items():
        try:
            check_floats(name, work, call().permute(0, 2, 3, 1), bare if name == BARE else real, 5e-3)
            rivals[name] = call
        except RuntimeError as error:
            if name != "fused":
                raise
            print(f"  cuDNN's fused layer is left out: {str(error).splitlines()[0][:100]}")

    seconds = bench.seconds(rivals, rest=0.02)
    best = min(seconds.keys() - {QARRAY, BARE}, key=seconds.get)
    seconds[CUDNN] = seconds[best]
    tops = {name: 2 * real.numel() * channels * 9 / seconds[name] / 1e12 for name in seconds}
    yield beside(work, CUDNN, seconds, 1.0, note=f"{tops[QARRAY]:.0f} and {tops[CUDNN]:.0f} TOPS; {best} bias and ReLU")
    yield beside(work, BARE, seconds, note=f"{tops[QARRAY]:.0f} and {tops[BARE]:.0f} TOPS")


def measure(setup: Setup) -> Iterator[Row]:
    bench = Bench(setup)
    torch.backends.cudnn.benchmark = True
    for channels, side in setup.size(LAYERS, [(64, 7)]):
        yield from one_layer(bench, setup.size(128, 2), channels, side)
