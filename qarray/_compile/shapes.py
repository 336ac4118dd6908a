"""Views, copies, joins and new arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import wrap
from .._array.handlers import REARRANGING, named
from .._base import checks
from .._base.checks import Shape
from .._base.recording import Untraceable
from .._engine import exact, fitting, joining, results, shaping
from .._engine.grid import Fit, Grid, parameter_shape
from .._engine.job import order_of, plain
from .._engine.tensor import Tensor
from .._formats.table import FLOAT32, INT32
from .._ir.expr import F32, DType
from .._ir.view import View, matched_axes
from .._ops import views
from . import access, elementwise, indexing, storing
from .access import lifted
from .numbers import Number
from .recorder import Handler, Recorder, mapped, traces, traces_each
from .value import Item, tidy

_FILLS: dict[Any, int] = {np.zeros: 0, np.zeros_like: 0, np.ones: 1, np.ones_like: 1}


def _blank(x: Item) -> Any:
    """An ndarray of that shape, on which NumPy can check arguments."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


@traces_each(*named("transpose swapaxes moveaxis rollaxis matrix_transpose linalg.matrix_transpose"))
def permuted(recorder: Recorder, function: Handler, a: Item, *args: Any, **kwargs: Any) -> Item:
    order = views.permutation(function, a.ndim, *args, **kwargs)
    lengths = a.lengths and tuple(a.lengths[axis] for axis in order)
    return access.viewed(a, lambda x: x.transposed(order), lengths=lengths, is_scalar=a.is_scalar)


