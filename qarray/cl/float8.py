"""float8 times float8 on Hopper's tensor cores. The 8-bit product's kernel takes the codes; see `gemm/wgmma.cl`."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from .._formats.codebooks import Minifloat
from .._ir import expr as e
from .._ir.primitives import Elementwise, Product
from .float_gemm import factors
from .gemm import tiles
from .gemm.family import WGMMA
from .gemm.variant import GemmVariant
from .registry import Choice, Variant
from .runtime.lowering import Lowering
from .tuning import NO_TILE, Tile

_FEW_ROWS, _K_BLOCK = 64, 512
# A thread has room for two sets of sums from 192 columns.
_LARGE, _SMALL = Tile(128, 192, 256, 8, 5), Tile(128, 64, 256, 8, 4)


def _types(product: Any) -> str | None:
    """As the instruction names them."""
    forms = factors.left_form(product), factors.right_form(product)
    storages = [form.storage for form in forms if form and isinstance(form.storage, Minifloat)]
    return "".join(f".{x.name[7:11]}" for x in storages) if [x.bits for x in storages] == [8, 8] else None


def accepts(gemm: Any) -> bool:
    weights = factors.unpacked(gemm.product) if _types(gemm.product) else None
    return weights is not None and not weights.block


def suits(gemm: Any) -> bool:
    """With few rows the time goes on reading the weights, so full precision costs nothing."""
    return bool(gemm.product.a.size > _FEW_ROWS * gemm.product.depth)


@functools.cache
def _kernel(types: str) -> GemmVariant:
    def defines(tile: Tile) -> dict[str, Any]:
        return {**WGMMA.defines(tile), "FLOAT8": f'"{types}"', "K_BLOCK": _K_BLOCK}

    return replace(WGMMA, name="float8", reads_patches=False, pads_left=True, defines=defines)


def lower(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    (product, epilogue), acc = gemm, gemm.product.acc
    scales = product.a_inputs["a_scale"].distinct(), product.inputs["b_scale"].distinct()
    epilogue = factors.scaled(epilogue, acc, row_unit=scales[0], column_unit=scales[1])
    epilogue = Elementwise(
        e.substituted(epilogue.exprs, {acc: e.from_bits(tiles.RAW)}), epilogue.outputs, epilogue.inputs
    )
    codes = Product(product.a, product.inputs["b"].swapped())
    is_large = product.a.size // product.depth * product.columns >= lowering.tuning.units * _LARGE.rows * _LARGE.rows
    kernel, tile = _kernel(_types(product)), _LARGE if is_large else _SMALL
    tiles.run(lowering, Choice(kernel, tile), op, codes, epilogue)


VARIANT = Variant(
    "float8", lower, frozenset({"wgmma"}), accepts, {NO_TILE: ("float large", "float column")}, suits=suits
)
