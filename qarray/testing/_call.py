"""A call of one of qarray's operations, kept so that it can be made again with changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Call:
    """``function(*args, **options)``, not yet made. Each argument is an attribute, by its parameter's name.

    Calling it gives the result, and any keywords take the place of those arguments. Given as ``expected`` to
    ``assert_codes_equal``, it lets a failure name the mistake that would give the actual codes.
    """

    __module__ = "qarray.testing"

    def __init__(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        bound = inspect.signature(function).bind(*args, **options)
        self.function, self._given = function, dict(bound.arguments)
        bound.apply_defaults()
        self._arguments = dict(bound.arguments)

    def __call__(self, **changes: Any) -> Any:
        return self.function(**self._given | changes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._arguments:
            raise AttributeError(f"this call has no argument {name!r}")
        return self._arguments[name]

    def __dir__(self) -> list[str]:
        return ["function", *self._arguments]

    def __repr__(self) -> str:
        home = "nn" if self.function.__module__.startswith("qarray.nn") else "qa"
        given = "".join(f", {name}={value!r}" for name, value in self._given.items())
        return f"Call({home}.{self.function.__name__}{given})"
