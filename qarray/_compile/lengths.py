"""The functions that can work on run-time lengths, positions and numbers without a graph for each value.

Each rule prepares the arguments, makes the function's usual call, and says what lengths the result has.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .. import nn
from .._array.handlers import named, parameters_of
from .._base import settings
from .._engine import rules
from .._engine.tensor import Tensor
from .._ir.expr import I64
from .._ir.fixedpoint import INT32_MAX
from .._ops import creation
from .._ops.elementwise import evaluate
from .._ops.matmul import matmul
from ..nn._normalization import dim_of
from . import access, positions
from .calls import Rule, called, specialized
from .numbers import Number
from .recorder import Recorder, mapped
from .value import AbstractValue, tidy

Args = Sequence[Any]
Options = Mapping[str, Any]
_RULES: dict[Any, Rule] = {operator.getitem: positions.got, operator.setitem: positions.assigned}


def applied(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    is_elementwise = isinstance(function, np.ufunc) and not function.signature
    result = _RULES.get(function, _elementwise if is_elementwise else specialized)(recorder, function, args, kwargs)
    return specialized(recorder, function, args, kwargs) if result is NotImplemented else result


def _rule(*functions: Any) -> Callable[[Rule], Rule]:
    """One that gives NotImplemented has the call specialized."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _by_name(function: Any, args: Args, kwargs: Options) -> dict[str, Any]:
    return dict(zip([parameter.name for parameter in parameters_of(function)], args)) | dict(kwargs)


