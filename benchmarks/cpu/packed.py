"""Reductions of a packed field that has gaps, beside xarray decoding it first."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr
from checks import check
from rows import QARRAY, Row, Setup, beside, shape_name
from timing import median_seconds

import qarray as qa

XARRAY = "xarray, decoding"
PACKING = {"scale_factor": 0.0015259, "add_offset": 270.0, "_FillValue": np.int16(-32767)}


def peak(work: Callable[[], Any], given: int) -> int:
    """NumPy's allocations, which on a CPU include the device's, and the `given` bytes of the codes."""
    tracemalloc.start()
    work()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found + given


def measure(setup: Setup) -> Iterator[Row]:
    codes = np.random.default_rng(0).integers(-32766, 32768, setup.size((365, 381, 719), (9, 38, 71)), np.int16)
    codes.reshape(-1)[::97] = PACKING["_FillValue"]
    raw = xr.Dataset({"t": (("time", "lat", "lon"), codes, PACKING)})
    for name in ("mean", "std"):
        for dim in ("time", "lon"):
            work = f"nan{name} over {dim}, int16 {shape_name(codes.shape)}"
            rivals = {
                QARRAY: lambda name=name, dim=dim: getattr(qa.from_cf(raw).t, name)(dim).values,
                XARRAY: lambda name=name, dim=dim: getattr(xr.decode_cf(raw).t, name)(dim).values,
            }
            check(QARRAY, work, rivals[QARRAY](), rivals[XARRAY](), 2e-4)
            share = peak(rivals[QARRAY], codes.nbytes) / peak(rivals[XARRAY], codes.nbytes)
            yield beside(work, XARRAY, median_seconds(rivals, setup.budget(3)), 5, note=f"{share:.2f} of its memory")
