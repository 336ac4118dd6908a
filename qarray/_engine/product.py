"""The matrix product: which primitive computes it, for which operands."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from .._base import settings
from .._base.checks import Shape
from .._formats.table import FORMATS, SIGNS
from .._ir import expr as e
from .._ir.elements import PACKED
from .._ir.expr import F32, I32
from .._ir.fixedpoint import INT32_MAX
from .._ir.primitives import INT32_DEPTH, FloatProduct, Product
from .._ir.view import Key, View
from . import epilogue, moments, results, rules
from .epilogue import Epilogue
from .grid import Grid
from .job import Formula, Job, Sums, float_type, order_of, plain, steps, values
from .tensor import Tensor

T = TypeVar("T", Tensor, View)


def work(shape: Shape, depth: int) -> int:
    """A product's size, in the elements of other work: multiply-adds cost far less."""
    return math.prod(shape) * max(depth // 64, 1)


def matmul(job: Job, a: Tensor, b: Tensor, shape: Shape, how: Epilogue) -> Tensor:
    """`a @ b`, whose result has `shape`."""
    a, b, how = factors(a, b, how)
    left, right = matrices(a, b)
    last = len(left.shape) - 1
    if right.format is SIGNS and meets_signs(left, right, shape):
        return epilogue.rounded(job, by_signs(job, left, right, shape), how)
    if not is_exact(a, b) or last in left.varying or last in right.varying or _suits_floats(left, right, how):
        return epilogue.rounded(job, _float_product(job, left, right, shape, how), how)

    left, right = (x.unblocked(range(last)) for x in (left, right))
    # The axes that 1-D factors gained are not in the result.
    gained = [axis for axis, factor in ((last - 1, a), (last, b)) if len(factor.shape) == 1]

    def in_result(scale: View) -> View:
        if scale.size == 0:
            return View.of(1, F32)
        return scale.reshape(tuple(n for axis, n in enumerate(scale.shape) if axis not in gained))

    acc, scales = sums(left, right, shape), (in_result(left.grid.scale), in_result(_swapped(right.grid.scale)))
    if left.format.is_affine and right.format.is_affine:
        is_outer = left.shape[-1] == 1 and not gained and not (how.bias or how.call) and 0 not in shape
        if is_outer and left.format.bits + right.format.bits > 16 and rules.most_of_sums((left, right), 1) <= INT32_MAX:
            column, row = steps(left, "a"), steps(_swapped(right), "b")
            acc = column.then(column.expr * row.expr, row.inputs)._replace(shape=shape)
        return epilogue.finish(job, acc, (left, right), *scales, how)
    intercepts = left.grid.intercept, right.grid.intercept and _swapped(right.grid.intercept)
    terms = [Terms(scale, view and in_result(view), None) for scale, view in zip(scales, intercepts)]
    for i, (x, other) in enumerate(((left, right), (right, left))):
        if other.format.has_intercept or x.format.keeps_nan:
            total = moments.total(job.part("sum"), x.without(intercept=True), (last,))
            terms[i] = terms[i]._replace(total=in_result(_swapped(total) if i else total))
    return epilogue.rounded(job, expanded(acc, terms[0], terms[1], View.of(left.shape[-1], F32)), how)


def meets_signs(left: Tensor, right: Tensor, shape: Shape) -> bool:
    """Whether `by_signs` takes those `matrices`, of which the right one is signs."""
    last, storage = len(left.shape) - 1, left.format
    is_exact = storage is SIGNS or (storage.is_affine and storage.bits <= 8)
    if not is_exact or any(last in x.varying or max(x.grid.blocks, default=0) > 1 for x in (left, right)):
        return False
    return 0 < left.shape[-1] <= INT32_DEPTH // 2 and 0 not in shape


def by_signs(job: Job, left: Tensor, right: Tensor, shape: Shape) -> Formula:
    """A sign is twice its bit, less one. So integers, or other signs, meet signs on the exact product's kernels."""
    last, storage = len(left.shape) - 1, left.format
    if storage is SIGNS:
        signs = job.part("unpack").compute(plain(left.codes).then(plain(left.codes).expr * 2 - 1), PACKED["int2"])
        left = Tensor(signs, left.grid._replace(storage=FORMATS["int2"]))
    acc, full = sums(left, right, shape), Product(left.codes, right.codes).shape
    views = {"total": job.part("sum").folded(steps(left), (last,), e.add), "a_scale": left.grid.scale}
    views["b_scale"] = _swapped(right.grid.scale)
    whole = (acc.expr * 2 - e.variable("total", I32)).to(F32)
    real = whole * e.variable("a_scale", F32) * e.variable("b_scale", F32)
    return acc.then(real, {name: view.broadcast_to(full).reshape(shape) for name, view in views.items()})


class Terms(NamedTuple):
    """Of one factor: its parameters, and its values less the intercept, summed as they are in each result."""

    scale: View
    intercept: View | None
    total: View | None


def expanded(acc: Formula, a: Terms, b: Terms, count: View) -> Formula:
    """`sum((x + i) * (y + j)) = sum(x * y) + j * sum(x) + i * sum(y) + count * i * j`.

    A missing code makes its factor's total NaN, and so the result.
    """
    inputs = {f"{side}_{name}": x for side, terms in zip("ab", (a, b)) for name, x in terms._asdict().items() if x}
    known = {name: e.variable(name, F32) for name in inputs}
    real = acc.expr.to(F32) * known["a_scale"] * known["b_scale"]
    for own, other in ("ab", "ba"):
        if f"{own}_total" in known:
            real += known[f"{own}_total"] * known.get(f"{other}_intercept", 0)
    if a.intercept and b.intercept:
        real += e.variable("count", F32) * known["a_intercept"] * known["b_intercept"]
    return acc.then(real, inputs | {"count": count})


def sums(left: Tensor, right: Tensor, shape: Shape) -> Formula:
    """The accumulators of `matrices` that have no blocks."""
    product = Product(left.codes, right.codes, left.grid.offset, right.grid.offset and _swapped(right.grid.offset))
    return epilogue.accumulators(Sums(product, lambda view: view.reshape(product.shape)), shape)


def matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both as stacks of matrices of one rank, with the summed axis last."""

    def lifted(factor: Tensor) -> Tensor:
        key: Key = [*[None] * (max(len(a.shape), len(b.shape), 2) - len(factor.shape)), *map(range, factor.shape)]
        return factor.indexed(key)

    return lifted(a), lifted(_swapped(b))


def _swapped(matrices: T) -> T:
    last: int = len(matrices.shape) - 1
    return matrices.transposed([*range(last - 1), last, last - 1]) if last > 0 else matrices


def unpacked(job: Job, factor: Tensor) -> Tensor:
    """Convolutions read whole bytes."""
    whole = factor.format.in_bytes
    if whole is factor.format:
        return factor
    codes = plain(factor.codes)._replace(order=order_of([factor], factor.shape))
    return Tensor(job.part("unpack").compute(codes, whole.dtype), factor.grid._replace(storage=whole))


def is_exact(a: Tensor, b: Tensor) -> bool:
    """Whether the integer kernels take such factors. int32 ones are multiplied as floats."""
    return all(x.format.is_uniform and not x.format.holds_sums for x in (a, b))


def _suits_floats(left: Tensor, right: Tensor, how: Epilogue) -> bool:
    """For a result that is a float anyway: 16-bit codes take four integer products, which only large matrices repay."""
    is_float = not (how.target or how.call) and rules.most_of_sums((left, right), left.shape[-1]) > INT32_MAX
    return is_float and left.format.bits + right.format.bits > 16 and min(*left.shape[-2:], right.shape[-2]) <= 4


def factors(a: Tensor, b: Tensor, how: Epilogue) -> tuple[Tensor, Tensor, Epilogue]:
    """With the result's target. Inside a compiled function, a float product takes its factors unrounded."""
    return (a, b, how.after(a, b)) if is_exact(a, b) else (results.unrounded(a), results.unrounded(b), how.after(a, b))


def _float_product(job: Job, left: Tensor, right: Tensor, shape: Shape, how: Epilogue) -> Formula:
    """The weights, which are dequantized as they are read, are the factor in codes, or in blocks, or the larger."""
    dtype, full = float_type(left, right), Product(left.codes, right.codes).shape
    claims = [(not x.format.is_float, len(x.shape) - 1 in x.varying, x.codes.size) for x in (left, right)]
    swaps = claims[0] > claims[1]
    left, right = (right, left) if swaps else (left, right)
    rows, weights = values(left, "a"), values(_swapped(right), "b")
    a, is_half = left.codes.broadcast_to((*full[:-2], *left.shape[-2:])), settings.get("precision") == "half"
    decoding = rows.expr.to(dtype), left.grid.inputs("a", left.shape)
    product = FloatProduct(a, weights.expr.to(dtype), weights.inputs, right.shape[-2], *decoding, is_half)
    arranged = Sums(product, lambda view: _swapped(view.reshape(full)) if swaps else view.reshape(full))
    acc = epilogue.accumulators(arranged, shape)
    if swaps and shape == full and isinstance(how.target, Grid) and how.target.storage.is_plain:
        # The kernel stores along its own rows, and the host puts an ndarray in order as it reads it.
        return acc._replace(order=(*range(len(full) - 2), len(full) - 1, len(full) - 2))
    return acc
