"""A 100-element add on the default device, where Python's overhead is all there is."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from checks import ROUNDED, check, check_fit, unrounded
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

import qarray as qa

from . import by_hand
from .by_hand import Plain

HAND = "the formula in NumPy"


def measure(setup: Setup) -> Iterator[Row]:
    a, b = Plain.random(100, 0.021, 121), Plain.random(100, 0.033, 131)
    real = a.values().astype(np.float64) + b.values()
    grid, scale, offset = qa.QType("uint8", 0.047, 127), np.float32(0.047), np.float32(127)
    with qa.options(device="auto", variant=None):
        left, right = a.qarray(), b.qarray()

        work = "add 100 elements, named grid"
        rivals = {
            QARRAY: lambda: qa.add(left, right, qtype=grid),
            HAND: lambda: by_hand.rounded(a.values() + b.values(), scale, offset),
        }
        check(QARRAY, work, rivals[QARRAY]().codes, unrounded(real, grid), ROUNDED)
        check(HAND, work, rivals[HAND](), unrounded(real, grid), ROUNDED)
        rows = [beside(work, HAND, median_seconds(rivals, setup.budget(1.5), qa.synchronize), 0.5)]

        work = "add 100 elements, fitted"
        rivals = {
            QARRAY: lambda: qa.add(left, right, qtype="uint8"),
            HAND: lambda: by_hand.fitted(a.values() + b.values()),
        }
        ours = rivals[QARRAY]()
        check_fit(work, ours.qtype, real.min(), real.max())
        for name, call in rivals.items():
            check(name, work, call().codes, unrounded(real, ours.qtype), ROUNDED)
        rows.append(beside(work, HAND, median_seconds(rivals, setup.budget(1.5), qa.synchronize), 0.5))
    yield from rows
