"""Arrays nested in dicts, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any


def _is_array(x: Any) -> bool:
    return hasattr(type(x), "__array_ufunc__")


def parts(x: Any) -> dict[Any, Any] | None:
    """Of a container: a dict, list, tuple or deque of any class, or an object that is compared by its attributes."""
    if _is_array(x) or isinstance(x, type):
        return None
    if isinstance(x, (dict, list, tuple, deque)):
        return x if isinstance(x, dict) else dict(enumerate(x))
    if not hasattr(x, "__dict__"):
        return (
            {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
            if dataclasses.is_dataclass(x)
            else None
        )
    # Equal objects may hold different arrays.
    is_by_value = _has_own_equality(type(x)) and any(map(_is_array, vars(x).values()))
    return vars(x) if is_by_value or dataclasses.is_dataclass(x) or type(x).__hash__ is None else None


def _has_own_equality(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def rebuilt(x: Any, change: Callable[[Any], Any], always: bool = False) -> Any:
    """With each leaf changed. Unless `always`, a container in which nothing changes is the same object."""
    if (old := parts(x)) is None:
        return change(x)
    new = {key: rebuilt(item, change, always) for key, item in old.items()}
    if not always and all(new[key] is item for key, item in old.items()):
        return x
    return with_parts(x, new)


def with_parts(x: Any, new: dict[Any, Any]) -> Any:
    if isinstance(x, tuple):
        return tuple.__new__(type(x), new.values())
    made = copy.copy(x)
    for key, item in new.items():
        (type(x).__setitem__ if isinstance(x, (dict, list, deque)) else object.__setattr__)(made, key, item)
    return made
