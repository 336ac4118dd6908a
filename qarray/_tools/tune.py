"""`python -m qarray tune`: times every variant and tile on every class of product, and saves the fastest."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _devices
from .._array import QArray
from .._devices import synchronize
from .._engine import planning
from .._interop.files import atomic
from .._options import options
from ..cl import registry, tuned
from ..cl.families import FAMILIES
from ..cl.gemm.family import GEMM
from ..cl.registry import Choice, ShapeClass

_ROUNDS, _SECONDS = 5, 0.02
# A GPU's products are longer and deeper, so that it is the kernel that is timed.
_GPU_GROWTH = 4
# The table's own choice stays unless another is this much faster, which noise seldom makes it.
_MARGIN = 1.03


def tune(device: str) -> Iterator[str]:
    backend: Any = _devices.named(device)
    if backend.device == "numpy":
        raise RuntimeError("there is nothing to tune without an OpenCL device")
    yield tuned.key_of(backend.device)
    best = {}
    for family in (
        family for family in FAMILIES if family.sample and all(limit.samples for limit in family.classes.values())
    ):
        variants = [v for v in family.variants if v.supports(backend.features) and v.name != "depthwise"]
        if family is GEMM:  # beside any other, the portable kernel only takes long to lose
            variants = [variant for variant in variants if variant.name not in ("reduction", "popcount")]
            variants = [variant for variant in variants if variant.needs] or variants
        every = [chosen for variant in variants for chosen in variant.choices(backend.tuning)]
        for name, limit in family.classes.items():
            seconds = _timed(backend, name, limit, every, is_exact=family is GEMM)
            usual = next(chosen for chosen in registry.ranked(variants, backend.tuning, {}, name) if chosen in seconds)
            winner = min(seconds, key=lambda chosen: seconds[chosen] / (_MARGIN if chosen == usual else 1))
            best[name] = winner.as_json
            tile = f" {winner.tile.rows} x {winner.tile.columns}" if winner.tile.rows else ""
            yield f"  {name:<14}{winner.variant.name}{tile}, {seconds[usual] / seconds[winner]:.2f}x the default"
    path = tuned.path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(str(path)) as file:
        file.write(json.dumps(tuned.saved() | {tuned.key_of(backend.device): best}, indent=1).encode())
    yield f"saved to {path}; delete that file to go back to the defaults"


def _timed(backend: Any, name: str, limit: ShapeClass, every: list[Choice], is_exact: bool) -> dict[Choice, float]:
    """Each working choice's least time, as a geometric mean over the class's samples. The choices take turns."""
    rng = np.random.default_rng(0)
    growth = _GPU_GROWTH if backend.device.kind == "gpu" else 1
    least: dict[Choice, list[float]] = {chosen: [math.inf] * len(limit.samples) for chosen in every}
    for i, (m, k, n) in enumerate(limit.samples):
        bounded = limit.rows, math.inf, limit.columns
        m, k, n = (x * growth if bound == math.inf else x for x, bound in zip((m, k, n), bounded))
        if m * n > limit.outputs:
            m, n = m // growth, n // growth
        a = QArray(rng.integers(0, 256, (m, k), np.uint8), 1, storage="uint8" if is_exact else "float32")
        b = QArray(rng.integers(-128, 128, (k, n), np.int8), 1)
        for chosen in every * _ROUNDS:
            backend.tuned = {name: chosen.as_json}
            planning.forget()
            with options(device=backend.device, variant=chosen.variant.name):
                try:
                    least[chosen][i] = min(least[chosen][i], _seconds(a, b))
                except (KeyError, ValueError, RuntimeError):  # it fails its check, or does not take these shapes
                    least.pop(chosen, None)
    if not least:
        raise RuntimeError(f"no variant works for the class {name!r}; `python -m qarray selftest` shows why")
    return {chosen: math.prod(seconds) ** (1 / len(seconds)) for chosen, seconds in least.items()}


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
