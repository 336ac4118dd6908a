"""`topk` and `matmul_topk`."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray, delivered, is_quantized, lifted, operand
from .._array.writes import mask_of
from .._base import checks
from .._base.checks import Array
from .._engine import decisions, indexing, product, search
from .._engine.job import Job
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._ir import graph
from .._ir.expr import F32, I64
from .._ir.recording import traceable
from .._ir.view import View
from .._ops.creation import quantize
from .._ops.gathers import ranked
from .._ops.matmul import result_shape
from ..cl.drivers import threads
from ._normalization import dim_of

_GATHERED = 1 << 16
_INFINITE = 1e30  # in the search for candidates, where sums of it must still be finite


class TopK(NamedTuple):
    values: Any
    indices: Array


@traceable
def topk(
    x: ArrayLike, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True, *, axis: int | None = None
) -> TopK:
    """Finds the ``k`` largest values along an axis, exactly.

    Parameters
    ----------
    x
        The input. An ndarray is ranked as float32.
    k
        How many to find.
    dim, axis
        Two names for the axis, by default the last.
    largest
        False finds the smallest.
    sorted
        Has no effect, since results always come in order.

    Returns
    -------
    TopK
        A named pair of ``values`` and their int64 ``indices``, in order. Ties go to the lower index.

    Examples
    --------
    >>> qa.topk(qa.quantize([3, 9, 1, 7]), 2).indices
    array([1, 3])
    """
    source = operand("x", x, F32)
    dim = dim_of(dim, axis, len(source.shape))
    indices = ranked("topk", source, dim, checks.integer("k", k, 0, source.shape[dim]), bool(largest))
    x = x if isinstance(x := lifted(x), QArray) else np.asarray(x)
    return TopK(x[indexing.along_axis(indices.shape, indices, dim)], indices)


@traceable
def matmul_topk(
    a: ArrayLike,
    b: ArrayLike,
    k: int,
    *,
    largest: bool = True,
    where: ArrayLike | None = None,
    rescore: ArrayLike | None = None,
    oversample: int = 10,
) -> TopK:
    """Computes ``topk(a @ b, k)`` without holding the whole product, as a vector search needs.

    Parameters
    ----------
    a
        The queries, as rows.
    b
        The stored vectors, as columns.
    k
        How many to find for each query.
    largest
        False finds the smallest.
    where
        Booleans that broadcast to the product, such as one for each column. Only what they mark is chosen,
        and each row must have ``k`` of those.
    rescore
        A more precise copy of the matrix ``b``, by which the candidates that ``b`` finds are ranked. Only their columns
        are read, so it may be memory-mapped.
    oversample
        With ``rescore``, ``k * oversample`` candidates are found.

    Returns
    -------
    TopK
        A named pair of ``values`` and their int64 ``indices``, in order. Ties go to the lower index.

    Examples
    --------
    >>> index = qa.quantize([[1, 0], [0, 1], [1, 1]])
    >>> qa.matmul_topk(np.float32([1, 2]), index.T, 2).indices
    array([2, 1])
    """
    if rescore is not None:
        return _rescored(a, b, k, bool(largest), where, rescore, checks.integer("oversample", oversample, 1))
    return _searched(a, b, k, bool(largest), where, k)


def _searched(a: Any, b: Any, k: Any, largest: bool, where: Any, least: Any) -> TopK:
    """`where` must leave `least` columns in each row. If that is fewer than `k`, the others found are not allowed."""
    left, right = operand("a", a), operand("b", b)
    shape = result_shape(left.shape, right.shape)
    if not shape:
        raise ValueError("the product of two vectors is one number, which has no axis to rank")
    k = checks.integer("k", k, 0, shape[-1])
    mask = None if where is None else _mask(where, shape, min(least, k))
    if len(right.shape) == 1:  # it is the rows of `a` that are ranked
        left, right = right, left.transposed([*range(len(shape) - 1), len(shape), len(shape) - 1])
    is_vector, (left, right) = len(left.shape) == 1, product.matrices(left, right)
    last = len(left.shape) - 1
    right = right.transposed([*range(last - 1), last, last - 1])
    full = (*shape[:-1], *(1,) * is_vector, shape[-1])
    allowed = mask and mask.broadcast_to(shape).reshape(full)
    job = Job.on("topk", [left, right], product.work(full, left.shape[-1]))
    indices = job.allocate((*full[:-1], k), I64)

    unit, scales = None, (left.grid.scale, right.grid.scale)
    if search.is_exact(left, right) and graph.can_decide(*scales):
        (unit,) = graph.on_host(decisions.hold_product, *scales)
    found = planned(_best, left, right, allowed, indices, largest, unit, job.backend)
    if is_vector:
        found = found.indexed([*map(range, full[:-2]), 0, range(k)])
    return TopK(delivered(found), delivered(Tensor.plain(indices.reshape(found.shape))))


def _rescored(a: Any, b: Any, k: Any, largest: bool, where: Any, rescore: Any, oversample: int) -> TopK:
    a, b, rescore = (x if isinstance(x, (QArray, np.ndarray)) else np.asarray(x) for x in map(lifted, (a, b, rescore)))
    if b.ndim != 2 or rescore.shape != b.shape:
        raise ValueError(f"rescore must be a finer copy of the matrix b, of shape {b.shape}; got {rescore.shape}")
    shape = result_shape(a.shape, b.shape)
    k, columns = checks.integer("k", k, 0, shape[-1]), shape[-1]
    allowed, count = None if where is None else _mask(where, shape, k).read(), min(k * oversample, columns)
    rough = a
    if (
        is_quantized(b)
        and b._tensor.format.bits == 1
        and a.size
        and not (is_quantized(a) and a._tensor.format.bits <= 4)
    ):
        rows = np.nan_to_num(a.reshape(-1, a.shape[-1]), posinf=_INFINITE, neginf=-_INFINITE)
        rough = quantize(rows, "int4", axis=0)  # more bits would take more passes over b
        where = where if where is None else np.broadcast_to(where, shape).reshape(-1, shape[-1])
    found = _searched(rough, b, count, largest, where, k).indices.reshape(*shape[:-1], count)
    if allowed is None or _fewest(allowed, columns) >= count:
        candidates = np.sort(found)  # so that ties go to the lower index
        values, places = _best_scores(_scores(a, rescore.T, candidates), k, largest)
        return TopK(values, np.take_along_axis(candidates, places, -1))
    # Those that only fill a row come last, and get the worst score.
    fills, candidates = np.divmod(
        np.sort(found + columns * ~np.take_along_axis(np.broadcast_to(allowed, shape), found, -1)), columns
    )
    scores = _scores(a, rescore.T, candidates)
    places = _best_scores(np.where(fills > 0, -np.inf if largest else np.nan, scores), k, largest).indices
    return TopK(*(np.take_along_axis(x, places, -1) for x in (scores, candidates)))


def _best_scores(scores: Any, k: int, largest: bool) -> TopK:
    """`topk`, which would rank float64 as float32."""
    if scores.dtype != np.float64:
        return topk(scores, k, largest=largest)
    order = np.argsort(scores[..., ::-1] if largest else scores, kind="stable")
    places = (scores.shape[-1] - 1 - order[..., ::-1] if largest else order)[..., :k]
    return TopK(np.take_along_axis(scores, places, -1), places)


def _scores(a: Any, vectors: Any, candidates: Any) -> Any:
    """Of each query with its candidates. ndarrays are gathered a cache's worth at a time, since NumPy copies them."""
    each = _GATHERED // max(candidates.shape[-1] * a.shape[-1], 1) + 1
    if type(a) is not np.ndarray or is_quantized(vectors) or a.size <= each * a.shape[-1] or graph.recorder():
        return (vectors[candidates] @ a[..., None])[..., 0]
    rows, chosen = a.reshape(-1, a.shape[-1], 1), candidates.reshape(-1, candidates.shape[-1])
    gather = functools.partial(vectors.take, axis=0) if vectors.flags.c_contiguous else vectors.__getitem__

    def scores(starts: range) -> Array:
        return np.concatenate([gather(chosen[i : i + each]) @ rows[i : i + each] for i in starts])

    starts = range(0, len(rows), each)
    share = max(-(-len(starts) // threads.allowed()), 8)
    with ThreadPoolExecutor(-(-len(starts) // share)) as pool:  # the time goes on waiting for memory
        found = list(pool.map(scores, [starts[i : i + share] for i in range(0, len(starts), share)]))
    return np.concatenate(found).reshape(candidates.shape)


def _best(a: Tensor, b: Tensor, mask: View | None, indices: View, largest: bool, unit: Any, backend: Any) -> Tensor:
    return search.best(Job("topk", backend), a, b, mask, indices, largest, unit)


def _mask(where: Any, shape: tuple[int, ...], k: int) -> View:
    view = mask_of(np.asarray(where) if where is True else where, shape, "the product")
    assert view is not None
    graph.on_host(_check_enough, view, shape[-1], k, remembers=False)
    return view


def _fewest(mask: Array, columns: int) -> int:
    return int(np.min(np.count_nonzero(np.broadcast_to(mask, (*mask.shape[:-1], columns)), -1), initial=columns))


def _check_enough(mask: Array, columns: int, k: int) -> tuple[()]:
    if (fewest := _fewest(mask, columns)) < k:
        raise ValueError(f"k is {k}, but where leaves only {fewest} columns in some row")
    return ()
