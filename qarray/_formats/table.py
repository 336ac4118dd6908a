"""The integer types that hold codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.checks import one_of
from .._ir import elements


@dataclass(frozen=True, eq=False)
class Storage:
    name: str
    dtype: np.dtype[Any]  # of the codes in a buffer
    bits: int
    low: int
    high: int

    @property
    def signed(self) -> bool:
        return self.low < 0

    @property
    def unpacked(self) -> np.dtype[Any]:
        """The type of the codes in an ndarray, and of offsets."""
        return elements.on_host(self.dtype)


def _whole(name: str) -> Storage:
    info = np.iinfo(name)
    return Storage(name, np.dtype(name), info.bits, info.min, info.max)


STORAGES = {name: _whole(name) for name in ("uint8", "int8", "uint16", "int16", "int32")}
STORAGES |= {"uint4": Storage("uint4", elements.UINT4, 4, 0, 15), "int4": Storage("int4", elements.INT4, 4, -8, 7)}
UINT8, INT8, INT32 = STORAGES["uint8"], STORAGES["int8"], STORAGES["int32"]


def storage_of(value: Any, name: str = "storage") -> Storage:
    """The storage that a name or a NumPy integer type stands for."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    return STORAGES[one_of(name, value, STORAGES)]
