"""Keeps Ctrl-C from leaving an array half written."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# An operation whose arrays have no more elements than this writes in a single step on every backend.
ONE_STEP = 1 << 13


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """An interrupt that arrives in the block is handled at its end, as one during a ufunc is."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: arrived.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
