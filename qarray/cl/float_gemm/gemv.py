"""Float rows times one matrix of 4- or 8-bit weights, read once and as they lie, on NVIDIA's tensor cores."""

from __future__ import annotations

import math
from typing import Any

from ..._formats.format import GridForm, decode
from ..._formats.table import FORMATS
from ..._ir.elements import bits_of, is_nibble, on_host
from ..._ir.expr import F32
from ..._ir.primitives import FloatProduct
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from .tiled import add_parts

_SPAN, _GROUP = 256, 128
# The kernel takes the depth in steps of this, within which the parameters must not change.
_STEP = 32
_MOST_PITCH = 1 << 22

_DECODINGS = {
    decode(GridForm("b", storage, has_offset))
    for storage in FORMATS.values()
    if storage.is_affine and storage.bits <= 8
    for has_offset in (False, True)
}


def accepts(gemm: Any) -> bool:
    product: FloatProduct = gemm.product
    if product.b not in _DECODINGS:
        return False
    (codes, _, offset), k, n = _weights(product)
    if codes.dtype.itemsize > 1 or math.prod(codes.shape[:-2]) > 1 or product.depth % _STEP:
        return False
    if "b_offset" in product.inputs and offset.dtype != on_host(codes.dtype):
        return False
    down = k.strides[0] == 1
    pitch, piece = n.strides[0] if down else k.strides[0], 32 if is_nibble(codes.dtype) else 16
    if not down and (n.strides[0] != 1 or product.columns % piece or not {*n.strides[1:]} <= {0, 1}):
        return False
    if codes.start % piece or pitch % piece or not 0 <= pitch < _MOST_PITCH:
        return False
    return max(n.blocks) == 1 and not any(
        stride and block % _STEP for stride, block in zip(k.strides[1:], k.blocks[1:])
    )


def _weights(product: FloatProduct) -> tuple[list[View], geometry.Axis, geometry.Axis]:
    """The codes, scales and offsets, and their walks along the depth and along the columns."""
    codes, scale = product.inputs["b"], product.inputs["b_scale"]
    views = [codes, scale, product.inputs.get("b_offset", scale)]
    k, n = geometry.axes_of((product.depth, product.columns), geometry.slots(geometry.layouts((), views)))
    return views, k, n


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    """The epilogue is in the pass that adds up the parts of the depth."""
    product, then = gemm
    a, inputs, (views, k, n) = product.a, product.inputs, _weights(product)
    codes, down, (out, *_) = views[0], k.strides[0] == 1, then.outputs
    rows, depth, columns = math.prod(a.shape[:-1]), product.depth, product.columns
    pitch = n.strides[0] if down else k.strides[0]
    left = elementwise.reshaped(lowering, op, a, (rows, depth))
    if left.strides[1] != 1 or left.start % 4 or left.strides[0] % 4:
        dense = lowering.allocate(left.shape, F32)
        elementwise.copy(lowering, op, left, dense)
        left = dense
    high = 4 if rows <= 4 else 8 if rows <= 8 else 16
    stretch = _stretch(lowering.tuning.units, high, rows, depth, columns)
    parts = -(-depth // stretch)
    is_dense = out.dtype == F32 and out.try_reshape((out.size,)) == View(out.buffer, F32, (out.size,), (1,), out.start)
    is_direct = parts == 1 and then.exprs == (product.acc,) and is_dense
    partials = out if is_direct else lowering.allocate((parts, *out.shape), F32)
    program = writer.program(
        "gemv",
        ("float_gemm/gemv.cl",),
        LANES=16,
        WIDE=1,
        ROWS=high,
        SPAN=_SPAN,
        DOWN=int(down),
        BITS=bits_of(codes.dtype),
        SIGNED=int(on_host(codes.dtype).kind == "i"),
        HAS_OFFSET=int("b_offset" in inputs),
        BLOCKED=int(any(k.strides[1:])),
    )
    block = max(k.blocks) if any(k.strides[1:]) else depth
    parameters = [number for i in (1, 2) for number in (views[i].start, k.strides[i], n.strides[i])]
    layout = (left.start, left.strides[0], codes.start, pitch, *parameters, partials.start)
    sizes = geometry.struct_of(*layout, rows, columns, depth, block, stretch)
    tasks = parts * -(-rows // high) * -(-columns // _SPAN)
    launch = Work(program, tasks, _GROUP, (rows + 4) * depth * columns)
    lowering.run(
        op, "thin", launch, [sizes, left.buffer, *(view.buffer for view in views), partials.buffer], [partials]
    )
    if parts > 1:
        add_parts(lowering, op, "thin", partials, then)
    elif not is_direct:
        elementwise.run(lowering, op, then._replace(inputs={**then.inputs, "acc": partials.reshape(out.shape)}), "thin")


def _stretch(units: int, high: int, rows: int, depth: int, columns: int) -> int:
    """The depth of a task, short enough that there are tasks for the whole device."""
    parts = max(4 * units // (-(-rows // high) * -(-columns // _SPAN)), 1)
    return -(-depth // (parts * 8 * _STEP)) * 8 * _STEP
