"""A record of what ran, where and for how long."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """One kernel launch, or one piece of host work if the device is ``"numpy"``."""

    op: str
    device: str
    variant: str
    seconds: float


active: ContextVar[tuple[list[Event], ...]] = ContextVar("qarray traces", default=())
# For tests: counts each (op, device, variant), and waits for nothing.
counts: ContextVar[Counter[tuple[str, str, str]] | None] = ContextVar("qarray counts", default=None)


def timed(op: str, device: str, variant: str, work: Callable[[], T]) -> T:
    traces = active.get()
    if (counted := counts.get()) is not None:
        counted[op, device, variant] += 1
    if not traces:
        return work()
    began = time.perf_counter()
    result = work()
    event = Event(op, device, variant, time.perf_counter() - began)
    for record in traces:
        record.append(event)
    return result
