"""A product or convolution as rows of codes, so that mistakes can be made in its sums."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import nn
from .._array import QArray, operand
from .._base.checks import Array
from .._engine import epilogue
from .._engine.job import Job, plain
from .._ir.expr import F32, I32, I64
from .._ir.view import View
from .._ops.arguments import clamp_of, named
from .._ops.geometry import image_axes, window_on
from .._ops.matmul import Layer, epilogue_of, matmul
from ._call import Call
from ._stages import Suspect, Suspects

WIDTHS = (2, 4, 8, 16, 32, 64)
_MOST_ROWS = 512


class Product(NamedTuple):
    """Some of the rows: `a` is (groups, rows, taps, channels), and `b` is (groups, outputs, taps, channels)."""

    call: Call
    layer: Layer
    x: QArray
    w: QArray
    a: Array
    b: Array
    actual: Array  # (rows, groups * outputs)
    expected: Array

    @staticmethod
    def takes(call: Call) -> bool:
        return call.function in (nn.linear, nn.conv2d, matmul)

    @staticmethod
    def of(call: Call, actual: Array, expected: Array) -> Product | None:
        """For integer factors, with weights that are a matrix or filters."""
        if not Product.takes(call):
            return None
        x, w = (call.a, call.b) if call.function is matmul else (call.x, call.w)
        if not all(
            isinstance(q, QArray) and q._tensor.format.is_affine and q._tensor.format.bits <= 16 for q in (x, w)
        ):
            return None
        is_dense, w = call.function is not nn.conv2d, w.T if call.function is matmul else w
        if x.qtype.axis is not None or set(w._tensor.varying) - {0} or w.qtype.block_size or not (x.size and w.size):
            return None
        if w.ndim != (2 if is_dense else 4) or np.ndim(call.bias) > 1:
            return None
        axes = range(actual.ndim) if is_dense else image_axes(x.shape, call.layout)
        actual, expected = (codes.transpose(axes).reshape(-1, len(w)) for codes in (actual, expected))
        wrong = (actual != expected).any(1)
        rows = np.concatenate([np.flatnonzero(kind)[: _MOST_ROWS // 2] for kind in (wrong, ~wrong)])
        if is_dense:
            a, b = x.codes.reshape(1, -1, 1, w.shape[1])[:, rows], w.codes[None, :, None]
        else:
            a = _patches(call, rows).reshape(len(rows), -1, call.groups, w.shape[1]).transpose(2, 0, 1, 3)
            b = w.codes.transpose(0, 2, 3, 1).reshape(call.groups, len(w) // call.groups, -1, w.shape[1])
        layer = Layer("linear" if is_dense else "conv2d", 0, (len(w),))
        return Product(call, layer, x, w, a.astype(np.float64), b.astype(np.float64), actual[rows], expected[rows])

    def suspects(self) -> Suspects:
        x_offset, w_offset = (
            int(self.x.offset),
            np.broadcast_to(self.w.offset, len(self.w)).reshape(len(self.b), -1, 1, 1),
        )
        a, b = self.a - x_offset, self.b - w_offset
        right = _sums(a, b)

        def giving(name: str, sums: Array, kind: str = "") -> Suspect:
            """Sums that are right need no output stage."""
            return Suspect(name, lambda: self.expected if np.array_equal(sums, right) else self._finished(sums), kind)

        for how, sign in (("left out", 0), ("with the wrong sign", -1)):
            wrong_a, wrong_b = self.a - sign * x_offset, self.b - sign * w_offset
            yield giving(f"a wrong offset: the input's, {how}", _sums(wrong_a, b))
            yield giving(f"a wrong offset: the weights', {how}", _sums(a, wrong_b))
            if x_offset and w_offset.any():
                yield giving(f"a wrong offset: both factors', {how}", _sums(wrong_a, wrong_b))
        yield giving(
            "a wrong offset: the offsets' product, left out", right - _sums(a * 0 + x_offset, b * 0 + w_offset)
        )
        # Offsets may be taken out of each term, or out of the whole sum.
        factors = [(x, w) for x in (a, self.a)[: 1 + bool(x_offset)] for w in (b, self.b)[: 1 + int(w_offset.any())]]
        for order in _orders(*a.shape[2:]):
            length, what = order.shape[1], "terms" if len(order) == 1 else "channels"
            for width, count in {1: 1, **{n: length % n for n in WIDTHS}}.items():
                tail = np.isin(np.arange(order.size), order[:, length - count :]).reshape(a.shape[2:])
                name = f"a dropped tail: the last {count} of {length} {what}"
                for x, w in factors * bool(count):
                    yield giving(name, right - _sums(x * tail, w), f"what is left from {width}")
            if self.w.qtype.storage == "int8" and self.x._tensor.format.bits == 8:
                lost = _excess(self.a + 128 * self.x._tensor.format.signed, self.b, order)
                yield giving("saturating pairs: two products summed in 16 bits, as by pmaddubsw", right - lost)
        yield giving("sums kept in 16 bits", (right + 2**15) % 2**16 - 2**15)

    def _finished(self, sums: Array) -> Array:
        """The codes that the call's own output stage makes of those sums."""
        call = self.call
        bias = None if call.bias is None else operand("bias", call.bias)
        arguments = *clamp_of(call.activation), named(call.qtype), call.rounding
        factors = [self.x._tensor, self.w._tensor]
        how = epilogue_of(factors, None, sums.shape, bias, *arguments, layer=self.layer)
        view = View.of(sums, I32 if self.x._tensor.format.bits <= 8 and abs(sums).max() < 2**30 else I64)
        acc = plain(view).then(plain(view).expr.to(I64) if bias and not how.call else plain(view).expr)
        x_scale, w_scale = (View.of(np.reshape(q.scale, (1, -1)), F32) for q in (self.x, self.w))
        return epilogue.finish(Job.on("output_stage", [view]), acc, (), x_scale, w_scale, how).codes.read()


