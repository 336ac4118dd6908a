"""Text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(f"{cell:{side}{n}}" for cell, side, n in zip(row, align, widths)).rstrip() for row in rows]


def printable(name: object) -> str:
    """Names come from files, and may hold line breaks or a terminal's escape codes. Those are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(name))
