"""The founding elementwise operations, as functions with control over the result's grid."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray
from .._base import checks
from .._base.checks import Array
from .._formats.format import OVERFLOWS
from .._formats.qtype import QTypeLike
from .._interop.runtimes.table import runtime_for
from .._ir.operations import PRELU, SQUARED_DIFFERENCE, UFUNCS, Operation, clamped
from .arguments import Activation, Result, bounds_of
from .elementwise import evaluate
from .runtimes import by_runtime


class Binary(Protocol):
    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        *,
        qtype: QTypeLike | None = None,
        out: QArray | Array | None = None,
        rounding: str = "acl",
        overflow: str = "saturate",
        activation: Activation | None = None,
    ) -> Result: ...


def _public(operation: Operation, formula: str, example: str) -> Binary:
    def function(
        a: ArrayLike,
        b: ArrayLike,
        *,
        qtype: QTypeLike | None = None,
        out: QArray | Array | None = None,
        rounding: str = "acl",
        overflow: str = "saturate",
        activation: Activation | None = None,
    ) -> Result:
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
    function.__doc__ = f"""Computes ``{formula}`` in float32, broadcasting, and rounds at most once.

    Parameters
    ----------
    a, b
        QArrays, ndarrays or numbers.
    qtype
        The type to round the result to. Without it or ``out``, the result has the type that NumPy's own function gives
        for QArrays.
    out
        An array to write the result to.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.
    overflow
        ``"saturate"`` or ``"wrap"``.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.

    Examples
    --------
    >>> a, b = qa.quantize([-2, 6]), qa.quantize([4, 3])
    >>> qa.{operation.name}(a, b, qtype=qa.QType("int8", 0.5)).tolist()
    {example}
    """
    return function


add = _public(UFUNCS[np.add], "a + b", "[2.0, 9.0]")
subtract = _public(UFUNCS[np.subtract], "a - b", "[-6.0, 3.0]")
multiply = _public(UFUNCS[np.multiply], "a * b", "[-8.0, 18.0]")
divide = _public(UFUNCS[np.divide], "a / b", "[-0.5, 2.0]")
maximum = _public(UFUNCS[np.maximum], "max(a, b)", "[4.0, 6.0]")
minimum = _public(UFUNCS[np.minimum], "min(a, b)", "[-2.0, 3.0]")
squared_difference = _public(SQUARED_DIFFERENCE, "(a - b) * (a - b)", "[36.0, 9.0]")
prelu = _public(PRELU, "a if a > 0 else b * a", "[-8.0, 6.0]")
