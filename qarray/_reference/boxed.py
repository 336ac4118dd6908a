"""The primitives, a box at a time. Their views hold the numbers of their buffers; see `operands.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._ir import expr as e
from .._ir import losses
from .._ir.buffer import Buffer
from .._ir.expr import Expr
from .._ir.plan import Run
from .._ir.primitives import (
    Attention,
    Count,
    Elementwise,
    FloatProduct,
    Fold,
    Gemm,
    Primitive,
    Product,
    Reduction,
    Scan,
    Select,
    Sort,
)
from .._ir.view import View, boxes
from .operands import Box, evaluation, placed, slices, writer

# Work goes in boxes of this many elements, so that temporaries stay small.
BOX = 1 << 16
_FACTOR_BOX = 1 << 18
_FLOAT32_DEPTH = 256  # float32 holds any sum of this many products of 8-bit steps

Buffers = Sequence[Buffer]


def bound(primitive: Primitive) -> Run:
    """The work, which takes the buffers."""
    if isinstance(primitive, Elementwise):
        return _finishing(primitive)
    if isinstance(primitive, Reduction):
        return _reducing(primitive)
    if isinstance(primitive, Select):
        return functools.partial(_select, *primitive[:4])
    if isinstance(primitive, Sort):
        return lambda buffers: _sort(*placed(primitive, buffers))
    if isinstance(primitive, Count):
        return lambda buffers: _count(*placed(primitive, buffers))
    if isinstance(primitive, Scan):
        return _scanning(primitive)
    if isinstance(primitive, Gemm) and isinstance(primitive.product, Product):
        return _multiplying(primitive.product, primitive.epilogue)
    finish = _finishing(primitive.epilogue, ("acc",))
    if isinstance(primitive, Attention):
        return lambda buffers: finish(buffers, _attention(primitive, buffers))
    product, epilogue = primitive
    assert isinstance(product, FloatProduct)
    if epilogue.exprs == (product.acc,):
        return lambda buffers: placed(epilogue.outputs[0], buffers).write(_float_product(product, buffers))
    return lambda buffers: finish(buffers, _float_product(product, buffers))


def _finishing(kernel: Elementwise, given: tuple[str, ...] = (), as_numbers: bool = False) -> Callable[..., None]:
    """It takes the buffers, and then the `given` variables; see `evaluation`."""
    (opened, store), shape = _storing(kernel, given, as_numbers), kernel.outputs[0].shape
    if math.prod(shape) <= BOX:
        return lambda buffers, *known: store(buffers, None, opened(buffers)(None, *known))

    def finish(buffers: Buffers, *known: Array) -> None:
        within = opened(buffers)
        for box in boxes(shape, BOX):
            losses.current.size = math.prod(map(len, box))
            store(buffers, box, within(box, *(x[slices(x.shape, box)] for x in known)))

    return finish


def _storing(kernel: Elementwise, given: tuple[str, ...], as_numbers: bool = False) -> tuple[Any, Callable[..., None]]:
    """The kernel's `evaluation`, and the function that stores its results. The last of those are outputs' shifts."""
    if kernel.exprs[0].op is e.PLACED:
        return evaluation(kernel.exprs[0].args, kernel.inputs, given, as_numbers), functools.partial(
            _place, kernel.outputs[0]
        )
    shifts = {i: expr.args[1] for i, expr in enumerate(kernel.exprs) if expr.op is e.SHIFTED}
    exprs = (*kernel.exprs, *shifts.values())
    ways = [(i, writer(view), exprs.index(shifts[i]) if i in shifts else None) for i, view in enumerate(kernel.outputs)]

    def store(buffers: Buffers, box: Box | None, results: Sequence[Any]) -> None:
        for i, write, shift in ways:
            write(buffers, box, results[i], 0 if shift is None else int(results[shift]))

    return evaluation(exprs, kernel.inputs, given, as_numbers), store


def _place(out: View, buffers: Buffers, box: Box | None, results: Sequence[Any]) -> None:
    values, positions, chosen = np.broadcast_arrays(*results)
    at, target = positions[chosen] + out.start, placed(out, buffers).buffer
    target.write(lambda memory: memory.view(out.dtype).__setitem__(at, values[chosen]))


def _reducing(reduction: Reduction) -> Run:
    shape, axes, folds, inputs, epilogue, _ = reduction
    keeps, is_small = len(axes) < len(shape), math.prod(shape) <= BOX
    opened = evaluation(tuple(fold.expr for fold in folds), inputs)
    finish = _finishing(epilogue, tuple(fold.name for fold in folds), as_numbers=not keeps)
    ways: list[Any] = [(fold.op.numpy, fold.total_dtype, fold.identity, fold.expr.dtype.type) for fold in folds]

    def folded(terms: Sequence[Any], extents: Shape) -> list[Any]:
        return [
            ufunc.reduce(x if x.shape == extents else np.broadcast_to(x, extents), axes, wide, None, keeps, identity)
            for (ufunc, wide, identity, _), x in zip(ways, terms)
        ]

    def reduce(buffers: Buffers) -> None:
        within = opened(buffers)
        if is_small:
            totals = folded(within(None), shape)
        else:
            totals = [np.full(reduction.kept * keeps, identity, wide) for _, wide, identity, _ in ways]
            for box in boxes(shape, BOX):
                for (ufunc, *_), total, found in zip(ways, totals, folded(within(box), tuple(map(len, box)))):
                    ufunc(part := total[slices(total.shape, box) or ...], found, out=part)
        finish(buffers, *[way[-1](total) for way, total in zip(ways, totals)])

    return reduce


def _values(expr: Expr, views: Mapping[str, View], buffers: Buffers) -> Callable[..., Array]:
    """It takes a range of each axis, and gives a value for every element of that box."""
    within = evaluation((expr,), views)(buffers)
    return lambda *box: np.broadcast_to(within(box)[0], tuple(map(len, box)))


def _sort(codes: View, out: View) -> None:
    out.write((np.argsort if out.dtype == e.I64 else np.sort)(codes.read(), kind="stable"))  # which is a radix sort


def _count(codes: View, out: View, low: int) -> None:
    pieces = (codes.indexed(box).read().astype(np.intp).ravel() for box in boxes(codes.shape, 16 * BOX))
    out.write(sum(np.bincount(piece - low, minlength=out.size) for piece in pieces))  # type: ignore[arg-type]


def _scanning(scan: Scan) -> Run:
    """Floats are summed in float64. Each box starts from the last sums of the one before it along the axis."""
    (inputs, expr, shape), axis, (opened, store) = scan.terms, scan.axis, _storing(scan.epilogue, ("acc",))
    wide, terms = Fold("", e.add, expr).total_dtype, evaluation((expr,), inputs)

    def run(buffers: Buffers) -> None:
        within, values = opened(buffers), terms(buffers)
        carried = np.zeros((*shape[:axis], 1, *shape[axis + 1 :]), wide) if math.prod(shape) > BOX else None
        for box in boxes(shape, BOX):
            sums = np.cumsum(np.broadcast_to(values(box)[0], tuple(map(len, box))), axis, wide)
            if carried is not None:
                sums += (last := carried[slices(carried.shape, box)])
                last[...] = sums.take([-1], axis)
            store(buffers, box, within(box, sums.astype(expr.dtype, copy=False)))

    return run


def _select(keys: Expr, views: Mapping[str, View], shape: Shape, out: View, buffers: Buffers) -> None:
    values, n, k = _values(keys, views, buffers), shape[-1], out.shape[-1]
    for rows in boxes(shape[:-1], max(BOX // n, 1)):
        best = np.empty((*map(len, rows), 0), keys.dtype)
        for (columns,) in boxes((n,), max(BOX, 4 * k)):
            best = np.concatenate([best, values(*rows, columns)], -1)
            best = np.partition(best, -k)[..., -k:] if best.shape[-1] > k else best
        placed(out, buffers).indexed([*rows, range(k)]).write(np.sort(best)[..., ::-1])


def _multiplying(layout: Product, epilogue: Elementwise) -> Run:
    """Box by box, each small beside the operands, so that a convolution's patches never exist at once."""
    opened, store = _storing(epilogue, ("acc",))

    def multiply(buffers: Buffers) -> None:
        product, within = placed(layout, buffers), opened(buffers)
        held = product.a.buffer.nbytes + product.b.buffer.nbytes + epilogue.outputs[0].nbytes
        for box, acc in _accumulators(product, min(max(held // 64, BOX // 8), _FACTOR_BOX)):
            store(buffers, box, within(box, acc))

    return multiply


def exact_type(product: Product) -> Any:
    """The floats that hold every sum of a product of one box."""
    return np.float32 if product.has_8_bit_steps and product.depth <= _FLOAT32_DEPTH else np.float64


def _accumulators(product: Product, budget: int) -> Iterator[tuple[Box, Array]]:
    """BLAS, on K blocks so short that every partial sum is an exact float."""
    shape, depth = product.shape, product.depth
    real, k_block = (np.float32, _FLOAT32_DEPTH) if product.has_8_bit_steps else (np.float64, 1 << 18)
    a, b = product.a.read(), product.b.read()
    a_offset, b_offset = (
        np.zeros((1,) * len(shape), real) if view is None else np.array(view.read(), real, ndmin=len(shape))
        for view in (product.a_offset, product.b_offset)
    )

    def steps(codes: Array, offset: Array, box: Box) -> Array:
        part = codes[slices(codes.shape[: len(box)], box)]
        part = part.astype(real, order="C").reshape(*part.shape[: len(box)], depth)
        return part - offset[slices(offset.shape[:-1], box)]

    for columns in boxes((*b.shape[: len(shape) - 2], shape[-1]), max(4 * budget // depth, 1)):
        right = steps(b, b_offset.mT, columns).mT
        batch = [range(n) if m == 1 else r for n, m, r in zip(shape, b.shape, columns[:-1])]
        for part in boxes((*map(len, batch), shape[-2]), max(budget // max(depth // 2, len(columns[-1])), 1)):
            box = [*(outer[r.start : r.stop] for outer, r in zip(batch, part)), part[-1], columns[-1]]
            left, matching = steps(a, a_offset, box[:-1]), right[slices(right.shape[:-2], part[:-1])]
            acc = np.zeros(tuple(map(len, box)), product.acc.dtype)
            for k in range(0, depth, k_block):
                acc += (left[..., k : k + k_block] @ matching[..., k : k + k_block, :]).astype(acc.dtype)
            yield box, acc


def _float_product(product: FloatProduct, buffers: Buffers) -> Array:
    a, views, shape = placed(product.a, buffers).read(), product.inputs, product.shape
    right = _values(product.b, views, buffers)
    batch = np.broadcast_shapes((1,) * len(shape), *(view.shape for view in views.values()))[:-2]
    out = np.empty(shape, a.dtype)
    depth = range(a.shape[-1])
    for *matrices, columns in boxes((*batch, shape[-1]), max(2 * BOX // len(depth), 1)):
        where = slices(batch, matrices)
        out[(*where, slice(None), slice(columns.start, columns.stop))] = a[where] @ right(*matrices, depth, columns)
    return out


def _attention(primitive: Attention, buffers: Buffers) -> Array:
    """A band of queries at a time, against all their keys."""
    *batch, heads, positions, _ = primitive.queries.shape
    length, width = int(placed(primitive.length, buffers).read()), primitive.values.shape[-1]
    terms = primitive.scaled_queries, primitive.keys, primitive.values
    queries, keys, values = (_values(term.expr, term.inputs, buffers) for term in terms)
    bias = primitive.bias and _values(primitive.bias.expr, primitive.bias.inputs, buffers)
    depth = range(primitive.keys.shape[-1])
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
