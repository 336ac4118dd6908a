"""Elementwise arithmetic, and the rules for what it returns."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

from .._array import QArray, is_number, operand
from .._base import checks, settings
from .._base import expr as e
from .._base.checks import Shape
from .._base.expr import F32, F64, Expr
from .._base.rounding import OVERFLOWS
from .._base.storage import INT8, UINT8
from .._base.view import View
from .._engine import exact, results
from .._engine.grid import Fit
from .._engine.job import Formula, Job, Operand, order_of, values
from .._engine.tensor import Tensor
from .arguments import delivered, target_of
from .creation import float_rule


def apply(
    op: e.Op, a: Any, b: Any, qtype: Any = None, out: Any = None, rounding: str = "acl", overflow: str = "saturate"
) -> Any:
    rule, overflow = float_rule(rounding), checks.one_of("overflow", overflow, OVERFLOWS)
    named = qtype is not None or isinstance(out, QArray)
    left, right = operands({"a": a, "b": b}, named)
    shape = checks.broadcast(a=left.shape, b=right.shape)
    target = target_of(qtype, out, shape, broadcasts=True)
    job = Job.on(op.name, [left, right, target] if isinstance(target, Tensor) else [left, right], math.prod(shape))
    if target is None and out is None and stays_quantized((a, b)):
        if (result := exact.attempt(job, op, left, right)) is not None:
            return delivered(result, None)
        target = fitted_like([left, right], shape)
    x, y = values(left, "a"), values(right, "b")
    real = Formula(_applied(op, x.expr, y.expr), {**x.inputs, **y.inputs}, shape, order=order_of((left, right), shape))
    return delivered(job.compute(real) if target is None else results.quantize(job, real, target, rule, overflow), out)


@functools.cache
def _applied(op: e.Op, *args: Expr) -> Expr:
    dtype = F64 if any(arg.dtype == F64 for arg in args) else F32
    return op(*(arg.to(dtype) for arg in args))


def operands(arguments: dict[str, Any], named: bool) -> list[Operand]:
    """Work for a named grid is all float32. Otherwise a float64 array makes numbers float64 too, as in NumPy."""
    arrays = {name: operand(name, x, F32 if named else None) for name, x in arguments.items() if not is_number(x)}
    dtype = F64 if any(isinstance(x, View) and x.dtype == F64 for x in arrays.values()) else F32
    return [arrays[name] if name in arrays else operand(name, x, dtype) for name, x in arguments.items()]


def stays_quantized(arguments: Sequence[Any]) -> bool:
    """A plain array wins; numbers do not."""
    quantized = [isinstance(x, QArray) for x in arguments if not is_number(x)]
    return bool(quantized) and all(quantized)


def finished(job: Job, real: Formula, x: Operand, target: results.Target | None, blocks: Shape = ()) -> Any:
    """A function of `x` alone: on the named grid, or fitted in the storage of `x`, or plain if that is."""
    if target is None and isinstance(x, Tensor):
        target = Fit.usual(fitted_like([x], x.shape).storage, blocks)
    return delivered(job.dense(real) if target is None else results.quantize(job, real, target), None)


def fitted_like(arguments: Sequence[Operand], shape: Shape) -> Fit:
    """The widest operand's storage, and the layout on which the operands that have one agree."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    storage = settings.get("result") or max((x.grid.storage for x in tensors), key=lambda storage: storage.bits)
    if storage.bits < 8 and not settings.get("result"):
        storage = INT8 if storage.signed else UINT8
    layouts = {x.broadcast_to(shape).grid.blocks for x in tensors if x.grid.blocks} - {()}
    return Fit.usual(storage, layouts.pop() if len(layouts) == 1 else ())


class Binary(Protocol):
    def __call__(
        self, a: Any, b: Any, *, qtype: Any = None, out: Any = None, rounding: str = "acl", overflow: str = "saturate"
    ) -> Any: ...


def _public(op: e.Op, formula: str) -> Binary:
    def function(
        a: Any, b: Any, *, qtype: Any = None, out: Any = None, rounding: str = "acl", overflow: str = "saturate"
    ) -> Any:
        return apply(op, a, b, qtype, out, rounding, overflow)

    function.__name__ = function.__qualname__ = op.name
    function.__module__ = "qarray"
    function.__doc__ = f"""``{formula}`` in float32, broadcasting.

    The result is rounded once by ``rounding`` onto the grid of ``qtype`` or ``out``, where ``overflow`` is
    ``"saturate"`` or ``"wrap"``. With neither it is fitted to its own range, or is an ndarray if an operand is one.
    """
    return function


add = _public(e.add, "a + b")
subtract = _public(e.subtract, "a - b")
multiply = _public(e.multiply, "a * b")
divide = _public(e.divide, "a / b")
maximum = _public(e.maximum, "max(a, b)")
minimum = _public(e.minimum, "min(a, b)")
squared_difference = _public(e.squared_difference, "(a - b) * (a - b)")
prelu = _public(e.prelu, "a if a > 0 else b * a")
