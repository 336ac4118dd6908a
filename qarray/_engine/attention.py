"""Scaled dot-product attention: its shapes, and its primitive."""

from __future__ import annotations

import math

import numpy as np

from .._base import checks, settings
from .._base.checks import Shape
from .._formats.format import encode
from .._formats.table import FLOAT32
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import BOOL, F32, I64
from .._ir.primitives import Attention, Elementwise, Term
from .._ir.view import View
from . import results
from .grid import Fit, Grid
from .job import Formula, Job, values
from .tensor import Tensor

MOST_FEATURES = 1024


def result_shape(query: Shape, key: Shape, value: Shape, mask: Shape | None, groups: bool) -> Shape:
    shapes = f"query of shape {query}, key of shape {key} and value of shape {value}"
    if min(map(len, (query, key, value))) < 2 + groups:
        raise ValueError(f"attention needs {'heads, ' * groups}positions and features on the last axes; got {shapes}")
    if query[-1] != key[-1] or key[-2] != value[-2]:
        raise ValueError(f"query and key must have the same features, and key and value the same length; got {shapes}")
    if not 0 < query[-1] <= MOST_FEATURES or value[-1] > MOST_FEATURES or key[-2] >= 2**30:
        raise ValueError(f"attention takes 1 to {MOST_FEATURES} features in a head, and under 2**30 keys; got {shapes}")
    if groups and (key[-3] != value[-3] or not key[-3] or query[-3] % key[-3]):
        raise ValueError(f"key and value must have as many heads, and those must divide the query's; got {shapes}")
    try:
        batch = np.broadcast_shapes(query[:-2], *(x[: -2 - groups] + (1,) * groups for x in (key, value)))
    except ValueError:
        hint = "" if groups else "; for heads that share keys, pass enable_gqa=True"
        raise ValueError(f"the batch axes of {shapes} differ{hint}") from None
    if mask is not None:
        checks.broadcasts_to("attn_mask", mask, "the scores", (*batch, query[-2], key[-2]))
    return (*batch, query[-2], value[-1])


def attend(
    job: Job,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    shape: Shape,
    scale: View,
    causal: str | None,
    target: Grid | Fit,
    length: View | None = None,
) -> Tensor:
    """The result has `shape`. `length` says how many of the keys count, by default all."""
    if isinstance(target, Fit):
        real = attend(job, operands, mask, shape, scale, causal, Grid.unit(FLOAT32), length)
        return results.quantize(job.part("quantize"), values(real), target)
    # Heads lie side by side for each position, as the product that usually follows takes them.
    ndim = len(shape)
    order = (*range(ndim - 3), ndim - 2, ndim - 3, ndim - 1) if ndim > 2 else None
    out, (query, key, value) = results.destination(job, target, shape, order), operands
    count = key.shape[-2]
    if 0 in shape or count == 0:
        return results.filled(job, out)
    shared = max(x.shape[-3] if len(x.shape) > 2 else 1 for x in (key, value))
    batch, heads = (*shape[:-3], shared), shape[-3] // shared if ndim > 2 else 1

    def by_group(view: View, columns: int) -> View:
        """From the result's axes to the primitive's."""
        view = job.part("spread").copy(view) if view.blocks and max(view.blocks[:-2], default=1) > 1 else view
        whole = view.broadcast_to((*shape[:-1], columns))
        grouped = whole._replace(blocks=None).reshape((*batch, heads, shape[-2], columns))
        return grouped._replace(blocks=whole.blocks and (1,) * (len(batch) + 1) + whole.blocks[-2:]).distinct()

    def of_rows(x: Formula, columns: int) -> Term:
        inputs = {name: by_group(view, columns) for name, view in x.inputs.items()}
        return Term(inputs, x.expr.to(F32), (*batch, heads, shape[-2], columns))

    def of_keys(x: Formula) -> Term:
        return Term(dict(x.inputs), x.expr.to(F32), (*batch, *x.shape[-2:]))

    bias = None if mask is None else values(mask, "mask")
    if bias is not None and bias.expr.dtype == BOOL:
        bias = bias.then(e.select(bias.expr, e.constant(0, F32), -math.inf))
    grid = {name: job.copy(view) if view.blocks else view for name, view in target.inputs("out", shape).items()}
    codes = encode(e.variable("acc", F32), target.form("out"), "half_even")
    outputs = (out.codes.reshape((*batch, heads, *shape[-2:])),)
    primitive = Attention(
        of_rows(values(query, "q"), query.shape[-1]),
        of_keys(values(key, "k")),
        of_keys(values(value, "v")),
        bias and of_rows(bias, count),
        scale,
        length or View.of(count, I64),
        causal,
        settings.get("precision") == "half",
        Elementwise((codes,), outputs, {name: by_group(view, shape[-1]) for name, view in grid.items()}),
    )
    graph.add(job.backend, job.op, primitive)
    return out
