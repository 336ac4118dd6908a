"""Float products on a CPU, of any shape and format. Both kernels decode the weights with a generated function."""

from __future__ import annotations

from typing import Any

from ..._ir import expr as e
from ..._ir.elements import is_packed
from ..._ir.expr import Expr
from ..._ir.primitives import FloatProduct
from ..._ir.view import View
from ..codegen import binding, geometry
from ..registry import Choice
from ..runtime.lowering import Lowering
from ..tuning import even
from . import cpu
from .tiled import matrices_and_rows, weights_shape

_RUN, _GEMV_ROWS, _GEMV_COLUMNS = 32, 4, 4096


def gemv(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, units = gemm.product.with_floats(lowering), lowering.tuning.units
    cut = cpu.Cut.of(lowering, op, product, matrices_and_rows(product)[0], dense_rows=product.a.strides[-1] != 1)
    if is_k_contiguous := _is_k_contiguous(product):
        tile_n = cpu.column_share(cut.columns, 8 * units)
    else:  # long pieces of each row of weights, and as many for each core
        pieces = -(-cut.columns // _GEMV_COLUMNS)
        pieces = -(-pieces // units) * units if cut.columns >= 1024 * units and cut.matrices == 1 else pieces
        tile_n = even(cut.columns, -(-cut.columns // pieces), 4 * cpu.LANES)
    cut, factors = cut.into(even(cut.rows, _GEMV_ROWS, 1), tile_n, units), _factors(product)
    defines = {"ROWS": cut.tile_m, "TILE_COLUMNS": _GEMV_COLUMNS}
    defines["FETCHES"] = 1 if is_packed(_codes(product).dtype) else 2
    defines["SCALES_VARY"] = int(any(_depth_axis(product, factors["scales"]).strides))
    # Two sweeps' rows do not fit in one set of the first cache, where a pitch of 4,096 bytes puts them all.
    defines["CODES_CACHE"] = 1 if is_k_contiguous else 2
    readers = [_reader(name, expr, product, cut) for name, expr in factors.items()]
    kernel = cpu.Kernel("thin", ("float_gemm/cpu.cl", "float_gemm/gemv.cl"), [cut.left.buffer], readers, (2, 4))
    cpu.launch(lowering, op, gemm, cut, kernel, K_CONTIGUOUS=int(is_k_contiguous), **defines)


def panels(lowering: Lowering, chosen: Choice, op: str, gemm: Any) -> None:
    product, tile = gemm.product.with_floats(lowering), chosen.tile
    cut = cpu.Cut.of(lowering, op, product, matrices_and_rows(product)[0])
    cut = cut.evenly(tile.rows, tile.columns, lowering.tuning.units)
    defines = {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns, "CODES_CACHE": 1}
    readers = [_reader("weights", product.b, product, cut)]
    files, name = ("float_gemm/cpu.cl", "float_gemm/panels.cl"), chosen.variant.name
    defines["WORD_PAIRS"], defines["ONE_PANEL"] = int(name == "int16"), int(cut.columns <= cpu.LANES)
    *_, pitch, step = cut.left.strides
    # Rows that are half pages apart would crowd into two sets of the first cache.
    defines["IN_PLACE"] = int(name == "panels" and step == 1 and pitch * cut.left.dtype.itemsize % 2048 > 0)
    kernel = cpu.Kernel(name, ("gemm/vnni.cl",) * (name == "int16") + files, [cut.left.buffer], readers, (2, 4))
    cpu.launch(lowering, op, gemm, cut, kernel, K_CONTIGUOUS=int(_is_k_contiguous(product)), **defines)


def suits_gemv(gemm: Any) -> bool:
    """With short sums and more than two passes, adding up each one's lanes takes longer than making panels."""
    return gemm.product.depth > 64 or gemm.product.columns == 1 or matrices_and_rows(gemm.product)[1] <= 2 * _GEMV_ROWS


def may_round(gemm: Any) -> bool:
    return bool(gemm.product.is_half and gemm.product.b.dtype == e.F32)


def repays_rounding(gemm: Any) -> bool:
    """Rounding a row takes longer than multiplying it by a few columns."""
    return bool(gemm.product.columns > 2 * cpu.LANES)


def _codes(product: FloatProduct) -> View:
    return max(product.inputs.values(), key=lambda view: view.size)


def _is_k_contiguous(product: FloatProduct) -> bool:
    """Whether the weights lie closest along the depth."""
    k, j = (abs(stride) or 2**63 for stride in _codes(product).broadcast_to(weights_shape(product)).strides[-2:])
    return product.columns == 1 or (k < j and product.depth > 1)


def _depth_axis(product: FloatProduct, expr: Expr) -> geometry.Axis:
    views = [product.inputs[name] for name in e.names((expr,))]
    return geometry.axes_of(weights_shape(product), geometry.slots((), views))[-2]


def _factors(product: FloatProduct) -> dict[str, Expr]:
    """The weights, less any factor that holds for whole runs of the depth, and that factor."""
    b = product.b
    if b.op is e.multiply and b.args[1].op is None and b.args[1].name:
        k = _depth_axis(product, b.args[1])
        if k.strides[0] == 0 or k.blocks[0] % _RUN == 0:
            return {"weights": b.args[0], "scales": b.args[1]}
    return {"weights": b, "scales": e.constant(1, b.dtype)}


def _reader(name: str, expr: Expr, product: FloatProduct, cut: cpu.Cut) -> binding.Use:
    """The function that reads a factor of the weights."""
    shape = weights_shape(product, cut.matrices)
    return binding.reader(name, (expr,), product.inputs, shape, cpu.FORM, swapped=_is_k_contiguous(product))
