"""The other examples that an assertion has seen while Hypothesis runs one test. They are evidence about a failure."""

from __future__ import annotations

import inspect
import sys
from typing import NamedTuple

import numpy as np

from .._array import QArray
from .._base.checks import Array
from ._call import Call

# The first examples are large, and so tell the most. Later ones are thinned, to bound the work and the memory.
_FIRST, _LATER = 8, 8


class Example(NamedTuple):
    call: Call
    actual: Array
    expected: QArray


def is_searching() -> bool:
    """Whether Hypothesis is still looking for a smaller failure, and will show this one's message to no one."""
    control = sys.modules.get("hypothesis.control")
    return bool(control and control.currently_in_test_context() and not control.current_build_context().is_final)


def noted(example: Example, has_failed: bool) -> list[Example]:
    """Keeps the example, and gives the others that have come to this assertion, by the same calls, in this run.

    They are kept in the frame of the function that `@given` made. So they go when it returns, and a test that is run
    again with another kernel starts with none.
    """
    frame, path = inspect.currentframe(), []
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("hypothesis.core", "wrapped_test"):
        if not str(frame.f_globals.get("__name__")).startswith(("hypothesis.", "qarray.", "contextlib")):
            path.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    if frame is None:
        return []
    both = frame.f_locals.setdefault("_qarray_examples", {}).setdefault((example.call.function, *path), ([], []))
    kept = both[has_failed]
    others = [x for x in (*both[0], *both[1]) if not _is_repeat(x, example)]
    if len(others) < len(both[0]) + len(both[1]):
        return others
    if len(kept) == _FIRST + _LATER:
        del kept[_FIRST + 1 :: 2]
    kept.append(example)
    return others


def _is_repeat(a: Example, b: Example) -> bool:
    """Hypothesis draws many examples that differ in nothing that matters. Small ones may have equal codes by chance."""
    is_alike = np.array_equal(a.actual, b.actual) and np.array_equal(a.expected.codes, b.expected.codes)
    return is_alike and (a.actual.size > 8 or repr(a.call) == repr(b.call))
