"""The variants of the floating-point product, best first."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._formats.format import GridForm, decode
from ..._formats.table import FORMATS, INT8
from ..._ir.expr import F32
from ..._ir.primitives import FloatProduct, Gemm
from ..._ir.view import View
from ..reduce import products
from ..registry import ANY, Choice, Family, Sample, ShapeClass, Variant
from ..runtime.lowering import Lowering
from ..tuning import NO_TILE, Tile
from . import blocks, decoding, nibbles, tiled

_CPU = frozenset({"cpu"})
_CLASSES = {
    "float vector": ShapeClass(((1, 2048, 2048), (4, 1024, 3072)), rows=4),
    "float column": ShapeClass(((2048, 2048, 1),), columns=1),
    "float thin": ShapeClass(((8, 1024, 2048), (16, 2048, 1024)), rows=16),
    "float large": ShapeClass(((64, 768, 768), (256, 512, 512))),
}


def _size(gemm: Gemm) -> tuple[int, int]:
    assert isinstance(gemm.product, FloatProduct)
    return tiled.matrices_and_rows(gemm.product)[1], gemm.product.columns


def _sample(lowering: Lowering, chosen: Choice, _: Any) -> Sample:
    rng, name = np.random.default_rng(0), chosen.variant.name
    if name == "float8":
        return _float8_sample(lowering, chosen, rng)
    storage = FORMATS["int4"] if name in ("blocks", "nibbles", "gemv") else INT8
    a = rng.uniform(-128, 128, (1 if name == "gemv" else 7, 96)).astype(np.int8 if name == "blocks" else F32)
    codes, scale = rng.integers(storage.low, storage.high + 1, (96, 48)), rng.uniform(1, 2, (1, 48)).astype(F32)
    laid = View.of(codes.T, storage.dtype).swapped() if name in ("nibbles", "gemv") else View.of(codes, storage.dtype)
    weights = {"b": laid, "b_scale": View.of(scale)}
    product = FloatProduct(
        View.of(a), decode(GridForm("b", storage, False)), weights, 48, is_half=name in ("half", "int16")
    )
    if name == "blocks":
        product = product._replace(a_values=decode(GridForm("a", INT8, False)), a_inputs={"a_scale": View.of(1, F32)})
    out = chosen.sums(lowering, product)
    return Sample(out, a.astype(float) @ (codes * scale), 2e-3 if product.is_half else 1e-5)


def _float8_sample(lowering: Lowering, chosen: Choice, rng: np.random.Generator) -> Sample:
    storage, one = FORMATS["float8_e4m3fn"], View.of(1, F32)
    a, b = (storage.nearest_codes(rng.uniform(-4, 4, shape)) for shape in ((7, 96), (96, 48)))
    left, right = (decode(GridForm(name, storage, False)) for name in "ab")
    product = FloatProduct(View.of(a), right, {"b": View.of(b), "b_scale": one}, 48, left, {"a_scale": one})
    out = chosen.sums(lowering, product)
    return Sample(out, np.matmul(*(storage.values(x, one.read(), np.zeros(())) for x in (a, b))), 2e-3)


FLOAT_GEMM = Family(
    "float product",
    [
        Variant("blocks", blocks.run, frozenset({"avx2"}), blocks.accepts),
        Variant("nibbles", nibbles.run, _CPU | {"pocl"}, nibbles.accepts, {NO_TILE: ("float vector", "float thin")}),
        Variant(
            "thin",
            decoding.gemv,
            _CPU,
            tiles={NO_TILE: ("float vector", "float column", "float thin")},
            suits=decoding.suits_gemv,
        ),
        Variant(
            "int16",
            decoding.panels,
            frozenset({"vnni"}),
            decoding.may_round,
            {Tile(288, 512, 1, 16): ANY},
            suits=decoding.repays_rounding,
        ),
        Variant("panels", decoding.panels, _CPU, tiles={Tile(192, 256, 1, 16): ANY}),
        Variant("reduction", products.run, tiles={NO_TILE: ("float vector", "float column")}, claims=products.claims),
        Variant("portable", tiled.run, usual_tile=lambda tuning: tuning.floating),
    ],
    _CLASSES,
    _size,
    _sample,
)
