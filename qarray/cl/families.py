"""The registry: every family of kernels, and so every variant."""

from __future__ import annotations

from typing import Any

from .._ir.primitives import Attention, Count, Elementwise, FloatProduct, Gemm, Primitive, Reduction, Scan, Select, Sort
from . import float8
from .attention.family import ATTENTION
from .float_gemm.family import FLOAT_GEMM
from .gemm.family import GEMM
from .map import elementwise
from .reduce import folding
from .registry import Family, Variant
from .scan import summing
from .sort import counting, selection
from .streamed import exact, floats, gemv

# One kernel serves both kinds of product. Only the depthwise variant goes before it.
GEMM.variants.insert(1, exact.VARIANT)
FLOAT_GEMM.variants[:0] = [float8.VARIANT, gemv.VARIANT, *floats.VARIANTS]
# These have one variant each, made of what the driver's trial has checked.
MAP = Family(
    "elementwise", [Variant("portable", lambda lowering, _, op, kernel: elementwise.run(lowering, op, kernel))]
)
REDUCE = Family("reduction", [Variant("portable", lambda lowering, _, op, folds: folding.run(lowering, op, folds))])
SORT = Family("sort", [Variant("portable", lambda lowering, _, op, sort: counting.run(lowering, op, sort))])
SELECT = Family("selection", [Variant("portable", lambda lowering, _, op, keys: selection.run(lowering, op, keys))])
SCAN = Family("scan", [Variant("portable", lambda lowering, _, op, scan: summing.run(lowering, op, scan))])
COUNT = Family("count", [Variant("portable", lambda lowering, _, op, count: counting.count(lowering, op, count))])
_BY_TYPE = {
    Elementwise: MAP,
    Reduction: REDUCE,
    Scan: SCAN,
    Select: SELECT,
    Sort: SORT,
    Count: COUNT,
    Attention: ATTENTION,
}
FAMILIES = (MAP, REDUCE, SCAN, SELECT, SORT, COUNT, GEMM, FLOAT_GEMM, ATTENTION)


def family_of(primitive: Primitive) -> Family:
    if not isinstance(primitive, Gemm):
        return _BY_TYPE[type(primitive)]
    return FLOAT_GEMM if isinstance(primitive.product, FloatProduct) else GEMM


def names() -> dict[str, Any]:
    """Of all the variants, in order."""
    return dict.fromkeys(variant.name for family in (GEMM, *FAMILIES) for variant in family.variants)
