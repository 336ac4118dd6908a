"""Brings the factors of a product into the layouts that a variant reads."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._ir import expr as e
from ..._ir import work
from ..._ir.buffer import Buffer
from ..._ir.elements import bits_of, on_host
from ..._ir.expr import I32
from ..._ir.primitives import Elementwise, Product
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..runtime.lowering import Lowering, Work
from .variant import GemmVariant

# Kernels keep offsets within a tile in 32 bits.
_MOST_PITCH = 1 << 22
_SHORTEST_SEGMENT = 16
_FAR = 2**31 - 1


class Right(NamedTuple):
    """Panels `pitch` elements apart from `start` on, and matrices `step` apart."""

    buffer: Buffer
    start: int
    pitch: int
    step: int
    is_k_contiguous: bool | None = None  # for an unpacked matrix: whether `pitch` leads to the next column, or row


class Left(NamedTuple):
    """The buffer, then the fields that `gemm.cl` has for `a`. By default it is plain rows, with no border."""

    buffer: Buffer
    start: int
    pitch: int
    length: int
    width: int = 0
    y_stride: int = 0
    height: int = 1
    n_stride: int = 0
    segment_stride: int = 0
    top: int = 0
    y_step: int = 0
    segment_step: int = 0
    lines: int = 1
    left: int = 0
    x_step: int = 0
    line_length: int = _FAR
    end: int = 0

    @property
    def is_plain(self) -> bool:
        return self.width == 0


def _padded(depth: int, variant: GemmVariant) -> int:
    step = variant.line if depth > variant.line > 0 else variant.run * variant.words
    return -(-depth // step) * step


def left_in_place(variant: GemmVariant, a: View, depth_axes: int) -> Left | None:
    if variant.left_type is not None:
        return None
    axes = geometry.axes_of(a.shape, geometry.slots((), [a]))
    rows, along = (
        [(axis.extent, *axis.strides) for axis in geometry.merged(part)]
        for part in (axes[:-depth_axes], axes[-depth_axes:])
    )
    *segments, (length, inner) = along or [(1, 1)]
    strides = [stride for _, stride in rows + segments]
    if inner != 1 or (not variant.gathers and any(n % variant.run for n in (a.start, length, *strides))):
        return None
    if len(rows) <= 1 and not segments:
        return Left(a.buffer, a.start, strides[0] if strides else 0, length, end=a.extent[1])
    if not variant.reads_patches or len(rows) > 3 or len(segments) > 1 or length < _SHORTEST_SEGMENT:
        return None
    (_, n_stride), (height, y_stride), (width, pitch) = [(1, 0)] * (3 - len(rows)) + rows
    walk = (width, y_stride, height, n_stride, segments[0][1] if segments else 0)
    return Left(a.buffer, a.start, pitch, length, *walk, end=a.extent[1])


def left_in_border(variant: GemmVariant, product: Product) -> Left | None:
    """Patches read from the images themselves, if the variant can make up their border."""
    border, a = product.border, product.a
    if border is None or not variant.reads_patches or a.shape[0] > 1 or product.acc.dtype != I32:
        return None
    images, (top, left), (_, _, padded_width, channels) = border.images, border.before, border.shape
    (_, lines, columns, _), (n_stride, line_stride, x_stride, c_stride) = images.shape, images.strides
    _, _, height, width, _, window_width, _ = a.shape
    y_step, segment_step = (a.strides[axis] // (padded_width * channels) for axis in (2, 4))
    if border.fill.size > 1 or 0 in images.shape or (x_stride, c_stride, a.strides[5]) != (channels, 1, channels):
        return None
    aligned = not any(n % variant.run for n in (images.start, n_stride, line_stride, channels))
    if not (variant.gathers or (aligned and product.b_offset is None)) or padded_width * channels >= _FAR:
        return None
    start, x_step = images.start - top * line_stride - left * channels, a.strides[3]
    walk = (width, y_step * line_stride, height, n_stride, segment_step * line_stride)
    bounds = (top, y_step, segment_step, lines, left * channels, x_step, columns * channels, images.extent[1])
    return Left(images.buffer, start, x_step, window_width * channels, *walk, *bounds)


def left(lowering: Lowering, variant: GemmVariant, a: View, depth: int, shift: int) -> Left:
    """The codes plus `shift`. The padding of integers stays unwritten: it only meets the right factor's zeros."""
    rows, pitch = a.size // depth, _padded(depth, variant)
    packed = lowering.allocate((rows, pitch), a.dtype if variant.left_type is None else variant.left_type)
    codes, inside = e.variable("x", I32), packed.sliced(1, 0, depth).reshape(a.shape)
    elementwise.run(lowering, "pack_left", Elementwise((codes + shift if shift else codes,), (inside,), {"x": a}))
    if variant.pads_left and pitch > depth:
        elementwise.copy(lowering, "pack_left", View.of(0, a.dtype), packed.sliced(1, depth, pitch))
    return Left(packed.buffer, packed.start, pitch, depth, end=packed.size)


