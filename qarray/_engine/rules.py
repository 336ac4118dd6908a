"""The result rules of docs/results.md. Eager calls, `fuse` and `compile` all ask these functions.

qarray rounds to few bits only where the caller asks it to. So a result keeps its operand's codes where that is exact
(`exact.py`), grows to wider integers where those hold it, and is otherwise a float.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .._base import settings
from .._base.checks import Shape
from .._formats import floats
from .._formats.format import Format
from .._formats.table import FLOAT32, FORMATS, INT32
from .._ir import expr as e
from .._ir import graph
from .._ir.operations import CLIP, Operation
from .._ir.view import View
from . import decisions, results
from .grid import Fit, Grid, usual
from .job import Formula, Job, float_type, plain
from .tensor import Tensor


def floating(operands: Iterable[Tensor | None]) -> Grid:
    """float32, except that a 16-bit float keeps its type beside numbers, ndarrays and narrower operands."""
    if (chosen := settings.get("result")) is not None and chosen.is_float:
        return Grid.unit(chosen)
    wide = {x.format for x in operands if x and not x.format.is_plain and x.format.bits > 8}
    return Grid.unit(storage if len(wide) == 1 and (storage := wide.pop()).is_float else FLOAT32)


def inexact(operands: Sequence[Tensor], blocks: Shape = ()) -> Grid | Fit:
    """For a result that no integers hold exactly. It is a float, unless `options(result=...)` asks for a fit."""
    if all(x.format.is_plain for x in operands):
        return Grid.unit(floats.plain(float_type(*operands)))
    if (chosen := settings.get("result")) is None or chosen.is_float:
        return floating(operands)
    return usual(chosen.inheriting(*[x.format for x in operands if not x.format.is_plain]), blocks)


def finished(
    job: Job, real: Formula, x: Tensor, target: results.Target | None, blocks: Shape = (), rule: str = "half_even"
) -> Tensor:
    """An inexact function of `x` alone, rounded onto the target if one is named."""
    result = results.quantize(job, real, target or inexact([x], blocks), rule)
    return result if target else results.shadowed(job, real, result)


def of_floats(job: Job, found: View, operands: Sequence[Tensor]) -> Tensor:
    """An inexact result of those operands, which has been computed in their float type."""
    target = inexact(operands)
    if isinstance(target, Grid) and target.storage.dtype == found.dtype:
        return Tensor(found, target)
    return results.shadowed(job, plain(found), results.quantize(job, plain(found), target))


def of_product(factors: Sequence[Tensor], bias: Tensor | None = None) -> Grid | None:
    """For a product that is floating whatever its scales are: an ndarray if a factor is one, or else a float QArray."""
    if any(x.format.is_plain for x in factors):
        return Grid.unit(floats.plain(float_type(*factors)))
    operands = [*factors, *[bias] * (bias is not None and not bias.format.is_plain)]
    return floating(operands) if any(x and x.format.is_float for x in operands) else None


def shared_layout(operands: Sequence[Tensor], shape: Shape) -> Shape | None:
    """The blocks on which all operands that have several scales agree, or None if they do not."""
    layouts = {x.broadcast_to(shape).grid.blocks for x in operands if x.grid.blocks} - {()}
    return None if len(layouts) > 1 else layouts.pop() if layouts else ()


def grown(operation: Operation, operands: Sequence[Tensor], shape: Shape) -> Grid | None:
    """For two integer arrays of 8 bits or fewer: int16 for their sum, difference or choice, int32 for their product."""
    is_product, is_sum = operation.formula is e.multiply, operation.formula in (e.add, e.subtract)
    if len(operands) != 2 or not (is_product or is_sum or (operation.picks and operation is not CLIP)):
        return None
    if not all(x.format.is_uniform and x.format.bits <= 8 and not x.format.has_intercept for x in operands):
        return None
    if settings.get("result") is not None or (blocks := shared_layout(operands, shape)) is None:
        return None
    a, b = (x.broadcast_to(shape).grid for x in operands)
    if not graph.can_decide(a.scale, b.scale) or (is_product and max(blocks, default=0) > 1):
        return None
    storage: Format = INT32 if is_product else FORMATS["int16"]
    if is_product:
        (scale,) = graph.on_host(decisions.product_scale, a.scale, b.scale)
    else:
        (scale,) = graph.on_host(decisions.sum_scale, a.scale, b.scale, _reach(a), _reach(b))
    falls = is_product and (a.storage.scale_may_be_negative or b.storage.scale_may_be_negative)
    storage = storage.inheriting(a.storage, b.storage).with_flags(has_signed_scale=falls)
    return scale and Grid(storage, scale, None, blocks)


def most_of_sums(factors: Sequence[Tensor], depth: int) -> int:
    """The largest size that the accumulators of a product can have, whatever the codes are."""
    return depth * math.prod(_reach(x.grid) for x in factors)


def _reach(grid: Grid) -> int:
    """The most steps that a code can lie from zero."""
    storage = grid.storage
    return storage.high - storage.low if grid.offset is not None else max(storage.high, -storage.low)
