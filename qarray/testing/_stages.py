"""Mistakes in the integer arithmetic that follows a layer's sums: scaling, dividing, and a softmax's shares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .. import nn
from .._array import QArray
from .._base.checks import Array
from .._interop.runtimes.litert_functions import _halved, _times
from .._interop.runtimes.micro import reciprocal
from .._interop.runtimes.multiplier import Multiplier
from .._interop.runtimes.table import runtime_for
from .._ir.expr import F64, I64
from .._ir.fixedpoint import INT32_MAX, split_multiplier
from .._ops.creation import requantize
from .._ops.founding import add, multiply, subtract
from .._ops.geometry import image_axes
from .._ops.matmul import matmul
from ._call import Call


class Suspect(NamedTuple):
    """`make` gives the codes of a kernel with the mistake. Where `name` depends on the example, `kind` does not.

    One that `is_remote` supposes another method than the call's, and so is named only if it fits better than the rest.
    """

    name: str
    make: Callable[[], Array]
    kind: str = ""
    is_remote: bool = False


Suspects = Iterator[Suspect]
Step = Callable[[Array, Array], Array]
Scaling = Callable[[Array, Array, Array], Array]


def _half(shift: Array) -> Array:
    return (1 << shift) >> 1


def _away(x: Array, shift: Array) -> Array:
    return (x + _half(shift) - ((x < 0) & (shift > 0))) >> shift


# Other ways to divide by a power of two.
_SHIFTS: dict[str, Step] = {
    "rounds negative ties up, not away from zero": lambda x, n: (x + _half(n)) >> n,
    "rounds positive ties down, not away from zero": lambda x, n: -((_half(n) - x) >> n),
    "rounds ties towards zero": lambda x, n: np.sign(x) * ((abs(x) + _half(n) - (n > 0)) >> n),
    "rounds ties to even": lambda x, n: np.rint(x / 2.0**n).astype(I64),
    "rounds down, as >> does": lambda x, n: x >> n,
    "rounds towards zero, as / does": lambda x, n: np.sign(x) * (abs(x) >> n),
}


def _scaled(x: Array, multiplier: Array, shift: Array, high: Step = _times, right: Step = _away) -> Array:
    """A positive shift goes left."""
    return np.asarray(right(high(x << np.maximum(shift, 0), multiplier), np.maximum(-shift, 0)))


_SCALINGS: dict[str, Scaling] = {
    **{f"a wrong shift: it {how}": functools.partial(_scaled, right=right) for how, right in _SHIFTS.items()},
    "a wrong shift: one to the left is left out": lambda x, m, n: _scaled(x, m, np.minimum(n, 0)),
    "a wrong shift: its sign is reversed": lambda x, m, n: _scaled(x, m, -n),
    "a wrong multiply: its high half is not rounded": functools.partial(_scaled, high=lambda x, m: x * m >> 31),
    "a wrong multiply: its ties go away from zero": functools.partial(_scaled, high=lambda x, m: _halved(x * m, 31)),
    "a multiplier cut to 16 bits": lambda x, m, n: _scaled(x, m >> 16 << 16, n),
    "rounding once, where the multiply and the shift should each round": lambda x, m, n: (
        (x * m + _half(31 - n)) >> 31 - n
    ),
}


def of_scaling(call: Call, expected: QArray) -> Suspects:
    """For a call that scales by integer multipliers, or whose kernel may do so in place of a ratio."""
    is_product, is_sum = call.function in (nn.linear, nn.conv2d, matmul), call.function in (add, subtract)
    if not (is_product or is_sum or call.function in (multiply, requantize)):
        return
    inputs = [x for x in call._arguments.values() if isinstance(x, QArray)][: 1 + (call.function is not requantize)]
    if is_remote := runtime_for(call.rounding) is None or not hasattr(call.parameters, "multiplier"):
        ratio = functools.reduce(np.multiply, [x.scale.astype(F64) for x in inputs]) / expected.scale
        call = call._with(rounding="litert" if is_sum else Multiplier(*split_multiplier(ratio)))
        if not is_sum:
            yield Suspect("rounding twice, by a Multiplier from the scales' float64 ratio", lambda: call().codes)
    p, shape = call.parameters, [1] * expected.ndim
    if shape:
        shape[image_axes(call.x.shape, call.layout)[3] if call.function is nn.conv2d else -1] = -1
    stage = [np.reshape(x, shape).astype(I64) for x in (p.multiplier, p.shift)]
    if is_product:
        sums = call(qtype=None, activation=None)
        terms = [np.asarray(getattr(sums, "codes", sums), I64)]
    else:
        terms = [x.codes.astype(I64) - x.offset for x in inputs]

    def whole(scaled: Scaling) -> Array:
        if not is_sum:
            return np.asarray(scaled(functools.reduce(np.multiply, terms), *stage) + p.output_offset)
        a = scaled(terms[0] << p.left_shift, p.input1_multiplier, np.array(p.input1_shift))
        b = scaled(terms[1] << p.left_shift, p.input2_multiplier, np.array(p.input2_shift))
        return np.asarray(scaled(a + b if call.function is add else a - b, *stage) + p.output_offset)

    for name, scaled in _SCALINGS.items():
        yield Suspect(name, lambda scaled=scaled: np.clip(whole(scaled), *p.clamp), "", is_remote)  # type: ignore[misc]
    (low, high), (least, most), right = p.clamp, expected._tensor.format.ends, whole(_scaled)
    clamps = {
        "codes wrap around": lambda: (right - least) % (most - least + 1) + least,
        "it comes before the offset is added": lambda: np.clip(right - p.output_offset, low, high) + p.output_offset,
        "the lowest code is never given": lambda: np.maximum(expected.codes, least + 1),
    }
    yield from (Suspect(f"a wrong clamp: {how}", make) for how, make in clamps.items())


def of_mean(call: Call, expected: QArray) -> Suspects:
    """For an average of the codes themselves."""
    if call.function is nn.avg_pool2d and call.x.qtype == expected.qtype:
        mean = call(x=QArray(call.x.codes, 1), qtype="float32", rounding="half_even").dequantize()
        ways: dict[str, Callable[[Array], Array]] = {
            "rounds towards zero, as / does": np.trunc,
            "rounds down, as >> does": np.floor,
            "rounds negative ties up": lambda t: np.floor(t + 0.5),
            "adds half the count to negative sums too": lambda t: np.trunc(t + 0.5),
        }
        for how, rounded in ways.items():
            yield Suspect(f"a wrong division: it {how}", functools.partial(rounded, np.round(mean.astype(F64), 4)))


def of_softmax(call: Call, expected: QArray) -> Suspects:
    """For TFLite's 8-bit softmax, along the last axis."""
    if call.function is not nn.softmax or not {call.dim, call.axis} <= {None, -1, expected.ndim - 1}:
        return
    yield Suspect("no beta", lambda: call(beta=1).codes)
    (low, high), right = expected._tensor.format.ends, expected.codes
    yield Suspect("a wrong clamp: a share of 1 wraps around", lambda: np.where(right == high, low, right))
    if not hasattr(p := call.parameters, "diff_min"):
        return
    codes, bits = call.x.codes.astype(I64), expected._tensor.format.bits
    powers = p.powers[codes.max(-1, keepdims=True) - codes].astype(I64)

    def shares(count: int | None = None, right: Step = _away) -> Array:
        total = np.maximum(_halved(powers, 12)[..., :count].sum(-1, keepdims=True), 1)
        top = np.frexp(total)[1].astype(I64) - 1
        inverse = np.minimum(reciprocal(total << 31 >> top + 1) << 1, INT32_MAX)
        return np.clip(right(_times(inverse, powers), np.maximum(top + 12 - bits, 0)) + p.output_offset, *p.clamp)

    yield Suspect("a dropped tail: the last power is left out of the sum", lambda: shares(-1))
    yield Suspect("a wrong shift: it rounds down, as >> does", lambda: shares(right=np.right_shift))
