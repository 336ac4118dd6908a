"""Draws shapes, formats and layouts from a seed, and gives each family's geometric mean and worst case.

Each family is a module here, with a `TITLE`, a `PEER`, the `TARGETS` of its mean and worst case, and `draw(dice)`.
"""

from __future__ import annotations

import statistics
import zlib
from collections.abc import Iterator
from types import ModuleType

import numpy as np
from rows import QARRAY, Row, Setup, beside
from timing import finished, median_seconds

from . import gpu
from .cases import Dice

FAMILIES = {
    "cpu": ["exact", "int8_rows", "int4_rows", "floats", "halves", "blocks", "named", "fitted", "defaults"],
    "gpu": gpu.FAMILIES,
}


def measure(family: ModuleType, setup: Setup, seed: int, count: int) -> Iterator[Row]:
    key, rows = zlib.crc32(family.__name__.encode()), []
    for number in range(setup.size(count, 2)):
        case = family.draw(Dice(np.random.default_rng([seed, key, number]), setup.quick, setup.device))
        peers = dict(enumerate(case.peers))
        if family.__package__ == gpu.__name__:  # calls are queued back to back
            seconds = median_seconds({QARRAY: case.ours} | peers, setup.budget(0.1), family.cases.wait, lambda: None)
        else:
            seconds = median_seconds({QARRAY: finished(case.ours)} | peers, setup.budget(0.5))
        seconds[family.PEER] = min(seconds[i] for i in range(len(case.peers)))
        rows.append(beside(case.work, family.PEER, seconds, charted=False))
        yield rows[-1]
    (mean_target, worst_target), worst = family.TARGETS, min(rows, key=lambda row: row.value)
    yield Row(f"{family.TITLE}: mean", family.PEER, statistics.geometric_mean(row.value for row in rows), mean_target)
    yield Row(f"{family.TITLE}: worst", family.PEER, worst.value, worst_target, note=worst.work)
