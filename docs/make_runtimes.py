"""Writes the table in runtimes.md from qarray's own: python docs/make_runtimes.py"""

from __future__ import annotations

import re
from pathlib import Path

from qarray._runtimes.method import Method
from qarray._runtimes.table import RUNTIMES

PAGE = Path(__file__).with_name("runtimes.md")
LABELS = {"relu": "ReLU, in models", "concatenate": "Joining, in models", "resize": "Bilinear resizing, in models"}


def types(method: Method) -> str:
    def written(*signature: str) -> str:
        *operands, result = (name.replace("uint", "u").replace("int", "i").replace("float", "f") for name in signature)
        operands = list(dict.fromkeys(operands))
        return " x ".join(operands) + f" to {result}" * (operands[0] != result)

    return ", ".join(written(*signature) for signature in method.signatures)


def page() -> str:
    rows = [["Operator", *(f'`"{name}"`' for name in RUNTIMES)]]
    for op in dict.fromkeys(op for runtime in RUNTIMES.values() for op in runtime.methods):
        cells = ([f"{x.summary}: {types(x)}." for x in runtime.methods.get(op, ())] for runtime in RUNTIMES.values())
        rows.append([LABELS.get(op, f"`{op}`"), *map(" ".join, cells)])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = "".join([head, "|---" * len(rows[0]) + "|\n", *body])
    return re.sub(
        r"^\| Operator \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
