"""What a variable's CF attributes say of its stored numbers: `value = code * scale_factor + add_offset`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...._array import QArray
from ...._base.checks import Array
from ...._base.foreign import PACKING
from ...._formats.qtype import QType
from ...._ir.expr import F32, DType
from ...._ir.view import boxes

SCALING, GAPS = ("scale_factor", "add_offset"), ("_FillValue", "missing_value")
LIMITS = ("valid_range", "valid_min", "valid_max")
KEYS = (*PACKING, *LIMITS)
_PIECE = 1 << 20


class Packing:
    """`stored` is the file's type, and `dtype` the one that is meant, since netCDF 3 has no unsigned types.

    `attrs` say the same as those that were given, but with one code, `missing`, for every kind of gap.
    """

    low: Any
    high: Any

    def __init__(self, stored: Any, given: Mapping[Any, Any]) -> None:
        self.stored = self.dtype = np.dtype(stored).newbyteorder("=")
        self.is_integer = self.stored.kind in "iu"
        self.attrs = {key: given[key] for key in SCALING if key in given}
        self.is_scaled = bool(self.attrs)
        self.scale, self.intercept = _number(given, "scale_factor", 1), _number(given, "add_offset", 0)
        if self.is_integer and self.stored.itemsize > 2:  # in float32, xarray would merge codes, and the fill with them
            self.attrs = {key: np.float64(_number(given, key, 0)) for key in self.attrs}
        if self.is_integer and (sign := str(given.get("_Unsigned")).lower()) in ("true", "false"):
            self.dtype = np.dtype(f"{'u' if sign == 'true' else 'i'}{self.stored.itemsize}")
            self.attrs["_Unsigned"] = sign
        self._gaps = list(dict.fromkeys(code for key in GAPS for code in self._codes(given.get(key))))
        self.missing = self._gaps[0] if self._gaps else None

        # Like xarray, plain integers with no fill stay integers, and so cannot be masked.
        self._ends = (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.is_integer else (-np.inf, np.inf)
        can_be_masked = self.is_scaled or self._gaps or not self.is_integer
        self.low, self.high = self._limits(given) if can_be_masked else self._ends
        self.has_limits = (self.low, self.high) != self._ends
        if self.has_limits:
            self.attrs |= {key: given[key] for key in LIMITS if key in given}
            if self.missing is None and self.is_integer:
                self.missing = self._ends[self.low == self._ends[0]]
        if self.missing is not None:
            fill = np.array(self.missing, self.dtype).view(self.stored)[()]
            self.attrs |= dict.fromkeys([key for key in GAPS if self._codes(given.get(key))] or GAPS[:1], fill)

    def _codes(self, value: Any) -> list[Any]:
        """Those of an attribute's numbers that the data can equal. Files give them in either type."""
        numbers = np.ravel(value).tolist() if np.asarray(value).dtype.kind in "iuf" else []
        if not self.is_integer:
            with np.errstate(over="ignore"):
                return [number for number in numbers if float(self.dtype.type(number)) == number]
        found = []
        for number in numbers:
            for kind in (self.dtype, self.stored):
                if number % 1 == 0 and np.iinfo(kind).min <= number <= np.iinfo(kind).max:
                    found.append(np.array(int(number), kind).view(self.dtype).item())
                    break
        return found

    def _limits(self, given: Mapping[Any, Any]) -> tuple[Any, Any]:
        """CF gives them the data's own type. Floats beside integers are in other units, and the reverse is stale."""
        usable = [
            key for key in LIMITS if key in given and (np.asarray(given[key]).dtype.kind != "f") == self.is_integer
        ]
        both, least, most = (self._codes(given[key]) if key in usable else [] for key in LIMITS)
        low, high = both if len(both) == 2 else (max([*least, self._ends[0]]), min([*most, self._ends[1]]))
        return (low, high) if low <= high else self._ends

    def portable(self) -> Packing:
        """Signed codes are stored as signed, since netCDF4 ignores `_Unsigned="false"`."""
        if (self.stored.kind, self.dtype.kind) != ("u", "i"):
            return self
        numbers = {key: np.array(self._codes(x), self.dtype) for key, x in self.attrs.items() if key in GAPS + LIMITS}
        return Packing(self.dtype, self.attrs | numbers | {"_Unsigned": None})

    def merged(self, stored: Array) -> Array:
        """The numbers with `missing` in every gap. They are copied only if one changes."""
        codes = np.require(stored, self.stored, "A").view(self.dtype)
        if self.has_limits or len(self._gaps) > 1:
            is_gap = (codes < self.low) | (codes > self.high) | np.isin(codes, self._gaps[1:])
            fill = self.dtype.type(np.nan if self.missing is None else self.missing)
            if (is_gap := is_gap & (codes != fill)).any():
                codes = np.where(is_gap, fill, codes)
        return codes.view(self.stored)

    def qtype(self) -> QType | None:
        """The parameters that give xarray's values, or None if float32 could not keep the codes apart."""
        if not (self.is_scaled and self.is_integer) or self.dtype.itemsize > 4 or self.dtype == np.uint32:
            return None
        reach = max(abs(self.scale * end + self.intercept) for end in (self.low, self.high))
        if not (np.finfo(F32).tiny < abs(self.scale) < 1e28 and reach < 1e38):
            return None
        numbers = [np.asarray(self.attrs[key]).dtype for key in SCALING if key in self.attrs]
        if "scale_factor" in self.attrs and set(numbers) == {F32}:
            offset = 0  # xarray does the same arithmetic in float32
        elif np.spacing(F32.type(reach)) > 0.9 * abs(self.scale) or self.high - self.low > 1 << 17:
            return None
        else:
            # Counting from the code nearest zero, the intercept cancels nothing, so small values keep their digits.
            offset = min(max(round(-self.intercept / self.scale), self.low), self.high)
        return QType(
            self.dtype, self.scale, offset, intercept=offset * self.scale + self.intercept, missing=self.missing
        )

    def quantized(self, stored: Array) -> QArray:
        """For a packing that has a `qtype`. The codes are shared if they can be."""
        qtype: Any = self.qtype()
        codes = self.merged(stored).view(self.dtype)
        traits = {"intercept": qtype.intercept, "missing": qtype.missing, "elastic": True}
        return QArray(codes, qtype.scale, qtype.offset, **traits, copy=False)

    def encoded(self, values: Any, rounds: bool = False) -> Array | None:
        """The stored numbers for some values. It is None if one has no code, unless it `rounds` to the nearest."""
        if isinstance(values, QArray) and self.is_that_of(values):
            codes = np.array(values.codes).view(self.stored)
            is_valid = not self.has_limits or np.array_equal(self.merged(codes), codes)
            return codes if is_valid else None
        if values.dtype == self.dtype and not self.is_scaled:
            return np.asarray(values).view(self.stored)
        codes = np.empty(values.shape, self.dtype)
        for box in boxes(values.shape, _PIECE) if values.size else ():
            key: Any = (*(slice(span.start, span.stop) for span in box), ...)
            piece = np.asarray(values[key], np.float64)
            with np.errstate(all="ignore"):
                steps = (piece - self.intercept) / self.scale
                whole = np.rint(steps)
                # Decoding rounded each value, but editing since may have taken it further from its code.
                precision = np.finfo(np.promote_types(values.dtype, F32)).eps
                slack = 4 * precision * (abs(steps) + abs(self.intercept / np.float64(self.scale)) + 1)
                fits = (self.low <= whole) & (whole <= self.high) & (rounds | (abs(steps - whole) <= slack))
            if self.missing is not None:
                fits = np.isnan(piece) | (fits & (whole != self.missing))
            if not fits.all():
                return None
            codes[key] = np.where(np.isnan(piece), self.missing or 0, whole)
        return codes.view(self.stored)

    def is_that_of(self, q: QArray) -> bool:
        """Whether these attributes describe its codes."""
        theirs, ours = q.qtype, self.qtype()
        if theirs.axis is not None or theirs.missing not in (None, self.missing):
            return False
        if ours is not None and _parameters(ours) == _parameters(theirs):
            return True
        own = packing_of(q)
        return own is not None and (own.dtype, own.scale, own.intercept) == (self.dtype, self.scale, self.intercept)


def packing_of(q: QArray) -> Packing | None:
    """The attributes for its codes, if any can describe them."""
    qtype = q.qtype
    if qtype.axis is not None or not qtype._storage.is_uniform:
        return None
    # Readers unpack to the type of these numbers, so they are float32 only where that loses nothing.
    scale, intercept = qtype.scale, qtype.intercept
    if qtype.offset or qtype.storage == "int32":
        scale, intercept = np.float64(scale), np.float64(intercept) - np.float64(scale) * qtype.offset
    stored: DType = qtype._storage.unpacked
    return Packing(stored, {"scale_factor": scale, "add_offset": intercept, "_FillValue": qtype.missing})


def _parameters(qtype: QType) -> tuple[Any, ...]:
    return qtype.storage, qtype.scale, qtype.offset, qtype.intercept


def _number(given: Mapping[Any, Any], key: str, default: float) -> float:
    array = np.asarray(given.get(key, default))
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"its {key} must be one number; got {given[key]!r}")
    return float(array.item())
