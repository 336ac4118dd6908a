"""Times rivals in turns, so that a noisy machine treats them alike."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TypeVar

import qarray as qa

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TURN = 0.02  # seconds of calls in one sample
LEAST_ROUNDS, MOST_ROUNDS = 5, 101


def finished(call: Call) -> Call:
    """qarray's work is asynchronous. A CPU peer's is done when it returns, so qarray waits after every call."""

    def waiting() -> object:
        result = call()
        qa.synchronize()
        return result

    return waiting


def _running(thread: Path) -> bool:
    try:
        return (thread / "stat").read_text().rpartition(") ")[2].startswith("R")
    except OSError:  # it has ended
        return False


def is_idle() -> bool:
    threads = Path("/proc/self/task")
    return threads.is_dir() and sum(map(_running, threads.iterdir())) <= 1


def until_idle() -> None:
    """Sleeps until the threads that ONNX Runtime, OpenBLAS and OpenMP leave spinning have gone to sleep too."""
    if not Path("/proc/self/task").is_dir():
        time.sleep(0.2)
        return
    for _ in range(200):
        time.sleep(0.005)
        if is_idle():
            return


def median_seconds(
    rivals: Mapping[Name, Call], budget: float, wait: Call = lambda: None, rest: Call = until_idle
) -> dict[Name, float]:
    """Seconds per call: the median over about `budget` seconds of turns. A budget of 0 takes one call's time.

    Every rival must have run before, so that nothing is left to compile. A turn starts after a `rest`, and
    with untimed calls that wake the rival's threads and fill the caches. `wait` ends asynchronous work.
    """

    def seconds(call: Call, calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - began) / calls

    wait()
    latest = {name: seconds(call, 1) for name, call in rivals.items()}
    if not budget:
        return latest
    samples: dict[Name, list[float]] = {name: [] for name in rivals}
    deadline = time.perf_counter() + budget
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in rivals.items():
            rest()
            calls = max(1, round(TURN / latest[name]))
            if latest[name] < 3 * TURN:
                seconds(call, max(1, calls // 2))
            latest[name] = seconds(call, calls)
            samples[name].append(latest[name])
    return {name: statistics.median(found) for name, found in samples.items()}


def enqueue_seconds(call: Call, calls: int, rounds: int) -> float:
    """The median time until qarray's `call` returns. The device is waited for off the clock, every `calls` calls."""
    samples = []
    for _ in range(rounds):
        qa.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - began) / calls)
    qa.synchronize()
    return statistics.median(samples)
