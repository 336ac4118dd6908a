"""Rounding with error feedback (GPTQ; Frantar and others, 2022), on the host.

The weights of one input are rounded at a time, those of the largest inputs first. What each loses is made up, as far
as least squares on the calibration inputs can, by the weights that are still to be rounded. The grid is fixed first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import checks, notices
from .._base.checks import Array, Shape
from .._formats.format import decode, encode
from .._ir import expr as e
from .._ir.evaluation import evaluate
from .._ir.expr import F32
from .grid import Grid

# This share of the mean of the diagonal is added to it, so that few or dependent inputs still determine the weights.
_DAMPING = 0.01
_BATCH, _ROWS = 64, 4096


def second_moments(inputs: Any, full: bool) -> Array:
    """The sum of `outer(x, x)` over the inputs' rows, or its diagonal, scaled to a mean of 1 there and damped."""
    total = None
    has_batches = isinstance(inputs, (list, tuple)) and all(getattr(x, "ndim", 0) > 1 for x in inputs)
    for batch in inputs if has_batches or isinstance(inputs, Iterator) else [inputs]:
        x = checks.real_array("inputs", batch)
        if not x.ndim or (total is not None and x.shape[-1] != len(total)):
            raise ValueError(f"inputs must have one length along their last axis; got a batch of shape {x.shape}")
        total = np.zeros(x.shape[-1:] * (1 + full)) if total is None else total
        rows = x.reshape(-1, x.shape[-1]) if x.size else x.reshape(0, x.shape[-1])
        for start in range(0, len(rows), _ROWS):
            if not np.isfinite(part := rows[start : start + _ROWS].astype(np.float64)).all():
                raise ValueError("inputs must be finite; they hold NaN or an infinity")
            total += part.T @ part if full else np.square(part).sum(0)
    if total is None or (total.size and not total.any()):
        raise ValueError("inputs must hold some value other than zero")
    return damped(total)


def damped(total: Array) -> Array:
    """Changes those sums in place."""
    diagonal = np.einsum("ii->i", total) if total.ndim == 2 else total
    total /= diagonal.mean() if total.size else 1
    diagonal += _DAMPING
    return total


def summed_axis(shape: Shape, blocks: Shape, width: int, given: Any) -> int:
    """The axis of the weights that meets the inputs' last."""
    if len(shape) != 2:
        raise ValueError(f"with inputs, x must be a matrix of weights; got shape {shape}")
    axes = [axis for axis in ((0, 1) if given is None else [checks.axis_of(given, 2)]) if shape[axis] == width]
    if not axes:
        where = "neither axis" if given is None else f"not axis {given}"
        raise ValueError(f"inputs have {width} features, which is {where} of x, of shape {shape}")
    return min(axes, key=lambda axis: bool(blocks) and blocks[axis] == 1)


def rounded(weights: Array, grid: Grid, axis: int, moments: Array, rule: str) -> Array:
    """The codes, on that grid."""
    weights, grid = (weights.T, grid.transposed((1, 0))) if axis else (weights, grid)
    order = np.argsort(-np.diagonal(moments), kind="stable")
    # With `moments = upper @ upper.T`, the columns of `upper` say how much each earlier error bears on an input.
    upper = np.linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / np.diagonal(upper)).T, F32)

    form, (down, across) = grid.form("out"), grid.blocks or (0, 0)
    code = encode(e.variable("x", F32), form, rule)
    exprs = (code, *e.substituted((decode(form),), {form.codes: code}))
    parameters = {f"out_{name}": np.atleast_2d(view.read()) for name, view in grid.parameters.items()}
    columns = np.arange(weights.shape[1]) // across if across > 1 else slice(None)
    codes, errors = np.empty(weights.shape, grid.storage.unpacked), np.empty(weights.shape, F32)
    with notices.progress("Rounding with error feedback", len(order)) as advance, np.errstate(all="ignore"):
        for first in range(0, len(order), _BATCH):
            rows = order[first : first + _BATCH]
            moved = weights[rows] + shares[first : first + _BATCH, :first] @ errors[:first]
            for i, row in enumerate(rows, first):
                known = {name: x[row // down if down else 0, columns] for name, x in parameters.items()}
                wanted = moved[i - first] + shares[i, first:i] @ errors[first:i]
                codes[row], value = evaluate(exprs, known | {"x": wanted})
                errors[i] = np.nan_to_num(weights[row] - value, posinf=0, neginf=0)
            advance(len(rows))
    return codes.T if axis else codes
