"""Making QArrays, and getting their values back."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._array import Plain, QArray, delivered, is_number, is_quantized, source_for, wrap
from .._base import checks, foreign, trees
from .._base.checks import Array, Ints, Shape
from .._engine import clipping, conversion, fitting, results
from .._engine.grid import Fit, Grid, resolve
from .._engine.job import Job
from .._formats.qtype import QType, QTypeLike, as_qtype, either_offset, traits_of
from .._ir import graph
from .._ir.expr import F32
from .._ir.recording import StandIn, traceable
from .._ir.view import View
from .._ir.writing import writes
from . import filling, ndarrays
from .tolerance import smallest

_BY_INPUTS = ("search", "gptq")


@overload
def quantize(
    x: Array | QArray | float | Sequence[float] | Sequence[Sequence[float]],
    qtype: QTypeLike = "int8",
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
    scale_dtype: DTypeLike | None = None,
    signed_scale: bool | None = None,
    inputs: ArrayLike | Iterable[ArrayLike] | None = None,
    input_axis: int | None = None,
    tolerance: float | None = None,
) -> QArray: ...
@overload
def quantize(x: object, qtype: QTypeLike = "int8", **keywords: Any) -> Any: ...
def quantize(  # type: ignore[misc]
    x: Any,
    qtype: QTypeLike = "int8",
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
    scale_dtype: DTypeLike | None = None,
    signed_scale: bool | None = None,
    inputs: ArrayLike | Iterable[ArrayLike] | None = None,
    input_axis: int | None = None,
    tolerance: float | None = None,
) -> Any:
    """Rounds real values to a QArray.

    Integers and booleans stay exact if the storage has enough codes for them. Without a scale, one is fitted to ``x``,
    which must then be finite. With one, infinities saturate and NaN becomes the offset.

    Parameters
    ----------
    x
        An array, or nested dicts, tuples, lists and dataclasses. In those, each float array of two or more axes is
        quantized and the rest is kept. An xarray DataArray gives one that holds the QArray.
    qtype
        A QType, a storage such as ``"int4"``, or a scheme such as ``"q4_0"``.
    scale, offset, zero_point, axis, block_size, symmetric
        As for `QType`. ``axis`` gives each channel its own scale.
    intercept, include_zero, missing, elastic, table, scale_dtype, signed_scale
        As for `QType`. With ``missing``, NaN and masked elements become that code.
    method
        How the range is chosen. ``"minmax"`` clips nothing, ``"percentile"`` clips outliers, and ``"mse"`` seeks the
        least squared error. ``"search"`` seeks it on the device, over both signs of the scale and every code.
        ``"gptq"`` also rounds with error feedback, and needs ``inputs``.
    rounding
        A rounding rule, such as ``"half_even"`` or ``"half_away"``.
    percentile
        For ``method="percentile"``, the percentage of values to keep in range: 99.99 by default.
    inputs
        For a matrix of weights, samples of what it will multiply, or an iterator of batches of them. ``"search"`` and
        ``"gptq"`` then favour the weights that matter.
    input_axis
        The axis of the weights that is summed with the inputs' features.
    tolerance
        Chooses the storage and the granularity for you: the smallest in which no row or column has an RMS error over
        this share of its own standard deviation.

    Returns
    -------
    QArray
        Or the same structure as ``x``, holding QArrays.

    Examples
    --------
    >>> q = qa.quantize([0.5, -1.27, 1.0])
    >>> q.codes, q.scale
    (array([  50, -127,  100], dtype=int8), np.float32(0.01))
    >>> qa.quantize([[0.5, 3.5], [100.0, 700.0]], "int4", axis=0).scale
    array([  0.5, 100. ], dtype=float32)
    """
    given = {"scale": scale, "offset": either_offset(offset, zero_point), "axis": axis, "block_size": block_size}
    given |= {"symmetric": symmetric, "intercept": intercept, "include_zero": include_zero, "missing": missing}
    given |= {"elastic": elastic, "table": table, "scale_dtype": scale_dtype, "signed_scale": signed_scale}
    how = method, percentile, rounding, inputs, input_axis
    done: dict[int, Any] = {}  # tied weights stay tied

    def one(x: Any) -> Any:
        if tolerance is not None:
            return _within(tolerance, qtype, given, how, x)
        return _quantize(x, _completed(qtype, given), bool(symmetric), include_zero, *how)

    def leaf(x: Any) -> Any:
        if _is_weight(x) and id(x) not in done:
            done[id(x)] = one(x)
        return done.get(id(x), x)

    if not _is_tree(x):
        return one(x)
    if inputs is not None:
        raise ValueError("inputs are samples for one matrix; quantize each array of the tree with its own")
    return trees.rebuilt(x, leaf, True)


def _is_weight(x: Any) -> bool:
    is_array = getattr(x, "ndim", 0) >= 2 and not isinstance(foreign.unlabelled(x), QArray)
    return is_array and "float" in foreign.dtype_name(x)


def _is_tree(x: Any) -> bool:
    """A list of numbers or arrays is an array, as it is to NumPy. So is a tuple of numbers or vectors."""
    if isinstance(x, list):
        return bool(x) and (_is_tree(x[0]) or _is_ragged(x))
    if type(x) is np.ndarray or (found := trees.parts(x)) is None:
        return False
    return not isinstance(x, tuple) or any(map(_holds_a_tree, found.values()))


def _is_ragged(x: list[Any]) -> bool:
    """Weights that cannot be stacked, such as a network's."""
    return hasattr(x[0], "shape") and any(map(_is_weight, x)) and len({getattr(part, "shape", None) for part in x}) > 1


