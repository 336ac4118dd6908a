"""A row or two of floats times integer weights that lie along the depth; see `gemv.cl`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._ir import work
from ..._ir.expr import F32
from ..._ir.primitives import FloatProduct
from ..codegen import binding, geometry, writer
from ..float_gemm import factors
from ..float_gemm.tiled import matrices_and_rows, weights_shape
from ..registry import Choice, Variant
from ..runtime.lowering import Lowering, Work
from ..tuning import NO_TILE

_GROUP, _LANES, _CHUNK = 256, 4, 32
# Past this depth, a float32 total of chunks would lose accuracy.
_MOST_DEPTH = 1 << 16


def _planes(product: FloatProduct) -> int:
    return 1 if product.a.dtype == np.float16 and product.left[0].op is None else 2


def _accepts(gemm: Any) -> bool:
    form = factors.right_form(product := gemm.product)
    weights = factors.unpacked(product) if form and form.storage.is_uniform and product.b.dtype == F32 else None
    if weights is None or not weights.is_k_contiguous or weights.bits == 1 or weights.pitch <= 0:
        return False
    matrices, rows = matrices_and_rows(product)
    is_whole = not any(n % _CHUNK for n in (product.depth, weights.codes.start, weights.pitch))
    return is_whole and matrices == 1 and rows * _planes(product) <= 2 and product.depth <= _MOST_DEPTH


def _lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    (product, epilogue), tuning = gemm, lowering.tuning
    form, weights, (values, inputs) = factors.right_form(product), factors.unpacked(product), product.left
    assert form is not None and weights is not None
    storage, bits = form.storage, weights.bits
    rows, columns, chunks = matrices_and_rows(product)[1], product.columns, product.depth // _CHUNK

    def cost(team: int) -> float:
        """Two groups fit on a unit. Starting and ending one takes three turns, so fewer than four gain little."""
        return -(-columns * team // (_GROUP * tuning.units)) * (max(-(-chunks // (8 * team)), 4) + 3)

    team, start = min((1, 2, 4, 8), key=cost), weights.codes.start
    is_whole = columns % _LANES == 0 and not any(n % (2 * _CHUNK) for n in (product.depth, start, weights.pitch))
    views = [view for view in (*product.inputs.values(), *inputs.values()) if view is not weights.codes]
    reading = geometry.form_for(tuning, _LANES, product.shape, geometry.slots(views))
    finish = binding.epilogue(tuning, epilogue, _LANES, (product.acc,), wide=reading.wide)
    reading = reading._replace(wide=finish.function.wide)
    parameters = form.scale, (form.offset - storage.low).to(F32), form.intercept
    uses = [
        binding.reader("left", (values.to(F32),), inputs, product.a.shape, reading),
        binding.reader(
            "parameters", parameters, product.inputs, weights_shape(product, 1), reading._replace(aligns=False)
        ),
        finish,
    ]
    program = writer.program(
        "gemv",
        ("streamed/infinities.cl", "streamed/gemv.cl"),
        tuple(use.function for use in uses),
        GROUP=_GROUP,
        TEAM=team,
        ROWS=rows,
        PLANES=_planes(product),
        BITS=bits,
        RUN=math.gcd(weights.block, _CHUNK),
        WHOLE=int(is_whole),
        LONG_RUNS=int(weights.block % (2 * _CHUNK) == 0),
        SIGNED=int(storage.low < 0),
        HAS_INTERCEPT=int(storage.has_intercept),
    )
    sizes = geometry.struct_of(start * bits // 32, weights.pitch * bits // 32, rows, columns, chunks)
    arguments = [sizes, weights.codes.buffer, *(argument for use in uses for argument in use.arguments)]
    amount = work.of(epilogue.exprs, product.shape, product.depth)
    launch = Work(program, -(-2 * columns * team // _GROUP), _GROUP, amount, merges=True)
    lowering.run(op, "gemv", launch, arguments, epilogue.outputs)


VARIANT = Variant("gemv", _lower, frozenset({"mma"}), _accepts, {NO_TILE: ("float vector",)})
