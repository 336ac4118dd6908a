"""Runs a function's own Python, with its elementwise work on QArrays queued and then fused.

Only steps that can have no effect wait, and they read only memory whose every write qarray sees. Their results are
`Pending`, and become ordinary QArrays when anything needs a value, before any write, and when the call ends. So the
function's state, iterators and exceptions are just those of the eager call.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _devices
from .._array import QArray, is_number
from .._array.handlers import named
from .._base import checks
from .._base.checks import Shape
from .._base.lru import LRU
from .._engine.tensor import Tensor
from .._ir import recording, writing
from .._ir.buffer import SharedBuffer
from .._ir.operations import UFUNCS
from .._ops.elementwise import evaluate, gives_truth
from .explanation import Split
from .plans import MOST_SIGNATURES, Plans, Refusal, Thrift
from .reach import Unproved
from .recorder import line
from .steps import Elementwise, Step, function_of

_MOST_QUEUED, _MOST_LEFT = 200, 1024
_NEED_NO_VALUE = set(named("where clip round around shape ndim size"))
_REDUCTIONS = set(named("sum mean var std max amax min amin argmax argmin any all linalg.norm"))
_serials = itertools.count()


class _Node:
    """A queued call, whose arguments are other nodes, QArrays and numbers. It has a `value` once that was kept."""

    __slots__ = ("args", "function", "has_run", "queue", "serial", "shape", "value")

    def __init__(self, queue: Queue, function: Any, args: Sequence[Any], shape: Shape = ()) -> None:
        self.queue, self.function, self.shape, self.serial = queue, function, shape, next(_serials)
        self.args = [x._node if type(x) is Pending else x for x in args]
        self.has_run, self.value = False, None


class Pending(QArray):
    """A QArray whose other slots are not yet filled."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in ("_held", "_owner", "_version"):
            self._node.queue.flush("a view, or a look at the values")
        return object.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._node.queue.flush("a pickle")
        return self.__reduce_ex__(protocol)

    @property
    def shape(self) -> Shape:
        return node.shape if (node := self._node) else self._held.shape

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _NEED_NO_VALUE and (node := self._node):
            options, name = [*args[1:], *kwargs.values()], f"{function.__module__}.{function.__name__}"
            name = name.replace("numpy.", "np.")
            if function in _REDUCTIONS and args[:1] and all(x is None or type(x) in (int, bool) for x in options):
                step = _with_keywords(function, tuple(kwargs))
                return node.queue.finish(step, [*args, *kwargs.values()], name)
            node.queue.flush(name)
        return QArray.__array_function__(self, function, types, args, kwargs)

    @staticmethod
    def _assign(array: QArray, key: Any, value: Pending) -> None:
        items, queue = key if type(key) is tuple else (key,), value._node.queue
        if all(x is None or x is ... or type(x) in (int, slice) for x in items):
            view = array[items if ... in items else (*items, ...)]
            return queue.finish(_assigned, (value, view), "a write", view)
        queue.flush("a write through an index array")
        return QArray._assign(array, key, value)


def _assigned(value: QArray, view: QArray) -> None:
    view[...] = value


