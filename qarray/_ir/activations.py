"""Activations that NumPy has no ufunc for, as elementwise operations."""

from __future__ import annotations

import functools
import math

from . import expr as e
from .expr import F32, F64, Expr
from .operations import Operation

# The normal distribution's tail beyond x is exp(-x² / 2) * t * P(2t - 1), where t = 5 / (5 + x).
# These are Chebyshev fits of P, highest power first, each as accurate as its type.
# fmt: off
_TAIL = {
    F32: (
        -8.70096385e-05, -0.000178249333, 0.000580223516, 0.00417258614, 0.0138301973, 0.0329996449, 0.0627058294,
        0.0990616537, 0.133076517, 0.153838599,
    ),
    F64: (
        -1.6332385248841695e-10, -1.007460425275967e-10, 1.889365503934574e-09, 1.0031299879715703e-09,
        -1.3565110626580165e-08, -7.163680103086447e-09, 8.680525189659262e-08, 6.621396143053724e-08,
        -5.538675742087684e-07, -7.955825281186485e-07, 3.336219823172692e-06, 9.952354237958437e-06,
        -1.187513465729773e-05, -0.000108979766180186, -0.00015957388189616128, 0.000598675347644644,
        0.004159013360188323, 0.013823727741762866, 0.033004073234068565, 0.06270663133424276, 0.09906112319399536,
        0.13307650057801154, 0.15383860995001258,
    ),
}
# Below 3.92, erf(x) is x * P(x²) / Q(x²) within 2e-8, and past that it rounds to 1 in float32. These are minimax fits.
_ERF_P = (2.05008294e-06, 0.000284883888, 0.00376565834, 0.0527488505, 0.1904074, 1.12837915)
_ERF_Q = (3.80917313e-05, 0.001162546, 0.0149692989, 0.114109501, 0.502076905, 1.0)
# fmt: on


def _gated(x: Expr, gate: Expr) -> Expr:
    """Any gate is zero this far down, and minus infinity times zero would be NaN."""
    return e.maximum(x, -1e4) * gate


def _sigmoid(x: Expr) -> Expr:
    return e.divide(1, e.exp(-x) + 1)


def _polynomial(coefficients: tuple[float, ...], x: Expr) -> Expr:
    return functools.reduce(lambda total, c: total * x + c, coefficients[1:], e.constant(coefficients[0], x.dtype))


def _normal_cdf(x: Expr) -> Expr:
    t = e.divide(5, abs(x) + 5)
    tail = e.exp(x * x * -0.5) * t * _polynomial(_TAIL[x.dtype], t * 2 - 1)
    return e.select(x < 0, tail, 1 - tail)


def _erf(x: Expr) -> Expr:
    if x.dtype != F32:
        return _normal_cdf(x * math.sqrt(2)) * 2 - 1
    near = e.divide(x * _polynomial(_ERF_P, x * x), _polynomial(_ERF_Q, x * x))
    return e.select(abs(x) > 3.92, e.clamp(x, -1, 1), near)


def _gelu_by_tanh(x: Expr) -> Expr:
    """(1 + tanh(y)) / 2 is the sigmoid of 2y, which does not cancel."""
    return _gated(x, _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)))


SIGMOID = Operation("sigmoid", _sigmoid, basic=False)
LEAKY_RELU = Operation("leaky_relu", lambda x, slope: e.select(x < 0, x * slope, x))
HARDSWISH = Operation("hardswish", lambda x: _gated(x, e.clamp(x + 3, 0, 6)) / 6)
ERF = Operation("erf", _erf, basic=False)
SILU = Operation("silu", lambda x: _gated(x, _sigmoid(x)), basic=False)
GELU = {
    "none": Operation("gelu", lambda x: _gated(x, _normal_cdf(x)), basic=False),
    "tanh": Operation("gelu", _gelu_by_tanh, basic=False),
}
