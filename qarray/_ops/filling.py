"""NumPy's functions that make new arrays: like a given one, or by `like=`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import Plain, QArray, is_quantized, lifted, wrap
from .._array.handlers import COMPILED, REARRANGING, Handler, handles_each, stand_in
from .._base import checks
from .._base.checks import Shape
from .._engine import owners, results
from .._engine.grid import Grid
from .._engine.job import Job, order_of
from .._engine.tensor import Tensor
from .._formats.table import FLOAT32
from .._ir import graph
from . import ndarrays

_FILLS: dict[Any, int] = {np.zeros: 0, np.zeros_like: 0, np.ones: 1, np.ones_like: 1}


def blank(job: Job, grid: Grid, shape: Shape, elastic: bool) -> QArray:
    """Zeros. An elastic array is made to be written, so it has parameters of its own from the start."""
    array = wrap(results.filled(job, results.destination(job, grid, shape)), elastic)
    if array._owner is not None and array.size:
        owners.own(array._owner)
        array._owner.is_blank = True
    return array


def _ndarray(shape: Any, dtype: Any, fill: Any, order: Shape | None = None) -> QArray:
    """Inside a compiled function."""
    job = Job.on("empty", [])
    array = wrap(Tensor.plain(job.allocate(shape, graph.recorder().checked(dtype), order)))
    if fill is not None:
        array[...] = fill
    return array


def _options(function: Handler, names: tuple[str, ...], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The value to fill with, if any, and the other arguments by name."""
    given = dict(zip(("fill_value",) * (function in (np.full, np.full_like)) + names, args)) | kwargs
    return given.pop("fill_value", _FILLS.get(function)), given


@handles_each(
    REARRANGING, "empty_like zeros_like ones_like full_like", "prototype fill_value dtype order subok shape device"
)
def _like(function: Handler, a: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Of a fixed array, zeros on the same parameters or else an ndarray.

    Of an elastic one, floats: what is written there, such as squares of gradients, may need any number of bits.
    """
    a = lifted(kwargs.pop("prototype", a))
    fill, given = _options(function, ("dtype", "order", "subok", "shape"), args, kwargs)
    shape = a.shape if given.get("shape") is None else checks.shape_of(given["shape"])
    dtype, order, is_blank = given.get("dtype"), given.get("order", "K"), function in (np.empty_like, np.zeros_like)
    if is_quantized(a) and dtype is None and given.get("subok", True):
        grid, job = a._tensor.grid, Job.on(function.__name__, [a._tensor], math.prod(shape))
        if a.elastic:
            result = blank(job, Grid.unit(FLOAT32), shape, False)
            if not is_blank:
                result[...] = fill
            return result
        lacks_zero = grid.storage.is_shifted and function is np.zeros_like
        if is_blank and (shape == a.shape or not grid.blocks) and not lacks_zero:
            return blank(job, grid, shape, False)
    if not graph.recorder():
        return function(
            stand_in(a), *[fill] * (function is np.full_like), **given | {"order": "C" if order == "K" else order}
        )
    if order not in ("C", "K"):
        return NotImplemented
    keeps_order = order == "K" and isinstance(a, Plain) and len(shape) == a.ndim
    return _ndarray(
        shape, a.dtype if dtype is None else dtype, fill, order_of([a._tensor], a.shape) if keeps_order else None
    )


@handles_each(COMPILED, "empty zeros ones full", "fill_value dtype order device")
def _new(function: Handler, shape: Any, *args: Any, **kwargs: Any) -> Any:
    fill, given = _options(function, ("dtype", "order"), args, kwargs)
    if given.get("order", "C") != "C":
        return NotImplemented
    usual = lifted(fill).dtype if function is np.full else float
    return _ndarray(checks.shape_of(shape), usual if given.get("dtype") is None else given["dtype"], fill)


@handles_each(COMPILED, "arange eye identity tri", "start_or_stop start stop step n N M k dtype order device")
def _constant(function: Handler, *args: Any, **kwargs: Any) -> Any:
    return lifted(function(*args, **kwargs)).copy()


@handles_each(COMPILED, "array asarray asanyarray")
def _as_array(function: Handler, x: Any, /, dtype: Any = None) -> Any:
    x, copies = lifted(x), function is np.array or not isinstance(x, QArray)
    return wrap(ndarrays.cast(x, x.dtype if dtype is None else dtype, copy=copies)._tensor)
