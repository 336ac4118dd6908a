"""The sort primitive. Long rows are counted in parts, which a reduction adds up."""

from __future__ import annotations

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import I32, I64
from ..._ir.primitives import Fold, Sort
from ..._ir.view import View
from ..codegen import geometry, writer
from ..reduce import folding
from ..runtime.lowering import Lowering, Work

_KEYS, _SPAN = 256, 1 << 16


def run(lowering: Lowering, op: str, sort: Sort) -> None:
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
