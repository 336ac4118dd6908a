"""QType: how codes stand for values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base import checks
from .._base.checks import Array
from .._ir.elements import POWER
from .._ir.expr import F32, DType
from . import scales
from .format import Format
from .schemes import SCHEMES, Scheme
from .table import format_of

PICKLE_VERSION = 4


class QType:
    """How codes stand for values: ``scale * (code - offset) + intercept``. It is immutable and hashable.

    A QType without a scale asks for one to be fitted to the data. Wherever a QType is taken, a storage's name will do.

    Parameters
    ----------
    storage
        The codes' format: ``"int2"`` to ``"int8"``, ``"uint1"`` to ``"uint8"``, ``"int16"``, ``"uint16"``, ``"int32"``,
        a small float such as ``"float8_e4m3fn"``, ``"nf4"``, or a scheme such as ``"q4_0"``. ``"float32"``,
        ``"float16"`` and ``"bfloat16"`` hold values as they are.
    scale
        The distance between neighbouring values: a number, or an array with one for each channel or block.
    offset, zero_point
        Two names for the code that stands for zero.
    axis
        Gives each index of this axis its own scale.
    block_size
        Cuts ``axis`` into blocks of this length, each with its own scale. The scale then has the array's rank.
    symmetric
        Whether a fitted range is centred on zero. By default it is for signed storages of 4 bits or more.
    intercept
        A real number, or one for each scale, that is added to the values.
    include_zero
        False fits only the data's own range, with an intercept. That suits data far from zero.
    missing
        The code that reads as NaN, or True to have one chosen.
    elastic
        Whether the scale follows what is written to the array. By default it does unless it was given.
    table
        The value of each code, which then stands for ``scale * table[code]``.
    scale_dtype
        How scales are stored: ``"float32"``, ``"float16"``, ``"bfloat16"`` or ``"float8_e8m0fnu"``.
    signed_scale
        Whether scales may be negative.

    Examples
    --------
    >>> qtype = qa.QType("uint8", scale=0.5, offset=128)
    >>> qa.quantize([-1, 0, 1000], qtype).codes
    array([126, 128, 255], dtype=uint8)
    """

    __module__ = "qarray"
    __slots__ = (
        "_axis",
        "_block_size",
        "_elastic",
        "_hash",
        "_intercept",
        "_named",
        "_offset",
        "_scale",
        "_scales",
        "_scheme",
        "_storage",
        "_symmetric",
    )

    def __init__(
        self,
        storage: DTypeLike,
        scale: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        *,
        axis: int | None = None,
        block_size: int | None = None,
        symmetric: bool | None = None,
        zero_point: ArrayLike | None = None,
        intercept: ArrayLike | None = None,
        include_zero: bool | None = None,
        missing: bool | int | None = None,
        elastic: bool | None = None,
        table: ArrayLike | None = None,
        scale_dtype: DTypeLike | None = None,
        signed_scale: bool | None = None,
    ) -> None:
        self._scheme: Scheme | None = SCHEMES.get(storage) if isinstance(storage, str) else None
        if (scheme := self._scheme) is not None:
            given = (scale, offset, symmetric, zero_point, intercept, include_zero, missing, table)
            if any(x is not None for x in (*given, scale_dtype, signed_scale)) or block_size not in (
                None,
                scheme.block,
            ):
                raise ValueError(f"the scheme {storage!r} settles all but axis; name a storage to choose the rest")
            base, self._scales = scheme.storage.base, scheme.scales
            axis, block_size = -1 if axis is None else axis, scheme.block
            include_zero, signed_scale = not scheme.storage.has_intercept, scheme.storage.has_signed_scale
            symmetric = include_zero
        else:
            base, self._scales = format_of(storage, table=table, others=SCHEMES), scales.type_of(scale_dtype)
        self._axis = None if axis is None else checks.integer("axis", axis)
        self._block_size = None if block_size is None else checks.integer("block_size", block_size, 1)
        self._hash: int | None = None
        self._named: Any = None  # the engine's views of the parameters
        self._scale: Array | None = None
        self._offset: Array | None = None
        self._intercept: Array | None = None
        self._symmetric: bool | None = None
        offset = either_offset(offset, zero_point)
        if block_size is not None and axis is None:
            raise ValueError("block_size needs the axis to cut into blocks")
        flags = {"symmetric": symmetric, "include_zero": include_zero, "elastic": elastic, "signed_scale": signed_scale}
        for name, flag in flags.items():
            if flag is not None and not isinstance(flag, (bool, np.bool_)):
                raise TypeError(f"{name} must be True, False or None; got {flag!r}")
        if base.is_float:
            if axis is not None or not np.array_equal(1 if scale is None else scale, 1) or np.any(offset):
                raise ValueError(f"{base.name} holds values as they are: its scale is 1, with no offset or axis")
            if np.any(intercept) or not isinstance(missing, (bool, np.bool_, type(None))):
                raise ValueError(f"{base.name} holds values as they are, NaN too: it has no intercept or missing code")
            if signed_scale or self._scales != F32:
                raise ValueError(f"{base.name} holds values as they are, with no scale to store")
            scale, missing = 1, None
        lacks_zero = include_zero is not None and not include_zero
        if not (base.is_float or base.is_uniform):
            is_asymmetric = lacks_zero or (symmetric is not None and not symmetric)
            missing = None if missing is False or (missing is True and base.keeps_nan) else missing
            if is_asymmetric or np.any(offset) or np.any(intercept) or missing is not None:
                raise ValueError(
                    f"{'a table' if base.table else base.name} has only a scale: "
                    "it is symmetric, with no offset, intercept or missing code"
                )
            intercept = None
        if base.is_uniform and base.bits == 1 and (symmetric or (missing is not None and missing is not False)):
            raise ValueError("uint1 has too few codes to be symmetric or to have a missing one; 'binary' keeps signs")
        if signed_scale and self._scales == POWER:
            raise ValueError("float8_e8m0fnu has no sign, so it cannot hold a signed scale")
        if lacks_zero and symmetric:
            raise ValueError("symmetric=True fits a range around zero, which include_zero=False leaves out")
        code = _checked_missing(missing, base)
        self._storage = base.with_flags(missing=code, has_intercept=lacks_zero, has_signed_scale=bool(signed_scale))
        self._elastic = not base.is_float and bool(scale is None if elastic is None else elastic)
        if scale is None:
            if offset is not None or np.any(intercept):
                name = "intercept" if offset is None else "offset"
                raise ValueError(f"{name} needs a scale; leave both out to fit them to the data")
            self._symmetric = self._storage.is_symmetric if symmetric is None else bool(symmetric)
            if base.holds_sums and not self._symmetric and not lacks_zero:
                raise ValueError("symmetric=False is not available for int32, which is always fitted around 0")
            return
        if offset is None:
            offset = base.middle if symmetric else 0
        scale_may_be_negative = self._storage.scale_may_be_negative or intercept is not None
        self._scale = _checked_scale(
            scale, self._axis, self._block_size, scale_may_be_negative, base.lacks_zero, self._scales
        )
        self._offset = _checked_offset(offset, self._scale, base)
        self._intercept = _checked_intercept(0 if intercept is None else intercept, self._scale)
        if symmetric and (self._offset != base.middle).any():
            raise ValueError(f"symmetric {base.name} has offset {base.middle}; got offset {offset}")
        is_shifted = intercept is not None and (self._intercept.any() or (not signed_scale and (self._scale < 0).any()))
        if is_shifted or (code is not None and (self._offset == code).any()):
            if include_zero:
                raise ValueError("include_zero=True needs a positive scale, no intercept, and an offset not missing")
            self._storage = self._storage.with_flags(has_intercept=True)

    @property
    def storage(self) -> str:
        """The name of the codes' format."""
        return self._storage.name

    @property
    def scale(self) -> Any:
        """A float32 number or read-only array; None when it is to be fitted."""
        return None if self._scale is None else self._scale[()]

    @property
    def offset(self) -> Any:
        """An int32 number or read-only array shaped like the scale; None when it is to be fitted."""
        return None if self._offset is None else self._offset[()]

    zero_point = offset

    @property
    def intercept(self) -> Any:
        """A float32 number or read-only array shaped like the scale; None when it is to be fitted."""
        return None if self._intercept is None else self._intercept[()]

    @property
    def include_zero(self) -> bool:
        """Whether zero has a code, and keeps one in results."""
        return not self._storage.has_intercept

    @property
    def missing(self) -> int | None:
        """The code that reads as NaN."""
        return self._storage.missing

    @property
    def elastic(self) -> bool:
        """Whether an array of this type has a scale that follows what is written to it."""
        return self._elastic

    @property
    def table(self) -> Array | None:
        """The float32 value of each code at scale 1, unless codes are integers or are themselves floats."""
        entries = getattr(self._storage, "entries", None)
        return None if entries is None else _frozen(entries[: self._storage.high + 1], (self._storage.high + 1,))

    @property
    def scale_dtype(self) -> str:
        """How the scales are stored."""
        return scales.NAMES[self._scales]

    @property
    def signed_scale(self) -> bool:
        """Whether a scale may be negative without an intercept."""
        return self._storage.has_signed_scale

    @property
    def axis(self) -> int | None:
        """The axis along which scales vary; None for a single scale."""
        return self._axis

    @property
    def block_size(self) -> int | None:
        """How many elements along ``axis`` share a scale; None without blocks."""
        return self._block_size

    @property
    def symmetric(self) -> bool | None:
        """How the grid is to be fitted; None when it is given."""
        return self._symmetric

    def _key(self) -> tuple[Any, ...]:
        arrays = [(x.shape, x.tobytes()) for x in (self._scale, self._offset, self._intercept) if x is not None]
        traits = traits_of(self._storage, self._scales).items()
        return (name_of(self), *traits, self._axis, self._block_size, self._symmetric, self._elastic, *arrays)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, QType) else NotImplemented

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self._key())
        return self._hash

    def __repr__(self) -> str:
        return f"QType({name_of(self)!r}{''.join(', ' + part for part in describe(self))})"

    def __getstate__(self) -> dict[str, Any]:
        if self._scheme is not None:
            return {
                "version": PICKLE_VERSION,
                "storage": self._scheme.name,
                "axis": self._axis,
                "elastic": self._elastic,
            }
        names = ("storage", "scale", "offset", "axis", "block_size", "symmetric", "elastic")
        return {"version": PICKLE_VERSION} | {name: getattr(self, name) for name in names} | additions(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        QType.__init__(self, **pickled_fields(state))


QTypeLike = QType | DTypeLike


def name_of(qtype: QType) -> str:
    """Of its scheme, or else of its storage."""
    return qtype._scheme.name if qtype._scheme else qtype.storage


def traits_of(storage: Format, scale_type: DType = F32) -> dict[str, Any]:
    """The keywords of QType that give those from a storage's name. Those that have their defaults are left out."""
    found: dict[str, Any] = {"include_zero": False} if storage.has_intercept else {}
    if storage.missing is not None:
        found["missing"] = storage.missing
    more = {
        "table": storage.table,
        "scale_dtype": scale_type != F32 and scales.NAMES[scale_type],
        "signed_scale": storage.has_signed_scale,
    }
    return found | {name: value for name, value in more.items() if value}


def additions(qtype: QType) -> dict[str, Any]:
    """The keywords that pickles of version 1 lack."""
    return ({} if qtype.include_zero else {"intercept": qtype.intercept}) | traits_of(qtype._storage, qtype._scales)


def pickled_fields(state: dict[str, Any]) -> dict[str, Any]:
    fields = dict(state)
    version = fields.pop("version")
    if version > PICKLE_VERSION:
        raise ValueError(f"this pickle has format version {version}; upgrade qarray, which reads {PICKLE_VERSION}")
    return fields


def describe(qtype: QType) -> list[str]:
    """The `name=value` parts of a repr that follow the storage."""
    parts = []
    if qtype._storage.is_float:
        return []
    if qtype._scheme is not None:
        return [f"axis={qtype.axis}"] * (qtype.axis != -1) + ["elastic=False"] * (not qtype.elastic)
    named = {"axis": qtype.axis, "block_size": qtype.block_size} | shown_traits(qtype._storage, qtype._scales)
    named["elastic"] = None if qtype.elastic == (qtype.scale is None) else qtype.elastic
    if qtype.scale is not None:
        offset: Any = qtype.offset if np.any(qtype.offset) else np.int32(0)
        numbers = {"scale": qtype.scale, "offset": offset}
        if not qtype.include_zero:
            numbers["intercept"], named["include_zero"] = qtype.intercept, None if np.any(qtype.intercept) else False
        for name, value in numbers.items():
            text = np.array2string(value, separator=", ", threshold=6, edgeitems=2) if value.ndim else str(value)
            parts.append(f"{name}={' '.join(text.split())}")
    elif qtype.include_zero and qtype.symmetric != qtype._storage.is_symmetric:
        parts.append(f"symmetric={qtype.symmetric}")
    return parts + [f"{name}={value}" for name, value in named.items() if value is not None]


def shown_traits(storage: Format, scale_type: DType) -> dict[str, str]:
    found = {name: repr(value) for name, value in traits_of(storage, scale_type).items()}
    if storage.table:
        numbers = [str(np.float32(x)) for x in storage.table]
        found["table"] = f"[{', '.join(numbers if len(numbers) <= 16 else [*numbers[:3], '...', *numbers[-3:]])}]"
    return found


def as_qtype(value: Any) -> QType:
    if isinstance(value, QType):
        return value
    is_scheme = isinstance(value, str) and value in SCHEMES
    return _to_fit(value if is_scheme else format_of(value, "qtype", others=SCHEMES).name)


_to_fit = functools.cache(QType)


def either_offset(offset: Any, zero_point: Any) -> Any:
    if offset is not None and zero_point is not None:
        raise TypeError("offset and zero_point are the same thing; give one of them")
    return zero_point if offset is None else offset


def _checked_scale(
    value: ArrayLike, axis: int | None, block_size: int | None, may_be_negative: bool, may_be_zero: bool, dtype: DType
) -> Array:
    given = checks.real_array("scale", value)
    with np.errstate(over="ignore", under="ignore"):
        scale = given.astype(np.float32)
    bad = ~(np.isfinite(scale) & ((scale != 0 if may_be_negative else scale > 0) | (may_be_zero & (scale == 0))))
    if bad.any():
        where = f" at index {checks.first_index(bad)}" if scale.ndim else ""
        hint = ". Beside an intercept, or with signed_scale=True, it may be negative"
        hint *= bool(not may_be_negative and -np.inf < scale[bad][0] < 0)
        sign = "nonzero" if may_be_negative else "positive"
        raise ValueError(f"scale must be {sign} and finite in float32; got {given[bad][0]}{where}{hint}")
    if not scales.holds(scale, dtype):
        scale = scales.nearest(scale, dtype)
    if axis is None:
        if scale.size != 1:
            raise ValueError(f"a scale of shape {scale.shape} needs an axis")
        scale = scale.reshape(())
    elif block_size is None and scale.ndim != 1:
        raise ValueError(f"with axis={axis}, scale must be 1-D, one per index; got shape {scale.shape}")
    elif block_size is not None:
        checks.axis_of(axis, scale.ndim)
    return _frozen(scale, scale.shape)


def _checked_offset(value: ArrayLike, scale: Array, storage: Format) -> Array:
    offset = checks.integer_array("offset", value, storage.low, storage.high, storage.name).astype(np.int32)
    return _like_the_scale("offset", offset, scale)


def _checked_intercept(value: ArrayLike, scale: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        intercept = checks.real_array("intercept", value).astype(np.float32) + np.float32(0)  # which turns -0 into 0
    if not np.isfinite(intercept).all():
        raise ValueError(f"intercept must be finite in float32; got {np.asarray(value)[~np.isfinite(intercept)][0]}")
    return _like_the_scale("intercept", np.asarray(intercept), scale)


def _checked_missing(value: Any, storage: Any) -> int | None:
    if value is None or isinstance(value, (bool, np.bool_)):
        return storage.usual_missing if value else None
    return int(
        checks.integer_array("missing", checks.integer("missing", value), storage.low, storage.high, storage.name)
    )


def _like_the_scale(name: str, array: Array, scale: Array) -> Array:
    if array.size != 1 and array.shape != scale.shape:
        raise ValueError(f"{name} must be one number or have the scale's shape {scale.shape}; got {array.shape}")
    return _frozen(array.reshape(()) if array.size == 1 else array, scale.shape)


def _frozen(array: Array, shape: tuple[int, ...]) -> Array:
    """Backed by bytes, so that no flag can make it writable again."""
    return np.broadcast_to(np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape), shape)
