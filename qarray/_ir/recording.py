"""How the layers below `compile` hand it the calls that it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from .writing import consistently

F = TypeVar("F", bound=Callable[..., Any])

# While the user's code is being traced: takes a public function, its arguments and its keywords.
recorder: ContextVar[Any] = ContextVar("qarray recorder", default=None)


class StandIn:
    """Takes the place of an array in a function that is being traced."""

    __slots__ = ()


class Untraceable(BaseException):
    """What has no place in a compiled program. No `except Exception` in the user's code may swallow it."""


def traceable(function: F) -> F:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        record = recorder.get()
        return consistently(function, args, kwargs) if record is None else record(public, args, kwargs)

    return cast(F, public)
