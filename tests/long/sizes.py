"""Checks at sizes that take too long for CI. Each exits with 1 if it fails.

python tests/long/sizes.py --device cpu huge      arrays of more than 2**31 elements, checked exactly
python tests/long/sizes.py --device cpu bounded   100,000 operations leave nothing behind
python tests/long/sizes.py --device cpu growth    time and memory at ten times the work
"""

import argparse
import functools
import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import qarray as qa
from qarray import _devices

# A prime, so that a position that has wrapped at any power of two holds another value.
PERIOD = 1009
GRID = qa.QType("int8", 1)
MB = 1 << 20


def memory(field):
    """This process's `VmRSS` or its peak, `VmHWM`, in bytes. Linux only."""
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def held(device):
    """The counts of queued launches and of compiled programs."""
    backend = _devices.named(device)
    return len(backend._in_flight), len(backend.programs.built)


def expect(what, found, expected):
    if not np.array_equal(found, expected):
        raise AssertionError(f"{what}: {found}, not {expected}")


def expect_rows(what, q, rows):
    """Checks every code of `q`, a piece at a time. `rows(indices)` gives the right ones."""
    step = max(16 * MB // q.shape[1], 1)
    for first in range(0, len(q), step):
        indices = np.arange(first, min(first + step, len(q)))
        expect(f"{what}, rows {first} on", q[first : first + step].codes, rows(indices))


class Pattern:
    """Codes of shape (rows, PERIOD): a number for each row plus one for each column."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        self.down = rng.integers(-30, 31, (size // PERIOD + 1, 1), np.int8)
        self.across = rng.integers(0, 61, PERIOD, np.int8)
        self.shape = (len(self.down), PERIOD)

    def rows(self, indices):
        return self.down[indices] + self.across

    def array(self):
        return qa.add(qa.QArray(self.down, 1), qa.QArray(self.across, 1), qtype=GRID)


def huge_quantize(size):
    pattern = Pattern(size)
    line = pattern.across.astype(np.float32) - 20
    line[7] = 127  # so that the fitted scale is 1
    floats = np.tile(line, (pattern.shape[0], 1))
    for qtype in (GRID, "int8"):
        q = qa.quantize(floats, qtype)
        expect("the scale", q.scale, 1)
        expect_rows("quantize", q, lambda at: np.broadcast_to(line.astype(np.int8), (len(at), PERIOD)))
        del q


def huge_elementwise(size):
    pattern = Pattern(size)
    q = pattern.array()
    expect_rows("a broadcast sum", q, pattern.rows)
    last = len(q) - 1
    difference = qa.subtract(q, q[::-1], qtype=GRID)
    expect_rows("a difference", difference, lambda at: pattern.rows(at) - pattern.rows(last - at))
    del difference
    flat = q.reshape(-1)
    flat += 3
    expect_rows("a sum in place", q, lambda at: pattern.rows(at) + 3)


def huge_reductions(size):
    pattern = Pattern(size)
    q, (rows, columns) = pattern.array(), pattern.shape
    down, across = pattern.down[:, 0].astype(np.int64), pattern.across.astype(np.int64)
    expect("sum", q.sum(), np.float32(down.sum() * columns + across.sum() * rows))
    expect("sums of rows", q.sum(1), (down * columns + across.sum()).astype(np.float32))
    expect("sums of columns", q.sum(0), (down.sum() + across * rows).astype(np.float32))
    expect("max of rows", q.max(1).codes, down + across.max())
    q[-2, 5] = q[-1, 9] = 120
    expect("max", q.max(), 120)
    expect("argmax", q.argmax(), (rows - 2) * columns + 5)
    expect("argmax of columns", q.argmax(0)[[5, 9]], [rows - 2, rows - 1])


def huge_factor(size, left):
    pattern = Pattern(size)
    q, w = pattern.array(), np.random.default_rng(1).integers(-128, 128, (PERIOD, 3), np.int8)
    small, wide = qa.QArray(w, 1), w.astype(np.int64)
    found = (q @ small).codes if left else (small.T @ q.T).codes.T
    expect("the product", found, pattern.down * wide.sum(0) + pattern.across @ wide)


def huge_result(size):
    rng = np.random.default_rng(2)
    kinds, b = rng.integers(-2, 3, (PERIOD, 16), np.int8), rng.integers(-3, 4, (16, math.isqrt(size) | 1), np.int8)
    a = kinds[np.arange(size // b.shape[1] + 1) % PERIOD]
    sums = (kinds.astype(np.float32) @ b).astype(np.int8)
    found = qa.matmul(qa.QArray(a, 1), qa.QArray(b, 1), qtype=GRID)
    expect_rows("the product", found, lambda at: sums[at % PERIOD])


HUGE = {
    "quantize": huge_quantize,
    "elementwise": huge_elementwise,
    "reductions": huge_reductions,
    "left-factor": functools.partial(huge_factor, left=True),
    "right-factor": functools.partial(huge_factor, left=False),
    "result": huge_result,
}


def huge(device, given):
    size, good = int((2**31 + 2**24) * given.scale), True
    print(f"{size:,} elements on {device}")
    for name in given.only or HUGE:
        began, verdict = time.perf_counter(), "exact"
        try:
            with qa.options(device=device, fallback="error"):
                HUGE[name](size)
        except (AssertionError, MemoryError) as error:  # a MemoryError names the driver's limit on one allocation
            good, verdict = False, f"{type(error).__name__}: {error}"
        seconds = time.perf_counter() - began
        print(f"{name:<14}{seconds:>7.1f} s, peak so far {memory('VmHWM') // MB:>6} MB: {verdict}", flush=True)
    return good


class Usage(NamedTuple):
    operations: int
    resident: int
    queued: int  # the most since the last record
    programs: int


def churn(device, operations, records=10):
    """Runs operations of ever new shapes and scales, reads nothing until the end, and yields `records` Usages.

    Extents are multiples of 16, so that they all take the same few programs.
    """
    rng, done, queued = np.random.default_rng(0), 0, 0
    with qa.options(device=device, fallback="error"):
        for record in range(1, records + 1):
            while done < operations * record // records:
                m, k, n = (16 * rng.integers(2, 17, 3)).tolist()
                scale = float(rng.uniform(0.5, 2))
                a, b = (qa.QArray(np.full(shape, 1, np.int8), scale) for shape in ((m, k), (k, n)))
                doubled = qa.add(a, a, qtype=qa.QType("int8", scale))
                product = doubled @ b
                narrow = product.requantize(qa.QType("int8", scale * scale * k / 8))
                narrow += narrow
                done, queued = done + 4, max(queued, held(device)[0])
            yield Usage(done, memory("VmRSS"), queued, held(device)[1])
            queued = 0
        expect("the last result", narrow.codes, np.full((m, n), 32))


def unbounded(usages, spare):
    """What still grew in the second half of a run; memory may by `spare` bytes."""
    early, late = usages[: len(usages) // 2], usages[len(usages) // 2 :]

    def grew(field, by):
        return max(getattr(usage, field) for usage in late) > max(getattr(usage, field) for usage in early) + by

    # A queue that nothing limits holds a launch for every operation so far.
    allowances = {"resident": spare, "queued": early[-1].operations // 4, "programs": 0}
    return [field for field, by in allowances.items() if grew(field, by)]


def bounded(device, given):
    print(f"{'operations':>10}{'resident MB':>13}{'most queued':>13}{'programs':>10}")
    usages = []
    for usage in churn(device, given.operations):
        usages.append(usage)
        print(f"{usage.operations:>10,}{usage.resident / MB:>13.0f}{usage.queued:>13}{usage.programs:>10}", flush=True)
    growing = unbounded(usages, 32 * MB)
    print(f"still growing: {', '.join(growing) or 'nothing'}")
    return not growing


def workload(name, times):
    """A function that does `times` the work of 16M elements, or of a product of 1024 cubed."""
    rng = np.random.default_rng(0)
    if name == "product":
        side = round(1024 * times ** (1 / 3))
        a, b = (qa.QArray(rng.integers(0, 127, (side, side), dtype), 0.01) for dtype in (np.uint8, np.int8))
        return lambda: qa.matmul(a, b, qtype=qa.QType("uint8", 8))
    size = round(2**24 * times)
    if name == "quantize":
        x = rng.random(size, np.float32)
        return lambda: qa.quantize(x, "uint8")
    a, b = (qa.QArray(rng.integers(0, 256, size, np.uint8), 0.01, 128) for _ in range(2))
    return a.sum if name == "sum" else lambda: qa.add(a, b, qtype=qa.QType("uint8", 0.02, 128))


def measured(device, name, times):
    """The least seconds of several runs, and the peak of host memory that the operands and the work took."""
    with qa.options(device=device):
        workload(name, min(times, 1 / 16))()  # the driver and its compiler are not part of the work
        qa.synchronize()
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before, work, seconds = memory("VmRSS"), workload(name, times), []
        for _ in range(8):
            began = time.perf_counter()
            work()
            qa.synchronize()
            seconds.append(time.perf_counter() - began)
    return min(seconds), max(memory("VmHWM") - before, MB)


def growth(device, given):
    print(f"{'':<10}{'1x ms':>9}{'10x ms':>9}{'ratio':>7}{'1x MB':>9}{'10x MB':>9}{'ratio':>7}")
    worst = 0
    for name in ("add", "sum", "quantize", "product"):
        found = []
        for times in (given.scale, 10 * given.scale):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found.append(fresh.submit(measured, device, name, times).result())
        (t, m), (t10, m10) = found
        times = f"{t * 1e3:>9.2f}{t10 * 1e3:>9.2f}{t10 / t:>7.1f}"
        print(f"{name:<10}{times}{m / MB:>9.0f}{m10 / MB:>9.0f}{m10 / m:>7.1f}", flush=True)
        worst = max(worst, t10 / t, m10 / max(m, 16 * MB))  # less than that may be memory used again
    return worst <= 30  # work that fits a cache only at 1x takes more than ten times as long


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default=qa.devices()[0], choices=qa.devices()[:-1])
    commands = parser.add_subparsers(required=True)
    parsers = {check: commands.add_parser(check.__name__) for check in (huge, bounded, growth)}
    for check, own in parsers.items():
        own.set_defaults(check=check)
        if check is not bounded:
            own.add_argument("--scale", type=float, default=1, help="of the sizes")
    parsers[huge].add_argument("--only", nargs="+", choices=HUGE)
    parsers[bounded].add_argument("--operations", type=int, default=100_000)
    given = parser.parse_args()
    return int(not given.check(str(given.device), given))


if __name__ == "__main__":
    sys.exit(main())