def _holds_a_tree(x: Any) -> bool:
    return any(map(_holds_a_tree, x)) if isinstance(x, (list, tuple)) else _is_weight(x) or _is_tree(x)


def _within(tolerance: Any, qtype: Any, given: dict[str, Any], how: tuple[Any, ...], x: Any) -> Any:
    if not is_number(tolerance) or not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive number; got {tolerance!r}")
    kept = {name: given[name] for name in ("missing", "elastic")}
    clashing = [name for name, value in given.items() if value is not None and name not in kept] + ["qtype"] * (
        qtype != "int8"
    )
    if clashing or how[0] != "minmax" or how[3] is not None:
        raise ValueError(
            f"tolerance chooses the storage and the fit, so {[*clashing, 'method'][0]} cannot be given beside it"
        )
    values = checks.real_array("x", checks.filled(foreign.unlabelled(x)))
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    checks.finite("x", values, bool(kept["missing"]))
    found = smallest(
        values, tolerance, lambda storage, **layout: quantize(values, storage, rounding=how[2], **kept, **layout)
    )
    return foreign.relabelled(x, found) if foreign.is_labelled(x) else found


@traceable
def _quantize(
    x: Any,
    qtype: QType,
    is_symmetric: bool,
    include_zero: bool | None,
    method: str,
    percentile: Any,
    rounding: Any,
    inputs: Any,
    input_axis: Any,
) -> Any:
    """`is_symmetric` and `include_zero` are as the caller gave them: integers overrule the defaults."""
    how = clipping.checked_method(method, percentile, _BY_INPUTS)
    if type(x) in (list, tuple, int, bool, range) and not graph.recorder():
        x = np.asarray(x) if (mask := checks.mask_of(x)) is None else np.ma.array(np.asarray(x), mask=mask)
    found = None
    if qtype.scale is None and method == "minmax" and inputs is input_axis is None and (whole := _integers(x)):
        found = conversion.exactly(whole, qtype, rounding, is_symmetric, bool(include_zero))
    source = source_for("x", x, qtype._storage) if found is None else found
    if inputs is None:
        if method == "gptq" or input_axis is not None:
            raise ValueError("method='gptq' and input_axis need inputs: samples of what x will multiply")
        found = found or conversion.converted("quantize", source, qtype, how, rounding)
    elif method not in _BY_INPUTS:
        raise ValueError(f"inputs belong to method='search' or 'gptq'; got method={method!r}")
    else:
        writes.mark()  # an iterator of inputs cannot be read twice
        found = conversion.for_inputs(source, qtype, how, rounding, inputs, input_axis)
    result = delivered(found, qtype)
    return result if type(x) is np.ndarray or not foreign.is_labelled(x) else foreign.relabelled(x, result)


def _integers(x: Any) -> View | None:
    """The elements of an array of integers or booleans."""
    if type(x) is np.ndarray and x.dtype.kind == "f":
        return None
    x = foreign.unlabelled(x)
    if isinstance(x, Plain):
        return x._held.codes if x.dtype.kind in "biu" else None
    if isinstance(x, (QArray, StandIn)) or np.ma.is_masked(x) or not re.search("int|bool", foreign.dtype_name(x)):
        return None
    array = np.asarray(checks.real_array("x", x))
    if array.dtype.kind == "u" and array.itemsize >= 4:  # kernels have no such types
        array = array.astype(np.int64) if array.max(initial=0) < 2**63 else array.astype(np.float64)
    return View.borrow(array) if array.dtype.kind in "biu" else None


@traceable
def dequantize(q: QArray) -> Array:
    """Gives the values of a QArray as a new float32 ndarray.

    Parameters
    ----------
    q
        The array.

    Examples
    --------
    >>> qa.dequantize(qa.QArray([1, 2], scale=0.5))
    array([0.5, 1. ], dtype=float32)
    """
    return ndarrays.cast(_quantized(q), F32) if graph.recorder() else _quantized(q).dequantize()


@traceable
def requantize(q: QArray, qtype: QTypeLike, *, rounding: str = "half_even") -> QArray:
    """Rounds the values of a QArray once, to another type.

    Parameters
    ----------
    q
        The array.
    qtype
        The new type. Without a scale, one is fitted to the values.
    rounding
        ``"half_even"``, ``"half_away"``, ``"acl"``, ``"gemmlowp"`` or ``"single"``.

    Examples
    --------
    >>> qa.requantize(qa.QArray([100, 260], scale=0.01), qa.QType("int8", 0.5))
    QArray([1. , 2.5], storage='int8', scale=0.5, offset=0)
    """
    return _quantized(q).requantize(qtype, rounding=rounding)


