"""A product as a reduction. With few rows or columns the time goes on reading, which this does in memory's order."""

from __future__ import annotations

from typing import Any

from ..._ir import expr as e
from ..._ir.elements import bits_of
from ..._ir.expr import I32, I64
from ..._ir.primitives import Elementwise, FloatProduct, Fold, Gemm, Product, Reduction
from ..._ir.view import View
from ..runtime.lowering import Lowering
from . import folding


def accepts(gemm: Gemm) -> bool:
    return isinstance(gemm.product, FloatProduct) or (gemm.product.depth_axes == 1 and gemm.product.border is None)


def claims(gemm: Gemm) -> bool:
    """A tiled kernel would pad a vector to a whole tile, and take four products for 16-bit codes."""
    product = gemm.product
    rows, columns = product.shape[-2:]
    if isinstance(product, FloatProduct):
        return rows == columns == 1
    return columns == 1 or (rows == 1 and max(map(bits_of, product.types)) > 8)


def run(lowering: Lowering, _: Any, op: str, gemm: Gemm) -> None:
    product, epilogue = gemm
    *batch, rows, columns = product.shape
    shape, rows_first = (rows, *batch, product.depth, columns), [len(batch), *range(len(batch)), len(batch) + 1]

    def kept(view: View) -> View:
        return view.broadcast_to(product.shape).transposed(rows_first).reshape((*shape[:-2], 1, columns))

    def left(view: View) -> View:
        return view.broadcast_to((*batch, rows, product.depth)).transposed(rows_first).reshape((*shape[:-1], 1))

    if isinstance(product, Product):
        offsets = {f"{name} offset": kept(view) for name, view in zip("ab", product[2:4]) if view is not None}
        inputs = {"a": left(product.a), "b": product.b.swapped()} | offsets
        a, b = (
            e.variable(x, I32) - e.variable(f"{x} offset", I32) if f"{x} offset" in inputs else e.variable(x, I32)
            for x in "ab"
        )
        is_short = bits_of(product.a.dtype) + bits_of(product.b.dtype) <= 24 and not product.far_offsets
        term = (a * b).to(product.acc.dtype) if is_short else a.to(I64) * b.to(I64)
    else:
        # A row that meets several columns is decoded once.
        product = (
            product
            if columns == 1 and not any(x.blocks for x in product.a_inputs.values())
            else product.with_floats(lowering)
        )
        values, read = product.left
        inputs = {**product.inputs, **{name: left(read[name]) for name in e.names((values,))}}
        term = values.to(product.b.dtype) * product.b
    epilogue = Elementwise(
        epilogue.exprs, tuple(map(kept, epilogue.outputs)), {name: kept(view) for name, view in epilogue.inputs.items()}
    )
    folding.run(
        lowering, op, Reduction(shape, (len(shape) - 2,), (Fold("acc", e.add, term),), inputs, epilogue), "reduction"
    )
