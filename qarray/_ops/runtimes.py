"""Elementwise operations and activations as another runtime computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._array import delivered, is_quantized, operand
from .._array.writes import filled
from .._base import checks
from .._engine import runtimes
from .._engine.grid import Wanted
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._interop.runtimes.method import Runtime
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F32
from .._ir.recording import traceable
from .._ir.view import View
from .arguments import clamp_of, is_fixed_by, named, target_of


@traceable
def by_runtime(
    op: str, arrays: dict[str, Any], *numbers: Any, rounding: Any, qtype: Any, activation: Any = None, out: Any = None
) -> Any:
    operands = [operand(name, x) for name, x in arrays.items()]
    if out is not None and not is_quantized(out):
        raise TypeError(f"rounding={rounding!r} gives codes, so out must be a QArray")
    if not all(np.isfinite(number).all() for number in numbers):
        raise ValueError(f"{op} needs finite numbers; got {numbers}")
    views = (View.of(number, F32) for number in numbers)
    rest = runtime_for(rounding), op, tuple(arrays), *clamp_of(activation)[:2], *operands, *views
    if out is None:
        return delivered(planned(_applied, None, named(qtype), *rest), qtype)
    is_fixed_by(qtype, out)
    return filled(out, _applied, None, *rest)


def _applied(
    out: Tensor | None,
    qtype: Wanted | None,
    runtime: Runtime,
    op: str,
    names: tuple[str, ...],
    low: View | None,
    high: View | None,
    *rest: Any,
) -> Tensor:
    operands, numbers = rest[: len(names)], rest[len(names) :]
    shape = checks.broadcast(**{name: x.shape for name, x in zip(names, operands)})
    target = target_of(qtype, out, shape, broadcasts=True)
    call = runtimes.checked(runtime, op, operands, target, (low, high) if low and high else None)
    return runtimes.elementwise(call, shape, *numbers)
