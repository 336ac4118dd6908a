"""A record of what ran, where and for how long."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """One kernel launch, or one piece of host work if the device is ``"numpy"``."""

    op: str
    device: str
    variant: str
    seconds: float


@dataclass
class Trace:
    """The ``events`` of a ``trace()`` block, in order. Printed, it totals them by kernel."""

    events: list[Event] = field(default_factory=list)

    def _by_kernel(self) -> dict[tuple[str, str, str], list[float]]:
        seconds: dict[tuple[str, str, str], list[float]] = {}
        for event in self.events:
            seconds.setdefault((event.op, event.device, event.variant), []).append(event.seconds)
        return seconds

    def __str__(self) -> str:
        rows = [f"{'op':<20}{'device':<8}{'variant':<11}{'calls':>6}{'ms':>10}"]
        for (op, device, variant), seconds in self._by_kernel().items():
            rows.append(f"{op:<20}{device:<8}{variant:<11}{len(seconds):>6}{sum(seconds) * 1e3:>10.3f}")
        return "\n".join(rows)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from .._display.trace_table import trace_table

        return trace_table(self.events, self._by_kernel())


active: ContextVar[tuple[Trace, ...]] = ContextVar("qarray traces", default=())


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records the work that this thread or task does in the block. Each kernel is waited for, to time it."""
    record = Trace()
    token = active.set((*active.get(), record))
    try:
        yield record
    finally:
        active.reset(token)


def timed(op: str, device: str, variant: str, work: Callable[[], T]) -> T:
    traces = active.get()
    if not traces:
        return work()
    began = time.perf_counter()
    result = work()
    event = Event(op, device, variant, time.perf_counter() - began)
    for record in traces:
        record.events.append(event)
    return result
