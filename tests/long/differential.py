"""Compares a device with the reference, and with plain NumPy, on random cases. It takes too long for CI.

    python tests/long/differential.py --device cpu --cases 100000 --jobs 2

Compiling costs far more than running, so cases come in families that share their programs. Each geometry in a
family runs four times in a row while its operands are kept, written or replaced, which shows up stale caches.
The seed, the size of a family and the device's variants settle what case each number is.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import truth
from long import families
from long.operands import Array

import qarray as qa
from qarray import _devices
from qarray.cl.gemm.family import dense

REPEATS = 4
ROUNDS = 8  # families of each kind, unless their size is given: enough to meet every operation
TRACE_EVERY = 25  # geometries; a trace waits for each kernel, which would hide faults of ordering
MOST_SHOWN = 3  # mismatches in one family


class Run(NamedTuple):
    device: str
    variants: tuple
    seed: int
    per_family: int

    def command(self, cases):
        return (
            f"python tests/long/differential.py --device {self.device} --seed {self.seed} "
            f"--per-family {self.per_family} --start {cases.start} --cases {len(cases)}"
        )


def differing(what, found, expected, good=None):
    """Yields a description of the first difference, if there is one."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        yield f"{what}: shape {found.shape}, not {expected.shape}"
        return
    good = (found == expected) | ((found != found) & (expected != expected)) if good is None else good()
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        yield f"{what}: {np.sum(~good)} of {good.size} differ; at {at}, {found[at]!r}, not {expected[at]!r}"


def against_reference(what, found, expected):
    if type(found) is not type(expected) or found.dtype != expected.dtype:
        yield f"{what}: {type(found).__name__} of {found.dtype}, not {type(expected).__name__} of {expected.dtype}"
    elif not isinstance(found, qa.QArray):
        yield from differing(what, found, expected)
    elif found.qtype != expected.qtype:
        yield f"{what}: {found.qtype}, not {expected.qtype}"
    else:
        yield from differing(f"codes of {what}", found.codes, expected.codes)


def against_truth(found, expected, saturates):
    if expected.codes is not None:
        yield from differing("sums, against plain NumPy", found.codes, expected.codes)
        return
    real, bound = expected.real, expected.slack
    if isinstance(found, qa.QArray):
        qtype = found.qtype
        scale, offset = truth.parameters(qtype, found.shape)
        scale = scale.astype(np.float64)
        if saturates and real.shape == found.shape:
            real = np.clip(real, *((limit - offset) * scale for limit in truth.limits(qtype.storage)))
        # A code of 16 bits or more also shows the float32 rounding of its offset.
        found, bound = (found.codes - offset) * scale, bound + (expected.steps + 2e-7 * np.abs(offset)) * scale
    found = np.asarray(found, np.float64)
    yield from differing("values, against plain NumPy", found, real, lambda: np.abs(found - real) <= bound)


def against_trace(events, device, variant):
    if others := {f"{event.op} on {event.device}" for event in events if event.device != device}:
        yield f"the trace shows {sorted(others)}"
    if variant is not None and variant not in {event.variant for event in events}:
        yield f"the trace shows no kernel of variant {variant}"


def faults(geometry, device, variant, traced):
    """Runs one case, and yields what is wrong with it."""
    operands = geometry.operands

    def call(side):
        return geometry.call(**{name: operand.on(side) for name, operand in operands.items()})

    known = geometry.truth and geometry.truth()
    tracing = qa.trace() if traced else contextlib.nullcontext()
    with qa.options(device=device, variant=variant, fallback="error"), tracing as ran:
        found = call(0)
    with qa.options(device="numpy"):
        if traced:
            yield from against_trace(ran.events, device, variant if geometry.identical else None)
        if known:
            yield from against_truth(found, known, "qtype" in operands or "out" in operands)
        if geometry.identical:
            yield from against_reference("the result", found, call(1))
        for name, operand in operands.items():
            if isinstance(operand, Array) and found is operand.on(0) and geometry.identical:
                yield from against_reference(f"the whole array under {name}", *operand.bases)


def run_family(run, cases):
    """The counts of `cases`, which lie in one family, and their mismatches."""
    family, kinds = cases.start // run.per_family, families.kinds(run.variants)
    rounds, place = divmod(family, len(kinds))
    kind, variant = kinds[place]
    turn = rounds * kinds.count(kinds[place]) + kinds[:place].count(kinds[place]) + run.seed
    draw = kind(np.random.default_rng([run.seed, 0, family]), turn)
    counts, mismatches = Counter(), []
    for first in range(cases.start - cases.start % REPEATS, cases.stop, REPEATS):
        rng = np.random.default_rng([run.seed, 1, first])
        geometry = draw(rng)
        for case in range(first, min(first + REPEATS, cases.stop)):
            traced = case % run.per_family % (TRACE_EVERY * REPEATS) == REPEATS - 1
            try:
                for i, operand in enumerate(geometry.operands.values()):
                    operand.change(rng, (run.device, "numpy"), fresh=i == 0)
                found = list(faults(geometry, run.device, variant, traced))
            except Exception:
                found = [traceback.format_exc(limit=-3)]
            counts[geometry.op, variant or "default"] += case in cases
            if found:
                described = [f"{name} = {operand}" for name, operand in geometry.operands.items()]
                lines = [*found, *described, run.command(range(first, case + 1))]
                mismatches.append("\n    ".join([f"case {case}: {geometry.op}, {variant or 'default'}", *lines]))
                break  # the two sides may no longer hold the same operands
    return counts, mismatches


def outcomes(run, pieces, jobs):
    if jobs == 1:
        yield from (run_family(run, cases) for cases in pieces)
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run_family, run, cases) for cases in pieces]
        for cases, future in zip(pieces, futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                yield Counter(), [f"a process died before this family ended\n    {run.command(cases)}"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default=qa.devices()[0], choices=qa.devices())
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--start", type=int, default=0, help="the number of the first case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--per-family", type=int, help=f"cases in a family; by default each kind gets {ROUNDS}")
    given = parser.parse_args(arguments)
    variants = ()
    if given.device != "numpy":
        features = _devices.named(given.device).features
        variants = tuple(variant.name for variant in dense(features))
    per_family = given.per_family or REPEATS * max(given.cases // (ROUNDS * len(families.kinds(variants)) * REPEATS), 1)
    if per_family % REPEATS or min(per_family, given.cases, given.jobs) < 1 or min(given.start, given.seed) < 0:
        parser.error(f"counts must be positive, and --per-family a multiple of {REPEATS}")
    run, start, stop = Run(str(given.device), variants, given.seed, per_family), given.start, given.start + given.cases
    firsts = range(start - start % per_family, stop, per_family)
    pieces = [range(max(first, start), min(first + per_family, stop)) for first in firsts]

    began, counts, wrong = time.perf_counter(), Counter(), 0
    for done, (more, mismatches) in enumerate(outcomes(run, pieces, given.jobs), 1):
        counts += more
        for mismatch in mismatches[:MOST_SHOWN]:
            print("MISMATCH", mismatch, flush=True)
        wrong += len(mismatches)
        if done % 25 == 0:
            print(f"{counts.total():,} cases, {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
    print(f"{'operation':<28}{'variant':<10}{'cases':>8}")
    for (op, variant), count in sorted(counts.items()):
        print(f"{op:<28}{variant:<10}{count:>8,}")
    print(
        f"{counts.total():,} cases in {len(pieces)} families on {run.device}, seed {run.seed}, "
        f"{time.perf_counter() - began:.0f} s: {wrong} mismatches"
    )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
