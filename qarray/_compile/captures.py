"""Finds the arrays that a function reaches other than through its arguments.

NumPy would compute on a captured ndarray at once, and the program would keep that result for good. So each such
array becomes one more argument. The search follows the names that the user's code has in it.
"""

from __future__ import annotations

import functools
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.trees import parts
from .._ir.recording import Untraceable
from .signature import is_array

_MISSING = object()
_LIBRARIES = frozenset({"numpy", "qarray", *sys.stdlib_module_names}) - {"__main__"}


class Slot(NamedTuple):
    """A variable: an entry of a namespace, or an attribute of a cell, class, function or object."""

    owner: Any
    name: str
    label: str  # its name in the code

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
        elif isinstance(self.owner, functools.partial):
            state = {name: getattr(self.owner, name) for name in ("func", "args", "keywords", "__dict__")}
            self.owner.__setstate__(tuple((state | {self.name: value}).values()))  # type: ignore[attr-defined]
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
        self.caches: list[Any] = []
        self.codes: set[types.CodeType] = set()
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._waiting = [function, *others]
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for found in self._objects:
                self._attributes(found)
        self.holding = [slot for slot in self.slots if has(slot.get(), is_array)]
        # An array may yet take the place of None, or hide a class's. A NumPy scalar is watched as an array would be.
        shared = {slot.name for slot in self.holding if isinstance(slot.owner, type)}
        found = [(slot, slot.get()) for slot in self.slots if not slot.name.startswith("__")]
        self.watched = [
            (slot, x)
            for slot, x in found
            if x is None or isinstance(x, np.generic) or (x is _MISSING and slot.name in shared)
        ]

    def _add(self, owner: Any, name: str, label: str = "") -> None:
        if (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            self.slots.append(slot := Slot(owner, name, label or name))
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
                self.names |= (names := {name for code in within(x.__code__) for name in code.co_names})
                for name in sorted(names):
                    self._add(x.__globals__, name)
                for cell, name in zip(x.__closure__ or (), x.__code__.co_freevars):
                    self._add(cell, "cell_contents", name)
                for name in ("__defaults__", "__kwdefaults__") if x.__defaults__ or x.__kwdefaults__ else ():
                    self._add(x, name)
                self.codes.update(within(x.__code__))
        elif isinstance(x, functools.partial):
            for name in ("func", "args", "keywords"):
                self._add(x, name)
        elif isinstance(x, (types.MethodType, types.BuiltinMethodType, property, staticmethod, classmethod)):
            self._waiting += [getattr(x, name, None) for name in ("__func__", "__self__", "fget")]
            if is_array(getattr(x, "__self__", None)):
                raise Untraceable("a captured method of an array; capture the array")
        elif isinstance(x, (types.ModuleType, type)):
            if self._is_users(x.__module__ if isinstance(x, type) else x.__name__):
                self._objects.append(x)
                self._waiting += x.__bases__ if isinstance(x, type) else ()
        else:
            self._objects.append(x)
            self.caches += [x] * hasattr(type(x), "cache_clear")
            self._waiting += [type(x), getattr(x, "__dict__", {}).get("__wrapped__")]

    def _attributes(self, x: Any) -> None:
        own = getattr(x, "__dict__", {})
        if isinstance(x, type):
            for name, found in list(own.items()):
                if name in self.names or name.startswith("__"):
                    if has(found, is_array):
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


def within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from within(inner)


def walk(x: Any) -> Iterator[Any]:
    waiting, seen = [x], set()
    while waiting:
        x = waiting.pop()
        if type(x) not in (str, int, float) and id(x) not in seen:
            seen.add(id(x))
            yield x
            waiting += (parts(x) or {}).values()


def has(x: Any, test: Callable[[Any], bool]) -> bool:
    return any(map(test, walk(x)))
