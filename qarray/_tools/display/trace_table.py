"""A trace as HTML: totals by kernel, and the first events in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .markup import bar, note, output, section, table

if TYPE_CHECKING:
    from ..._base.tracing import Event

_MOST_EVENTS = 50


def trace_table(events: Sequence[Event], kernels: Mapping[tuple[str, str, str], list[float]]) -> str:
    if not events:
        return output(note("An empty trace: nothing ran."))
    total = sum(event.seconds for event in events)
    totals = (
        (*kernel, f"{len(seconds):,}", f"{sum(seconds) * 1e3:,.3f}", bar(100 * sum(seconds) / (total or 1), 8))
        for kernel, seconds in kernels.items()
    )
    first = ((event.op, event.device, event.variant, f"{event.seconds * 1e3:,.3f}") for event in events[:_MOST_EVENTS])
    summary = f"{len(events):,} event{'s' * (len(events) > 1)} in {total * 1e3:,.3f} ms"
    if len(events) > _MOST_EVENTS:
        summary += f"; the first {_MOST_EVENTS}"
    return output(
        table(("op", "device", "variant", "calls", "ms", "share"), totals, "<<<>><"),
        section(summary, table(("op", "device", "variant", "ms"), first, "<<<>")),
    )
