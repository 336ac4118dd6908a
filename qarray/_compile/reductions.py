"""Reductions, in any of NumPy's types, and sorting."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .. import nn
from .._base import checks
from .._base.checks import Shape
from .._engine import ranking, reductions
from .._engine.job import Formula, order_of, values
from .._engine.tensor import Tensor
from .._formats.table import INT32
from .._ir import expr as e
from .._ir.expr import BOOL, F32, F64, I32, I64, DType, Expr
from .._ir.primitives import Fold
from .._ir.view import View, dense_strides
from ..nn._normalization import dim_of
from ..nn._ranking import TopK
from . import access, elementwise, indexing, shapes, storing
from .recorder import Handler, Recorder, traces, traces_each
from .value import Item, tidy


def _folded(recorder: Recorder, name: str, x: Item, terms: Formula, axes: Shape, op: e.Op) -> Item:
    """`terms` have the shape of `x`. The result keeps the axes."""
    terms = access.masked(recorder, x, terms, axes, Fold("", op, terms.expr).identity)
    lengths = tidy([None if axis in axes else length for axis, length in enumerate(x.lengths)])
    return Item(Tensor.plain(recorder.job(name).folded(terms, axes, op)), lengths=lengths)


def _values(recorder: Recorder, x: Item, dtype: DType | None = None) -> Formula:
    tensor = access.settled(recorder, x)
    real = values(tensor)._replace(order=order_of([tensor], x.shape))
    return real if dtype is None else real.then(real.expr.to(e.computed_dtype(dtype)))


def _apply(recorder: Recorder, name: str, formula: Any, dtype: DType, *operands: Any) -> Item:
    return elementwise.as_numpy(recorder, name, formula, operands, [dtype] * (len(operands) + 1))


def _count(x: Item, axes: Shape) -> Any:
    return functools.reduce(operator.mul, [x.seen_shape[axis] for axis in axes], 1)


def _sum(recorder: Recorder, x: Item, axes: Shape, dtype: DType) -> Item:
    if not x.tensor.format.is_float and dtype == F32 and not x.lengths:
        return Item(Tensor.plain(reductions.total(recorder.job("sum"), access.settled(recorder, x), axes)))
    return _folded(recorder, "sum", x, _values(recorder, x, dtype), axes, e.add)


def _mean(recorder: Recorder, x: Item, axes: Shape, dtype: DType) -> Item:
    return _apply(recorder, "mean", e.divide, dtype, _sum(recorder, x, axes, dtype), _count(x, axes))


def _variance(recorder: Recorder, x: Item, axes: Shape, dtype: DType, ddof: Any) -> Item:
    if x.tensor.format.has_intercept and dtype == F32 and not x.lengths:
        return Item(
            Tensor.plain(
                reductions.variance(recorder.job("var"), access.settled(recorder, x), axes, recorder.pin(ddof), False)
            )
        )
    squares = _apply(recorder, "var", lambda a, b: (a - b) * (a - b), dtype, x, _mean(recorder, x, axes, dtype))
    total = _sum(recorder, squares, axes, dtype)
    return _apply(recorder, "var", lambda a, n: a / e.at_least(n, 0), dtype, total, _count(x, axes) - ddof)


def _extreme(recorder: Recorder, x: Item, axes: Shape, largest: bool) -> Item:
    name, real = "max" if largest else "min", _values(recorder, x, I32 if x.dtype == BOOL else None)
    if real.expr.dtype.kind != "f":
        return _folded(recorder, name, x, real, axes, e.at_least if largest else e.at_most)
    found = _folded(recorder, name, x, real if largest else real.then(-real.expr), axes, e.maximum)  # it keeps NaN
    return found if largest else _apply(recorder, name, e.negative, found.dtype, found)


def _position(recorder: Recorder, x: Item, axes: Shape, largest: bool) -> Item:
    name = "argmax" if largest else "argmin"
    if x.dtype not in (I64, F64) and math.prod(x.shape[axis] for axis in axes) <= 2**32:
        tensor = access.settled(recorder, elementwise.cast(recorder, x, I32) if x.dtype == BOOL else x)
        best = _folded(recorder, name, x, ranking.keys(tensor, axes, largest, nan_wins=True), axes, e.at_least)
        return elementwise.as_numpy(recorder, name, ranking.index, [best], [best.dtype, I64])
    real, most = _values(recorder, x), values(_extreme(recorder, x, axes, largest).tensor, "best")
    layout = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    wins = e.equal(real.expr, most.expr) | e.not_equal(real.expr, real.expr)
    known = {**most.inputs, "index": View.counting(layout, dense_strides(layout))}
    return _folded(
        recorder, name, x, real.then(e.select(wins, e.variable("index", I64), 2**62), known), axes, e.at_most
    )


def _nonzero(recorder: Recorder, x: Item, axes: Shape, counted: bool = True) -> Item:
    real = _values(recorder, x, BOOL)
    truth: Expr = real.expr if counted else ~real.expr
    return _folded(recorder, "count_nonzero", x, real.then(truth.to(I64)), axes, e.add)


_TAKE_NOTHING = ("sum", "any", "all", "count_nonzero")
_PARAMETERS = {
    **dict.fromkeys((np.sum, np.mean), ("axis", "dtype", "out", "keepdims")),
    **dict.fromkeys((np.var, np.std), ("axis", "dtype", "out", "ddof", "keepdims")),
    **dict.fromkeys((np.max, np.amax, np.min, np.amin, np.ptp, np.any, np.all), ("axis", "out", "keepdims")),
    **dict.fromkeys((np.argmax, np.argmin), ("axis", "out", "keepdims")),
    np.count_nonzero: ("axis", "keepdims"),
}


@traces_each(*_PARAMETERS)
def _reduce(recorder: Recorder, function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    given, name = dict(zip(_PARAMETERS[function], args)) | kwargs, function.__name__.replace("am", "m")
    given = {key: x for key, x in given.items() if x is not None and not (key == "where" and x is True)}
    x, axis = access.bucketed(recorder, access.lifted(recorder, a)), given.get("axis")
    if (
        given.keys() - {*_PARAMETERS[function]}
        or len(args) > len(_PARAMETERS[function])
        or (0 in x.shape and name not in _TAKE_NOTHING)
    ):
        return NotImplemented
    axes = tuple(sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)))
    wanted = {"dtype": given["dtype"]} if "dtype" in given else {}
    dtype = recorder.checked(function(np.zeros(1, x.dtype), **wanted).dtype if name != "count_nonzero" else I64)
    wide = e.computed_dtype(dtype)
    if (name in ("mean", "var", "std") and dtype.kind != "f") or (name == "sum" and dtype == BOOL):
        return NotImplemented
    if name in ("sum", "mean"):
        found = (_sum if name == "sum" else _mean)(recorder, x, axes, wide)
    elif name in ("var", "std"):
        found = _variance(recorder, x, axes, wide, given.get("ddof", 0))
        found = _apply(recorder, name, e.sqrt, wide, found) if name == "std" else found
    elif name in ("max", "min"):
        found = _extreme(recorder, x, axes, name == "max")
    elif name == "ptp":
        found = _apply(recorder, name, e.subtract, wide, *(_extreme(recorder, x, axes, end) for end in (True, False)))
    elif name in ("argmax", "argmin"):
        found = _position(recorder, access.pinned(recorder, x) if len(axes) > 1 else x, axes, name == "argmax")
    else:
        found = _nonzero(recorder, x, axes, name != "all")
        if name == "all":
            found = elementwise.as_numpy(recorder, name, e.invert, [found], [BOOL, BOOL])
    found = elementwise.cast(recorder, found, dtype, copy=False)._replace(is_scalar=False)
    keeps = given.get("keepdims", False)
    if name in ("max", "min") and x.storage and (keeps or len(axes) < x.ndim):
        found = _picked(recorder, found, x, axes, name == "max")
    if not keeps:
        found = indexing.got(recorder, found, tuple(0 if i in axes else slice(None) for i in range(x.ndim)))
    return storing.into(recorder, given.get("out"), found)


@traces_each(np.nansum, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin)
def _skipping_nan(recorder: Recorder, function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    name, x = function.__name__.removeprefix("nan"), access.pinned(recorder, access.lifted(recorder, a))
    ordinary = getattr(np, name)
    if x.dtype.kind != "f" or not (x.storage or x.tensor.format).keeps_nan:
        return _reduce(recorder, ordinary, x, *args, **kwargs)
    given = {key: y for key, y in (dict(zip(_PARAMETERS[ordinary], args)) | kwargs).items() if y is not None}
    if given.keys() - {"axis", "keepdims", "ddof"} or x.dtype != F32 or 0 in x.shape or not x.ndim:
        return NotImplemented
    axes = tuple(sorted(normalize_axis_tuple(given.get("axis", range(x.ndim)), x.ndim)))
    job, tensor, keeps = (
        recorder.job(function.__name__),
        access.settled(recorder, access.coded(x)),
        given.get("keepdims"),
    )
    if name in ("max", "min"):
        picked = reductions.extreme(job, tensor, axes, name == "max", True)
        found = access.computed(recorder, name, values(picked), F32)
        if x.storage and (keeps or len(axes) < x.ndim):
            is_exact = not picked.format.is_plain
            found = (
                access.unrounded(recorder, name, picked)
                if is_exact
                else found._replace(storage=INT32.inheriting(x.storage))
            )
    elif name in ("sum", "mean"):
        found = Item(Tensor.plain((reductions.total if name == "sum" else reductions.mean)(job, tensor, axes, True)))
    else:
        found = Item(
            Tensor.plain(
                reductions.variance(job, tensor, axes, recorder.pin(given.get("ddof", 0)), name == "std", True)
            )
        )
    return (
        found if keeps else indexing.got(recorder, found, tuple(0 if i in axes else slice(None) for i in range(x.ndim)))
    )


def _picked(recorder: Recorder, found: Item, x: Item, axes: Shape, largest: bool) -> Item:
    """A QArray's extremes along some axes are a QArray."""

    def exactly() -> Tensor | None:
        tensor = access.coded(x).tensor
        if tensor.format.is_float or set(axes) & set(tensor.varying) or x.lengths or x.shifts:
            return None
        return reductions.extreme(recorder.job("max" if largest else "min"), tensor, axes, largest)

    blocks = access.layout_of(x)
    if blocks and any(0 < blocks[axis] < x.shape[axis] for axis in axes):
        return found._replace(storage=INT32.inheriting(*filter(None, [x.storage])))
    return access.with_codes(recorder, found._replace(storage=x.storage, blocks=blocks), exactly, x)


