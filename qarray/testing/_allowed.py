"""What a runtime allows of a drawn layer: its types, its weights, and numbers that do not overflow its integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import reject

from .. import nn
from .._array import QArray
from .._interop.runtimes.method import UnknownError
from .._interop.runtimes.table import runtime_for
from .._ops.founding import add, subtract
from .._options import options
from ._arguments import checking
from ._call import Call

# A runtime's integers hold a result of fewer steps than this until it is clamped, with a left shift and the offset.
MOST_STEPS = 2.0**30 - 2**16
# A 16-bit layer's shift must be under 8, and XNNPACK's ratio under 256.
MOST_RATIO = 127
_TFLITE = ("litert", "litert-default", "xnnpack", "tflite-micro", "cmsis-nn")


def functions(rounding: Any, choices: Sequence[Any]) -> Sequence[Any]:
    """Those that the runtime has. With none, the first is left to say so."""
    runtime = runtime_for(rounding)
    return [x for x in choices if runtime is None or x.__name__ in runtime.methods] or choices[:1]


def storages(rounding: Any, op: str) -> list[str]:
    """The 8-bit storages that the runtime takes for an input and its result. A product's weights are int8."""
    methods = runtime.methods.get(op, ()) if (runtime := runtime_for(rounding)) else ()
    signatures = [x for method in methods for x in method.signatures if x]
    signatures = [x for x in signatures if x[0] == x[-1] and (op not in ("linear", "conv2d") or x[1] == "int8")]
    return [name for name in ("int8", "uint8") if not signatures or any(x[0] == name for x in signatures)]


def weight_codes(rounding: Any, w_qtype: Any) -> tuple[int, int] | None:
    """TFLite's specification forbids -128 in int8 weights."""
    return (-127, 127) if rounding in _TFLITE and getattr(w_qtype, "storage", w_qtype) == "int8" else None


def known(call: Call) -> Call:
    """Drawn numbers that the runtime refuses are drawn again. Types that it refuses are the user's mistake."""
    with options(device="numpy"), checking():
        try:
            result = call()
            is_allowed = runtime_for(call.rounding) is None or _is_within_limits(call, result)
        except UnknownError:
            is_allowed = False
    return call if is_allowed else reject()


def _is_within_limits(call: Call, result: QArray) -> bool:
    """qarray saturates where a runtime would overflow or stop, so it does not refuse these itself."""
    if call.function is nn.softmax and call.rounding in _TFLITE:
        if call.rounding == "cmsis-nn" and call.x._tensor.format.bits > 8 and (result.codes == 2**15 - 1).any():
            return False  # it has no clamp, so a share of 1 wraps
        values = call.x.dequantize().astype(np.float64) * call.beta
        return bool((np.exp(values - values.max(-1, keepdims=True, initial=-np.inf)).sum(-1) < 511).all())
    if call.function in (add, subtract):  # the last multiplier must be under 1
        return bool(max(call.a.scale, call.b.scale) / result.scale < 2**14)
    if "activation" not in call._arguments:
        return True
    real = call(qtype="float32", activation=None, rounding="half_even").dequantize()
    is_wide = call.function in (nn.linear, nn.conv2d) and call.x._tensor.format.bits > 8
    if is_wide and np.max(call.x.scale * call.w.scale / result.scale) > MOST_RATIO:
        return False
    return bool(abs(real).max(initial=0) / result.scale < MOST_STEPS)
