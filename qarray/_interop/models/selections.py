"""TFLite's operators that compare, choose and look up elements. They run in NumPy, on codes of any type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base.checks import Array
from ..._ir.expr import F32, F64, I64
from ..runtimes.litert_elementary import comparable
from .operands import Operands


def _alike(given: Operands, *indices: int) -> list[Array]:
    """LiteRT takes their codes for the result's, whatever the grids."""
    if len(found := {given.out.storage, *(given.tensor(i).storage for i in indices)}) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(found))}")
    return [given.codes(i) for i in indices]


def _compared(ufunc: np.ufunc, given: Operands) -> Array:
    grids: list[Any] = [given.tensor(i).qtype for i in (0, 1)]

    def seen(index: int) -> Array:
        x, grid = given.codes(index), grids[index]
        if grid is None or grid.storage in ("float32", "int32"):
            return x
        coarsest = max(each.scale for each in grids if each) if grid.storage == "int16" else None
        return comparable(x.astype(I64) - grid.offset, grid.scale, coarsest)

    return ufunc(*given.aligned(seen(0), seen(1)))


def _select(given: Operands) -> Array:
    """In the first version, a vector of conditions chooses along the first axis."""
    condition, (a, b) = given.codes(0), _alike(given, 1, 2)
    if given.node.operator == "SELECT":
        condition = condition.reshape(*condition.shape, *[1] * (a.ndim - condition.ndim))
    return np.where(*given.aligned(condition, a, b))


def _extreme(function: Callable[..., Array], given: Operands) -> Array:
    return function(x := given.codes(0), given.axis(given.numbers(1)[0], x.ndim - 1))


def _top(given: Operands) -> list[Array]:
    """Of equal elements, the earlier comes first."""
    (x,), count = _alike(given, 0), given.numbers(1)[0]
    if x.ndim < 2 or not 0 <= count <= x.shape[-1]:
        raise ValueError(f"it takes the greatest {count} from shape {x.shape[1:]}")
    order = np.argsort(-x if x.dtype.kind == "f" else ~x, -1, kind="stable")[..., :count]
    return [np.take_along_axis(x, order, -1), order]


def _cast(given: Operands) -> Array:
    """Floats saturate, and integers wrap."""
    x, wanted = given.codes(0), np.dtype(given.out.storage)
    with np.errstate(all="ignore"):
        if x.dtype.kind != "f" or wanted.kind not in "iu":
            return x.astype(wanted)
        ends, x = np.iinfo(wanted), x.astype(F64)
        return np.where(x < ends.max, np.maximum(x, ends.min).astype(wanted), wanted.type(ends.max))


def _indices(places: Array, length: int) -> Array:
    if places.dtype.kind not in "iu":
        raise ValueError(f"its indices are {places.dtype}")
    if (strays := places[(places < 0) | (places >= length)]).size:
        raise ValueError(f"its index {strays[0]} is outside 0..{length - 1}")
    return places


def _taken(x: Array, shared: int, *places: Array) -> Array:
    """The first `shared` axes of `x` are also those of the indices, which choose along its next."""
    rank = places[0].ndim
    each = [np.arange(n).reshape(n, *[1] * (rank - axis - 1)) for axis, n in enumerate(x.shape[:shared])]
    return x[(*each, *(_indices(i, n) for i, n in zip(places, x.shape[shared:])))]


def _gather(given: Operands) -> Array:
    (x,), places, more = _alike(given, 0), given.codes(1), given.option("batchDims")
    axis, shared = given.axis(given.option("axis"), x.ndim - 1), more + (places.ndim if more < 0 else 1)
    if not 0 < shared <= axis or x.shape[1:shared] != places.shape[1:shared]:
        raise ValueError(f"shapes {x.shape[1:]} and {places.shape[1:]} do not share {more} batch axes")
    found = _taken(np.moveaxis(x, axis, shared), shared, places)
    return np.moveaxis(found, range(places.ndim, places.ndim + axis - shared), range(shared, axis))


def _gather_nd(given: Operands) -> Array:
    (x,), places = _alike(given, 0), given.codes(1)
    if places.ndim < 2 or not 0 < places.shape[-1] < x.ndim:
        raise ValueError(f"indices of shape {places.shape[1:]} do not fit shape {x.shape[1:]}")
    return _taken(x, 1, *np.moveaxis(places, -1, 0))


