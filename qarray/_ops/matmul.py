"""The matrix product."""

from __future__ import annotations

from typing import Any

from .._array import operand
from .._base import checks
from .._base.checks import Shape
from .._base.recording import traceable
from .._engine import product, results
from .._engine.epilogue import Clamp, Epilogue
from .._engine.grid import Grid, Wanted
from .._engine.job import Job, float_type, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._engine.writes import planned_into
from .._formats import floats
from .._formats.format import RULES, float_rule
from .._ir.expr import F32
from .._ir.losses import WRITE, Check
from .._ir.view import View
from .arguments import check_plain_out, clamp_of, delivered, named, target_of, tensor_out


@traceable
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
    wherever those can hold the result), and an ndarray factor gives an ndarray. A factor with a float
    storage gives a QArray of that storage.
    """
    return product_of(a, b, bias, activation, qtype, out, rounding)


def product_of(
    a: Any,
    b: Any,
    bias: Any = None,
    activation: Any = None,
    qtype: Any = None,
    out: Any = None,
    rounding: str = "half_even",
    warns: bool = False,
) -> Any:
    """If it `warns`, the call is NumPy's, and what a write to `out` loses was not asked for."""
    left, right = operand("a", a), operand("b", b)
    if bias is activation is out is None:
        how: Any = (None, None, None, False, named(qtype), rounding)
        return delivered(planned(_multiplied, None, left, right, False, False, *how), None)
    addend = None if bias is None else operand("bias", bias, float_type(left, right))
    target = tensor_out(out, qtype)
    plain_out = out is not None and target is None
    if plain_out:
        check_plain_out(out, qtype, result_shape(left.shape, right.shape))
    how = (addend, *clamp_of(activation), None if target else named(qtype), rounding)
    return delivered(planned_into("matmul", target, _multiplied, left, right, plain_out, warns, *how), out)


def _multiplied(
    out: Tensor | None, left: Tensor, right: Tensor, plain_out: bool, warns: bool, *arguments: Any
) -> Tensor:
    shape = result_shape(left.shape, right.shape)
    how, unrounded = epilogue_of([left, right], out, shape, *arguments), Grid.unit(floats.plain(F32))
    job = Job.on("matmul", [left, right], product.work(shape, left.shape[-1]), out)
    job = job._replace(check=Check(WRITE)) if warns else job
    if plain_out and float_type(left, right) == F32 and not (left.format.is_uniform and right.format.is_uniform):
        how = how._replace(target=unrounded)
    result = product.matmul(job, left, right, shape, how)
    if plain_out and not result.format.is_plain:
        return results.quantize(job.part("dequantize"), values(result), unrounded)
    return result


def epilogue_of(
    factors: list[Tensor],
    out: Tensor | None,
    shape: Shape,
    bias: Tensor | None,
    low: View | None,
    high: View | None,
    is_relu: bool,
    qtype: Wanted | None,
    rounding: str,
) -> Epilogue:
    if bias is not None:
        checks.broadcasts_to("bias", bias.shape, "the result", shape)
    target = target_of(qtype, out, shape)
    rule = (
        checks.one_of("rounding", rounding, RULES) if all(x.format.is_affine for x in factors) else float_rule(rounding)
    )
    return Epilogue(bias, Clamp(low, high, is_relu) if low and high else None, target, rule)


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
