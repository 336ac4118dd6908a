"""Runs the handler of each call on stand-ins, which adds its primitives to one graph for the whole function.

The calls are also kept on a tape. A graph may depend on run-time values, through `pin` or a host call's outcome;
for other values the tape is played again, which runs none of the user's code.
"""

from __future__ import annotations

import collections
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array import QArray
from .._base import notices, recording, settings
from .._base.checks import Array, Shape
from .._base.recording import StandIn, Untraceable
from .._engine import decisions, roots
from .._engine.job import Formula, Job
from .._engine.tensor import Tensor
from .._formats import floats
from .._ir import expr as e
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.expr import F32, F64, I32, DType
from .._ir.graph import Graph, HostCall, New, Outcome
from .._ir.plan import Placeholder, UnreadableError
from .._ir.primitives import Backend, Fold, outputs_of
from .._ir.view import View
from .numbers import Book, Number
from .value import Item, Value

MOST_OPERATIONS = 20_000
TYPES = frozenset(
    map(np.dtype, ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"])
)

Handler = Callable[..., Any]
# `handler(recorder, *args)` gets items in the place of stand-ins, and gives items.
HANDLERS: dict[Any, Handler] = {}
# These are tried first, and run as the user's own code does.
TRANSPARENT: dict[Any, Handler] = {}


class Entry(NamedTuple):
    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any] | None
    line: str
    result: Any


class Decision(NamedTuple):
    """A host call that runs before the launches, with the outcome that they were planned for."""

    call: HostCall
    outcome: Outcome
    gives: list[int]


