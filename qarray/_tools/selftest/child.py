"""Runs one family of the self-test, in a process that may die of it. Its last line says how far it got."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._array import QArray
from ..._options import options
from ..display.trace import trace
from .families import FAMILIES, Case, products

MARK = "qarray-selftest "


def faults(device: str, family: str) -> Iterator[str]:
    """A family that is not in the table is a variant of the product."""
    variant = None if family in FAMILIES else family
    for case in FAMILIES.get(family, products)(np.random.default_rng(0)):
        print(f"\n{MARK}{case.name}", flush=True)
        with options(device="numpy"):
            expected = case.call()
        with options(device=device, variant=variant, fallback="error"), trace() as ran:
            found = case.call()
        if {event.device for event in ran.events} != {device}:
            yield f"{case.name}: it did not run on {device} alone"
        elif fault := _difference(case, found, expected):
            yield f"{case.name}: {fault}"


def _difference(case: Case, found: Any, expected: Any) -> str | None:
    if isinstance(expected, QArray):
        if found.qtype != expected.qtype:
            return "the fitted grid differs"
        found, expected = found.codes, expected.codes
    found, expected = np.ravel(found), np.ravel(expected)
    good = found == expected
    if case.tolerance:
        good |= abs(found - expected) <= case.tolerance * abs(expected).max()
    first = np.argmin(good)
    return None if good.all() else f"{np.sum(~good)} of {good.size} wrong, as {found[first]} for {expected[first]}"


def main() -> None:
    warnings.simplefilter("error", UserWarning)  # as when a variant fails its check, and the next one answers
    try:
        found = list(faults(*sys.argv[1:]))
    except (RuntimeError, MemoryError, UserWarning) as error:
        found = [str(error)]
    print(f"\n{MARK}={' '.join('; '.join(found).split())}", flush=True)
