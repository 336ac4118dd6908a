"""An operation is planned in parts, each of which ends at a host call or at the result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _devices
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.graph import Graph, HostCall, Outcome
from .._ir.plan import Placeholder, Plan
from .._ir.view import View
from .grid import NamedGrid
from .tensor import Tensor

# A buffer this small holds one number. While it is on the host, kernels take it as an argument.
_NUMBER_BYTES = 8
_OPERANDS = (Tensor, NamedGrid, View)


class Delivery(NamedTuple):
    """The results of a whole public call. A plain tensor becomes an ndarray or a scalar before any `finish` gets it."""

    tensors: tuple[Tensor, ...]
    finishes: tuple[Callable[[Any], Any] | None, ...]
    container: type | None

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for x in self.tensors for buffer in x.buffers]

    def with_buffers(self, buffers: Iterator[Buffer]) -> Any:
        tensors = [x.with_buffers(buffers) for x in self.tensors]
        found = [(x.codes.read()[()] if not x.shape else x.codes.read()) if x.format.is_plain else x for x in tensors]
        found = [x if finish is None else finish(x) for x, finish in zip(found, self.finishes)]
        return found[0] if self.container is None else self.container(found)


class Part(NamedTuple):
    """A plan, then a host call or the operation's result. `places` are those of that call's or result's buffers."""

    plan: Plan
    places: list[int]
    call: HostCall | None
    result: Any  # with placeholders
    named: int  # places that the next part is given
    name: object  # for the keys of the parts that follow


class Operands:
    """The arguments of one call, and what planning may know of their buffers."""

    __slots__ = ("aliases", "are_numbers", "args", "buffers", "home", "homes", "must_be_writable", "starts")

    def __init__(self, args: Sequence[Any], must_be_writable: bool = False) -> None:
        self.args, self.must_be_writable, self.home = args, must_be_writable, None
        self.buffers: list[Buffer] = []
        self.homes: dict[int, Any] = {}  # these two by the places of the tensors' codes
        self.starts: dict[int, int] = {}
        buffers = self.buffers
        for x in args:
            if type(x) is Tensor:
                self.homes[len(buffers)], self.starts[len(buffers)] = home, _ = x.buffers[0].home, x.codes[4]
                self.home = self.home if home is None else _devices.home_of(self.home, home)
                buffers += x.buffers
            elif type(x) in _OPERANDS:
                buffers += x.buffers
        self.are_numbers = tuple([buffer.memory is None and buffer.nbytes <= _NUMBER_BYTES for buffer in buffers])
        self.aliases = tuple(map(buffers.index, buffers)) if len(buffers) < 16 else _first_places(buffers)

    def apart(self) -> Operands:
        """As if codes that start at different places of one buffer lay in different buffers."""
        found = copy.copy(self)
        found.aliases = _first_places([(first, self.starts.get(i)) for i, first in enumerate(self.aliases)])
        return found

    def part(self, work: Callable[..., Any], outcomes: list[Outcome]) -> Part:
        """What follows the host calls that had those outcomes."""
        stand_ins = [Placeholder(i, self.home, is_number) for i, is_number in enumerate(self.are_numbers)]
        given, built = map(stand_ins.__getitem__, self.aliases), Graph(len(stand_ins), outcomes)
        args = [x.with_buffers(given) if type(x) in _OPERANDS else x for x in self.args]
        try:
            graph.active.set(built)  # in here, so that no interrupt can leave it set
            result, call = work(*args), None
        except graph.Undecided as undecided:
            result, call = None, undecided.call
        finally:
            graph.active.set(None)
        if call is None:
            return Part(*built.lowered(result.buffers), None, result, built.named, object())
        # It is not known yet which of the graph's buffers the rest will need.
        plan, places = built.lowered([*call.buffers, *map(Placeholder, range(built.named))])
        return Part(plan, places[: len(call.buffers)], call, None, built.named, object())


def _first_places(items: Sequence[Any]) -> tuple[int, ...]:
    first: dict[Any, int] = {}
    return tuple([first.setdefault(item, i) for i, item in enumerate(items)])
