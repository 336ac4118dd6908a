"""`where` and `clip`: elementwise operations that are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import is_number
from .._array.handlers import ON_DEVICE, all_quantized, handles, holds_floats, is_real
from .._ir import operations
from .evaluation import evaluate, single
from .reductions import skipping


@handles(ON_DEVICE, "where")
def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2 or not all(map(is_real, (condition, *choices))):
        return NotImplemented
    if not any(map(all_quantized, choices)):
        return np.where(condition != 0, *choices)
    if not holds_floats(*choices) and (_masks(*choices) or _masks(*choices[::-1])):
        # As a 0-d array the mask makes the result plain.
        choices = tuple(np.asarray(x, np.float32) if is_number(x) else x for x in choices)
    return evaluate("where", single(operations.WHERE, 3), {"condition": condition, "x": choices[0], "y": choices[1]})


def _masks(number: Any, kept: Any) -> bool:
    """Whether no code can stand for `number`, or a grid that reached it would leave `kept` under half its bits."""
    if not is_number(number) or not operations.may_be_mask(number):
        return False
    if not math.isfinite(number):
        return not (math.isnan(number) and all_quantized(kept) and kept.missing is not None)
    if not all_quantized(kept) or not kept.size:
        return False
    largest = max(
        abs(float(end))
        for end in (
            [kept.max(), kept.min()]
            if kept.missing is None
            else [skipping(name, kept, quietly=True) for name in ("max", "min")]
        )
    )
    return 0 < largest * 2 ** (kept._tensor.format.in_bytes.bits / 2) < abs(float(number))


@handles(ON_DEVICE, "clip", passes="min max")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **options: Any) -> Any:
    operation, inputs = operations.for_clip(a, options.pop("min", a_min), options.pop("max", a_max))
    if not all(map(is_real, inputs)):
        return NotImplemented
    return evaluate("clip", single(operation, len(inputs)), dict(zip(("a", "min", "max"), inputs)), out=out, warns=True)
