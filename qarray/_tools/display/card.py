"""A QArray's HTML repr: what it is, a histogram of its codes, and its values."""

from __future__ import annotations

import sys

import numpy as np

from ... import _devices
from ..._base.checks import Array
from ..._engine.grid import Grid
from ..._engine.tensor import Tensor
from ..._formats import scales
from ..._formats.format import Format
from ..._formats.qtype import shown_traits
from ..._ir.expr import F32
from ..._ir.view import View
from .markup import Html, bar, note, output, tag
from .reading import Part, points_of, sample, sample_of

_BINS, _WIDTH, _HEIGHT = 32, 256, 56
_MOST_VALUES, _EDGE = 100, 3
_RULE = "1px solid rgba(128,128,128,0.45)"


def card(tensor: Tensor, is_elastic: bool) -> str:
    codes, grid = tensor.codes, tensor.grid
    device = _devices.device_of(codes)
    part = sample_of(tensor) if codes.size else None
    offset = "0" if grid.offset is None else _extent(grid.offset)
    facts = {
        **(
            {
                "grid": granularity(tensor) + ", elastic" * is_elastic,
                "scale": _extent(grid.scale) + f", as {scales.NAMES[grid.scale.dtype]}" * (grid.scale.dtype != F32),
                **({"offset": offset} if grid.storage.is_uniform else {}),
            }
            if not grid.storage.is_float
            else {}
        ),
        **({"table": shown_traits(grid.storage, F32)["table"]} if grid.storage.table else {}),
        **({"intercept": _extent(grid.intercept)} if grid.intercept else {}),
        **(_ranges(tensor, part) if part else {}),
        "bytes": _bytes(codes.nbytes + grid.nbytes, codes.size * 4),
        "device": device if device.kind == "numpy" else f"{device} ({device.name})",
    }
    label = "display:inline-block;width:64px;opacity:0.75"
    lines = (tag("div", tag("span", f"{name} ", style=label), fact) for name, fact in facts.items())
    parts = [
        tag("div", tag("b", f"QArray {grid.storage.name}"), f", shape {codes.shape}", style="margin-bottom:4px"),
        tag("div", *lines, style="display:inline-block;vertical-align:top;margin-right:28px;max-width:460px"),
    ]
    if part:
        parts += [_histogram(part.codes.reshape(-1), codes.size, grid.storage), _values(tensor)]
    frame = f"display:inline-block;max-width:95%;padding:8px 12px;border:{_RULE};border-radius:6px"
    return output(tag("div", *parts, style=frame))


def traits(grid: Grid) -> list[str]:
    return [f"{name}={value}" for name, value in shown_traits(grid.storage, grid.scale.dtype).items()]


def granularity(tensor: Tensor) -> str:
    blocks = dict(enumerate(tensor.grid.blocks))
    cut = [f"{block} along axis {axis}" for axis, block in blocks.items() if block > 1]
    single = [str(axis) for axis, block in blocks.items() if block == 1]
    if not cut and not single:
        return "per tensor"
    count = tensor.grid.scale.size
    kind = f"blocks of {' by '.join(cut)}" if cut else f"per index of ax{'ie'[len(single) > 1]}s {', '.join(single)}"
    return f"{kind}, {count:,} scale{'s' * (count != 1)}"


def _ranges(tensor: Tensor, part: Part) -> dict[str, str]:
    """In real units."""
    real, storage = part.values(), tensor.format
    real, where = real[np.isfinite(real)], " in a sample" * (part.codes.size < tensor.codes.size)
    facts = {"values": f"{real.min():.5g} to {real.max():.5g}{where}" if real.size else f"none finite{where}"}
    if storage.missing is not None:
        count = np.count_nonzero(part.codes == storage.missing)
        facts["missing"] = f"{count:,} of {part.codes.size:,} codes are {storage.missing}{where}"
    if not storage.is_float:
        (low, high), count = part.limits(), np.count_nonzero(np.isin(part.codes, storage.ends))
        facts["limits"] = (
            f"{low.min():.5g} to {high.max():.5g}; {count:,} of {part.codes.size:,} codes saturated{where}"
        )
    return facts


