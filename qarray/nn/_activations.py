"""Activations. Each is an elementwise operation, so `fuse` takes it too."""

from __future__ import annotations

from typing import Any

from .._base import checks
from .._ir.activations import GELU, SILU
from .._ir.operations import Operation
from .._ops.evaluation import evaluate, single
from .._ops.fusion import Traced, traced_call


def gelu(x: Any, approximate: str = "none", *, qtype: Any = None) -> Any:
    """``x`` times the normal distribution function of ``x``, or with ``approximate="tanh"`` its usual approximation."""
    return _applied(GELU[checks.one_of("approximate", approximate, tuple(GELU))], x, qtype)


def silu(x: Any, *, qtype: Any = None) -> Any:
    """``x / (1 + exp(-x))``."""
    return _applied(SILU, x, qtype)


def _applied(operation: Operation, x: Any, qtype: Any) -> Any:
    if isinstance(x, Traced):
        return traced_call(operation, (x,), {"qtype": qtype})
    return evaluate(operation.name, single(operation, 1), {"x": x}, qtype, rounding="half_even")
