"""Makes each call on placeholders, so that its handler adds its primitives to one graph for the whole function.

The calls are also kept on a tape. A graph may depend on run-time values, through `specialized` or a host call's
outcome; for other values the tape is played again, which runs none of the user's code.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import QArray, wrap
from .._base import notices, settings
from .._base.checks import Shape
from .._engine import decisions
from .._engine.job import Formula, Job
from .._engine.owners import Owner
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir import graph, recording
from .._ir.buffer import Buffer
from .._ir.elements import on_host
from .._ir.expr import F64, I32, DType
from .._ir.graph import Graph, HostCall, New, Outcome
from .._ir.losses import Note
from .._ir.plan import Placeholder, UnreadableError
from .._ir.primitives import Backend, Elementwise, Fold, written_by
from .._ir.recording import StandIn, Untraceable
from .._ir.view import View
from .numbers import Number, SymbolicScalars
from .value import AbstractValue, Tracer

MOST_OPERATIONS = 20_000
TYPES = frozenset(
    map(np.dtype, ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"])
)


def _size(a: Any, axis: Any = None) -> Any:
    return math.prod(a.shape) if axis is None else a.shape[axis]


# These need no item, and give run-time lengths as they are.
_SHAPES: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: _size,
}


class Entry(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any] | None
    line: str
    result: Any


class Mispredicted(BaseException):
    """The host call of that number, among those on values that the program computes, had this outcome."""

    def __init__(self, number: int, outcome: Outcome) -> None:
        self.number, self.outcome = number, outcome


class Decision(NamedTuple):
    """A host call that runs before the launches, with the outcome that they were planned for."""

    call: HostCall
    outcome: Outcome
    gives: list[int]


class Recorder(Graph):
    """`buffers` are the arguments' in the call at hand, and have the first places."""

    waits = False

    # Installed by `trace`, from the modules above.
    applied: Callable[..., Any]
    write: Callable[..., None]
    target_of: Callable[..., AbstractValue]

    def __init__(
        self, backend: Backend, scalars: SymbolicScalars, buffers: Sequence[Buffer], assumed: Mapping[int, Outcome]
    ) -> None:
        super().__init__(len(buffers))
        self.backend, self.scalars = backend, scalars
        self.tape: list[Entry] = []
        self.origins: list[Entry] = []  # of each node
        self.pins: dict[int, Any] = {}
        self.numbers: dict[tuple[int, DType], View] = {}
        self.decisions: dict[Any, Decision] = {}
        self.errors: list[Exception] = []
        self.flags = self.placeholder(backend.home)
        # Of the call at hand: its line, its arrays as its handler has them, and attention's run-time number of keys.
        self.line = ""
        self.operands: list[tuple[QArray, AbstractValue]] = []
        self.keys: View | None = None
        # For the codes of a result, the floats that it had before it was rounded, and all of that result.
        self.shadows: dict[Buffer, Buffer] = {}
        self.wholes: dict[Buffer, Tensor] = {}
        self.sharers: dict[Buffer, list[Owner]] = collections.defaultdict(list)  # of the arguments' parameters
        # For elastic arguments: how often a write stopped for the host, and where those that are held as floats lie.
        self.stops: collections.Counter[Owner] = collections.Counter()
        self.lent: dict[Owner, tuple[Tensor, str]] = {}
        self._known, self._assumed, self._late = dict(enumerate(buffers)), assumed, itertools.count()
        self._numbers: dict[Any, View] = {}
        self._versions: collections.Counter[Any] = collections.Counter()
        self._counted, self._has_effects = 0, False

    def ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        known = (StandIn, QArray, np.ndarray)
        if any(hasattr(type(x), "__array_ufunc__") and not isinstance(x, known) for x in inputs):
            return NotImplemented
        return self(ufunc if method == "__call__" else (ufunc, method), inputs, kwargs)

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function in _SHAPES:
            return _SHAPES[function](*args, **kwargs)
        if len(self.tape) >= MOST_OPERATIONS:
            raise Untraceable(f"more than {MOST_OPERATIONS:,} operations")
        given: dict[int, Tracer] = {}

        def kept(x: Any) -> Any:
            if type(x) is Tracer:
                given[id(x._item)] = x
            return self._snapshot(x)

        entry = Entry(
            function, mapped(kept, tuple(args)), mapped(kept, dict(kwargs)), settings.overrides.get(), line(), None
        )
        made = self.played(entry, lambda x: x._item)
        result = mapped(
            lambda x: x if type(x) is not AbstractValue else given[id(x)] if id(x) in given else Tracer(self, x), made
        )
        self.tape.append(entry._replace(result=result))
        return result

    def played(
        self, entry: Entry, item_of: Callable[[Tracer], AbstractValue], work: Callable[..., Any] | None = None
    ) -> Any:
        """Makes the call, or else gives its arguments to `work`."""

        def opened(x: Any) -> Any:
            item = item_of(x) if type(x) is Tracer else x
            if type(item) is AbstractValue and item.is_current and not item.is_current():
                raise Untraceable("a view at a traced index, after a write to the array")
            return item

        self.line, options = entry.line, (entry.options or {}) | {"device": self.backend.device}

        def play() -> Any:
            settings.overrides.set(options)
            graph.active.set(self)
            recording.recorder.set(None)
            args, kwargs = mapped(opened, (entry.args, entry.kwargs))
            return work(args) if work else self.applied(entry.function, args, kwargs)

        try:
            return contextvars.copy_context().run(play)
        except UnreadableError:
            raise Untraceable("a traced array as an option, such as a scale; pass a QType or a number") from None
        finally:
            self.origins += [entry] * (len(self.nodes) - len(self.origins))

    def share(self, array: QArray) -> None:
        """A new elastic array must get its own parameters before an argument that has the same ones is written."""
        for buffer in array._tensor.buffers[1:] if array._owner else ():
            if type(buffer) is Placeholder and buffer.place < self.given:
                self.sharers[buffer].append(array._owner)  # type: ignore[arg-type]

    def _snapshot(self, x: Any) -> Any:
        """Of an array that the function made for itself, with no traced value in it."""
        if type(x) is QArray:
            array = wrap(x._tensor.with_views([View.of(view.read(), view.dtype) for view in x._tensor.views]), False)
            return AbstractValue(array, is_writable=False)
        if isinstance(x, StandIn) or not isinstance(x, np.ndarray):
            return x
        if type(x) not in (np.ndarray, np.memmap):
            raise Untraceable(f"an array of type {type(x).__name__}")
        return np.array(x)

    def release(self) -> None:
        """Once its program is made, so that the tape keeps none of the first call's arrays alive."""
        self.nodes, self.origins, self._known = [], [], {}

    def job(self, op: str) -> Job:
        return Job(op, self.backend)

    def checked(self, dtype: Any) -> DType:
        dtype = np.dtype(dtype)
        if dtype not in TYPES or (dtype == F64 and not self.backend.has_float64):
            raise Untraceable(f"{dtype} on {self.backend.device}")
        return dtype

    def number(self, x: Any, dtype: DType) -> View:
        """A number of either kind, as a 0-d view."""
        if type(x) is not Number:
            key = (repr(x), dtype)
            return self._numbers.get(key) or self._numbers.setdefault(key, View.of(x, dtype))
        if (x._place, dtype) not in self.numbers:
            buffer = self.placeholder(is_on_host=True)
            self._known[buffer.place] = View.of(x._value, dtype).buffer
            self.numbers[x._place, dtype] = View(buffer, dtype, (), ())
        return self.numbers[x._place, dtype]

    def specialized(self, x: Any) -> Any:
        """The value that a number has in this call. The graph then holds only for calls in which it has that."""
        return self.pins.setdefault(x._place, x._value) if type(x) is Number else x

    def holds(self, test: Callable[..., Any], *args: Any) -> bool:
        return bool(
            self.specialized(self.scalars.apply(test, *args)) if any(type(x) is Number for x in args) else test(*args)
        )

    def unwritten(self, *tensors: Tensor) -> Callable[[], bool]:
        """Tells whether their codes are still what they are now."""
        before = [self._version(x.codes.buffer) for x in tensors]
        return lambda: [self._version(x.codes.buffer) for x in tensors] == before

    def _version(self, buffer: Buffer) -> int:
        for node in self.nodes[self._counted :]:
            if type(node.primitive) is not New:
                self._versions.update(written := written_by(node.primitive))  # type: ignore[arg-type]
                self._has_effects |= any(buffer.place < self.given for buffer in written)  # type: ignore[attr-defined]
        self._counted = len(self.nodes)
        return self._versions[buffer]

    def can_read(self, buffer: Buffer) -> bool:
        return not isinstance(buffer, Placeholder) or (buffer.place in self._known and not self._version(buffer))

    def can_assume(self) -> bool:
        """A call that was mispredicted is made again, so it must have had no effect yet."""
        self._version(self.flags)
        return not self._has_effects

    def called(self, call: HostCall) -> tuple[Any, ...]:
        if not all(map(self.can_read, call.buffers)):
            if call.function is decisions.stored and call.args[0] in (decisions.taken, decisions.reshaped):
                return (self._rearranged(View(call.buffers[0], *call.args[2].fields), *call.args[3:]),)
            if call.function in decisions.OF_SCALES and self.can_assume():
                return self._assuming(call)
            raise Untraceable("an operation that must look at values which the function computes")
        key = (call.function, call.args, *call.buffers)
        if key not in self.decisions:
            outcome, made = call.run([self._known[x.place] if isinstance(x, Placeholder) else x for x in call.buffers])
            places = [self.placeholder().place for _ in made]
            self._known |= zip(places, made)
            self.decisions[key] = Decision(call, outcome, places)
        _, outcome, places = self.decisions[key]
        return graph.with_views(outcome, iter([Placeholder(place, is_on_host=True) for place in places]).__next__)

    def _assuming(self, call: HostCall) -> tuple[Any, ...]:
        """The call is made among the launches, if its answer is used at all. Its outcome is at first that for ones."""
        number, given = next(self._late), iter(call.buffers)
        views = tuple(View(next(given), *x.fields) for x in call.args if type(x) is graph.Layout)
        outcome = self._assumed.get(number) or call.outcome_for([np.ones(x.shape, on_host(x.dtype)) for x in views])
        job, made = self.job("scale"), [x for x in outcome if type(x) is graph.Made]
        outputs = [job.allocate(x.shape, x.dtype) for x in made]
        for i, out in enumerate(outputs):
            note = Note(job.op, 0, 0, None, views, on_host=functools.partial(_answer, call, number, outcome, i))
            job.map(job.op, Elementwise((e.constant(0, e.computed_dtype(out.dtype)),), (out,), {}, note))
        return graph.with_views(outcome, lambda: outputs.pop(0).buffer)

    def _rearranged(self, parameter: View, *how: Any) -> View:
        """What those two host calls give, for parameters that a kernel makes."""
        if len(how) == 1:
            return self.job("spread").copy(parameter).reshape(*how)
        axis, indices, block = how
        blocks = tuple(block if i == axis else 1 for i in range(parameter.ndim))
        each = self.job("spread").copy(parameter.spread(blocks, tuple(map(operator.mul, parameter.shape, blocks))))
        return each.indexed([indices if i == axis else range(n) for i, n in enumerate(each.shape)])

    def require(self, wrong: Formula, error: Exception) -> None:
        """The call raises that error, once its work is done, if the formula is true anywhere."""
        shape: Shape = (1,) * len(wrong.shape)
        flag, fold = View(self.flags, I32, shape, shape, len(self.errors)), Fold("any", e.at_least, wrong.expr.to(I32))
        self.job("check").fold(wrong, tuple(range(len(shape))), (fold,), (e.at_least(fold.result, 0),), (flag,))
        self.errors.append(error)


def _answer(call: HostCall, number: int, assumed: Outcome, i: int, kernel: Elementwise, views: Sequence[View]) -> None:
    outcome, made = call.answer([view.buffer for view in views])
    if outcome != assumed:
        raise Mispredicted(number, outcome)
    kernel.outputs[0].write(kernel.outputs[0]._replace(buffer=made[i]).read())


def mapped(change: Callable[[Any], Any], x: Any) -> Any:
    """Through the containers that NumPy's and qarray's functions take and give."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind([mapped(change, item) for item in x])
    if kind is dict:
        return {key: mapped(change, item) for key, item in x.items()}
    if kind.__name__ == "TopK":
        return kind(*[mapped(change, item) for item in x])
    return change(x)


def line() -> str:
    """Of the user's code."""
    frame: Any = sys._getframe()
    while frame.f_back and notices.is_ours(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
