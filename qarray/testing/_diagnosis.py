"""Whether another way of rounding would explain a failed assertion. Each function gives lines for its message."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._array import QArray
from .._base.checks import Array
from .._formats.format import FLOAT_RULES, RULES
from .._formats.qtype import QType
from .._ops.creation import quantize
from .._options import options
from ._parameters import per_element

_HALF_UP = "rounding ties up, as floor(t + 0.5) does"
# An error of one code fits a given pair of rules one time in four by chance, so one or two prove nothing.
_LEAST_TIES = 3


def by_rounding(codes: Array, qtype: QType, unrounded: QArray | Array) -> list[str]:
    """Rounds again in every known way, and names those that give every one of the codes."""
    with options(device="numpy"), np.errstate(all="ignore"):
        names = [name for name, rounded in _roundings(qtype, unrounded) if np.array_equal(rounded, codes)]
    if not names:
        return []
    return ["Rounding would explain it. These give exactly the actual codes:", *(f"  {name}" for name in names)]


def _roundings(qtype: QType, unrounded: QArray | Array) -> Iterator[tuple[str, Array]]:
    are_integers = isinstance(unrounded, QArray) and qtype._storage.is_affine and unrounded._tensor.format.is_affine
    for rule in RULES if are_integers else FLOAT_RULES:
        yield f"rounding={rule!r}", quantize(unrounded, qtype, rounding=rule).codes
    if not qtype._storage.is_uniform:
        return
    storage, (scale, offset, intercept) = qtype._storage, per_element(qtype, unrounded.shape)
    x = np.asarray(unrounded, np.float32) - intercept
    t = (x / scale).astype(np.float64)
    mistakes = {_HALF_UP: np.floor(t + 0.5), "rounding down, as >> does": np.floor(t)}
    mistakes["rounding towards zero, as a cast does"] = np.trunc(t)
    if not np.array_equal(by_reciprocal := np.rint(x * (1 / scale)), np.rint(t)):
        mistakes["rounding='half_even' after multiplying by 1 / scale, in place of dividing"] = by_reciprocal
    for name, steps in mistakes.items():
        yield name, np.clip(steps + offset, storage.low, storage.high)


def by_pattern(actual: Array, expected: Array, qtype: QType) -> list[str]:
    """From codes that are at most one apart: supposes a tie between each two that differ, and tries the rules on it."""
    if qtype._storage.holds_sums:  # accumulators are not rounded
        return []
    differ = actual != expected
    offset = per_element(qtype, actual.shape)[1][differ]
    actual, expected = actual[differ] - offset, expected[differ] - offset
    tie = (actual + expected) / 2
    even, away, acl = np.rint(tie), tie + np.sign(tie) / 2, np.rint(tie + offset) - offset
    pairs = {
        "rounding='half_away' in place of 'half_even'": (away, even),
        "rounding='acl' in place of 'half_even'": (acl, even),
        f"{_HALF_UP}, in place of 'half_even'": (tie + 0.5, even),
        "rounding='half_even' in place of 'half_away'": (even, away),
        "rounding='half_even' in place of 'acl'": (even, acl),
    }
    names = [name for name, (a, b) in pairs.items() if (a == actual).all() and (b == expected).all()]
    if not names:
        return []
    if len(np.unique(tie)) < _LEAST_TIES:
        return ["So few differences cannot show whether rounding is the cause. Pass `unrounded=` to find out."]
    return [
        "Another rounding rule would explain every difference, if each lies at a tie (`unrounded=` checks that):",
        *(f"  {name}" for name in names),
    ]
