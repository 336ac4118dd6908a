"""Runs another runtime's method for an operator: its parameters on the host, and its formula on the device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import Array, Shape
from .._formats.format import Format
from .._formats.table import INT32
from .._interop.runtimes.method import Method, Runtime, Side, UnknownError
from .._interop.runtimes.table import method_for
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, F64, I32, I64, Expr
from .._ir.view import View
from . import decisions, results
from .grid import Fit, Grid
from .job import Formula, Job, kept, order_of, plain, room_beside, steps
from .results import Target
from .tensor import Tensor

_TERMS = 8  # that one launch adds in order
# A bias whose scale is within this share of the sums' is on their grid.
_SAME_SCALE = 1e-6

Limits = tuple[View, View] | None


class Call(NamedTuple):
    """A method with its checked operands. A product with no `target` gives its sums."""

    runtime: Runtime
    op: str
    method: Method
    operands: Sequence[Tensor]
    target: Tensor | Grid | None
    limits: Limits = None
    channels: Shape = ()  # the shape in which one number for each channel meets the result
    groups: int = 1

    def job(self, op: str, size: int | None = None) -> Job:
        out = self.target if isinstance(self.target, Tensor) else None
        is_wide = self.method.needs_float64 and self.target is not None
        return Job.on(op, self.operands, size, out, f"rounding={self.runtime!r} needs it for {self.op}" * is_wide)

    @property
    def grid(self) -> Grid:
        assert self.target is not None
        return self.target.grid if isinstance(self.target, Tensor) else self.target


def checked(
    runtime: Runtime, op: str, operands: Sequence[Tensor], target: Target | None, limits: Limits = None
) -> Call:
    """For an operator other than a product. Some have a usual grid for their results."""
    storages = [x.format for x in operands]
    method_for(runtime, op, [*storages, None])
    if (target := target or _usual(op, operands[0])) is None or isinstance(target, Fit):
        raise ValueError(f"rounding={runtime!r} needs a qtype with a scale for the result of {op}")
    call = Call(runtime, op, method_for(runtime, op, [*storages, results.format_in(target)]), operands, target, limits)
    if not call.method.broadcasts and call.method.otherwise and len({x.shape for x in operands}) > 1:
        call = call._replace(method=call.method.otherwise)
    if not call.method.broadcasts and len({[1, *x.shape][-1] for x in operands}) > 1:
        raise UnknownError(f"rounding={runtime!r} is not known for {op} of an operand broadcast along the last axis")
    grids = [x.grid for x in operands if call.method.types] + [call.grid] * (op != "quantize")
    if any(grid.scale.size > 1 for grid in grids) or max([0, *call.grid.blocks, *operands[0].grid.blocks]) > 1:
        raise ValueError(f"rounding={runtime!r} takes one scale for each array of {op}")
    return call


def check_grids(call: Call) -> None:
    """For an operator whose formula is the usual one."""
    _parameters(call, None, ())


def _usual(op: str, x: Tensor) -> Grid | None:
    if op.endswith("pool2d"):
        return x.grid
    if op not in ("softmax", "sigmoid", "tanh"):
        return None
    storage = x.format
    if storage.bits == 16:
        return Grid.of(storage, np.array(2.0**-15))
    return Grid.of(storage, np.array(2.0 ** (-8 + (op == "tanh"))), storage.middle if op == "tanh" else storage.low)


def for_product(
    runtime: Runtime, op: str, x: Tensor, w: Tensor, outputs: int | None, target: Target | None, limits: Limits
) -> Call:
    """`outputs` is the axis of the weights along which their scales may vary."""
    method = method_for(runtime, op, [x.format, w.format, results.format_in(target) if target else None])
    if isinstance(target, Fit) or (target is None and limits):
        raise ValueError(
            f"rounding={runtime!r} needs a qtype with a scale; leave out qtype and activation for the sums"
        )
    call = Call(runtime, op, method, (x, w), target, limits)
    is_single = x.grid.scale.size <= 1 and (target is None or call.grid.scale.size == 1)
    if not is_single or set(w.varying) - {outputs} or max(w.grid.blocks, default=0) > 1:
        raise ValueError(
            f"rounding={runtime!r} takes one scale for the input of {op} and one for its result; "
            "the weights may have one for each output"
        )
    return call


def elementwise(call: Call, shape: Shape, *numbers: View) -> Tensor:
    terms = [
        plain(x.codes, f"x{i}") if x.format.is_float or x.format.is_plain else steps(x, f"x{i}")
        for i, x in enumerate(call.operands)
    ]
    inputs = {name: view for term in terms for name, view in term.inputs.items()}
    varying = call.operands[0].varying if len(call.operands) == 1 else []
    axis = varying[0] if varying else len(shape) - 1
    call = call._replace(channels=tuple(n if i == axis else 1 for i, n in enumerate(shape)))
    call, parameters, more = _parameters(call, None, numbers)
    whole = call.method.formula(*[term.expr for term in terms], *parameters)
    formula = Formula(whole, inputs | more, shape, order=order_of(call.operands, shape))
    return _stored(call, call.job(call.op, math.prod(shape)), formula)


def reduced(call: Call, job: Job, x: Tensor, axes: Shape, count: View | None, *numbers: Any) -> Tensor:
    """The result has the shape of `x` if the formula gives one for each element, and else keeps the axes at length 1.

    `x` is the operand, or a view of its windows, whose sizes are then `count`.
    """
    terms = steps(x)
    shape = kept(x.shape, axes)
    channel = max((axis for axis in range(len(shape)) if axis not in axes), default=0)
    call = call._replace(channels=tuple(n if axis == channel else 1 for axis, n in enumerate(shape)))
    call, parameters, inputs = _parameters(call, None, numbers)
    inputs |= {**terms.inputs, **({"count": count} if count else {})}

    def formula(expr: Expr) -> Formula:
        names = e.names((expr,))
        return Formula(expr, {name: inputs[name] for name in names}, x.shape if "x" in names else shape)

    def fold(op: e.Op, expr: Expr) -> Expr:
        is_ordered = op is e.add and expr.dtype.kind == "f"
        found = _sum_in_order(job, formula(expr), axes) if is_ordered else job.folded(formula(expr), axes, op)
        inputs[name := f"fold{len(inputs)}"] = found
        return e.variable(name, found.dtype)

    counts = [e.variable("count", count.dtype)] if count else []
    return _stored(call, job, formula(call.method.formula(terms.expr, fold, *counts, *parameters)))


def _sum_in_order(job: Job, terms: Formula, axes: Shape) -> View:
    """From the first element to the last, rounding each time."""
    shape, total = kept(terms.shape, axes), View.of(0, terms.expr.dtype)
    others, codes = {name: view for name, view in terms.inputs.items() if name != "x"}, terms.inputs["x"]
    indices = np.ndindex(*[n if axis in axes else 1 for axis, n in enumerate(terms.shape)])
    while chunk := list(itertools.islice(indices, _TERMS)):
        expr, inputs = plain(total, "total").expr, {"total": total, **others}
        for i, index in enumerate(chunk):
            inputs[f"x{i}"] = codes.indexed([range(first, first + n) for first, n in zip(index, shape)])
            expr += e.substituted((terms.expr,), {plain(codes).expr: plain(codes, f"x{i}").expr})[0]
        total = job.compute(Formula(expr, inputs, shape))
    return total


def output_stage(call: Call, job: Job, acc: Formula, a_scale: View, b_scale: View, bias: Tensor | None) -> Tensor:
    """For a product's sums, which stand for `acc * a_scale * b_scale`."""
    given = (bias.format, bias.codes, *bias.parameters) if bias else ()
    numbers = []
    if call.method.takes_bias and call.target is not None:
        numbers = [graph.on_host(_bias_values, *given)[0] if bias else View.of(0, F32), call.groups]
    elif bias is not None:
        (whole,) = graph.on_host(_bias_steps, a_scale, b_scale, room_beside(acc), *given)
        term = plain(whole, "bias")
        wide = I64 if I64 in (acc.expr.dtype, whole.dtype) else I32
        acc = acc.then(acc.expr.to(wide) + term.expr.to(wide), term.inputs)
    if call.target is not None:
        call, parameters, inputs = _parameters(call, (a_scale, b_scale), numbers)
        return _stored(call, job, acc.then(call.method.formula(acc.expr, *parameters), inputs))
    if acc.expr.dtype == I64:
        return Tensor.plain(job.compute(acc))
    scale, _, _ = graph.on_host(decisions.accumulators, a_scale, b_scale, len(acc.shape), 0, False)
    if scale is None:
        raise ValueError("float32 cannot hold the product of the factors' scales")
    grid = Grid(INT32, scale, None).changed(lambda view: view, tuple(int(n != 1) for n in scale.shape))
    return Tensor(job.compute(acc), grid)


