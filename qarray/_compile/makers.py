"""NumPy as the copy of a function sees it in a second trace: arrays that it makes are traced, and so can be written."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .._array.handlers import named
from .._ir import recording
from .value import Tracer


def _making(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: recording.recorder.get()(function, args, kwargs)


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: (_making(function) if type(x) is Tracer else function)(x, *args, **kwargs)


_TRACED: dict[int, Any] = {
    id(f): _making(f) for f in named("empty zeros ones full eye identity empty_like zeros_like ones_like full_like")
}
_TRACED |= {id(f): _converting(f) for f in named("array asarray asanyarray")}


class _NumPy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return traced(getattr(np, name))


_TRACED[id(np)] = _NumPy("numpy")


def traced(x: Any) -> Any:
    """What takes the place of a global's value."""
    return _TRACED.get(id(x), x)
