"""The 2017 gemmlowp product, and the packed layouts that Arm's kernel read."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.checks import Array, Shape
from .._engine import epilogue, product
from .._engine.job import Job, Sums, plain
from .._ir import expr as e
from .._ir import fixedpoint
from .._ir.expr import I32, I64
from .._ir.fixedpoint import INT32_MAX, INT32_MIN
from .._ir.primitives import Product
from .._ir.view import View
from ._calls import Argument, Call, argument, validated

_UINT8 = np.dtype("uint8")
_PACKABLE = ("int32", "float32", "uint8", "int8", "uint16", "int16", "float16", "uint32")
_FARTHEST_OFFSET = 2**16


@validated
def gemm(
    a: ArrayLike,
    b: ArrayLike,
    a_offset: int,
    b_offset: int,
    output_offset: int,
    output_mult_int: int,
    shift: int,
    *,
    rounding: str = "nearest",
) -> Call:
    """Computes gemmlowp's product of 2017, saturated to uint8.

    That is ``((a + a_offset) @ (b + b_offset) + output_offset) * output_mult_int >> shift``.

    Parameters
    ----------
    a, b
        uint8 matrices.
    a_offset, b_offset
        Added to the codes, so each is minus a zero point. They may be up to 65,536 either way.
    output_offset, output_mult_int, shift
        The integers of the formula.
    rounding
        gemmlowp's ``"nearest"``, or ``"floor"`` as in Arm's 2017 kernel.

    Examples
    --------
    >>> a, b = np.uint8([[12, 14, 10]]), np.uint8([[23], [25], [9]])
    >>> qa.lowp.gemm(a, b, -10, -20, 1, 1, 1)
    array([[14]], dtype=uint8)
    """
    left, right = argument("a", a, ["uint8"], [2]), argument("b", b, ["uint8"], [2])
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"cannot multiply {left} by {right}")
    multiply = _multiplier(a_offset, b_offset, output_offset, output_mult_int, shift, rounding)
    shape = (left.shape[0], right.shape[1])

    def run() -> Array:
        rows, columns = left.view(), right.view().transposed((1, 0))
        return multiply(Job.on("gemm", [rows, columns], product.work(shape, left.shape[1])), rows, columns)

    return Call(shape, _UINT8, run)


@validated
def gemm_packed(
    packed_a: ArrayLike,
    packed_b: ArrayLike,
    shape: tuple[int, int],
    a_offset: int,
    b_offset: int,
    output_offset: int,
    output_mult_int: int,
    shift: int,
    *,
    rounding: str = "nearest",
) -> Call:
    """Computes `gemm` from Arm's packed layouts.

    Parameters
    ----------
    packed_a, packed_b
        ``interleave4x4(a)`` and ``transpose1xw(b)``.
    shape
        The result's, ``(M, N)``.
    a_offset, b_offset, output_offset, output_mult_int, shift, rounding
        As for `gemm`.

    Examples
    --------
    >>> a, b = np.uint8([[12, 14, 10]]), np.uint8([[23], [25], [9]])
    >>> qa.lowp.gemm_packed(qa.lowp.interleave4x4(a), qa.lowp.transpose1xw(b), (1, 1), -10, -20, 1, 1, 1)
    array([[14]], dtype=uint8)
    """
    left, right = argument("packed_a", packed_a, ["uint8"], [2]), argument("packed_b", packed_b, ["uint8"], [2])
    size, depth = checks.shape_of(shape), left.shape[1] // 4
    if len(size) != 2 or (left.shape, right.shape) != tuple(map(_packed_shape, size, (depth, depth), (4, 16))):
        raise ValueError(
            f"shape (M, N) = {size} needs (ceil(M / 4), 4K) and (ceil(N / 16), 16K); got {left} and {right}"
        )
    multiply = _multiplier(a_offset, b_offset, output_offset, output_mult_int, shift, rounding)

    def run() -> Array:
        views = left.view(), right.view()
        job = Job.on("gemm_packed", views, product.work(size, depth))
        rows, columns = (
            job.copy(_lines(view, width)).reshape((view.shape[0] * width, depth)).sliced(0, 0, n)
            for view, width, n in zip(views, (4, 16), size)
        )
        return multiply(job, rows, columns)

    return Call(size, _UINT8, run)


@validated
def interleave4x4(a: ArrayLike) -> Call:
    """Packs a left factor: ``out[i // 4, 4 * k + i % 4] = a[i, k]``, padded with zeros.

    Parameters
    ----------
    a
        ``(M, K)``, which gives ``(ceil(M / 4), 4 * K)``.

    Examples
    --------
    >>> qa.lowp.interleave4x4(np.uint8([[1, 2], [3, 4]]))
    array([[1, 3, 0, 0, 2, 4, 0, 0]], dtype=uint8)
    """
    return _packing("interleave4x4", argument("a", a, _PACKABLE, [2]), (0, 1), 4)


@validated
def transpose1xw(b: ArrayLike) -> Call:
    """Packs a right factor: ``out[j // W, W * k + j % W] = b[k, j]``, where ``W = 16 / itemsize``.

    Parameters
    ----------
    b
        ``(K, N)``, which gives ``(ceil(N / W), W * K)``, padded with zeros.

    Examples
    --------
    >>> qa.lowp.transpose1xw(np.float32([[1, 2], [3, 4]]))
    array([[1., 2., 0., 0., 3., 4., 0., 0.]], dtype=float32)
    """
    matrix = argument("b", b, _PACKABLE, [2])
    return _packing("transpose1xw", matrix, (1, 0), 16 // matrix.dtype.itemsize)


def _packed_shape(lines: int, depth: int, width: int) -> Shape:
    return -(-lines // width), width * depth


def _lines(packed: View, width: int) -> View:
    """A packed matrix as (panel, line in the panel, k)."""
    return packed.reshape((packed.shape[0], packed.shape[1] // width, width)).transposed((0, 2, 1))


def _packing(op: str, matrix: Argument, order: Shape, width: int) -> Call:
    count, depth = (matrix.shape[axis] for axis in order)
    shape = _packed_shape(count, depth, width)

    def run() -> Array:
        # Elements move as integers, which keeps every bit.
        source = matrix.view().transposed(order)._replace(dtype=np.dtype(f"i{matrix.dtype.itemsize}"))
        job = Job.on(op, [source])
        packed = job.full(shape, View.of(0, source.dtype))
        whole, rest = divmod(count, width)
        for first, panels, lines in ((0, whole, width), (whole, int(rest > 0), rest)):
            part = source.sliced(0, first * width, first * width + panels * lines).reshape((panels, lines, depth))
            job.store(plain(part), _lines(packed, width).sliced(0, first, first + panels).sliced(1, 0, lines))
        return packed.read().view(matrix.dtype)

    return Call(shape, matrix.dtype, run)


def _multiplier(
    a_offset: int, b_offset: int, output_offset: int, output_mult_int: int, shift: int, rounding: str
) -> Callable[[Job, View, View], Array]:
    """Checks the parameters, and gives the product of (M, K) and (N, K) codes that uses them."""
    zeros = [
        -checks.integer(name, offset, -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
        for name, offset in (("a_offset", a_offset), ("b_offset", b_offset))
    ]
    factor = checks.integer("output_mult_int", output_mult_int, INT32_MIN, INT32_MAX)
    numbers = {
        "output_offset": checks.integer("output_offset", output_offset, INT32_MIN, INT32_MAX),
        "factor": factor,
        "shift": checks.integer("shift", shift, 0, 31),
        "limit": 2**40 // max(abs(factor), 1) + 1,  # past this the result saturates, so int64 never overflows
    }
    nearest = checks.one_of("rounding", rounding, ("nearest", "floor")) == "nearest"

    def multiply(job: Job, rows: View, columns: View) -> Array:
        a_zero, b_zero = (View.of(zero, I32) if zero else None for zero in zeros)
        sums = Product(rows, columns, a_zero, b_zero, far_offsets=not all(0 <= zero <= 255 for zero in zeros))
        acc = epilogue.accumulators(Sums(sums, lambda view: view), sums.shape)
        added, times, right, limit = (e.variable(name, I64) for name in numbers)
        total = e.clamp(acc.expr.to(I64) + added, -limit, limit) * times
        codes = e.clamp(fixedpoint.shift_half_away(total, right) if nearest else total >> right, 0, 255)
        return job.compute(acc.then(codes, {name: View.of(n, I64) for name, n in numbers.items()}), _UINT8).read()

    return multiply
