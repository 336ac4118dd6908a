"""Passes over a program's steps: launches that repeat, launches that join, and the memory that they share."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..plan import Derive, Launch

Step = Launch | Derive
_MOST_JOINED = 16


def renumbered(step: Step, new: Any) -> Step:
    """`new` gives each place's new number."""
    if isinstance(step, Derive):
        return dataclasses.replace(step, takes=tuple(map(new, step.takes)), gives=new(step.gives))
    return dataclasses.replace(step, takes=tuple(map(new, step.takes)), writes=tuple(map(new, step.writes)))


def without_repeats(steps: Sequence[Step], private: Collection[int]) -> list[Step | None]:
    """None for a launch that would make again what `private` places already hold, such as a packed input."""
    writers = collections.Counter(place for step in steps if isinstance(step, Launch) for place in set(step.writes))
    versions, same, seen, result = (
        collections.Counter[int](),
        dict[int, int](),
        dict[Any, Launch](),
        list[Step | None](),
    )

    def original(place: int) -> int:
        return same.get(place, place)

    for step in steps:
        step = renumbered(step, original) if same.keys() & step.takes else step
        result.append(step)
        if isinstance(step, Derive):
            continue
        if (
            isinstance(step.kernel, tuple)
            and step.variant != "reference"
            and all(x in private and writers[x] == 1 for x in step.writes)
        ):
            taken = [step.writes.index(x) if x in step.writes else (x, versions[x]) for x in step.takes]
            if (first := seen.setdefault((step.kernel, *taken), step)) is not step:
                same.update(zip(step.writes, first.writes))
                result[-1] = None
                continue
        versions.update(step.writes)
    return result


def joined(steps: Sequence[Step], kinds: Sequence[Any]) -> list[Step]:
    """Neighbouring launches join if they have the same of the `kinds`, other than None, and none depends on another."""
    result, group = list(steps), list[Launch]()
    for i, step in enumerate(steps):
        if not isinstance(step, Launch) or kinds[i] is None:
            group = []
            continue
        clashes = any({*step.writes} & {*other.takes} or {*other.writes} & {*step.takes} for other in group)
        if group and kinds[i] == kinds[i - 1] and len(group) < _MOST_JOINED and not clashes:
            result[i] = dataclasses.replace(step, joins=True)
        else:
            group = []
        group.append(step)
    return result


def shared(steps: Sequence[Step], sizes: Mapping[int, int]) -> tuple[dict[int, int], list[int]]:
    """The memory plan: a slot for each of those places that is used, and the bytes of each slot.

    A place has its slot from its first use to its last. It takes the smallest free one that fits, or grows the largest.
    """
    last = {place: i for i, step in enumerate(steps) for place in step.takes if place in sizes}
    slot_of, slots, free, ended = dict[int, int](), list[int](), list[int](), list[int]()
    for i, step in enumerate(steps):
        if not (isinstance(step, Launch) and step.joins):
            free, ended = free + ended, []
        for place in (place for place in dict.fromkeys(step.takes) if place in sizes):
            if place not in slot_of:
                if not free:
                    free.append(len(slots))
                    slots.append(0)
                size = -(-sizes[place] // 16) * 16
                slot = slot_of[place] = min(free, key=lambda slot: (slots[slot] < size, abs(slots[slot] - size)))
                slots[slot] = max(slots[slot], size)
                free.remove(slot)
            if last[place] == i:
                ended.append(slot_of[place])
    return slot_of, slots
