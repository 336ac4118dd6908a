"""The scan primitive. Lines are cut into parts until those fill the device, and are short enough to sum accurately."""

from __future__ import annotations

import math

from ..._ir import expr as e
from ..._ir import work
from ..._ir.primitives import Elementwise, Scan
from ..codegen import binding, geometry, writer
from ..runtime.lowering import Lowering, Work

_LONGEST, _MOST_PARTS, _MOST_DOWN = 1 << 16, 1 << 11, 64


def run(lowering: Lowering, op: str, scan: Scan) -> None:
    (inputs, terms, shape), tuning = scan.terms, lowering.tuning
    others = [axis for axis in range(len(shape)) if axis != scan.axis]
    is_strided = scan.axis < len(shape) - 1 and shape[-1] >= 8
    order = (*others[:-1], scan.axis, others[-1]) if is_strided else (*others, scan.axis)
    views = {name: view.broadcast_to(shape).transposed(order) for name, view in inputs.items()}
    shape, length = tuple(shape[axis] for axis in order), shape[scan.axis]
    columns, slots = (
        shape[-1] if is_strided else 1,
        geometry.slots([views[name] for name in e.names((terms,))], scan.epilogue.outputs),
    )
    lines, group = math.prod(shape) // length // columns, tuning.group
    lanes = 16 if group == 1 else 4 if is_strided else 8
    vectors = tuning.fold_vectors // 4 or 1
    bands = -(-columns // (vectors * lanes))
    if is_strided:
        wanted = min(-(-(tuning.units if group == 1 else tuning.fold_items // 4) // (lines * bands)), _MOST_DOWN)
        span = max(-(-length // wanted), 32)
    else:
        group = min(group, max(1 << ((length - 1) // lanes).bit_length(), 32))
        wanted = -(-(1 if group == 1 else 8) * tuning.units // lines)
        span = max(min(-(-length // wanted), _LONGEST), -(-length // _MOST_PARTS), 1 << 13)
        span = -(-span // (group * lanes)) * group * lanes
    parts, each = -(-length // span), max(tuning.span // (length + 64), 1) if group == 1 and not is_strided else 1
    tasks = -(-lines * parts * bands // group) if is_strided else -(-lines // each) * parts

    form = geometry.form_for(tuning, lanes, shape, slots)
    epilogue = Elementwise(scan.epilogue.exprs, scan.epilogue.outputs, scan.epilogue.inputs)
    finish = binding.epilogue(tuning, epilogue, lanes, (scan.acc,), order, form.wide)
    read = binding.reader("terms", (terms,), views, shape, form._replace(wide=finish.function.wide))
    totals = lowering.allocate(
        (lines * parts * (bands * vectors * lanes if is_strided else 1) if parts > 1 else 1,), terms.dtype
    )
    sizes = geometry.struct_of(lines, length, span, parts, each, columns, bands)
    for uses in ([read], [read, finish])[parts == 1 :]:
        defines = {"TOTALS": int(len(uses) == 1), "GROUP": group, "VECTORS": vectors}
        functions = tuple(use.function for use in uses)
        program = writer.program(
            "scan",
            ("scan/scan.cl", f"scan/{'down' if is_strided else 'across'}.cl"),
            functions,
            None,
            (),
            ACC=writer.computed_type(terms.dtype),
            **defines,
        )
        launch = Work(program, tasks, group, work.of((terms, *epilogue.exprs), shape, 16))
        arguments = [sizes, totals.buffer, *(argument for use in uses for argument in use.arguments)]
        lowering.run(op, "portable", launch, arguments, [totals] if len(uses) == 1 else epilogue.outputs)
