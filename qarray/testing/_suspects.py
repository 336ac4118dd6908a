"""The usual mistakes in a kernel. Each is made on purpose, to see whether it gives the codes that failed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from .._array import QArray
from .._base.checks import Array
from .._formats.format import RULES, RUNTIME_NAMES
from .._formats.qtype import QType
from .._ops.founding import add, subtract
from .._ops.geometry import image_axes
from .._options import options
from . import _stages
from ._call import Call
from ._evidence import Example
from ._products import WIDTHS, Product
from ._stages import Suspect, Suspects

# A mistake may be in only one of a kernel's loops. So many wrong codes must fit it to suggest that, and to assert it.
_TO_SUGGEST, _TO_ASSERT = 4, 16


class Fit(NamedTuple):
    """Of a mistake, to an example. It `misses` if it does not give every wrong code, and spoils `spare` right ones."""

    misses: bool
    spare: int
    wrong: int
    suspect: Suspect


def causes(call: Call, actual: Array, expected: QArray, others: Sequence[Example] = ()) -> list[str]:
    """The mistakes that best explain this example and the same kernel's others; or what its differences have in common.

    The best explain the most failures, and of those, spoil the fewest codes that the kernel got right.
    """
    with options(device="numpy", variant=None), np.errstate(all="ignore"):
        fits = {kind: fit for kind, fit in _fits(Example(call, actual, expected)).items() if not fit.misses}
        trials = [(_fits(x, fits), not np.array_equal(x.actual, x.expected.codes)) for x in others if fits]
    failures = [found for found, has_failed in trials if has_failed]
    ranks, lines = {}, {}
    for kind, fit in fits.items():
        explained = [fit, *(found[kind] for found in failures if kind in found and not found[kind].misses)]
        spare, wrong = sum(x.spare for x in explained), sum(x.wrong for x in explained)
        if spare and wrong < _TO_SUGGEST:
            continue
        missed = len(failures) + 1 - len(explained)
        # A failure that it does not explain has another bug in it, so its right codes may be right by luck.
        passes = [found[kind] for found, has_failed in trials if not has_failed and kind in found]
        ranks[kind] = missed, spare + sum(x.spare for x in passes), fit.suspect.is_remote
        is_sure = missed < len(explained) and (not spare or wrong >= max(_TO_ASSERT, spare / 8))
        notes = ["in only some places"] * bool(spare)
        notes += [f"it explains {len(explained)} of {len(failures) + 1} failures"] * bool(missed)
        lines[kind] = "perhaps " * (not is_sure), fit.suspect.name, f" ({'; '.join(notes)})" * bool(notes)
    best = [lines[kind] for kind in ranks if ranks[kind] == min(ranks.values())]
    rules = ", ".join(name for _, name, _ in best if name.startswith("rounding="))
    found = [doubt + (rules if name.startswith("rounding=") else name) + note for doubt, name, note in best]
    return list(dict.fromkeys(found)) or patterns(actual, expected.codes, call, expected.qtype)


def _fits(example: Example, kinds: Container[str] | None = None) -> dict[str, Fit]:
    """Tries the mistakes of those kinds, or all. Of a kind's forms, it gives the one that fits best."""
    found: dict[str, Fit] = {}
    for actual, expected, suspect in _trials(*example):
        if (kind := suspect.kind or suspect.name) in (kinds or [kind]):
            with contextlib.suppress(ValueError, TypeError):  # it cannot be made with these operands
                codes, wrong = suspect.make(), actual != expected
                if codes.shape == actual.shape:
                    differs = codes != actual
                    fit = Fit(bool(differs[wrong].any()), int(differs[~wrong].sum()), int(wrong.sum()), suspect)
                    found[kind] = min(found.get(kind, fit), fit, key=lambda x: x[:2])
    return found


def _trials(call: Call, actual: Array, expected: QArray) -> Iterator[tuple[Array, Array, Suspect]]:
    codes = expected.codes
    for source in (_of_any, _of_channels, _of_windows, _stages.of_scaling, _stages.of_mean, _stages.of_softmax):
        with contextlib.suppress(ValueError, TypeError):  # none of its mistakes can be made
            yield from ((actual, codes, suspect) for suspect in source(call, expected))
    if product := Product.of(call, actual, codes):
        yield from ((product.actual, product.expected, suspect) for suspect in product.suspects())


