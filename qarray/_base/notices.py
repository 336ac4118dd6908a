"""Warnings that point at the user's line, those that follow `np.errstate`, and progress bars."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

_DEFAULT_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# How NumPy names each fault to a callback.
_FAULTS = {"over": ("overflow", 2), "under": ("underflow", 4), "invalid": ("invalid value", 8)}
_MOST_LINES = 4096
PATIENCE = 3.0  # seconds
_registries: dict[tuple[Any, ...], dict[Any, Any]] = {}


class RangeWarning(RuntimeWarning):
    """Values were lost on their way to codes. ``np.errstate`` governs it, by ``over``, ``under`` and ``invalid``.

    Examples
    --------
    >>> import warnings
    >>> q = qa.zeros(2, "int8", scale=1)
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     q += 1000
    >>> caught[0].category is qa.RangeWarning, q.codes.tolist()
    (True, [127, 127])
    """

    __module__ = "qarray"


def is_ours(frame: FrameType) -> bool:
    """Whether it runs qarray's code or NumPy's, and not the user's."""
    return _is_our_module(frame.f_globals.get("__name__", ""))


@functools.lru_cache(maxsize=1024)
def _is_our_module(name: str) -> bool:
    return name.partition(".")[0] in ("qarray", "numpy", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], Any]]:
    """Gives the function that advances a bar on stderr. The bar appears only once the work has taken a while."""
    from tqdm import tqdm

    with _quiet_bar(tqdm)(total=total, desc=what, delay=PATIENCE, leave=False) as bar:
        yield bar.update


@functools.cache
def _quiet_bar(bar: Any) -> Any:
    """One that starts no thread, and no process to share a lock with."""
    found = type("Bar", (bar,), {"monitor_interval": 0})
    found.set_lock(threading.RLock())  # type: ignore[attr-defined]
    return found


class Fault(NamedTuple):
    kind: str  # as `np.errstate` calls it
    message: str


def _numpy_variable() -> Any:
    """The context variable in which NumPy keeps its error settings. Each `np.errstate` gives it a new object."""
    with np.errstate(all="raise"):
        inside = contextvars.copy_context()
    outside = contextvars.copy_context()
    return next(variable for variable, x in inside.items() if outside.get(variable) is not x)


STATE = _numpy_variable()
_FIRST_STATE = STATE.get()
with np.errstate(all="ignore"):
    QUIET = STATE.get()


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """As under `np.errstate(all="ignore")`, in a fifth of its time."""
    token = STATE.set(QUIET)
    try:
        return function(*args)
    finally:
        STATE.reset(token)


@functools.lru_cache(maxsize=16)
def _settings(state: Any) -> tuple[dict[str, Any], Any, bool, bool]:
    """Those in force, which `state` stands for: the action for each fault, the callback, and two summaries."""
    errors: dict[str, Any] = dict(np.geterr())
    # NumPy ignores underflow by default, but a coarse grid loses far more. That is quiet only if someone said so:
    # with `over`, or by settings that change nothing else.
    is_asked = errors == _DEFAULT_ERRORS and state is not _FIRST_STATE
    if errors["under"] == "ignore" and errors["over"] != "ignore" and not is_asked:
        errors["under"] = "warn"
    actions = {errors[kind] for kind in _FAULTS}
    return errors, np.geterrcall(), actions == {"ignore"}, "raise" not in actions


def are_errors_watched() -> bool:
    """Whether `np.errstate` asks for more than a warning at a floating-point fault."""
    return (state := STATE.get()) is not _FIRST_STATE and not {"warn", "ignore"}.issuperset(
        _settings(state)[0].values()
    )


class Caller:
    """The user's line and error settings, kept for a warning that may come later."""

    __slots__ = ("_callback", "_file", "_line", "_module", "can_wait", "errors", "ignores_all")

    def __init__(self) -> None:
        frame = sys._getframe(1)
        while _is_our_module(module := frame.f_globals.get("__name__", "")) and frame.f_back is not None:
            frame = frame.f_back
        self._file, self._line, self._module = frame.f_code.co_filename, frame.f_lineno, module
        self.errors, self._callback, self.ignores_all, self.can_wait = _settings(STATE.get())

    def tell(self, fault: Fault, op: str, line: str = "") -> None:
        """`line` is `file:number`, where that is not the caller's own."""
        action, message = self.errors[fault.kind], fault.message
        if action == "raise":
            raise FloatingPointError(message)
        if action == "call":
            self._callback(*_FAULTS[fault.kind])
        elif action == "log":
            self._callback.write(f"Warning: {message}\n")
        elif action == "print":
            print(f"Warning: {message}", file=sys.stderr)
        elif action == "warn":
            file, _, number = (line or f"{self._file}:{self._line}").rpartition(":")
            if len(_registries) > _MOST_LINES:
                _registries.clear()
            # Python shows each text once for a line. These texts hold counts, so the last one's mark is handed on.
            registry = _registries.setdefault((file, number, op, fault.kind), {})
            for key in [key for key in list(registry) if type(key) is tuple]:
                registry[(message, *key[1:])] = registry.pop(key, True)
            warnings.warn_explicit(message, RangeWarning, file, int(number), self._module or file, registry)
