"""The matmul primitive. Kernels multiply raw 8-bit codes; everything else is built around them here.

Offsets leave the inner loop through row and column sums:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * (sum(a) - depth * za)

and 16-bit codes, or sums too long for int32, become several 8-bit products added up in int64.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from ..._ir import expr as e
from ..._ir.elements import is_packed, on_host
from ..._ir.expr import I32, I64, DType, Expr
from ..._ir.primitives import INT32_DEPTH, Elementwise, Fold, Product
from ..._ir.view import View, boxes
from ..map import elementwise
from ..reduce import folding
from ..registry import Choice
from ..runtime.lowering import Lowering
from . import packing, tiles
from .tiles import RAW


def lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, epilogue = gemm
    product = product._replace(a=_in_bytes(lowering, product.a))
    if packing.right_in_place(chosen.variant, product.b, product.depth_axes) is None or product.acc.dtype != I32:
        product = product._replace(b=_in_bytes(lowering, product.b))
    if packing.left_in_border(chosen.variant, product) is None:
        product = product.without_border(lowering)
    dtype = product.acc.dtype
    epilogue = on_raw_sums(
        lowering, product, epilogue, dtype, chosen if dtype == I32 and chosen.variant.gathers else None
    )
    if dtype == I32:
        _raw_product(lowering, chosen, op, product, epilogue)
    else:
        elementwise.run(
            lowering,
            op,
            epilogue._replace(inputs={**epilogue.inputs, "raw": _wide_product(lowering, chosen, op, product)}),
        )


def _in_bytes(lowering: Lowering, codes: View) -> View:
    return elementwise.converted(lowering, on_host(codes.dtype), codes) if is_packed(codes.dtype) else codes


def on_raw_sums(
    lowering: Lowering, product: Product, epilogue: Elementwise, dtype: DType, summing: Choice | None = None
) -> Elementwise:
    """The epilogue in terms of the variable `raw`, the sum of products of codes, in place of `acc`.

    A `summing` kernel provides the sums of rows and columns itself; otherwise they are reductions.
    """
    exprs = _corrected(epilogue.exprs, dtype, product.a_offset is not None, product.b_offset is not None)
    inputs = dict(epilogue.inputs)
    if product.a_offset is not None:
        inputs |= {"a_zero": product.a_offset, "b_sums": _column_sums(lowering, product, dtype, summing)}
    if product.b_offset is not None:
        inputs |= {"b_zero": product.b_offset, "depth": View.of(product.depth, I32)}
        if summing is None:
            inputs["a_sums"] = _code_sums(lowering, product.depth_axes, dtype, product.a)
    return Elementwise(exprs, epilogue.outputs, inputs)


@functools.cache
def _corrected(exprs: tuple[Expr, ...], dtype: DType, a_offset: bool, b_offset: bool) -> tuple[Expr, ...]:
    """`exprs` in terms of the raw sum. No step overflows: each is itself a sum of products of codes or steps."""
    acc, a_sums, b_sums = (e.variable(name, dtype) for name in ("raw", "a_sums", "b_sums"))
    za, zb, depth = (e.variable(name, I32).to(dtype) for name in ("a_zero", "b_zero", "depth"))
    if a_offset:
        acc, a_sums = acc - za * b_sums, a_sums - depth * za
    if b_offset:
        acc = acc - zb * a_sums
    return e.substituted(exprs, {e.variable("acc", dtype): acc})


def _code_sums(lowering: Lowering, depth_axes: int, dtype: DType, factor: View) -> View:
    """With one axis of length 1 for the depth."""
    axes, fold = tuple(range(factor.ndim)[-depth_axes:]), Fold("sum", e.add, e.variable("x", I32).to(dtype))
    sums = folding.totals(lowering, "code_sums", factor.shape, axes, fold, {"x": factor})
    return sums.reshape((*factor.shape[:-depth_axes], 1))


def _column_sums(lowering: Lowering, product: Product, dtype: DType, summing: Choice | None) -> View:
    if summing is not None:
        return lowering.derived(_times_ones, (summing, product.depth_axes, product.a.dtype), product.b)
    sums = lowering.derived(_code_sums, (product.depth_axes, dtype), product.b)
    return sums.reshape((*sums.shape[:-2], 1, sums.shape[-2]))


def _times_ones(lowering: Lowering, chosen: Choice, depth_axes: int, dtype: DType, b: View) -> View:
    """The column sums, by the program that the variant's check has already compiled."""
    shift = chosen.variant.shift_for(dtype, on_host(b.dtype))
    ones = View.of(np.full((1,) * (b.ndim - depth_axes) + b.shape[-depth_axes:], 1 - shift, dtype))
    product = Product(ones, b, depth_axes=depth_axes)
    sums = lowering.allocate(product.shape, I32)
    tiles.run(lowering, chosen, "code_sums", product, Elementwise((RAW,), (sums,), {}), shift)
    return sums


def _raw_product(lowering: Lowering, chosen: Choice, op: str, product: Product, epilogue: Elementwise) -> None:
    """Where a variant wants the left factor with the other sign, the left codes move by half their range."""
    variant = chosen.variant
    if shift := variant.shift_for(*product.types):
        sums = _column_sums(lowering, product, I32, chosen if variant.gathers else None)
        epilogue = Elementwise(
            _unshifted(epilogue.exprs, shift), epilogue.outputs, {**epilogue.inputs, "shifted_sums": sums}
        )
    tiles.run(lowering, chosen, op, product, epilogue, shift)


@functools.cache
def _unshifted(exprs: tuple[Expr, ...], shift: int) -> tuple[Expr, ...]:
    """`exprs` for a kernel that saw each left code plus `shift`."""
    return e.substituted(exprs, {RAW: RAW - e.variable("shifted_sums", I32) * shift})


def _byte_planes(codes: View) -> list[tuple[View, int]]:
    """Views of the codes' bytes, each with the shift that gives its weight."""
    if codes.dtype.itemsize == 1:
        return [(codes, 0)]
    low = View(codes.buffer, np.dtype("uint8"), codes.shape, tuple(2 * s for s in codes.strides), 2 * codes.start)
    return [(low, 0), (low._replace(dtype=np.dtype(f"{codes.dtype.kind}1"), start=low.start + 1), 8)]


def _wide_product(lowering: Lowering, chosen: Choice, op: str, product: Product) -> View:
    total = lowering.allocate(product.shape, I64)
    expr = e.variable("so_far", I64) + RAW.to(I64) * e.variable("weight", I64)
    so_far = View.of(0, I64)
    k_blocks = boxes(product.a.shape[-product.depth_axes :], INT32_DEPTH)
    for k_block, *planes in itertools.product(k_blocks, _byte_planes(product.a), _byte_planes(product.b)):
        a, b = (view.indexed([*map(range, view.shape[: -len(k_block)]), *k_block]) for view, _ in planes)
        inputs = {"so_far": so_far, "weight": View.of(1 << sum(shift for _, shift in planes), I64)}
        _raw_product(lowering, chosen, op, product._replace(a=a, b=b), Elementwise((expr,), (total,), inputs))
        so_far = total
    return total
