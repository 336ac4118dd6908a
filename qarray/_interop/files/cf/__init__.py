"""xarray objects whose integers are packed as the CF conventions say. xarray is imported only once one is given."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from numpy.typing import DTypeLike


def from_cf(obj: Any) -> Any:
    """Decodes an xarray object as xarray does, but with a QArray in each packed variable.

    Codes that are in memory are shared, and the others stay lazy. A variable that xarray has already decoded gets its
    codes back. To read files, use ``xarray.open_dataset(path, engine="qarray")``.

    Parameters
    ----------
    obj
        A Dataset, DataArray or DataTree.

    Examples
    --------
    >>> import xarray as xr
    >>> packed = xr.DataArray(np.int16([0, 40]), attrs={"scale_factor": 0.5, "add_offset": 270.0})
    >>> qa.from_cf(packed).values
    array([270., 290.], dtype=float32)
    """
    _check(obj)
    from . import reading

    return _each(obj, reading.changes)


def to_cf(obj: Any, storage: DTypeLike | Mapping[str, DTypeLike] | None = None) -> Any:
    """Prepares an xarray object for ``to_netcdf`` or ``to_zarr``: it gives codes, with attributes that describe them.

    Parameters
    ----------
    obj
        A Dataset, DataArray or DataTree.
    storage
        With None no value is rounded, so what no one packing holds becomes floats. With a storage such as ``"int16"``,
        every data variable of floats is packed to its own range. A dict gives storages to variables by name.

    Examples
    --------
    >>> import xarray as xr
    >>> packed = qa.to_cf(xr.DataArray([270.0, 290.0]), "int16")
    >>> packed.dtype, "scale_factor" in packed.attrs
    (dtype('int16'), True)
    """
    _check(obj)
    from . import writing

    if isinstance(storage, Mapping):
        nodes = [node.dataset for node in obj.subtree] if hasattr(obj, "subtree") else [_as_dataset(obj)]
        if unknown := [name for name in storage if not any(name in node.variables for node in nodes)]:
            raise ValueError(f"storage names {unknown[0]!r}, and there is no such variable")
    return _each(obj, functools.partial(writing.changes, storage=storage))


def _check(obj: Any) -> None:
    kinds = (getattr(sys.modules.get("xarray"), x, ()) for x in ("Dataset", "DataArray", "DataTree", "Variable"))
    if not isinstance(obj, tuple(kinds)):
        raise TypeError(f"obj must be an xarray Dataset, DataArray or DataTree; got {type(obj).__name__}")


def _as_dataset(obj: Any) -> Any:
    import xarray as xr

    if isinstance(obj, xr.Dataset):
        return obj
    array = xr.DataArray(obj) if isinstance(obj, xr.Variable) else obj
    name = "the variable" if array.name in (None, *array.coords) else array.name
    dataset = array.to_dataset(name=name)
    dataset[name].encoding = obj.encoding
    return dataset


def _each(obj: Any, changes: Callable[[Any], dict[Hashable, Any]]) -> Any:
    """With the variables that `changes` gives for each Dataset."""
    import xarray as xr

    if isinstance(obj, xr.DataTree):
        nodes = {x.relative_to(obj): _each(x.to_dataset(inherit=False), changes) for x in obj.subtree}
        return xr.DataTree.from_dict(nodes, name=obj.name)
    dataset = _as_dataset(obj)
    found = changes(dataset)
    result = dataset.assign_coords({name: x for name, x in found.items() if name in dataset.coords})
    result = result.assign({name: x for name, x in found.items() if name in dataset.data_vars})
    if isinstance(obj, xr.Dataset):
        result.set_close(obj.close)
        return result
    (array,) = result.data_vars.values()
    return array.variable if isinstance(obj, xr.Variable) else array.rename(obj.name)
