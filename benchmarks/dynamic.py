"""What fitting a scale to each new batch costs the host, beside the same two calls on a named grid."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from checks import require
from rows import QARRAY, Row, Setup, beside

import qarray as qa

NAMED = "a named grid"
GRID = qa.QType("uint8", 0.04, 128)


def host_seconds(rivals: dict[str, Callable[[], object]], calls: int, rounds: int) -> dict[str, float]:
    """The median time until a call returns, with the device idle at its start. The rivals take turns."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _, (name, call) in itertools.product(range(rounds), rivals.items()):
        for _ in range(calls):
            qa.synchronize()
            began = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(found) for name, found in samples.items()}


def step(batches: Iterator[np.ndarray], rng: np.random.Generator, w: qa.QArray, qtype: object) -> qa.QArray:
    x = next(batches)
    x[0, 0] = 5 + rng.random()  # so that no scale comes twice
    return qa.quantize(x, qtype) @ w


def measure(setup: Setup) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for rows, depth, columns in setup.size([(8, 768, 768), (64, 1024, 1024), (512, 768, 3072)], [(3, 40, 24)]):
        w = qa.quantize(rng.normal(size=(depth, columns)), axis=1)
        batches = itertools.cycle(rng.normal(size=(4, rows, depth)).astype(np.float32))
        work, x = f"quantize(x) @ w, {rows}x{depth}x{columns}", qa.quantize(next(batches), "uint8")
        require(QARRAY, work, np.array_equal((x @ w).codes, (x.codes - float(x.offset)) @ w.codes), "the sums differ")
        rivals = {
            name: functools.partial(step, batches, rng, w, qtype) for name, qtype in ((QARRAY, "uint8"), (NAMED, GRID))
        }
        host_seconds(rivals, 2, 1)
        yield beside(work, NAMED, host_seconds(rivals, *setup.size((20, 15), (1, 1))), 0.77, charted=False)
