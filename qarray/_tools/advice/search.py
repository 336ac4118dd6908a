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
from .inputs import float_arrays, leaves, mirrored, name_of, replaced
from .lines import Watch, error_of
from .report import Advice, Trial

_BLOCK, _LEAST_ROW = 32, 16
# How many of the arrays that are worst alone are tried one size up, at each step.
_MOST_SUSPECTS = 4

Choice = tuple[QType | None, ...]


def advise(
    function: Callable[..., Any], *inputs: Any, tolerance: float = 0.01, storages: Sequence[Any] | None = None
) -> Advice:
    """Finds the smallest storage for each float array among a function's inputs that keeps the function accurate.

    The function is called many times, on copies of the inputs, and must give the same results each time.

    Parameters
    ----------
    function : callable
        Its results are what it returns, and the inputs that it changes.
    *inputs
        Its arguments. Float arrays are found inside lists, tuples, dicts, xarray Datasets and objects' attributes too.
    tolerance : float
        The largest RMSE that any result may have, as a share of that result's standard deviation.
    storages : sequence of str or QType, optional
        What to try. By default that is int4, int8, int16 and float16, per tensor, per row and in blocks.

    Returns
    -------
    Advice
        It shows as tables: what each storage gave, and the lines at which smaller ones lose accuracy. ``qtypes`` holds
        the choices, and ``quantize`` applies them.

    Examples
    --------
    >>> x, w = np.sin(np.arange(64.0)), np.cos(np.arange(64.0))
    >>> advice = qa.advise(lambda x, layer: x * layer["w"], x, {"w": w}, storages=["int4", "int8", "int16"])
    >>> advice.qtypes
    (QType('int8'), {'w': QType('int8')})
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
    trials = _Trials(function, inputs)
    plain: Choice = (None,) * len(trials.arrays)
    with (watch := Watch(function)):
        if trials.run(plain)[0] > tolerance / 10:
            raise ValueError("the function gives other results when it is called again; seed its random numbers in it")
    ladders = {i: _ladder(x, listed) for i, x in enumerate(trials.arrays)}
    alone = {
        i: [Trial(qtype, size, *trials.error(_with(plain, i, qtype))) for qtype, size in ladder]
        for i, ladder in ladders.items()
    }
    steps = {i: next(n for n, trial in enumerate(row) if trial.error <= tolerance) for i, row in alone.items()}

    def chosen(steps: Mapping[int, int]) -> Choice:
        return tuple(alone[i][n].qtype for i, n in steps.items())

    def cost(steps: Mapping[int, int]) -> tuple[float, int]:
        return max(trials.error(chosen(steps))[0], tolerance), sum(alone[i][n].nbytes for i, n in steps.items())

    while cost(steps)[0] > tolerance:
        suspects = sorted((i for i in steps if steps[i] + 1 < len(alone[i])), key=lambda i: -alone[i][steps[i]].error)
        steps = min((steps | {i: steps[i] + 1} for i in sorted(suspects[:_MOST_SUSPECTS])), key=cost)
    # A later step may have made an earlier one needless.
    for i in sorted(steps, key=lambda i: -alone[i][steps[i]].nbytes):
        passing = (steps | {i: n} for n in range(steps[i]) if alone[i][n].error <= tolerance)
        steps = next((smaller for smaller in passing if cost(smaller)[0] <= tolerance), steps)
    smaller = chosen({i: max(n - 1, 0) for i, n in steps.items()})
    with watch.comparing():
        error, _, notices = trials.run(smaller)
    parameters, found = _names(function, len(inputs)), dict(zip(trials.ids, chosen(steps)))
    names = [name_of(path, inputs, parameters) for path in trials.paths]
    return Advice(
        tuple(mirrored(x, found) for x in inputs),
        trials.error(chosen(steps))[0],
        tolerance,
        {names[i]: row for i, row in alone.items()},
        list(steps.values()),
        error,
        watch.losses(error, notices),
    )


class _Trials:
    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self._function, self._inputs, self._found = function, inputs, float_arrays(inputs)
        if not self._found:
            raise ValueError("no input holds an array of floats, so there is nothing to quantize")
        self.paths, self.ids = list(self._found), list(map(id, self._found.values()))
        self.arrays = [x.dequantize() if isinstance(x, QArray) else x for x in self._found.values()]
        self.error = functools.cache(lambda choice: self.run(choice)[:2])
        given = self._given((None,) * len(self.arrays))
        returned, before = function(*given), dict(zip(self.paths, self.arrays))
        self._written = [
            path
            for path, x in float_arrays(given).items()
            if path not in before or not np.array_equal(x, before[path], equal_nan=True)
        ]
        self._truth = self._results(returned, given)
        if not self._truth:
            raise ValueError("the function returns no numbers and changes no input, so there is nothing to compare")

    def _given(self, choice: Choice) -> Any:
        arrays = (copy.deepcopy(x) if qtype is None else quantize(x, qtype) for x, qtype in zip(self.arrays, choice))
        return replaced(self._inputs, dict(zip(self.ids, arrays)))

    def _results(self, returned: Any, given: Any) -> list[Array]:
        after = dict(leaves(given)) if self._written else {}
        return list(_arrays([returned, *map(after.get, self._written)]))

    def run(self, choice: Choice) -> tuple[float, str, list[Any]]:
        """The error, what the function raised if anything, and its RangeWarnings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", RangeWarning)
            try:
                given = self._given(choice)
                found = self._results(self._function(*given), given)
                synchronize()
            except Exception as fault:
                if not any(choice):
                    raise
                return math.inf, f"{type(fault).__name__}: {fault}", []
        is_alike = [x.shape for x in found] == [x.shape for x in self._truth]
        return max(map(error_of, self._truth, found)) if is_alike else math.inf, "", list(caught)


def _arrays(results: Any) -> Iterator[Array]:
    for _, x in leaves(results):
        if hasattr(x, "__array__") or isinstance(x, numbers.Number):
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
        rows += [{"axis": x.ndim - 1}] * (x.ndim > 1 and x.size >= _LEAST_ROW * x.shape[-1])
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
