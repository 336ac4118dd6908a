"""Tells which format a factor's expression decodes, for the kernels that read codes themselves."""

from __future__ import annotations

import functools

from ..._formats.format import GridForm, decode
from ..._formats.table import FORMATS
from ..._ir import expr as e
from ..._ir.expr import F32, DType, Expr
from ..._ir.primitives import FloatProduct, Stage
from ..._ir.view import View
from ..weights import Weights, weights_of


@functools.cache
def _narrow_forms(name: str) -> dict[tuple[Expr, DType], GridForm]:
    narrow = [x for x in FORMATS.values() if x.bits <= (16 if x.is_float else 8)]
    forms = [GridForm(name, x, offset) for x in narrow for offset in (False, True)[: 1 + x.is_affine]]
    return {(decode(form), form.storage.dtype): form for form in forms}


def right_form(product: FloatProduct) -> GridForm | None:
    """If the weights are 16-bit floats, or codes of up to 8 bits."""
    codes, offset = product.inputs.get("b"), product.inputs.get("b_offset")
    form = codes and _narrow_forms("b").get((product.b, codes.dtype))
    return form if form and (offset is None or offset.dtype == form.storage.unpacked) else None


def left_form(product: FloatProduct) -> GridForm | None:
    """Likewise, if each row also has one grid."""
    if any(view.shape[-1:] > (1,) and view.strides[-1] for view in product.a_inputs.values()):
        return None
    return _narrow_forms("a").get((product.left[0], product.a.dtype))


def weights(product: FloatProduct) -> Weights | None:
    if right_form(product) is None:
        return None
    shape, inputs = (*product.shape[:-2], product.depth, product.columns), product.inputs
    return weights_of(shape, inputs["b"], inputs.get("b_scale"), inputs.get("b_offset"))


def scaled(then: Stage, acc: Expr, **units: View | None) -> Stage:
    """The epilogue for a kernel whose sums are still to be multiplied by those."""
    given = {name: view for name, view in units.items() if view is not None}
    if not given:
        return then
    unit = functools.reduce(e.multiply, [e.variable(name, F32) for name in given])
    return Stage(e.substituted(then.exprs, {acc: acc * unit}), then.outputs, {**then.inputs, **given})