def _changed(name: str, call: Call, **changes: Any) -> Suspect:
    return Suspect(name, lambda: call(**changes).codes)


def _of_any(call: Call, expected: QArray) -> Suspects:
    arguments = call._arguments
    for rounding in (*RUNTIME_NAMES, *RULES) if "rounding" in arguments else ():
        yield _changed(f"rounding={rounding!r}", call, rounding=rounding)
    for name in ("bias", "activation"):
        if arguments.get(name) is not None:
            yield _changed(f"no {name}", call, **{name: None})
    if isinstance(qtype := arguments.get("qtype"), QType) and qtype.axis is None and qtype.offset:
        for how, offset in (("left out", 0), ("with the wrong sign", -int(qtype.offset))):
            yield Suspect(f"a wrong offset: the result's, {how}", partial(_with_offset, call, expected, offset))
    for name, x in arguments.items():
        if isinstance(x, QArray) and x.qtype.axis is None and x.offset and not Product.takes(call):
            for how, offset in (("left out", 0), ("with the wrong sign", -int(x.offset))):
                yield Suspect(f"a wrong offset: that of {name}, {how}", partial(_operand_at, call, name, offset))
    if arguments.get("activation") == "relu" and expected.qtype.axis is None:
        yield Suspect("a wrong offset: ReLU at code 0", lambda: np.maximum(call(activation=None).codes, 0))
    if call.function in (add, subtract) and all(isinstance(x, QArray) for x in (call.a, call.b)):
        a, b = (QArray(x.codes, y.scale, x.offset) for x, y in ((call.a, call.b), (call.b, call.a)))
        yield _changed("the operands' multipliers swapped", call, a=a, b=b)
        for name, other in ("ab", "ba"):
            make = partial(_operand_at, call, name, arguments[other].offset)
            yield Suspect(f"a wrong offset: {name} has that of {other}", make)


def _of_channels(call: Call, expected: QArray) -> Suspects:
    """An output channel takes another's numbers."""
    if call.function not in (nn.linear, nn.conv2d) or not isinstance(call.w, QArray) or len(call.w) < 2:
        return
    w, bias, each = call.w, call.bias, np.arange(len(call.w))
    group = len(w) // getattr(call, "groups", 1)
    sources = {
        "the last odd channel uses its neighbour's": each - ((each + 1) % group == 0) * (group % 2) * (group > 1),
        "the last channel uses its neighbour's": np.minimum(each, len(w) - 2),
        "every second channel uses its neighbour's": each - each % group % 2,
        "every channel uses the first one's": each * 0,
        "every channel uses the previous one's": np.maximum(each - 1, 0),
        "every channel uses the next one's": np.minimum(each + 1, len(w) - 1),
    }
    fraction, power = np.frexp(w.scale.astype(np.float64) * getattr(call.x, "scale", 1) / expected.scale)
    is_coded = isinstance(bias, QArray) and bias.qtype.axis is not None

    def scaled(factor: Array) -> Array:
        """The sums and the bias keep their codes."""
        grid = QArray(w.codes, w.scale * factor, w.offset, axis=0, storage=w.qtype.storage)
        if is_coded:
            return np.asarray(call(w=grid, bias=QArray(bias.codes, call.x.scale * grid.scale, axis=0)).codes)
        return np.asarray(call(w=grid, bias=None if bias is None else np.asarray(bias, np.float64) * factor).codes)

    def with_bias(source: Array) -> Array:
        return np.asarray(call(bias=QArray(bias.codes[source], bias.scale, axis=bias.qtype.axis)).codes)

    for how, source in sources.items():
        kind = how.replace(" odd", "")
        if np.ndim(fraction) == 1 and np.size(fraction) == len(w):
            parts = fraction[source] / fraction, 2.0 ** (power[source] - power)
            for what, factor in zip(("multiplier", "shift", "multiplier and shift"), (*parts, parts[0] * parts[1])):
                yield Suspect(f"a wrong channel: {how} {what}", partial(scaled, factor), f"{kind} {what}")
        if isinstance(bias, QArray) and bias.shape == each.shape:
            yield Suspect(f"a wrong channel: {how} bias", partial(with_bias, source), f"{kind} bias")


