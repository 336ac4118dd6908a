"""advise: tries each input alone, and then all together."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import checks, foreign
from ..._base.checks import Array
from ..._base.notices import RangeWarning
from ..._devices import synchronize
from ..._formats.qtype import QType, as_qtype
from ..._ops.creation import quantize
from .lines import Watch, error_of
from .report import Advice, Trial

_BLOCK, _LEAST_ROW = 32, 16

Choice = tuple[QType | None, ...]


def advise(
    function: Callable[..., Any], *inputs: Any, tolerance: float = 0.01, storages: Sequence[Any] | None = None
) -> Advice:
    """The smallest storage for each float array among ``inputs`` with which ``function`` meets ``tolerance``.

    The error is the worst RMSE of any result, over that result's standard deviation on the plain inputs. Results are
    what the function returns, and the inputs that it changes. It is called many times, on copies. ``storages`` are the
    storages or QTypes to try. The advice also names the lines at which smaller storages lose accuracy.
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive number; got {tolerance!r}")
    listed = (
        None
        if storages is None
        else list(map(as_qtype, [storages] if isinstance(storages, (str, QType)) else storages))
    )
    trials = _Trials(function, [x.dequantize() if isinstance(x, QArray) else x for x in inputs])
    if not trials.places:
        raise ValueError("no input is an array of floats, so there is nothing to quantize")
    plain: Choice = (None,) * len(inputs)
    with (watch := Watch(function)):
        if trials.run(plain)[0] > tolerance / 10:
            raise ValueError("the function gives other results when it is called again; seed its random numbers in it")
    ladders = {i: _ladder(trials.inputs[i], listed) for i in trials.places}
    alone = {
        i: [Trial(qtype, size, *trials.error(_with(plain, i, qtype))) for qtype, size in ladder]
        for i, ladder in ladders.items()
    }
    steps = {i: next(n for n, trial in enumerate(row) if trial.error <= tolerance) for i, row in alone.items()}

    def chosen(steps: Mapping[int, int]) -> Choice:
        return tuple(alone[i][steps[i]].qtype if i in steps else None for i in range(len(inputs)))

    def cost(steps: Mapping[int, int]) -> tuple[float, int]:
        return max(trials.error(chosen(steps))[0], tolerance), sum(alone[i][n].nbytes for i, n in steps.items())

    while cost(steps)[0] > tolerance:
        steps = min((steps | {i: n + 1} for i, n in steps.items() if n + 1 < len(alone[i])), key=cost)
    for i in sorted(
        steps, key=lambda i: -alone[i][steps[i]].nbytes
    ):  # a later step may have made an earlier one needless
        passing = (steps | {i: n} for n in range(steps[i]) if alone[i][n].error <= tolerance)
        steps = next((smaller for smaller in passing if cost(smaller)[0] <= tolerance), steps)
    smaller = chosen({i: max(n - 1, 0) for i, n in steps.items()})
    with watch.comparing():
        error, _, notices = trials.run(smaller)
    names = _names(function, len(inputs))
    return Advice(
        names,
        chosen(steps),
        trials.error(chosen(steps))[0],
        tolerance,
        alone,
        smaller,
        error,
        watch.losses(error, notices),
    )


class _Trials:
    def __init__(self, function: Callable[..., Any], inputs: list[Any]) -> None:
        self._function, self.inputs = function, inputs
        self.places = [i for i, x in enumerate(inputs) if _is_floating(x)]
        self.error = functools.cache(lambda choice: self.run(choice)[:2])
        given = copy.deepcopy(inputs)
        returned = function(*given)
        self.written = [i for i in self.places if not np.array_equal(given[i], inputs[i], equal_nan=True)]
        self._truth = self._results(returned, given)
        if not self._truth:
            raise ValueError("the function returns no numbers and changes no input, so there is nothing to compare")

    def _results(self, returned: Any, given: list[Any]) -> list[Array]:
        return list(_arrays([returned, *(given[i] for i in self.written)]))

    def run(self, choice: Choice) -> tuple[float, str, list[Any]]:
        """The error, what the function raised if anything, and its RangeWarnings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", RangeWarning)
            try:
                given = [
                    copy.deepcopy(x) if qtype is None else quantize(x, qtype) for x, qtype in zip(self.inputs, choice)
                ]
                found = self._results(self._function(*given), given)
                synchronize()
            except Exception as fault:
                if not any(choice):
                    raise
                return math.inf, f"{type(fault).__name__}: {fault}", []
        is_alike = [x.shape for x in found] == [x.shape for x in self._truth]
        return max(map(error_of, self._truth, found)) if is_alike else math.inf, "", list(caught)


def _is_floating(x: Any) -> bool:
    return (isinstance(x, np.ndarray) or foreign.is_labelled(x)) and x.dtype.kind == "f" and x.size > 1


def _arrays(x: Any) -> Iterator[Array]:
    if isinstance(x, (tuple, list, Mapping)):
        for item in x.values() if isinstance(x, Mapping) else x:
            yield from _arrays(item)
    elif hasattr(x, "__array__") or isinstance(x, numbers.Number):
        array = np.array(checks.filled(x))
        if array.dtype.kind in "biufc":
            yield array


def _with(choice: Choice, i: int, qtype: QType | None) -> Choice:
    return (*choice[:i], qtype, *choice[i + 1 :])


def _ladder(x: Any, listed: list[QType] | None) -> list[tuple[QType | None, int]]:
    """What to try, with its bytes, from the smallest up to the input as it is."""
    values = np.ma.masked_invalid(foreign.unlabelled(x))
    traits: dict[str, Any] = {"missing": bool(np.ma.is_masked(values))}
    low, high = (values.min(), values.max()) if values.count() else (0, 0)
    if listed is None:
        if low >= 0 or high <= 0:  # a symmetric grid would waste half its codes or more
            traits["include_zero"] = False
        rows = [{"axis": 0}] * (x.ndim > 1 and x.size >= _LEAST_ROW * len(x))
        blocks = [{"axis": x.ndim - 1, "block_size": _BLOCK}] * (x.shape[-1] > _BLOCK)
        layouts: dict[str, list[Any]] = {"int4": blocks or [{}], "int8": [{}, *rows, *blocks], "int16": [{}, *rows]}
        listed = [QType(name, **layout, **traits) for name, each in layouts.items() for layout in each]
        listed.append(QType("float16"))
    sized = []
    for qtype in listed:
        # A fit refuses infinities, and NaN without a missing code.
        with contextlib.suppress(ValueError):
            sized.append((qtype, foreign.unlabelled(quantize(x, qtype)).nbytes))
    return [*sorted((pair for pair in sized if pair[1] < x.nbytes), key=lambda pair: pair[1]), (None, x.nbytes)]


def _names(function: Callable[..., Any], count: int) -> list[str]:
    known = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [known[i] if i < len(known) else f"input {i}" for i in range(count)]
