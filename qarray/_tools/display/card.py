"""A QArray's HTML repr: what it is, its histograms, and sections that unfold."""

from __future__ import annotations

import math

import numpy as np

from ... import _devices
from ..._engine.grid import Grid
from ..._engine.tensor import Tensor
from ..._formats import scales
from ..._formats.qtype import shown_traits
from ..._ir.expr import F32
from ..._ir.view import View
from .histograms import histograms
from .markup import RULE, output, tag
from .parameters import scales_of
from .reading import Part, sample, sample_of
from .slices import sections
from .text import counted, extent, in_bytes


def card(tensor: Tensor, is_elastic: bool) -> str:
    codes, grid = tensor.codes, tensor.grid
    device = _devices.device_of(codes)
    part = sample_of(tensor) if codes.size else None
    facts = {}
    if not grid.storage.is_float:
        facts["grid"] = f"{granularity(tensor)}, {'elastic' if is_elastic else 'fixed'}"
        facts["scale"] = _extent(grid.scale) + f", as {scales.NAMES[grid.scale.dtype]}" * (grid.scale.dtype != F32)
        if grid.storage.is_uniform:
            facts["offset"] = "0" if grid.offset is None else _extent(grid.offset)
    if grid.storage.table:
        facts["table"] = shown_traits(grid.storage, F32)["table"]
    if grid.intercept:
        facts["intercept"] = _extent(grid.intercept)
    facts |= _ranges(tensor, part, is_elastic) if part else {}
    facts["bytes"] = _bytes(codes.nbytes + grid.nbytes, codes.size * 4)
    facts["device"] = str(device) if device.kind == "numpy" else f"{device} ({device.name})"
    label, text = "float:left;opacity:0.75", "display:block;margin-left:72px"
    lines = (tag("div", tag("span", f"{k} ", style=label), tag("span", v, style=text)) for k, v in facts.items())
    parts = [
        tag("div", tag("b", f"QArray {grid.storage.name}"), f", shape {codes.shape}", style="margin-bottom:4px"),
        tag("div", *lines, style="display:inline-block;vertical-align:top;margin:0 28px 6px 0;max-width:400px"),
    ]
    if part:
        charts = tag("div", *histograms(part, codes.size, bool(grid.blocks)), style="display:inline-block")
        parts += [charts, *sections(tensor), *([scales_of(grid)] if grid.blocks else [])]
    return output(tag("div", *parts, style=f"max-width:1000px;padding:8px 12px 4px;border:{RULE};border-radius:6px"))


def traits(grid: Grid) -> list[str]:
    return [f"{name}={value}" for name, value in shown_traits(grid.storage, grid.scale.dtype).items()]


def granularity(tensor: Tensor) -> str:
    blocks = dict(enumerate(tensor.grid.blocks))
    cut = [f"{block} along axis {axis}" for axis, block in blocks.items() if block > 1]
    single = [str(axis) for axis, block in blocks.items() if block == 1]
    if not cut and not single:
        return "per tensor"
    kind = f"blocks of {' by '.join(cut)}" if cut else f"per index of ax{'ie'[len(single) > 1]}s {', '.join(single)}"
    return f"{kind}, {counted(tensor.grid.scale.size, 'scale')}"


def _ranges(tensor: Tensor, part: Part, is_elastic: bool) -> dict[str, str]:
    """In real units."""
    values, storage, seen = part.values(), tensor.format, part.codes.size
    real, where = values[np.isfinite(values)], " in a sample" * (seen < tensor.codes.size)
    facts = {"values": f"{extent(real.min(), real.max())}{where}" if real.size else f"none finite{where}"}
    if storage.missing is not None:
        count = np.count_nonzero(part.codes == storage.missing)
        facts["missing"] = f"{count:,} of {seen:,} codes are {storage.missing}{where}"
    if storage.is_float:
        return facts
    # Codes cannot tell whether a value was clipped. A zero at an end, as from a ReLU, is no sign of it. Nor are the
    # extremes that a fit puts there, one for each scale. Many more at an end than on the code next to it are one.
    low, high = part.limits()
    places, (first, last) = storage.place_of(part.codes), storage.place_of(np.array(storage.ends))
    counts = [np.count_nonzero((places == end) & (values != 0)) for end in (first, last)]
    fitted = math.ceil(tensor.grid.scale.size * seen / tensor.codes.size)
    beside = (np.count_nonzero(places == place) for place in (first + 1, last - 1))
    is_piled = int(last - first) > 3 and any(n - fitted > 2 * m for n, m in zip(counts, beside))
    facts["limits"] = extent(low.min(), high.max()) + where
    if total := sum(map(int, counts)):
        facts["at limits"] = f"{total:,} of {counted(seen, 'code')}{where}"
        facts["at limits"] += ", not counting zeros" * (not (low.all() and high.all()))
        facts["at limits"] += "; values may have been clipped" * (is_piled and not is_elastic)
    return facts


def _extent(parameter: View) -> str:
    seen = sample(parameter)
    if not seen.size:
        return "none"
    return extent(seen.min(), seen.max()) + " in a sample" * (seen.size < parameter.size)


def _bytes(stored: int, as_floats: int) -> str:
    if stored == as_floats:
        return f"{in_bytes(stored)}, the same as float32"
    if stored > as_floats:
        return f"{in_bytes(stored)}, {in_bytes(stored - as_floats)} more than float32"
    return f"{in_bytes(stored)}, saving {in_bytes(as_floats - stored)} ({1 - stored / as_floats:.0%}) on float32"
