"""Puts stand-ins in the places of captured arrays, and finds what a trace has done that no replay would do."""

from __future__ import annotations

import dis
import functools
import gc
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.trees import parts
from .._ir.recording import StandIn, Untraceable
from .captures import Search, has, walk
from .signature import is_array

_SOURCES_OF_CHANCE = frozenset({"default_rng", "RandomState", "SeedSequence", "urandom"})


class Swap:
    """A context with one of the `stand_ins` in each slot that holds arrays.

    It refuses a function that keeps arrays, advances a number or draws at random, and undoes that for the plain call.
    """

    def __init__(self, search: Search, stand_ins: Sequence[Any]) -> None:
        if names := search.names & _SOURCES_OF_CHANCE:
            raise Untraceable(f"random numbers from {min(names)}; pass them as an argument")
        self._search, self._swaps = search, {id(slot): x for slot, x in zip(search.holding, stand_ins)}
        self._before = [(slot, value := slot.get(), _contents(value)) for slot in search.slots]
        self._states = list(map(_state, search.generators))
        self.adds_arrays = False  # where the search found none

    def __enter__(self) -> Swap:
        for slot in self._search.holding:
            slot.set(self._swaps[id(slot)])
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        faults = [*self._kept_arrays(), *self._advanced_numbers(), *self._draws()]
        if faults and kind is None:
            raise Untraceable(faults[0])

    def _kept_arrays(self) -> list[str]:
        names = []
        for slot, value, contents in self._before:
            now = slot.get()
            if id(slot) in self._swaps or (now is not value and has(now, lambda x: _is_stand_in(x) or is_array(x))):
                names += [slot.label] * (now is not self._swaps.get(id(slot)))
                slot.set(value)
            for container, old in contents:
                if _gains(container, old, _is_stand_in):
                    names.append(slot.label)
                    container.clear()
                    container.update(old) if isinstance(old, dict) else container.extend(old)
                self.adds_arrays |= _gains(container, old, is_array)
        for cache in self._search.caches:
            if has(gc.get_referents(cache), _is_stand_in):
                names.append(f"the cache of {cache.__name__}")
                cache.cache_clear()
        return [f"an array that it keeps in {name!r}; return it, or write into an array that exists" for name in names]

    def _advanced_numbers(self) -> list[str]:
        changes: list[tuple[Any, Any, Any, Callable[[Any], None]]] = []
        for slot, value, contents in self._before:
            changes.append((slot.label, value, slot.get(), slot.set))
            for container, old in contents:
                keys = [key for key in old if container.get(key) is not old[key]] if isinstance(old, dict) else []
                changes += [
                    (key, old[key], container.get(key), functools.partial(container.__setitem__, key)) for key in keys
                ]
        faults = []
        for name, before, now, undo in changes:
            if (
                now is not before
                and all(isinstance(x, (int, float, np.generic)) for x in (before, now))
                and self._is_used(name)
            ):
                undo(before)
                faults.append(f"{name!r}, which it also changes; pass it in and return it, as a NumPy scalar")
        return faults

    def _is_used(self, name: Any) -> bool:
        """Whether the code reads it for more than changing it, unlike a mere counter."""
        for code in self._search.codes:
            ops = [x.opname for x in dis.get_instructions(code) if type(x.argval) is str and x.argval == name]
            reads = sum(op in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL") for op in ops)
            if reads > sum(op in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL") for op in ops):
                return True
            pairs = itertools.pairwise(dis.get_instructions(code))  # as a dict's key
            if sum(x.opname == "LOAD_CONST" and x.argval == name and y.opname != "STORE_SUBSCR" for x, y in pairs) > 1:
                return True
        return False

    def _draws(self) -> list[str]:
        drawn = [
            (x, state) for x, state in zip(self._search.generators, self._states) if repr(_state(x)) != repr(state)
        ]
        for generator, state in drawn:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.set_state if isinstance(generator, np.random.RandomState) else generator.setstate)(state)
        return ["random numbers, which must be new in each call; pass them as an argument"] * bool(drawn)


def _is_stand_in(x: Any) -> bool:
    return isinstance(x, StandIn)


def _contents(x: Any) -> list[tuple[Any, Any]]:
    """A copy of each list, dict and namespace in it."""
    found = (
        item if isinstance(item, (list, dict, deque)) else getattr(item, "__dict__", None)
        for item in walk(x)
        if parts(item) is not None
    )
    return [(item, dict(item) if isinstance(item, dict) else list(item)) for item in found if item is not None]


def _gains(container: Any, old: Any, test: Callable[[Any], bool]) -> bool:
    known = set(map(id, old.values() if isinstance(old, dict) else old))
    return has([x for x in (container.values() if isinstance(old, dict) else container) if id(x) not in known], test)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        return state | {"state": {key: np.asarray(x).tolist() for key, x in state["state"].items()}}
    return generator.getstate()
