"""What NumPy's own run of a tape would cost, and so where a plan for it repays."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _devices
from .._array.handlers import named
from .._ir.primitives import Backend
from .recorder import Entry, mapped
from .signature import Call
from .value import Tracer

# In the bytes that NumPy passes over in the same time: one of its calls, making a view, and a replay.
_CALL, _VIEW, _REPLAY = 40_000, 10_000, 2_500_000
_ARRAYS_IN_A_REPLAY = 16  # so many more arguments than three double its time
# How much longer NumPy takes over each byte in its slow functions, and how much longer a GPU's bus does.
_SLOW_FACTOR, _BUS_FACTOR = 8, 32
# BLAS multiplies and adds so many terms while NumPy passes over one element.
_TERMS_IN_AN_ELEMENT = 12
_SLOW = {*named("where sin cos remainder fmod floor_divide hypot logaddexp std var cumsum sort argsort")}
_PRODUCTS = {*named("matmul dot vdot inner tensordot vecdot matvec vecmat linalg.matmul linalg.multi_dot")}
_INDEXING = {operator.getitem, operator.setitem, np.take}


class Cost(NamedTuple):
    """The work of the `products`, and all other `work`, in bytes as above. `steps` make more than a view."""

    work: int
    products: int
    steps: int
    given_bytes: int
    replay: int

    @property
    def is_small(self) -> bool:
        return self.work + self.products < self.replay

    @property
    def is_for_blas(self) -> bool:
        """No CPU's kernel multiplies floats sooner than NumPy does."""
        return self.products >= self.work

    def backend(self) -> Backend | None:
        """Where the plan runs under `"auto"`, if any device would do it sooner than NumPy."""
        best = _devices.for_program(())
        if best.device.kind == "gpu" and self.work + self.products > _BUS_FACTOR * self.given_bytes:
            return best
        return None if self.is_for_blas else _devices.best_cpu()


def cost_of(tape: Sequence[Entry], call: Call) -> Cost | None:
    """None if it has quantized work, which only qarray can do."""
    functions = {entry.function for entry in tape}
    if call.tensors or any(type(x) is types.FunctionType and x.__module__.startswith("qarray") for x in functions):
        return None
    work = products = steps = 0
    for entry in tape:
        operands, results = _arrays((entry.args, entry.kwargs)), _arrays(entry.result)
        if not isinstance(entry.function, np.ufunc) and results and _buffers(results) <= _buffers(operands):
            work += _VIEW
            continue
        passed = [*operands[entry.function in _INDEXING :], *results]
        nbytes = max([math.prod(x.shape) * x.dtype.itemsize for x in passed], default=0)
        if entry.function in _PRODUCTS:
            # In a product of matrices, each of the three sizes is in two of the three arrays.
            terms = math.isqrt(math.prod(math.prod(x.shape) for x in passed[-3:]))
            products += max(nbytes, terms * passed[-1].dtype.itemsize // _TERMS_IN_AN_ELEMENT)
        else:
            work += nbytes * (_SLOW_FACTOR if entry.function in _SLOW else 1)
        work, steps = work + _CALL, steps + 1
    replay = _REPLAY + _REPLAY // _ARRAYS_IN_A_REPLAY * max(len(call.ndarrays) - 3, 0)
    return Cost(work, products, steps, sum(x.nbytes for x in call.ndarrays), replay)


def _arrays(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return [x._item for x in found if type(x) is Tracer]


def _buffers(items: list[Any]) -> set[Any]:
    return {x.tensor.codes.buffer for x in items}
