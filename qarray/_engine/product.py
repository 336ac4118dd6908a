"""The matrix product: which primitive computes it, for which operands."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import TypeVar

from .._base.checks import Shape
from .._formats.table import INT8, INT32, UINT8, Storage
from .._ir.expr import F32
from .._ir.primitives import Product
from .._ir.view import Key, View
from . import epilogue, results
from .epilogue import Epilogue
from .grid import Fit
from .job import Job, Operand, Sums, elements, float_type, order_of, plain, values
from .tensor import Tensor

T = TypeVar("T", bound=Operand)


def work(shape: Shape, depth: int) -> int:
    """A product's size, in the elements of other work: multiply-adds cost far less."""
    return math.prod(shape) * max(depth // 64, 1)


def matmul(job: Job, a: Operand, b: Operand, shape: Shape, how: Epilogue) -> Operand:
    """`a @ b`, whose result has `shape`. With a plain factor it is plain too, unless it has a target."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _multiply(job, a, b, shape, how)
    real = plain(_float_product(job, *_matrices(a, b)).reshape(shape))
    return epilogue.plain_result(job, epilogue.activated(real, how), how)


def _multiply(job: Job, a: Tensor, b: Tensor, shape: Shape, how: Epilogue) -> Tensor:
    left, right = _matrices(a, b)
    last = len(left.shape) - 1
    # Dynamic quantization: activations usually lean to one side, and weights do not.
    left, right = narrowed(job, left, UINT8, range(last)), narrowed(job, right, INT8, range(last))
    if last in left.varying or last in right.varying:
        real = _float_product(job, left, right).reshape(shape)
        return epilogue.rounded(job.part("quantize"), epilogue.activated(plain(real), how), how)

    left, right = (unpacked(job, x).unblocked(range(last)) for x in (left, right))
    b_offset = right.grid.offset and _swapped(right.grid.offset)
    product = Product(left.codes, right.codes, left.grid.offset, b_offset)
    full = product.shape
    # The axes that 1-D factors gained are not in the result.
    gained = [axis for axis, factor in ((last - 1, a), (last, b)) if len(factor.shape) == 1]

    def in_result(scale: View) -> View:
        if scale.size == 0:
            return View.of(1, F32)
        return scale.reshape(tuple(n for axis, n in enumerate(scale.shape) if axis not in gained))

    acc = epilogue.accumulators(Sums(product, lambda view: view.reshape(full)), shape)
    return epilogue.finish(job, acc, in_result(left.grid.scale), in_result(_swapped(right.grid.scale)), how)


def _matrices(a: T, b: T) -> tuple[T, T]:
    """Both as stacks of matrices of one rank, with the summed axis last."""

    def lifted(factor: T) -> T:
        key: Key = [*[None] * (max(len(a.shape), len(b.shape), 2) - len(factor.shape)), *map(range, factor.shape)]
        return factor.indexed(key)  # type: ignore[return-value]

    return lifted(a), lifted(_swapped(b))


def _swapped(matrices: T) -> T:
    last = len(matrices.shape) - 1
    return matrices.transposed([*range(last - 1), last, last - 1]) if last > 0 else matrices  # type: ignore[return-value]


def unpacked(job: Job, factor: Tensor) -> Tensor:
    """Integer products read whole bytes."""
    if factor.grid.storage.bits != 4:
        return factor
    codes = plain(factor.codes)._replace(order=order_of([factor], factor.shape))
    whole = INT8 if factor.grid.storage.signed else UINT8
    return Tensor(job.part("unpack").compute(codes, whole.dtype), factor.grid._replace(storage=whole))


def narrowed(job: Job, factor: Tensor, storage: Storage, axes: Container[int]) -> Tensor:
    """An int32 factor fitted to `storage`, with a scale per index of `axes`."""
    if factor.grid.storage is not INT32:
        return factor
    blocks = tuple(int(axis in axes and n != 1) for axis, n in enumerate(factor.shape))
    real = values(factor)._replace(order=order_of([factor], factor.shape))
    return results.quantize(job.part("quantize"), real, Fit.usual(storage, blocks))


def _float_product(job: Job, left: Operand, right: Operand) -> View:
    """The plain factor, or else the smaller, is held as floats. The other is dequantized as it is read."""
    if (isinstance(left, Tensor), math.prod(left.shape)) > (isinstance(right, Tensor), math.prod(right.shape)):
        return _swapped(_float_product(job, right, left))
    dtype = float_type(left, right)
    shape = Product(elements(left), elements(right)).shape
    if 0 in shape or left.shape[-1] == 0:
        return job.full(shape, View.of(0, dtype))
    floats, weights = values(left), values(_swapped(right), "b")
    a = job.part("dequantize").dense(floats.then(floats.expr.to(dtype)))
    out = job.backend.allocate(shape, dtype)
    job.backend.float_matmul(
        job.op, a.broadcast_to((*shape[:-1], a.shape[-1])), weights.expr.to(dtype), weights.inputs, out
    )
    return out
