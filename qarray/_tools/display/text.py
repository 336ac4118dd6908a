"""Text for a terminal."""

from __future__ import annotations

import numbers
from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(f"{cell:{side}{n}}" for cell, side, n in zip(row, align, widths)).rstrip() for row in rows]


def printable(name: object) -> str:
    """Names come from files, and may hold line breaks or a terminal's escape codes. Those are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(name))


def in_bytes(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def extent(low: float, high: float) -> str:
    """Integers are written in full, and floats with enough digits to tell the two apart."""
    if isinstance(low, numbers.Integral):
        return str(low) if low == high else f"{low} to {high}"
    return " to ".join(dict.fromkeys(ends(low, high)))


def ends(low: float, high: float) -> tuple[str, str]:
    size = max(abs(float(low)), abs(float(high)))
    digits = 8 if 0 < float(high) - float(low) < size / 1000 or 1e5 <= size < 1e8 else 5
    return f"{low + 0:.{digits}g}", f"{high + 0:.{digits}g}"  # adding 0 turns -0.0 into 0.0
