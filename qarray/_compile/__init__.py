"""`compile`: traces a whole function once for each signature, and replays it as a few fused launches."""

from __future__ import annotations

import collections
import functools
import math
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _devices
from .._array import QArray
from .._base import checks, notices, settings
from .._base.trees import rebuilt
from .._engine import owners
from .._formats.qtype import as_qtype
from .._ir import recording
from .._ir.recording import Untraceable
from .._ir.writing import consistently
from .._ops.creation import quantize
from .captures import Search, Slot
from .explanation import Explanation
from .recorder import Mispredicted
from .signature import Call
from .storing import Unprepared
from .trace import Ready, Trace, owners_of

MOST_SIGNATURES, _USUAL_TRACES = 64, 16
# Held while tracing, since captured variables then hold stand-ins.
_tracing = [threading.RLock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _tracing.__setitem__(0, threading.RLock()))


class CompileWarning(UserWarning):
    """A compiled function runs plainly, or keeps being traced."""

    __module__ = "qarray"


def compile(function: Callable[..., Any] | None = None, *, qtype: Any = None, strict: bool = False) -> Any:
    """Decorates a NumPy function so that it runs as a few fused kernels, and rounds only where it says so.

    It is traced once for each structure, shape, layout and format of its arguments. Contents, scales, Python floats
    and NumPy scalars are run-time values. Results have the plain call's types, or lie on the grid of ``qtype``.
    What cannot be traced runs plainly with one ``CompileWarning``, or with ``strict`` raises ``TypeError``.
    """
    qtype = None if qtype is None else as_qtype(qtype)
    if function is None:
        return functools.partial(compile, qtype=qtype, strict=strict)
    if not callable(function):
        raise TypeError(f"compile decorates a function, and takes its options by keyword; got {function!r}")
    return Compiled(function, qtype, bool(strict))


class _Refusal(BaseException):
    """`cause` says why a call cannot be compiled. `error` is what its trace raised, which the plain call may too."""

    def __init__(self, cause: str, key: Any, error: Exception | None = None) -> None:
        self.cause, self.key, self.error = cause, key, error


