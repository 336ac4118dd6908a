"""Tells which format a factor's expression decodes, for the kernels that read codes themselves."""

from __future__ import annotations

import functools

import numpy as np

from ..._formats.format import GridForm, form_of
from ..._formats.table import FORMATS
from ..._ir import expr as e
from ..._ir.expr import F32, DType, Expr
from ..._ir.primitives import Elementwise, FloatProduct
from ..._ir.view import View
from ..weights import Weights, weights_of
from .tiled import weights_shape


def _narrow_form(name: str, values: Expr, codes: DType) -> GridForm | None:
    """If they are 16-bit floats, or codes of up to 8 bits of which none is missing."""
    if codes == np.float16 and values is e.variable(name, F32):
        return GridForm(name, FORMATS["float16"], False)
    form = form_of(values, codes)
    if form is None or form.name != name or form.storage.missing is not None:
        return None
    storage = form.storage.with_flags(has_signed_scale=False)
    is_narrow = storage is FORMATS["bfloat16"] or (storage.bits <= 8 and not storage.is_float)
    return form._replace(storage=storage) if is_narrow else None


def right_form(product: FloatProduct) -> GridForm | None:
    codes, offset = product.inputs.get("b"), product.inputs.get("b_offset")
    form = codes and _narrow_form("b", product.b, codes.dtype)
    return form if form and (offset is None or offset.dtype == form.storage.unpacked) else None


def left_form(product: FloatProduct) -> GridForm | None:
    """If each row also has one grid."""
    if any(view.shape[-1:] > (1,) and view.strides[-1] for view in product.a_inputs.values()):
        return None
    return _narrow_form("a", product.left[0], product.a.dtype)


def unpacked(product: FloatProduct) -> Weights | None:
    """The weights where they lie in memory, for a product that has a `right_form`."""
    parameters = map(product.inputs.get, ("b_scale", "b_offset", "b_intercept"))
    return weights_of(weights_shape(product), product.inputs["b"], *parameters)


def scaled(epilogue: Elementwise, acc: Expr, **units: View | None) -> Elementwise:
    """The epilogue for a kernel whose sums are still to be multiplied by those, of which the rows' comes first.

    The two factors' units may have a product beyond float32 though the result is not. So the smaller is applied first.
    """
    given = {name: view for name, view in units.items() if view is not None}
    if not given:
        return epilogue
    first, *others = [e.variable(name, F32) for name in given]
    total = acc * first
    if others:
        second = functools.reduce(e.multiply, others)
        is_less = abs(first) < abs(second)
        total = acc * e.select(is_less, first, second) * e.select(is_less, second, first)
    return Elementwise(e.substituted(epilogue.exprs, {acc: total}), epilogue.outputs, {**epilogue.inputs, **given})