@_rule(evaluate, creation.dequantize, *named("where clip astype copy copyto"))
def _elementwise(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    """A scale is never fitted to what lies beyond a length."""
    is_fitted = settings.get("result") or (function is evaluate and _by_name(function, args, kwargs).get("qtype"))
    if is_fitted:
        args, kwargs = mapped(lambda x: access.fixed(recorder, x) if type(x) is AbstractValue else x, (args, kwargs))
    (args, kwargs), lengths = access.aligned_in(recorder, (args, kwargs))
    result = called(recorder, function, args, kwargs, numbers=True)
    return (
        result._replace(lengths=lengths) if type(result) is AbstractValue and lengths and not result.lengths else result
    )


@_rule(np.full, np.full_like)
def _filled(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    (like, *rest), kwargs = mapped(lambda x: access.fixed(recorder, x), (args, kwargs))
    return called(recorder, function, [like, *args[1:2], *rest[1:]], kwargs, numbers=True)


@_rule(*named("transpose swapaxes moveaxis rollaxis matrix_transpose expand_dims squeeze reshape ravel flip split"))
def _viewed(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    """A view keeps its array's shifts. It keeps a length if the axis stays whole, and any new shape names that."""
    if not args or type(x := args[0]) is not AbstractValue or not (x.shifts or x.lengths):
        return NotImplemented
    own = {id(length): n for length, n in zip(x.lengths, x.shape) if length is not None}
    named_lengths: list[Any] = []
    mapped(lambda n: named_lengths.append(id(n)) if id(n) in own else None, (args[1:], kwargs))
    if function in (np.squeeze, np.ravel, np.flip, np.split) or (
        function is np.reshape and sorted(named_lengths) != sorted(own)
    ):
        x, own = access.fixed(recorder, x), {}
    rest, options = mapped(lambda n: own.get(id(n), n), (args[1:], kwargs))
    found = called(recorder, function, [x._replace(lengths=(), shifts=()), *rest], options)
    views = found if type(found) is list else [found]
    marks = [(n, stride) for n, stride in zip(x.shape, x.tensor.codes.strides)]
    results = []
    for view in views:
        axes = list(zip(view.shape, view.tensor.codes.strides))
        if view.tensor.buffers != x.tensor.buffers or any(
            axes.count(mark) != 1 for mark, n in zip(marks, x.lengths) if n is not None
        ):
            return NotImplemented
        lengths = {mark: length for mark, length in zip(marks, x.lengths) if length is not None}
        results.append(view._replace(lengths=tidy([lengths.get(axis) for axis in axes]), shifts=x.shifts))
    return results if views is found else results[0]


# What lies beyond a length must count for nothing.
_IDENTITIES: dict[Any, float] = {
    **dict.fromkeys((np.sum, np.mean, np.var, np.std, np.any, np.count_nonzero), 0),
    **dict.fromkeys((np.max, np.amax, np.argmax), -math.inf),
    **dict.fromkeys((np.min, np.amin, np.argmin), math.inf),
    np.all: 1,
}


@_rule(*_IDENTITIES)
def _reduced(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    given = mapped(recorder.specialized, _by_name(function, args, kwargs))
    x, axis, keeps, ddof = (
        given.pop("a", None),
        given.pop("axis", None),
        given.pop("keepdims", False),
        given.pop("ddof", 0),
    )
    if type(x) is not AbstractValue or not x.lengths or given.keys() - {"dtype"}:
        return NotImplemented
    axes, fill = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim), _IDENTITIES[function]
    is_cut, is_position = any(x.lengths[i] is not None for i in axes), function in (np.argmax, np.argmin)
    gives_codes = x.is_quantized and math.isinf(fill) and not is_position and (keeps or len(axes) < x.ndim)
    is_average = function in (np.mean, np.var, np.std)
    if (is_position and len(axes) > 1) or (is_cut and (gives_codes or (is_average and (given or x.dtype.kind != "f")))):
        return NotImplemented
    x, how = access.bucketed(recorder, x), {"axis": axis, "keepdims": keeps}
    if is_cut and is_average:
        count = functools.reduce(operator.mul, [x.seen_shape[i] for i in axes], 1)
        return _averaged(recorder, function, x, how, count, ddof)
    x = access.filled_beyond(recorder, x, axes, fill) if is_cut else x
    result = called(recorder, function, [x], given | how | ({"ddof": ddof} if ddof else {}))
    kept = [None if i in axes else length for i, length in enumerate(x.lengths) if keeps or i not in axes]
    return result._replace(lengths=tidy(kept))


def _averaged(recorder: Recorder, function: Any, x: AbstractValue, how: dict[str, Any], count: Any, ddof: Any) -> Any:
    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return applied(recorder, function, args, kwargs)

    if function is np.mean:
        return apply(np.divide, apply(np.sum, x, **how), count)
    squares = apply(
        np.square, apply(np.subtract, apply(np.astype, x, x.dtype), apply(np.mean, x, **how | {"keepdims": True}))
    )
    variance = apply(np.divide, apply(np.sum, squares, **how), recorder.scalars.apply(max, count - ddof, 0))
    return apply(np.sqrt, variance) if function is np.std else variance


@_rule(np.matmul, np.linalg.matmul, np.dot, matmul)
def _multiplied(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    """Whole buckets, with zeros beyond a run-time depth."""
    if kwargs or len(args) != 2 or not any(type(x) is AbstractValue and x.lengths for x in args):
        return NotImplemented
    a, b = (access.item_of(x) for x in args)
    if not (a.ndim and b.ndim) or (function is np.dot and max(a.ndim, b.ndim) > 2):
        return NotImplemented
    a, b = (access.bucketed(recorder, access.fixed(recorder, x, range(x.ndim - 2))) for x in (a, b))
    axes = a.ndim - 1, max(b.ndim - 2, 0)
    depths = [x.each_length[axis] for x, axis in zip((a, b), axes)]
    outer = [*a.each_length[-2:-1], *(b.each_length[-1:] if b.ndim > 1 else ())]
    lengths = tidy([*[None] * (max(a.ndim, b.ndim, 2) - 2), *outer])
    depth = min(x.shape[axis] for x, axis in zip((a, b), axes))
    if depths[0] is not depths[1] or _is_exact_only_at(recorder, [a.tensor, b.tensor], depths[0], depth):
        a, b = (access.fixed(recorder, x, [axis]) for x, axis in zip((a, b), axes))
    elif depths[0] is not None:
        a, b = (access.zeroed_beyond(recorder, access.cut(x, axis, depth), axis) for x, axis in zip((a, b), axes))
    return called(recorder, function, (a, b), {})._replace(lengths=lengths)


def _is_exact_only_at(recorder: Recorder, factors: Sequence[Tensor], length: Number | None, bucket: int) -> bool:
    """Whether int32 holds the sums of that many terms, but not those of the whole bucket."""
    if length is None or not all(x.format.is_affine for x in factors):
        return False
    longest = INT32_MAX // rules.most_of_sums(factors, 1)
    return bucket > longest and recorder.holds(operator.le, length, longest)


@_rule(nn.softmax)
def _softmax(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    given = _by_name(function, args, kwargs)
    if (
        type(x := given["x"]) is not AbstractValue
        or not x.lengths
        or given.get("qtype")
        or settings.get("result")
        or x.dtype.kind != "f"
    ):
        return NotImplemented
    axis = dim_of(given.get("dim"), given.get("axis"), x.ndim)
    x = access.filled_beyond(recorder, access.bucketed(recorder, x), [axis], -math.inf)
    return called(recorder, function, (), given | {"x": x})._replace(lengths=x.lengths)


@_rule(nn.scaled_dot_product_attention)
def _attended(recorder: Recorder, function: Any, args: Args, kwargs: Options) -> Any:
    """The kernels take the number of keys as an argument."""
    given = _by_name(function, args, kwargs)
    axes = {name: axis for name, axis in (("key", -2), ("value", -2), ("attn_mask", -1)) if given.get(name) is not None}
    found = [
        given[name].each_length[axis] if type(given[name]) is AbstractValue and -axis <= given[name].ndim else None
        for name, axis in axes.items()
    ]
    length = found[0] if all(x is found[0] for x in found) else None
    for name, x in given.items():
        if type(x) is AbstractValue:
            x = access.fixed(recorder, x, [i for i in range(-x.ndim, 0) if length is None or i != axes.get(name)])
            given[name] = access.bucketed(recorder, x) if x.shifts else x
        elif type(x) is Number and (name != "scale" or not recorder.holds(math.isfinite, x)):
            given[name] = recorder.specialized(x)
    if length is not None:
        count = min(given[name].shape[axis] for name, axis in axes.items())
        given |= {name: access.cut(given[name], axis, count) for name, axis in axes.items()}
        recorder.keys = recorder.number(length, I64)
    try:
        return called(recorder, function, (), given, numbers=True)
    finally:
        recorder.keys = None
