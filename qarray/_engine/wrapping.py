"""Takes a user's codes as they are: masked, or in memory that stays theirs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.checks import Array
from .._formats.format import Format
from .._formats.qtype import QType
from .._ir.view import View


def unmasked(codes: Array, mask: Array, storage: Format, missing: Any) -> tuple[Array, int | None]:
    """The codes with the missing one where they are masked. Unless it is given, it is one that no other element has."""
    if not storage.is_uniform:
        if not storage.keeps_nan:
            raise ValueError("codes has masked elements, but this storage has no code for NaN")
        return np.where(mask, storage.nearest_codes(np.array(np.nan)), codes), None
    if missing is None or isinstance(missing, (bool, np.bool_)):
        if missing is not None and not missing:
            raise ValueError("codes has masked elements, which need a missing code; got missing=False")
        used = np.unique(storage.checked_codes(codes[~mask])).astype(np.int64)
        hidden = codes[mask]
        own: Any = hidden[:1].astype(np.int64) if hidden.min() == hidden.max() and hidden.dtype.kind in "iu" else []
        tried = np.concatenate([own, [QType(storage.name, missing=True).missing], used + 1, used - 1]).astype(np.int64)
        free = tried[~np.isin(tried, used) & (storage.low <= tried) & (tried <= storage.high)]
        if not free.size:
            raise ValueError(
                f"codes has masked elements, but every {storage.name} code is in use; name a wider storage"
            )
        missing = int(free[0])
    missing = QType(storage.name, missing=missing).missing
    return np.where(mask, storage.unpacked.type(missing), codes), missing


def shared(given: Any, codes: Array, storage: Format) -> View:
    """`codes` is what has been made of the `given` object."""
    if storage.dtype != storage.unpacked:
        cause = f"{storage.name} codes are packed"
    elif np.ma.is_masked(given):
        cause = "masked codes must be replaced; pass the plain codes, with missing="
    elif codes.dtype != storage.dtype:
        cause = f"{storage.name} is not their type, {codes.dtype}"
    elif not codes.flags.aligned:
        cause = "they are not aligned"
    elif not codes.size:
        return View.of(codes)
    elif codes.base is None and codes is not given:
        cause = f"they were converted from a {type(given).__name__}"
    else:
        return View.share(codes)
    raise ValueError(f"copy=False cannot share these codes: {cause}")
