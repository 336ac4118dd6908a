"""Makes a recorded call: hands its arrays to the function's one handler, and takes back what that gives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import nn
from .._array import QArray, Scalar, functions, is_quantized, wrap
from .._array.handlers import named
from .._engine import results
from .._engine.job import values
from .._formats.table import FLOAT32
from .._ir.expr import F32
from .._ops import ufuncs
from . import access
from .numbers import Number
from .recorder import Recorder, mapped
from .value import AbstractValue

Rule = Callable[[Recorder, Any, Sequence[Any], Mapping[str, Any]], Any]

# Of an ndarray, these give read-only views.
_READ_ONLY = (np.diagonal, np.linalg.diagonal, np.broadcast_to, np.diag, np.lib.stride_tricks.sliding_window_view)
_PICKING = {operator.getitem, nn.max_pool2d, (np.maximum, "reduce"), (np.minimum, "reduce")}
_PICKING |= {*named("max amax min amin nanmax nanmin sort take take_along_axis repeat delete compress roll tile")}
_PICKING |= {*named("concatenate stack vstack hstack dstack column_stack append block pad reshape ravel resize")}


def invoked(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A ufunc comes alone, or in a pair with the name of a method."""
    if isinstance(function, (np.ufunc, tuple)):
        ufunc, method = function if type(function) is tuple else (function, "__call__")
        return ufuncs.dispatch(ufunc, method, tuple(args), dict(kwargs))
    if str(getattr(function, "__module__", "")).startswith("numpy"):
        return functions.dispatch(function, (), tuple(args), dict(kwargs))
    return function(*args, **kwargs)


def called(
    recorder: Recorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], numbers: bool = False
) -> Any:
    """The handler sees whole buckets, and no shifts. Run-time numbers are specialized, unless it takes `numbers`."""
    operands: dict[Any, tuple[QArray, AbstractValue]] = {}

    def opened(x: Any) -> Any:
        if type(x) is not AbstractValue:
            return recorder.specialized(x) if type(x) is Number and not numbers else x
        if (key := access.identity(x)) not in operands:
            operands[key] = access.materialized(recorder, x), x
        return operands[key][0]

    def closed(x: Any) -> Any:
        if not isinstance(x, QArray):
            return x
        for array, item in operands.values():
            if array is x:
                return item
        for array, item in operands.values():
            if array._tensor.codes.buffer is x._tensor.codes.buffer:  # a view
                is_copy = array is not item.array
                is_read_only = is_copy or type(array) is Scalar or (function in _READ_ONLY and not item.is_quantized)
                is_current = recorder.unwritten(item.tensor) if is_copy else item.is_current
                return AbstractValue(x, item.is_writable and not is_read_only, is_current=is_current)
        recorder.share(x)
        seems_a_view = function in (np.asarray, np.asanyarray) or (function is np.astype and not kwargs.get("copy", 1))
        return AbstractValue(x, not (seems_a_view and is_quantized(args[0]) and x.dtype == F32))

    args, kwargs = mapped(opened, (tuple(args), dict(kwargs)))
    recorder.operands = list(operands.values())
    result = invoked(function, args, kwargs)
    return mapped(closed, _with_shadow(recorder, result, function, args, kwargs) if function in _PICKING else result)


def _with_shadow(recorder: Recorder, result: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What is picked from codes is picked from their unrounded values too. Or else `x == x.max()` would be false."""
    tensors = [array._tensor for array, _ in recorder.operands]
    if not any(x.codes.buffer in recorder.shadows for x in tensors) or kwargs.get("out") is not None:
        return result
    found = result._tensor
    if found.format is FLOAT32 or any(found.codes.buffer is x.codes.buffer for x in tensors) or kwargs.get("qtype"):
        return result

    def unrounded(x: Any) -> Any:
        return wrap(results.as_floats(recorder.job("dequantize"), x._tensor)) if is_quantized(x) else x

    floats = invoked(function, *mapped(unrounded, (args, kwargs)))
    if not is_quantized(result):
        return floats
    results.shadowed(recorder.job("copy"), values(floats._tensor), found)
    return result


def specialized(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The rule of any function that has no other: a graph for each run-time length and number."""
    return called(recorder, function, *mapped(lambda x: access.fixed(recorder, x), (tuple(args), dict(kwargs))))
