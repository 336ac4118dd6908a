"""`compile`: replays a function as a few fused launches where that is proved right, and otherwise runs its Python."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .._array import QArray
from .._base import notices, settings, tracing
from .._base.trees import rebuilt
from .._formats.qtype import QTypeLike, as_qtype
from .._ir import recording
from .._ops.creation import quantize
from .._options import options
from . import expressions
from .explanation import Explanation, Row, Split
from .plans import MOST_SIGNATURES, TOO_SMALL, Plans, Refusal
from .queue import Pieces, Queue
from .reach import Unproved, Wrapper

_SMALL = frozenset({np.ndarray, int, float, bool, str, type(None)})


class CompileWarning(UserWarning):
    """Tracing a compiled function raised an error that its eager call does not, so its Python runs on each call.

    The results are right all the same. The message names the error, for a bug report.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", qa.CompileWarning)
    ...     qa.compile(np.negative)(np.ones(2))
    array([-1., -1.])
    """

    __module__ = "qarray"


def compile(function: Callable[..., Any] | None = None, *, qtype: QTypeLike | None = None, strict: bool = False) -> Any:
    """Decorates any NumPy function so that its steps are fused. It keeps the function's effects and exceptions.

    A function that only computes on arrays is traced once for each structure, shape, layout and format of its data, and
    is then replayed without its Python. Any other runs its Python on each call, and is split wherever a value is
    needed.

    Parameters
    ----------
    function
        A function of QArrays, ndarrays or both.
    qtype
        A type to round every float array in the result to.
    strict
        Whether to raise ``TypeError`` at a step that has no kernel.

    Returns
    -------
    callable
        It also has ``explain(*args)``, which tells how a call with those arguments runs.

    Examples
    --------
    >>> layer = qa.compile(lambda x, w: np.maximum(x @ w, 0))
    >>> x, w = np.float32([[1, -2]]), qa.quantize([[1, 0], [0, 1]])
    >>> layer(x, w)
    array([[1., 0.]], dtype=float32)
    >>> layer.explain(x, w).runs_python
    False
    """
    qtype = None if qtype is None else as_qtype(qtype)
    if function is None:
        return functools.partial(compile, qtype=qtype, strict=strict)
    if not callable(function):
        raise TypeError(f"compile decorates a function, and takes its options by keyword; got {function!r}")
    return Compiled(function, qtype, bool(strict))


class Compiled(Wrapper):
    def __init__(self, function: Callable[..., Any], qtype: Any, strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._qtype, self._strict = getattr(function, "__name__", "the function"), qtype, strict
        self._plans, self._pieces = Plans(function, functools.partial(_rounded, qtype)), Pieces(self._name)
        # The arguments' types for which the Python must run, and the small ndarrays on which NumPy is quicker.
        self._unproved: set[tuple[type, ...]] = set()
        self._small: set[tuple[Any, ...]] = set()
        self._doubts_small, self._warned = expressions.ever_rarer(), set[str]()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __reduce__(self) -> Any:
        found = getattr(sys.modules.get(self.__module__), self._name, None)
        return self._name if found is self else (Compiled, (self.__wrapped__, self._qtype, self._strict))

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (outer := recording.recorder.get()) is not None:
            return outer(self, args, kwargs) if type(outer) is Queue else self._eagerly(*args, **kwargs)
        if self._small and self._doubts_small():  # an array that is no argument may have grown
            self._small.clear()
        if self._small and not kwargs and _sizes(args) in self._small:
            return self._eagerly(*args)
        if self._unproved and (*map(type, args), *map(type, kwargs.values())) in self._unproved:
            return self._queued(args, kwargs)
        if not self._strict and notices.are_errors_watched():  # kernels do not report floating-point faults
            return self._eagerly(*args, **kwargs)
        try:
            return self._plans.run(args, kwargs, self._strict)
        except Unproved:
            self._unproved.add((*map(type, args), *map(type, kwargs.values())))
            error = None
        except Refusal as refusal:
            if self._strict:
                raise refusal.error or TypeError(self._described(refusal)) from None
            error = refusal.error and self._described(refusal)
            if refusal.cause is TOO_SMALL:
                return self._left_to_numpy(args, kwargs)
        result = self._queued(args, kwargs)
        if error and error not in self._warned:
            self._warned.add(error)
            notices.warn(f"{error}. Its Python runs on each such call.", CompileWarning)
        return result

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The plan for those arguments. If the Python must run, it is called once, on copies of the arrays."""
        try:
            return self._plans.prepared(args, kwargs, True)[2][0].program.explanation
        except Unproved as unproved:
            cause = f"it uses {unproved}"
        except Refusal as refusal:
            cause = f"it uses {refusal.cause}" + f", at {refusal.line}" * bool(refusal.line)
        given = rebuilt((args, kwargs), lambda x: copy.copy(x) if isinstance(x, (QArray, np.ndarray)) else x, True)
        splits, ran = list[Split](), collections.Counter[tuple[str, str, str]]()
        token, mark = tracing.counts.set(ran), expressions.explaining.set(splits)
        try:
            function = _rewritten(self.__wrapped__)
            self._during(Queue(self._pieces, splits), function, *given)
        finally:
            tracing.counts.reset(token)
            expressions.explaining.reset(mark)
        rows = [Row(op, variant, None, []) for op, _, variant in ran.elements()]
        return Explanation(", ".join(sorted({device for _, device, _ in ran})) or "numpy", rows, None, cause, splits)

    def _eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        return _rounded(self._qtype, self.__wrapped__(*args, **kwargs))

    def _queued(self, args: Any, kwargs: Any) -> Any:
        with options(fallback="error") if self._strict else contextlib.nullcontext():
            if notices.are_errors_watched():
                return self._eagerly(*args, **kwargs)
            if self._function:
                self._function.wake_for(args)
            return self._during(Queue(self._pieces), self._function, args, kwargs)

    def _during(self, queue: Queue, function: expressions.Function | None, args: Any, kwargs: Any) -> Any:
        called = function.instead_of(self.__wrapped__) if function else self.__wrapped__
        return queue.during(lambda: _rounded(self._qtype, called(*args, **kwargs)))

    @functools.cached_property
    def _function(self) -> expressions.Function | None:
        return _rewritten(self.__wrapped__)

    def _left_to_numpy(self, args: Any, kwargs: Any) -> Any:
        if not kwargs and len(self._small) < MOST_SIGNATURES:
            self._small |= {_sizes(args)} - {()}
        return self._eagerly(*args, **kwargs)

    def _described(self, refusal: Refusal) -> str:
        file, _, number = refusal.line.rpartition(":")
        return (
            f"{self._name} cannot be compiled whole{f' at {file}, line {number}' * bool(file)}: it uses {refusal.cause}"
        )


