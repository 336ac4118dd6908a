"""Brings the factors of a product into the layouts that a variant reads."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._base import expr as e
from .._base.backend import Stage
from .._base.buffer import Buffer
from .._base.expr import I32
from .._base.view import View
from . import codegen, geometry
from . import map as mapping
from .runtime import Launch, Runtime
from .variants import Variant

# Kernels keep offsets within a tile in 32 bits.
_MOST_PITCH = 1 << 22


class Packed(NamedTuple):
    """Rows or panels `pitch` elements apart from `start` on, and matrices `step` apart."""

    buffer: Buffer
    start: int
    pitch: int
    step: int = 0


def padded(depth: int, variant: Variant) -> int:
    return -(-depth // variant.run) * variant.run


def left_as_it_lies(variant: Variant, a: View, depth: int) -> Packed | None:
    rows = a.reshaped((a.size // depth, depth))
    if variant.left_type is None and rows is not None and _readable(variant, rows):
        return Packed(rows.buffer, rows.start, rows.strides[0])
    return None


def left(runtime: Runtime, variant: Variant, a: View, depth: int, shift: int) -> Packed:
    """The codes plus `shift`. The padding stays unwritten: it only ever meets the right factor's zeros."""
    rows, pitch = a.size // depth, padded(depth, variant)
    packed = runtime.allocate((rows, pitch), a.dtype if variant.left_type is None else variant.left_type)
    codes, inside = e.variable("x", I32), packed.sliced(1, 0, depth).split(a.shape)
    mapping.run(runtime, "pack_left", Stage((codes + shift if shift else codes,), (inside,), {"x": a}))
    return Packed(packed.buffer, 0, pitch)


def right(runtime: Runtime, variant: Variant, b: View, depth_axes: int) -> Packed:
    """The packing is kept on the buffer, so weights pay for it once."""
    columns, depth_shape = b.shape[-depth_axes - 1], b.shape[-depth_axes:]
    shape = matrices, _, depth = math.prod(b.shape[: -depth_axes - 1]), columns, math.prod(depth_shape)
    lying = b.reshaped(shape)
    if not variant.panels and lying is not None and _readable(variant, lying):
        return Packed(b.buffer, lying.start, lying.strides[1], lying.strides[0])
    width = variant.tile(runtime.tuning).lanes if variant.panels else 1
    panels, pitch = -(-columns // width), padded(depth, variant) * width

    def pack() -> Packed:
        source = mapping.reshaped(runtime, "pack_right", b, (matrices, columns, *(1, 1, *depth_shape)[-3:]))
        packed = runtime.allocate((matrices, panels, pitch), b.dtype)
        span, group = runtime.tuning.pack_span, runtime.tuning.group
        spans = -(-depth // span)
        program = codegen.program("pack", ("portable/pack.cl",), LANES=4, WIDE=1, WIDTH=width, RUN=variant.run)
        sizes = geometry.struct_of(source.start, *source.strides, *shape, *source.shape[-2:], span)
        launch = Launch(program, -(-matrices * panels * spans // group), group)
        runtime.run("pack_right", variant.name, launch, [sizes, source.buffer, packed.buffer], [packed])
        return Packed(packed.buffer, 0, pitch, panels * pitch)

    return b.buffer.remember((runtime, width, variant.run, shape, b.layout), pack, matrices * panels * pitch)


def _readable(variant: Variant, view: View) -> bool:
    *outer, inner = view.strides
    aligned = not any(n % variant.run for n in (view.start, view.shape[-1], *outer))
    return inner == 1 and aligned and 0 <= outer[-1] <= _MOST_PITCH
