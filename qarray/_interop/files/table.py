"""The table that `python -m qarray inspect` prints. It comes from the file's description of its tensors."""

from __future__ import annotations

from ..._tools.display.text import aligned, printable
from .api import FilePath, opened


def lines(path: FilePath) -> list[str]:
    with opened(path) as contents:
        entries = contents.entries
    rows = [("name", "type", "shape", "bytes", "scales")]
    for name, entry in entries.items():
        note = entry.note if entry.read else f"not loaded: {entry.note}"
        rows.append((printable(name), entry.type, str(entry.shape), f"{entry.nbytes:,}", note))
    table = aligned(rows, "<<<><")
    count, total = len(entries), sum(entry.nbytes for entry in entries.values())
    return [*table, f"{contents.format}: {count:,} tensor{'s' * (count != 1)}, {total:,} bytes"]
