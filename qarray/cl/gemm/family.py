"""The variants of the exact product, best first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..._ir.elements import PACKED
from ..._ir.expr import I32, DType
from ..._ir.primitives import Elementwise, Product
from ..._ir.view import View
from ..codegen import hopper
from ..reduce import products
from ..registry import ANY, Choice, Family, Sample, ShapeClass, Variant
from ..runtime.lowering import Lowering
from ..tuning import Tile
from . import depthwise, offsets, popcount, tiles
from .variant import GemmVariant

_CLASSES = {
    "thin": ShapeClass(((1, 3072, 3072), (12, 2048, 6144)), rows=32),
    "narrow": ShapeClass(((20000, 320, 48), (6000, 1280, 64)), columns=64),
    "medium": ShapeClass(((10000, 640, 96), (3000, 1280, 128)), columns=128),
    "small": ShapeClass(((96, 1280, 1280), (640, 640, 640)), outputs=1 << 21),
    "large": ShapeClass(((1536, 1536, 1536), (3072, 640, 1280))),
}


def _wgmma_defines(tile: Tile) -> dict[str, int]:
    local_bytes = tile.stages * (tile.rows + tile.columns) * 128 + 2048
    return {"LINE": 128, "WARP_COLUMNS": tile.columns, "RESIDENT": hopper.LOCAL_BYTES // local_bytes}


def _on_a_cpu(name: str, run: int, signs: str | None = None, most_panels: int = 1) -> GemmVariant:
    """A microkernel in the file of that name, which needs the feature of that name."""
    return GemmVariant(
        name,
        offsets.lower,
        frozenset({name}),
        tiles={Tile(192, 512, 1, 16): ANY, Tile(96, 256, 1, 16): ("narrow",)},
        files=("gemm/gemm.cl", f"gemm/{name}.cl", "gemm/microkernel.cl"),
        left_type=None,
        run=run,
        panels=True,
        most_panels=most_panels,
        signs=signs,
        gathers=True,
        reads_patches=True,
    )


_MMA = GemmVariant(
    "mma",
    offsets.lower,
    frozenset({"mma"}),
    tiles={Tile(128, 128, 256, 8, 2): ANY},
    files=("gemm/gemm.cl", "gemm/staging.cl", "gemm/mma.cl"),
    left_type=None,
    run=16,
    line=128,
    panels=False,
    reads_patches=True,
    speed=64,
    defines=lambda _: {"LINE": 64, "WARP_COLUMNS": 32},
)
WGMMA = replace(
    _MMA,
    name="wgmma",
    needs=frozenset({"wgmma"}),
    tiles={
        Tile(128, 256, 256, 8, 4): ("large",),
        Tile(128, 128, 256, 8, 3): ANY,
        Tile(128, 64, 256, 8, 4): ("narrow", "small"),
        Tile(64, 64, 128, 8, 6): ("thin",),
        Tile(64, 64, 128, 8, 4): (),
    },
    files=("codegen/hopper.cl", "gemm/gemm.cl", "gemm/staging.cl", "gemm/wgmma.cl"),
    defines=_wgmma_defines,
    rewrite=hopper.for_sm_90a,
)
_PORTABLE = GemmVariant(
    "portable",
    offsets.lower,
    usual_tile=lambda tuning: tuning.portable,
    files=("gemm/gemm.cl", "gemm/portable.cl"),
    left_type=np.dtype("float32"),
    run=1,
    panels=True,
)
_DOT = replace(
    _PORTABLE,
    name="dot",
    needs=frozenset({"dot"}),
    files=("gemm/gemm.cl", "gemm/khr_dot.cl", "gemm/microkernel.cl"),
    left_type=None,
    run=4,
    signs="unlike",
)


def _size(gemm: Any) -> tuple[int, int]:
    return tiles.rows_of(gemm.product), gemm.product.shape[-1]


def _bytes_of(gemm: Any) -> tuple[DType, ...]:
    """The types that the kernel sees."""
    return tuple(np.dtype(f"{dtype.kind}1") for dtype in gemm.product.types)


def _sample(lowering: Lowering, chosen: Choice, types: tuple[DType, DType]) -> Sample:
    """A ragged product of full-range codes."""
    bits = np.random.default_rng(0).integers(0, 256, (2, 48, 301), np.uint8)
    a, b = bits[0, :37].view(types[0]), bits[1].view(types[1])
    if chosen.variant.name == "depthwise":  # 37 channels of 13 windows of 3 x 3
        a, b = a[:, :117].T.reshape(1, 1, 13, 3, 3, 37).copy(), b[:37, :9].reshape(37, 1, 1, 1, 3, 3, 1)
        windows = View.of(a).reshape((*a.shape, 1)).transposed((5, 0, 1, 2, 3, 4, 6))
        out = chosen.sums(lowering, Product(windows, View.of(b), depth_axes=3))
        return Sample(out, np.einsum("nyxijc,cabfijd->cnyxf", a.astype(I32), b.astype(I32)))
    if chosen.variant.name == "popcount":
        a, b = a[:, :288], b[:, :288] & 1
        return Sample(chosen.sums(lowering, Product(View.of(a), View.of(b, PACKED["uint1"]))), a.astype(I32) @ b.T)
    if not isinstance(chosen.variant, GemmVariant):
        return Sample(chosen.sums(lowering, Product(View.of(a), View.of(b))), a.astype(I32) @ b.T)
    out, shift = lowering.allocate((len(a), len(b)), I32), chosen.variant.shift_for(*types)
    tiles.run(lowering, chosen, "check", Product(View.of(a), View.of(b)), Elementwise((tiles.RAW,), (out,), {}), shift)
    return Sample(out, (a.astype(I32) + shift) @ b.T)


GEMM = Family(
    "product",
    [
        Variant("depthwise", depthwise.lower, accepts=depthwise.accepts),
        WGMMA,
        _MMA,
        replace(_on_a_cpu("amx", 4), words=16, rows=32, suits=lambda gemm: _size(gemm)[0] > 8),
        _on_a_cpu("vnni", 4, "unlike", most_panels=4),
        _on_a_cpu("avx2", 2),
        _on_a_cpu("neon", 4, "alike"),
        _DOT,
        Variant("popcount", popcount.lower, accepts=popcount.accepts, claims=popcount.accepts),
        Variant("reduction", products.run, accepts=products.accepts, suits=products.claims, claims=products.claims),
        _PORTABLE,
    ],
    _CLASSES,
    _size,
    _sample,
    _bytes_of,
)


def dense(features: frozenset[str]) -> list[GemmVariant]:
    """The variants with those features that take any product."""
    return [variant for variant in GEMM.variants if isinstance(variant, GemmVariant) and variant.supports(features)]
