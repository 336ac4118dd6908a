"""The data that a function can reach: containers and objects, down to arrays, numbers and other fixed values."""

from __future__ import annotations

import enum
import functools
import pathlib
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from .._base import trees
from .._formats.qtype import QType
from .._ir.primitives import Device
from .recorder import TYPES

_FIXED = frozenset({int, float, complex, bool, str, bytes, range, type(None), type(...), QType, Device})
_HEAP_TYPE = 1 << 9
# The numbers that are run-time values. A float that is no argument is most often a setting, on which code may branch.
CAPTURED = frozenset({*(dtype.type for dtype in TYPES), np.uint32, np.uint64, np.longlong})
IN_ARGUMENTS = CAPTURED | {float}
IN_STATE = IN_ARGUMENTS | {int}


class Unproved(BaseException):
    """Why a function's Python must run on every call."""


class Names(NamedTuple):
    """The attributes that some code has in it, and those of them that it assigns to."""

    every: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()

    def numbers_in(self, x: Any, key: Any, outer: frozenset[type]) -> frozenset[type]:
        """The types of the numbers that are run-time values under that key of `x`, where `outer` are so around it."""
        if key in self.stored and not isinstance(x, dict):
            return IN_STATE
        return outer if is_plain_container(x) else CAPTURED


class Wrapper:
    """A callable of qarray's that stands for its `__wrapped__`."""

    __wrapped__: Callable[..., Any]


def is_fixed(x: Any) -> bool:
    """Whether it can never change."""
    if type(x) in (tuple, frozenset, slice):
        return all(map(is_fixed, (x.start, x.stop, x.step) if type(x) is slice else x))
    return type(x) in _FIXED or isinstance(x, (np.number, np.bool_, np.dtype, pathlib.PurePath))


def parts(x: Any, names: Collection[str]) -> dict[Any, Any] | None:
    """What it holds, or None for a leaf. Of an object's attributes, only those that the code `names` count."""
    kind: Any = type(x)
    if kind is types.MethodType:
        return {"function": x.__func__, "self": x.__self__}
    if kind is functools.partial:
        return {"function": x.func, "args": x.args, "keywords": x.keywords}
    if issubclass(kind, Wrapper):
        return {name: value for name, value in vars(x).items() if name in ("__wrapped__", "_qtype")}
    if issubclass(kind, (dict, list, tuple)) and getattr(x, "__dict__", None):
        raise Unproved(f"a {kind.__name__} that has both items and attributes")
    is_ours = str(kind.__module__).partition(".")[0] in ("numpy", "qarray")
    if kind in _FIXED or (is_ours and not isinstance(x, (tuple, dict))):
        return None
    if (found := trees.parts(x)) is not None:
        return found
    if (slots := _slots(kind)) is None:
        return None
    found = {name: value for name, value in getattr(x, "__dict__", {}).items() if name in names}
    return found | {name: getattr(x, name) for name in slots if name in names and hasattr(x, name)}


@functools.lru_cache(maxsize=256)
def _slots(kind: Any) -> tuple[str, ...] | None:
    """Of a class that is written in Python, and so keeps its state in attributes. It is None for any other."""
    is_plain = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1]) and kind.__new__ is object.__new__
    if not is_plain or kind is object or hasattr(kind, "__array_ufunc__") or issubclass(kind, enum.Enum):
        return None
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


class Copier:
    """Copies data, with `change(leaf, numbers)` for each leaf; see `Names.numbers_in`."""

    def __init__(self, names: Names, change: Callable[[Any, frozenset[type]], Any]) -> None:
        self._names, self._change, self.made = names, change, dict[int, Any]()

    def __call__(self, x: Any, numbers: frozenset[type]) -> Any:
        if (old := parts(x, self._names.every)) is None:
            return self._change(x, numbers)
        if id(x) in self.made:
            if self.made[id(x)] is None:
                raise Unproved("data that holds itself")
            return self.made[id(x)]
        if not all(is_fixed(key) or isinstance(key, enum.Enum) for key in old):
            raise Unproved("a dict with objects as keys")
        is_container, is_bound = is_plain_container(x), type(x) in (types.MethodType, functools.partial)
        made: Any = None if is_container or is_bound else object.__new__(type(x))
        self.made[id(x)] = made
        inner = self._names.numbers_in(x, None, numbers)
        new = {
            key: self(item, self._names.numbers_in(x, key, numbers) if key in self._names.stored else inner)
            for key, item in old.items()
        }
        if is_container:
            made = trees.with_parts(x, new)
        elif type(x) is types.MethodType:
            made = types.MethodType(new["function"], new["self"])
        elif is_bound:
            made = functools.partial(new["function"], *new["args"], **new["keywords"])
        else:
            own = getattr(x, "__dict__", {})
            getattr(made, "__dict__", {}).update(
                own if isinstance(x, Wrapper) else (), **{k: new[k] for k in new if k in own}
            )
            for name in new.keys() - own.keys():
                object.__setattr__(made, name, new[name])
        self.made[id(x)] = made
        return made


def is_plain_container(x: Any) -> bool:
    return not isinstance(x, (Wrapper, types.MethodType, functools.partial)) and trees.parts(x) is not None


def outline(x: Any, names: Collection[str]) -> list[Any]:
    """It and everything in it, each once."""
    found, seen = [x], {id(x)}
    for item in found:
        new = {id(part): part for part in (parts(item, names) or {}).values() if id(part) not in seen}
        seen.update(new)
        found += new.values()
    return found
