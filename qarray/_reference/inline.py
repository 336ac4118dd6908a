"""The primitives on one box of elements or fewer, written into a script. They give what `boxed.py` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.source import listed
from .._ir import expr as e
from .._ir import losses
from .._ir.elements import on_host
from .._ir.evaluation import Translation
from .._ir.expr import DType, Expr
from .._ir.primitives import Elementwise, FloatProduct, Fold, Gemm, Primitive, Product, Reduction, Scan, outputs_of
from .._ir.script import Place, Script, is_plain
from .._ir.view import View
from .boxed import BOX, exact_type
from .operands import placed

# A variable that the script has already computed, and whether it is a number.
Known = Mapping[str, tuple[str, bool]]
_NOTHING: Known = {}


def takes(primitive: Primitive) -> bool:
    sizes = [outputs_of(primitive)[0].size]
    if isinstance(primitive, Reduction):
        sizes.append(math.prod(primitive.shape))
    elif isinstance(primitive, Gemm):
        product = primitive.product
        right = (
            product.b.size
            if isinstance(product, Product)
            else math.prod(product.shape[:-2]) * product.depth * product.columns
        )
        sizes += [product.a.size, right]
    elif not isinstance(primitive, (Elementwise, Scan)):
        return False
    if any(
        expr.op in (e.SHIFTED, e.PLACED)
        for expr in (primitive if isinstance(primitive, Elementwise) else primitive.epilogue).exprs
    ):
        return False
    return max(sizes) <= BOX


def write(layout: Any, note: losses.Note | None, script: Script, places: Sequence[Place]) -> None:
    """The last places are those of the note's views."""
    primitive = placed(layout, places)  # type: ignore[arg-type]
    if note is not None:
        current, counters = script.constant(losses.current), script.let(script.call(losses.Counters))
        script.add(f"{current}.counters = {counters}", f"{current}.size = {script.constant(layout.outputs[0].size)}")
    with script.quietly():
        if isinstance(primitive, Elementwise):
            _finish(script, primitive, {})
        elif isinstance(primitive, Reduction):
            _finish(script, primitive.epilogue, dict(_folded(script, primitive)))
        elif isinstance(primitive, Scan):
            _finish(script, primitive.epilogue, {"acc": (_scanned(script, primitive), False)})
        else:
            multiply = _exact_product if isinstance(primitive.product, Product) else _float_product
            _finish(script, primitive.epilogue, {"acc": multiply(script, primitive.product)})
    if note is not None:
        seen = listed([script.buffer(place) for place in places[len(places) - len(note.views) :]])
        with script.block(f"if {counters}.beyond or {counters}.not_finite or not {counters}.is_settled"):
            script.add(script.call(note.report, counters, seen))


def _finish(script: Script, kernel: Elementwise, known: Known) -> None:
    outputs = kernel.outputs
    source = kernel.inputs.get(kernel.exprs[0].name or "") if len(outputs) == 1 and kernel.exprs[0].op is None else None
    if source and source.dtype == outputs[0].dtype and source.size > 1:  # a copy
        return script.store(outputs[0], script.array(source))
    for out, (found, number_type) in zip(outputs, _values(script, kernel.exprs, kernel.inputs, known, outputs)):
        if found:
            script.store(out, found, number_type)
    return None


