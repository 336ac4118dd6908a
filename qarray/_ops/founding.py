"""The founding elementwise operations, as functions with control over the result's grid."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from .._base import checks
from .._formats.format import OVERFLOWS
from .._interop.runtimes.table import runtime_for
from .._ir.operations import PRELU, SQUARED_DIFFERENCE, UFUNCS, Operation, clamped
from .arguments import bounds_of
from .elementwise import evaluate
from .runtimes import by_runtime


class Binary(Protocol):
    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        qtype: Any = None,
        out: Any = None,
        rounding: Any = "acl",
        overflow: str = "saturate",
        activation: Any = None,
    ) -> Any: ...


def _public(operation: Operation, formula: str) -> Binary:
    def function(
        a: Any,
        b: Any,
        *,
        qtype: Any = None,
        out: Any = None,
        rounding: Any = "acl",
        overflow: str = "saturate",
        activation: Any = None,
    ) -> Any:
        if runtime_for(rounding) is not None:
            if checks.one_of("overflow", overflow, OVERFLOWS) != "saturate":
                raise ValueError(f"rounding={rounding!r} saturates, so it cannot have overflow={overflow!r}")
            return by_runtime(
                operation.name, {"a": a, "b": b}, rounding=rounding, qtype=qtype, activation=activation, out=out
            )
        if activation is not None:
            low, high = bounds_of(activation)
            return evaluate(
                clamped(operation), {"a": a, "b": b, "low": low, "high": high}, qtype, out, rounding, overflow
            )
        return evaluate(operation, {"a": a, "b": b}, qtype, out, rounding, overflow)

    function.__name__ = function.__qualname__ = operation.name
    function.__module__ = "qarray"
    function.__doc__ = f"""``{formula}`` in float32, broadcasting.

    The result is rounded once by ``rounding`` onto the grid of ``qtype`` or ``out``, where ``overflow`` is
    ``"saturate"`` or ``"wrap"``. With neither it has the type that NumPy's own function gives for QArrays.
    ``activation`` is ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair. ``rounding`` may name a runtime.
    """
    return function


add = _public(UFUNCS[np.add], "a + b")
subtract = _public(UFUNCS[np.subtract], "a - b")
multiply = _public(UFUNCS[np.multiply], "a * b")
divide = _public(UFUNCS[np.divide], "a / b")
maximum = _public(UFUNCS[np.maximum], "max(a, b)")
minimum = _public(UFUNCS[np.minimum], "min(a, b)")
squared_difference = _public(SQUARED_DIFFERENCE, "(a - b) * (a - b)")
prelu = _public(PRELU, "a if a > 0 else b * a")
