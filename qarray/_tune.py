"""`python -m qarray tune`: times every variant and tile on every class of product, and saves the fastest."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _devices
from ._array import QArray
from ._devices import synchronize
from ._engine import planning
from ._io import atomic
from ._options import options
from .cl import choice
from .cl.choice import Choice
from .cl.tuning import CLASSES

_ROUNDS, _SECONDS = 5, 0.02
# A GPU's products are longer and deeper, so that it is the kernel that is timed.
_GPU_GROWTH = 4
# The table's own choice stays unless another is this much faster, which noise seldom makes it.
_MARGIN = 1.03


def tune(device: str) -> Iterator[str]:
    backend: Any = _devices.named(device)
    if backend.device == "numpy":
        raise RuntimeError("there is nothing to tune without an OpenCL device")
    yield choice.key_of(backend.device)
    variants = [variant for variant in backend.variants if variant.needs] or backend.variants
    every = [Choice(variant, tile) for variant in variants for tile in choice.tiles_of(variant, backend.tuning)]
    best = {}
    for name in CLASSES:
        usual = next(choice.ranked(backend.variants, backend.tuning, {}, name))
        seconds = _timed(backend, name, every)
        winner = min(seconds, key=lambda chosen: seconds[chosen] / (_MARGIN if chosen == usual else 1))
        best[name] = choice.as_json(winner)
        gain = f", {seconds[usual] / seconds[winner]:.2f}x the default" if usual in seconds else ""
        yield f"  {name:<8} {winner.variant.name} {winner.tile.rows} x {winner.tile.columns}{gain}"
    path = choice.path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(str(path)) as file:
        file.write(json.dumps(choice.saved() | {choice.key_of(backend.device): best}, indent=1).encode())
    yield f"saved to {path}; delete that file to go back to the defaults"


def _timed(backend: Any, name: str, every: list[Choice]) -> dict[Choice, float]:
    """Each choice's least time, as a geometric mean over the class's samples. The choices take turns."""
    rng, limit = np.random.default_rng(0), CLASSES[name]
    growth = _GPU_GROWTH if backend.device.kind == "gpu" else 1
    least: dict[Choice, list[float]] = {chosen: [math.inf] * len(limit.samples) for chosen in every}
    for i, (m, k, n) in enumerate(limit.samples):
        bounded = limit.rows, math.inf, limit.columns
        m, k, n = (x * growth if bound == math.inf else x for x, bound in zip((m, k, n), bounded))
        if m * n > limit.outputs:
            m, n = m // growth, n // growth
        a = QArray(rng.integers(0, 256, (m, k), np.uint8), 1)
        b = QArray(rng.integers(-128, 128, (k, n), np.int8), 1)
        for chosen in every * _ROUNDS:
            backend.tuned = {name: choice.as_json(chosen)}
            planning.forget()
            with options(device=backend.device, variant=chosen.variant.name):
                if chosen in least and _works(backend, name, chosen):
                    least[chosen][i] = min(least[chosen][i], _seconds(a, b))
                else:
                    least.pop(chosen, None)
    return {chosen: math.prod(seconds) ** (1 / len(seconds)) for chosen, seconds in least.items()}


def _works(backend: Any, name: str, chosen: Choice) -> bool:
    try:
        return backend.choose(name, np.dtype("uint8"), np.dtype("int8")) == chosen
    except RuntimeError:
        return False


def _seconds(a: QArray, b: QArray) -> float:
    for _ in range(2):
        a @ b
    synchronize()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < _SECONDS:
        for _ in range(4):
            a @ b
        synchronize()
        calls += 4
    return (time.perf_counter() - began) / calls
