"""The matrix product."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from .._array import QArray, delivered, is_quantized, operand
from .._array.writes import filled
from .._base import checks
from .._base.checks import Array, Shape
from .._engine import product, results, runtimes
from .._engine.epilogue import Clamp, Epilogue
from .._engine.grid import Grid, Wanted
from .._engine.job import Job, float_type, values
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._formats import floats
from .._formats.format import RULES, float_rule, rule_among
from .._formats.qtype import QTypeLike
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F32
from .._ir.losses import WRITE, Check
from .._ir.recording import traceable
from .._ir.view import View
from .arguments import (
    Activation,
    Result,
    Rounding,
    check_plain_out,
    clamp_of,
    copied_into,
    is_fixed_by,
    named,
    target_of,
)


class Layer(NamedTuple):
    """A product as runtimes see it: its operator, the weights' axis of outputs, and how that meets the result."""

    op: str
    outputs: int | None
    channels: Shape
    groups: int = 1


@traceable
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    qtype: QTypeLike | None = None,
    out: QArray | Array | None = None,
    rounding: Rounding = "half_even",
) -> Result:
    """Computes ``activation(a @ b + bias)`` in one pass.

    Parameters
    ----------
    a, b
        The factors, with the shapes that ``np.matmul`` takes.
    bias
        Real values to add, which broadcast to the result.
    activation
        ``"relu"``, ``"relu6"`` or a ``(low, high)`` pair to clip to.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    out
        An array to write the result to.
    rounding
        A rounding rule, a `lowp.Multiplier`, or the name of a runtime whose very codes are wanted. To a runtime, a
        ``b`` of up to two axes is a fully connected layer, and one of more is a batched product.

    Returns
    -------
    QArray or ndarray
        Without ``qtype`` or ``out``, two integer QArrays give the exact int32 accumulators wherever those can hold the
        result, and otherwise floats. An ndarray factor gives an ndarray.

    Examples
    --------
    >>> a, b = qa.QArray(np.int8([[1, 2]]), 0.5), qa.QArray(np.int8([[3], [4]]), 0.5)
    >>> qa.matmul(a, b).codes
    array([[11]], dtype=int32)
    >>> qa.matmul(a, b, bias=[0.25], qtype=qa.QType("int8", 1))
    QArray([[3.]], storage='int8', scale=1.0, offset=0)
    """
    return product_of(a, b, bias, activation, qtype, out, rounding)


def product_of(
    a: Any,
    b: Any,
    bias: Any = None,
    activation: Any = None,
    qtype: Any = None,
    out: Any = None,
    rounding: Rounding = "half_even",
    warns: bool = False,
) -> Any:
    """If it `warns`, the call is NumPy's, and what a write to `out` loses was not asked for."""
    left, right = operand("a", a), operand("b", b)
    if bias is activation is out is None:
        how: Any = (None, None, None, False, named(qtype), rounding)
        return delivered(planned(_multiplied, None, left, right, False, False, *how), qtype)
    addend = None if bias is None else operand("bias", bias, None if runtime_for(rounding) else float_type(left, right))
    if is_quantized(out) and (is_fixed_by(qtype, out) or not out.elastic or rounding != "half_even"):
        return filled(out, _multiplied, left, right, False, warns, addend, *clamp_of(activation), None, rounding)
    if is_quantized(out):
        target_of(qtype := None, out._tensor, result_shape(left.shape, right.shape))
    elif out is not None:
        check_plain_out(out, qtype, result_shape(left.shape, right.shape))
    how = (addend, *clamp_of(activation), named(qtype), rounding)
    result = delivered(planned(_multiplied, None, left, right, out is not None, False, *how), qtype)
    return result if out is None else copied_into(out, result)


def _multiplied(
    out: Tensor | None, left: Tensor, right: Tensor, plain_out: bool, warns: bool, *arguments: Any
) -> Tensor:
    shape = result_shape(left.shape, right.shape)
    op, outputs = (
        "linear" if len(right.shape) <= 2 and right.format.bits <= 8 else "matmul",
        len(right.shape) - 1 or None,
    )
    how = epilogue_of([left, right], out, shape, *arguments, layer=Layer(op, outputs, shape[-1:] if outputs else ()))
    job, unrounded = job_of("matmul", [left, right], shape, left.shape[-1], how), Grid.unit(floats.plain(F32))
    if plain_out and how.call:
        raise TypeError(f"rounding={how.call.runtime!r} gives codes, so out must be a QArray")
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
    rounding: Any,
    *,
    layer: Layer | None = None,
) -> Epilogue:
    if bias is not None:
        checks.broadcasts_to("bias", bias.shape, "the result", shape)
    target = target_of(qtype, out, shape)
    if layer and (runtime := runtime_for(rounding)) is not None:
        limits = (low, high) if low and high else None
        call = runtimes.for_product(runtime, layer.op, factors[0], factors[1], layer.outputs, target, limits)
        return Epilogue(bias, None, target, call=call._replace(channels=layer.channels, groups=layer.groups))
    rule = rule_among(RULES, rounding) if all(x.format.is_affine for x in factors) else float_rule(rounding)
    return Epilogue(bias, Clamp(low, high, is_relu) if low and high else None, target, rule)


def job_of(op: str, factors: list[Tensor], shape: Shape, depth: int, how: Epilogue) -> Job:
    size = product.work(shape, depth)
    if how.call is not None:
        return how.call.job(op, size)
    return Job.on(op, factors, size, how.target if isinstance(how.target, Tensor) else None)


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
