"""Activations. Each is an elementwise operation, so `fuse` takes it too."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import is_number
from .._base import checks
from .._formats.qtype import QTypeLike
from .._interop.runtimes.table import runtime_for
from .._ir.activations import GELU, HARDSWISH, LEAKY_RELU, SIGMOID, SILU
from .._ir.operations import UFUNCS, Operation
from .._ops.arguments import Result
from .._ops.elementwise import evaluate
from .._ops.runtimes import by_runtime


def gelu(x: ArrayLike, approximate: str = "none", *, qtype: QTypeLike | None = None) -> Result:
    """Computes ``x`` times the normal distribution function of ``x``.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    approximate
        ``"none"``, or ``"tanh"`` for the usual approximation.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.

    Examples
    --------
    >>> qa.nn.gelu(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([-0.16,  0.  ,  1.95], dtype=float32)
    """
    return _applied(GELU[checks.one_of("approximate", approximate, tuple(GELU))], x, qtype)


def silu(x: ArrayLike, *, qtype: QTypeLike | None = None) -> Result:
    """Computes ``x / (1 + exp(-x))``.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.

    Examples
    --------
    >>> qa.nn.silu(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([-0.27,  0.  ,  1.76], dtype=float32)
    """
    return _applied(SILU, x, qtype)


def sigmoid(x: ArrayLike, *, qtype: QTypeLike | None = None, rounding: str = "half_even") -> Result:
    """Computes ``1 / (1 + exp(-x))``.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.sigmoid(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([0.27, 0.5 , 0.88], dtype=float32)
    """
    return _applied(SIGMOID, x, qtype, rounding)


def tanh(x: ArrayLike, *, qtype: QTypeLike | None = None, rounding: str = "half_even") -> Result:
    """Computes ``np.tanh``, with a choice of the result's type and rounding.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.tanh(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([-0.76,  0.  ,  0.96], dtype=float32)
    """
    return _applied(UFUNCS[np.tanh], x, qtype, rounding)


def leaky_relu(
    x: ArrayLike, negative_slope: float = 0.01, *, qtype: QTypeLike | None = None, rounding: str = "half_even"
) -> Result:
    """Multiplies the negative values by a slope, and keeps the others.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    negative_slope
        The slope.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.leaky_relu(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([-0.01,  0.  ,  2.  ], dtype=float32)
    """
    if not is_number(negative_slope):
        raise TypeError(f"negative_slope must be a number; got {negative_slope!r}")
    return _applied(LEAKY_RELU, x, qtype, rounding, negative_slope=negative_slope)


def hardswish(x: ArrayLike, *, qtype: QTypeLike | None = None, rounding: str = "half_even") -> Result:
    """Computes ``x * clip(x + 3, 0, 6) / 6``.

    Parameters
    ----------
    x
        The input. A QArray gives a QArray, and a float ndarray gives an ndarray.
    qtype
        The type to round the result to. Without a scale, one is fitted to the result.
    rounding
        A rounding rule, or the name of a runtime whose very codes are wanted.

    Examples
    --------
    >>> qa.nn.hardswish(qa.quantize([-1, 0, 2])).dequantize().round(2)
    array([-0.33,  0.  ,  1.67], dtype=float32)
    """
    return _applied(HARDSWISH, x, qtype, rounding)


def _applied(operation: Operation, x: Any, qtype: Any, rounding: Any = "half_even", **numbers: float) -> Any:
    if runtime_for(rounding) is not None:
        return by_runtime(operation.name, {"x": x}, *numbers.values(), rounding=rounding, qtype=qtype)
    return evaluate(operation, {"x": x, **numbers}, qtype, rounding=rounding)
