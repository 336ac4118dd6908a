"""Activations. Each is an elementwise operation, so `fuse` takes it too."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._array import is_number
from .._base import checks
from .._interop.runtimes.table import runtime_for
from .._ir.activations import GELU, HARDSWISH, LEAKY_RELU, SIGMOID, SILU
from .._ir.operations import UFUNCS, Operation
from .._ops.elementwise import evaluate
from .._ops.runtimes import by_runtime


def gelu(x: Any, approximate: str = "none", *, qtype: Any = None) -> Any:
    """``x`` times the normal distribution function of ``x``, or with ``approximate="tanh"`` its usual approximation."""
    return _applied(GELU[checks.one_of("approximate", approximate, tuple(GELU))], x, qtype)


def silu(x: Any, *, qtype: Any = None) -> Any:
    """``x / (1 + exp(-x))``."""
    return _applied(SILU, x, qtype)


def sigmoid(x: Any, *, qtype: Any = None, rounding: Any = "half_even") -> Any:
    """``1 / (1 + exp(-x))``."""
    return _applied(SIGMOID, x, qtype, rounding)


def tanh(x: Any, *, qtype: Any = None, rounding: Any = "half_even") -> Any:
    """``np.tanh``, with a grid and a rounding for the result."""
    return _applied(UFUNCS[np.tanh], x, qtype, rounding)


def leaky_relu(x: Any, negative_slope: float = 0.01, *, qtype: Any = None, rounding: Any = "half_even") -> Any:
    """``x``, times ``negative_slope`` where it is below zero."""
    if not is_number(negative_slope):
        raise TypeError(f"negative_slope must be a number; got {negative_slope!r}")
    return _applied(LEAKY_RELU, x, qtype, rounding, negative_slope=negative_slope)


def hardswish(x: Any, *, qtype: Any = None, rounding: Any = "half_even") -> Any:
    """``x * clip(x + 3, 0, 6) / 6``."""
    return _applied(HARDSWISH, x, qtype, rounding)


def _applied(operation: Operation, x: Any, qtype: Any, rounding: Any = "half_even", **numbers: float) -> Any:
    if runtime_for(rounding) is not None:
        return by_runtime(operation.name, {"x": x}, *numbers.values(), rounding=rounding, qtype=qtype)
    return evaluate(operation, {"x": x, **numbers}, qtype, rounding=rounding)
