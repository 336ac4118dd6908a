"""The matrix product."""

from __future__ import annotations

import math
from typing import Any

from .._array import operand
from .._base import checks
from .._base.checks import Shape
from .._base.expr import F32, F64
from .._base.rounding import RULES
from .._base.view import View
from .._engine import epilogue, product
from .._engine.epilogue import Epilogue
from .._engine.job import Job, elements, values
from .._engine.tensor import Tensor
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
    shape = result_shape(left.shape, right.shape)
    addend = None
    if bias is not None:
        addend = operand("bias", bias, F64 if F64 in (elements(left).dtype, elements(right).dtype) else F32)
        checks.broadcasts_to("bias", addend.shape, "the result", shape)
    target = target_of(qtype, out, shape)
    how = Epilogue(addend, bounds_of(activation), target, checks.one_of("rounding", rounding, RULES))
    size = math.prod(shape) * max(left.shape[-1] // product.WORK_PER_ELEMENT, 1)
    job = Job.on("matmul", [left, right, target] if isinstance(target, Tensor) else [left, right], size)

    result: Tensor | View
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        result = product.multiply(job, left, right, shape, how)
        if out is not None and target is None:
            result = job.part("dequantize").compute(values(result))
    else:
        float_rule(rounding)
        real, job = product.multiply_floats(job, left, right, shape, how), job.part("epilogue")
        result = job.dense(real) if target is None else epilogue.rounded(job, real, how)
    return delivered(result, out)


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
