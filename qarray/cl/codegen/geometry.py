"""Turns strided views into the rows and columns that kernels walk, and packs the numbers they need for it."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..._base.checks import Array, Shape
from ..._ir.buffer import Buffer, Element, element_at
from ..._ir.elements import group_of, is_packed
from ..._ir.expr import SHIFTED, DType, Expr, computed_dtype, tables, variable
from ..._ir.view import View
from ..tuning import Tuning
from .writer import Access, Function

# Kernels count in 32 bits below this, which leaves room to round a launch up to whole tiles.
_NARROW = 2**31 - 2**24
# A kernel divides by these with a shift.
_USUAL_BLOCKS = (16, 32, 64, 128, 256)


class Slot(NamedTuple):
    """A view without its buffer: all that a launch plan depends on."""

    dtype: DType
    shape: Shape
    strides: Shape
    start: int
    blocks: Shape | None
    by_value: bool  # one number on the host, passed as an argument


Slots = tuple[Slot, ...]


def slots(inputs: Iterable[View], outputs: Iterable[View] = ()) -> Slots:
    found = [Slot(*view[1:], view.buffer.is_on_host and _is_number(view)) for view in inputs]
    return (*found, *[Slot(*view[1:], False) for view in outputs])


def _is_number(view: View) -> bool:
    return view.dtype.kind != "V" and not any(stride for n, stride in zip(view.shape, view.strides) if n > 1)


class Axis(NamedTuple):
    """One axis of the work, with each slot's stride and block along it."""

    extent: int
    strides: Shape
    blocks: Shape

    def of(self, which: Sequence[int]) -> Axis:
        return Axis(self.extent, tuple(self.strides[i] for i in which), tuple(self.blocks[i] for i in which))


def axes_of(shape: Shape, operands: Sequence[Slot]) -> list[Axis]:
    axes = []
    for axis, extent in enumerate(shape, -len(shape)):
        moving = [-axis <= len(slot.shape) and slot.shape[axis] != 1 for slot in operands]
        strides = tuple(slot.strides[axis] if moves else 0 for slot, moves in zip(operands, moving))
        blocks = tuple(slot.blocks[axis] if slot.blocks and stride else 1 for slot, stride in zip(operands, strides))
        axes.append(Axis(extent, strides, blocks))
    return axes


def unit_axis(count: int) -> Axis:
    return Axis(1, (0,) * count, (1,) * count)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk over as few axes as possible."""
    result: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if result and _joins(result[-1], axis):
            axis = axis._replace(extent=result.pop().extent * axis.extent)
        result.append(axis)
    return result


def _joins(outer: Axis, inner: Axis) -> bool:
    unblocked = max(outer.blocks + inner.blocks, default=1) == 1
    return unblocked and all(a == b * inner.extent for a, b in zip(outer.strides, inner.strides))


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def lanes_for(vector_bytes: int, operands: Sequence[Slot], column: Axis) -> int:
    widest = max([slot.dtype.itemsize for slot, stride in zip(operands, column.strides) if stride], default=4)
    return min(max(vector_bytes // widest, 4), 16)


def struct_of(*numbers: int) -> bytes:
    """A kernel's own sizes, for a struct of longs."""
    return struct.pack(f"<{len(numbers)}q", *numbers)


class Form(NamedTuple):
    """What all the functions of one kernel share."""

    lanes: int
    wide: bool  # whether positions need 64 bits
    aligns: bool  # whether aligned vectors move faster; where they do not, one program serves for both


def form_for(tuning: Tuning, lanes: int, shape: Shape, operands: Sequence[Slot]) -> Form:
    reaches = [s.start + sum(n * abs(stride) for n, stride in zip(s.shape, s.strides) if n > 1) for s in operands]
    return Form(lanes, max([math.prod(shape), *reaches]) >= _NARROW, tuning.aligns)


def is_skewed(form: Form, operands: Sequence[Slot], rows: Sequence[Axis], column: Axis, lead: int) -> bool:
    """Whether a kernel should start each row with a short vector, after which operand `lead` has aligned ones."""
    if not form.aligns or column.strides[lead] != 1 or column.extent < 8 * form.lanes or max(column.blocks) > 1:
        return False
    moves = [operands[lead].start, *(axis.strides[lead] for axis in rows)]
    return any(n % form.lanes for n in moves) and not any(is_packed(slot.dtype) for slot in operands)


class Struct(NamedTuple):
    """An argument that starts with elements of host buffers, read at each launch, and ends with fixed bytes.

    One that `spills` is a generated function's, which a kernel can also take from memory.
    """

    elements: Sequence[tuple[Any, Element]]
    rest: bytes
    spills: bool = False


class Bound(NamedTuple):
    """A generated function and the numbers of one use of it."""

    function: Function
    numbers: bytes

    def arguments(self, views: Sequence[View]) -> list[Any]:
        """The function's struct, then its buffers."""
        values: list[tuple[Buffer, Element]] = []
        buffers = []
        for operand, view in zip(self.function.operands, views):
            if operand.access == "value":
                values.append(field(view))
            else:
                buffers.append(view.buffer)
        return [Struct(values, self.numbers, spills=True), *buffers]


def field(number: View) -> tuple[Buffer, Element]:
    """For a `Struct`: the number in its widened type, in eight bytes."""
    return number.buffer, element_at(number.start, number.dtype, _as_field)


def _as_field(number: Array) -> bytes:
    return number.astype(computed_dtype(number.dtype)).tobytes().ljust(8, b"\0")


def bind(
    name: str,
    exprs: tuple[Expr, ...],
    variables: Sequence[str],
    operands: Sequence[Slot],
    rows: Sequence[Axis],
    column: Axis,
    *,
    form: Form,
    given: tuple[Expr, ...] = (),
) -> Bound:
    """`operands` are the slots of `variables`, then one per expression if the results are to be stored."""
    lanes, wide, aligns = form
    axes = [*(rows or [unit_axis(len(operands))]), column]
    numbers = [axis.extent for axis in axes]
    described = []
    for i, slot in enumerate(operands):
        strides, blocks = [axis.strides[i] for axis in axes], [axis.blocks[i] for axis in axes]
        stored, group = i >= len(variables), group_of(slot.dtype)
        if not stored and variables[i] in tables(exprs):
            access = "table"
        elif slot.by_value:
            access = "value"
        elif blocks[-1] % lanes == 0 or (strides[-1] == 0 and not stored):
            access = "splat"
        elif blocks[-1] > 1:
            access = "blocks"
        elif stored and any(n % group for n in (slot.start, *strides[:-1], column.extent, lanes)):
            access = "strided"
        elif strides[-1] == 1 or column.extent == 1:
            boundary = max(lanes if aligns and not (stored and exprs[0].op is SHIFTED) else 1, group)
            access = "aligned"
            if boundary == 1 or any(n % boundary for n in (slot.start, *strides[:-1], lanes)):
                access = "run"
        else:
            access = "strided"
        if access != "value":
            numbers += [slot.start, *strides, *(blocks if max(blocks) > 1 else ())]
        reads = None if stored else variable(variables[i], slot.dtype)
        dtype = reads.dtype if reads and access == "value" else slot.dtype
        described.append(
            Access(reads, dtype, access, tuple(block if block in _USUAL_BLOCKS else int(block > 1) for block in blocks))
        )
    packed = struct.pack(f"<{len(numbers)}{'q' if wide else 'i'}", *numbers)
    return Bound(
        Function(name, exprs, tuple(described), len(axes), given, lanes, wide), packed + bytes(-len(packed) % 8)
    )
