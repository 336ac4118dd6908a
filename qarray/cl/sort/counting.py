"""The primitives that count codes: sort and count. Long rows are counted in parts, which are then added up."""

from __future__ import annotations

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import I32, I64
from ..._ir.primitives import Count, Elementwise, Fold, Reduction, Sort
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..reduce import folding
from ..runtime.lowering import Lowering, Work

_KEYS, _SPAN = 256, 1 << 16
_WHOLE = 1 << 17  # the longest row that one task puts in order


def run(lowering: Lowering, op: str, sort: Sort) -> None:
    if sort.out.dtype == I64:
        return _order(lowering, op, sort)
    (rows, columns), tuning = sort.codes.shape, lowering.tuning
    parts = -(-columns // _SPAN)
    group = tuning.group if columns > 2048 else min(tuning.group, 32)
    rows_each = max(tuning.span // (columns + _KEYS), 1) if group == 1 else 1

    def launch(source: View, target: View, counts: bool, fills: bool) -> None:
        program = writer.program(
            "sort",
            ("sort/sort.cl",),
            LANES=16,
            WIDE=0,
            GROUP=group,
            SPAN=_SPAN,
            FLIP=128 * (sort.codes.dtype.kind == "i"),
            COUNT="int" if counts else "long",
            COUNTS=int(counts),
            FILLS=int(fills),
        )
        sizes = geometry.struct_of(source.start, rows, columns, rows_each, _SPAN, parts)
        effort = Work(program, -(-rows // rows_each) * parts, group, work.of((), (rows, columns + _KEYS), 16))
        lowering.run(op, "portable", effort, [sizes, source.buffer, target.buffer], [target])

    if parts == 1:
        return launch(sort.codes, sort.out, counts=True, fills=True)
    counted = lowering.allocate((rows, parts, _KEYS), I32)
    launch(sort.codes, counted, counts=True, fills=False)
    fold = Fold("total", e.add, e.variable("x", I32).to(I64))
    totals = folding.totals(lowering, op, counted.shape, (1,), fold, {"x": counted})
    launch(totals, sort.out, counts=False, fills=True)


def _order(lowering: Lowering, op: str, sort: Sort) -> None:
    (codes, out), tuning, keys = sort, lowering.tuning, 1 << 8 * sort.codes.dtype.itemsize
    (rows, columns), is_whole = codes.shape, codes.shape[1] <= _WHOLE
    parts = 1 if is_whole else max(min(-(-tuning.units // rows), columns // _SPAN), columns >> 26)
    each = max(tuning.span // (columns + _KEYS), 1)
    counts = lowering.allocate((1,) if is_whole else (rows, parts, keys), I32)
    sizes = geometry.struct_of(codes.start, rows, columns, each, -(-columns // parts), parts)
    defines = {"CODE": "uchar" if keys == _KEYS else "ushort", "FLIP": keys // 2 * (codes.dtype.kind == "i")}
    for counting in (1, 0)[is_whole:]:
        program = writer.program(
            "order", ("sort/order.cl",), LANES=16, WIDE=1, WHOLE=_WHOLE * is_whole, COUNTS=counting, **defines
        )
        effort = Work(program, -(-rows // each) * parts, 1, work.of((), codes.shape, 64))
        lowering.run(
            op, "portable", effort, [sizes, codes.buffer, counts.buffer, out.buffer], [counts if counting else out]
        )


def count(lowering: Lowering, op: str, primitive: Count) -> None:
    (codes, out, low), tuning = primitive, lowering.tuning
    codes = codes.transposed(sorted(range(codes.ndim), key=lambda axis: -abs(codes.strides[axis])))
    codes = codes.try_reshape((codes.size,)) or codes
    columns, keys, span = codes.shape[-1], out.size, 1 << 14
    pieces = codes.size // columns * (spans := -(-columns // span))
    is_shared = tuning.group > 1 and keys > _KEYS and codes.size < 2**31
    wanted = min(tuning.units * (8 if tuning.group > 1 else 1), -(-codes.size // max(keys, span)))
    each = min(-(-pieces // wanted), 1 << 14)
    tasks, group = -(-pieces // each), tuning.group if is_shared or keys <= _KEYS else 1
    counts = lowering.allocate((1 if is_shared else tasks, keys), I32)
    if is_shared:
        lowering.map(op, Elementwise((e.constant(0, I32),), (counts,), {}))
    slots = geometry.slots([codes])
    form = geometry.form_for(
        tuning,
        geometry.lanes_for(tuning.vector_bytes, slots, geometry.axes_of(codes.shape, slots)[-1]),
        codes.shape,
        slots,
    )
    read = binding.reader("keys", (e.variable("x", I32) - low,), {"x": codes}, codes.shape, form)
    program = writer.program("count", ("sort/count.cl",), (read.function,), GROUP=group, KEYS=keys)
    sizes, effort = (
        geometry.struct_of(columns, span, spans, pieces, each),
        Work(program, tasks, group, work.of((), codes.shape, 16)),
    )
    lowering.run(op, "portable", effort, [sizes, counts.buffer, *read.arguments], [counts])
    fold = Fold("total", e.add, e.variable("x", I32).to(I64))
    folding.run(
        lowering,
        op,
        Reduction(
            counts.shape, (0,), (fold,), {"x": counts}, Elementwise((fold.result,), (out.reshape((1, keys)),), {})
        ),
    )