class Recorder(Graph):
    """`buffers` are the arguments' in the call at hand, and have the first places."""

    waits = False

    def __init__(self, backend: Backend, book: Book, buffers: Sequence[Buffer]) -> None:
        super().__init__(len(buffers))
        self.backend, self.book, self.is_disturbed = backend, book, False
        self.tape: list[Entry] = []
        self.origins: list[Entry] = []  # of each node
        self.pins: dict[int, Any] = {}
        self.numbers: dict[tuple[int, DType], View] = {}
        self.decisions: dict[Any, Decision] = {}
        self.errors: list[Exception] = []
        self.flags = self.placeholder(backend.home)
        self.result_option: Any = None
        self.line = ""  # of the call at hand
        # Of elastic arrays, by their codes. None stands for one that the program cannot write.
        self.roots: dict[Buffer, Tensor | None] = {}
        # Arrays that the function made for itself, or reached in a way that `captures` cannot see.
        self.strangers: dict[int, tuple[weakref.ref[Array], Array]] = {}
        self.coded_strangers: dict[Buffer, Any] = {}
        self._known = dict(enumerate(buffers))
        self._constants: dict[Any, View] = {}
        self._versions: collections.Counter[Any] = collections.Counter()
        self._counted = 0
        self._options: dict[str, Any] = {}

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._recorded(HANDLERS[function], args, kwargs)

    def ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        known = (StandIn, QArray, np.ndarray)
        if any(hasattr(type(x), "__array_ufunc__") and not isinstance(x, known) for x in inputs):
            return NotImplemented
        if method == "__call__" and ufunc in HANDLERS:
            return self.function(ufunc, inputs, {key: x[0] if key == "out" else x for key, x in kwargs.items()})
        return self._recorded(HANDLERS[np.ufunc], (ufunc, method, *inputs), kwargs)

    def function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = TRANSPARENT[function](*args, **kwargs) if function in TRANSPARENT else NotImplemented
        if result is NotImplemented and function in HANDLERS:
            result = self._recorded(HANDLERS[function], args, kwargs)
        if result is NotImplemented:
            name = f"{getattr(function, '__module__', 'numpy').replace('numpy', 'np')}.{function.__name__}"
            raise Untraceable(
                f"{name}, which has no kernel{' for these arguments' * (function in HANDLERS | TRANSPARENT)}"
            )
        return result

    def composed(self, function: Handler, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For a handler: runs a function of stand-ins on its items. The calls that this makes stay off the tape."""
        args, kwargs = mapped(lambda x: Value(self, x) if type(x) is Item else x, (args, kwargs))
        tokens, count = (settings.overrides.set(self._options), recording.recorder.set(self)), len(self.tape)
        try:
            return mapped(lambda x: x._item if type(x) is Value else x, function(*args, **kwargs))
        finally:
            del self.tape[count:]
            for token in tokens:
                token.var.reset(token)

    def _recorded(self, handler: Handler, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if len(self.tape) >= MOST_OPERATIONS:
            raise Untraceable(f"more than {MOST_OPERATIONS:,} operations; compile the body of the loop instead")
        given: dict[int, Value] = {}

        def kept(x: Any) -> Any:
            if type(x) is Value:
                given[id(x._item)] = x if x._recorder is self else recording.misplaced()
            return self._snapshot(x)

        entry = Entry(
            handler, mapped(kept, tuple(args)), mapped(kept, dict(kwargs)), settings.overrides.get(), line(), None
        )
        made = self.played(entry, lambda x: x._item)
        result = mapped(
            lambda x: x if type(x) is not Item else given[id(x)] if id(x) in given else Value(self, x), made
        )
        self.tape.append(entry._replace(result=result))
        return result

    def played(self, entry: Entry, item_of: Callable[[Value], Item]) -> Any:
        def opened(x: Any) -> Any:
            item = item_of(x) if type(x) is Value else x
            if type(item) is Item and item.is_current and not item.is_current():
                raise Untraceable(
                    "a view at a traced index, or across an elastic array's blocks, after a write to the array"
                )
            return item

        def owning(x: Any) -> Any:
            is_new = type(x) is Item and (tensor := self.adopted(x.tensor)) is not x.tensor
            if is_new and (x.lengths or x.shifts):
                self.roots[tensor.codes.buffer] = None
            return x._replace(tensor=tensor) if is_new else x

        self._options = options = entry.options or {}
        self.line = entry.line
        self.result_option = options.get("result", settings.defaults["result"])
        unrounded = {"device": self.backend.device, "result": floats.plain(F32)}
        tokens = settings.overrides.set(options | unrounded), graph.active.set(self), recording.recorder.set(None)
        try:
            return mapped(owning, entry.handler(self, *mapped(opened, entry.args), **mapped(opened, entry.kwargs)))
        except UnreadableError:
            raise Untraceable("a traced array as an option, such as a scale; pass a QType or a number") from None
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]
            self.origins += [entry] * (len(self.nodes) - len(self.origins))

    def adopted(self, tensor: Tensor) -> Tensor:
        """A new elastic array gets parameters of its own."""
        buffer = tensor.codes.buffer
        if not tensor.format.is_elastic or buffer in self.roots or type(buffer) is not Placeholder or 0 in tensor.shape:
            return tensor
        root, view = roots.split(self.job("copy"), tensor, True)
        self.roots[root.codes.buffer] = root
        return view

    def _snapshot(self, x: Any) -> Any:
        if type(x) is QArray:
            buffer = x._tensor.codes.buffer
            self.coded_strangers.setdefault(buffer, buffer.derived)
            return Item(x._tensor, x._tensor.format, is_writable=False)
        if isinstance(x, StandIn) or not isinstance(x, np.ndarray):
            return x
        if type(x) not in (np.ndarray, np.memmap):
            raise Untraceable(f"an array of type {type(x).__name__}")
        root = x
        while isinstance(root.base, np.ndarray):
            root = root.base
        if id(root) not in self.strangers or self.strangers[id(root)][0]() is not root:
            self.strangers[id(root)] = weakref.ref(root), np.array(root)
        return np.array(x)

    def release(self) -> None:
        """Once its program is made, so that the tape keeps none of the first call's arrays alive."""
        self.nodes, self.origins, self.strangers, self.coded_strangers, self._known = [], [], {}, {}, {}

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
            return self._constants.get(key) or self._constants.setdefault(key, View.of(x, dtype))
        if (x._place, dtype) not in self.numbers:
            buffer = self.placeholder(is_on_host=True)
            self._known[buffer.place] = View.of(x._value, dtype).buffer
            self.numbers[x._place, dtype] = View(buffer, dtype, (), ())
        return self.numbers[x._place, dtype]

    def pin(self, x: Any) -> Any:
        """The value that a number has in this call. The graph then holds only for calls in which it has that."""
        return self.pins.setdefault(x._place, x._value) if type(x) is Number else x

    def holds(self, test: Callable[..., Any], *args: Any) -> bool:
        return bool(self.pin(self.book.apply(test, *args)) if any(type(x) is Number for x in args) else test(*args))

    def unwritten(self, *tensors: Tensor) -> Callable[[], bool]:
        """Tells whether their codes are still what they are now."""
        before = [self._version(x.codes.buffer) for x in tensors]
        return lambda: [self._version(x.codes.buffer) for x in tensors] == before

    def _version(self, buffer: Buffer) -> int:
        for node in self.nodes[self._counted :]:
            if type(node.primitive) is not New:
                self._versions.update(view.buffer for view in outputs_of(node.primitive))  # type: ignore[arg-type]
        self._counted = len(self.nodes)
        return self._versions[buffer]

    def can_read(self, buffer: Buffer) -> bool:
        return not isinstance(buffer, Placeholder) or (buffer.place in self._known and not self._version(buffer))

    def called(self, call: HostCall) -> tuple[Any, ...]:
        if not all(map(self.can_read, call.buffers)):
            if call.function in (decisions.taken, decisions.reshaped):
                return (self._rearranged(View(call.buffers[0], *call.args[0].fields), *call.args[1:]),)
            raise Untraceable("an operation that must look at values which the function computes")
        key = (call.function, call.args, *call.buffers)
        if key not in self.decisions:
            outcome, made = call.run([self._known[x.place] if isinstance(x, Placeholder) else x for x in call.buffers])
            places = [self.placeholder().place for _ in made]
            self._known |= zip(places, made)
            self.decisions[key] = Decision(call, outcome, places)
        _, outcome, places = self.decisions[key]
        return graph.with_views(outcome, iter([Placeholder(place, is_on_host=True) for place in places]).__next__)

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


def traces(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update({getattr(x, "__wrapped__", x) if _is_ours(x) else x: handler for x in functions})
        return handler

    return register


def traces_each(*functions: Any) -> Callable[[Handler], Handler]:
    """For a handler that takes the function itself after the recorder."""

    def register(handler: Handler) -> Handler:
        for function in functions:
            own = function.__wrapped__ if _is_ours(function) else function
            HANDLERS[own] = lambda recorder, *args, _own=own, **kwargs: handler(recorder, _own, *args, **kwargs)
        return handler

    return register


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("qarray")
