"""The Array API: NumPy's own namespace, whose functions all take QArrays, made to take their devices too.

Comparisons, sums and much else give ndarrays, so a namespace of qarray's own would be at odds with its own results.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

import numpy as np

_COMPAT = "array_api_compat"
_WITH_DEVICE = """arange asarray astype empty empty_like eye fftfreq from_dlpack full full_like linspace ones ones_like
rfftfreq zeros zeros_like""".split()  # noqa: SIM905


class Namespace(types.ModuleType):
    """It equals the module that it stands for, so libraries find one namespace for QArrays and ndarrays together."""

    def __init__(self, module: Any) -> None:
        super().__init__(module.__name__)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        return _on_the_host(found) if name in _WITH_DEVICE else _namespace(found) if name == "fft" else found

    def __dir__(self) -> list[str]:
        return dir(self._module)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._module

    def __hash__(self) -> int:
        return hash(self._module)


_namespace = functools.cache(Namespace)


@functools.cache
def _on_the_host(function: Any) -> Any:
    def made(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        if not (device is None or hasattr(device, "driver") or device == "cpu"):
            raise ValueError(f"device must be an array's device; got {device!r}")
        return function(*args, **kwargs)

    return functools.wraps(function)(made)


def asker() -> str:
    """The module whose code is reading the attribute that calls this."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def device_for(asking: str, device: Any) -> Any:
    """These libraries hand it to NumPy, which knows only the place where they will find the values."""
    return "cpu" if asking.startswith(("sklearn.", "scipy.", _COMPAT)) else device


def method_for(asking: str) -> Any:
    """`__array_namespace__`, as that module gets it."""
    if asking.startswith("xarray."):
        # It would stop indexing by points, and would write to points where an outer product is meant.
        raise AttributeError("__array_namespace__")
    # scikit-learn and SciPy each have a copy of this package, with a namespace of its own for ndarrays.
    before, compat, _ = asking.partition(_COMPAT)

    def __array_namespace__(*, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=None if compat else api_version)  # type: ignore[arg-type]
        return _namespace(importlib.import_module(f"{before}{compat}.numpy") if compat else np)

    return __array_namespace__
