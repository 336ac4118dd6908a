"""The float types that NumPy lacks. float32 holds all their values exactly."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ..._array import QArray
from ..._base.checks import Array
from ..._formats.table import FORMATS
from ..._ir.elements import DType

_NAMES = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn"
TYPES: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name)) for name in _NAMES.split()}


def loaded(array: Array) -> Any:
    """An array of one of those types as a QArray, or as float32 if there is no such storage. Others are kept."""
    if array.dtype.name not in TYPES:
        return array
    if array.dtype.name in FORMATS:
        return QArray(array.view(f"u{array.itemsize}"), 1, storage=array.dtype.name)
    return array.astype(np.float32)
