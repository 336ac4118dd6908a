"""The host's time to enqueue one operation on small resident arrays."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from checks import ROUNDED, check, check_fit, unrounded
from rows import QARRAY, Row, Setup
from timing import enqueue_seconds

import qarray as qa


def measure(setup: Setup) -> Iterator[Row]:
    a, b = np.random.default_rng(0).integers(0, 256, (2, 128, 128), np.uint8)
    x, y = qa.QArray(a, 0.021, 121).to_device(setup.device), qa.QArray(b, 0.033, 131).to_device(setup.device)
    grid, real = qa.QType("uint8", 0.047, 127), (a - 121.0) * 0.021 + (b - 131.0) * 0.033
    fitted = qa.add(x, y, qtype="uint8").qtype
    check_fit("a small fitted add", fitted, real.min(), real.max())
    for name, call, truth, tolerance in [
        ("add, named grid", lambda: qa.add(x, y, qtype=grid), unrounded(real, grid), ROUNDED),
        ("add, fitted", lambda: qa.add(x, y, qtype="uint8"), unrounded(real, fitted), ROUNDED),
        ("add, no type named", lambda: x + y, unrounded(real, (x + y).qtype), ROUNDED + 0.005),
        ("product", lambda: x @ y, (a - 121.0) @ (b - 131.0), 0),
    ]:
        work = f"host time: {name}"
        check(QARRAY, work, call().codes, truth, tolerance)
        # Few enough calls at a time that the driver's queue never fills.
        yield Row(work, "", enqueue_seconds(call, *setup.size((50, 31), (2, 1))) * 1e6, 25, "µs")
