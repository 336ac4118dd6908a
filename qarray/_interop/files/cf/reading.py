"""Decoding. xarray does it all, except that packed variables become QArrays and that valid ranges are applied."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import xarray as xr
from xarray.conventions import encode_cf_variable

from ...._base import notices
from ...._base.foreign import PACKING
from ...._ir.expr import F32
from . import chunks
from .packing import GAPS, KEYS, LIMITS, SCALING, Packing
from .writing import codes_of


def decoded(raw: xr.Dataset, mask_and_scale: Any = True, **decoders: Any) -> xr.Dataset:
    """`xarray.decode_cf`, with QArrays. Nothing is read but the coordinates that have indexes, and some times."""
    given, packings, applies = dict(raw.copy().variables), dict[Hashable, Packing](), dict[Hashable, bool]()
    for name, variable in given.items():
        applies[name] = mask_and_scale.get(name, True) if isinstance(mask_and_scale, Mapping) else mask_and_scale
        if applies[name] and variable.dtype.kind in "iuf" and variable.attrs.keys() & KEYS:
            # An index cannot have gaps, and the limits of what xarray has already scaled are in other units.
            has_limits = variable.dims != (name,) and not variable.encoding.keys() & SCALING
            attrs = {key: x for key, x in variable.attrs.items() if has_limits or key not in LIMITS}
            try:
                packings[name] = Packing(variable.dtype, attrs)
            except ValueError as error:
                notices.warn(f"variable {name!r} is as stored, with its packing not applied: {error}")
                applies[name] = False
            else:
                given[name] = _with_one_gap(variable, packings[name])
    prepared = xr.Dataset(given, attrs=raw.attrs)
    found = xr.decode_cf(prepared, mask_and_scale=applies, **decoders)  # type: ignore[arg-type]
    for name, packing in packings.items():
        variable = found.variables[name]
        if variable.dtype.kind in "iuf" and variable.dims != (name,) and packing.qtype() is not None:
            data = chunks.mapped(raw.variables[name], packing.quantized, F32)
            found[name] = chunks.Unread(variable.dims, data, variable.attrs, variable.encoding)
    found.encoding = raw.encoding
    found.set_close(raw.close)
    return found


def _with_one_gap(variable: Any, packing: Packing) -> xr.Variable:
    """Limits that are applied go to the encoding, like the other attributes, so that no result inherits them."""
    limits = {key: x for key, x in packing.attrs.items() if key in LIMITS}
    replaced = (*limits, *GAPS) if packing.is_integer or packing.missing is not None else limits
    attrs = {key: x for key, x in (variable.attrs | packing.attrs).items() if key not in replaced}
    attrs |= {key: x for key, x in packing.attrs.items() if key in GAPS}
    data = chunks.mapped(variable, packing.merged, packing.stored)
    return xr.Variable(variable.dims, data, attrs, variable.encoding | limits)


def changes(dataset: xr.Dataset) -> dict[Hashable, xr.Variable]:
    """What `from_cf` replaces, in a Dataset that xarray may have decoded wholly, in part, or not at all."""
    stored = {name: _as_stored(name, x) for name, x in dataset.variables.items() if chunks.held(x) is None}
    raw = {name: x for name, x in stored.items() if x.dtype.kind in "iuf"}
    for name, variable in raw.items():
        if (
            variable.attrs.keys() & SCALING
            and variable is dataset.variables[name]
            and chunks.has_several_files(variable)
        ):
            notices.warn(
                f"variable {name!r} comes from several files, and xarray has kept only the first one's packing; "
                'open them with engine="qarray", which gives each its own'
            )
    times = {name: _has_readable_times(x) for name, x in raw.items()}
    bases = xr.Dataset({name: x.to_base_variable() for name, x in raw.items()})
    found = decoded(bases, decode_times=times, decode_coords=False).variables
    return {
        name: found[name]
        for name, x in raw.items()
        if x is not dataset.variables[name]
        or (x.dtype, x.attrs.keys()) != (found[name].dtype, found[name].attrs.keys())
    }


def _as_stored(name: Hashable, variable: Any) -> Any:
    """Undoes xarray's decoding where a QArray can hold the codes, or where it took undecoded codes for times."""
    if variable.dtype.kind in "mMO" and variable.attrs.keys() & PACKING and "units" in variable.encoding:
        return encode_cf_variable(variable.to_base_variable(), name=name)
    if variable.dtype.kind != "f" or variable.dims == (name,) or "dtype" not in variable.encoding:
        return variable
    if chunks.has_several_files(variable):  # its encoding is only the first one's
        return variable
    packing = Packing(variable.encoding["dtype"], variable.encoding)
    if Packing(packing.stored, variable.attrs | variable.encoding).qtype() is None:
        return variable
    try:
        codes = codes_of(variable, packing)
    except ValueError as error:
        raise ValueError(f"variable {name!r}: {error}") from None
    encoding = {key: x for key, x in variable.encoding.items() if key not in KEYS}
    return xr.Variable(variable.dims, codes, variable.attrs | packing.attrs, encoding)


def _has_readable_times(variable: xr.Variable) -> bool:
    """A file with units such as "months since 2000" has to be opened with its times left as numbers."""
    attrs = {key: variable.attrs[key] for key in ("units", "calendar") if key in variable.attrs}
    with contextlib.suppress(ValueError):
        xr.coders.CFDatetimeCoder().decode(xr.Variable((), 0, attrs))
        return True
    return False
