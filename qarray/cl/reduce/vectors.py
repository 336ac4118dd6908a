"""Products of one row or one column, as reductions. A tiled kernel would pad or repack more than it multiplies."""

from __future__ import annotations

from ..._ir import expr as e
from ..._ir.elements import bits_of
from ..._ir.primitives import FloatProduct, Gemm
from ..registry import Choice, Variant
from ..runtime.lowering import Lowering
from . import folding


def _accepts(gemm: Gemm) -> bool:
    product = gemm.product
    is_plain = isinstance(product, FloatProduct) or (product.depth_axes == 1 and product.border is None)
    return is_plain and 1 in product.shape[-2:] and not any(expr.op is e.SHIFTED for expr in gemm.then.exprs)


def _suits(gemm: Gemm) -> bool:
    """The weight-only kernels are faster on matrices of 8 bits or fewer."""
    product = gemm.product
    if product.shape[-2:] == (1, 1) or not isinstance(product, FloatProduct):
        return True
    return any(
        bits_of(view.dtype) == 16 and view.size >= product.depth * product.columns for view in product.inputs.values()
    )


def _lower(lowering: Lowering, _: Choice, op: str, gemm: Gemm) -> None:
    product = gemm.product
    if isinstance(product, FloatProduct) and product.columns > 1:
        gemm = gemm._replace(product=product.with_floats(lowering)._replace(a_inputs={}))
    folding.run(lowering, op, gemm.as_reduction(), "vector")


VARIANT = Variant("vector", _lower, accepts=_accepts, suits=_suits, is_checked=False)
