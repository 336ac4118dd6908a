"""Times everyday lines of NumPy on QArrays, beside the same lines on float32, and lists the slowest first.

The arrays come from `qa.quantize(x, storage)`, and every option has its default. The peer is NumPy, or on a GPU CuPy.
A trace shows each line's kind: a *view* does no work, a *kernel* does, and the *fallback* only dequantizes for NumPy.
"""

from __future__ import annotations

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from checks import require
from rows import QARRAY, Row, Setup
from timing import is_idle, until_idle
from tqdm import tqdm

import qarray as qa

from . import lines
from .verdicts import agrees

STORAGES = ("int4", "int8", "int16")
# For each size: its elements, and the targets for the mean and the worst case of some kinds.
SIZES: dict[str, dict[str, tuple[int, dict[str, tuple[float, float]]]]] = {
    "cpu": {
        "small": (1_000, {"all": (0.2, 0.05)}),
        "medium": (60_000, {"all": (1, 0.3)}),
        "large": (4_000_000, {"kernel": (3, 0.9), "fallback": (0.9, 0.7)}),
    },
    "gpu": {"large": (16_000_000, {"kernel": (1.5, 0.5)})},
}
_WARMING, _ROUNDS, _TURN = 40, 3, 0.001  # untimed calls at most; a turn's seconds
_CROSSING = 1 << 20  # bytes of ndarrays, from which a line on a GPU is of the kind "crossing"


def measure(suite: str, size: str, setup: Setup, seed: int, chosen: Sequence[str]) -> Iterator[Row]:
    """`chosen` are parts of lines, or storages. Without any, all are timed."""
    (elements, targets), peer = SIZES[suite][size], "CuPy" if suite == "gpu" else "NumPy"
    parts = [part for part in chosen if part not in STORAGES] or [""]
    wanted = [line for line in lines.EXPRESSIONS + lines.STATEMENTS if any(part in line for part in parts)]
    rows = []
    for storage in [name for name in STORAGES if name in chosen] or STORAGES:
        rng = np.random.default_rng([seed, elements, STORAGES.index(storage)])
        floats, plain = lines.operands(rng, setup.size(elements, 100))
        ours = {name: qa.quantize(x, storage) for name, x in floats.items()}
        values = {name: q.dequantize() for name, q in ours.items()} | plain
        sides = {QARRAY: ours | plain | {"np": np}, "NumPy": values | {"np": np}}
        if suite == "gpu":
            import cupy

            sides[peer] = {name: cupy.asarray(x) for name, x in values.items()} | {"np": cupy}
        for line in tqdm(wanted, storage, leave=False, disable=None):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", ".*qarray is (using|computing)")  # a kernel could not be built
                rows += _timed(line, f"{line}  {storage} {'x'.join(map(str, floats['a'].shape))}", sides, peer, setup)
    yield from sorted(rows, key=lambda row: row.value)
    for kind in ("all", *sorted({row.note for row in rows})):
        of_kind, (mean, least) = [row for row in rows if kind in ("all", row.note)], targets.get(kind, (None, None))
        title, worst = f"{elements:,} elements, {kind} ({len(of_kind)})", min(of_kind, key=lambda row: row.value)
        yield Row(f"{title}: mean", peer, statistics.geometric_mean(row.value for row in of_kind), mean)
        yield Row(f"{title}: worst", peer, worst.value, least, note=worst.work)


def _function(line: str, names: dict[str, Any]) -> Callable[[], Any]:
    """A statement gets an array of its own to change, and gives it."""
    if line not in lines.STATEMENTS:
        return eval(f"lambda: {line}", names)
    names = names | {"t": names["t"].copy()}
    exec(f"def change(t=t): {line}; return t", names)
    return names["change"]


def _timed(line: str, work: str, sides: dict[str, dict[str, Any]], peer: str, setup: Setup) -> list[Row]:
    calls = {side: _function(line, names) for side, names in sides.items()}
    waits = {QARRAY: qa.synchronize, peer: lambda: None}
    if peer == "CuPy":
        waits[peer] = sides[peer]["np"].cuda.runtime.deviceSynchronize
        with qa.options(fallback="error"):  # which on a GPU would only time the host
            if not (_runs(_function(line, sides[QARRAY])) and _runs(calls[peer])):
                return []
    with qa.trace() as trace:
        found = calls[QARRAY]()
    require(QARRAY, work, agrees(line, found, calls["NumPy"](), sides["NumPy"]), "it differs from NumPy's result")
    variants = {event.variant for event in trace.events}
    is_fallback = "fallback" in variants or {event.op for event in trace.events} == {"dequantize"}
    kind = "fallback" if is_fallback else "kernel" if variants else "view"
    if peer == "CuPy" and kind == "kernel":
        operands = [sides[QARRAY].get(name) for name in calls[QARRAY].__code__.co_names]
        crossing = [*operands, *(found if isinstance(found, (tuple, list)) else [found])]
        kind = "crossing" if sum(x.nbytes for x in crossing if type(x) is np.ndarray) >= _CROSSING else kind
    del found
    seconds = _best_seconds({side: (calls[side], wait) for side, wait in waits.items()}, setup.budget(_TURN))
    return [Row(work, peer, seconds[peer] / seconds[QARRAY], note=kind, charted=False, seconds=(*seconds.values(),))]


def _runs(call: Callable[[], Any]) -> bool:
    """CuPy lacks some of NumPy, and qarray may be told to refuse its fallback."""
    with contextlib.suppress(Exception):
        call()
        return True
    return False


def _best_seconds(rivals: dict[str, tuple[Callable[[], Any], Callable[[], Any]]], turn: float) -> dict[str, float]:
    """Each side's best turn. Once both are warm, the first round finds how many calls fill one."""
    best = dict.fromkeys(rivals, np.inf)
    for call, wait in rivals.values():
        calls, deadline = iter(range(_WARMING)), time.perf_counter() + 20 * turn
        while time.perf_counter() < deadline and next(calls, None) is not None:
            call()
            wait()
    for _ in range(_ROUNDS + 1 if turn else 1):
        for side, (call, wait) in rivals.items():
            calls = range(int(turn / best[side]) + 1)
            wait()
            if turn and side == QARRAY and "NumPy" in rivals and not is_idle():  # BLAS leaves its threads spinning
                until_idle()
                call()
                wait()
            began = time.perf_counter()
            for _ in calls:
                call()
            wait()
            best[side] = min(best[side], (time.perf_counter() - began) / len(calls))
        if min(best.values()) > 50 * turn:
            break
    return best
