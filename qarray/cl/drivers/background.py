"""Blocking calls into a driver, made so that Ctrl-C ends the wait for them."""

from __future__ import annotations

import _thread
import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Task(Generic[T]):
    """Work on a thread of its own, which runs on if its caller is interrupted.

    An executor's threads would keep the process from ending until then. And `threading`'s events are Python code,
    which an interrupt can leave holding a lock.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self.done = False
        try:
            _thread.start_new_thread(self._run, (work,))
        except RuntimeError:  # there is no room for a thread, or the interpreter is shutting down
            self._run(work)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.append(work())
        except BaseException as error:
            self._error = error
        self.done = True
        self._running.release()

    def wait(self, deadline: float = math.inf) -> None:
        while not self.done and time.monotonic() < deadline:
            # A signal that goes to another thread, or any on Windows, ends no wait.
            if self._running.acquire(timeout=0.2):
                self._running.release()

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._outcome[0]
