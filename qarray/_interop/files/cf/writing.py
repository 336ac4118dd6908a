"""Encoding. Codes are made here, since xarray would wrap a value that its encoding no longer holds, in silence."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ...._base import checks
from ...._base.checks import Array
from ...._formats.table import name_of
from ..entries import blaming
from . import chunks
from .packing import GAPS, KEYS, LIMITS, SCALING, Packing, packing_of

_STORAGES = ("int8", "uint8", "int16", "uint16", "int32")
# Where a variable has no `_FillValue`, netCDF's readers mask these.
_DEFAULT_FILLS = {"i1": -127, "u1": 255, "i2": -32767, "u2": 65535, "i4": 1 - 2**31, "u4": 2**32 - 1}


def changes(dataset: xr.Dataset, storage: Any) -> dict[Hashable, xr.Variable]:
    """What `to_cf` replaces."""
    if not isinstance(storage, Mapping):
        bounds = [(x.attrs | x.encoding).get("bounds") for x in dataset.variables.values()]
        fields = [
            name for name, x in dataset.data_vars.items() if x.dtype.kind == "f" and x.ndim and name not in bounds
        ]
        storage = dict.fromkeys(fields if storage is not None else (), storage)
    storages = {name: checks.one_of("storage", name_of(x), _STORAGES) for name, x in storage.items()}
    found = {}
    for name, variable in dataset.variables.items():
        with blaming(f"variable {name!r}"):
            if (encoded := _encoded(variable, storages.get(name))) is not None:
                found[name] = encoded
    return found


def _encoded(variable: Any, storage: str | None) -> xr.Variable | None:
    """None for a variable that xarray writes faithfully itself."""
    given, kind = variable.encoding, variable.dtype.kind
    if storage and kind not in "iuf":
        raise ValueError(f"only numbers can be packed; it holds {variable.dtype}")
    if not storage and chunks.held(variable) is None and not given.keys() & (set(KEYS) - {"_FillValue"}):
        return None
    attrs = {key: x for key, x in variable.attrs.items() if key not in KEYS}
    encoding = {key: x for key, x in given.items() if key not in (*KEYS, "dtype")}
    if kind not in "iuf":  # times, which are counted in the same units, but not packed
        plain = xr.Variable(variable.dims, variable.data, attrs, encoding | {"dtype": np.float64})
        return plain if given.keys() & {*SCALING, "_Unsigned"} else None

    variable = xr.Variable(variable.dims, variable.data)  # which reads it, just once
    original, q = Packing(given.get("dtype", variable.dtype), given).portable(), chunks.held(variable)
    for packing in (original if given.keys() & KEYS else None, None if q is None else packing_of(q)):
        if packing and packing.is_integer and storage in (None, packing.dtype.name):
            # Chunks that still have their file's packing need not be looked at.
            is_sure = (
                packing is original and q is not None and packing.is_that_of(q) and chunks.has_one_packing(variable)
            )
            if checked := packing if is_sure and "_FillValue" in packing.attrs else _checked(variable, packing):
                return xr.Variable(variable.dims, codes_of(variable, checked), attrs | checked.attrs, encoding)
    if storage:
        packing = _fitted(variable, storage)
        return xr.Variable(variable.dims, codes_of(variable, packing, rounds=True), attrs | packing.attrs, encoding)

    variable = variable.copy(data=chunks.mapped(variable, np.array, variable.dtype))
    if not (original.is_integer or original.is_scaled) and given.keys() & KEYS:
        encoding |= {key: x for key, x in original.attrs.items() if key in GAPS}
        if not ((variable < original.low) | (variable > original.high)).any():
            attrs |= {key: x for key, x in original.attrs.items() if key in LIMITS}
    return xr.Variable(variable.dims, variable.data, attrs, encoding)


def codes_of(variable: Any, packing: Packing, rounds: bool = False) -> Any:
    return chunks.mapped(variable, functools.partial(_codes, packing, rounds), packing.stored)


def _codes(packing: Packing, rounds: bool, values: Any) -> Array:
    if (codes := packing.encoded(values, rounds)) is None:
        raise ValueError(
            f"it has values that its encoding, in {packing.dtype}, cannot hold; clear its encoding, and pack it anew "
            "with quantize or to_cf"
        )
    return codes


def _checked(variable: Any, packing: Packing) -> Packing | None:
    """One under which xarray and netCDF4 read the same codes as the same values, if those are the variable's."""
    stored = packing.stored
    reads_as_floats = packing.is_scaled or packing.missing is not None
    needs_fill = reads_as_floats and "_FillValue" not in packing.attrs and stored == packing.dtype
    default = _DEFAULT_FILLS.get(stored.str[1:]) if needs_fill else None
    # The codes that could be the fill: up to 65,536, at the end of the type where the default is.
    ends, count = np.iinfo(stored), min(1 << 8 * stored.itemsize, 1 << 16)
    first = ends.min or ends.max + 1 - count
    spares = np.arange(first, first + count, dtype=stored)

    def used(values: Any) -> Array | None:
        codes = packing.encoded(values)
        return codes if codes is None else np.packbits(np.isin(spares, () if default is None else codes))

    found = chunks.survey(variable, used)
    if any(x is None for x in found):
        return None
    free = spares[np.unpackbits(np.bitwise_or.reduce(found)) == 0]
    if default is None or default in free:
        return packing
    if packing.missing is not None:
        return Packing(stored, packing.attrs | {"_FillValue": packing.missing})
    # Some other code must be the fill. If they are all in use, only a wider type has one.
    stored = stored if free.size else np.dtype(f"i{2 * stored.itemsize}")
    scaling = {key: x for key, x in packing.attrs.items() if key in SCALING}
    return Packing(stored, scaling | {"_FillValue": free[0] if free.size else np.iinfo(stored).min})


def _fitted(variable: Any, storage: str) -> Packing:
    """The codes span its range, but for one at the end, which stands for NaN."""

    def ends(values: Any) -> list[float]:
        numbers = np.asarray(values).astype(np.promote_types(values.dtype, np.float32), copy=False)
        return [float(function.reduce(numbers, None, initial=np.nan)) for function in (np.fmin, np.fmax)]

    low, high = np.nan_to_num(ends(np.array(chunks.survey(variable, ends))), posinf=np.inf, neginf=-np.inf)
    if not np.isfinite([low, high]).all():
        raise ValueError("it has infinite values, which no packing holds")
    codes = np.iinfo(storage)
    first, fill = (codes.min + 1, codes.min) if codes.min else (0, codes.max)
    # Steps finer than float64's own could round past the last code.
    scale = max((high - low) / (codes.max - codes.min - 1), 8 * np.spacing(max(high, -low))) if high > low else 1.0
    return Packing(storage, {"scale_factor": np.float64(scale), "add_offset": low - first * scale, "_FillValue": fill})
