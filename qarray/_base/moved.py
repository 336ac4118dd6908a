"""Pickles name the module of each class. These are the modules that pickles of earlier releases name."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

_HOMES = {
    "_advice.lines": "_tools.advice.lines",
    "_advice.report": "_tools.advice.report",
    "_compare.report": "_tools.compare.report",
    "_display.trace": "_tools.display.trace",
    "_methods": "_array.methods",
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as from tools that look through all modules
            raise AttributeError(name)
        return getattr(importlib.import_module(f"qarray.{_HOMES[self.__name__.removeprefix('qarray.')]}"), name)


def register() -> None:
    sys.modules.update({f"qarray.{old}": _Moved(f"qarray.{old}") for old in _HOMES})
