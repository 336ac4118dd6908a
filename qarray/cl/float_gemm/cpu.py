"""The host's part of `cpu.cl`: how a float product is cut into tasks for a CPU's cores, and launched."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._ir import expr as e
from ..._ir import work
from ..._ir.primitives import Elementwise, FloatProduct, Fold
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..map import elementwise
from ..reduce import folding
from ..runtime.lowering import Lowering, Work
from ..tuning import even

LANES = 16
FORM = geometry.Form(LANES, wide=True, aligns=False)
# Past this depth, a float32 total of K blocks would lose accuracy.
_MOST_K = 1 << 16
_LEAST_SHARED_WORK = 1 << 17


class Cut(NamedTuple):
    """The left factor, the product's sizes and those of one task, as `Sizes` in `cpu.cl` has them."""

    left: View
    matrices: int
    rows: int
    columns: int
    depth: int
    tile_m: int = 0
    tile_n: int = 0
    tile_k: int = 0

    @staticmethod
    def of(lowering: Lowering, op: str, product: FloatProduct, matrices: int, dense_rows: bool = False) -> Cut:
        """With no tile yet."""
        rows = math.prod(product.shape[:-1]) // matrices
        left = elementwise.reshaped(lowering, op, product.a, (matrices, rows, product.depth), dense_rows)
        return Cut(left, matrices, rows, product.columns, product.depth)

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.matrices * -(-self.rows // tile_m) * -(-self.columns // tile_n)

    def evenly(self, tile_m: int, tile_n: int, units: int, most_k: int = _MOST_K) -> Cut:
        """Into tasks of at most `tile_m` x `tile_n`. The longer side is cut until the cores have even shares."""
        tile_m, tile_n = min(even(self.rows, tile_m, 12), tile_m), even(self.columns, tile_n, 32)
        while (tasks := self.tiles(tile_m, tile_n)) % units and tasks < 8 * units and max(tile_m, tile_n) > 48:
            if tile_m > tile_n:
                tile_m = even(self.rows, tile_m - 12, 12)
            else:
                tile_n = even(self.columns, tile_n - 32, 32)
        return self.into(tile_m, tile_n, units, most_k)

    def into(self, tile_m: int, tile_n: int, units: int, most_k: int = _MOST_K) -> Cut:
        """The depth is cut too, if the outputs alone would leave cores idle."""
        shares = (self.rows + 4) * self.depth * max(self.columns, 16) // _LEAST_SHARED_WORK
        parts = max(min(units // self.tiles(tile_m, tile_n), self.depth // 256, shares), 1)
        tile_k = even(self.depth, min(-(-self.depth // parts), most_k), 256)
        return self._replace(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k)


class Kernel(NamedTuple):
    """It takes its `Sizes`, the `arguments`, and then those of the `readers` and of the epilogue."""

    variant: str
    files: tuple[str, ...]
    arguments: list[Any]
    readers: list[binding.Use]
    costs: tuple[int, int]  # units of work for each multiply-add, and for each weight; see `_ir/work.py`


def column_share(columns: int, tasks: int) -> int:
    """The columns of each of about so many tasks, where the weights are K-contiguous."""
    return even(columns, min(max(columns // tasks, LANES), 256), LANES)


def nibble_dots(lowering: Lowering) -> tuple[str, ...]:
    """The files that multiply bytes by nibbles, on a CPU with AVX2."""
    return (*["gemm/vnni.cl"] * ("vnni" in lowering.features), "float_gemm/nibble_dots.cl")


def launch(lowering: Lowering, op: str, gemm: Any, cut: Cut, kernel: Kernel, **defines: Any) -> None:
    """Where the depth is cut, the epilogue is in the pass that adds up its parts."""
    (product, epilogue), acc, parts = gemm, gemm.product.acc, -(-cut.depth // cut.tile_k)
    first = (
        epilogue if parts == 1 else Elementwise((acc,), (lowering.allocate((parts, *product.shape), acc.dtype),), {})
    )
    uses = [*kernel.readers, binding.epilogue(lowering.tuning, first, LANES, (acc,), wide=True)]
    files, functions = ("codegen/transpose.cl", *kernel.files), tuple(use.function for use in uses)
    program = writer.program("float_matmul", files, functions, REAL=writer.computed_type(acc.dtype), **defines)
    amount = work.of(first.exprs, product.shape, kernel.costs[0] * cut.depth)
    amount += kernel.costs[1] * cut.matrices * cut.depth * cut.columns
    tasks = Work(program, parts * cut.tiles(cut.tile_m, cut.tile_n), 1, amount)
    sizes = geometry.struct_of(cut.left.start, *cut.left.strides, *cut[1:])
    arguments = [sizes, *kernel.arguments, *(argument for use in uses for argument in use.arguments)]
    lowering.run(op, kernel.variant, tasks, arguments, first.outputs)
    if parts > 1:
        folding.join_parts(lowering, op, [Fold("acc", e.add, acc)], first.outputs, epilogue, kernel.variant)
