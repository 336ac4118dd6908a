"""What rounding to codes loses: the check in an expression, the counters that it keeps, and the warning that follows.

A checked kernel counts, as it writes, the values that are not finite and those that lie over a step outside the grid.
Until it meets a value that uses half the storage's bits, it also keeps the maxima that show a grid to be too coarse.
`cl/map/counters.cl` does the same on a device.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import notices
from .._base.notices import Fault
from . import expr as e
from .buffer import Buffer
from .elements import bits_of
from .expr import F32, Expr
from .view import View

# Each kind also checks what those before it do. An update reads the old values, and an increment adds to them.
FINITE, RANGE, WRITE, UPDATE, INCREMENT = range(5)

_LARGEST = float(np.finfo(np.float32).max)
_NEGLIGIBLE = 2.0**-10  # steps
_RUNS, _RUN_LENGTH = 64, 1 << 14
_WIDER = "Leave out its scale, so that it is elastic, or give one that suits its later values"
_MANY = 1024.0  # steps


class Check(NamedTuple):
    """`old` is the steps that each element had, or where steps are uneven its value.

    A *trial* names the steps that are `enough` to show that the parameters suit the values, and allows no slack.
    """

    kind: int
    old: Expr | None = None
    enough: Expr | float | None = None

    def of(self, t: Expr, value: Expr, low: Expr, high: Expr, bits: int, clamps: bool) -> Expr:
        """`nan_to_zero(t)`, for the steps `t` in `value`, on a grid that has `low..high` steps.

        If it `clamps`, the result rounds to one of those. That saves as much time as the check takes.
        """
        slack = 0.5 if self.enough else 1 if self.kind >= RANGE else _LARGEST
        enough = self.enough or half_of(bits) * (self.kind >= WRITE), 0.5 * (self.kind >= INCREMENT)
        return CHECKED(t, value, low, high, slack, float(clamps), self.old or e.constant(0, F32), *enough)

    def beside(
        self, codes: Expr, value: Expr, least: Expr | float, most: Expr | float, rounded: Expr, keeps: str
    ) -> Expr:
        """`codes`, which have uneven steps, with the check of a stand-in that loses what they lose.

        They stand for `rounded`. `least` is their smallest step, and values beyond `most` overflow. They may keep
        "nan", or "both" that and infinities.
        """
        size = abs(value)
        t = e.select(size > most, 4 * _MANY, e.at_most(size / least, _MANY))
        t = e.select(e.equal(value, value), t, _MANY if keeps else math.nan)
        t = e.select(e.equal(size, math.inf), _MANY, t) if keeps == "both" else t
        moved = e.constant(0, F32)
        if self.old is not None:
            moved = e.select(e.equal(rounded, self.old), e.not_equal(value, self.old).to(F32) / 4, 1)
        ends = e.constant(0, F32), e.constant(2 * _MANY, F32)
        t = self._replace(old=t - moved).of(t, value, *ends, 5, False)
        return e.select(t < 0, 0, codes)  # which never holds


def half_of(bits: int) -> float:
    """The steps that use half the bits. int32 has 24 that float32 can use."""
    return 2 ** ((min(bits, 24) - 1) / 2)


class Counters:
    """Unless it `is_settled`, the maxima are of all the elements' steps: new, old, their difference, and the error."""

    beyond = not_finite = 0
    is_settled = False
    reach = before = moved = error = 0.0


class _Current(threading.local):
    counters: Counters
    size: int  # of the piece at hand, to which its values broadcast
    verdict: Counters | None = None  # of the last trial, if it found anything


current = _Current()


def _checked(t: Any, value: Any, low: Any, high: Any, slack: Any, clamps: Any, old: Any, reach: Any, move: Any) -> Any:
    """On the host. The counters are the thread's `current` ones."""
    counters, t = current.counters, np.asarray(t)
    least, most = t.item(t.argmin()), t.item(t.argmax())  # these stop at a NaN, and are quicker than min and max
    if low.ndim or not (float(low) - 0.25 <= least and most <= float(high) + 0.25):
        if count := np.count_nonzero(outside := ~((low - slack <= t) & (t <= high + slack))):
            wild = np.count_nonzero(outside & ~np.isfinite(value))
            counters.not_finite += wild / outside.size * current.size
            counters.beyond += (count - wild) / outside.size * current.size
            t = e.nan_to_zero.numpy(t)
        t = np.asarray(np.minimum(np.maximum(t, low), high) if clamps else t)
        least, most = t.item(t.argmin()), t.item(t.argmax())
    if counters.is_settled:
        return t
    is_large = max(most, -least) >= float(reach)
    if is_large and (not move or abs(t.item(0) - old.item(0)) >= float(move)):
        counters.is_settled = True
        return t
    for name, steps in (("reach", t), ("before", old), ("moved", t - old), ("error", t - np.rint(t))):
        setattr(counters, name, max(getattr(counters, name), float(np.abs(steps).max())))
    return t


