"""NumPy's functions that refuse a QArray. Any other that has no handler works on the dequantized values."""

from __future__ import annotations

from typing import Any

from .handlers import named

_REASONS = {
    "it needs integers, and a QArray's values are floats; use q.codes for the codes": """
        bitwise_and bitwise_count bitwise_or bitwise_xor gcd invert lcm left_shift right_shift packbits unpackbits
        ix_ ravel_multi_index unravel_index
    """,
    "it needs dates or times": "busday_count busday_offset datetime_as_string is_busday isnat",
}
REFUSED = {function: reason for reason, names in _REASONS.items() for function in named(names)}


def check_allowed(function: Any, name: str) -> None:
    if function in REFUSED:
        raise TypeError(f"{name} does not take a QArray: {REFUSED[function]}")