def _ranked(recorder: Recorder, op: str, x: Item, k: Any, axis: int, largest: bool) -> Item:
    rows = shapes.permuted(recorder, np.moveaxis, access.coded(x), axis, -1)
    found = ranking.indices(op, access.whole(recorder, rows), k, largest)
    return shapes.permuted(recorder, np.moveaxis, Item(Tensor.plain(found)), -1, axis)


@traces(nn.topk)
def _topk(
    recorder: Recorder, x: Any, k: Any, dim: Any = None, largest: Any = True, sorted: Any = True, *, axis: Any = None
) -> TopK:
    x = access.pinned(recorder, access.lifted(recorder, x))
    dim = dim_of(dim, axis, x.ndim)
    ranks = x if x.storage else elementwise.cast(recorder, x, F32, copy=False)
    indices = _ranked(
        recorder, "topk", ranks, checks.integer("k", recorder.pin(k), 0, x.shape[dim]), dim, bool(largest)
    )
    return TopK(indexing.take_along_axis(recorder, x, indices, dim), indices)  # type: ignore[arg-type]


@traces_each(np.sort, np.argsort)
def _sort(recorder: Recorder, function: Handler, a: Item, axis: Any = -1, kind: Any = None, **options: Any) -> Any:
    if a.dtype in (I64, F64, BOOL) or options.keys() - {"stable"}:
        return NotImplemented
    a, axis = (shapes.ravel(recorder, a), 0) if axis is None else (access.pinned(recorder, a), axis)
    indices = _ranked(recorder, function.__name__, a, a.shape[checks.axis_of(axis, a.ndim)], axis, False)
    return indices if function is np.argsort else indexing.take_along_axis(recorder, a, indices, axis)
