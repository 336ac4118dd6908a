"""Compares results with ground truth. Both may be ndarrays, or both PyTorch's tensors. NaN never passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from rows import QARRAY

import qarray as qa

# Half a step, and what float32 arithmetic may add to it.
ROUNDED = 0.501


class WrongResult(Exception):
    """qarray's answer was wrong, so no figure is worth having."""


def require(who: str, work: str, holds: Any, otherwise: str) -> None:
    if not holds:
        raise (WrongResult if who == QARRAY else RuntimeError)(f"{who} is wrong on {work}: {otherwise}")


def share_wrong(result: Any, truth: Any, tolerance: float = 0) -> float:
    """With a tolerance, one of the two must be floating point."""
    if tuple(result.shape) != tuple(truth.shape):
        return 1.0
    right = abs(result - truth) <= tolerance if tolerance else result == truth
    return int((~right).sum()) / math.prod(truth.shape)


def check(who: str, work: str, result: Any, truth: Any, tolerance: float = 0) -> None:
    share = share_wrong(result, truth, tolerance)
    require(who, work, share == 0, f"{share * 100:.3g}% of the outputs are off by more than {tolerance:.3g}")


def check_floats(who: str, work: str, result: Any, truth: Any, share: float = 1e-5) -> None:
    """Within that share of the largest value."""
    check(who, work, result, truth, share * float(abs(truth).max()))


def check_fit(work: str, grid: qa.QType, low: float, high: float) -> None:
    """A uint8 grid fitted to values in `low..high` spans just those and 0: a coarser one would excuse any error."""
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / 255
    fits = math.isclose(grid.scale, step, rel_tol=1e-5) and abs(int(grid.offset) + low / step) <= ROUNDED
    require(QARRAY, work, fits and grid.storage == "uint8", f"{grid} is not the fit of {low}..{high}")


def unrounded(real: Any, grid: qa.QType) -> Any:
    """The codes of real values on an integer grid, saturated but not yet rounded."""
    limits = np.iinfo(grid.storage)
    return (real / float(grid.scale) + int(grid.offset)).clip(limits.min, limits.max)


def least_cosine(found: np.ndarray, truth: np.ndarray) -> float:
    return float(((found * truth).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(truth, axis=1)).min())
