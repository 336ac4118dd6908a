"""The output stage: bias, fixed-point scaling and narrowing."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base import checks
from .._base.checks import Array
from .._engine.job import Job, plain
from .._formats.format import INTEGER_RULES
from .._formats.qtype import either_offset
from .._ir import expr as e
from .._ir import fixedpoint
from .._ir.expr import I32, I64, DType
from .._ir.fixedpoint import INT32_MAX, INT32_MIN
from .._ir.view import View
from ._calls import Argument, Call, argument, validated

# Without a multiplier: each accumulator type, and that of its bias and its result.
_NARROWED = {"int32": "int16", "float32": "float32", "float16": "float16", "int16": "int8", "int8": "int8"}
_QUANTIZED = ("uint8", "int8", "int16")


@validated
def output_stage(
    acc: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    multiplier: ArrayLike | None = None,
    shift: ArrayLike = 0,
    offset: ArrayLike = 0,
    dtype: DTypeLike | None = None,
    axis: int = -1,
    out: Array | None = None,
    zero_point: ArrayLike | None = None,
    rounding: str = "gemmlowp",
    clamp: tuple[int, int] | None = None,
) -> Call:
    """Adds a bias to sums, and narrows them.

    Parameters
    ----------
    acc
        The sums. Without a ``multiplier``, float16 and float32 keep their type, and fixed-point int32 and int16
        saturate to int16 and int8, the types of their biases.
    bias
        One value for each index of ``axis``.
    multiplier, shift
        Scale int32 or int64 sums by ``multiplier / 2**31 / 2**shift``. Each may be per channel.
    offset, zero_point
        Two names for what is added after scaling. It may be per channel.
    dtype
        What scaled sums saturate to: uint8 by default, int8 or int16.
    axis
        The axis of the channels.
    out
        An array for the result. ``out=acc`` works in place, and keeps the type.
    rounding
        ``"gemmlowp"``, which rounds twice, or ``"single"``.
    clamp
        The lowest and highest codes to allow.

    Examples
    --------
    >>> multiplier, shift = qa.lowp.quantize_multiplier(0.25)
    >>> qa.lowp.output_stage(np.int32([5, -6, 10]), multiplier=multiplier, shift=shift, offset=128)
    array([130, 126, 131], dtype=uint8)
    """
    if zero_point is not None:
        offset = either_offset(offset if np.any(offset) else None, zero_point)
    scaled = multiplier is not None
    sums = argument("acc", acc, ["int32", "int64"] if scaled else list(_NARROWED))
    narrow = "uint8" if scaled else _NARROWED[sums.dtype.name]
    rule = checks.one_of("rounding", rounding, INTEGER_RULES)
    if not scaled and (np.any(shift) or np.any(offset) or rule != "gemmlowp" or clamp is not None):
        raise ValueError("shift and offset need a multiplier, as do rounding and clamp")
    if not scaled and getattr(bias, "dtype", None) == sums.dtype == I32:
        raise TypeError(f"an int32 bias needs a multiplier; without one, {sums} takes an int16 bias")
    addend = (
        None if bias is None else argument("bias", bias, list({sums.dtype.name: 0, "int32": 0}) if scaled else [narrow])
    )
    limits = {"multiplier": (multiplier, INT32_MIN, INT32_MAX), "shift": (shift, -31, 31)}
    limits["offset"] = (offset, INT32_MIN, INT32_MAX)
    parameters = {
        name: checks.integer_array(name, *given, "the output stage") for name, given in limits.items() if scaled
    }

    per_channel = {name: array.shape for name, array in parameters.items() if array.ndim}
    per_channel |= {} if addend is None else {"bias": addend.shape}
    channel = checks.axis_of(axis, len(sums.shape)) if per_channel or axis != -1 else 0
    for name, shape in per_channel.items():
        if shape != (sums.shape[channel],):
            raise ValueError(f"{name} must have one value per index of axis {axis} of {sums}; got shape {shape}")
    stored, limited = _result_types(sums, _QUANTIZED if scaled else (narrow, sums.dtype.name), dtype, out)
    ends = None if limited.kind == "f" else (np.iinfo(limited).min, np.iinfo(limited).max)
    if clamp is not None and ends is not None:
        given = checks.integer_array("clamp", clamp, *ends, limited.name)
        if given.shape != (2,) or given[0] > given[1]:
            raise ValueError(f"clamp must be a pair of codes, low then high; got {clamp!r}")
        ends = given[0], given[1]

    def along_axis(view: View) -> View:
        return view.reshape(view.shape and view.shape + (1,) * (len(sums.shape) - 1 - channel))

    def run() -> Any:
        source = sums.view()
        total = plain(source)
        total = total if sums.dtype.kind == "f" else total.then(_within_reach(total.expr))
        if addend is not None:
            term = plain(along_axis(addend.view()), "bias")
            total = total.then(
                total.expr + (term.expr if sums.dtype.kind == "f" else _within_reach(term.expr)), term.inputs
            )
        if scaled:
            times, right, zero = (e.variable(name, I32) for name in parameters)
            inputs = {name: along_axis(View.of(array, I32)) for name, array in parameters.items()}
            multiply = fixedpoint.multiply if sums.dtype == I32 else fixedpoint.multiply_wide
            total = total.then(multiply(total.expr, times, right, rule) + zero.to(I64), inputs)
        if ends is not None:
            bounds = {name: View.of(end, I64) for name, end in zip(("low", "high"), ends)}
            total = total.then(e.clamp(total.expr, *(e.variable(name, I64) for name in bounds)), bounds)
        result = Job.on("output_stage", [source]).compute(total, stored).read()
        if out is None:
            return result
        np.copyto(out, result)
        return out

    return Call(sums.shape, stored, run)


def _within_reach(x: e.Expr) -> e.Expr:
    """An int64, small enough to add to another."""
    return e.clamp(x, -(2**61), 2**61) if x.dtype == I64 else x.to(I64)


def _result_types(sums: Argument, allowed: tuple[str, ...], dtype: Any, out: Any) -> tuple[DType, DType]:
    """The result's type, and the one it saturates to. They differ for 8-bit codes left in int32 accumulators."""
    wanted = None if dtype is None else np.dtype(dtype)
    if wanted is not None and wanted.name not in allowed:
        raise TypeError(f"dtype must be {' or '.join(dict.fromkeys(allowed))} for {sums}; got {wanted}")
    usual = np.dtype(allowed[0]) if wanted is None else wanted
    if out is None:
        return usual, usual
    if not hasattr(out, "dtype"):
        raise TypeError(f"out must be an ndarray; got {type(out).__name__}")
    target = argument(
        "out", out, list(dict.fromkeys([*(allowed if wanted is None else [wanted.name]), sums.dtype.name]))
    )
    if target.shape != sums.shape:
        raise ValueError(f"out must have the shape of {sums}; got {target}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")
    return target.dtype, target.dtype if wanted is None and target.dtype.name in allowed else usual


def quantize_multiplier(r: ArrayLike) -> tuple[Any, Any]:
    """Finds the ``(multiplier, shift)`` for which ``multiplier / 2**31 / 2**shift`` is nearest to a ratio.

    Parameters
    ----------
    r
        A number or an array. A ratio too small to move any int32 gives ``(0, 0)``.

    Examples
    --------
    >>> [int(part) for part in qa.lowp.quantize_multiplier(0.25)]
    [1073741824, 1]
    """
    real: Array = checks.real_array("r", r).astype(np.float64)
    if not ((real >= 0) & (real < 2.0**31 - 0.5)).all():
        raise ValueError(f"r must be at least 0 and below 2**31; got {r!r}")
    multiplier, shift = fixedpoint.split_multiplier(real)
    return (multiplier, shift) if real.ndim else (int(multiplier), int(shift))
