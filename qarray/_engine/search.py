"""The best values in each row of a matrix product, which is made a box at a time."""

from __future__ import annotations

import math

from .._base import checks
from .._base.checks import Shape
from .._formats.table import INT32, SIGNS
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, F32, I32, I64, Expr
from .._ir.fixedpoint import INT32_MAX
from .._ir.primitives import Elementwise, Product, Select
from .._ir.view import View
from . import product, ranking, results, rules
from .epilogue import Epilogue
from .grid import Grid
from .job import Formula, Job, plain, values
from .tensor import Tensor

# Outputs in a box, which is about what the last cache holds.
_BOX, _GPU_BOX = 1 << 21, 1 << 24
_LEAST_WIDTH = 4096


def is_exact(a: Tensor, b: Tensor) -> bool:
    """Whether `a @ b` has int32 accumulators."""
    factors = product.matrices(a, b)
    is_plain = all(x.format.is_affine and len(x.shape) - 1 not in x.varying for x in factors)
    return is_plain and product.is_exact(a, b) and rules.most_of_sums(factors, a.shape[-1]) <= INT32_MAX


def best(job: Job, a: Tensor, b: Tensor, mask: View | None, indices: View, largest: bool, unit: View | None) -> Tensor:
    """Of `a @ b`, for factors of one rank. It fills `indices`, and gives their values.

    Those are accumulators if there is a `unit`, from `decisions.hold_product`. Using it makes a compiled call check it.
    """
    exact = unit is not None
    (*batch, rows, k), columns, last = indices.shape, b.shape[-1], indices.ndim - 1
    grid = rules.of_product([a, b]) or rules.floating([])
    if exact:
        a, b = a.unblocked(range(last)), b.unblocked([*range(last - 1), last])
    codes = job.allocate(indices.shape, I32 if exact else grid.storage.dtype)
    if codes.dtype == F32 and _from_signs(job, a, b, mask, indices, codes, largest):
        return Tensor(codes, grid)
    room = (_GPU_BOX if job.backend.device.kind == "gpu" else _BOX) // max(math.prod(batch), 1)
    tile_m = _whole_blocks(a, last - 1, min(max(room // min(columns, max(_LEAST_WIDTH, 8 * k)), 1), max(rows, 1)))
    tile_n = _whole_blocks(b, last, -(-max(room // tile_m, _LEAST_WIDTH, 8 * k) // 256) * 256)
    spans = [(left, min(left + tile_n, columns)) for left in range(0, columns, tile_n)]
    for top in range(0, rows if indices.size else 0, tile_m):
        band, bottom = a.sliced(last - 1, top, min(top + tile_m, rows)), min(top + tile_m, rows)
        outer, count = (*batch, bottom - top), sum(min(k, right - left) for left, right in spans)
        keys, held = job.allocate((*outer, count), I64), job.allocate((*outer, count), codes.dtype)
        for number, (left, right) in enumerate(spans):
            box = b.sliced(last, left, right), (*outer, right - left)
            part, scores = _scored(job, band, *box, None if exact else grid, last in b.varying)
            ranked = ranking.keys_of(scores, (last,), largest, first=left)
            if mask is not None:
                allowed = mask.broadcast_to((*batch, rows, columns)).sliced(last - 1, top, bottom)
                ranked = _masked(ranked, e.variable("allowed", BOOL), {"allowed": allowed.sliced(last, left, right)})
            if number:  # what the first box's best all beat then costs the selection nothing
                ranked = _masked(ranked, ranked.expr > e.variable("floor", I64), {"floor": keys.sliced(last, k - 1, k)})
            place = (last, number * k, number * k + min(k, right - left))
            ranking.select(job, ranked, keys.sliced(*place))
            position = ranking.index(e.variable("key", I64)) - e.variable("left", I64)
            known = {"key": keys.sliced(*place), "left": View.of(left, I64)}
            job.store(ranking.picked(part, position, known), held.sliced(*place))
        _finish(job, keys, held, indices.sliced(last - 1, top, bottom), codes.sliced(last - 1, top, bottom))
    return Tensor(codes, grid if unit is None else _grid_of_sums(job, a.grid.scale, b.grid.scale, unit, indices))


def _from_signs(job: Job, a: Tensor, b: Tensor, mask: View | None, indices: View, found: View, largest: bool) -> bool:
    """Whether the backend has picked the best as it multiplied. With signs, storing the scores would take longer."""
    (left, right), shape = product.matrices(a, b), (*indices.shape[:-1], b.shape[-1])
    if right.format is not SIGNS or not indices.size or not product.meets_signs(left, right, shape):
        return False
    if not job.backend.selects(Product(left.codes, right.codes), indices.shape[-1]):
        return False
    scores, keys = product.by_signs(job.part("matmul"), left, right, shape), job.allocate(indices.shape, I64)
    ranked, key = ranking.keys_of(scores, (len(shape) - 1,), largest), e.variable("key", I64)
    if mask is not None:
        ranked = _masked(ranked, e.variable("allowed", BOOL), {"allowed": mask})
    sums = scores.sums and scores.sums.product
    assert isinstance(sums, Product)
    graph.add(
        job.backend,
        job.op,
        Select(ranked.expr, ranked.inputs, shape, keys, sums, scores.expr if largest else -scores.expr),
    )
    job.map(job.op, Elementwise((ranking.index(key), ranking.float_of(key, largest)), (indices, found), {"key": keys}))
    return True


def _whole_blocks(x: Tensor, axis: int, size: int) -> int:
    block = max(x.grid.blocks[axis], 1) if x.grid.blocks else 1
    return -(-size // block) * block


def _scored(job: Job, a: Tensor, b: Tensor, shape: Shape, grid: Grid | None, is_scaled: bool) -> tuple[View, Formula]:
    """A box of the product's codes, and what they rank by. With no grid, they are the accumulators."""
    job = job.part("matmul")
    if grid is not None:
        part = product.matmul(job, a, b, shape, Epilogue(target=results.destination(job, grid, shape)))
        return part.codes, values(part)
    sums = plain(codes := job.compute(product.sums(*product.matrices(a, b), shape)))
    if not is_scaled:
        return codes, sums
    scale = e.variable("a_scale", F32) * e.variable("b_scale", F32)
    return codes, sums.then(sums.expr.to(F32) * scale, {"a_scale": a.grid.scale, "b_scale": b.grid.scale})


def _masked(ranked: Formula, allowed: Expr, inputs: dict[str, View]) -> Formula:
    """What is not allowed keeps its index, and ranks below any value."""
    lowest = (ranked.expr & 2**32 - 1) + -(2**63)
    return ranked.then(e.select(allowed, ranked.expr, lowest), inputs)


def _finish(job: Job, keys: View, held: View, indices: View, codes: View) -> None:
    """The best of the boxes' best. Among equal values, those that come first have the lower indices."""
    key, place, known = e.variable("key", I64), e.variable("place", I64), {"key": keys, "x": held}
    exprs: tuple[Expr, ...] = (ranking.index(key), e.variable("x", held.dtype))
    if keys.shape != indices.shape:
        found, places = job.allocate(indices.shape, I64), View.counting(keys.shape[-1:], (1,))
        ranking.select(job, Formula((key | 2**32 - 1) - place, {"key": keys, "place": places}, keys.shape), found)
        key_at = ranking.picked(keys, ranking.index(key), {"key": found}, "keys")
        code_at = ranking.picked(held, ranking.index(key), {"key": found})
        exprs, known = (ranking.index(key_at.expr), code_at.expr), {**key_at.inputs, **code_at.inputs}
    job.map(job.op, Elementwise(exprs, (indices, codes), known))


def _grid_of_sums(job: Job, a_scale: View, b_scale: View, unit: View, indices: View) -> Grid:
    right = plain(b_scale, "b_scale")
    if b_scale.shape[-1:] > (1,):
        right = ranking.picked(b_scale, e.variable("index", I64), {"index": indices})
    shape = checks.broadcast(a=a_scale.shape, b=right.shape)
    both = e.variable("a_scale", F32) * right.expr * e.variable("unit", F32)
    scale = job.compute(right.then(both, {"a_scale": a_scale, "unit": unit})._replace(shape=shape))
    return Grid(INT32, scale, None).changed(lambda view: view, tuple(int(n != 1) for n in shape))