def _extent(parameter: View) -> str:
    seen = sample(parameter)
    if not seen.size:
        return "none"
    low, high = (f"{end:.5g}" if seen.dtype.kind == "f" else str(end) for end in (seen.min(), seen.max()))
    text = low if low == high else f"{low} to {high}"
    return text if seen.size == parameter.size else f"{text} in a sample"


def _bytes(stored: int, as_floats: int) -> str:
    if stored == as_floats:
        return f"{_size(stored)}, the same as float32"
    if stored > as_floats:
        return f"{_size(stored)}, {_size(stored - as_floats)} more than float32"
    return f"{_size(stored)}, saving {_size(as_floats - stored)} ({1 - stored / as_floats:.0%}) on float32"


def _size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def _histogram(codes: Array, size: int, storage: Format) -> Html:
    """Codes go over the storage's whole range, to show how much of it is used. Sums and floats never fill theirs."""
    low: float
    high: float
    seen = codes.size
    codes = codes if storage.missing is None or (codes == storage.missing).all() else codes[codes != storage.missing]
    if not (storage.is_float or storage.is_uniform):
        real = storage.values(codes, np.ones((), F32), np.zeros(()))
        places, levels = storage.place_of(codes[np.isfinite(real)]).astype(np.int64), storage.levels  # type: ignore[attr-defined]
        each = -(-len(levels) // _BINS)
        counts = np.bincount(places // each, minlength=-(-len(levels) // each))
        spans = [f"{'from ' * (each > 1)}{level:.4g} times the scale" for level in levels[::each]]
        low, high = (float(f"{end:.4g}") for end in levels[[0, -1]])
    elif not storage.is_float:
        low, high = (int(codes.min()), int(codes.max())) if storage.holds_sums else (storage.low, storage.high)
        each = -(-(high - low + 1) // _BINS)
        counts = np.bincount((codes.astype(np.int64) - low) // each, minlength=(high - low) // each + 1)
        firsts = range(low, high + 1, each)
        spans = [
            f"code {first}" if each == 1 else f"codes {first} to {min(first + each - 1, high)}" for first in firsts
        ]
    else:
        real = storage.values(codes, np.ones(()), np.zeros(()))
        real = real[np.isfinite(real)].astype(float)
        low, high = (real.min(), real.max()) if real.size else (0, 0)
        counts = np.bincount(((real - low) / ((high - low) or 1) * (_BINS - 1e-6)).astype(int), minlength=1)
        spans = [f"values from {low + i * (high - low) / _BINS:.4g}" for i in range(len(counts))]
        low, high = float(f"{low:.4g}"), float(f"{high:.4g}")
    width = min(_WIDTH // len(counts), _WIDTH // 8)
    bars = [
        bar(width, max(_HEIGHT * count / counts.max(), 1) if count else 0, title=f"{span}: {count:,}")
        for span, count in zip(spans, counts)
    ]
    ends = tag("span", low), tag("span", high if high > low else "", style="float:right")
    caption = (f"a sample of {seen:,} codes" if seen < size else f"all {size:,} codes") + ", less the missing" * (
        codes.size < seen
    )
    return tag(
        "div",
        tag("div", *bars, style=f"font-size:0;line-height:0;white-space:nowrap;border-bottom:{_RULE}"),
        tag("div", *ends, style="font-size:11px;opacity:0.75"),
        note("one code" if size == 1 else caption),
        style="display:inline-block;vertical-align:top;margin-top:2px",
    )


def _values(tensor: Tensor) -> Html:
    """All of a small array, or else the corners of its first matrix."""
    shape, whole = tensor.shape, tensor.codes.size <= _MOST_VALUES
    fixed = 0 if whole else max(len(shape) - 2, 0)
    lines = [np.arange(n) if whole or n <= 2 * _EDGE else np.r_[: _EDGE + 1, n - _EDGE : n] for n in shape[fixed:]]
    values = points_of(tensor, [*np.zeros(fixed, np.int64), *np.ix_(*lines)]).values()
    text = np.array2string(values, max_line_width=100, threshold=sys.maxsize if whole else 0, edgeitems=_EDGE)
    return tag(
        "div",
        note(f"values at [{', '.join('0' * fixed)}]") if fixed else "",
        tag("pre", text, style="margin:0;padding:0;font-family:monospace;font-size:12px;white-space:pre"),
        style=f"margin-top:6px;padding-top:6px;border-top:{_RULE};max-height:220px;overflow:auto",
    )
