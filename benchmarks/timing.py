"""Times rivals in turns, so that a noisy machine treats them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def median_seconds(
    rivals: dict[str, Callable[[], object]], wait: Callable[[], None], rounds: int, calls: int, rest: float = 0.0
) -> dict[str, float]:
    """Seconds per call: the median over `rounds` turns of `calls` calls each, after one call to warm up.

    `rest` seconds between turns let a rival's spinning threads fall asleep.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            time.sleep(rest)
            call()
            wait()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            wait()
            samples[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
