"""The strategies' options: each is a value or a strategy, and a bad one is an InvalidArgument."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .._base import checks
from .._formats.format import Format
from . import _data

T = TypeVar("T")
Option: TypeAlias = T | st.SearchStrategy[T]
Ends = tuple[Any, Any] | None
Sides = int | tuple[Any, ...] | None  # each side is a number, a strategy or None


def drawn(draw: st.DrawFn, option: Any) -> Any:
    return draw(option) if isinstance(option, st.SearchStrategy) else option


@contextlib.contextmanager
def checking(context: str = "") -> Iterator[None]:
    """Reports qarray's own complaints as Hypothesis does. Draw outside it: a user's strategy keeps its errors."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{context}{error}") from None


def size(draw: st.DrawFn, name: str, option: Any, least: int = 0) -> range | None:
    """A side of a window, or None if it is left to the kit."""
    value = drawn(draw, option)
    with checking():
        return None if value is None else range(checks.integer(name, value, least))


def sides(draw: st.DrawFn, name: str, option: Any, least: int = 0) -> list[range | None] | None:
    value = drawn(draw, option)
    if value is None:
        return None
    return [size(draw, name, item, least) for item in (value if isinstance(value, (tuple, list)) else [value])]


def two_sides(draw: st.DrawFn, name: str, option: Any) -> list[range | None]:
    given = sides(draw, name, option, 1)
    if given is None:
        return [None, None]
    if len(given) not in (1, 2):
        raise InvalidArgument(f"{name} must be one number or a pair; got {len(given)} numbers")
    return [given[0], given[-1]]


def or_drawn(draw: st.DrawFn, given: range | None, most: int, least: int = 1) -> range:
    return _data.side(draw, most, least) if given is None else given


def code_range(draw: st.DrawFn, name: str, option: Any, storage: Format) -> tuple[int, int]:
    """The lowest and highest code wanted, of those that the storage has. For floats they are values."""
    value = drawn(draw, option)
    if value is None:
        return (storage.low, storage.high) if not storage.is_float else (-_data.FLOAT_REACH, _data.FLOAT_REACH)
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InvalidArgument(f"{name} must be a (low, high) pair; got {value!r}")
    if storage.is_float:
        if not all(isinstance(end, numbers.Real) for end in value) or not -math.inf < value[0] <= value[1] < math.inf:
            raise InvalidArgument(f"for {storage.name}, {name} must be finite values, low then high; got {value!r}")
        return value[0], value[1]
    with checking():
        low, high = (checks.integer(name, end) for end in value)
    if max(low, storage.low) > min(high, storage.high):
        raise InvalidArgument(f"{name}={value!r} holds none of {storage.name}'s codes, {storage.low}..{storage.high}")
    return max(low, storage.low), min(high, storage.high)


def flag(draw: st.DrawFn, name: str, option: Any) -> bool:
    value = drawn(draw, option)
    if not isinstance(value, (bool, np.bool_)):
        raise InvalidArgument(f"{name} must be True or False; got {value!r}")
    return bool(value)
