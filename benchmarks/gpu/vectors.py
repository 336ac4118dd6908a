"""1 to 16 rows times large weights, stored as (inputs, outputs) and as (outputs, inputs). The bytes are the weights'.

uint8 rows and their results are resident. float32 rows are ndarrays, so they and their results cross the bus.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from checks import check, check_floats, unrounded
from rows import QARRAY, Row, Setup

import qarray as qa

from .bench import Bench, grid_for

BLOCK = 32
TARGETS = {"int8": 0.8, "int4": 0.65}


def weights(bench: Bench, storage: str, side: int, summed: int) -> tuple[qa.QArray, torch.Tensor, torch.Tensor]:
    """int8 with a scale per output, or int4 in blocks along the `summed` axis; its codes; and its values."""
    codes = bench.codes(storage, side, side)
    if storage == "int8":
        scale = bench.scales(0.002, side)
        return bench.resident(codes, scale, axis=1 - summed), codes, codes.double() * scale.unsqueeze(summed)
    scale = bench.scales(0.03, *((side, side // BLOCK) if summed else (side // BLOCK, side)))
    q = bench.resident(codes, scale, axis=summed, block_size=BLOCK, storage=storage)
    return q, codes, codes.double() * scale.repeat_interleave(BLOCK, summed)


def one_matrix(bench: Bench, storage: str, transposed: bool) -> Iterator[Row]:
    side, counts = bench.setup.size((16384, (1, 4, 8, 16)), (256, (1, 16)))
    w, codes, values = (x.T if transposed else x for x in weights(bench, storage, side, int(transposed)))
    name = f"@ {'w.T' if transposed else 'w'}, {side}² {storage}"
    calls = {}
    for count in counts:
        work, a = f"{count} x uint8 {name}", bench.codes("uint8", count, side)
        left, centred = bench.resident(a, 0.021, 121), a.double() - 121
        if storage == "int8":
            calls[work] = partial(qa.matmul, left, w)
            check(QARRAY, work, bench.tensor(calls[work]()), centred @ codes.double())
        else:
            real = centred * float(np.float32(0.021)) @ values
            grid = grid_for(real)
            calls[work] = partial(qa.matmul, left, w, qtype=grid)
            check(QARRAY, work, bench.tensor(calls[work]()), unrounded(real, grid), 0.505)  # a float32 sum, rounded
    for count in counts:
        work, x = f"{count} x float32 {name}", torch.randn(count, side, device=bench.where)
        calls[work] = partial(qa.matmul, x.cpu().numpy(), w)
        check_floats(QARRAY, work, bench.tensor(calls[work]()), x.double() @ values)
    for row in bench.beside_copy({work: (call, w.nbytes, TARGETS[storage]) for work, call in calls.items()}):
        yield replace(row, charted=int(row.work.split()[0]) in (counts[0], counts[-1]))


def measure(setup: Setup) -> Iterator[Row]:
    bench = Bench(setup)
    for storage in TARGETS:
        for transposed in (False, True):
            yield from one_matrix(bench, storage, transposed)
