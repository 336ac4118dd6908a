"""A list of calls as a function, which `fuse` and the queue both compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._ir.operations import Operation
from .._ops.elementwise import evaluate

# A call: its function, and for each argument the place of an earlier value, or else the argument itself in a tuple.
Step = tuple[Any, tuple[Any, ...]]


class Elementwise(NamedTuple):
    """`evaluate`, of operands with those names. Any `out` follows them."""

    operation: Operation
    names: tuple[str, ...]
    qtype: Any = None
    rounding: str = "acl"
    overflow: str = "saturate"
    warns: bool = False

    def __call__(self, *args: Any) -> Any:
        operands, (out, *_) = dict(zip(self.names, args)), (*args[len(self.names) :], None)
        return evaluate(self.operation, operands, self.qtype, out, self.rounding, self.overflow, warns=self.warns)


def function_of(steps: tuple[Step, ...], places: tuple[int, ...]) -> Callable[..., tuple[Any, ...]]:
    """It gives the values at those places. Its operands have the places -1, -2 and so on."""
    last_use = {x: place for place, (_, args) in enumerate(steps) for x in args if type(x) is int and x not in places}

    def run(*operands: Any) -> tuple[Any, ...]:
        values = dict(zip(range(-1, -1 - len(operands), -1), operands))
        for place, (function, args) in enumerate(steps):
            values[place] = function(*[x[0] if type(x) is tuple else values[x] for x in args])
            for x in {x for x in args if type(x) is int and last_use.get(x) == place}:
                del values[x]
        return tuple(values[place] for place in places)

    return run