class Compiled:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], qtype: Any, strict: bool, is_fused: bool = False) -> None:
        """One that `is_fused` runs where a single operation would, and takes any number of shapes quietly."""
        self._is_fused = is_fused
        functools.update_wrapper(self, function, updated=())
        self._name, self._qtype, self._strict = getattr(function, "__name__", "the function"), qtype, strict
        self._captures: dict[Any, list[Slot]] = {}
        # For each signature: its trace, what its arguments need first, or why it has none.
        self._traces: collections.OrderedDict[Any, Trace | Unprepared | str] = collections.OrderedDict()
        self._warned: set[str] = set()
        self._count = 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __reduce__(self) -> Any:
        found = getattr(sys.modules.get(self.__module__), self._name, None)
        return self._name if found is self else (Compiled, (self.__wrapped__, self._qtype, self._strict))

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recording.recorder.get() is not None:
            return self._plainly(*args, **kwargs)
        try:
            return consistently(self._run, (args, kwargs), {})
        except _Refusal as refusal:
            cause, key, error = refusal.cause, refusal.key, refusal.error
        if self._strict:
            raise error or TypeError(cause)
        if error is None:
            self._refuse(cause, key)
        result = self._plainly(*args, **kwargs)
        if error is not None:
            self._refuse(cause, key)
        return result

    def _run(self, args: Any, kwargs: Any) -> Any:
        while True:
            trace, call, found = self._prepared(args, kwargs)
            written = [call.buffers[i] for i in found[0].program.written]
            if written and (shared := [x for x in owners_of(written) if not x.is_private]):
                for owner in shared:
                    owners.own(owner)
                continue
            try:
                result = trace.run(call, *found)
            except Mispredicted as miss:
                trace.assume(miss.number, miss.outcome)
            else:
                trace.forget_refusals()
                return result

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """The plan for those arguments, without running it. Raises ``TypeError`` if they would run plainly."""
        try:
            return self._prepared(args, kwargs)[2][0].program.explanation
        except _Refusal as refusal:
            raise refusal.error or TypeError(refusal.cause) from None

    def _plainly(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        return result if self._qtype is None else rebuilt(result, self._rounded)

    def _rounded(self, x: Any) -> Any:
        return quantize(x, self._qtype) if isinstance(x, (QArray, np.ndarray)) and x.dtype.kind == "f" else x

    def _refuse(self, cause: str, key: Any) -> None:
        if key is not None:
            self._keep(key, cause)
        if cause not in self._warned:
            self._warned.add(cause)
            notices.warn(f"{cause}. It runs plainly for such arguments.", CompileWarning)

    def _keep(self, key: Any, found: Trace | Unprepared | str) -> None:
        self._traces[key] = found
        if len(self._traces) > MOST_SIGNATURES:
            self._traces.popitem(last=False)
        if len(self._captures) > 2 * MOST_SIGNATURES:
            del self._captures[next(iter(self._captures))]

    def _prepared(self, args: Any, kwargs: Any) -> tuple[Trace, Call, tuple[Ready, list[Any], list[Any]]]:
        key = None
        try:
            with _tracing[0]:
                call = Call(args, kwargs)
                first = tuple(call.key)
                slots = self._captures.get(first)
                if slots is not None:
                    key, backend = _closed(call, first, [slot.get() for slot in slots], self._is_fused)
                    trace = self._traces.get(key)
                if slots is None or trace is None or (type(trace) is Trace and trace.is_stale):
                    call, search = Call(args, kwargs), Search(self.__wrapped__, call.others)
                    self._captures[first], captured = search.holding, [slot.get() for slot in search.holding]
                    key, backend = _closed(call, first, captured, self._is_fused)
                    self._note_trace()
                    given, op = (args, kwargs, captured), self._name * self._is_fused
                    self._keep(key, trace := Trace(self._plainly, given, call, search, backend, op))
                self._traces.move_to_end(key)
                if isinstance(trace, str):
                    raise _Refusal(trace, None)
                if isinstance(trace, Unprepared):
                    raise Unprepared(trace.argument, trace.storage)
                key = None  # what follows depends on this call's values
                if (found := trace.prepared(call)) is None:
                    trace.replay(call)
                    found = trace.prepared(call)
                if found is None:
                    raise Untraceable("a NaN where the plan depends on a number's value")
                return trace, call, found
        except Unprepared as need:
            if key is not None:
                self._keep(key, Unprepared(need.argument, need.storage))
            owners.own(call.arrays[need.argument]._owner, need.storage)
            return self._prepared(args, kwargs)
        except Untraceable as refusal:
            raise _Refusal(self._cause(refusal, str(refusal)), key) from None
        except (CompileWarning, MemoryError):
            raise
        except Exception as error:
            raise _Refusal(self._cause(error, f"what raises {type(error).__name__}: {error}"), key, error) from None

    def _cause(self, error: BaseException, what: str) -> str:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not notices.is_ours(frame)
        ]
        code = getattr(self.__wrapped__, "__code__", None)
        file, line = frames[-1] if frames else (code.co_filename, code.co_firstlineno) if code else ("", 0)
        return f"{self._name} cannot be compiled{f' at {file}, line {line}' * bool(file)}: it uses {what}"

    def _note_trace(self) -> None:
        self._count += 1
        if self._count == _USUAL_TRACES + 1 and not self._is_fused:
            notices.warn(
                f"{self._name} has been traced {self._count} times, once for each new shape, layout, format or Python "
                "value. Pad to a few shapes, and pass an int that changes as np.int64.",
                CompileWarning,
            )


def _closed(call: Call, first: Any, captured: list[Any], by_size: bool) -> tuple[Any, Any]:
    """The whole key, and the backend."""
    call.key = []
    call.add(captured, is_captured=True)
    call.close()
    if by_size:
        size = math.prod(checks.broadcast(**{f"operand {i + 1}": x.shape for i, x in enumerate(call.arrays)}))
        has_float64 = any(x.dtype == np.float64 for x in call.ndarrays)
        backend = _devices.choose(size, [x.codes for x in call.tensors], "convert the operand to float32" * has_float64)
    else:
        backend = _devices.for_program({tensor.codes[0].home for tensor in call.tensors})
    return (first, tuple(call.key), backend, settings.current()), backend


class _Bound:
    """A compiled method of one object."""

    def __init__(self, compiled: Compiled, instance: Any) -> None:
        self.__wrapped__ = types.MethodType(compiled, instance)
        self.explain = functools.partial(compiled.explain, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
