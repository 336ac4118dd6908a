"""Making QArrays, and getting their values back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray, source_for, wrap
from .._base import checks, foreign
from .._base.checks import Array
from .._base.recording import traceable
from .._engine import clipping, conversion, fitting, results
from .._engine.grid import Fit, resolve
from .._engine.job import Job
from .._engine.tensor import Tensor
from .._formats.qtype import QType, as_qtype, either_offset, traits_of

_BY_INPUTS = ("search", "gptq")


@traceable
def quantize(
    x: ArrayLike,
    qtype: Any = "int8",
    *,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool | None = None,
    method: str = "minmax",
    rounding: str = "half_even",
    zero_point: ArrayLike | None = None,
    percentile: float | None = None,
    intercept: ArrayLike | None = None,
    include_zero: bool | None = None,
    missing: bool | int | None = None,
    elastic: bool | None = None,
    table: ArrayLike | None = None,
    scale_dtype: Any = None,
    signed_scale: bool | None = None,
    inputs: Any = None,
    input_axis: int | None = None,
) -> QArray:
    """Rounds real values to a QArray.

    ``qtype`` is a QType, a storage or a scheme, and the keywords are those of QType. Without a scale the grid is
    fitted to ``x``, which must then be finite. With one, infinities saturate and NaN becomes the offset. With
    ``missing``, NaN and masked elements become that code. An xarray DataArray gives one that holds the QArray.

    ``method`` chooses the range to fit: ``"minmax"`` clips nothing, ``"percentile"`` clips what lies beyond
    ``percentile`` (99.99 by default), and ``"mse"`` seeks the least squared error. ``"search"`` seeks it on
    the device, over both signs of the scale and every code.

    For a matrix of weights, ``inputs`` are samples of what it will multiply, or an iterator of batches of them, and
    ``input_axis`` is the axis that they meet. ``"search"`` then favours the weights that matter, and ``"gptq"`` also
    rounds with error feedback.
    """
    given = {"scale": scale, "offset": either_offset(offset, zero_point), "axis": axis, "block_size": block_size}
    traits = {"include_zero": include_zero, "missing": missing, "elastic": elastic}
    more = {"table": table, "scale_dtype": scale_dtype, "signed_scale": signed_scale}
    qtype = _completed(qtype, given | {"symmetric": symmetric, "intercept": intercept} | traits | more)
    how, source = clipping.checked_method(method, percentile, _BY_INPUTS), source_for("x", x, qtype._storage)
    if inputs is None:
        if method == "gptq" or input_axis is not None:
            raise ValueError("method='gptq' and input_axis need inputs: samples of what x will multiply")
        result = wrap(conversion.converted("quantize", source, qtype, how, rounding))
    elif method not in _BY_INPUTS:
        raise ValueError(f"inputs belong to method='search' or 'gptq'; got method={method!r}")
    else:
        result = wrap(conversion.for_inputs(source, qtype, how, rounding, inputs, input_axis))
    return result if type(x) is np.ndarray or not foreign.is_labelled(x) else foreign.relabelled(x, result)


@traceable
def dequantize(q: QArray) -> Array:
    """The values of a QArray, as a new float32 ndarray."""
    return _quantized(q).dequantize()


@traceable
def requantize(q: QArray, qtype: Any, *, rounding: str = "half_even") -> QArray:
    """``q.requantize(qtype, rounding=rounding)``."""
    return _quantized(q).requantize(qtype, rounding=rounding)


@traceable
def empty(shape: Any, qtype: Any, **keywords: Any) -> QArray:
    """A QArray with unset codes on ``qtype``'s grid. The keywords are those of QType. An elastic one holds zeros."""
    job, out = _allocated("empty", shape, _completed(qtype, keywords))
    return wrap(results.filled(job, out) if out.format.is_elastic else out)


@traceable
def zeros(shape: Any, qtype: Any, **keywords: Any) -> QArray:
    """A QArray of zeros on ``qtype``'s grid. The keywords are those of QType. An elastic one needs no scale."""
    job, out = _allocated("zeros", shape, qtype := _completed(qtype, keywords))
    if out.format.lacks_zero:
        raise ValueError(f"zero is not in the table of {qtype}; use empty")
    if out.format.has_intercept and qtype.scale is not None:
        nearest = quantize(np.zeros(np.shape(qtype.scale), np.float32), _per_scale(qtype)).dequantize()
        if not (abs(nearest) <= abs(qtype.scale) / 2).all():
            raise ValueError(
                f"zero lies outside the grid of {qtype}; use empty, or leave out the scale and make it elastic"
            )
    return wrap(results.filled(job, out))


def _per_scale(qtype: QType) -> QType:
    """For an array that has one element for each of its scales."""
    layout: dict[str, Any] = {"axis": 0, "block_size": 1} if np.ndim(qtype.scale) else {}
    return QType(qtype.storage, qtype.scale, qtype.offset, intercept=qtype.intercept, missing=qtype.missing, **layout)


def _completed(qtype: Any, keywords: dict[str, Any]) -> QType:
    """`qtype` with the keywords that it leaves open filled in."""
    given = {name: value for name, value in keywords.items() if value is not None}
    base = as_qtype(qtype)
    if not given:
        return base
    if base._storage.is_float:
        return QType(base.storage, **given)
    if base._scheme is not None:
        return QType(base._scheme.name, axis=given.pop("axis", base.axis), **given)
    fields = {name: getattr(base, name) for name in ("axis", "block_size") if getattr(base, name) is not None}
    if base.scale is not None:
        fields |= {
            "scale": base.scale,
            "offset": base.offset,
            "intercept": None if base.include_zero else base.intercept,
        }
    elif base.include_zero and base.symmetric != base._storage.signed:
        fields["symmetric"] = base.symmetric
    fields |= traits_of(base._storage, base._scales)
    if given.get("missing") is True and base.missing is not None:
        del given["missing"]
    for name in given.keys() - {"elastic"}:
        is_open = base.scale is None or name in ("missing", "include_zero")
        if not is_open or (name in fields and not np.array_equal(fields[name], given[name])):
            raise ValueError(f"{name} cannot be given beside qtype={base}, which already settles it")
    return QType(base.storage, **(fields | given))


def _quantized(q: Any) -> QArray:
    if not isinstance(held := foreign.unlabelled(q), QArray):
        raise TypeError(f"q must be a QArray; got {type(held).__name__}")
    return held


def _allocated(op: str, shape: Any, qtype: Any) -> tuple[Job, Tensor]:
    shape = checks.shape_of(shape)
    grid = resolve(as_qtype(qtype), shape)
    job = Job.on(op, [], math.prod(shape))
    if isinstance(grid, Fit):
        if not grid.storage.is_elastic:
            raise ValueError(
                f"qtype needs a scale, as in QType({grid.storage.name!r}, 0.1), or elastic=True: "
                "there is no data to fit one to"
            )
        grid = fitting.blank(grid, shape)
    return job, results.destination(job, grid, shape)
