"""The parts of Arm's locally connected layer: weights reshape, im2col, the product and col2im."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import delivered
from .._engine import local, product, results, shaping
from .._engine.epilogue import Epilogue
from .._engine.job import Job, plain
from .._engine.tensor import Tensor
from .._ir.expr import F32
from .._ops.geometry import image_axes, pair, window_on
from ._calls import Call, argument, validated

_REAL = ("float32", "float16", "QArray")
_MOVABLE = (*_REAL, "int32", "uint8", "int8", "uint16", "int16")


@validated
def reshape_weights(w: Any, bias: Any = None) -> Call:
    """Shared ``(O, C, kh, kw)`` weights to ``(K, O)``, or unshared ``(P, O, C, kh, kw)`` ones to ``(P, K, O)``.

    ``K = C * kh * kw``. A bias, ``(O,)`` or ``(P, O)``, becomes one more row, the last. With a QArray it is rounded
    onto the weights' grid, which must be signed and symmetric.
    """
    weights = argument("w", w, _REAL, [4, 5])
    outer, depth = weights.shape[:-3], math.prod(weights.shape[-3:])
    addend = None if bias is None else argument("bias", bias, _REAL if weights.quantized else [weights.dtype.name])
    if addend is not None and addend.shape != outer:
        raise ValueError(f"bias must have shape {outer} for {weights}; got {addend}")
    if addend is not None and weights.quantized:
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
    x: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0, *, dilation: Any = 1, bias: bool = False
) -> Call:
    """``(N, C, H, W)`` images to ``(N, P, K)``: each output position's window, in the order of ``reshape_weights``.

    Padding is real zero, which for a QArray is its offset. ``bias=True`` adds a last column of ones.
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
def col2im(columns: Any, output_size: Any) -> Call:
    """``(N, P, O)`` to ``(N, O, rows, columns)``, for ``output_size=(rows, columns)``. Nothing is summed."""
    given, sides = argument("columns", columns, _MOVABLE, [3]), pair("output_size", output_size, 1)
    if math.prod(sides) != given.shape[1]:
        raise ValueError(f"output_size {sides} must have as many positions as axis 1 of {given}")
    shape = (given.shape[0], given.shape[2], *sides)

    def run() -> Any:
        source = given.operand().transposed((0, 2, 1))
        return delivered(shaping.copied(source, shape, Job.on("col2im", [source])))

    return Call(shape, given.dtype, run)


@validated
def locally_connected_matmul(a: Any, b: Any) -> Call:
    """``out[..., p, :] = a[..., p, :] @ b[p]``, for ``a`` of ``(..., P, K)`` and ``b`` of ``(P, K, O)``.

    Both are float32, or both are QArrays, which give their accumulators as ``a @ b`` does.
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
