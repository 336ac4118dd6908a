"""A rough measure of how long work takes, for keeping waits short. A unit is one simple operation on one lane."""

from __future__ import annotations

import functools
import math

from .._base.checks import Shape
from .expr import LOOKUP, Expr, ordered

_ACCESS, _LOOKUP, _BUILT_IN = 16, 64, 256
# Work of no more than this for each element takes about as long as copying its result.
MEMORY_BOUND = 128


def of(exprs: tuple[Expr, ...], shape: Shape, more: int = 0) -> int:
    """The work of the expressions, and of `more` units, at each element of `shape`."""
    return math.prod(shape) * (_each(exprs) + more)


@functools.cache
def _each(exprs: tuple[Expr, ...]) -> int:
    ops = [node.op for node in ordered(exprs) if node.op is not None]
    return _ACCESS + sum(_LOOKUP if op is LOOKUP else _BUILT_IN if op.built_in else 1 for op in ops)
