"""The work of the self-test: a few ragged, dense random cases for each family of kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import nn
from ..._array import QArray
from ..._compile import compile
from ..._compile.fuse import fuse
from ..._formats.qtype import QType
from ..._formats.table import FORMATS
from ..._ops.creation import quantize
from ..._ops.founding import add, divide
from ..._ops.matmul import matmul
from ...nn._ranking import matmul_topk

Generator = np.random.Generator
_GRID = QType("uint8", 0.11, 127)


class Case(NamedTuple):
    """`tolerance` is a share of the largest result. With none, a device must give the reference's very bits."""

    name: str
    call: Callable[[], Any]
    tolerance: float = 0


Family = Callable[[Generator], Iterator[Case]]


def _random(rng: Generator, storage: str, shape: tuple[int, ...], axis: int | None = None, block: int = 0) -> QArray:
    kind = FORMATS[storage]
    layout: tuple[int, ...] = () if axis is None else (shape[axis],)
    if block:
        layout = tuple(-(-n // block) if i == axis else n for i, n in enumerate(shape))
    codes = rng.integers(kind.low, kind.high, shape, kind.unpacked, endpoint=True)
    offset = 0 if kind.signed else rng.integers(kind.low, kind.high, layout)
    scale = rng.uniform(4, 16, layout) / (kind.high - kind.low)
    return QArray(codes, scale, offset, axis=axis, block_size=block or None, storage=storage)


def _conversions(rng: Generator) -> Iterator[Case]:
    x, wide = rng.normal(size=(67, 531)).astype(np.float32), _random(rng, "int32", (67, 531))
    yield Case("fitting uint8", lambda: quantize(x, "uint8"))
    yield Case("int16 per column, and back", lambda: quantize(x, "int16", axis=1).dequantize())
    yield Case("the fixed-point output stage", lambda: wide.requantize(_GRID, rounding="gemmlowp"))


def _nibbles(rng: Generator) -> Iterator[Case]:
    x, q = rng.normal(size=(35, 160)).astype(np.float32), _random(rng, "uint4", (37, 53))
    yield Case("blocks of 32", lambda: quantize(x, "int4", axis=1, block_size=32))

    def written() -> QArray:
        copy = q.copy()
        copy[1:, 3::2] = x[0, :25]
        return copy

    yield Case("writing into shared bytes", written)


def _formats(rng: Generator) -> Iterator[Case]:
    x, rows = rng.normal(size=(35, 192)).astype(np.float32), rng.normal(size=(2, 192)).astype(np.float32)
    for scheme in ("q5_1", "mxfp4", "mxfp8"):
        yield Case(scheme, functools.partial(quantize, x, scheme))
    yield Case("a product with q5_0", lambda: matmul(rows, quantize(x, "q5_0").T), 1e-5)


def _elementwise(rng: Generator) -> Iterator[Case]:
    a, b = _random(rng, "uint8", (131, 203)), _random(rng, "int8", (203, 131), 0)
    yield Case("adding onto a grid", lambda: add(a, b.T[::-1], qtype=_GRID))
    yield Case("a fitted, fused chain", lambda: fuse(lambda x: np.where(x > 1, x * x, 3 - x))(a))
    yield Case("a gather", lambda: a[np.arange(131) * 7 % 131])


def _division(rng: Generator) -> Iterator[Case]:
    q, floats = _random(rng, "int16", (40009,)), rng.integers(1 << 23, 0x7F000000, 40009, np.int32).view(np.float32)
    yield Case("quotients", lambda: divide(q, floats))
    yield Case("square roots", lambda: fuse(lambda q, x: np.sqrt(np.maximum(q, x)))(q, floats))


def _functions(rng: Generator) -> Iterator[Case]:
    q, x = _random(rng, "int16", (40009,)), rng.uniform(0.5, 3, 40009).astype(np.float32)
    yield Case("tanh, exp and log", lambda: fuse(lambda q, x: np.tanh(q) + np.exp(x) * np.log(x))(q, x), 2e-6)
    yield Case("floor_divide", lambda: q // x)


def _float64(rng: Generator) -> Iterator[Case]:
    q, x = _random(rng, "int8", (97, 83)), rng.normal(size=(97, 83))
    yield Case("elementwise", lambda: fuse(lambda q, x: np.sqrt(abs(x)) / (q + 99))(q, x))
    yield Case("a product", lambda: x @ q.T, 1e-12)


def _float_storages(rng: Generator) -> Iterator[Case]:
    x = rng.normal(size=(67, 531)).astype(np.float32)
    yield Case("float16 and bfloat16", lambda: quantize(np.square(quantize(x, "float16")), "bfloat16").dequantize())


def _reductions(rng: Generator) -> Iterator[Case]:
    q = _random(rng, "int8", (301, 1003))
    for axis in (None, 0, 1):
        yield Case(f"sum over {axis}", functools.partial(q.sum, axis))
    yield Case("argmax", lambda: q.argmax(1))
    yield Case("std", lambda: q.std(0), 1e-5)


def _sorting(rng: Generator) -> Iterator[Case]:
    for shape in ((301, 37), (53, 1201), (2, 70001)):
        yield Case(f"rows of {shape[1]}", functools.partial(np.sort, _random(rng, "int8", shape)))
    queries, index = _random(rng, "int8", (7, 33)), _random(rng, "int8", (33, 9001))
    yield Case("the best of a product", lambda: matmul_topk(queries, index, 11).indices)


def _layers(rng: Generator) -> Iterator[Case]:
    x, images = rng.normal(size=(53, 211)).astype(np.float32), _random(rng, "uint8", (2, 19, 13, 11))
    yield Case("softmax", lambda: nn.softmax(x), 1e-5)
    yield Case("layer_norm", lambda: nn.layer_norm(x, 211), 1e-5)
    yield Case("gelu", lambda: nn.gelu(x), 2e-6)
    yield Case("max_pool2d", lambda: nn.max_pool2d(images, 3, 2, 1))


def _float_products(rng: Generator) -> Iterator[Case]:
    for rows, w in (
        (17, _random(rng, "int8", (301, 131), 1)),
        (3, _random(rng, "uint8", (576, 224), 1)),
        (2, _random(rng, "int16", (301, 131))),
        (1, _random(rng, "int4", (131, 576), 1, 32).T),
    ):
        x = rng.normal(size=(rows, w.shape[0])).astype(np.float32)
        yield Case(f"{rows} rows by {w.qtype.storage}", functools.partial(matmul, x, w), 1e-5)
    codes, blocks = _random(rng, "int8", (19, 576), 0), _random(rng, "int4", (576, 131), 0, 32)
    yield Case("int8 by blocks", lambda: matmul(codes, blocks).dequantize(), 1e-5)


def _attention(rng: Generator) -> Iterator[Case]:
    keys = _random(rng, "int8", (1, 301, 40), 1)
    for rows in (1, 37):
        query = rng.normal(size=(4, rows, 40)).astype(np.float32) / 4
        attend = functools.partial(nn.scaled_dot_product_attention, is_causal="lower_right", enable_gqa=True)
        yield Case(f"{rows} queries", functools.partial(attend, query, keys, keys), 1e-5)


def _compiled(rng: Generator) -> Iterator[Case]:
    def step(x: Any, cache: Any, position: Any) -> Any:
        cache[position] = np.maximum(x[position], 0) * 2
        return cache[: position + 1] - cache[: position + 1].max(1, keepdims=True)

    x = _random(rng, "int8", (41, 67))
    yield Case("a write at a position", lambda: compile(step)(x, np.ones((41, 67), np.float32), np.int64(35)))


def _depthwise(rng: Generator) -> Iterator[Case]:
    x, w = _random(rng, "uint8", (2, 37, 13, 11)), _random(rng, "int8", (37, 1, 3, 3), 0)
    yield Case("3 x 3", lambda: nn.conv2d(x, w, padding=1, groups=37, qtype=_GRID))


def products(rng: Generator) -> Iterator[Case]:
    """For each variant."""
    for left, right, m, k, n in (
        ("uint8", "int8", 131, 2100, 83),
        ("uint8", "uint8", 7, 301, 277),
        ("int8", "int8", 59, 64, 301),
    ):
        a, b = _random(rng, left, (m, k)), _random(rng, right, (k, n))
        yield Case(f"{left} by {right}, {m} x {k} x {n}", functools.partial(matmul, a, b))
    x, w = _random(rng, "uint8", (2, 32, 13, 11)), _random(rng, "int8", (37, 32, 3, 3), 0)
    yield Case("a convolution", lambda: nn.conv2d(x, w, padding=1, activation="relu", qtype=QType("uint8", 4, 3)))


FAMILIES: dict[str, Family] = {
    "conversions": _conversions,
    "4-bit codes": _nibbles,
    "other formats": _formats,
    "elementwise": _elementwise,
    "division": _division,
    "functions": _functions,
    "float64": _float64,
    "float storages": _float_storages,
    "reductions": _reductions,
    "sorting": _sorting,
    "layers": _layers,
    "float products": _float_products,
    "depthwise": _depthwise,
    "attention": _attention,
    "compile": _compiled,
}
