"""Writes numpy-support.md from the dispatch tables: python docs/make_support.py"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.testing.overrides import get_overridable_numpy_array_functions

from qarray._array import handlers, tables
from qarray._array import methods as _methods
from qarray._ir.operations import UFUNCS

PAGE = Path(__file__).with_name("numpy-support.md")


def name_of(function: object) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}".removeprefix("numpy.")


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names, key=lambda name: ("." in name, name))), 120)


def on_values() -> set[object]:
    """Every function that can be given a QArray, and is in no table."""
    public = [x for module in (np, np.linalg, np.fft) for name, x in vars(module).items() if name in module.__all__]
    overridable = get_overridable_numpy_array_functions()  # which has only those of the modules that are loaded
    found = {x for x in public if isinstance(x, np.ufunc) or (callable(x) and x in overridable)}
    return found - {*UFUNCS, *handlers.ON_DEVICE, *handlers.REARRANGING, *handlers.COUNTING, *tables.REFUSED}


def page() -> str:
    sections = {
        "Runs on the device": (
            "Elementwise, and so also inside `fuse`:\n\n"
            + listed([*(name_of(ufunc) for ufunc, record in UFUNCS.items() if record.basic), "clip", "where"])
            + "\n\nLikewise, by a table of NumPy's values for one array of 8 bits or fewer, and otherwise by the "
            "device's own function:\n\n"
            + listed(name_of(ufunc) for ufunc, record in UFUNCS.items() if not record.basic)
            + "\n\nReductions, running sums, differences, products, gathers and joins:\n\n"
            + listed(set(map(name_of, handlers.ON_DEVICE)) - {"clip", "where"})
        ),
        "Rearranges codes, or needs only the shape": listed(map(name_of, handlers.REARRANGING)),
        "Counts or sorts codes": (
            "These give NumPy's own types. They work on the codes of an array of 16 bits or fewer that has one scale, "
            "and `cov`\nand `corrcoef` also take a scale for each variable. Other arrays, and small ones, are "
            "dequantized.\n\n" + listed(map(name_of, handlers.COUNTING))
        ),
        "Computes on dequantized values": listed(map(name_of, on_values())),
    }
    refused = {name_of(function): reason for function, reason in tables.REFUSED.items()}
    refused |= {f"q.{name}": reason for name, reason in _methods.REFUSED.items()}
    sections["Refused"] = "\n\n".join(
        f"Because {reason}:\n\n{listed(name for name in refused if refused[name] == reason)}"
        for reason in dict.fromkeys(refused.values())
    )
    head = (
        "# NumPy's functions\n\n"
        "Written by `docs/make_support.py` from the dispatch tables. [The guide to NumPy code](numpy.md) says when a\n"
        "function of the first two kinds is left to NumPy.\n"
    )
    return head + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
