"""Plans each operation once for its operands' layouts and formats. Planning costs ten times what launching does."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._base import settings
from .._base.lru import LRU
from .._ir import graph
from .._ir.graph import Outcome
from .._ir.view import View
from . import shortcuts
from .grid import NamedGrid
from .parts import Operands, Part
from .tensor import Tensor

R = TypeVar("R")

_STEP_BYTES = 1 << 11
# For tests: every plan that is found in the cache is made again, and the two must be equal.
REPLANS = os.environ.get("QARRAY_TEST_REPLAN") == "1"

cache: LRU[Part] = LRU(1 << 25)
made = 0  # parts planned so far


def forget() -> None:
    """For when anything that planning depends on has changed, other than its arguments and the options."""
    cache.clear()
    shortcuts.forget()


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
    described: list[Any] = [work, settings.current()]
    for x in args:
        kind = type(x)
        if kind is Tensor or kind is NamedGrid:
            described.append(x.signature or x.sign())
        else:
            described.append((View, x[1:]) if kind is View else x)
    key = tuple(described)
    try:
        shortcut = shortcuts.kept.get(key)
    except TypeError:
        return run(None, work, Operands(args))[0]
    if shortcut is not None and (result := shortcut(*args)) is not None:
        return result
    operands, before = Operands(args), made
    whole = key, operands.home, operands.aliases, operands.are_numbers, *operands.starts.values()
    result, parts, outcomes = run(whole, work, operands)
    if shortcuts.is_due(key, 1 if made == before else -(-shortcuts.HOT // 2)):
        shortcuts.keep(key, work, operands, parts, outcomes)
    return result


def run(key: Hashable, work: Callable[..., R], operands: Operands) -> tuple[R, list[Part], list[Outcome]]:
    """The result, the parts that made it, and the outcomes between them. They are kept if there is a key."""
    parts: list[Part] = []
    outcomes: list[Outcome] = []
    buffers = operands.buffers
    while True:
        part = None if key is None else cache.get(key)
        if part is None or REPLANS:
            fresh = operands.part(work, outcomes)
            part = _kept(key, fresh) if part is None else _compared(part, fresh)
        parts.append(part)
        places = part.plan.run(buffers)
        picked = map(places.__getitem__, part.places)
        if part.call is None:
            return part.result.with_buffers(picked), parts, outcomes
        outcome, answers = part.call.run(list(picked))
        outcomes.append(outcome)
        key, buffers = key and (part.name, outcome), places[: part.named] + answers


def _kept(key: Hashable, part: Part) -> Part:
    global made
    if key is not None:
        made += 1
        if type(part.result) is Tensor:
            part.result.sign()  # for the results to inherit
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
