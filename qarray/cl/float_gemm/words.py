"""A row or two of floats times integer weights that lie along the depth, on a GPU; see `words.cl`."""

from __future__ import annotations

import math
from typing import Any

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import F32
from ..codegen import binding, geometry, writer
from ..registry import Choice
from ..runtime.lowering import Lowering, Stream, Work
from . import factors
from .tiled import matrices_and_rows, weights_shape

_LANES, _MOST_ROWS, _MOST_DEPTH = 8, 2, 1 << 18


def _chunk(bits: int) -> int:
    return 16 if bits == 8 else 32


def accepts(gemm: Any) -> bool:
    form = factors.right_form(product := gemm.product)
    weights = factors.unpacked(product) if form and form.storage.is_uniform and product.b.dtype == F32 else None
    if weights is None or not weights.is_k_contiguous or weights.bits == 1 or not 0 < weights.pitch <= _MOST_DEPTH:
        return False
    matrices, rows = matrices_and_rows(product)
    is_whole = not any(n % _chunk(weights.bits) for n in (product.depth, weights.codes.start, weights.pitch))
    return is_whole and matrices == 1 and rows <= _MOST_ROWS and product.depth <= _MOST_DEPTH


def suits(gemm: Any) -> bool:
    return gemm.product.depth >= 256 and gemm.product.columns >= 128


def run(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    (product, epilogue), tuning = gemm, lowering.tuning
    form, weights, (values, inputs) = factors.right_form(product), factors.unpacked(product), product.left
    assert form is not None and weights is not None
    storage, bits, group = form.storage, weights.bits, max(tuning.group, 32)
    rows, columns, chunks = matrices_and_rows(product)[1], product.columns, product.depth // _chunk(bits)

    def groups(team: int) -> int:
        return -(-columns * team // (_LANES * group))

    def cost(team: int) -> float:
        """Two groups fit on a unit, and a group's start and end take about half as long as a chunk."""
        return -(-groups(team) // (2 * tuning.units)) * (-(-chunks // team) + 0.5)

    team = min((n for n in (16, 32, 64, 128, 256) if n <= group), key=cost)
    views = [*map(product.inputs.get, e.names((product.b,))), *map(inputs.get, e.names((values,)))]
    operands = geometry.slots(view for view in views if view and view is not weights.codes)
    reading = geometry.form_for(tuning, _LANES, product.shape, operands)
    finish = binding.epilogue(tuning, epilogue, _LANES, (product.acc,), wide=reading.wide)
    reading = reading._replace(wide=finish.function.wide)
    parameters = form.scale, (form.offset - storage.low).to(F32), form.intercept
    uses = [
        binding.reader("left", (values.to(F32),), inputs, product.a.shape, reading),
        binding.reader("parameters", parameters, product.inputs, weights_shape(product, 1), reading),
        finish,
    ]
    program = writer.program(
        "float_matmul",
        ("float_gemm/words.cl",),
        tuple(use.function for use in uses),
        GROUP=group,
        TEAM=team,
        ROWS=rows,
        BITS=bits,
        RUN=math.gcd(weights.block, _chunk(bits)),
        SIGNED=int(storage.low < 0),
        HAS_INTERCEPT=int(storage.has_intercept),
    )
    start, pitch = weights.codes.start * bits // 8, weights.pitch * bits // 8
    sizes = geometry.struct_of(start // 4, pitch // 4, rows, columns, chunks)
    amount = work.of(epilogue.exprs, product.shape, product.depth)
    stream = Stream(1, start, _LANES * group // team * pitch, start + (columns - 1) * pitch + product.depth * bits // 8)
    launch = Work(program, groups(team), group, amount, merges=True, stream=stream)
    arguments = [sizes, weights.codes.buffer, *(argument for use in uses for argument in use.arguments)]
    lowering.run(op, "gemv", launch, arguments, epilogue.outputs)
