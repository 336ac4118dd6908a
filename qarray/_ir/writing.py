"""Keeps other threads and Ctrl-C from breaking into a write to an existing array."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which take longer than a small write
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from .buffer import Buffer

T = TypeVar("T")

# An operation whose arrays have no more elements than this writes whole bytes in a single step on every backend.
ONE_STEP = 1 << 13


class _Thread(threading.local):
    wrote = 0  # the clock at this thread's last effect


class Writes:
    """Writes take turns, since a masked one also stores back the elements that it keeps, and an elastic one may
    change every code. Readers take no lock. They compare the `clock`, and read again if they may have been torn.
    """

    def __init__(self) -> None:
        self.lock, self.thread = threading.RLock(), _Thread()
        self.clock = 0
        self.is_under_way = False

    def mark(self) -> int:
        """This thread's call has had an effect, and so must not be made again."""
        self.thread.wrote = self.clock = next(_ticks)
        return self.thread.wrote


_ticks, writes = itertools.count(1), Writes()
queued: set[Any] = set()  # the queues that have steps waiting
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Writes.__init__(writes))


def consistently(read: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """Makes the call again if another thread meanwhile changed the parameters of an array among its arguments."""
    start = writes.clock
    result = read(*args, **kwargs)
    if (writes.clock == start and not writes.is_under_way) or writes.thread.wrote > start:
        return result
    if not (owners := list(_owners_in([args, kwargs]))):
        return result
    with writes.lock:
        return read(*args, **kwargs) if any(owner.version > start for owner in owners) else result


def _owners_in(x: Any) -> Iterator[Any]:
    if type(x) in (list, tuple, dict):
        for item in x.values() if type(x) is dict else x:
            yield from _owners_in(item)
    elif hasattr(type(x), "_owner") and x._owner is not None:
        yield x._owner


def whole(target: Buffer | None, write: Callable[[], T], in_one_step: bool = False) -> T:
    """Ctrl-C is raised at once until `write` first touches the target, and from then on at its end, as in a ufunc.

    With no target it always waits for the end, for a write that changes more than codes.
    """
    handler = None
    if not in_one_step and threading.current_thread() is threading.main_thread():
        handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler):
        return in_turn(write)
    untouched, arrived = target and target.derived, list[Any]()

    def on_interrupt(*args: Any) -> None:
        handler(*args) if target and target.derived is untouched else arrived.append(args)

    with writes.lock:
        try:
            _signal.signal(_signal.SIGINT, on_interrupt)
            return in_turn(write)
        finally:
            untouched = None
            _signal.signal(_signal.SIGINT, handler)
            if arrived:
                handler(*arrived[0])


def in_turn(write: Callable[[], T]) -> T:
    with writes.lock:
        was_under_way = writes.is_under_way
        try:
            writes.is_under_way = True
            return write()
        finally:
            writes.mark()
            writes.is_under_way = was_under_way


def run_queued() -> None:
    """Before any write, since what compiled functions have queued must read the old values."""
    for queue in list(queued):
        queue.flush("a write")
