"""The formats that a QArray may have, by the names of their storages."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.checks import one_of
from .._ir import elements
from .floats import BFloat16, Float
from .format import Format
from .integers import Accumulator, Integer

UINT8, INT8, INT32, FLOAT32 = (
    Integer("uint8"),
    Integer("int8"),
    Accumulator("int32"),
    Float("float32", "f4", 0x7F800000),
)

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        UINT8,
        INT8,
        Integer("uint16"),
        Integer("int16"),
        INT32,
        Integer("uint4", elements.UINT4, UINT8),
        Integer("int4", elements.INT4, INT8),
        FLOAT32,
        Float("float16", "f2", 0x7C00),
        BFloat16(),
    )
}


def format_of(value: Any, name: str = "storage") -> Format:
    """The format that a name or a NumPy type stands for."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    return FORMATS[one_of(name, value, FORMATS)]
