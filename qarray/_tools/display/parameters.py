"""Scales by channel, and a QType, as HTML."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..._base.checks import Array
from ..._engine.grid import Grid
from ..._formats.qtype import QType, name_of, shown_traits
from .markup import Html, chart, note, output, section, table
from .reading import is_small, read_sparingly
from .text import counted, extent

_MOST_ROWS, _MOST_BARS, _EXTREMES = 16, 64, 5
_CORNER = 64


def scales_of(grid: Grid) -> Html:
    """Of a grid with several scales. Of over a million, only a corner is read."""
    shape = grid.scale.shape
    axis = max(range(len(shape)), key=lambda i: (shape[i] > 1, grid.blocks[i] == 1, -i))
    box = [range(n) for n in shape]
    if not is_small(grid.scale):
        along = max(range(len(shape)), key=lambda i: (i != axis, shape[i]))
        box = [range(min(n, _MOST_ROWS if i == axis else _CORNER if i == along else 1)) for i, n in enumerate(shape)]
    arrays = {name: read_sparingly(view.indexed(box)) for name, view in grid.parameters.items()}
    return _by_channel(arrays, axis, "channel" if grid.blocks[axis] == 1 else "block", shape)


def _by_channel(
    arrays: Mapping[str, Array], axis: int, noun: str, shape: tuple[int, ...], named: int | None = None
) -> Html:
    """The arrays are the whole of `shape`, or its first corner. `named` is the axis as the user knows it."""
    rows = {name: np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for name, x in arrays.items()}
    peaks, parts = abs(rows["scale"]).max(1), []
    count, seen = len(peaks), arrays["scale"].shape
    if seen != shape:
        parts.append(note(f"The scales have shape {shape}. These are from their first corner, of shape {seen}."))
    each = -(-count // _MOST_BARS)
    tops = np.maximum.reduceat(peaks, np.arange(0, count, each))
    spans = (extent(i, min(i + each, count) - 1) for i in range(0, count, each))
    titles = (f"{noun} {span}: {top:.5g}" for span, top in zip(spans, tops))
    is_single = each == 1 and rows["scale"].shape[1] == 1
    caption = f"{'the' if is_single else 'the largest'} scale of each {noun if each == 1 else counted(each, noun)}"
    parts.append(chart(tops.tolist(), titles, ("0", str(count - 1)), f"{caption}, at most {tops.max():.3g}"))
    chosen = np.arange(count)
    if count > _MOST_ROWS:
        chosen = np.argsort(-peaks, kind="stable")[np.r_[:_EXTREMES, -_EXTREMES:0]]
        parts.append(note(f"The {_EXTREMES} {noun}s with the largest scales, and the {_EXTREMES} with the smallest:"))
    cells = ([i, *(extent(x[i].min(), x[i].max()) for x in rows.values())] for i in chosen)
    parts.append(table([noun, *rows], cells, ">" * (len(rows) + 1)))
    return section(f"Scales by {noun}, along axis {axis if named is None else named}", *parts)


def qtype_table(qtype: QType) -> str:
    storage, axis, block = qtype._storage, qtype.axis, qtype.block_size
    rows = {"storage": f"{storage.name}, {counted(storage.bits, 'bit')} a code"}
    arrays: dict[str, Array] = {}
    if storage.is_float:
        rows["value"] = "stored as it is, with no scale"
    else:
        formula = "scale * (code - offset)" if storage.is_uniform else "scale * table[code]"
        rows["value"] = formula + " + intercept" * storage.has_intercept
        per_axis = f"each index of axis {axis}" if block is None else f"each block of {block} along axis {axis}"
        rows["one scale for"] = "the whole array" if axis is None else per_axis
        if qtype.scale is None:
            fit = "symmetric about 0" if qtype.symmetric else "widened to include 0"
            rows["scale"] = "fitted to the data's range" + f", {fit}" * qtype.include_zero
        else:
            names = ["scale", *["offset"] * storage.is_uniform, *["intercept"] * storage.has_intercept]
            arrays = {name: np.asarray(getattr(qtype, name)) for name in names}
            rows |= {name: extent(x.min(), x.max()) if x.size else "none" for name, x in arrays.items()}
        rows |= {name: text.strip("'") for name, text in shown_traits(storage, qtype._scales).items()}
        rows["writes"] = "elastic: the scale follows them" if qtype.elastic else "fixed: they saturate"
    parts = [table(["QType", name_of(qtype)], rows.items(), "<<")]
    if axis is not None and arrays and arrays["scale"].size > 1:
        shape = arrays["scale"].shape
        if block is None:
            parts.append(_by_channel(arrays, 0, "channel", shape, axis))
        else:
            along = max(range(len(shape)), key=lambda i: (shape[i] > 1, i != axis % len(shape), -i))
            parts.append(_by_channel(arrays, along, "block" if along == axis % len(shape) else "channel", shape))
    return output(*parts)
