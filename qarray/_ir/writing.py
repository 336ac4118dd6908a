"""Keeps other threads and Ctrl-C from breaking into a write to an existing array."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which take longer than a small write
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .buffer import Buffer

T = TypeVar("T")

# An operation whose arrays have no more elements than this writes whole bytes in a single step on every backend.
ONE_STEP = 1 << 13

# Buffers share these, since a table of one for each would need finalizers.
_locks: list[threading.RLock] = []


def whole(target: Buffer, write: Callable[[], T], in_one_step: bool | None = False) -> T:
    """Writes to one buffer take turns, since a masked one also stores back the elements that it keeps.

    Ctrl-C is raised at once until `write` first touches the target, and from then on at its end, as during a ufunc.
    With None it always waits for the end, for a write that changes more than the target.
    """
    with _locks[hash(target) % len(_locks)]:
        if in_one_step or threading.current_thread() is not threading.main_thread():
            return write()
        handler = _signal.getsignal(_signal.SIGINT)
        if not callable(handler):
            return write()
        untouched, arrived = {} if in_one_step is None else target.derived, list[Any]()
        try:
            _signal.signal(
                _signal.SIGINT, lambda *args: handler(*args) if target.derived is untouched else arrived.append(args)
            )
            return write()
        finally:
            untouched = {}
            _signal.signal(_signal.SIGINT, handler)
            if arrived:
                handler(*arrived[0])


def _make_locks() -> None:
    _locks[:] = [threading.RLock() for _ in range(61)]


_make_locks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_make_locks)
