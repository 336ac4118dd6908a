"""The float types that NumPy lacks. float32 holds all their values exactly."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from .._ir.elements import DType

TYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