def moving_slice(given: Operands) -> Array:
    """A slice whose beginning comes at run time."""
    (x,), starts, sizes = _alike(given, 0), given.codes(1), given.numbers(2)
    if not starts.shape[1:] == (len(sizes),) == (x.ndim - 1,) or not all(
        0 <= n <= m for n, m in zip(sizes, x.shape[1:])
    ):
        raise ValueError(f"with a beginning that is not a constant, sizes of {sizes} do not fit shape {x.shape[1:]}")
    firsts = starts.T.reshape(len(sizes), len(starts), *[1] * len(sizes))
    return _taken(x, 1, *(first + run for first, run in zip(firsts, np.ix_(*map(range, sizes)))))


def _embedding(given: Operands) -> Array:
    """A quantized table may give floats, with a scale for each row."""
    places, table = given.codes(0), given.tensor(1)
    if table.qtype is None or table.storage == given.out.storage or given.out.storage != "float32":
        return _taken(_alike(given, 1)[0], 1, places)
    if np.any(table.qtype.offset) or table.qtype.axis not in (None, 0):
        raise ValueError("its table must be symmetric, with one scale or one for each row")
    rows, scales = _taken(given.codes(1), 1, places), np.broadcast_to(given.scales(1), table.shape[:1])[places]
    return rows.astype(F32) * scales.reshape(*places.shape, *[1] * (rows.ndim - places.ndim))


def _one_hot(given: Operands) -> Array:
    places, depth, axis = given.codes(0), given.numbers(1)[0], given.option("axis")
    given.check_size("result", [*places.shape[1:], depth])
    found = np.where(*given.aligned(places[..., None] == np.arange(depth), *_alike(given, 2, 3)))
    return np.moveaxis(found, -1, given.axis(axis, places.ndim))


def _update(given: Operands) -> Array:
    """A beginning is moved as far as it must be for the update to fit."""
    arrays = (*_alike(given, 0, 1), given.codes(2))
    x, update, starts = (np.broadcast_to(x, (given.count, *x.shape[1:])) for x in arrays)
    if x.ndim != update.ndim or starts.shape[1:] != (x.ndim - 1,) or np.less(x.shape, update.shape).any():
        raise ValueError(f"an update of shape {update.shape[1:]} does not fit shape {x.shape[1:]}")
    found = x.copy()
    for i, firsts in enumerate(np.clip(starts, 0, np.subtract(x.shape, update.shape)[1:])):
        found[i][tuple(slice(first, first + n) for first, n in zip(firsts, update.shape[1:]))] = update[i]
    return found


def _spread(value: int, shape: int, given: Operands) -> Array:
    (x,), sides = _alike(given, value), given.result_shape(shape)
    given.check_size("result", sides)
    return np.broadcast_to(x.reshape(len(x), *[1] * (len(sides) + 1 - x.ndim), *x.shape[1:]), (len(x), *sides)).copy()


def _mirror_pad(given: Operands) -> Array:
    (x,), margins, repeats = _alike(given, 0), given.constant(1).reshape(-1, 2).tolist(), given.option("mode")
    if len(margins) != x.ndim - 1 or any(max(pad) >= n + repeats for n, pad in zip(x.shape[1:], margins)):
        raise ValueError(f"it cannot mirror shape {x.shape[1:]} by {margins}")
    return np.pad(x, [(0, 0), *margins], "symmetric" if repeats else "reflect")


_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal

OPERATORS: dict[str, Callable[[Operands], Any]] = {
    **{ufunc.__name__.upper(): functools.partial(_compared, ufunc) for ufunc in _COMPARISONS},
    "SELECT": _select,
    "SELECT_V2": _select,
    "MAXIMUM": lambda given: np.maximum(*given.aligned(*_alike(given, 0, 1))),
    "MINIMUM": lambda given: np.minimum(*given.aligned(*_alike(given, 0, 1))),
    "NEG": lambda given: -_alike(given, 0)[0],
    "ARG_MAX": functools.partial(_extreme, np.argmax),
    "ARG_MIN": functools.partial(_extreme, np.argmin),
    "TOPK_V2": _top,
    "CAST": _cast,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": _embedding,
    "ONE_HOT": _one_hot,
    "DYNAMIC_UPDATE_SLICE": _update,
    "BROADCAST_TO": functools.partial(_spread, 0, 1),
    "FILL": functools.partial(_spread, 1, 0),
    "ZEROS_LIKE": lambda given: np.zeros_like(given.codes(0)),
    "MIRROR_PAD": _mirror_pad,
}
