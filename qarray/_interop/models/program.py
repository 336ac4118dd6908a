"""A whole network as one compiled function.

`compile` takes the functions of this module on trust, as it does qarray's operations. So they may read only what never
changes, and must not call the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Run = Callable[[Sequence[Any], Sequence[Any], str], Any]


def trusted(run: Run) -> Run:
    def network(inputs: Sequence[Any], weights: Sequence[Any], rounding: str) -> Any:
        return run(inputs, weights, rounding)

    return network
