"""Work that memory bounds: elementwise operations, requantizing and reductions. Bytes are those read and written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from checks import ROUNDED, check, check_fit, require, unrounded
from rows import QARRAY, Row, Setup
from timing import enqueue_seconds

import qarray as qa

from .bench import Bench

A, B, SUM = qa.QType("uint8", 0.021, 121), qa.QType("uint8", 0.033, 131), qa.QType("uint8", 0.047, 127)
CHAINED, WIDE = qa.QType("uint8", 0.05, 0), qa.QType("int32", 7e-6, 0)
PIECES = 8  # ground truth takes eight bytes an element, so it is made a piece at a time


def chain(x: Any, y: Any) -> Any:
    return (x * y + 0.5 * x - y).clip(0, None)


def values(codes: torch.Tensor, grid: qa.QType) -> Iterator[torch.Tensor]:
    return ((piece.double() - int(grid.offset)) * float(grid.scale) for piece in codes.chunk(PIECES))


def measure(setup: Setup) -> Iterator[Row]:
    bench, power = Bench(setup), setup.size(30, 16)
    count = 1 << power
    a, b = bench.codes("uint8", count), bench.codes("uint8", count)
    # Only one element is the largest, so that a reduction that skips some can be caught.
    a.clamp_(max=254)
    a[-3] = 255
    sums = bench.integers(-(1 << 20), 1 << 20, count // 4)
    x, y, wide = (bench.resident(codes, q.scale, int(q.offset)) for codes, q in ((a, A), (b, B), (sums, WIDE)))
    fused = qa.fuse(chain, qtype=CHAINED)

    def reals(function: Callable[..., torch.Tensor]) -> Iterator[torch.Tensor]:
        return map(function, values(a, A), values(b, B))

    def check_codes(work: str, result: qa.QArray, grid: qa.QType, truth: Iterator[torch.Tensor]) -> None:
        for codes, real in zip(bench.tensor(result).chunk(PIECES), truth, strict=True):
            check(QARRAY, work, codes, unrounded(real, grid), ROUNDED)

    cases = {}
    for work, call, nbytes, grid, truth in [
        (f"add 2^{power}, named grid", lambda: qa.add(x, y, qtype=SUM), 3 * count, SUM, reals(torch.add)),
        (f"fused chain of 5, 2^{power}", lambda: fused(x, y), 3 * count, CHAINED, reals(chain)),
        (
            f"quantize 2^{power - 2} int32 to uint8",
            lambda: qa.quantize(wide, SUM),
            count // 4 * 5,
            SUM,
            values(sums, WIDE),
        ),
    ]:
        check_codes(work, call(), grid, truth)
        cases[work] = (call, nbytes, 0.9)

    fitted, result = f"add 2^{power}, fitted: two passes", qa.add(x, y, qtype="uint8")
    ends = [float(end) for real in reals(torch.add) for end in torch.aminmax(real)]
    check_fit(fitted, result.qtype, min(ends), max(ends))
    check_codes(fitted, result, result.qtype, reals(torch.add))
    cases[fitted] = (lambda: qa.add(x, y, qtype="uint8"), 5 * count, None)

    for name, reduce, combine in (("sum", np.sum, sum), ("max", np.max, max)):
        work, found = f"{name} of 2^{power}", float(reduce(x))
        exact = combine(float(getattr(real, name)()) for real in values(a, A))
        require(QARRAY, work, math.isclose(found, exact, rel_tol=1e-6), f"{found} is not {exact}")
        cases[work] = (getattr(x, name), count, 0.9)

    rows = {row.work: row for row in bench.beside_copy(cases)}
    yield from rows.values()

    # A host that waited for the range would be held for the first pass: two fifths of the whole.
    whole, held = rows[fitted].seconds[0], enqueue_seconds(cases[fitted][0], 1, setup.size(15, 1))
    note = f"returns after {held * 1e6:.0f} of {whole * 1e6:.0f} µs"
    yield Row(
        "a fitted add returns without waiting", "its time on the device", whole / held, 4, note=note, charted=False
    )