def _bias_values(storage: Format, *parts: Array) -> tuple[Array]:
    return (np.asarray(storage.values(*parts), F32),)


def _bias_steps(a: Array, b: Array, room: int, storage: Format, codes: Array, *parameters: Array) -> tuple[Array]:
    scale = (a * b).astype(F64)
    if storage.is_affine and (abs(parameters[0] - scale) <= _SAME_SCALE * scale).all():
        whole = codes.astype(F64) - parameters[1]
    else:
        whole = np.rint((codes if storage.is_plain else storage.values(codes, *parameters)) / scale)
    if not (reach := abs(whole).max(initial=0)) < 2**53:
        raise ValueError("bias must be finite, and under 2**53 steps of the sums")
    return (whole.astype(I32 if reach <= room else I64),)


def _described(grid: Grid, scale: View | None = None) -> tuple[Any, ...]:
    return grid.storage, scale or grid.scale, grid.offset or 0


def _parameters(
    call: Call, scales: Sequence[View] | None, numbers: Sequence[Any]
) -> tuple[Call, list[Any], dict[str, View]]:
    """The call with the method that takes its grids, the parameters as its formula takes them, and their views."""
    grids = [_described(x.grid, scales and scales[i]) for i, x in enumerate(call.operands)] + [_described(call.grid)]  # type: ignore[arg-type]
    how = call.method, repr(call.runtime), call.op, call.channels, len(grids)
    (method, *found), inputs = graph.on_host(_prepared, *how, *itertools.chain(*grids), *numbers), {}
    call = call._replace(method=method)
    for i, item in enumerate(found):
        if isinstance(item, View):
            name, is_table = f"parameter{i}", i < call.method.tables
            inputs[name] = item._replace(shape=(), strides=()) if is_table else item
            found[i] = functools.partial(e.lookup, name, item.dtype) if is_table else e.variable(name, item.dtype)
    return call, found, inputs


