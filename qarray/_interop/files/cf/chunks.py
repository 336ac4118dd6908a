"""Work on a variable's data wherever it is: in memory, still in its file, or in Dask's chunks."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.coding.common import lazy_elemwise_func
from xarray.namedarray.pycompat import to_duck_array

from ...._array import QArray

# The steps of a Dask graph that make QArrays from a file's codes are named so, and then by their packing.
_PACKED = "cf_packed_"
_MOVES = ("getitem-", "rechunk-", "concatenate-", "transpose-")


class Unread(xr.Variable):
    """A packed variable that is still in its file. xarray would tell Dask to turn each chunk into an ndarray."""

    __slots__ = ()

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        plain = xr.Variable(self.dims, self._data, self.attrs, self.encoding)
        if hasattr(self._data, "__array_function__") or not self.ndim:  # it has been read since
            return plain.chunk(*args, **kwargs)
        kwargs["from_array_kwargs"] = (kwargs.get("from_array_kwargs") or {}) | {"asarray": False}
        found = plain.chunk(*args, **kwargs)
        return found.copy(data=_blockwise(found.data, to_duck_array, plain[(slice(0),) * self.ndim].data))


def held(variable: Any) -> QArray | None:
    """Its QArray, or the one that describes its chunks. Nothing is loaded."""
    data = getattr(variable._data, "_meta", variable._data)
    return data if isinstance(data, QArray) else None


def mapped(variable: Any, function: Callable[[Any], Any], dtype: Any) -> Any:
    """Its data through an elementwise function, at once only if it is in memory."""
    if variable.chunks is not None:
        return _blockwise(variable.data, function, function(np.empty((0,) * max(variable.ndim, 1), variable.dtype)))
    if isinstance(variable._data, (np.ndarray, QArray)) or variable._in_memory:
        return function(variable.data)
    return lazy_elemwise_func(variable._data, function, dtype)


def _blockwise(data: Any, function: Callable[[Any], Any], meta: Any) -> Any:
    if not isinstance(meta, QArray):
        return data.map_blocks(function, meta=meta)
    packing = importlib.import_module("dask.base").tokenize(meta)  # which also makes the type known to Dask
    return data.map_blocks(function, meta=meta, token=_PACKED + packing)


def survey(variable: Any, function: Callable[[Any], Any]) -> list[Any]:
    """What it gives for each chunk. Over Dask, that is one pass."""
    if variable.chunks is None:
        return [function(variable.data)]
    dask = importlib.import_module("dask")
    return list(dask.compute(*map(dask.delayed(function), variable.data.to_delayed().flat)))


def has_one_packing(variable: Any) -> bool:
    """Whether it is in chunks, and all come from codes of the same packing, by steps that only move them."""
    waiting, packings = set() if variable.chunks is None else {variable.data.name}, set()
    while waiting:
        if (step := waiting.pop()).startswith(_PACKED):
            packings.add(step.partition("-")[0])
        elif step.startswith(_MOVES) and (sources := variable.data.dask.dependencies[step]):
            waiting |= sources
        else:
            return False
    return len(packings) == 1


def has_several_files(variable: Any) -> bool:
    return sum(step.startswith("open_dataset-") for step in _steps(variable)) > 1


def _steps(variable: Any) -> list[str]:
    return [] if variable.chunks is None else list(map(str, variable.data.dask.layers))
