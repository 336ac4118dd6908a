"""Whether a line gave NumPy's result for the dequantized operands."""

from __future__ import annotations

from typing import Any

import numpy as np

import qarray as qa

# Of the largest result. NumPy's own float32 sums of millions of terms are no closer than this.
_SHARE = 1e-3


def agrees(line: str, found: Any, expected: Any, values: dict[str, Any]) -> bool:
    if isinstance(expected, (tuple, list)):
        return len(found) == len(expected) and all(agrees(line, *pair, values) for pair in zip(found, expected))
    if not isinstance(expected, (np.ndarray, np.generic, float)):
        return bool(found == expected)
    if np.shape(found) != np.shape(expected) or np.asarray(found).dtype != np.asarray(expected).dtype:
        return False
    if "empty_like" in line:
        return True
    if "argsort" in line or "argpartition" in line:  # equal values may come in any order
        source = values["a" if np.ndim(found) == 2 else "v"]
        if not (np.sort(found) == np.arange(found.shape[-1])).all():
            return False
        found, expected = (np.take_along_axis(source, x, -1) for x in (found, expected))
    if "partition" in line:
        kth = len(found) // 2 if "len" in line else 5 if "5" in line else 2
        found, expected = (
            np.concatenate([np.sort(part) for part in np.split(x, [kth, kth + 1], -1)], -1)
            for x in (np.asarray(found), expected)
        )
    if np.asarray(expected).dtype.kind not in "fc":
        return np.array_equal(found, expected)
    allowed = _SHARE * np.abs(expected).max(initial=0, where=np.isfinite(expected)) + _rounding(line, found)
    if not np.ndim(expected):  # a sum may cancel, and leave only NumPy's own rounding
        allowed += _SHARE**2 * np.sqrt(values["a"].size) * np.abs(values["a"]).max()
    return np.allclose(np.asarray(found), expected, 0, allowed, equal_nan=True)


def _rounding(line: str, found: Any) -> float:
    """Values that are written to an array are rounded to its storage. Two writes round twice."""
    if not isinstance(found, qa.QArray) or found.qtype.storage == "float32":
        return 0
    is_written = not {"t"}.isdisjoint(compile(line, "", "exec").co_names)
    return float(np.abs(found.scale).max()) * (1 + line.count(";")) if is_written else 0
