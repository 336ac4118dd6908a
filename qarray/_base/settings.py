"""The options in force. `qarray._options` checks them and is their public face."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

defaults: dict[str, Any] = {
    "device": os.environ.get("QARRAY_DEVICE") or "auto",
    "result": None,
    "fallback": "allow",
    "variant": None,
    "precision": "highest",
}
overrides: ContextVar[dict[str, Any] | None] = ContextVar("qarray options", default=None)
_default_values = [tuple(defaults.values())]


def set_defaults(changes: dict[str, Any]) -> None:
    defaults.update(changes)
    _default_values[0] = tuple(defaults.values())


def get(name: str) -> Any:
    local = overrides.get()
    return local[name] if local and name in local else defaults[name]


def current() -> tuple[Any, ...]:
    local = overrides.get()
    return tuple((defaults | local).values()) if local else _default_values[0]


def during(changes: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = overrides.set((overrides.get() or {}) | changes)
    try:
        return function(*args, **kwargs)
    finally:
        overrides.reset(token)
