"""`__array_function__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import fallback, views

REARRANGING: dict[Any, Callable[..., Any]] = views.FUNCTIONS

_WRITE_THEIR_FIRST = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}


def dispatch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in REARRANGING:
        return REARRANGING[function](*args, **kwargs)
    written = args[:1] if function in _WRITE_THEIR_FIRST else (kwargs.get("out"),)
    return fallback.run(f"np.{function.__name__}", function, args, kwargs, written)