def _patches(call: Call, rows: Array) -> Array:
    """(rows, height, width, channels), of those places in the result."""
    x, axes = call.x, image_axes(call.x.shape, call.layout)
    window = window_on(x.shape, axes, call.w.shape[2:], call.stride, call.padding, call.dilation)
    images = x.codes.transpose(axes)
    image, *places = np.unravel_index(rows, (len(images), *window.positions(images.shape[1:3])))
    down, across = (
        place[:, None] * step + np.arange(size) * gap
        for place, step, size, gap in zip(places, window.stride, window.size, window.dilation)
    )
    padded = np.pad(images, ((0, 0), *window.padding, (0, 0)), constant_values=x.offset)
    return np.asarray(padded[image[:, None, None], down[:, :, None], across[:, None]])


def _sums(a: Array, b: Array) -> Array:
    found = a.reshape(*a.shape[:2], -1) @ b.reshape(*b.shape[:2], -1).swapaxes(1, 2)
    return np.asarray(found.swapaxes(0, 1).reshape(a.shape[1], -1), I64)


def _orders(taps: int, channels: int) -> list[Array]:
    """The runs in which a kernel may take the terms: channels first, taps first, or each tap's channels apart."""
    terms = np.arange(taps * channels).reshape(taps, channels)
    return [terms.reshape(1, -1), *[terms.T.reshape(1, -1), terms] * (min(taps, channels) > 1)]


def _excess(a: Array, b: Array, order: Array) -> Array:
    """What the sums lose when each pair of neighbouring products saturates."""
    a, b = (x.reshape(*x.shape[:2], -1) for x in (a, b))
    lost = np.zeros((a.shape[1], len(b) * b.shape[1]), I64)
    for pair in order[:, : order.shape[1] // 2 * 2].reshape(-1, 2):
        sums = _sums(a[..., pair], b[..., pair])
        lost += sums - sums.clip(-(2**15), 2**15 - 1)
    return lost
