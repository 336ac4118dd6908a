"""Follows a function line by line, twice, and finds where the second run's arrays part from the first's."""

from __future__ import annotations

import collections
import contextlib
import inspect
import linecache
import math
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base import foreign, notices
from ..._base.checks import Array
from ..display.reading import points_of

_SAMPLE, _MOST_LINES = 1024, 8
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_UPDATE = re.compile(r"\s*(\w+)(\[.*\])?\s*([-+*/]=|=.*\b\1\b)")
# A line that only gives a name to an array, which had its error already.
_NAMING = re.compile(r"\s*(for\b|[\w\s,()]+=\s*[\w.]+(\[[^]]*\])*\s*(#.*)?$)")

Place = tuple[str, int]


class Loss(NamedTuple):
    """A line at which the error of the arrays that it names rose from `before` to `after`, or that warned."""

    file: str
    line: int
    source: str
    before: float
    after: float
    warning: str = ""


def error_of(truth: Array, found: Array) -> float:
    """The RMSE over the truth's standard deviation, or over its size if it is constant."""
    known = np.isfinite(truth)
    if not np.array_equal(np.isnan(truth), np.isnan(found)):
        return math.inf
    if not known.any():
        return 0.0
    wide = np.result_type(truth, found, np.float64)
    truth, found = truth[known].astype(wide), found[known].astype(wide)
    with np.errstate(all="ignore"):
        spread = truth.std() if (truth != truth[0]).any() else abs(truth[0]) or 1
        return float(np.nan_to_num(np.sqrt(np.mean(abs(found - truth) ** 2)) / spread, nan=np.inf, posinf=np.inf))


class Watch:
    """As a context it keeps samples of the arrays. Within `comparing`, it compares with those.

    A line is looked at on its first visit, its second, its fourth and so on. What it adds to the error of an array that
    it updates stays there, so that counts for the visits in between too.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._home = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
        self._samples: dict[Any, Array] = {}
        self._rises: dict[Place, tuple[float, float]] = {}
        self._drifts: dict[Place, tuple[float, float]] = {}
        self._compares = False

    def __enter__(self) -> None:
        self._visits: collections.Counter[Place] = collections.Counter()
        self._previous = sys.gettrace()
        sys.settrace(self._called)

    def __exit__(self, *_: Any) -> None:
        sys.settrace(self._previous)

    @contextlib.contextmanager
    def comparing(self) -> Iterator[None]:
        self._compares = True
        with self:
            yield

    def _called(self, frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        if notices.is_ours(frame) or (file != self._home and file.startswith((*_INSTALLED, "<frozen"))):
            return None
        pending: list[tuple[Place, int, dict[Any, float]]] = []

        def stepped(frame: FrameType, event: str, returned: Any) -> Any:
            if pending:
                place, visit, had = pending.pop()
                has = self._errors(frame, place, (visit, "after"), returned if event == "return" else None)
                update = _UPDATE.match(linecache.getline(*place))
                if update and (name := update[1]) in had.keys() & has.keys():
                    first, last = self._drifts.get(place, (had[name],) * 2)
                    self._drifts[place] = first, last + (has[name] - had[name]) * max(visit // 2, 1)
                before, after = (max(errors.values(), default=0) for errors in (had, has))
                old = self._rises.get(place, (0, 0))
                self._rises[place] = (before, after) if after - before > old[1] - old[0] else old
            if event == "line" and not _NAMING.match(linecache.getline(file, frame.f_lineno)):
                self._visits[place := (file, frame.f_lineno)] += 1
                if (visit := self._visits[place]) & (visit - 1) == 0:
                    pending.append((place, visit, self._errors(frame, place, (visit, "before"))))
            return stepped

        return stepped

    def _errors(self, frame: FrameType, place: Place, moment: Any, returned: Any = None) -> dict[Any, float]:
        words, errors = set(re.findall(r"\w+", linecache.getline(*place))), {}
        named = {name: x for name, x in frame.f_locals.items() if name in words or not words}
        for name, x in [*named.items(), *enumerate(returned if type(returned) is tuple else [returned])]:
            if (sample := _sample(foreign.unlabelled(x))) is None:
                continue
            if not self._compares:
                self._samples[place, moment, name] = sample
            elif (truth := self._samples.get((place, moment, name))) is not None and truth.shape == sample.shape:
                errors[name] = error_of(truth, sample)
        return errors

    def losses(self, error: float, caught: Sequence[Any]) -> list[Loss]:
        """The lines that warned, and those that account for most of that error. The worst comes first."""
        warned = {(x.filename, x.lineno): str(x.message) for x in reversed(caught)}
        found = {
            place: max(pair, self._drifts.get(place, pair), key=lambda x: x[1] - x[0])
            for place, pair in self._rises.items()
        }
        rises = {place: after - before for place, (before, after) in found.items() if after > 1.25 * before}
        least = min(error, max(rises.values(), default=0)) / 20
        places = sorted(
            {*warned, *(place for place in rises if rises[place] > least)}, key=lambda x: (-rises.get(x, 0), x)
        )
        return [
            Loss(
                *place,
                linecache.getline(*place).strip(),
                *found.get(place, (math.nan,) * 2),
                warned.get(place, ""),
            )
            for place in places[:_MOST_LINES]
        ]


def _sample(x: Any) -> Array | None:
    if isinstance(x, (float, np.floating)):
        return np.array([x])
    if type(x) not in (QArray, np.ndarray) or x.dtype.kind != "f" or not x.size:
        return None
    x = x if x.ndim else x[None]
    flat = np.arange(x.size) if x.size <= _SAMPLE else np.random.default_rng(0).integers(x.size, size=_SAMPLE)
    index = np.unravel_index(flat, x.shape)
    return points_of(x._tensor, index).values() if isinstance(x, QArray) else x[index]
