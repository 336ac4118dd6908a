"""Exact products whose right factor has one bit a code, by population counts or tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._ir import expr as e
from ..._ir import work
from ..._ir.elements import PACKED, bits_of, on_host
from ..._ir.expr import I32, I64, Expr
from ..._ir.primitives import Elementwise, Fold, Product, Select
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..map import elementwise
from ..reduce import folding
from ..runtime.lowering import Lowering, Work
from ..tuning import even

_WORD, _MOST_WORDS = 32, 64
_MOST_ROWS, _LONGEST_SPAN = 128, 1 << 20  # of one task
_GIVEN = _RAW, _ONES = e.variable("raw", I32), e.variable("ones", I32)


def accepts(gemm: Any) -> bool:
    """One matrix of bits, whose columns are whole words."""
    product: Product = gemm.product
    b = product.b
    if b.dtype != PACKED["uint1"] or product.depth_axes > 1 or not product.has_8_bit_steps or product.border:
        return False
    is_in_words = b.strides[-1] == 1 and not any(n % _WORD for n in (b.start, b.strides[-2], product.depth))
    return is_in_words and math.prod(b.shape[:-2]) == 1 and product.depth <= _WORD * _MOST_WORDS


def lower(lowering: Lowering, _: Any, op: str, gemm: Any) -> None:
    (product, epilogue), tuning = gemm, lowering.tuning
    exprs, known = _on_raw_sums(lowering, product, epilogue.exprs, epilogue.inputs)
    finish = binding.epilogue(tuning, Elementwise(exprs, epilogue.outputs, known), tuning.portable.lanes, _GIVEN)
    span = tuning.portable.lanes * (64 if tuning.group == 1 else 1)
    _launch(lowering, op, product, finish, span, epilogue.outputs)


def best_of_spans(lowering: Lowering, op: str, select: Select) -> View:
    """For a CPU: a list of candidates from each span of each row; see `candidates.cl`. No sums are stored."""
    product, (*outer, columns), most = select.product, select.shape, select.out.shape[-1]
    assert product is not None and select.scores is not None
    rows, units = math.prod(outer), lowering.tuning.units
    spans = max(min(-(-units // -(-rows // _MOST_ROWS)), columns // (4 * most)), -(-columns // _LONGEST_SPAN), 1)
    span = even(columns, -(-columns // spans), 64)
    found = lowering.allocate((rows, -(-columns // span) * (2 * most + 32)), I64)
    exprs, known = _on_raw_sums(lowering, product, (select.scores, select.keys), select.inputs)
    keys = binding.reader("keys", exprs, known, select.shape, geometry.Form(16, True, False), given=_GIVEN)
    _launch(lowering, op, product, keys._replace(arguments=[found.buffer, *keys.arguments]), span, [found], most)
    return found


def _low(a: View) -> int:
    return -(1 << bits_of(a.dtype) - 1) if on_host(a.dtype).kind == "i" else 0


def _on_raw_sums(
    lowering: Lowering, product: Product, exprs: tuple[Expr, ...], inputs: Mapping[str, View]
) -> tuple[tuple[Expr, ...], dict[str, View]]:
    """The expressions in terms of what the kernel gives, and their inputs."""
    a, _, a_offset, b_offset, *_ = product
    known, below = dict(inputs), e.variable("a offset", I32) if a_offset else e.constant(0, I32)
    acc = _RAW + (_low(a) - below) * _ONES
    known |= {"a offset": a_offset} if a_offset else {}
    if b_offset:
        fold = Fold("sum", e.add, e.variable("a", I32))
        sums = folding.totals(lowering, "code_sums", a.shape, (a.ndim - 1,), fold, {"a": a})
        acc -= e.variable("b offset", I32) * (e.variable("a sums", I32) - below * e.variable("depth", I32))
        known |= {"b offset": b_offset, "a sums": sums, "depth": View.of(product.depth, I32)}
    return e.substituted(exprs, {product.acc: acc}), known


def _planes(lowering: Lowering, a: View, count: int) -> View:
    *outer, depth = a.shape
    shape = (*outer, count, depth // _WORD, _WORD)
    plane, place = (e.variable(name, I64).to(I32) for name in ("plane", "place"))
    inputs = {"a": a.reshape((*outer, 1, *shape[-2:]))}
    inputs |= {"plane": View.counting((count, 1, 1), (1, 0, 0)), "place": View.counting((_WORD,), (1,))}
    fold = Fold("word", e.add, (e.variable("a", I32) - _low(a) >> plane & 1) << place)
    return folding.totals(lowering, "pack_left", shape, (len(shape) - 1,), fold, inputs)


def _tables(lowering: Lowering, a: View, count: int) -> View:
    *outer, depth = a.shape
    rank, tables = len(outer), lowering.allocate((*outer, count, depth // _WORD, 2, 4, 16), np.dtype("uint8"))
    order = [*range(rank + 2), rank + 3, rank + 2, rank + 4]
    nibbles = a.reshape((*outer, 1, depth // _WORD, 4, 2, 4)).transposed(order)
    inputs = {f"a{i}": nibbles.sliced(rank + 4, i, i + 1) for i in range(4)}
    shift, nibble = (e.variable(name, I64).to(I32) for name in ("shift", "nibble"))
    terms = [(e.variable(name, I32) - _low(a) >> shift & 15) * (nibble >> i & 1) for i, name in enumerate(inputs)]
    inputs |= {"shift": View.counting((count, 1, 1, 1, 1), (4, 0, 0, 0, 0)), "nibble": View.counting((16,), (1,))}
    elementwise.run(lowering, "pack_left", Elementwise((functools.reduce(e.add, terms),), (tables,), inputs))
    return tables


def _launch(
    lowering: Lowering, op: str, product: Product, finish: binding.Use, span: int, written: Any, most: int = 0
) -> None:
    a, b, group = product.a, product.b, lowering.tuning.group
    rows, columns, words = math.prod(a.shape[:-1]), b.shape[-2], product.depth // _WORD
    looks_up = lowering.features >= {"vbmi", "avx512_vnni"} and bits_of(a.dtype) > 1 and finish.function.lanes == 16
    planes = -(-bits_of(a.dtype) // 4) if looks_up else bits_of(a.dtype)
    packed = (_tables if looks_up else _planes)(lowering, a, planes)
    program = writer.program(
        "bits_product",
        (*["sort/lanes.cl", "sort/candidates.cl"] * bool(most), *["gemm/vnni.cl"] * looks_up, "gemm/popcount.cl"),
        (finish.function,),
        WORDS=words,
        PLANES=planes,
        LOOKS_UP=int(looks_up),
        HEIGHT=2 if looks_up and rows > 1 else 1,
        SELECTS=int(bool(most)),
        MOST_ROWS=_MOST_ROWS,
    )
    rows_each, spans = even(rows, _MOST_ROWS, 2), -(-columns // span)
    sizes = geometry.struct_of(b.start // _WORD, b.strides[-2] // _WORD, rows, columns, rows_each, span, spans, most)
    amount = work.of(finish.function.exprs, (rows, columns), 3 * planes * words)
    launch = Work(program, -(-spans * -(-rows // rows_each) // group), group, amount)
    lowering.run(op, "popcount", launch, [sizes, packed.buffer, b.buffer, *finish.arguments], written)
