"""Making QArrays, and getting their values back."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import ArrayLike

from .._array import QArray, converted, source_for, wrap
from .._base import checks
from .._base.checks import Array
from .._base.recording import traceable
from .._engine import clipping, results
from .._engine.grid import Grid, resolve
from .._engine.job import Job
from .._engine.tensor import Tensor
from .._formats.qtype import QType, as_qtype, either_offset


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
) -> QArray:
    """Rounds real values to a QArray.

    ``qtype`` is a QType or a storage, and the keywords are those of QType. Without a scale the grid is fitted to
    ``x``, which must then be finite. With one, infinities saturate and NaN becomes the offset.

    ``method`` chooses the range to fit: ``"minmax"`` clips nothing, ``"percentile"`` clips what lies beyond
    ``percentile`` (99.99 by default), and ``"mse"`` seeks the least squared error.
    """
    given = {"scale": scale, "offset": either_offset(offset, zero_point), "axis": axis, "block_size": block_size}
    qtype = _completed(qtype, given | {"symmetric": symmetric})
    how = clipping.checked_method(method, percentile)
    return wrap(converted("quantize", source_for("x", x, qtype._storage), qtype, how, rounding))


@traceable
def dequantize(q: QArray) -> Array:
    """The values of a QArray, as a new float32 ndarray."""
    return _quantized(q).dequantize()


@traceable
def requantize(q: QArray, qtype: Any, *, rounding: str = "half_even") -> QArray:
    """``q.requantize(qtype, rounding=rounding)``."""
    return _quantized(q).requantize(qtype, rounding=rounding)


@traceable
def empty(shape: Any, qtype: QType) -> QArray:
    """A QArray with unset codes on ``qtype``'s grid."""
    return wrap(_allocated("empty", shape, qtype)[1])


@traceable
def zeros(shape: Any, qtype: QType) -> QArray:
    """A QArray of zeros on ``qtype``'s grid: every code is the offset."""
    return wrap(results.filled(*_allocated("zeros", shape, qtype)))


def _completed(qtype: Any, keywords: dict[str, Any]) -> QType:
    """`qtype` with the keywords that it leaves open filled in."""
    given = {name: value for name, value in keywords.items() if value is not None}
    base = as_qtype(qtype)
    if not given:
        return base
    if not base._storage.is_affine:
        return QType(base.storage, **given)
    fields = {name: getattr(base, name) for name in ("axis", "block_size") if getattr(base, name) is not None}
    if base.symmetric != QType(base.storage).symmetric:
        fields["symmetric"] = base.symmetric
    for name in given:
        if base.scale is not None or (name in fields and fields[name] != given[name]):
            raise ValueError(f"{name} cannot be given beside qtype={base}, which already settles it")
    return QType(base.storage, **(fields | given))


def _quantized(q: Any) -> QArray:
    if not isinstance(q, QArray):
        raise TypeError(f"q must be a QArray; got {type(q).__name__}")
    return q


def _allocated(op: str, shape: Any, qtype: Any) -> tuple[Job, Tensor]:
    shape = checks.shape_of(shape)
    grid = resolve(as_qtype(qtype), shape)
    if not isinstance(grid, Grid):
        raise ValueError(
            f"qtype needs a scale, as in QType({grid.storage.name!r}, 0.1): there is no data to fit one to"
        )
    job = Job.on(op, [], math.prod(shape))
    return job, results.destination(job, grid, shape)
