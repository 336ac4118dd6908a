"""The graph that an operation builds: primitives on placeholders, in order, up to its result or its next host call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .._base import notices
from .._base.checks import Shape
from .._base.lru import LRU, token
from .buffer import Buffer
from .elements import DType, bytes_for
from .plan import Builder, Placeholder, Plan
from .primitives import Backend, Primitive
from .view import View, dense_strides

# The answers of host calls are kept, by the bytes of inputs up to this size. So fixed scales cost nothing after the
# first call, and what was made of them stays on its device.
REMEMBERED_INPUT = 1 << 18
_answers: LRU[tuple[Outcome, list[Buffer]]] = LRU(1 << 23)


class New(NamedTuple):
    buffer: Placeholder
    nbytes: int


class Node(NamedTuple):
    backend: Backend
    op: str
    primitive: Primitive | New


class Made(NamedTuple):
    """An array in a host call's answer, as far as planning sees it."""

    dtype: DType
    shape: Shape


Outcome = tuple[Hashable, ...]


class Layout(NamedTuple):
    """A view among a host call's arguments, without its buffer."""

    fields: tuple[Any, ...]


class HostCall:
    """A function of the values of small views, such as scales. What follows it is planned for each `Outcome`."""

    def __init__(self, function: Callable[..., tuple[Any, ...]], args: Sequence[Any], remembers: bool) -> None:
        self.function, self.buffers = function, [arg.buffer for arg in args if type(arg) is View]
        self.args = tuple(Layout(arg[1:]) if type(arg) is View else arg for arg in args)
        self._readers = [_reader(arg) for arg in args if type(arg) is View]
        self._name = token(function, self.args) if remembers else None

    @property
    def remembers(self) -> bool:
        return self._name is not None

    def run(self, buffers: Sequence[Buffer]) -> tuple[Outcome, list[Buffer]]:
        contents = []
        for buffer in buffers:
            if buffer.nbytes > REMEMBERED_INPUT or not self._name:
                return self.answer(buffers)
            contents.append(buffer.content())
        key = (self._name, *contents)
        answer = _answers.get(key)
        if answer is None:
            # From the copies, since another thread may be writing to the buffers.
            answer = self._answer([read(content) for read, content in zip(self._readers, contents)])
            _answers.put(key, answer, 1024 + sum(map(len, contents)) + sum([made.nbytes for made in answer[1]]))
        return answer

    def shifted(self, shifts: tuple[int, ...]) -> HostCall:
        """For views that lie so many elements further on."""
        return _shifted(self, shifts) if any(shifts) else self

    def is_light(self, most: int) -> bool:
        """Whether its answers are remembered, and none of its views has more bytes than that."""
        views = [View(self.buffers[0], *arg.fields) for arg in self.args if type(arg) is Layout]
        return self.remembers and all(view.nbytes <= most for view in views)

    def answer(self, buffers: Sequence[Buffer]) -> tuple[Outcome, list[Buffer]]:
        layouts = (arg.fields for arg in self.args if type(arg) is Layout)
        return self._answer([View(buffer, *layout).read() for buffer, layout in zip(buffers, layouts)])

    def outcome_for(self, arrays: list[Any]) -> Outcome:
        return self._answer(arrays)[0]

    def _answer(self, arrays: list[Any]) -> tuple[Outcome, list[Buffer]]:
        given = iter(arrays)
        args = [next(given) if type(arg) is Layout else arg for arg in self.args]
        outcome: list[Hashable] = []
        made = []
        for item in notices.quietly(self.function, *args):
            if isinstance(item, (np.ndarray, np.generic)):
                made.append(View.over(np.array(item, order="C"))[0])
                item = tuple.__new__(Made, (item.dtype, item.shape))
            outcome.append(item)
        return tuple(outcome), made


@functools.lru_cache(maxsize=1024)
def _shifted(call: HostCall, shifts: tuple[int, ...]) -> HostCall:
    views = [
        View(buffer, *arg.fields) for buffer, arg in zip(call.buffers, [x for x in call.args if type(x) is Layout])
    ]
    moved = iter([view._replace(start=view.start + shift) for view, shift in zip(views, shifts)])
    return HostCall(call.function, [next(moved) if type(x) is Layout else x for x in call.args], call.remembers)


