"""What the GPU's groups share: data on both sides, timing, and the copy that sets the ceiling for bandwidth."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from rows import Row, Setup
from timing import Call, Name, median_seconds

import qarray as qa

COPY = "copy bandwidth"
RANGES = {"uint8": (0, 256), "int8": (-128, 128), "int4": (-8, 8)}


class Bench:
    """On a device that is no GPU, PyTorch uses the CPU too, which serves to check the benchmark itself."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.cuda = setup, setup.device.kind == "gpu"
        if self.cuda and not torch.cuda.is_available():
            raise RuntimeError("the GPU's peers and ground truth need PyTorch with CUDA")
        self.where = "cuda" if self.cuda else "cpu"
        torch.manual_seed(0)
        if self.cuda:
            torch.cuda.empty_cache()  # what the last group left is of no use to OpenCL

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.where)

    def codes(self, storage: str, *shape: int) -> torch.Tensor:
        return self.integers(*RANGES[storage], *shape, dtype=torch.uint8 if storage == "uint8" else torch.int8)

    def scales(self, about: float, *shape: int) -> torch.Tensor:
        return (torch.rand(shape, device=self.where) + 0.5) * about

    def resident(self, codes: torch.Tensor, scale: Any, offset: int = 0, **layout: Any) -> qa.QArray:
        scale = scale.cpu().numpy() if isinstance(scale, torch.Tensor) else scale
        return qa.QArray(codes.cpu().numpy(), scale, offset, **layout).to_device(self.setup.device)

    def tensor(self, result: qa.QArray | np.ndarray) -> torch.Tensor:
        """A QArray's codes, or an ndarray, where the ground truth is."""
        # Unlike from_numpy, this takes read-only arrays without a warning, and makes no copy on the host.
        return torch.tensor(result.codes if isinstance(result, qa.QArray) else result, device=self.where)

    def wait(self) -> None:
        qa.synchronize()
        if self.cuda:
            torch.cuda.synchronize()

    def seconds(self, rivals: Mapping[Name, Call], rest: float = 0) -> dict[Name, float]:
        """Calls are queued back to back. A `rest` before each turn lets all start from the same clocks and heat."""
        budget = self.setup.budget(len(rivals) * 7 * (0.03 + rest) if rest else 0.3)
        return median_seconds(rivals, budget, self.wait, lambda: time.sleep(rest))

    def beside_copy(self, cases: Mapping[str, tuple[Call, int, float | None]]) -> list[Row]:
        """A row for each work's call, bytes and target. A copy's bandwidth counts the bytes read and written."""
        source = self.codes("uint8", self.setup.size(1 << 30, 1 << 16))
        copy = source.clone()
        seconds = self.seconds({work: case[0] for work, case in cases.items()} | {COPY: lambda: copy.copy_(source)})
        ceiling, rows = 2 * source.numel() / seconds[COPY], []
        for work, (_, nbytes, target) in cases.items():
            rate = nbytes / seconds[work]
            note = f"{rate / 1e9:.0f} of {ceiling / 1e9:.0f} GB/s"
            rows.append(Row(work, COPY, rate / ceiling, target, note=note, seconds=(seconds[work],)))
        return rows


def grid_for(real: torch.Tensor) -> qa.QType:
    """A uint8 grid that all but the most extreme values fit."""
    low, high = min(float(real.min()), 0), max(float(real.max()), 0)
    return qa.QType("uint8", 0.9 * (high - low) / 255, round(-low / (high - low) * 255))
