"""`options` and `set_options`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from . import _devices
from ._base import settings
from ._base.checks import one_of
from ._formats.table import format_of

_CHECKS: dict[str, Callable[[Any], Any]] = {
    "device": _devices.checked_name,
    "result": lambda value: None if value is None else format_of(value, "result"),
    "fallback": lambda value: one_of("fallback", value, ("allow", "warn", "error")),
    "variant": lambda value: None if value is None else one_of("variant", value, _variants()),
    "precision": lambda value: one_of("precision", value, ("highest", "half")),
}


def _variants() -> dict[str, Any]:
    from .cl import families  # which `import qarray` should not wait for

    return families.names()


def options(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """A context manager that changes options for this thread or task.

    - ``device``: ``"auto"``, ``"gpu"``, ``"cpu"``, ``"numpy"`` or an entry of ``devices()``.
    - ``result``: the storage of fitted results; None for the widest operand's. A float storage stops the fitting.
    - ``fallback``: ``"allow"``, ``"warn"`` or ``"error"`` when NumPy works on dequantized values.
    - ``variant``: the kernel for the products that have one of that name; None for the best that the device has.
    - ``precision``: of products with a float factor. ``"highest"`` is within 1e-5 of the largest result. ``"half"``
      is within 2e-3: factors may be rounded as float16 would round them, but never overflow.
    """
    return _overriding(_checked(changes))


def set_options(**changes: Any) -> None:
    """Sets the process's defaults for the arguments of ``options``."""
    settings.set_defaults(_checked(changes))


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    for name in changes.keys() - _CHECKS.keys():
        raise TypeError(f"there is no option {name!r}; there are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](value) for name, value in changes.items()}


@contextlib.contextmanager
def _overriding(changes: dict[str, Any]) -> Iterator[None]:
    token = settings.overrides.set((settings.overrides.get() or {}) | changes)
    try:
        yield
    finally:
        settings.overrides.reset(token)
