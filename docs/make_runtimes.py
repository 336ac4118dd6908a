"""Writes the table in runtimes.md from qarray's own: python docs/make_runtimes.py"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from qarray._interop.runtimes.method import Method
from qarray._interop.runtimes.table import RUNTIMES

PAGE = Path(__file__).with_name("runtimes.md")
LABELS = {"relu": "ReLU, in models", "concatenate": "Joining, in models", "resize": "Bilinear resizing, in models"}
IN_MODELS = "sum abs sqrt rsqrt exp log elu gelu l2_normalize log_softmax"
LABELS |= {op: f"`{op}`, in models" for op in IN_MODELS.split()}


# A runtime's cell only says so where it has the methods of one of these.
ALIKE = {"litert-default": ("xnnpack", "litert"), "tflite-micro": ("litert",), "cmsis-nn": ("tflite-micro",)}


def cell(methods: Sequence[Method]) -> str:
    by_summary: dict[str, list[str]] = {}
    for method in methods:
        for signature in method.signatures:
            *operands, result = (re.sub(r"(?<=[a-z])[a-z]+", "", name) for name in signature)
            written = " x ".join(dict.fromkeys(operands)) + f" to {result}" * (operands[0] != result)
            by_summary.setdefault(method.summary, []).append(written)
    return " ".join(f"{summary}: {', '.join(types)}." for summary, types in by_summary.items())


def entry(name: str, op: str) -> str:
    ours, *others = (cell(RUNTIMES[x].methods.get(op, ())) for x in (name, *ALIKE.get(name, ())))
    return f'As `"{ALIKE[name][others.index(ours)]}"`' if ours and ours in others else ours


def page() -> str:
    rows = [["Operator", *(f'`"{name}"`' for name in RUNTIMES)]]
    for op in dict.fromkeys(op for runtime in RUNTIMES.values() for op in runtime.methods):
        rows.append([LABELS.get(op, f"`{op}`"), *(entry(name, op) for name in RUNTIMES)])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = "".join([head, "|---" * len(rows[0]) + "|\n", *body])
    return re.sub(
        r"^\| Operator \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