@traceable
def empty(shape: Ints, qtype: QTypeLike, **keywords: Any) -> QArray:
    """Makes a QArray whose codes are not set. An elastic one holds zeros.

    Parameters
    ----------
    shape
        The array's shape.
    qtype
        A QType or a storage. Without a scale the array is elastic: its scale follows what is written to it.
    **keywords
        Those of `QType`.

    Examples
    --------
    >>> qa.empty((2, 3), "int8", scale=0.1).shape
    (2, 3)
    """
    job, grid, shape = _laid_out("empty", shape, qtype := _completed(qtype, keywords))
    return _zeros(job, grid, shape, qtype) if qtype.elastic else wrap(results.destination(job, grid, shape), False)


@traceable
def zeros(shape: Ints, qtype: QTypeLike, **keywords: Any) -> QArray:
    """Makes a QArray of zeros.

    Parameters
    ----------
    shape
        The array's shape.
    qtype
        A QType or a storage. Without a scale the array is elastic: its scale follows what is written to it.
    **keywords
        Those of `QType`.

    Examples
    --------
    >>> cache = qa.zeros((2, 2), "int8", axis=0)
    >>> cache[0] = [1, -127]
    >>> cache.codes.tolist()
    [[1, -127], [0, 0]]
    """
    job, grid, shape = _laid_out("zeros", shape, qtype := _completed(qtype, keywords))
    if grid.storage.lacks_zero and qtype.scale is not None:
        raise ValueError(f"zero is not in the table of {qtype}; use empty")
    if grid.storage.has_intercept and qtype.scale is not None:
        nearest = quantize(np.zeros(np.shape(qtype.scale), np.float32), _per_scale(qtype)).dequantize()
        if not (abs(nearest) <= abs(qtype.scale) / 2).all():
            raise ValueError(f"zero lies outside the grid of {qtype}; use empty, or leave out the scale")
    return _zeros(job, grid, shape, qtype)


def _zeros(job: Job, grid: Grid, shape: Shape, qtype: QType) -> QArray:
    array = filling.blank(job, grid, shape, qtype.elastic)
    if array._owner and graph.recorder():
        array._owner.is_asked = True
    return array


def _per_scale(qtype: QType) -> QType:
    """For an array that has one element for each of its scales."""
    layout: dict[str, Any] = {"axis": 0, "block_size": 1} if np.ndim(qtype.scale) else {}
    return QType(qtype.storage, qtype.scale, qtype.offset, intercept=qtype.intercept, missing=qtype.missing, **layout)


def _completed(qtype: Any, keywords: dict[str, Any]) -> QType:
    """`qtype` with the keywords that it leaves open filled in."""
    given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
    if given and type(qtype) is str and {int, bool}.issuperset(map(type, given.values())):
        return _named(qtype, **given)
    return _with_keywords(qtype, **given)


def _with_keywords(qtype: Any, /, **given: Any) -> QType:
    base = as_qtype(qtype)
    if not given:
        return base
    if base._storage.is_float:
        return QType(base.storage, **given)
    if base._scheme is not None:
        return QType(
            base._scheme.name, axis=given.pop("axis", base.axis), **dict[str, Any](elastic=base.elastic) | given
        )
    fields = {name: getattr(base, name) for name in ("axis", "block_size") if getattr(base, name) is not None}
    if base.scale is not None:
        fields |= {
            "scale": base.scale,
            "offset": base.offset,
            "intercept": None if base.include_zero else base.intercept,
        }
    elif base.include_zero and base.symmetric != base._storage.is_symmetric:
        fields["symmetric"] = base.symmetric
    fields |= traits_of(base._storage, base._scales)
    if base.elastic != (base.scale is None):
        fields["elastic"] = base.elastic
    if given.get("missing") is True and base.missing is not None:
        del given["missing"]
    for name in given.keys() - {"elastic"}:
        is_open = base.scale is None or name in ("missing", "include_zero")
        if not is_open or (name in fields and not np.array_equal(fields[name], given[name])):
            raise ValueError(f"{name} cannot be given beside qtype={base}, which already settles it")
    return QType(base.storage, **(fields | given))


_named = functools.lru_cache(maxsize=256, typed=True)(_with_keywords)


def _quantized(q: Any) -> QArray:
    if not is_quantized(held := foreign.unlabelled(q)):
        raise TypeError(f"q must be a QArray; got {type(held).__name__}")
    return held


def _laid_out(op: str, shape: Any, qtype: QType) -> tuple[Job, Grid, Shape]:
    shape = checks.shape_of(shape)
    grid = resolve(qtype, shape)
    if isinstance(grid, Fit):
        if not qtype.elastic:
            raise ValueError(
                f"with elastic=False qtype needs a scale, as in QType({grid.storage.name!r}, 0.1): "
                "there is no data to fit one to"
            )
        grid = fitting.blank(grid, shape)
    return Job.on(op, [], math.prod(shape)), grid, shape
