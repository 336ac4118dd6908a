"""NumPy's functions that choose elements. Most are run on the indices of one axis, and the codes are gathered."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._array import Plain, QArray, codes, delivered, lifted, wrap
from .._array.handlers import ON_DEVICE, REARRANGING, Handler, all_quantized, handles, handles_each, holds_nan, into
from .._base import checks, tracing
from .._engine import conversion, indexing, ranking, results, sorting
from .._engine.job import Job
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir.view import View, inverse

_UNRANKED = tuple(map(np.dtype, ("bool", "int64", "float64")))  # a key has no room for these beside an index


def along(a: Any, axis: Any, choose: Handler) -> Any:
    """`choose` gets the indices of `axis`, or with None those of the flattened array."""
    if axis is None and not a._tensor.varying:
        a, axis = a.reshape(-1), 0
    if axis is None:
        return a.flat[np.asarray(choose(np.arange(a.size)))]
    a = np.atleast_1d(a)
    return _at(a, axis, choose(np.arange(a.shape[checks.axis_of(axis, a.ndim)])))


def _on_codes(a: Any, choose: Handler) -> QArray | None:
    found = codes.gathered(a._tensor, choose) if type(a) is QArray else None
    return None if found is None else wrap(found)


def _at(a: Any, axis: Any, key: Any) -> Any:
    """Unlike an integer as an index, it gives a copy."""
    chosen = a[(*[slice(None)] * checks.axis_of(axis, a.ndim), key)]
    return chosen.copy() if all_quantized(chosen) and not np.ndim(key) and chosen.ndim else chosen


@handles(ON_DEVICE, "take")
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    if not all_quantized(a := lifted(a)):
        return NotImplemented
    if isinstance(indices, Plain):
        return (
            into(out, _at(a.ravel() if axis is None else a, axis or 0, indices)) if mode == "raise" else NotImplemented
        )
    if (found := _on_codes(a, lambda held: held.take(indices, axis, mode=mode))) is not None:
        return into(out, found)
    is_key = mode == "raise" and type(indices) is np.ndarray and indices.dtype.kind == "i" and indices.ndim
    if is_key and a.ndim and (axis is not None or not a._tensor.varying):
        return into(out, _at(a.reshape(-1) if axis is None else a, axis or 0, indices))
    return into(out, along(a, axis, lambda every: every.take(indices, mode=mode)))


@handles(ON_DEVICE, "take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    if (
        axis is None
        or not all_quantized(arr := lifted(arr))
        or np.ndim(indices) != arr.ndim
        or indices.dtype.kind not in "iu"
    ):
        return NotImplemented
    return arr[indexing.along_axis(arr.shape, indices, axis)]


@handles(ON_DEVICE, "repeat")
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if type(a) is QArray and type(repeats) is int and repeats > 0 and a.ndim and not a._tensor.varying:
        a, axis = (a.reshape(-1), 0) if axis is None else (a, checks.axis_of(axis, a.ndim))
        return _copies(a, {axis: repeats}, True)
    return along(a, axis, lambda every: every.repeat(repeats))


def _copies(a: QArray, counts: dict[int, int], of_each: bool) -> QArray:
    """Under one scale: so many copies along those axes, of each element in turn or else of the whole."""
    shape, strides = list[int](), list[int]()
    for axis, (n, stride) in enumerate(zip(a.shape, a._tensor.codes.strides)):
        pairs = [(n, stride), *[(counts.get(axis, 1), 0)] * (axis in counts)][:: 1 if of_each else -1]
        shape, strides = shape + [x[0] for x in pairs], strides + [x[1] for x in pairs]
    tensor = a._tensor
    spread = Tensor(
        tensor.codes._replace(shape=tuple(shape), strides=tuple(strides)), tensor.grid.changed(lambda view: view, ())
    )
    return wrap(planned(conversion.copied, spread)).reshape([n * counts.get(axis, 1) for axis, n in enumerate(a.shape)])


@handles(ON_DEVICE, "delete")
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    if not all_quantized(arr):
        return NotImplemented
    found = None if isinstance(obj, QArray) else _on_codes(arr, lambda held: np.delete(held, obj, axis))
    return along(arr, axis, lambda every: np.delete(every, obj)) if found is None else found


@handles(ON_DEVICE, "compress")
def _compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    if not all_quantized(a):
        return NotImplemented
    condition = np.asarray(condition)
    if axis is None and condition.shape == (a.size,):
        return into(out, a[condition.astype(bool, copy=False).reshape(a.shape)].reshape(-1))
    found = _on_codes(a, lambda held: held.compress(condition, axis))
    return into(out, along(a, axis, lambda every: every.compress(condition)) if found is None else found)


@handles(ON_DEVICE, "extract")
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(np.ravel(np.asarray(condition)), arr)


@handles(ON_DEVICE, "resize")
def _resize(a: Any, new_shape: Any) -> Any:
    if not a.size:
        return NotImplemented
    if not (size := math.prod(shape := checks.shape_of(new_shape))) or a._tensor.varying:
        return along(a, None, lambda every: np.resize(every, new_shape))
    flat = a.reshape(-1)
    whole = _tile(flat, size // a.size)
    return (np.concatenate([whole, flat[: size % a.size]]) if size % a.size else whole).reshape(shape)


@handles(ON_DEVICE, "roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        if a._tensor.varying or not a.size:
            return along(a, None, lambda every: np.roll(every, shift).reshape(a.shape))
        return _roll(a.ravel(), np.sum(shift), 0).reshape(a.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    for step, one in pairs:
        if one in a._tensor.varying:
            a = along(a, one, lambda every, step=step: np.roll(every, step))
        else:
            a = np.concatenate(np.split(a, [-int(step) % max(a.shape[one], 1)], one)[::-1], one)
    return a if pairs.size else a.copy()


@handles(ON_DEVICE, "tile")
def _tile(A: Any, reps: Any) -> Any:
    if not all_quantized(A):
        return NotImplemented
    counts = checks.shape_of(reps)
    tiled = A[(None,) * max(len(counts) - A.ndim, 0) + (...,)]
    if type(A) is QArray and not A._tensor.varying and A.size and min(counts, default=0) and tiled.ndim <= 16:
        return _copies(tiled, dict(enumerate(counts, tiled.ndim - len(counts))), False)
    for axis, count in enumerate(counts, -len(counts)):
        if count != 1:
            tiled = along(tiled, axis, lambda every, count=count: np.tile(every, count))
    return tiled if set(counts) - {1} else tiled.copy()


@handles(REARRANGING, "sort")
def _sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Any:
    """Codes sort as their values do. Under several scales the array becomes floats first."""
    np.sort(np.empty(0), -1, kind, order, stable=stable)  # checks the arguments, none of which can change the codes
    if a.dtype in _UNRANKED:
        return NotImplemented
    if descending and holds_nan(a):  # NaN stays last
        return np.take_along_axis(a.ravel() if axis is None else a, np.argsort(np.negative(a), axis), axis or 0)
    tensor, axis = _ordered_along(a, axis)
    if sorting.takes(tensor):
        found = wrap(planned(sorting.sorted_along, tensor, axis))
    else:
        found = _on_the_host(np.sort, np.argsort, tensor, axis, kind=kind, stable=stable)
    return np.flip(found, axis).copy() if descending else found


@handles(REARRANGING, "partition")
def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Any:
    tensor, axis = _ordered_along(a, axis)
    if (
        sorting.takes(tensor) and a.dtype not in _UNRANKED and not isinstance(kth, QArray)
    ):  # sorting is then the quicker
        np.partition(np.zeros(1), np.asarray(kth) * 0, -1, kind, order)
        for place in np.ravel(kth):
            if not -tensor.shape[axis] <= place < tensor.shape[axis]:
                raise ValueError(f"kth(={place}) out of bounds ({tensor.shape[axis]})")
        return wrap(planned(sorting.sorted_along, tensor, axis))
    return _on_the_host(np.partition, np.argpartition, tensor, axis, kth=kth, kind=kind, order=order)


def _on_the_host(function: Handler, indirectly: Handler, tensor: Tensor, axis: int, **options: Any) -> QArray:
    def ordered() -> Any:
        held = tensor.codes.read()
        if tensor.format.is_ordered:
            return function(held, axis=axis, **options)
        return np.take_along_axis(held, indirectly(tensor.format.ranks(held), axis=axis, **options), axis)

    return wrap(
        Tensor(
            View.kept(tracing.timed(function.__name__, "numpy", "reference", ordered), tensor.codes.dtype), tensor.grid
        )
    )


@handles(REARRANGING, "argsort", passes="kind order stable")
def _argsort(a: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
    if not a.ndim or a.dtype in _UNRANKED:
        return NotImplemented
    tensor, axis = _ordered_along(a, axis, shows_ties=True)
    np.argsort(np.empty(0), -1, *args, **kwargs)  # checks the arguments; the stable order serves for every kind
    if sorting.is_ranked(tensor):
        return ranked("argsort", tensor, axis, tensor.shape[axis], False)
    if sorting.counts_order(tensor):
        return delivered(Tensor.plain(planned(sorting.order_along, tensor, axis)))
    keys = tensor.codes.read() if tensor.format.is_ordered else tensor.format.ranks(tensor.codes.read())
    return tracing.timed("argsort", "numpy", "reference", lambda: np.argsort(keys, axis, *args, **kwargs))


def ranked(op: str, x: Tensor, axis: int, k: int, largest: bool) -> Any:
    """The indices of the first `k` values along that axis."""
    order = (*range(axis), *range(axis + 1, len(x.shape)), axis)
    return delivered(
        Tensor.plain(planned(ranking.indices, op, x.transposed(order), k, largest).transposed(inverse(order)))
    )


def _ordered_along(a: QArray, axis: Any, shows_ties: bool = False) -> tuple[Tensor, int]:
    a, axis = (a.ravel(), 0) if axis is None else (a, checks.axis_of(axis, a.ndim))
    tensor = a._tensor
    return (
        results.as_floats(Job.on("sort", [tensor]), tensor)
        if axis in tensor.varying or not sorting.rises(tensor) or (shows_ties and sorting.merges(tensor))
        else tensor
    ), axis


@handles_each(ON_DEVICE, "tril triu")
def _triangle(function: Handler, m: Any, k: int = 0) -> Any:
    if not m.ndim or not m.size:
        return NotImplemented
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    diagonals = np.arange(1 - rows, columns)  # the mask is the same all along each
    kept = View.of(diagonals <= k if function is np.tril else diagonals >= k)
    mask = kept._replace(shape=(rows, columns), strides=(-1, 1), start=rows - 1)
    return np.where(wrap(Tensor.plain(mask)), m, m.dtype.type(0))


@handles(ON_DEVICE, "diag")
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim != 1 or not v.size:
        return np.diagonal(v, k) if v.ndim == 2 else NotImplemented
    row = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(np.eye(len(row), k=k, dtype=bool), row, 0)