def _values(
    script: Script,
    exprs: tuple[Expr, ...],
    views: Mapping[str, View],
    known: Known = _NOTHING,
    outputs: Sequence[View] = (),
) -> list[tuple[str, DType | None]]:
    """A variable for each expression, with its type if it is a number. One that is already in its output has none."""
    tables, read = e.tables(exprs), [name for name in e.names(exprs) if name not in known]
    numbers = {name: text for name, (text, is_number) in known.items() if is_number}
    arrays = {name: text for name, (text, is_number) in known.items() if not is_number}
    are_lasting = not numbers
    for name in read:
        if name in tables:
            arrays[name] = script.let(script.view(views[name]))
        elif views[name].size == 1 and is_plain(views[name]):
            numbers[name], is_lasting = script.number(views[name])
            are_lasting &= is_lasting
        else:
            arrays[name] = script.array(views[name])
    lines = Translation(script, numbers, arrays, {name: on_host(views[name].dtype) for name in read})
    found: list[tuple[str, DType | None]] = []
    for expr in exprs:
        is_direct = len(outputs) == 1 and outputs[0].dtype == expr.dtype and not lines.is_number(expr)
        out = script.target(outputs[0]) if is_direct else None
        text = lines.result(expr, out)
        found.append((text * (text != out), expr.dtype if lines.is_number(expr) else None))
    if are_lasting and lines.early:
        script.remembered(list(numbers.values()), lines.early, [x for x in lines.passed if x not in numbers.values()])
    else:
        script.add(*lines.early)
    script.add(*lines.late)
    return found


def _spread(script: Script, text: str, expr: Expr, views: Mapping[str, View], shape: tuple[int, ...]) -> str:
    """The expression's values, with all of that shape."""
    read = [views[name] for name in e.names((expr,)) if name not in e.tables((expr,))]
    if any(view.shape == shape and view.size > 1 for view in read):
        return text
    return script.call(np.broadcast_to, text, script.constant(shape))


def _folded(script: Script, reduction: Reduction) -> Iterator[tuple[str, tuple[str, bool]]]:
    shape, axes, folds, inputs, _, _ = reduction
    keeps = len(axes) < len(shape)
    for fold, (terms, _) in zip(folds, _values(script, tuple(fold.expr for fold in folds), inputs)):
        how = map(script.constant, (axes, fold.total_dtype, None, keeps, fold.identity))
        total = script.call(fold.op.numpy.reduce, _spread(script, terms, fold.expr, inputs, shape), *how)  # type: ignore[attr-defined]
        is_right = fold.total_dtype == fold.expr.dtype
        yield fold.name, (script.let(total if is_right else script.call(fold.expr.dtype.type, total)), not keeps)


def _scanned(script: Script, scan: Scan) -> str:
    inputs, expr, shape = scan.terms
    terms, wide = (
        _spread(script, _values(script, (expr,), inputs)[0][0], expr, inputs, shape),
        Fold("", e.add, expr).total_dtype,
    )
    sums = script.call(np.add.accumulate, terms, script.constant(scan.axis), script.constant(wide))
    return script.let(sums + f".astype({script.constant(expr.dtype)})" * (wide != expr.dtype))


def _multiplied(script: Script, a: str, b: str, shape: tuple[int, ...], dtype: DType | None = None) -> tuple[str, bool]:
    found = f"{a}.dot({b})" if len(shape) == 2 else f"{a} @ {b}"
    if math.prod(shape) > 1:
        return script.let(found if dtype is None else f"({found}).astype({script.constant(dtype)})"), False
    found = f"({found})[{script.constant((0,) * len(shape))}]"
    return script.let(found if dtype is None else script.call(dtype.type, found)), True


def _exact_product(script: Script, product: Product) -> tuple[str, bool]:
    real, rank = script.constant(exact_type(product)), len(product.shape)

    def steps(codes: View, offset: View | None, swaps: bool) -> str:
        found = f"{script.array(codes)}.astype({real})"
        if product.depth_axes > 1:
            found += f".reshape({script.constant((*codes.shape[: rank - 1], product.depth))})"
        found += ".mT" * swaps
        return script.let(found if offset is None else f"{found} - {script.array(offset)}.astype({real})")

    a, b = steps(product.a, product.a_offset, False), steps(product.b, product.b_offset, True)
    return _multiplied(script, a, b, product.shape, product.acc.dtype)


def _float_product(script: Script, product: FloatProduct) -> tuple[str, bool]:
    ((right, _),) = _values(script, (product.b,), product.inputs)
    batch = np.broadcast_shapes((1, 1), *(view.shape for view in product.inputs.values()))[:-2]
    right = _spread(script, right, product.b, product.inputs, (*batch, product.depth, product.columns))
    return _multiplied(script, script.array(product.a), right, product.shape)
