"""Products that are depthwise convolutions. Each has one input channel, so the lanes go along the channels."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import I32
from ..._ir.primitives import Elementwise, Product
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..map import elementwise
from ..registry import Choice
from ..runtime.lowering import Lowering, Work
from . import offsets, tiles

# The result's axes are (channel, image, y, x, filter); the kernel's are (filter, image, y, x, channel).
_KERNEL_ORDER = (4, 1, 2, 3, 0)


def accepts(gemm: Any) -> bool:
    product: Product = gemm.product
    a, b = product.a, product.b
    is_convolution = product.depth_axes == 3 and a.ndim == 7 and b.shape[1:3] == (1, 1) and product.acc.dtype == I32
    return is_convolution and a.shape[-1] == 1 and a.strides[0] == 1 and a.shape[0] == b.shape[0] > 1


def lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, epilogue = gemm.product.without_border(lowering), gemm.epilogue
    a, b, b_offset = product.a, product.b, product.b_offset
    weights = lowering.derived(_steps, (), b, *filter(None, [b_offset]))
    epilogue = offsets.on_raw_sums(lowering, product._replace(b=weights, b_offset=None), epilogue, I32)
    lanes, group = lowering.tuning.portable.lanes, lowering.tuning.group
    finish = binding.epilogue(lowering.tuning, epilogue, lanes, (tiles.RAW,), _KERNEL_ORDER)
    files, image = ("gemm/depthwise.cl",), writer.stored_type(a.dtype)
    program = writer.program("depthwise", files, (finish.function,), types=(image, "short"), A_CODE=image)
    channels, images, height, width, filters = product.shape
    # A CPU's work-item makes a row of pixels, and a GPU's one vector of one pixel.
    pixels, span = (width, channels) if group == 1 else (1, lanes)
    items = filters * images * height * (width // pixels) * -(-channels // span)
    sizes = geometry.struct_of(a.start, *a.strides[1:6], *a.shape[:6], filters, pixels, span)
    arguments = [sizes, a.buffer, weights.buffer, *finish.arguments]
    launch = Work(program, -(-items // group), group, work.of(epilogue.exprs, product.shape, 8 * product.depth))
    lowering.run(op, "depthwise", launch, arguments, epilogue.outputs)


def _steps(lowering: Lowering, b: View, offset: View | None = None) -> View:
    """As int16 with their offsets taken off, so that no sums of the image are needed."""
    steps = lowering.allocate((*b.shape[1:], b.shape[0]), np.dtype("int16")).transposed((6, *range(6)))
    zero = View.of(0, I32)
    if offset is not None:
        zero = offset.transposed((0, 1, 2, 4, 3)).reshape((offset.shape[0], 1, 1, offset.shape[4], 1, 1, 1))
    difference = e.variable("codes", I32) - e.variable("zero", I32)
    elementwise.run(lowering, "pack_right", Elementwise((difference,), (steps,), {"codes": b, "zero": zero}))
    return steps