def _rounded(qtype: Any, result: Any) -> Any:
    def leaf(x: Any) -> Any:
        return quantize(x, qtype) if isinstance(x, (QArray, np.ndarray)) and x.dtype.kind == "f" else x

    return result if qtype is None else rebuilt(result, leaf)


def _rewritten(given: Any) -> expressions.Function | None:
    function = expressions.function_in(given)
    return function and expressions.Function(function.__code__, function.__globals__)


def _sizes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Roughly what a call's time depends on, if it names no device and has only ndarrays and numbers after `self`."""
    owner = [(type(x), id(x)) for x in args[:1] if hasattr(x, "__dict__")]
    if not _SMALL.issuperset(map(type, rest := args[len(owner) :])) or settings.get("device") != "auto":
        return ()
    return (*owner, *map(_rough, rest))


def _rough(x: Any) -> Any:
    if (kind := type(x)) is np.ndarray:
        return x.itemsize, *map(int.bit_length, x.shape)
    return x.bit_length() if kind is int else float if kind is float else x


class _Bound(Wrapper):
    """A compiled method of one object."""

    def __init__(self, compiled: Compiled, instance: Any) -> None:
        self.__wrapped__ = types.MethodType(compiled, instance)
        self.explain = functools.partial(compiled.explain, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
