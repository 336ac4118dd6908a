"""`trace`, and how its record prints."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._base.tracing import Event, active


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
        from .trace_table import trace_table

        return trace_table(self.events, self._by_kernel())


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Gives a context manager that records each kernel launch, and each piece of work that NumPy does.

    It waits for every kernel in order to time it, so a traced program runs more slowly. Printing the trace totals it by
    kernel. Each of its ``events`` has an ``op``, a ``device``, a ``variant`` and its ``seconds``.

    Examples
    --------
    >>> q = qa.quantize([1, 2, 3])
    >>> with qa.trace() as ran:
    ...     total = q + q
    >>> [event.op for event in ran.events]
    ['add']
    """
    record = Trace()
    token = active.set((*active.get(), record.events))
    try:
        yield record
    finally:
        active.reset(token)
