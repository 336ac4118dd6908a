"""QType: how codes stand for values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.checks import Array
from .format import Format
from .table import format_of

PICKLE_VERSION = 2  # the newest; each pickle has the oldest that can hold it


class QType:
    """A storage and, optionally, the grid on it: a code stands for ``scale * (code - offset)``.

    Without a scale, the grid is fitted to the data. ``axis`` alone gives one scale per index of that
    axis. With ``block_size``, that axis is cut into blocks and the scale has the array's rank.
    ``symmetric`` chooses how to fit: by default signed storage is symmetric and unsigned is not.
    A float storage has scale 1, and nothing to fit.
    """

    __module__ = "qarray"
    __slots__ = ("_axis", "_block_size", "_hash", "_named", "_offset", "_scale", "_storage", "_symmetric")

    def __init__(
        self,
        storage: Any,
        scale: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        *,
        axis: int | None = None,
        block_size: int | None = None,
        symmetric: bool | None = None,
        zero_point: ArrayLike | None = None,
    ) -> None:
        self._storage = format_of(storage)
        self._axis = None if axis is None else checks.integer("axis", axis)
        self._block_size = None if block_size is None else checks.integer("block_size", block_size, 1)
        self._hash: int | None = None
        self._named: Any = None  # the engine's views of the scale and offset
        self._scale: Array | None = None
        self._offset: Array | None = None
        self._symmetric: bool | None = None
        offset = either_offset(offset, zero_point)
        if block_size is not None and axis is None:
            raise ValueError("block_size needs the axis to cut into blocks")
        if symmetric is not None and not isinstance(symmetric, (bool, np.bool_)):
            raise TypeError(f"symmetric must be True, False or None; got {symmetric!r}")
        if not self._storage.is_affine:
            if axis is not None or not np.array_equal(1 if scale is None else scale, 1) or np.any(offset):
                raise ValueError(f"{self.storage} holds values as they are: its scale is 1, with no offset or axis")
            scale = 1
        if scale is None:
            if offset is not None:
                raise ValueError("offset needs a scale; leave both out to fit them to the data")
            self._symmetric = self._storage.signed if symmetric is None else bool(symmetric)
            if self._storage.holds_sums and not self._symmetric:
                raise ValueError("symmetric=False is not available for int32, which is always fitted around 0")
            return
        middle = self._storage.middle
        if offset is None:
            offset = middle if symmetric else 0
        self._scale = _checked_scale(scale, self._axis, self._block_size)
        self._offset = _checked_offset(offset, self._scale, self._storage)
        if symmetric and (self._offset != middle).any():
            raise ValueError(f"symmetric {self.storage} has offset {middle}; got offset {offset}")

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
    def axis(self) -> int | None:
        return self._axis

    @property
    def block_size(self) -> int | None:
        return self._block_size

    @property
    def symmetric(self) -> bool | None:
        """How the grid is to be fitted; None when it is given."""
        return self._symmetric

    def _key(self) -> tuple[Any, ...]:
        arrays = [(array.shape, array.tobytes()) for array in (self._scale, self._offset) if array is not None]
        return (self.storage, self._axis, self._block_size, self._symmetric, *arrays)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, QType) else NotImplemented

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self._key())
        return self._hash

    def __repr__(self) -> str:
        return f"QType({self.storage!r}{''.join(', ' + part for part in describe(self))})"

    def __getstate__(self) -> dict[str, Any]:
        names = ("storage", "scale", "offset", "axis", "block_size", "symmetric")
        return {"version": self._storage.version} | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        QType.__init__(self, **pickled_fields(state))


def pickled_fields(state: dict[str, Any]) -> dict[str, Any]:
    fields = dict(state)
    version = fields.pop("version")
    if version > PICKLE_VERSION:
        raise ValueError(f"this pickle has format version {version}; upgrade qarray, which reads {PICKLE_VERSION}")
    return fields


def describe(qtype: QType) -> list[str]:
    """The `name=value` parts of a repr that follow the storage."""
    parts = []
    if not qtype._storage.is_affine:
        return []
    if qtype.scale is not None:
        offset: Any = qtype.offset if np.any(qtype.offset) else np.int32(0)
        for name, value in (("scale", qtype.scale), ("offset", offset)):
            text = np.array2string(value, separator=", ", threshold=6, edgeitems=2) if value.ndim else str(value)
            parts.append(f"{name}={' '.join(text.split())}")
    elif qtype.symmetric != qtype._storage.signed:
        parts.append(f"symmetric={qtype.symmetric}")
    layout = (("axis", qtype.axis), ("block_size", qtype.block_size))
    return parts + [f"{name}={value}" for name, value in layout if value is not None]


def as_qtype(value: Any) -> QType:
    return value if isinstance(value, QType) else _to_fit(format_of(value, "qtype").name)


_to_fit = functools.cache(QType)


def either_offset(offset: Any, zero_point: Any) -> Any:
    if offset is not None and zero_point is not None:
        raise TypeError("offset and zero_point are the same thing; give one of them")
    return zero_point if offset is None else offset


def _checked_scale(value: ArrayLike, axis: int | None, block_size: int | None) -> Array:
    given = checks.real_array("scale", value)
    with np.errstate(over="ignore", under="ignore"):
        scale = given.astype(np.float32)
    bad = ~(np.isfinite(scale) & (scale > 0))
    if bad.any():
        where = f" at index {checks.first_index(bad)}" if scale.ndim else ""
        raise ValueError(f"scale must be positive and finite in float32; got {given[bad][0]}{where}")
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
    if offset.size != 1 and offset.shape != scale.shape:
        raise ValueError(f"offset must be one number or have the scale's shape {scale.shape}; got {offset.shape}")
    return _frozen(offset.reshape(()) if offset.size == 1 else offset, scale.shape)


def _frozen(array: Array, shape: tuple[int, ...]) -> Array:
    """Backed by bytes, so that no flag can make it writable again."""
    return np.broadcast_to(np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape), shape)
