"""Softmax, norms, reductions, sorting and `matmul_topk`, of uint8 and of float16. Reductions end on the host."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from checks import ROUNDED, check, check_fit, check_floats, unrounded
from rows import QARRAY, shape_name

import qarray as qa

from ..cases import Case, Dice
from . import cases

TITLE, PEER, TARGETS = "rows, reductions, sorts", cases.PEER, (1.3, 0.7)

NORMS = {
    "layer_norm": (lambda q, _: qa.nn.layer_norm(q, q.shape[-1:]), lambda x, _: F.layer_norm(x, x.shape[-1:])),
    "rms_norm": (
        lambda q, _: qa.nn.rms_norm(q, q.shape[-1:], eps=1e-6),
        lambda x, _: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    ),
}
ALONG = {
    "softmax": (qa.nn.softmax, torch.softmax),
    "sum": (np.sum, lambda x, axis: x.sum(axis).cpu()),
    "max": (np.max, torch.amax),
    "std": (np.std, lambda x, axis: x.std(axis, correction=0).cpu()),
    "sort": (np.sort, lambda x, axis: x.sort(axis).values),
}


def draw(dice: Dice) -> Case:
    name = dice.pick(*NORMS, *ALONG, "softmax", "matmul_topk")
    if name == "matmul_topk":
        return search(dice)
    # Sorting takes far longer for each element, and the others write as much as they read.
    least = cases.ELEMENTS // {"sort": 16, "softmax": 2, **dict.fromkeys(NORMS, 2)}.get(name, 1)
    (ours, peer), shape, storage = (NORMS | ALONG)[name], dice.shape(least, 3 * least), dice.pick("uint8", "float16")
    axis = dice.pick(-1, -1, *range(len(shape)))

    def both(stored: tuple[int, ...]) -> list:
        if storage == "float16":
            return cases.halves(dice, stored)
        codes = cases.codes(dice, stored, storage)
        return [(codes.to(torch.float16) - 121) / 32, cases.resident(dice, codes, 1 / 32, 121)]

    layout, (x, q) = dice.view(shape, both)
    work = f"{name} {shape_name(shape)} {storage}{layout}" + f", axis {axis}" * (name in ALONG)
    result, truth = ours(q, axis), peer(x.double(), axis).to(cases.WHERE)
    if name in ("max", "sort"):
        check(QARRAY, work, cases.tensor(np.asarray(result)), truth)
    elif isinstance(result, qa.QArray) and result.qtype.storage == "uint8":
        check_fit(work, result.qtype, float(truth.min()), float(truth.max()))
        check(QARRAY, work, cases.tensor(result), unrounded(truth, result.qtype), ROUNDED + 0.002)
    else:
        check_floats(QARRAY, work, cases.tensor(result), truth, 1e-5 + 2.0**-11 * isinstance(result, qa.QArray))
    return Case(work, lambda: ours(q, axis), [lambda: peer(x, axis)])


def search(dice: Dice) -> Case:
    m, depth, k = dice.size(1, 1024), dice.size(64, 1536), dice.pick(1, 10, 10, 100)
    n = dice.size(cases.ELEMENTS // max(depth, 4 * m), 4 * cases.ELEMENTS // max(depth, 4 * m)) + k
    stored, scale = cases.codes(dice, (n, depth), "int8"), (torch.rand(n, **cases.generator(dice)) + 0.5) / 256
    index, values = cases.resident(dice, stored, scale, axis=0).T, (stored * scale[:, None]).T
    (x, queries), w = cases.halves(dice, (m, depth)), values.half()
    if dice.pick(False, True):
        codes = cases.codes(dice, (m, depth), "int8")
        x, queries = codes.half() / 32, cases.resident(dice, codes, 1 / 32)
    work = f"matmul_topk {shape_name((m, depth, n))} {queries.qtype.storage} x int8, k = {k}"
    scores, found = x.double() @ values.double(), qa.matmul_topk(queries, index, k)
    for result in (scores.gather(1, cases.tensor(found.indices)), cases.tensor(np.asarray(found.values))):
        check_floats(QARRAY, work, result, scores.topk(k).values, 2.0**-10)
    return Case(work, lambda: qa.matmul_topk(queries, index, k), [lambda: (x @ w).topk(k).indices.cpu()])