@traces_each(np.expand_dims, np.squeeze, np.atleast_1d, np.atleast_2d)
def _add_or_drop_axes(recorder: Recorder, function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    if args and function in (np.atleast_1d, np.atleast_2d):
        return NotImplemented
    a = access.pinned(recorder, lifted(recorder, a)) if function is np.squeeze else lifted(recorder, a)
    return _reshaped(recorder, a, function(_blank(a), *args, **kwargs).shape)


@traces(np.reshape)
def reshape(recorder: Recorder, a: Item, shape: Any = None, order: Any = "C", **options: Any) -> Any:
    shape = options.pop("newshape", shape)
    if options or order != "C":
        return NotImplemented
    extents = list(shape) if type(shape) in (tuple, list, np.ndarray) else [shape]
    # An axis of run-time length stays one if the shape names that length.
    own = {id(length): n for length, n in zip(a.lengths, a.shape) if length is not None}
    if own and sorted(own) == sorted(id(n) for n in extents if type(n) is Number):
        whole = _blank(a).reshape([own.get(id(n), n) for n in extents]).shape
        if (lengths := _lengths_under(a, whole)) and all(x is n for x, n in zip(lengths, extents) if x is not None):
            return _reshaped(recorder, a, whole)
    a = access.pinned(recorder, a)
    return _reshaped(recorder, a, _blank(a).reshape([recorder.pin(n) for n in extents]).shape)


def _lengths_under(a: Item, shape: Shape) -> Any:
    """None if an axis of run-time length does not stay an axis by itself."""
    lengths: list[Any] = [None] * len(shape)
    for old, new in matched_axes(a.shape, shape) if a.lengths and 0 not in shape else ():
        if len(old) == len(new) == 1:
            lengths[new[0]] = a.lengths[old[0]]
    count = [sum(length is not None for length in each) for each in (lengths, a.lengths)]
    return tidy(lengths) if count[0] == count[1] else None


def _reshaped(recorder: Recorder, a: Item, shape: Shape) -> Item:
    lengths = _lengths_under(a, shape)
    if lengths is None:
        raise Untraceable("a reshape that mixes an axis of run-time length with others")
    if a.is_coded and a.tensor.grid_under(shape) is None:
        a = elementwise.cast(recorder, access.pinned(recorder, a), F32)._replace(storage=results.wide(a.tensor))
    if a.tensor.codes.try_reshape(shape) is None or a.is_scalar:
        a = copy(recorder, a, "C")
        shape = tuple(
            n if length is None else a.shape[[id(x) for x in a.lengths].index(id(length))]
            for n, length in zip(shape, lengths or [None] * len(shape))
        )
    codes = a.exact

    def exactly() -> Tensor | None:
        found = codes() if codes else None
        return found and found.grid_under(shape) and shaping.reshape(found, shape, recorder.job("reshape"))

    item = access.viewed(a._replace(exact=None, blocks=()), lambda x: shaping.viewed(x, shape) or x, lengths=lengths)
    if a.blocks and a.storage:
        layout = parameter_shape(a.blocks, a.shape)
        marks = Grid(a.storage, View.counting(layout, (0,) * len(layout)), None, a.blocks)
        grid = Tensor(a.tensor.codes, marks).grid_under(shape)
        item = item._replace(blocks=grid.blocks) if grid else item._replace(storage=INT32.inheriting(a.storage))
    return item._replace(exact=codes and exactly)


@traces(np.ravel)
def ravel(recorder: Recorder, a: Item, order: Any = "C") -> Any:
    flat = reshape(recorder, a, -1, order)
    return flat if flat is NotImplemented or flat.tensor.codes.strides == (1,) else copy(recorder, flat)


@traces_each(*named("flip fliplr flipud rot90 diagonal broadcast_to"), np.lib.stride_tricks.sliding_window_view)
def _restride(recorder: Recorder, function: Handler, a: Any, *args: Any, **kwargs: Any) -> Item:
    a, (args, kwargs) = access.pinned(recorder, lifted(recorder, a)), mapped(recorder.pin, (args, kwargs))
    is_writable = a.is_writable and function not in (np.diagonal, np.broadcast_to)
    if not a.ndim and function is np.flip:
        return copy(recorder, a)
    a = a._replace(is_writable=is_writable)
    return access.viewed(a, lambda x: REARRANGING[function](wrap(x), *args, **kwargs)._tensor)


@traces(np.copy)
def copy(recorder: Recorder, a: Item, order: Any = "K", subok: Any = False) -> Any:
    if order not in ("C", "K"):
        return NotImplemented
    a = access.bucketed(recorder, a)
    tensor = access.settled(recorder, a)
    layout = order_of([tensor], a.shape) if order == "K" else None
    codes = recorder.job("copy").compute(plain(tensor.codes)._replace(order=layout), tensor.codes.dtype)
    result = Item(
        Tensor(codes, tensor.grid), a.storage, a.blocks, is_scalar=a.is_scalar and order == "C", lengths=a.lengths
    )

    def exactly() -> Tensor | None:
        found = access.coded(a)
        return exact.copied(recorder.job("copy"), found.tensor) if found.is_coded else None

    return access.with_codes(recorder, result, exactly, a) if a.exact and not a.shifts else result


@traces(np.copyto)
def _copyto(recorder: Recorder, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    source = lifted(recorder, src, dst.dtype if type(src) is int else None)
    if not np.can_cast(source.dtype, dst.dtype, casting):
        return NotImplemented
    return storing.store(recorder, dst, source, None if where is True else lifted(recorder, where))


def new(recorder: Recorder, shape: Shape, dtype: DType, fill: Any = None, order: Shape | None = None) -> Item:
    item = Item(Tensor.plain(recorder.job("empty").allocate(shape, recorder.checked(dtype), order)))
    if fill is not None:
        storing.store(recorder, item, lifted(recorder, fill, dtype))
    return item


def _shape(recorder: Recorder, shape: Any) -> Shape:
    return checks.shape_of(mapped(recorder.pin, shape))


@traces_each(np.empty, np.zeros, np.ones, np.full)
def _made(recorder: Recorder, function: Handler, shape: Any, *args: Any, **kwargs: Any) -> Any:
    fill = _FILLS.get(function)
    if function is np.full:
        fill, args = (args[0], args[1:]) if args else (kwargs.pop("fill_value"), args)
    given = dict(zip(("dtype", "order"), args)) | kwargs
    if given.get("order", "C") != "C":
        return NotImplemented
    default = lifted(recorder, fill).dtype if function is np.full else float
    return new(
        recorder, _shape(recorder, shape), np.dtype(default if given.get("dtype") is None else given["dtype"]), fill
    )


@traces_each(*named("arange eye identity tri array asarray asanyarray ascontiguousarray"))
def _made_by_numpy(recorder: Recorder, function: Handler, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is Item:
        if len(args) > 2 or kwargs.keys() - {"dtype"} or function is np.ascontiguousarray:
            return NotImplemented
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        found = elementwise.cast(
            recorder, args[0], args[0].dtype if dtype is None else dtype, copy=function is np.array
        )
        return found._replace(is_scalar=False) if found.is_scalar else found
    args, kwargs = mapped(recorder.pin, (args, kwargs))
    return copy(recorder, lifted(recorder, function(*args, **kwargs)))


@traces_each(np.empty_like, np.zeros_like, np.ones_like, np.full_like)
def _like(recorder: Recorder, function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    fill = _FILLS.get(function)
    if function is np.full_like:
        fill, args = (args[0], args[1:]) if args else (kwargs.pop("fill_value"), args)
    given, a = (
        dict(zip(("dtype", "order", "subok", "shape"), args)) | kwargs,
        access.pinned(recorder, lifted(recorder, a)),
    )
    if given.get("order", "K") not in ("C", "K"):
        return NotImplemented
    shape, dtype = a.shape if given.get("shape") is None else _shape(recorder, given["shape"]), given.get("dtype")
    keeps_grid = dtype is None and given.get("subok", True) and (shape == a.shape or not access.layout_of(a))
    if a.storage and keeps_grid and a.storage.is_elastic:
        job, blocks = recorder.job(function.__name__), access.layout_of(a)
        is_symmetric = a.tensor.grid.offset is None if a.is_coded else a.storage.signed
        grid = fitting.blank(Fit(a.storage, is_symmetric, blocks), shape)
        item = Item(recorder.adopted(results.filled(job, results.destination(job, grid, shape))), a.storage)
        if function not in (np.empty_like, np.zeros_like):
            storing.store(recorder, item, lifted(recorder, fill, F32))
        return item
    keeps_grid = keeps_grid and not (a.storage and a.storage.is_shifted and function is np.zeros_like)
    if not (a.storage and keeps_grid and function in (np.empty_like, np.zeros_like)):
        keeps_order = given.get("order", "K") == "K" and not a.storage and len(shape) == a.ndim
        order = order_of([a.tensor], a.shape) if keeps_order else None
        return new(recorder, shape, np.dtype(a.dtype if dtype is None else dtype), fill, order)
    if not a.is_coded:
        return new(recorder, shape, F32, 0)._replace(storage=a.storage, blocks=a.blocks)
    job = recorder.job(function.__name__)
    return Item(results.filled(job, results.destination(job, access.settled(recorder, a).grid, shape)), a.storage)


@traces(np.concatenate)
def concatenate(recorder: Recorder, arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    if options or type(arrays) not in (tuple, list):
        return NotImplemented
    items = [access.pinned(recorder, lifted(recorder, x)) for x in arrays]
    items, axis = ([ravel(recorder, x) for x in items], 0) if axis is None else (items, axis)
    axis = checks.axis_of(axis, items[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in items}) > 1:
        raise ValueError(f"arrays must have the same shape except on axis {axis}; got {[x.shape for x in items]}")
    ends = np.cumsum([x.shape[axis] for x in items]).tolist()
    shape = (*items[0].shape[:axis], ends[-1], *items[0].shape[axis + 1 :])
    orders = {None if x.storage else order_of([x.tensor], x.shape) for x in items}
    result = new(
        recorder, shape, np.result_type(*[x.dtype for x in items]), None, orders.pop() if len(orders) == 1 else None
    )
    for x, end in zip(items, ends):
        indexing.assign(recorder, result, (*[slice(None)] * axis, slice(end - x.shape[axis], end)), x)
    if out is not None or not all(x.storage for x in items):
        return storing.into(recorder, out, result)

    def exactly() -> Tensor | None:
        tensors = [access.settled(recorder, access.coded(x)) for x in items]
        is_known = all(not x.format.is_float and all(map(recorder.can_read, x.grid.buffers)) for x in tensors)
        return joining.concatenate(axis, shape, *tensors) if is_known else None

    kinds = {x.storage for x in items if x.storage}
    storage = (
        (kinds.pop() if len(kinds) == 1 else FLOAT32)
        if any(kind.is_float for kind in kinds)
        else INT32.inheriting(*kinds)
    )
    layouts, blocks = {access.layout_of(x) for x in items}, access.layout_of(items[0])
    if len(kinds) == len(layouts) == 1 and blocks and blocks[axis]:  # their parameters could be joined too
        result, storage = result._replace(blocks=blocks), kinds.pop()
    return access.with_codes(recorder, result._replace(storage=storage), exactly, *items)


@traces(np.pad)
def _pad(recorder: Recorder, array: Item, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    array, widths = access.pinned(recorder, array), np.asarray(mapped(recorder.pin, pad_width))
    if widths.dtype.kind != "i" or widths.min(initial=0) < 0 or not array.ndim:
        return NotImplemented
    pairs, fill = np.broadcast_to(widths, (array.ndim, 2)).tolist(), options.pop("constant_values", 0)
    if mode in ("edge", "reflect", "symmetric", "wrap") and not options:
        return indexing.got(
            recorder, array, np.ix_(*(np.pad(np.arange(n), pair, mode) for n, pair in zip(array.shape, pairs)))
        )
    if mode != "constant" or options or not access.is_single(fill):
        return NotImplemented
    result = new(recorder, tuple(n + sum(pair) for n, pair in zip(array.shape, pairs)), array.dtype, fill)
    indexing.assign(
        recorder, result, tuple(slice(before, before + n) for n, (before, _) in zip(array.shape, pairs)), array
    )
    if not array.storage or array.storage.is_float:
        return result._replace(storage=array.storage)
    is_missing = type(fill) is float and fill != fill and array.storage.missing is not None
    if not is_missing and type(fill) is not Item and not recorder.holds(math.isfinite, fill):
        return result
    if not is_missing and (type(fill) not in (int, float) or fill != 0 or array.storage.is_shifted):
        return result._replace(storage=INT32.inheriting(array.storage))

    def exactly() -> Tensor | None:
        found = access.coded(array)
        if (
            not found.is_coded
            or found.shifts
            or 0 in found.shape
            or not all(map(recorder.can_read, found.tensor.grid.buffers))
        ):
            return None
        return joining.pad(recorder.job("pad"), found.tensor, np.array(pairs), np.full(1, fill))

    blocks = tuple(min(block, 1) if any(pair) else block for block, pair in zip(access.layout_of(array), pairs))
    return access.with_codes(recorder, result._replace(storage=array.storage, blocks=blocks), exactly, array)
