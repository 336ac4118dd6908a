"""xarray objects whose integers are packed as the CF conventions say: `value = code * scale_factor + add_offset`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import notices
from ..._base.checks import Array
from ..._base.foreign import PACKING
from ..._formats.qtype import QType
from ..._formats.table import FORMATS
from ..._ir.expr import F32, DType
from ..._ir.view import boxes
from .entries import blaming

_PIECE = 1 << 20
# These are in the units of the stored codes, and readers mask what lies outside them.
_VALID = ("valid_range", "valid_min", "valid_max")
# Where a variable has no `_FillValue`, netCDF's library masks these.
_DEFAULT_FILLS = {"int16": -32767, "uint16": 65535, "int32": -2147483647}


def from_cf(obj: Any) -> Any:
    """An xarray Dataset, DataArray or DataTree, with a QArray of the same codes in each packed variable.

    Open the file with ``mask_and_scale=False``, and the codes are shared, not copied. Over Dask it stays lazy. A
    variable that xarray has already decoded gets its codes back. Everything else is left as it is.
    """
    return _each(obj, _quantized)


def to_cf(obj: Any) -> Any:
    """The opposite of ``from_cf``: each QArray becomes its codes, with the attributes that say what they stand for."""
    return _each(obj, _packed)


def _each(obj: Any, change: Callable[[Any, Any], Any]) -> Any:
    xarray: Any = sys.modules.get("xarray")
    if hasattr(obj, "map_over_datasets"):  # a DataTree
        return obj.map_over_datasets(lambda dataset: _each(dataset, change))
    if xarray is None or not isinstance(obj, (xarray.Dataset, xarray.DataArray, xarray.Variable)):
        raise TypeError(f"obj must be an xarray Dataset, DataArray or DataTree; got {type(obj).__name__}")

    def changed(name: Any, variable: Any) -> Any:
        with blaming(f"variable {name!r}" if name is not None else "the variable"):
            found = change(name, variable)
        return variable if found is None else xarray.Variable(variable.dims, *found)

    if isinstance(obj, xarray.Variable):
        return changed(None, obj)
    result = obj.assign_coords(
        {name: changed(name, x.variable) for name, x in obj.coords.items() if name not in obj.xindexes}
    )
    if isinstance(obj, xarray.Dataset):
        return result.assign({name: changed(name, x.variable) for name, x in obj.data_vars.items()})
    variable = changed(obj.name, obj.variable)
    result = result.copy(deep=False, data=variable.data)
    result.attrs, result.encoding = dict(variable.attrs), dict(variable.encoding)
    return result


def _quantized(name: Any, variable: Any) -> tuple[Any, dict[str, Any], dict[str, Any]] | None:
    """The data, attributes and encoding. The encoding keeps the packing as the file had it, in float64 too."""
    is_raw = variable.dtype.kind in "iu"
    packing = {key: x for key, x in (variable.attrs if is_raw else variable.encoding).items() if key in PACKING}
    stored = np.dtype(variable.dtype if is_raw else variable.encoding.get("dtype", F32)).newbyteorder("=")
    if variable.dtype.kind == "f" and variable.attrs.keys() & PACKING[:2]:
        notices.warn(f"{name!r} is left as it is, with its packing not applied: it is packed in {variable.dtype}")
        return None
    if variable.dtype.kind not in "iuf" or stored.kind not in "iu" or not packing.keys() & PACKING[:2]:
        return None
    if _held(variable) is not None:
        return None
    dtype = _meant(stored, packing)
    if dtype.name not in FORMATS:
        notices.warn(f"{name!r} is left as it is: it is packed in {dtype}, for which there is no storage")
        return None
    wrap = functools.partial(_wrapped, qtype=_qtype(stored, packing), gaps=_gaps(stored, packing), packing=packing)
    data = variable.data
    if variable.chunks is None:
        data = wrap(np.asarray(data))
    else:
        meta = wrap(np.empty((0,) * variable.ndim if variable.ndim else 0, dtype))
        QArray._token(meta)  # which makes the type known to Dask
        data = data.map_blocks(wrap, dtype=F32, meta=meta)
    attrs = {key: x for key, x in variable.attrs.items() if key not in PACKING}
    return data, attrs, {**variable.encoding, **packing, "dtype": stored}


def _meant(stored: DType, packing: Mapping[str, Any]) -> DType:
    """netCDF 3 has no unsigned types, and OPeNDAP no signed bytes."""
    kind = {"true": "u", "false": "i"}.get(str(packing.get("_Unsigned")).lower(), stored.kind)
    return np.dtype(f"{kind}{stored.itemsize}")


def _number(packing: Mapping[str, Any], key: str, default: float) -> float:
    array = np.asarray(packing.get(key, default))
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"its {key} must be one number; got {packing[key]!r}")
    return float(array.item())


def _gaps(stored: DType, packing: Mapping[str, Any]) -> list[int]:
    """The codes that stand for no value. Files give them in the stored type or in the meant one."""
    dtype, found = _meant(stored, packing), []
    for key in ("_FillValue", "missing_value"):
        given = np.asarray([] if packing.get(key) is None else packing[key])
        if given.dtype.kind not in "iuf":
            raise ValueError(f"its {key} must be a number; got {packing[key]!r}")
        for number in given.ravel().tolist():
            if number % 1 == 0 and any(np.iinfo(kind).min <= number <= np.iinfo(kind).max for kind in (stored, dtype)):
                found.append(int(np.int64(number).astype(dtype)))
    return list(dict.fromkeys(found))


def _qtype(stored: DType, packing: Mapping[str, Any]) -> QType:
    scale, intercept = _number(packing, "scale_factor", 1), _number(packing, "add_offset", 0)
    return QType(_meant(stored, packing), scale, intercept=intercept, missing=next(iter(_gaps(stored, packing)), None))


def _wrapped(data: Array, qtype: QType, gaps: list[int], packing: Mapping[str, Any]) -> QArray:
    data, dtype = np.asarray(data), np.dtype(qtype.storage)
    if data.dtype.kind == "f":
        codes = _encoded(data, qtype, packing)
    else:
        codes = np.require(data, data.dtype.newbyteorder("="), "A").view(dtype)
    if len(gaps) > 1 and (others := np.isin(codes, gaps[1:])).any():
        codes = np.where(others, dtype.type(gaps[0]), codes)
    return QArray(codes, qtype.scale, intercept=qtype.intercept, missing=qtype.missing, copy=False)


def _encoded(values: Array, qtype: QType, packing: Mapping[str, Any]) -> Array:
    """In float64, as the values may have been decoded."""
    codes, limits = np.empty(values.shape, qtype.storage), np.iinfo(qtype.storage)
    scale, intercept = _number(packing, "scale_factor", 1), _number(packing, "add_offset", 0)
    for box in boxes(values.shape, _PIECE) if values.size else ():
        key: Any = (*(slice(span.start, span.stop) for span in box), ...)
        steps = (values[key].astype(np.float64) - intercept) / scale
        whole = np.rint(steps if qtype.missing is None else np.where(np.isnan(steps), qtype.missing, steps))
        # Decoding rounded each value, and editing since may have taken it off the grid.
        slack = 4 * float(np.finfo(F32).eps) * (abs(steps) + abs(intercept / scale) + 1)
        is_off = (abs(steps - whole) > slack) | (np.rint(steps) == qtype.missing)
        if not ((limits.min <= whole) & (whole <= limits.max)).all() or is_off.any():
            raise ValueError(
                f"it has values that its encoding, in {qtype.storage}, cannot hold; use quantize, or open the file "
                "with mask_and_scale=False"
            )
        codes[key] = whole
    return codes


def _held(variable: Any) -> QArray | None:
    """Its QArray, or the one that describes its chunks. Nothing is loaded."""
    data = getattr(variable._data, "_meta", variable._data)
    return data if isinstance(data, QArray) else None


def _packed(name: Any, variable: Any) -> tuple[Any, dict[str, Any], dict[str, Any]] | None:
    if (q := _held(variable)) is None:
        return None
    qtype, storage = q.qtype, q._tensor.format
    encoding = {key: x for key, x in variable.encoding.items() if key not in (*PACKING, "dtype")}
    packing = {key: x for key, x in variable.encoding.items() if key in PACKING}
    stored = np.dtype(variable.encoding.get("dtype", F32))
    dropped: tuple[str, ...] = (*PACKING, *_VALID)
    if storage.is_float:
        packing, stored = {}, F32
    elif not storage.is_uniform:
        raise ValueError("its codes are not evenly spaced, as CF packing's are; use q.requantize('int16') first")
    elif qtype.axis is not None:
        raise ValueError(f"it has several scales, and CF packing has one; use q.requantize({qtype.storage!r}) first")
    elif (
        stored.kind not in "iu"
        or _meant(stored, packing).name != qtype.storage
        or _key(_qtype(stored, packing)) != _key(qtype)
    ):
        packing, stored = _packing(qtype), storage.unpacked
        if variable.chunks is None and (fill := _spare_fill(q)) is not None:
            packing["_FillValue"] = fill
    else:
        dropped = PACKING
    masked = None if "_FillValue" in packing or dropped is PACKING else _DEFAULT_FILLS.get(stored.name)
    unwrap = functools.partial(_codes, qtype=qtype, stored=stored, masked=masked)
    data = variable.data
    data = unwrap(data) if variable.chunks is None else data.map_blocks(unwrap, meta=np.empty((0,) * q.ndim, stored))
    return data, {key: x for key, x in variable.attrs.items() if key not in dropped} | packing, encoding


def _spare_fill(q: QArray) -> Any:
    """A code that is not in use, if the default fill is."""
    storage, fill = q._tensor.format, _DEFAULT_FILLS.get(q._tensor.format.name)
    if fill is None or storage.missing is not None or not ((codes := q._tensor.codes.read()) == fill).any():
        return None
    used = np.unique(codes).astype(np.int64)
    free = np.setdiff1d([storage.low, *used + 1], [*used, storage.high + 1])
    return storage.unpacked.type(free[0]) if free.size else None


def _packing(qtype: QType) -> dict[str, Any]:
    """Readers unpack to the type of these numbers, so they are float32 only where that loses nothing."""
    scale, intercept = qtype.scale, qtype.intercept
    if qtype.offset or qtype._storage.holds_sums:
        scale, intercept = np.float64(scale), np.float64(intercept) - np.float64(scale) * qtype.offset
    fill = {} if qtype.missing is None else {"_FillValue": qtype._storage.unpacked.type(qtype.missing)}
    return {"scale_factor": scale, "add_offset": intercept, **fill}


def _key(qtype: QType) -> tuple[Any, ...]:
    numbers = (np.asarray(x).tobytes() for x in (qtype.scale, qtype.offset, qtype.intercept))
    return qtype.storage, qtype.missing, *numbers


def _codes(q: Any, qtype: QType, stored: DType, masked: int | None) -> Array:
    if qtype._storage.is_float:
        return np.asarray(q, F32)
    if not np.size(q):
        return np.empty(np.shape(q), stored)
    if not isinstance(q, QArray) or _key(q.qtype) != _key(qtype):
        raise ValueError(
            "the chunks have grids of their own, and CF packing has one; put them on one first, as with "
            "array.map_blocks(qa.quantize, qtype), where qtype has a scale"
        )
    codes = q._tensor.codes.read().copy().view(stored)
    if masked is not None and (codes == masked).any():
        notices.warn(f"some netCDF readers will take code {masked} for a missing value; quantize with missing=True")
    return codes