CHECKED = e.Op("checked", _checked, "checked(counters, count, {0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})")


@functools.cache
def is_checked(exprs: tuple[Expr, ...]) -> bool:
    return any(node.op is CHECKED for node in e.ordered(exprs))


class Note(NamedTuple):
    """What a checked kernel does. `views` are the codes that it writes to, their scale, and any offset."""

    op: str
    kind: int
    size: int
    storage: Any
    views: tuple[View, ...] = ()
    line: str = ""  # of the user's code, if that is not the caller's
    is_trial: bool = False  # its counters are wanted at once, as the `verdict`
    # In a compiled function, the host makes this write, by `on_host(kernel, views)`. The kernel then gives values.
    on_host: Callable[..., None] | None = None
    written: int = 0  # how many of the views it also writes

    def faults(self, counters: Counters, buffers: Sequence[Buffer | None]) -> Iterator[Fault]:
        """`buffers` are those of the `views`, as far as they can still be read."""
        name = self.storage.name

        def share(count: float) -> str:
            return f"{round(count):,} of {self.size:,} values"

        if counters.not_finite:
            what = f"turned NaN or infinity into a finite {name} code for {share(counters.not_finite)}"
            cure = "A float storage keeps both" + ", and missing=True keeps NaN" * (self.storage.missing is None)
            yield Fault("invalid", f"{self.op} {what}. {cure}")
        if counters.beyond and self.storage.is_float:
            yield Fault(
                "over", f"overflow encountered in {self.op}: {share(counters.beyond)} became infinite in {name}"
            )
        elif counters.beyond:
            cure = _WIDER if self.kind >= RANGE else "Use a float storage"
            yield Fault("over", f"{self.op} saturated {share(counters.beyond)} at the ends of the {name} grid. {cure}")
        if counters.is_settled or self.kind < WRITE:
            return
        views = [view._replace(buffer=buffer) for view, buffer in zip(self.views, buffers) if buffer is not None]
        views = views if len(views) == len(self.views) else []
        half = half_of(self.storage.bits)
        is_lost = counters.reach < min(half, 4) and counters.error > counters.reach / 8
        has_shrunk = (
            8 * counters.reach <= counters.before
            and counters.reach < half <= counters.before
            and counters.error > 1 / 8
        )
        if (
            (is_lost or has_shrunk)
            and not self.storage.is_float
            and self._is_unused(half if has_shrunk else min(half, 4), *views)
        ):
            what = f"the largest is {counters.reach:.2g} steps of the {name} grid"
            yield Fault("under", f"{self.op} lost most of the precision of {self.size:,} values: {what}. {_WIDER}")
        elif 2 * self.size >= _count(*views[:1]):
            yield from self.stalls(counters)

    def stalls(self, counters: Counters) -> Iterator[Fault]:
        if self.kind >= INCREMENT and _NEGLIGIBLE < counters.moved < 0.5:
            what = f"each change is under half a step of {self.storage.name}"
            yield Fault("under", f"{self.op} changed none of {self.size:,} values: {what}. Use a wider storage")

    def _is_unused(self, steps: float, *views: View) -> bool:
        """Small values are no loss beside large ones, which no fit could serve better. So the rest is looked at."""
        if not views:
            return not self.storage.has_intercept
        codes, scale, *offset = views
        is_blank = scale.size > 0 and bool((scale.read() == 1).all())  # as a fit leaves a part with nothing in it
        if self.storage.has_intercept and not is_blank:
            return False
        if 1 < scale.size < self.size or (is_blank and scale.buffer.nbytes > F32.itemsize):
            return True
        count, zero = _count(codes), int(offset[0].read().flat[0]) if offset else 0
        for start in range(0, count, max(count // _RUNS, _RUN_LENGTH)):
            run = View(codes.buffer, codes.dtype, (min(_RUN_LENGTH, count - start),), (1,), start).read()
            if self.storage.sizes(run, zero).max() >= math.ceil(steps):
                return False
        return True

    def report(
        self, counters: Counters, buffers: Sequence[Buffer | None], caller: notices.Caller | None = None
    ) -> None:
        if self.is_trial:
            current.verdict = counters
            return
        caller = caller or notices.Caller()
        if not caller.ignores_all:
            for fault in self.faults(counters, buffers):
                caller.tell(fault, self.op, self.line)


def _count(codes: View | None = None) -> int:
    """Of the elements in its buffer."""
    return 0 if codes is None else 8 * codes.buffer.nbytes // bits_of(codes.dtype)
