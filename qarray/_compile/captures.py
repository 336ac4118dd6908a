"""Finds the arrays that a function reaches other than through its arguments, and puts stand-ins in their places.

NumPy would compute on a captured ndarray at once, and the program would keep that result for good. So each such
array becomes one more argument. The search follows the names that the user's code has in it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.recording import StandIn, Untraceable
from .signature import is_array, parts

_MISSING = object()
_LIBRARIES = frozenset({"numpy", "qarray", *sys.stdlib_module_names}) - {"__main__"}
_SOURCES_OF_CHANCE = frozenset({"default_rng", "RandomState", "SeedSequence", "urandom"})


class Slot(NamedTuple):
    """A variable: an entry of a namespace, or an attribute of a cell, class, function or object."""

    owner: Any
    name: str

    def get(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, _MISSING)
        try:
            return getattr(self.owner, self.name)
        except (AttributeError, ValueError):
            return _MISSING

    def set(self, value: Any) -> None:
        if type(self.owner) is dict:
            self.owner.pop(self.name) if value is _MISSING else self.owner.__setitem__(self.name, value)
        else:
            delattr(self.owner, self.name) if value is _MISSING else setattr(self.owner, self.name, value)


class Search:
    """`slots` are all the variables that the function may reach, and `holding` those that have arrays in them."""

    def __init__(self, function: Callable[..., Any], others: Sequence[Any]) -> None:
        self.slots: list[Slot] = []
        self.names: set[str] = set()
        self.generators: list[Any] = [np.random.mtrand._rand, random]
        self._seen: dict[Any, Any] = {}
        self._objects: list[Any] = []
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._waiting = [function, *others]
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for found in self._objects:
                self._attributes(found)
        self.holding = [slot for slot in self.slots if _has(slot.get(), is_array)]

    def _add(self, owner: Any, name: str) -> None:
        if (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            self.slots.append(slot := Slot(owner, name))
            self._waiting.append(slot.get())

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        file = str(getattr(sys.modules.get(package), "__file__", ""))
        return package not in _LIBRARIES and (package == self._package or "-packages" not in file)

    def _visit(self, x: Any) -> None:
        if isinstance(x, (str, int, float, bytes, np.ndarray, np.generic)) or is_array(x) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, (np.random.Generator, np.random.RandomState, random.Random)):
            self.generators.append(x)
        elif (found := parts(x)) is not None:
            self._waiting += [*found.values(), type(x)]
        elif isinstance(x, types.FunctionType):
            self._waiting.append(vars(x).get("__wrapped__"))
            if self._is_users(x.__globals__.get("__name__")):
                self.names |= (names := set(_names(x.__code__)))
                for name in sorted(names):
                    self._add(x.__globals__, name)
                for owner, name in [
                    *((cell, "cell_contents") for cell in x.__closure__ or ()),
                    (x, "__defaults__"),
                    (x, "__kwdefaults__"),
                ]:
                    self._add(owner, name)
        elif isinstance(x, (types.MethodType, functools.partial, property, staticmethod, classmethod)):
            self._waiting += [
                getattr(x, name, None) for name in ("__func__", "__self__", "func", "fget", "args", "keywords")
            ]
        elif isinstance(x, (types.ModuleType, type)):
            if self._is_users(x.__module__ if isinstance(x, type) else x.__name__):
                self._objects.append(x)
                self._waiting += x.__bases__ if isinstance(x, type) else ()
        else:
            self._objects.append(x)
            self._waiting += [type(x), getattr(x, "__dict__", {}).get("__wrapped__")]

    def _attributes(self, x: Any) -> None:
        own = getattr(x, "__dict__", {})
        if isinstance(x, type):
            for name, found in list(own.items()):
                if name in self.names or name.startswith("__"):
                    if _has(found, is_array):
                        self._add(x, name)
                    elif id(found) not in self._seen and callable(getattr(found, "__get__", None)):
                        self._waiting.append(found)
            return
        takes_any = not isinstance(x, types.ModuleType) and not self.names.isdisjoint({"getattr", "vars", "__dict__"})
        for name in sorted(self.names | ({*own} if takes_any else set())) if self._is_open(x) else ():
            if type(own) is dict and (name in own or not isinstance(x, types.ModuleType)) and hasattr(x, "__dict__"):
                self._add(own, name)
            elif isinstance(getattr(type(x), name, None), types.MemberDescriptorType):
                self._add(x, name)

    def _is_open(self, x: Any) -> bool:
        return isinstance(x, types.ModuleType) or type(x).__module__.partition(".")[0] not in _LIBRARIES

    @contextlib.contextmanager
    def swapped(self, stand_ins: Sequence[Any]) -> Iterator[None]:
        """One for each of `holding`. Refuses a function that keeps or rebinds arrays, or draws at random."""
        if names := self.names & _SOURCES_OF_CHANCE:
            raise Untraceable(f"random numbers from {min(names)}; pass them as an argument")
        before = [(slot, value := slot.get(), _contents(value)) for slot in self.slots]
        states, swaps = list(map(_state, self.generators)), {id(slot): x for slot, x in zip(self.holding, stand_ins)}
        faults = []
        try:
            for slot, x in zip(self.holding, stand_ins):
                slot.set(x)
            yield
        finally:
            for slot, value, contents in before:
                now = slot.get()
                if id(slot) in swaps or (now is not value and _has(now, _is_array_or_stand_in)):
                    faults += [slot.name] * (now is not swaps.get(id(slot)))
                    slot.set(value)
                for container, old in contents:
                    if _gains_stand_ins(container, old):
                        faults.append(slot.name)
                        container.clear()
                        container.extend(old) if isinstance(container, list) else container.update(old)
            drawn = [(x, state) for x, state in zip(self.generators, states) if repr(_state(x)) != repr(state)]
            for x, state in drawn:
                _restore(x, state)
        if drawn:
            raise Untraceable("random numbers, which must be new in each call; pass them as an argument")
        if faults:
            name = "a captured variable" if faults[0] == "cell_contents" else repr(faults[0])
            raise Untraceable(f"keeping an array in {name}; return it, or write into an array that exists")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_array_or_stand_in(x: Any) -> bool:
    return isinstance(x, StandIn) or is_array(x)


def _walk(x: Any) -> Iterator[Any]:
    waiting, seen = [x], set()
    while waiting:
        x = waiting.pop()
        if type(x) not in (str, int, float) and id(x) not in seen:
            seen.add(id(x))
            yield x
            waiting += (parts(x) or {}).values()


def _has(x: Any, test: Callable[[Any], bool]) -> bool:
    return any(map(test, _walk(x)))


def _contents(x: Any) -> list[tuple[Any, Any]]:
    """A copy of each list, dict and namespace in it."""
    found = (
        item if isinstance(item, (list, dict)) else getattr(item, "__dict__", None)
        for item in _walk(x)
        if parts(item) is not None
    )
    return [(item, list(item) if isinstance(item, list) else dict(item)) for item in found if item is not None]


def _gains_stand_ins(container: Any, old: Any) -> bool:
    new, old = (list(x.values() if isinstance(x, dict) else x) for x in (container, old))
    is_same = len(new) == len(old) and all(map(operator.is_, new, old))
    return not is_same and _has(new, lambda x: isinstance(x, StandIn))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        return state | {"state": {key: np.asarray(x).tolist() for key, x in state["state"].items()}}
    return generator.getstate()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.set_state if isinstance(generator, np.random.RandomState) else generator.setstate)(state)
