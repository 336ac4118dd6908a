"""The matrix product."""

from __future__ import annotations

from typing import Any

from .._array import QArray, operand, wrap
from .._base import checks
from .._base.checks import Shape
from .._engine import product
from .._engine.epilogue import Bounds, Epilogue
from .._engine.job import Job, Operand, float_type, values
from .._engine.planning import planned_into
from .._engine.results import Target
from .._engine.tensor import Tensor
from .._formats.integers import RULES
from .arguments import bounds_of, delivered, target_of
from .creation import float_rule


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Any = None,
    qtype: Any = None,
    out: Any = None,
    rounding: str = "half_even",
) -> Any:
    """``activation(a @ b + bias)`` in one pass, for the shapes that ``np.matmul`` takes.

    ``bias`` holds real values. ``activation`` is ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair. The result is
    rounded onto the grid of ``qtype`` or ``out``. With neither, two QArrays give int32 (the exact accumulators
    wherever those can hold the result), and an ndarray factor gives an ndarray.
    """
    left, right = operand("a", a), operand("b", b)
    addend = None if bias is None else operand("bias", bias, float_type(left, right))
    target = out._tensor if isinstance(out, QArray) else None
    plain_out = out is not None and target is None
    if plain_out:
        target_of(qtype, out, result_shape(left.shape, right.shape))
    return delivered(
        planned_into(target, _multiplied, (left, right, addend), bounds_of(activation), qtype, rounding, plain_out), out
    )


def _multiplied(
    out: Tensor | None,
    left: Operand,
    right: Operand,
    bias: Operand | None,
    bounds: Bounds | None,
    qtype: Any,
    rounding: str,
    plain_out: bool,
) -> Operand:
    shape = result_shape(left.shape, right.shape)
    if bias is not None:
        checks.broadcasts_to("bias", bias.shape, "the result", shape)
    how = epilogue_of([left, right], bias, bounds, target_of(qtype, out and wrap(out), shape), rounding)
    job = Job.on("matmul", [left, right], product.work(shape, left.shape[-1]), out)
    result = product.matmul(job, left, right, shape, how)
    return job.part("dequantize").dense(values(result)) if plain_out else result


def epilogue_of(
    factors: list[Operand], bias: Operand | None, bounds: Bounds | None, target: Target | None, rounding: str
) -> Epilogue:
    quantized = all(isinstance(factor, Tensor) for factor in factors)
    rule = checks.one_of("rounding", rounding, RULES) if quantized else float_rule(rounding)
    return Epilogue(bias, bounds, target, rule)


def result_shape(a: Shape, b: Shape) -> Shape:
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise ValueError(f"matmul needs arrays, but {name} is 0-d; use * to scale")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(f"cannot multiply a of shape {a} by b of shape {b}: the summed axes have {a[-1]} and {depth}")
    try:
        batch = checks.broadcast(a=a[:-2], b=b[:-2])
    except ValueError:
        raise ValueError(f"cannot multiply a of shape {a} by b of shape {b}: their batch axes differ") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
