"""`options` and `set_options`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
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
    """Gives a context manager that changes options for this thread or task.

    Parameters
    ----------
    device
        ``"auto"``, or one of `devices`. A named device does all the work that has a kernel, or raises.
    result
        A storage to which every inexact result is rounded. With None, results grow so as to stay right.
    fallback
        ``"allow"``, ``"warn"`` or ``"error"``: what to do when NumPy works on dequantized values.
    variant
        The kernel for the products that have one of that name. None takes the best that the device has.
    precision
        Of products with a float factor. ``"highest"`` is within 1e-5 of the largest result. ``"half"`` is within 2e-3:
        factors may be rounded to 16 bits, but never overflow.

    Examples
    --------
    >>> q = qa.quantize([0.5, 1.5])
    >>> with qa.options(result="int8"):
    ...     np.exp(q).qtype.storage
    'int8'
    """
    return settings.overriding(_checked(changes))


def set_options(**changes: Any) -> None:
    """Sets the defaults of the whole process.

    Parameters
    ----------
    **changes
        The keywords of `options`.

    Examples
    --------
    >>> qa.set_options(fallback="allow")
    """
    settings.set_defaults(_checked(changes))


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    for name in changes.keys() - _CHECKS.keys():
        raise TypeError(f"there is no option {name!r}; there are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](value) for name, value in changes.items()}