def _operand_at(call: Call, name: str, offset: Any) -> Array:
    x = call._arguments[name]
    return np.asarray(call(**{name: QArray(x.codes, x.scale, offset)}).codes)


def _with_offset(call: Call, expected: QArray, offset: int) -> Array:
    storage = expected._tensor.format
    if storage.low <= offset <= storage.high:
        return np.asarray(call(qtype=QType(storage.name, expected.scale, offset)).codes)
    return np.clip(expected.codes.astype(np.int64) - expected.offset + offset, storage.low, storage.high)


def _of_windows(call: Call, expected: QArray) -> Suspects:
    if (window := call._window()) is None:
        return
    x, axes = call.x, image_axes(call.x.shape, call.layout)
    margins = [dict(zip(axes[1:3], window.padding)).get(axis, (0, 0)) for axis in range(4)]

    def cut(**changes: Any) -> Callable[[], Array]:
        """A smaller window has more places."""
        given = {"stride": window.stride, "padding": window.padding} | changes
        return lambda: call(**given).codes[tuple(map(slice, expected.shape))]

    def padded(mode: Any = "constant", **how: Any) -> Callable[[], Array]:
        return lambda: call(x=QArray(np.pad(x.codes, margins, mode, **how), x.scale, x.offset), padding=0).codes

    if call.function is nn.conv2d:
        yield _changed("a flipped kernel", call, w=call.w[..., ::-1, ::-1])
        yield Suspect("no dilation", cut(dilation=1))
    if call.function is nn.max_pool2d:
        yield Suspect("a wrong offset: the maximum starts from code 0", lambda: np.maximum(expected.codes, 0))
    if window.padding == ((0, 0), (0, 0)):
        return
    zeros = "code 0 in place of the offset" if call.function is nn.conv2d else "codes of 0, which count"
    yield Suspect(f"wrong padding: {zeros}", padded())
    yield Suspect("wrong padding: the edge repeated", padded("edge"))
    if call.function is not nn.conv2d:
        yield Suspect("wrong padding: real zeros, which count", padded(constant_values=x.offset))
    if call.function is nn.avg_pool2d:
        yield _changed("wrong padding: left out of the count", call, count_include_pad=False)
    yield _changed("wrong padding: its two sides swapped", call, padding=[pad[::-1] for pad in window.padding])
    yield _changed("wrong padding: all of it at the end", call, padding=[(0, sum(pad)) for pad in window.padding])


def patterns(actual: Array, expected: Array, call: Call | None = None, qtype: QType | None = None) -> list[str]:
    """Weaker evidence, which needs no operands."""
    wrong, gaps = actual != expected, np.unique(actual.astype(np.int64) - expected)
    gaps = gaps[gaps != 0]
    if qtype and wrong.sum() >= 3 and np.isin(expected[wrong], qtype._storage.ends).all():
        return ["perhaps overflow or a wrong clamp: only codes that should saturate differ"]
    if (window := call and call._window()) and call is not None:
        axes, inside = image_axes(call.x.shape, call.layout), []
        for axis, step, reach, (before, _) in zip(axes[1:3], window.stride, window.reach, window.padding):
            starts = np.arange(wrong.shape[axis]) * step - before
            inside.append((starts >= 0) & (starts + reach <= call.x.shape[axis]))
        within = wrong.transpose(axes)[:, np.outer(*inside)]
        if within.size >= 8 and not within.any() and abs(gaps).max(initial=0) > 1:
            return ["perhaps wrong padding: only windows that reach it differ"]
    if call is not None and call.function in (nn.linear, nn.conv2d) and wrong.sum() >= 4:
        axis = image_axes(call.x.shape, call.layout)[3] if call.function is nn.conv2d else -1
        if len(channels := np.unique(np.nonzero(wrong)[axis])) == 1 < wrong.shape[axis]:
            return [f"perhaps a wrong multiplier, shift or bias: only channel {channels[0]} differs"]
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
