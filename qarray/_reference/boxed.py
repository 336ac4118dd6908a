"""The primitives on views of any size and layout, a box at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._ir import expr as e
from .._ir import losses
from .._ir.elements import POSITION, is_packed
from .._ir.evaluation import evaluate
from .._ir.expr import Expr
from .._ir.primitives import Attention, FloatProduct, Fold, Primitive, Product, Reduction, Select, Sort, Stage, Term
from .._ir.view import View, boxes

# Work goes in boxes of this many elements, so that temporaries stay small.
_BOX = 1 << 16
_FACTOR_BOX = 1 << 18

Box = Sequence[range]


def run(primitive: Primitive) -> None:
    if isinstance(primitive, Stage):
        finish(primitive, {})
    elif isinstance(primitive, Reduction):
        finish(primitive.then, folded(*primitive[:4]))
    elif isinstance(primitive, Select):
        select(*primitive)
    elif isinstance(primitive, Sort):
        primitive.out.write(np.sort(primitive.codes.read(), kind="stable"))  # which for bytes is a radix sort
    elif isinstance(primitive, Attention):
        finish(primitive.then, {"acc": attention(primitive)})
    elif isinstance(primitive.product, Product):
        multiply(primitive.product, primitive.then)
    elif primitive.then.exprs == (primitive.product.acc,):
        primitive.then.outputs[0].write(float_product(primitive.product))
    else:
        finish(primitive.then, {"acc": float_product(primitive.product)})


def _slices(shape: Shape, box: Box) -> tuple[slice, ...]:
    """The part of an array of `shape` that broadcasts to `box`."""
    return tuple(slice(None) if n == 1 else slice(r.start, r.stop) for n, r in zip(shape, box[len(box) - len(shape) :]))


class _Inputs:
    """The variables of some expressions, on the host, to be read box by box."""

    def __init__(self, exprs: tuple[Expr, ...], views: Mapping[str, View], given: Mapping[str, Array]) -> None:
        used = {name: views[name] for name in e.names(exprs) if name not in given}
        self._tables = {name: used.pop(name).on_host() for name in list(used) if name in e.tables(exprs)}
        # Packed codes and positions grow as they are read, so only a box of them is.
        grow = [name for name, view in used.items() if is_packed(view.dtype) or view.dtype == POSITION]
        self._unread = {name: used.pop(name).on_host() for name in grow}
        self._views = used
        self._arrays = {name: view.stored().read() for name, view in used.items()} | dict(given)

    def within(self, box: Box) -> dict[str, Any]:
        found: dict[str, Any] = {name: self._part(name, array, box) for name, array in self._arrays.items()}
        for name, view in self._unread.items():
            found[name] = view.indexed([range(n)[part] for n, part in zip(view.shape, _slices(view.shape, box))]).read()
        return found | self._tables

    def _part(self, name: str, array: Array, box: Box) -> Array:
        if array.size == 1:
            return array.reshape(())
        blocks = self._views[name].blocks if name in self._views else None
        if blocks is None:
            return array[_slices(array.shape, box)]
        axes = zip(box[len(box) - array.ndim :], blocks, array.shape)
        return array[np.ix_(*(np.arange(r.start, r.stop) // block if n > 1 else [0] for r, block, n in axes))]


def finish(stage: Stage, given: Mapping[str, Array]) -> None:
    inputs = _Inputs(stage.exprs, stage.inputs, given)
    for box in boxes(stage.outputs[0].shape, _BOX):
        losses.current.size = math.prod(map(len, box))
        _store(stage, box, inputs.within(box))


def _store(stage: Stage, box: Box, values: Mapping[str, Array]) -> None:
    for output, expr, result in zip(stage.outputs, stage.exprs, evaluate(stage.exprs, values)):
        if expr.op is e.SHIFTED:
            output = output._replace(start=output.start + int(evaluate(expr.args[1:], values)[0]))
        output.indexed(box).write(result)


def folded(shape: Shape, axes: Shape, folds: tuple[Fold, ...], views: Mapping[str, View]) -> dict[str, Array]:
    exprs = tuple(fold.expr for fold in folds)
    inputs = _Inputs(exprs, views, {})
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    totals = [np.full(kept, fold.identity, fold.total_dtype) for fold in folds]
    for box in boxes(shape, _BOX):
        for fold, total, values in zip(folds, totals, evaluate(exprs, inputs.within(box))):
            ufunc: Any = fold.op.numpy
            part = total[_slices(kept, box) or ...]
            values = np.broadcast_to(values, tuple(map(len, box)))
            ufunc(part, ufunc.reduce(values, axes, total.dtype, keepdims=True), out=part)
    return {fold.name: total for fold, total in zip(folds, totals)}


def select(keys: Expr, views: Mapping[str, View], shape: Shape, out: View) -> None:
    inputs, n, k = _Inputs((keys,), views, {}), shape[-1], out.shape[-1]
    for rows in boxes(shape[:-1], max(_BOX // n, 1)):
        best = np.empty((*map(len, rows), 0), keys.dtype)
        for (columns,) in boxes((n,), max(_BOX, 4 * k)):
            found = np.broadcast_to(
                evaluate((keys,), inputs.within((*rows, columns)))[0], (*best.shape[:-1], len(columns))
            )
            best = np.concatenate([best, found], -1)
            best = np.partition(best, -k)[..., -k:] if best.shape[-1] > k else best
        out.indexed([*rows, range(k)]).write(np.sort(best)[..., ::-1])


def multiply(product: Product, then: Stage) -> None:
    """Box by box, each small beside the operands, so that a convolution's patches never exist at once."""
    held = product.a.buffer.nbytes + product.b.buffer.nbytes + then.outputs[0].nbytes
    inputs = _Inputs(then.exprs, then.inputs, {"acc": np.zeros(())})
    for box, acc in _accumulators(product, min(max(held // 64, _BOX // 8), _FACTOR_BOX)):
        _store(then, box, inputs.within(box) | {"acc": acc})


def _accumulators(product: Product, budget: int) -> Iterator[tuple[Box, Array]]:
    """BLAS, on stretches of the depth so short that every partial sum is an exact float."""
    shape, depth = product.shape, product.depth
    real, stretch = (np.float32, 256) if product.has_8_bit_steps else (np.float64, 1 << 18)
    a, b = product.a.read(), product.b.read()
    a_offset, b_offset = (
        np.zeros((1,) * len(shape), real) if view is None else np.array(view.read(), real, ndmin=len(shape))
        for view in (product.a_offset, product.b_offset)
    )

    def steps(codes: Array, offset: Array, box: Box) -> Array:
        part = codes[_slices(codes.shape[: len(box)], box)]
        part = part.astype(real, order="C").reshape(*part.shape[: len(box)], depth)
        return part - offset[_slices(offset.shape[:-1], box)]

    for columns in boxes((*b.shape[: len(shape) - 2], shape[-1]), max(4 * budget // depth, 1)):
        right = steps(b, b_offset.mT, columns).mT
        batch = [range(n) if m == 1 else r for n, m, r in zip(shape, b.shape, columns[:-1])]
        for part in boxes((*map(len, batch), shape[-2]), max(budget // max(depth // 2, len(columns[-1])), 1)):
            box = [*(outer[r.start : r.stop] for outer, r in zip(batch, part)), part[-1], columns[-1]]
            left, matching = steps(a, a_offset, box[:-1]), right[_slices(right.shape[:-2], part[:-1])]
            acc = np.zeros(tuple(map(len, box)), product.acc.dtype)
            for k in range(0, depth, stretch):
                acc += (left[..., k : k + stretch] @ matching[..., k : k + stretch, :]).astype(acc.dtype)
            yield box, acc


def float_product(product: FloatProduct) -> Array:
    a, b, views, shape = product.a.read(), product.b, product.inputs, product.shape
    inputs = _Inputs((b,), views, {})
    batch = np.broadcast_shapes((1,) * len(shape), *(view.shape for view in views.values()))[:-2]
    out = np.empty(shape, a.dtype)
    depth = range(a.shape[-1])
    for *matrices, columns in boxes((*batch, shape[-1]), max(2 * _BOX // len(depth), 1)):
        box = (*matrices, depth, columns)
        right = np.broadcast_to(evaluate((b,), inputs.within(box))[0], tuple(map(len, box)))
        where = _slices(batch, matrices)
        out[(*where, slice(None), slice(columns.start, columns.stop))] = a[where] @ right
    return out


def attention(primitive: Attention) -> Array:
    """A band of queries at a time, against all their keys."""
    *batch, heads, positions, _ = primitive.queries.shape
    length, width = int(primitive.length.read()), primitive.values.shape[-1]

    def reader(term: Term) -> Callable[..., Array]:
        inputs = _Inputs((term.expr,), term.inputs, {})
        return lambda *box: np.broadcast_to(evaluate((term.expr,), inputs.within(box))[0], tuple(map(len, box)))

    queries, keys, values = map(reader, (primitive.scaled_queries, primitive.keys, primitive.values))
    bias, depth = primitive.bias and reader(primitive.bias), range(primitive.keys.shape[-1])
    out, seen = np.empty((*batch, heads, positions, width), np.float32), range(length)
    for outer in boxes(tuple(batch), max(_FACTOR_BOX // (length * (len(depth) + width + heads * positions)), 1)):
        k, v = keys(*outer, seen, depth)[..., None, :, :], values(*outer, seen, range(width))[..., None, :, :]
        for rows in boxes((heads, positions), max(_FACTOR_BOX // length, 1)):
            scores = queries(*outer, *rows, depth) @ k.mT + (bias(*outer, *rows, seen) if bias else 0)
            if primitive.causal:
                last = np.array(rows[1])[:, None] + (length - positions if primitive.causal == "lower_right" else 0)
                scores = np.where(np.arange(length) <= last, scores, -np.inf)
            peaks = np.fmax.reduce(scores, -1, keepdims=True, initial=np.finfo(np.float32).min)
            weights = np.exp(scores - peaks).astype(np.float64)
            total = weights.sum(-1, keepdims=True)
            out[tuple(slice(r.start, r.stop) for r in (*outer, *rows))] = weights @ v / np.where(total == 0, 1, total)
    return out