def right_in_place(variant: GemmVariant, b: View, depth_axes: int) -> Right | None:
    """For a kernel that packs what it needs, and so can do without a second copy of the weights."""
    is_taken = variant.gathers and depth_axes == 1 and bits_of(b.dtype) in (2, 4, 8)
    found = b.try_reshape((math.prod(b.shape[:-2]), *b.shape[-2:])) if is_taken else None
    if found is None:
        return None
    (_, columns, depth), (step, across, down) = found.shape, found.strides
    is_k_contiguous = down == 1 or depth == 1
    place = b.start, across if is_k_contiguous else down, step
    if not (is_k_contiguous or across == 1 or columns == 1) or (bits_of(b.dtype) == 2 and any(n % 4 for n in place)):
        return None
    return Right(b.buffer, *place, is_k_contiguous)


def right(lowering: Lowering, variant: GemmVariant, lanes: int, b: View, depth_axes: int) -> Right:
    """The packing is kept on the buffer, so filters pay for it once."""
    columns, depth = b.shape[-depth_axes - 1], math.prod(b.shape[-depth_axes:])
    packed = b.try_reshape((math.prod(b.shape[: -depth_axes - 1]), columns, depth))
    if variant.panels or packed is None or not is_readable(packed, variant.run):
        packed = lowering.derived(
            _pack,
            (
                lanes if variant.panels else 1,
                4 if variant.gathers else 1,
                variant.run,
                _padded(depth, variant),
                depth_axes,
            ),
            b,
        )
    return Right(packed.buffer, packed.start, packed.strides[1], packed.strides[0])


def _pack(lowering: Lowering, width: int, abreast: int, run: int, length: int, depth_axes: int, b: View) -> View:
    """`(matrices, panels, width * length)`, and room for a kernel to read so many panels `abreast`."""
    columns, depth_shape = b.shape[-depth_axes - 1], b.shape[-depth_axes:]
    matrices, panels = math.prod(b.shape[: -depth_axes - 1]), -(-columns // width)
    source = elementwise.reshaped(lowering, "pack_right", b, (matrices, columns, *(1, 1, *depth_shape)[-3:]))
    room = lowering.allocate((matrices * panels + abreast - 1, width * length), b.dtype)
    packed = room.sliced(0, 0, matrices * panels).reshape((matrices, panels, width * length))
    span, group = lowering.tuning.pack_span, lowering.tuning.group
    program = writer.program("pack", ("gemm/pack.cl",), LANES=4, WIDE=1, WIDTH=width, RUN=run)
    sizes = geometry.struct_of(
        source.start, *source.strides, matrices, columns, math.prod(depth_shape), length, *source.shape[-2:], span
    )
    launch = Work(program, -(-matrices * panels * -(-length // span) // group), group, work.of((), packed.shape))
    lowering.run("pack_right", "portable", launch, [sizes, source.buffer, packed.buffer], [packed])
    return packed


def kept(lowering: Lowering, variant: GemmVariant, b: View) -> Buffer:
    """The `kept` argument of a kernel that packs those weights as it goes; see `keep.cl`."""
    return lowering.packing(_kept_bytes(b), _kept, (variant,), b)


def _kept_bytes(b: View) -> int:
    *matrices, columns, depth = b.shape
    return 64 + math.prod(matrices) * -(-columns // 64) * 4 * (16 * -(-depth // 64) * 64 + 64)


def _kept(lowering: Lowering, variant: GemmVariant, b: View) -> View:
    found, (*matrices, columns, depth) = right_in_place(variant, b, 1), b.shape
    assert found is not None
    packed, tiles = lowering.allocate((_kept_bytes(b),), np.dtype("uint8")), math.prod(matrices) * -(-columns // 128)
    defines: dict[str, Any] = {"GROUP": 1, "PACKS": 1, "K_BLOCK": 0, "RUN": variant.run, "LANES": 16, "WIDE": 1}
    defines |= {"K_CONTIGUOUS": int(bool(found.is_k_contiguous)), **right_defines(b)}
    program = writer.program(
        "keep", ("gemm/gemm.cl", "codegen/transpose.cl", "gemm/panels.cl", "gemm/keep.cl"), **defines
    )
    sizes = geometry.struct_of(0, *Left(b.buffer, 0, 0, 0)[1:], *found[1:4], 1, columns, depth, 0, 1, 128, tiles)
    launch = Work(program, tiles, 1, work.of((), b.shape))
    lowering.run("pack_right", variant.name, launch, [sizes, b.buffer, packed.buffer], [packed])
    return packed


def right_defines(b: View) -> dict[str, int]:
    return {"B_SIGNED": int(on_host(b.dtype).kind == "i"), "B_BITS": bits_of(b.dtype)}


def is_readable(view: View, run: int) -> bool:
    *outer, inner = view.strides
    aligned = not any(n % run for n in (view.start, view.shape[-1], *outer))
    return inner == 1 and aligned and 0 <= outer[-1] <= _MOST_PITCH