def _side(storage: Format, scale: Array, offset: Any, channels: Shape = ()) -> Side:
    scale, offset = np.asarray(scale, F32), np.asarray(offset, I32)
    scale, offset = (x.reshape(()) if x.size == 1 else x for x in (scale, offset))
    return Side(storage, scale, offset, channels)


def _prepared(method: Method, name: str, op: str, channels: Shape, count: int, *rest: Any) -> Any:
    sides = [_side(*rest[3 * i : 3 * i + 3], channels) for i in range(count)]  # type: ignore[call-arg]
    try:
        return method, *method.prepare(*sides, *rest[3 * count :])
    except UnknownError as error:
        if method.otherwise is not None:
            return _prepared(method.otherwise, name, op, channels, count, *rest)
        raise UnknownError(f"for {op}, rounding={name} needs {error}") from None


def clamp_steps(
    bound: Callable[..., Array], storage: Format, scale: Array, offset: Any, *limits: Array
) -> tuple[Array, ...]:
    """The lowest and highest result, counted from the offset."""
    out = _side(storage, scale, offset)
    ends = [end - out.offset.astype(I64) for end in (storage.low, storage.high)]
    found = [np.clip(bound(limit, out).astype(F64), *ends) for limit in limits] or ends
    return tuple(x.astype(I64 if storage.holds_sums else I32) for x in found)


def _stored(call: Call, job: Job, whole: Formula) -> Tensor:
    assert call.target is not None
    out = results.destination(job, call.target, whole.shape, whole.order)
    bound = call.method.bound or call.runtime.bound
    low, high = graph.on_host(clamp_steps, bound, *_described(out.grid), *(call.limits or ()))
    dtype = I64 if I64 in (whole.expr.dtype, low.dtype) else I32
    codes = e.clamp(whole.expr.to(dtype), *(e.variable(name, low.dtype).to(dtype) for name in ("low", "high")))
    codes = codes.to(I32) + out.grid.form("out").offset
    inputs = {**whole.inputs, "low": low, "high": high, **out.grid.inputs("out", out.shape)}
    job.store(whole._replace(expr=codes, inputs={x: inputs[x] for x in e.names((codes,)) if x in inputs}), out.codes)
    return out
