"""The usual mistakes in a kernel. Each is made on purpose, to see whether it gives the codes that failed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import nn
from .._array import QArray
from .._base.checks import Array
from .._engine.windows import Window
from .._formats.format import RULES, RUNTIME_NAMES
from .._formats.qtype import QType
from .._ops.geometry import image_axes, window_on
from .._options import options
from ._call import Call
from ._products import WIDTHS, Product

Suspects = Iterator[tuple[str, Callable[[], Array]]]


def causes(call: Call, actual: Array, expected: QArray) -> list[str]:
    """The mistakes that give exactly the actual codes; or else what the differences have in common."""
    found = []
    with options(device="numpy", variant=None), np.errstate(all="ignore"):
        trials = [(actual, _of_any(call, expected))]
        if product := Product.of(call, actual, expected.codes):
            trials.append((product.actual, product.suspects()))
        for codes, suspects in trials:
            for name, make in suspects:
                with contextlib.suppress(ValueError, TypeError):  # it cannot be made with these operands
                    found += [name] * np.array_equal(make(), codes)
    rules = [name for name in found if name.startswith("rounding=")]
    found = [", ".join(rules) if name in rules else name for name in found]
    return list(dict.fromkeys(found)) or patterns(actual, expected.codes, call, expected.qtype)


def _of_any(call: Call, expected: QArray) -> Suspects:
    arguments = call._arguments
    for rounding in (*RUNTIME_NAMES, *RULES) if "rounding" in arguments else ():
        yield f"rounding={rounding!r}", lambda r=rounding: call(rounding=r).codes  # type: ignore[misc]
    for name in ("bias", "activation"):
        if arguments.get(name) is not None:
            yield f"no {name}", lambda key=name: call(**{key: None}).codes  # type: ignore[misc]
    if isinstance(qtype := arguments.get("qtype"), QType) and qtype.axis is None and qtype.offset:
        for how, offset in (("left out", 0), ("with the wrong sign", -int(qtype.offset))):
            yield f"a wrong offset: the result's, {how}", lambda z=offset: _with_offset(call, expected, z)  # type: ignore[misc]
    for name, x in arguments.items():
        if isinstance(x, QArray) and x.qtype.axis is None and x.offset and not Product.takes(call):
            for how, offset in (("left out", 0), ("with the wrong sign", -int(x.offset))):
                change = lambda x=x, z=offset, key=name: {key: QArray(x.codes, x.scale, z)}  # noqa: E731
                yield f"a wrong offset: that of {name}, {how}", lambda c=change: call(**c()).codes  # type: ignore[misc]
    if arguments.get("activation") == "relu" and expected.qtype.axis is None:
        yield "a wrong offset: ReLU at code 0", lambda: np.maximum(call(activation=None).codes, 0)
    if call.function is nn.conv2d:
        yield "a flipped kernel", lambda: call(w=call.w[..., ::-1, ::-1]).codes
    if (window := _window(call)) and window.padding != ((0, 0), (0, 0)):
        yield from _of_padding(call, window)


def _with_offset(call: Call, expected: QArray, offset: int) -> Array:
    storage = expected._tensor.format
    if storage.low <= offset <= storage.high:
        return np.asarray(call(qtype=QType(storage.name, expected.scale, offset)).codes)
    return np.clip(expected.codes.astype(np.int64) - expected.offset + offset, storage.low, storage.high)


def _window(call: Call) -> Window | None:
    if call.function not in (nn.conv2d, nn.max_pool2d, nn.avg_pool2d) or not isinstance(call.x, QArray):
        return None
    size = call.w.shape[2:] if call.function is nn.conv2d else call.kernel_size
    steps = size if call.stride is None else call.stride, call.padding, getattr(call, "dilation", 1)
    return window_on(call.x.shape, image_axes(call.x.shape, call.layout), size, *steps, ceil_mode=True)


def _of_padding(call: Call, window: Window) -> Suspects:
    x, axes = call.x, image_axes(call.x.shape, call.layout)
    margins = [dict(zip(axes[1:3], window.padding)).get(axis, (0, 0)) for axis in range(4)]

    def padded(mode: Any = "constant", **how: Any) -> Callable[[], Array]:
        return lambda: call(x=QArray(np.pad(x.codes, margins, mode, **how), x.scale, x.offset), padding=0).codes

    yield "wrong padding: code 0 in place of the offset", padded()
    yield "wrong padding: the edge repeated", padded("edge")
    if call.function is not nn.conv2d:
        yield "wrong padding: real zeros, which count", padded(constant_values=x.offset)
    if call.function is nn.avg_pool2d:
        yield "wrong padding: left out of the count", lambda: call(count_include_pad=False).codes
    for how, sides in (
        ("its two sides swapped", [pad[::-1] for pad in window.padding]),
        ("all of it at the end", [(0, sum(pad)) for pad in window.padding]),
    ):
        yield f"wrong padding: {how}", lambda sides=sides: call(padding=sides).codes  # type: ignore[misc]


def patterns(actual: Array, expected: Array, call: Call | None = None, qtype: QType | None = None) -> list[str]:
    """Weaker evidence, which needs no operands."""
    wrong, gaps = actual != expected, np.unique(actual.astype(np.int64) - expected)
    gaps = gaps[gaps != 0]
    if qtype and wrong.sum() >= 3 and np.isin(expected[wrong], qtype._storage.ends).all():
        return ["perhaps overflow or a wrong clamp: only codes that should saturate differ"]
    if (window := call and _window(call)) and call is not None:
        axes, inside = image_axes(call.x.shape, call.layout), []
        for axis, step, reach, (before, _) in zip(axes[1:3], window.stride, window.reach, window.padding):
            starts = np.arange(wrong.shape[axis]) * step - before
            inside.append((starts >= 0) & (starts + reach <= call.x.shape[axis]))
        within = wrong.transpose(axes)[:, np.outer(*inside)]
        if within.size >= 8 and not within.any() and abs(gaps).max(initial=0) > 1:
            return ["perhaps wrong padding: only windows that reach it differ"]
    for where, lines in (("row", wrong.reshape(-1, *wrong.shape[-1:] or [1])), ("array", wrong.reshape(1, -1))):
        length, first = lines.shape[1], int(lines.any(0).argmax())
        width = next((n for n in WIDTHS[::-1] if length - length % n == first), None)
        if width and first and lines[:, :first].size >= 8 and lines[:, first:].mean() > 0.5:
            return [
                f"perhaps a dropped tail: only the {where}'s last {length - first} differ, past a multiple of {width}"
            ]
    if len(gaps) == 1 and wrong.sum() >= max(8, math.ceil(0.9 * wrong.size)):
        return [f"perhaps a wrong offset: nearly every code is off by {gaps[0]}"]
    return []
