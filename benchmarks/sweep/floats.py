"""Float rows times 4- and 8-bit weights."""

from __future__ import annotations

import numpy as np
from checks import check_floats
from rows import QARRAY, shape_name

import qarray as qa

from .cases import Case, Dice

TITLE, PEER, TARGETS = "floats x quantized", "NumPy float32", (1.1, 0.8)


def draw(dice: Dice, precision: str = "highest") -> Case:
    return product(dice, *dice.product(), dice.pick("int8", "int8", "uint8", "int4", "int4", "uint4"), precision)


def few_rows(dice: Dice, storage: str) -> Case:
    """The weights take 128 to 512 MB as floats."""
    depth = dice.size(2048, 16384)
    return product(dice, dice.size(1, 4), depth, dice.size(2**25 // depth, 2**27 // depth), storage)


def product(dice: Dice, rows: int, depth: int, columns: int, storage: str, precision: str = "highest") -> Case:
    name, q, w = dice.weights(depth, columns, storage)
    layout, (x,) = dice.view(dice.rows(rows, depth), lambda shape: [dice.rng.standard_normal(shape, np.float32)])
    work = f"{shape_name((*x.shape, columns))} float32{layout} x {name}"
    truth = x.astype(float) @ w.astype(float)

    def rounding() -> np.ndarray:
        with qa.options(precision="half"):
            return x @ q

    ours = rounding if precision == "half" else lambda: x @ q
    check_floats(QARRAY, work, ours(), truth, *[2e-3] * (precision == "half"))
    check_floats(PEER, work, x @ w, truth)
    # NumPy multiplies a batch one matrix at a time, so it is also given all the rows at once.
    return Case(work, ours, [lambda: x @ w, lambda: x.reshape(rows, depth) @ w][: x.ndim - 1])
