"""Plans: the allocations and launches that a graph is lowered to, as plain records.

A plan holds no operand. Its buffers have numbered places: first those that it is given, then those that it makes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from .._base.checks import Shape
from .._base.lru import token
from . import packings
from .buffer import Buffer
from .elements import DType, bytes_for
from .losses import Note
from .primitives import Backend, Elementwise
from .view import View, dense_strides

# Takes buffers, and may give one.
Run = Callable[[Sequence[Buffer]], Any]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives the items at those positions of a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class UnreadableError(RuntimeError):
    pass


class Placeholder(Buffer):
    """Stands for a buffer while planning. It has no bytes, so no plan can come to depend on any."""

    __slots__ = ("_is_on_host", "place")

    def __init__(self, place: int, home: Any = None, is_on_host: bool = False) -> None:
        self.place, self.home, self._is_on_host = place, home, is_on_host
        self.owner, self.is_writable = None, True

    @property
    def is_on_host(self) -> bool:
        return self._is_on_host

    def __getattr__(self, name: str) -> NoReturn:
        raise UnreadableError("planning may depend only on layouts and formats; read values through `graph.on_host`")


@dataclass(frozen=True)
class Allocate:
    backend: Backend
    nbytes: int
    gives: int
    run: Run = field(compare=False, repr=False)
    takes: tuple[int, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Launch:
    """`kernel` is the backend's own description of the work. One that `joins` may run at once with the one before.

    `inline(script, the places that it takes)` writes the work into a script, if that can be done.
    """

    op: str
    device: str
    variant: str
    kernel: object = field(repr=False)
    takes: tuple[int, ...]
    run: Run = field(compare=False, repr=False)
    writes: tuple[int, ...] = field(default=(), repr=False)
    joins: bool = field(default=False, repr=False)
    gives: None = field(default=None, repr=False)
    inline: Callable[..., None] | None = field(default=None, compare=False, repr=False)

    def run_on(self, places: Sequence[Buffer]) -> None:
        self.run([places[i] for i in self.takes])


@dataclass(frozen=True)
class Derive:
    """What an inner plan makes, such as packed weights. It is kept until the first buffer is written.

    `planned` gives that plan, and the place of its result. One with `optional_bytes` is left to `packings`.
    """

    name: Hashable = field(compare=False, repr=False)
    planned: Callable[[], tuple[Plan, int]] = field(compare=False, repr=False)
    plan: Plan | None  # if it is sure to be needed
    takes: tuple[int, ...]
    gives: int
    optional_bytes: int = 0

    def run(self, buffers: Sequence[Buffer]) -> Buffer:
        key = (self.name, *buffers[1:]) if len(buffers) > 1 else self.name
        if entry := buffers[0].derived.get(key):
            return entry[0]

        def make() -> Any:
            plan, result = self.planned()
            return plan.run(buffers)[result]

        if self.optional_bytes:
            return packings.found(buffers[0], key, self.optional_bytes, make)
        return buffers[0].remember(key, make, lambda made: made.nbytes)


Step = Allocate | Launch | Derive


class Audit(NamedTuple):
    """The checked launches of a plan keep their counters in a page that their device gives, from a slot on.

    Those two are places. Each note comes with the places of its views.
    """

    counters: Any
    page: int
    slot: int
    notes: list[tuple[Note, tuple[int, ...]]]


class Plan:
    """`kept` are the places that the caller reads afterwards. Any other buffer is let go after its last use."""

    def __init__(
        self, given: int, others: list[Buffer | None], steps: list[Step], kept: Sequence[int], audit: Audit | None
    ) -> None:
        self.steps, self.others, self.audit = tuple(steps), others, audit
        self.constants = {place: buffer for place, buffer in enumerate(others, given) if buffer is not None}
        self._borrowed = [buffer for buffer in self.constants.values() if buffer.borrowed]
        needed = set(kept)
        schedule: list[tuple[Run, Callable[..., Any], int | None, tuple[int, ...]]] = []
        for step in reversed(steps):
            spent = {place for place in (*step.takes, step.gives) if place is not None} - needed
            needed |= spent
            # What the last step leaves is let go when the caller is done with the places.
            schedule.append((step.run, picker(step.takes), step.gives, tuple(spent) if schedule else ()))
        self._schedule = schedule[::-1]

    @property
    def spent(self) -> list[tuple[int, ...]]:
        """The places that are let go after each step."""
        return [entry[-1] for entry in self._schedule]

    def run(self, buffers: Sequence[Buffer]) -> list[Any]:
        places: list[Any] = [*buffers, *self.others]
        if audit := self.audit:
            entry = places[audit.page], places[audit.slot] = audit.counters.open(len(audit.notes))
        for run, pick, gives, spent in self._schedule:
            if gives is None:
                run(pick(places))
            else:
                places[gives] = run(pick(places))
            for i in spent:
                places[i] = None
        for buffer in (*buffers, *self._borrowed):
            if buffer is not None and buffer.borrowed and buffer.memory is not None:
                buffer.give_back()
        if audit:
            audit.counters.close(entry, audit.notes, buffers)
        return places

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self.steps, self._contents()) == (other.steps, other._contents())

    def __repr__(self) -> str:
        return "Plan(" + "".join(f"\n{step!r}".replace("\n", "\n    ") for step in self.steps) + "\n)"

    def _contents(self) -> dict[int, bytes]:
        return {place: buffer.content() for place, buffer in self.constants.items()}


class Builder:
    """Collects the steps of a plan that is given `given` buffers, and in which the graph has named `named`."""

    def __init__(self, given: int, named: int) -> None:
        self.steps: list[Step] = []
        self.audit: Audit | None = None
        self._given = given
        self._others: list[Buffer | None] = [None] * (named - given)
        self._constants: dict[Buffer, int] = {}

    def place(self, buffer: Buffer) -> int:
        """A buffer that is no placeholder is a constant of the plan."""
        if isinstance(buffer, Placeholder):
            return buffer.place
        if buffer not in self._constants:
            self._constants[buffer] = self.new_place(buffer)
        return self._constants[buffer]

    def new_place(self, constant: Buffer | None = None) -> int:
        self._others.append(constant)
        return self._given + len(self._others) - 1

    def allocate(self, backend: Backend, nbytes: int, place: int) -> None:
        self.steps.append(Allocate(backend, nbytes, place, backend.allocator(nbytes)))

    @property
    def constants(self) -> dict[int, Buffer]:
        return {place: buffer for buffer, place in self._constants.items()}

    def plan(self, kept: Sequence[int]) -> Plan:
        return Plan(self._given, self._others, self.steps, kept, self.audit)


class Lowering:
    """What a backend lowers a primitive with."""

    def __init__(self, backend: Backend, builder: Builder) -> None:
        self._backend, self._builder = backend, builder

    def allocate(self, shape: Shape, dtype: DType) -> View:
        place = self._builder.new_place()
        self._builder.allocate(self._backend, bytes_for(math.prod(shape), dtype), place)
        return View(Placeholder(place), dtype, shape, dense_strides(shape))

    def map(self, op: str, kernel: Elementwise) -> None:
        self._backend.lower(self._builder, op, kernel)

    def launch(
        self,
        op: str,
        variant: str,
        kernel: object,
        run: Run,
        buffers: Sequence[Buffer],
        written: Sequence[View],
        inline: Any = None,
    ) -> None:
        takes, writes = (tuple(map(self._builder.place, x)) for x in (buffers, [view.buffer for view in written]))
        self._builder.steps.append(Launch(op, self._backend.device, variant, kernel, takes, run, writes, inline=inline))

    def counted(self, counters: Any, note: Note) -> tuple[Buffer, Buffer, int]:
        """The page, the plan's first slot as a number on the host, and how far after that this note's is."""
        builder = self._builder
        audit = builder.audit = builder.audit or Audit(counters, builder.new_place(), builder.new_place(), [])
        audit.notes.append((note, tuple(builder.place(view.buffer) for view in note.views)))
        return Placeholder(audit.page), Placeholder(audit.slot, is_on_host=True), len(audit.notes) - 1

    def derived(self, make: Callable[..., View], details: tuple[Hashable, ...], *views: View) -> View:
        """`make(lowering, *details, *views)`, done once. The views after the first change only with it."""
        plan, result, made = _inner(type(self), self._backend, make, details, [view[1:] for view in views])
        return made._replace(buffer=self._derive(make, details, views, lambda: (plan, result), plan))

    def packing(self, nbytes: int, make: Callable[..., View], details: tuple[Hashable, ...], *views: View) -> Buffer:
        """The same for what a kernel can do without, and so may get `packings.ABSENT` for."""
        inner = functools.partial(_inner, type(self), self._backend, make, details, [view[1:] for view in views])
        return self._derive(make, details, views, functools.cache(lambda: inner()[:2]), None, nbytes)

    def _derive(
        self, make: Any, details: Any, views: Sequence[View], planned: Any, plan: Any, nbytes: int = 0
    ) -> Buffer:
        name, place = token(make, self._backend, details, *(view[1:] for view in views)), self._builder.new_place()
        takes = tuple(self._builder.place(view.buffer) for view in views)
        self._builder.steps.append(Derive(name, planned, plan, takes, place, nbytes))
        return Placeholder(place)


def _inner(
    lowering: type[Lowering], backend: Backend, make: Callable[..., View], details: Any, layouts: Sequence[Any]
) -> tuple[Plan, int, View]:
    inner = Builder(len(layouts), len(layouts))
    made = make(lowering(backend, inner), *details, *(View(Placeholder(i), *x) for i, x in enumerate(layouts)))
    return inner.plan([result := inner.place(made.buffer)]), result, made
