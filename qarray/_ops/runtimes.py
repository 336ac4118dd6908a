"""Elementwise operations and activations as another runtime computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._array import operand
from .._base import checks
from .._base.recording import traceable
from .._engine import runtimes
from .._engine.grid import Wanted
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._interop.runtimes.method import Runtime
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F32
from .._ir.view import View
from .arguments import clamp_of, delivered, named, target_of, tensor_out


@traceable
def by_runtime(
    op: str, arrays: dict[str, Any], *numbers: Any, rounding: Any, qtype: Any, activation: Any = None, out: Any = None
) -> Any:
    operands, target = [operand(name, x) for name, x in arrays.items()], tensor_out(out, qtype)
    if out is not None and target is None:
        raise TypeError(f"rounding={rounding!r} gives codes, so out must be a QArray")
    if not all(np.isfinite(number).all() for number in numbers):
        raise ValueError(f"{op} needs finite numbers; got {numbers}")
    how = runtime_for(rounding), op, tuple(arrays), target, None if target else named(qtype)
    views = (View.of(number, F32) for number in numbers)
    return delivered(planned(_applied, *how, *clamp_of(activation)[:2], *operands, *views), out)


def _applied(
    runtime: Runtime,
    op: str,
    names: tuple[str, ...],
    out: Tensor | None,
    qtype: Wanted | None,
    low: View | None,
    high: View | None,
    *rest: Any,
) -> Tensor:
    operands, numbers = rest[: len(names)], rest[len(names) :]
    shape = checks.broadcast(**{name: x.shape for name, x in zip(names, operands)})
    target = target_of(qtype, out, shape, broadcasts=True)
    call = runtimes.checked(runtime, op, operands, target, (low, high) if low and high else None)
    return runtimes.elementwise(call, shape, *numbers)
