"""The parts of Arm's locally connected layer: weights reshape, im2col, the product and col2im."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._array import QArray, delivered
from .._base.checks import Ints
from .._engine import local, product, results, shaping
from .._engine.epilogue import Epilogue
from .._engine.job import Job, plain
from .._engine.tensor import Tensor
from .._ir.expr import F32
from .._ops.arguments import Padding
from .._ops.geometry import image_axes, pair, window_on
from ._calls import Call, argument, validated

_REAL = ("float32", "float16", "QArray")
_MOVABLE = (*_REAL, "int32", "uint8", "int8", "uint16", "int16")


@validated
def reshape_weights(w: ArrayLike, bias: ArrayLike | None = None) -> Call:
    """Lays filters out as columns of ``K = C * kh * kw`` weights.

    Parameters
    ----------
    w
        Shared ``(O, C, kh, kw)`` weights, which give ``(K, O)``, or unshared ``(P, O, C, kh, kw)`` ones, which give
        ``(P, K, O)``.
    bias
        ``(O,)`` or ``(P, O)``. It becomes one more row, the last. Beside a QArray it is rounded to the weights' type,
        which must be signed and symmetric.

    Examples
    --------
    >>> qa.lowp.reshape_weights(np.float32([[[[1, 2]]]]), np.float32([9])).tolist()
    [[1.0], [2.0], [9.0]]
    """
    weights = argument("w", w, _REAL, [4, 5])
    outer, depth = weights.shape[:-3], math.prod(weights.shape[-3:])
    addend = None if bias is None else argument("bias", bias, _REAL if weights.quantized else [weights.dtype.name])
    if addend is not None and addend.shape != outer:
        raise ValueError(f"bias must have shape {outer} for {weights}; got {addend}")
    if addend is not None and isinstance(w, QArray):
        if not (w._tensor.format.signed and w.qtype.include_zero) or np.any(w.offset):
            raise ValueError(f"{weights} is asymmetric and cannot carry a bias row; add the bias in output_stage")
        if max(w._tensor.varying, default=0) >= len(outer):
            raise ValueError(f"{weights} has scales along a summed axis, which leaves none for a bias row")
    last = len(outer)
    swap = [*range(last - 1), last, last - 1]
    shape = (*outer[:-1], depth + (addend is not None), outer[-1])

    def run() -> Any:
        source = weights.operand()
        job = Job.on("reshape_weights", [source])
        flat = shaping.reshape(source, (*outer, depth), job).transposed(swap)
        out = job.allocate(shape, flat.codes.dtype)
        job.store(plain(flat.codes), out.sliced(last - 1, 0, depth))
        result = Tensor(out, flat.grid)
        if addend is not None:
            blocks = tuple(0 if axis == last - 1 else block for axis, block in enumerate(flat.grid.blocks))
            result = Tensor(out, flat.grid.changed(lambda view: view, blocks))
            row = result.indexed([*map(range, outer[:-1]), depth, range(outer[-1])])
            results.requantize(job, addend.operand(), row)
        return delivered(result)

    return Call(shape, weights.dtype, run)


@validated
def im2col(
    x: ArrayLike, kernel_size: Ints, stride: Ints = 1, padding: Padding = 0, *, dilation: Ints = 1, bias: bool = False
) -> Call:
    """Gathers the window of each of ``P`` output positions, in the order of `reshape_weights`.

    Parameters
    ----------
    x
        ``(N, C, H, W)`` images, which give ``(N, P, K)``.
    kernel_size, stride, dilation
        Each a number or a pair.
    padding
        As for ``nn.conv2d``. It is real zero, which for a QArray is its offset.
    bias
        Whether to add a last column of ones.

    Examples
    --------
    >>> qa.lowp.im2col(np.float32([[[[1, 2, 3]]]]), (1, 2)).tolist()
    [[[1.0, 2.0], [2.0, 3.0]]]
    """
    images = argument("x", x, _MOVABLE)
    window = window_on(images.shape, image_axes(images.shape), kernel_size, stride, padding, dilation)
    if bias and images.quantized:
        raise ValueError(f"{images} has no code for a column of ones; add the bias in output_stage")
    depth = images.shape[1] * math.prod(window.size) + bool(bias)
    shape = (images.shape[0], math.prod(window.positions(images.shape[2:])), depth)

    def run() -> Any:
        source = images.operand()
        return delivered(local.im2col(Job.on("im2col", [source], math.prod(shape)), source, window, bool(bias)))

    return Call(shape, images.dtype, run)


@validated
def col2im(columns: ArrayLike, output_size: Ints) -> Call:
    """Turns the outputs of each position back into images. Nothing is summed.

    Parameters
    ----------
    columns
        ``(N, P, O)``, which gives ``(N, O, rows, columns)``.
    output_size
        ``(rows, columns)``, whose product is ``P``.

    Examples
    --------
    >>> qa.lowp.col2im(np.zeros((1, 6, 4), np.float32), (2, 3)).shape
    (1, 4, 2, 3)
    """
    given, sides = argument("columns", columns, _MOVABLE, [3]), pair("output_size", output_size, 1)
    if math.prod(sides) != given.shape[1]:
        raise ValueError(f"output_size {sides} must have as many positions as axis 1 of {given}")
    shape = (given.shape[0], given.shape[2], *sides)

    def run() -> Any:
        source = given.operand().transposed((0, 2, 1))
        return delivered(shaping.copied(source, shape, Job.on("col2im", [source])))

    return Call(shape, given.dtype, run)


@validated
def locally_connected_matmul(a: ArrayLike, b: ArrayLike) -> Call:
    """Computes ``out[..., p, :] = a[..., p, :] @ b[p]``.

    Parameters
    ----------
    a, b
        ``(..., P, K)`` and ``(P, K, O)``. Both are float32, or both are QArrays, which give their accumulators.

    Examples
    --------
    >>> qa.lowp.locally_connected_matmul(np.float32([[1], [2]]), np.float32([[[10]], [[100]]])).tolist()
    [[10.0], [200.0]]
    """
    left, right = argument("a", a, ["float32", "QArray"]), argument("b", b, ["float32", "QArray"], [3])
    if left.quantized != right.quantized:
        raise TypeError(f"a and b must both be float32 or both be QArrays; got {left} and {right}")
    if left.shape[-2:] != right.shape[:2]:
        raise ValueError(f"a must be (..., P, K) and b (P, K, O); got {left} and {right}")
    *outer, positions, depth = left.shape
    shape, inner = (*outer, positions, right.shape[2]), len(outer)

    def run() -> Any:
        rows, weights = left.operand(), right.operand()
        job = Job.on("locally_connected_matmul", [rows, weights], product.work(shape, depth))
        # Positions become the first batch axis, so that all the rows at one position share its weights.
        rows = rows.transposed([inner, *range(inner), inner + 1])
        rows = rows if outer else rows.indexed([range(positions), None, range(depth)])
        weights = weights.indexed([range(positions), *[None] * (len(rows.shape) - 3), *map(range, right.shape[1:])])
        sums = product.matmul(job, rows, weights, (*rows.shape[:-1], shape[-1]), Epilogue())
        sums = sums if outer else sums.indexed([range(positions), 0, range(shape[-1])])
        return delivered(sums.transposed([*range(1, inner + 1), 0, inner + 1]))

    return Call(shape, F32, run)
