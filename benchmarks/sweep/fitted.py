"""Fitted elementwise work, reductions, softmax, norms and sorting, from 250,000 elements."""

from __future__ import annotations

from typing import Any

import numpy as np
from checks import ROUNDED, check, check_fit, check_floats, unrounded
from rows import QARRAY, shape_name

import qarray as qa

from .cases import Case, Dice

TITLE, PEER, TARGETS = "fitted, reductions, rows", "NumPy float32", (2, 0.8)


def softmax(x: Any, axis: int) -> Any:
    if isinstance(x, qa.QArray):
        return qa.nn.softmax(x, axis)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x: Any, _: int) -> Any:
    if isinstance(x, qa.QArray):
        return qa.nn.layer_norm(x, x.shape[-1:])
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


WHOLE = {
    "add": lambda x, _: x + x[::-1],
    "multiply": lambda x, _: x * x[..., :1],
    "exp": lambda x, _: np.exp(x),
    "tanh": lambda x, _: np.tanh(x),
    "layer_norm": layer_norm,
}
ALONG = {"sum": np.sum, "mean": np.mean, "max": np.max, "std": np.std, "argmax": np.argmax}
ALONG |= {"softmax": softmax, "sort": np.sort}


def draw(dice: Dice, result: str | None = "uint8") -> Case:
    (name, plain), shape = dice.pick(*(WHOLE | ALONG).items()), dice.shape(250_000, 2**24)
    axis = dice.pick(-1, -1, *range(len(shape)))

    def function(x: Any, axis: int) -> Any:
        with qa.options(result=result):
            return plain(x, axis)

    def both(stored: tuple[int, ...]) -> list:
        codes = dice.codes(stored, "uint8")
        return [(codes - np.float32(121)) * np.float32(0.021), qa.QArray(codes, 0.021, 121)]

    layout, (x, q) = dice.view(shape, both)
    work = f"{name} {shape_name(shape)}{layout}" + f", axis {axis}" * (name in ALONG)
    found, truth = function(q, axis), plain(x.astype(float), axis)
    if name in ("max", "argmax", "sort"):
        check(QARRAY, work, np.asarray(found), truth)
    elif isinstance(found, qa.QArray) and found.qtype.storage == "uint8":
        check_fit(work, found.qtype, truth.min(), truth.max())
        check(QARRAY, work, found.codes, unrounded(truth, found.qtype), ROUNDED + 0.002)
    else:
        check_floats(QARRAY, work, np.asarray(found), truth)
    return Case(work, lambda: function(q, axis), [lambda: plain(x, axis)])
