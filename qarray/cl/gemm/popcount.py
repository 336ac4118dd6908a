"""Exact products whose right factor has one bit a code, by population counts."""

from __future__ import annotations

import math
from typing import Any

from ..._ir import expr as e
from ..._ir import work
from ..._ir.elements import PACKED, bits_of, on_host
from ..._ir.expr import I32, I64
from ..._ir.primitives import Elementwise, Fold, Product
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..reduce import folding
from ..runtime.lowering import Lowering, Work

_WORD, _MOST_WORDS = 32, 64
_RAW, _ONES = e.variable("raw", I32), e.variable("ones", I32)


def accepts(gemm: Any) -> bool:
    """One matrix of bits, whose columns are whole words."""
    product: Product = gemm.product
    b = product.b
    if b.dtype != PACKED["uint1"] or product.depth_axes > 1 or not product.has_8_bit_steps or product.border:
        return False
    is_in_words = b.strides[-1] == 1 and not any(n % _WORD for n in (b.start, b.strides[-2], product.depth))
    return is_in_words and math.prod(b.shape[:-2]) == 1 and product.depth <= _WORD * _MOST_WORDS


def lower(lowering: Lowering, _: Any, op: str, gemm: Any) -> None:
    (a, b, a_offset, b_offset, *_), epilogue, tuning = gemm.product, gemm.epilogue, lowering.tuning
    *outer, depth = a.shape
    planes, words, columns = bits_of(a.dtype), depth // _WORD, b.shape[-2]
    low = -(1 << planes - 1) if on_host(a.dtype).kind == "i" else 0

    shape, codes = (*outer, planes, words, _WORD), e.variable("a", I32)
    plane, place = (e.variable(name, I64).to(I32) for name in ("plane", "place"))
    inputs = {"a": a.reshape((*outer, 1, words, _WORD))}
    inputs |= {"plane": View.counting((planes, 1, 1), (1, 0, 0)), "place": View.counting((_WORD,), (1,))}
    fold = Fold("word", e.add, (codes - low >> plane & 1) << place)
    packed = folding.totals(lowering, "pack_left", shape, (len(shape) - 1,), fold, inputs)

    known, below = dict(epilogue.inputs), e.variable("a offset", I32) if a_offset else e.constant(0, I32)
    acc = _RAW + (low - below) * _ONES
    known |= {"a offset": a_offset} if a_offset else {}
    if b_offset:
        sums = folding.totals(lowering, "code_sums", a.shape, (a.ndim - 1,), Fold("sum", e.add, codes), {"a": a})
        acc -= e.variable("b offset", I32) * (e.variable("a sums", I32) - below * e.variable("depth", I32))
        known |= {"b offset": b_offset, "a sums": sums, "depth": View.of(depth, I32)}
    epilogue = Elementwise(e.substituted(epilogue.exprs, {gemm.product.acc: acc}), epilogue.outputs, known)

    lanes, rows = tuning.portable.lanes, math.prod(outer)
    finish = binding.epilogue(tuning, epilogue, lanes, (_RAW, _ONES))
    program = writer.program("bits_product", ("gemm/popcount.cl",), (finish.function,), WORDS=words, PLANES=planes)
    span = lanes * (64 if tuning.group == 1 else 1)
    sizes = geometry.struct_of(b.start // _WORD, b.strides[-2] // _WORD, rows, columns, span)
    amount = work.of(epilogue.exprs, (rows, columns), 3 * planes * words)
    launch = Work(program, -(-columns // (span * tuning.group)), tuning.group, amount)
    lowering.run(op, "popcount", launch, [sizes, packed.buffer, b.buffer, *finish.arguments], epilogue.outputs)
