"""The options in force. `qarray._options` checks them and is their public face."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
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


@contextlib.contextmanager
def overriding(changes: dict[str, Any]) -> Iterator[None]:
    token = overrides.set((overrides.get() or {}) | changes)
    try:
        yield
    finally:
        overrides.reset(token)