@functools.cache
def _with_keywords(function: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    return lambda *args: function(*args[: len(args) - len(names)], **dict(zip(names[::-1], args[::-1])))


class Pieces:
    """The plans of the lists of steps that one function has queued."""

    def __init__(self, name: str) -> None:
        self._name, self._plans, self._thrift = name, LRU[Plans](MOST_SIGNATURES), Thrift()

    def run(self, steps: tuple[Step, ...], places: tuple[int, ...], operands: list[Any]) -> tuple[Any, ...]:
        key = steps, places
        if (plans := self._plans.get(key)) is not None:
            self._thrift.earn()
        elif len(steps) > 1 and self._thrift.allows(key, len(self._plans) < MOST_SIGNATURES):
            self._plans.put(key, plans := Plans(function_of(steps, places), op=self._name), 1)
        try:
            if plans is not None:
                return plans.run(operands, {})
        except (Refusal, Unproved):
            pass
        return function_of(steps, places)(*operands)


class Queue:
    """Of one call. It takes the place of a recorder, and so is handed the calls of qarray's own functions."""

    def __init__(self, pieces: Pieces, splits: list[Split] | None = None) -> None:
        self._pieces, self._splits, self._waiting = pieces, splits, list[weakref.ref[Pending]]()
        self._left: set[Any] = set()

    def during(self, call: Callable[[], Any]) -> Any:
        self._outside = contextvars.copy_context()
        try:
            recording.recorder.set(self)
            self._inside: contextvars.Context | None = contextvars.copy_context()
            return call()
        finally:
            self._inside = None
            recording.recorder.set(None)
            self.flush()

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is evaluate and self._is_at_home():
            return self._elementwise(*args, **kwargs)
        self.flush(args[0].name if function is evaluate else getattr(function, "__name__", "a compiled function"))
        return self.aside(function, *args, **kwargs)

    def leaves(self, function: Any, tensors: Sequence[Tensor], shortcut: Any) -> bool:
        """Whether a call on arrays that are not queued is as well made at once. Its `shortcut` is judged only once."""
        if shortcut in self._left:
            return True
        found = not (function in UFUNCS or function in _NEED_NO_VALUE) or _are_tiny(tensors)
        if found and shortcut and len(self._left) < _MOST_LEFT:
            self._left.add(shortcut)
        return found

    def aside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = recording.recorder.set(None)
        try:
            return function(*args, **kwargs)
        finally:
            recording.recorder.reset(token)

    def _is_at_home(self) -> bool:
        """Whether the call is under way, with the options and `np.errstate` that it began with."""
        return contextvars.copy_context() == self._inside

    def _elementwise(
        self,
        operation: Any,
        arguments: dict[str, Any],
        qtype: Any = None,
        out: Any = None,
        rounding: Any = "acl",
        overflow: Any = "saturate",
        where: Any = True,
        warns: bool = False,
    ) -> Any:
        given, names = list(arguments.values()), tuple(arguments)
        if qtype is not None or where is not True or rounding not in ("acl", "half_even") or overflow != "saturate":
            self.flush(operation.name)
            return self.aside(evaluate, operation, arguments, qtype, out, rounding, overflow, where, warns)
        arrays = [x for x in (*given, out) if isinstance(x, QArray)]
        if arrays and Pending not in map(type, arrays) and _are_tiny([x._held for x in arrays]):
            return self.aside(evaluate, operation, arguments, qtype, out, rounding, overflow, where, warns)
        step = Elementwise(operation, names, None, rounding, overflow, warns)
        has_array = any(isinstance(x, QArray) for x in given[operation.conditions :])
        if out is not None:
            return self.finish(step, [*given, out], "a write", out)
        if not has_array or not all(map(_can_wait, given)) or gives_truth(operation, len(given)):
            return self.finish(step, given, f"{operation.name} with an ndarray as an operand or result")
        shape = checks.broadcast(**{name: x.shape for name, x in arguments.items() if isinstance(x, QArray)})
        if len(self._waiting) >= _MOST_QUEUED:
            self.flush(f"{_MOST_QUEUED} steps in a row")
        made = object.__new__(Pending)
        with writing.writes.lock:
            made._node = _Node(self, step, [x if isinstance(x, QArray) else float(x) for x in given], shape)
            self._waiting.append(weakref.ref(made))
            writing.queued.add(self)
        return made

    def finish(self, function: Any, args: Sequence[Any], cause: str, written: Any = None) -> Any:
        """Makes a call now, fused with the steps that it needs."""
        kinds = set(map(type, args))
        can_fuse = all(kind in (Pending, QArray, np.ndarray, int, bool, float, type(None)) for kind in kinds)
        if Pending in kinds and can_fuse and type(written) in (QArray, type(None)) and self._is_at_home():
            for other in writing.queued - {self} if written is not None else ():
                other.flush()
            return self._run(cause, _Node(self, function, args), written)
        if Pending in kinds:
            self.flush(cause)
        return self.aside(function, *args)

    def flush(self, cause: str = "") -> None:
        if self._waiting:
            self._run(cause, None, None)

    def _run(self, cause: str, last: _Node | None, written: QArray | None) -> Any:
        with writing.writes.lock:
            began, waiting = time.perf_counter(), [x for ref in self._waiting if (x := ref()) is not None]
            nodes = _needed([x._node for x in waiting] + [last] * (last is not None))
            steps, places, operands = _listed(nodes)
            # The last step's operands are most often temporaries, so they wait on, unless it changes what they read.
            target = None if written is None else written._held.buffers[0]
            inputs = [x for node in nodes if node is not last for x in map(_known, node.args) if type(x) is QArray]
            is_safe = not any(x._held.buffers[0] is target for x in inputs) and not any(x.has_run for x in nodes)
            later = [x for x in waiting if last and is_safe and any(x._node is arg for arg in last.args)]
            kept = [x for x in waiting if not any(x is other for other in later)]
            wanted = tuple(places[node] for node in [x._node for x in kept] + [last] * (last is not None))
            writing.queued.discard(self)
            try:
                found = self._outside.copy().run(self._pieces.run, steps, wanted, operands) if wanted else ()
            except BaseException:
                writing.queued.add(self)
                raise
            for node in nodes:
                node.has_run = True
            for array, value in zip(kept, found):
                node, array._held, array._owner, array._version = array._node, value._held, value._owner, value._version
                node.value, node.args, array.__class__, array._node = value, [], QArray, None  # type: ignore[assignment]
            self._waiting = list(map(weakref.ref, later))
            writing.queued.update([self] * bool(later))
            if self._splits is not None and cause and wanted:
                self._splits.append(Split(line(), cause, time.perf_counter() - began))
            return found[-1] if last else None


def _are_tiny(tensors: Sequence[Tensor]) -> bool:
    """Whether the host does the work, which then takes less time than queueing it would."""
    codes = [x.codes for x in tensors]
    return _devices.is_tiny(max([math.prod(view.shape) for view in codes]), codes)


def _can_wait(x: Any) -> bool:
    if type(x) is QArray:
        return type(x._held.buffers[0]) is not SharedBuffer
    return type(x) is Pending or (is_number(x) and (type(x) is not int or abs(x) < 1 << 53))


def _known(x: Any) -> Any:
    return x.value if type(x) is _Node and x.value is not None else x


def _needed(wanted: list[Any]) -> list[_Node]:
    """In the order in which they were called."""
    found = set(wanted)
    while wanted:
        new = {x for x in map(_known, wanted.pop().args) if type(x) is _Node} - found
        found |= new
        wanted += new
    return sorted(found, key=lambda node: node.serial)


def _listed(nodes: list[_Node]) -> tuple[tuple[Step, ...], dict[_Node, int], list[Any]]:
    """The steps, the place of each node, and the operands."""
    places, operands = {node: i for i, node in enumerate(nodes)}, list[Any]()

    def place(x: Any) -> Any:
        if type(x) is _Node:
            return places[x]
        if x is None or type(x) in (int, bool):
            return x, type(x)
        operands.append(x)
        return -len(operands)

    return tuple((node.function, tuple([place(_known(x)) for x in node.args])) for node in nodes), places, operands
