"""Warnings that point at the user's line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


def is_ours(frame: FrameType) -> bool:
    """Whether it runs qarray's code or NumPy's, and not the user's."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("qarray", "numpy", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
