"""The select primitive. Each part of a row gives its best keys; a few are selected from again, and many are merged."""

from __future__ import annotations

import math

from ..._ir import expr as e
from ..._ir import work
from ..._ir.primitives import Select
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..gemm import popcount
from ..runtime.lowering import Lowering, Work

_FEW, FEW_ALONE, _LONGEST_SPAN = 128, 1024, 1 << 16
# The keys of one work-item, where a group sorts a whole span.
_EACH = 16


def run(lowering: Lowering, op: str, select: Select) -> None:
    tuning, (*outer, n), k = lowering.tuning, select.shape, select.out.shape[-1]
    rows, few = math.prod(outer), _FEW if tuning.group > 1 else FEW_ALONE
    out = select.out.reshape((rows, k))
    if select.product is not None:
        found = popcount.best_of_spans(lowering, op, select)
        return run(lowering, op, Select(e.variable("x", out.dtype), {"x": found}, found.shape, out))
    if k <= few:
        wanted = -(-4 * tuning.units // rows) if tuning.group > 1 else -(-tuning.units // rows)
        span = min(max(-(-n // wanted), 16 * k, 8192), _LONGEST_SPAN * (1 if tuning.group > 1 else 16))
        span, most = -(-span // 16) * 16, k
    else:
        span = most = _FEW if tuning.group == 1 else _EACH * min(tuning.group, 1 << ((n - 1) // _EACH).bit_length())
        most = min(most, k)
    parts = -(-n // span)
    if parts == 1:
        return _best_of_parts(lowering, op, select, span, k, out)
    total = (parts - 1) * most + min(most, n - (parts - 1) * span)
    found = lowering.allocate((rows, total), out.dtype)
    _best_of_parts(lowering, op, select, span, most, found)
    if k <= few:
        return run(lowering, op, Select(e.variable("x", out.dtype), {"x": found}, found.shape, out))
    while found is not out:
        pairs, longer = -(-total // (2 * most)), min(2 * most, k)
        total = (pairs - 1) * longer + min(longer, total - (pairs - 1) * 2 * most)
        target = out if pairs == 1 else lowering.allocate((rows, total), out.dtype)
        _merge(lowering, op, found, most, longer, target)
        found, most = target, longer


def _best_of_parts(lowering: Lowering, op: str, select: Select, span: int, most: int, out: View) -> None:
    (keys, inputs, shape, *_), tuning = select, lowering.tuning
    operands = geometry.slots(inputs[name] for name in e.names((keys,)))
    column = geometry.axes_of(shape, operands)[-1]
    length, parts = min(span, column.extent), -(-column.extent // span)
    is_sorted = tuning.group > 1 and select.out.shape[-1] > _FEW
    group = min(tuning.group, next(n for n in (32, 64, 128, 256) if n == 256 or n >= max(2 * most, length // 64)))
    group = span // _EACH if is_sorted else group
    lanes = 16 if group == 1 else geometry.lanes_for(tuning.vector_bytes, operands, column)
    lanes = lanes if group == 1 or length >= 2 * lanes * group else 4
    reader = binding.reader("keys", (keys,), inputs, shape, geometry.form_for(tuning, lanes, shape, operands))
    room = span if is_sorted else FEW_ALONE if group == 1 else max(4 * group, 2 * _FEW)
    parts_of = ("spans",) if is_sorted else ("lanes", "heap") if group == 1 else ("bound",)
    files = tuple(f"sort/{name}.cl" for name in ("select", *parts_of))
    key = writer.computed_type(keys.dtype)
    program = writer.program("select_keys", files, (reader.function,), KEY=key, GROUP=group, ROOM=room)
    count, each = out.shape[0], max(tuning.span // (length + 16 * most), 1)
    sizes = geometry.struct_of(out.start, out.strides[0], count, column.extent, span, parts, most, each)
    launch = Work(program, -(-count // each) * parts, group, work.of((keys,), shape, 256 * most // length + 16))
    lowering.run(op, "portable", launch, [sizes, out.buffer, *reader.arguments], [out])


def _merge(lowering: Lowering, op: str, source: View, length: int, most: int, out: View) -> None:
    (rows, total), tuning = source.shape, lowering.tuning
    each = tuning.span or 8
    items = rows * -(-total // (2 * length)) * -(-most // each)
    is_wide = int(max(items, 4 * total) >= 1 << 30)
    program = writer.program("merge", ("sort/merge.cl",), LANES=4, WIDE=is_wide, KEY=writer.computed_type(out.dtype))
    sizes = geometry.struct_of(out.start, out.strides[0], source.strides[0], rows, total, length, most, each)
    launch = Work(program, -(-items // tuning.group), tuning.group, work.of((), out.shape, 64))
    lowering.run(op, "portable", launch, [sizes, source.buffer, out.buffer], [out])
