"""Plans each operation once for its operands' layouts and formats. Planning costs ten times what launching does."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import _devices
from .._base import settings
from .._base.lru import LRU
from .._ir import graph
from .._ir.buffer import Buffer
from .._ir.graph import Graph, HostCall, Outcome
from .._ir.plan import Placeholder, Plan, picker
from .._ir.view import View
from .grid import Grid, NamedGrid
from .tensor import Tensor

R = TypeVar("R")

# These skip the constructors' Python code.
_view, _grid, _new = functools.partial(tuple.__new__, View), functools.partial(tuple.__new__, Grid), object.__new__
_STEP_BYTES = 1 << 11
# A buffer this small holds one number. While it is on the host, kernels take it as an argument.
_NUMBER_BYTES = 8
# For tests: every plan that is found in the cache is made again, and the two must be equal.
REPLANS = os.environ.get("QARRAY_TEST_REPLAN") == "1"


class Part(NamedTuple):
    """A plan, then a host call or the operation's result. `places` are those of that call's or result's buffers."""

    plan: Plan
    places: list[int]
    call: HostCall | None
    result: Tensor | View | None  # with placeholders
    named: int  # places that the next part is given
    name: object  # for the keys of the parts that follow
    rebuild: Any  # makes the result from the places and the arguments, or picks the call's buffers


cache: LRU[Part] = LRU(1 << 25)
made = 0  # parts planned so far


def forget() -> None:
    """For when anything that planning depends on has changed, other than its arguments and the options."""
    cache.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def typed(*details: Any) -> tuple[tuple[Any, ...], tuple[type, ...]]:
    """Unchecked details with their types, so that a plan for 1 does not let 1.0 or True through."""
    return details, tuple([type(x) for item in details for x in (item if type(item) is tuple else (item,))])


def planned(work: Callable[..., R], *args: Any) -> R:
    """`work(*args)`, which gives a tensor or a view and depends on nothing else but the options.

    Tensors, views and named grids are operands: `work` gets them with placeholders for their buffers. Any other
    argument is part of the plan's key, so equal ones must mean the same. With unhashable ones, no plan is kept.
    """
    if graph.active.get() is not None:  # part of a larger graph
        return work(*args)
    buffers: list[Buffer] = []
    described: list[Any] = [work, settings.current()]
    home = None
    for x in args:
        kind = type(x)
        if kind is Tensor or kind is NamedGrid:
            described.append(x.signature or x.sign())
            buffers += x.buffers
            if kind is Tensor and (other := x.buffers[0].home) is not home and other is not None:
                home = other if home is None else _devices.home_of(home, other)
        elif kind is View:
            described.append((View, x[1:]))
            buffers.append(x.buffer)
        else:
            described.append(x)
    numbers = 0  # a bit for each buffer
    for buffer in buffers:
        numbers += numbers + (buffer.memory is None and buffer.nbytes <= _NUMBER_BYTES)
    aliases = tuple(map(buffers.index, buffers)) if len(buffers) < 16 else _first_places(buffers)
    key: Hashable = (tuple(described), home, aliases, numbers)
    outcomes: list[Outcome] = []
    while True:
        try:
            part = cache.get(key)
        except TypeError:
            part = key = None
        if part is None or REPLANS:
            stand_ins = [Placeholder(i, home, bool(numbers >> len(aliases) - 1 - i & 1)) for i in range(len(aliases))]
            fresh = _part(work, args, [stand_ins[i] for i in aliases], outcomes)
            part = _kept(key, fresh) if part is None else _compared(part, fresh)
        plan, _, call, _, named, name, rebuild = part
        places = plan.run(buffers) if plan.steps or plan.constants or named > len(buffers) else buffers
        if call is None:
            return rebuild(places, args)
        outcome, answers = call.run(rebuild(places))
        outcomes.append(outcome)
        key, buffers = (name, outcome), places[:named] + answers


def _first_places(buffers: list[Buffer]) -> tuple[int, ...]:
    first: dict[Buffer, int] = {}
    return tuple([first.setdefault(buffer, i) for i, buffer in enumerate(buffers)])


def _part(work: Callable[..., Any], args: Sequence[Any], stand_ins: Sequence[Buffer], outcomes: list[Outcome]) -> Part:
    """What follows the host calls that had those outcomes."""
    given, built = iter(stand_ins), Graph(len(stand_ins), outcomes)
    args = [x.with_buffers(given) if type(x) in (Tensor, NamedGrid, View) else x for x in args]
    try:
        graph.active.set(built)  # in here, so that no interrupt can leave it set
        result, call = work(*args), None
    except graph.Undecided as undecided:
        result, call = None, undecided.call
    finally:
        graph.active.set(None)
    if call is None:
        plan, places = built.lowered(result.buffers)
        return Part(plan, places, None, result, built.named, object(), _rebuilder(result, places, args))
    # It is not known yet which of the graph's buffers the rest will need.
    plan, places = built.lowered([*call.buffers, *map(Placeholder, range(built.named))])
    places = places[: len(call.buffers)]
    return Part(plan, places, call, None, built.named, object(), picker(places))


def _rebuilder(result: Tensor | View, at: list[int], args: Sequence[Any]) -> Callable[[list[Buffer], Any], Any]:
    """A tensor or grid that is an argument's own is handed on as it is."""
    first, layout = at[0], (result if isinstance(result, View) else result.codes)[1:]
    if isinstance(result, View):
        return lambda places, _: _view((places[first], *layout))
    signature, grid = result.sign(), result.grid
    if (i := next((i for i, x in enumerate(args) if x is result), None)) is not None:
        return lambda _, args: args[i]
    owner = next((i for i, x in enumerate(args) if type(x) in (Tensor, NamedGrid) and x.grid == grid), None)
    pick, (storage, scale, offset, blocks, intercept) = picker(at), grid
    scale_layout, offset_layout = scale[1:], offset[1:] if offset else ()

    def rebuild(places: list[Buffer], args: Any) -> Tensor:
        tensor, buffers = _new(Tensor), pick(places)
        tensor.codes, tensor.format = _view((buffers[0], *layout)), storage
        tensor.buffers, tensor.signature = buffers, signature  # type: ignore[assignment]
        if owner is not None or storage.is_float:
            tensor.grid = grid if owner is None else args[owner].grid
        elif intercept:
            tensor.grid = grid.with_buffers(iter(buffers[1:]))
        else:
            offsets = offset and _view((buffers[2], *offset_layout))
            tensor.grid = _grid((storage, _view((buffers[1], *scale_layout)), offsets, blocks, None))
        return tensor

    return rebuild


def _kept(key: Hashable, part: Part) -> Part:
    global made
    made += 1
    if key is not None:
        constants = sum(buffer.nbytes for buffer in part.plan.constants.values())
        cache.put(key, part, constants + _STEP_BYTES * (len(part.plan.steps) + 1))
    return part


def _compared(kept: Part, fresh: Part) -> Part:
    def described(part: Part) -> tuple[Any, ...]:
        result = part.result.layout if isinstance(part.result, Tensor) else part.result and part.result[1:]
        return part.plan, part.places, part.named, part.call and (part.call.function, part.call.args), result

    if described(kept) != described(fresh):
        raise AssertionError(f"a plan depends on something that is not in its key:\n{kept}\n{fresh}")
    return kept