def _reader(view: View) -> Callable[[bytes], Any]:
    """Gives the elements of a view of that layout, from its buffer's bytes."""
    _, dtype, shape, _, start, blocks = view
    if blocks is None and dtype.kind != "V" and 0 not in shape:
        strides = view.byte_strides
        return lambda content: np.ndarray(shape, dtype, content, start * dtype.itemsize, strides)
    layout = view[1:]
    return lambda content: View(Buffer(len(content), np.frombuffer(content, np.uint8)), *layout).read()


class Undecided(BaseException):
    """Ends a graph at a host call whose outcome is not known yet."""

    def __init__(self, call: HostCall) -> None:
        self.call = call


class Graph:
    """`outcomes` are those of the host calls so far. The nodes before the last of those have already run."""

    waits = True  # a host call may read what a kernel has made; only a compiled function's graph cannot

    def __init__(self, operands: int, outcomes: Sequence[Outcome] = ()) -> None:
        self.nodes: list[Node] = []
        self.given = self.named = operands
        self._outcomes = iter(outcomes)

    def placeholder(self, home: Any = None, is_on_host: bool = False) -> Placeholder:
        self.named += 1
        return Placeholder(self.named - 1, home, is_on_host)

    def can_read(self, buffer: Buffer) -> bool:
        return True

    def called(self, call: HostCall) -> tuple[Any, ...]:
        outcome = next(self._outcomes, None)
        if outcome is None:
            raise Undecided(call)
        answer = with_views(outcome, lambda: self.placeholder(is_on_host=True))
        self.nodes, self.given = [], self.named
        return answer

    def lowered(self, kept: Sequence[Buffer]) -> tuple[Plan, list[int]]:
        """The plan, and the places in it of the buffers that are to be kept."""
        builder = Builder(self.given, self.named)
        for backend, op, primitive in self.nodes:
            if isinstance(primitive, New):
                builder.allocate(backend, primitive.nbytes, primitive.buffer.place)
            else:
                backend.lower(builder, op, primitive)
        places = [builder.place(buffer) for buffer in kept]
        return builder.plan(places), places


# Outside any graph, each primitive is a graph of its own, and runs at once.
active: ContextVar[Graph | None] = ContextVar("qarray graph", default=None)


def allocate(backend: Backend, shape: Shape, dtype: DType) -> View:
    """A dense view of new, uninitialised memory."""
    nbytes, graph = bytes_for(math.prod(shape), dtype), active.get()
    backend.check_room(nbytes)
    if graph is None:
        return View(backend.allocator(nbytes)(()), dtype, shape, dense_strides(shape))
    buffer = graph.placeholder(backend.home)
    graph.nodes.append(Node(backend, "allocate", New(buffer, nbytes)))
    return View(buffer, dtype, shape, dense_strides(shape))


def add(backend: Backend, op: str, primitive: Primitive) -> None:
    graph = active.get() or Graph(0)
    graph.nodes.append(Node(backend, op, primitive))
    if graph is not active.get():
        graph.lowered(())[0].run(())


def can_read(*args: Any) -> bool:
    """Whether `on_host` takes those arguments. A compiled program cannot stop for the host."""
    graph = active.get()
    return graph is None or all(graph.can_read(arg.buffer) for arg in args if type(arg) is View)


def can_decide(*args: Any) -> bool:
    """Whether `on_host` takes those arguments for one of `decisions.OF_SCALES`, whose outcome may be assumed."""
    return can_read(*args) or recorder().can_assume()


def recorder() -> Any:
    """The graph of the compiled function that is being recorded, if any."""
    graph = active.get()
    return None if graph is None or graph.waits else graph


def can_wait() -> bool:
    """Whether `on_host` takes what a kernel makes."""
    graph = active.get()
    return graph is None or graph.waits


def on_host(function: Callable[..., tuple[Any, ...]], *args: Any, remembers: bool = True) -> tuple[Any, ...]:
    """The one way in which values reach planning. It waits for any kernel that is making them.

    `function` gets each view as an ndarray, and any other argument, which must be hashable, as it is. In the tuple
    that it returns, arrays come back as views, and anything else selects the plan for the rest of the operation.
    """
    call, graph = HostCall(function, args, remembers), active.get()
    if graph is not None:
        return graph.called(call)
    outcome, made = call.answer(call.buffers)
    return with_views(outcome, iter(made).__next__)


def with_views(outcome: Outcome, buffer: Callable[[], Buffer]) -> tuple[Any, ...]:
    return tuple(View(buffer(), *item, dense_strides(item.shape)) if type(item) is Made else item for item in outcome)
