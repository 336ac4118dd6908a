"""The formats that a QArray may have, by the names of their storages."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._base import checks
from .._ir.elements import PACKED, UINT4
from .._ir.expr import F32
from .codebooks import Codebook, Minifloat
from .floats import BFloat16, Float
from .format import Format
from .integers import Accumulator, Integer

UINT8, INT8, FLOAT32 = Integer("uint8"), Integer("int8"), Float("float32", "f4", 0x7F800000)
INT32 = Accumulator("int32")
# Quantiles of the normal distribution, from Dettmers and others, "QLoRA" (2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        UINT8,
        INT8,
        Integer("uint16"),
        Integer("int16"),
        INT32,
        *(Integer(name, dtype, INT8 if name[0] == "i" else UINT8) for name, dtype in PACKED.items()),
        FLOAT32,
        Float("float16", "f2", 0x7C00),
        BFloat16(),
        Minifloat("float8_e4m3fn", UINT8.dtype, 3, (math.nan,)),
        Minifloat("float8_e5m2", UINT8.dtype, 2, (math.inf, math.nan, math.nan, math.nan)),
        Minifloat("float4_e2m1fn", UINT4, 1, (), INT8),
        Codebook("nf4", UINT4, np.array(_NF4), INT8),
    )
}


def name_of(value: Any) -> Any:
    """Of a NumPy type. Anything else is left as it is."""
    is_type = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return np.dtype(value).name if is_type else value


def format_of(value: Any, name: str = "storage", table: Any = None, others: Iterable[str] = ()) -> Format:
    """The format that a name or a NumPy type stands for, with any table of values. An error also lists the `others`."""
    value = name_of(value)
    storage = FORMATS[
        value if type(value) is str and value in FORMATS else checks.one_of(name, value, [*FORMATS, *others])
    ]
    if table is None:
        return storage
    if not storage.is_uniform or storage.signed or storage.bits > 8:
        raise ValueError(f"a table is indexed by codes of uint1 to uint8; got {storage.name}")
    with np.errstate(over="ignore", under="ignore"):
        entries = checks.real_array("table", table).astype(F32)
    if entries.ndim != 1 or not 2 <= len(entries) <= storage.high + 1:
        most = storage.high + 1
        raise ValueError(f"a table for {storage.name} must be 1-D, with 2 to {most} values; got shape {entries.shape}")
    if not 1e-18 < abs(entries).max() < 1e18 or entries.min() == entries.max():
        raise ValueError("table must hold finite values, not all equal, the largest between 1e-18 and 1e18 in size")
    return _tabled(storage, entries.tobytes())


@functools.cache
def _tabled(storage: Format, entries: bytes) -> Format:
    return Codebook(storage.name, storage.dtype, np.frombuffer(entries, F32), INT8, is_named=False)


SIGNS = format_of("uint1", table=(-1, 1))
# GGML's values for its non-linear 4-bit codes.
IQ4_NL = format_of("uint4", table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
