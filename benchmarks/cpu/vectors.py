"""A float32 vector times large int8 and int4 weights, stored as (inputs, outputs) and as (outputs, inputs)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from checks import check_floats
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

import qarray as qa

FLOATS, BLOCK = "NumPy float32", 32


def weights(storage: str, side: int, summed: int) -> tuple[qa.QArray, np.ndarray]:
    """int8 with a scale per output, or int4 in blocks along the `summed` axis; and the same values as floats."""
    rng = np.random.default_rng(0)
    if storage == "int8":
        codes, scale = rng.integers(-128, 128, (side, side), np.int8), rng.uniform(0.5, 1.5, side).astype(np.float32)
        return qa.QArray(codes, scale, axis=1 - summed), codes * np.expand_dims(scale, summed)
    codes = rng.integers(-8, 8, (side, side), np.int8)
    scale = rng.uniform(0.5, 1.5, (side, side // BLOCK) if summed else (side // BLOCK, side)).astype(np.float32)
    return qa.QArray(codes, scale, axis=summed, block_size=BLOCK, storage=storage), codes * scale.repeat(BLOCK, summed)


def one_case(setup: Setup, storage: str, transposed: bool, target: float) -> Row:
    side = setup.size(8192, 256)
    work = f"x @ {'w.T' if transposed else 'w'}, {side}² {storage}"
    q, w = (matrix.T if transposed else matrix for matrix in weights(storage, side, int(transposed)))
    x = np.random.default_rng(1).standard_normal(side, np.float32)
    truth = np.einsum("k,kn->n", x, w, dtype=np.float64)
    rivals = {QARRAY: lambda: x @ q, FLOATS: lambda: x @ w}
    for name, call in rivals.items():
        check_floats(name, work, call(), truth)
    return beside(work, FLOATS, median_seconds(rivals, setup.budget(2)), target)


def measure(setup: Setup) -> Iterator[Row]:
    for storage, target in (("int8", 3), ("int4", 4)):
        for transposed in (False, True):
            yield one_case(setup, storage, transposed, target)
