"""Float rows times one matrix of 4- or 8-bit weights, read once and as they lie. The time goes on reading them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..._formats import integers
from ..._formats.integers import GridForm
from ..._formats.table import STORAGES
from ..._ir import expr as e
from ..._ir.elements import is_nibble, on_host
from ..._ir.expr import F32, Expr
from ..._ir.primitives import Fold, Stage
from ..._ir.view import View
from ..codegen import geometry, writer
from ..map import elementwise
from ..reduce import folding
from ..runtime.queue import Launch, Runtime

# Both kernels take the depth in steps of this, within which the parameters must not change.
_STEP = 32
_MOST_PITCH = 1 << 22
# Past this many rows, a CPU does better to dequantize a panel once for all of them.
_MOST_CPU_ROWS = 16

_DECODINGS = {
    integers.decode(GridForm("b", storage, has_offset))
    for storage in STORAGES.values()
    if storage.bits <= 8
    for has_offset in (False, True)
}


def attempt(runtime: Runtime, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> bool:
    """Does the product if a kernel here can."""
    on_gpu = "mma" in runtime.features
    rows, depth, columns = math.prod(a.shape[:-1]), a.shape[-1], out.shape[-1]
    if b not in _DECODINGS or not (on_gpu or ("pocl" in runtime.features and rows <= _MOST_CPU_ROWS)):
        return False
    codes, scale = inputs["b"], inputs["b_scale"]
    views = [codes, scale, inputs.get("b_offset", scale)]
    if codes.dtype.itemsize > 1 or math.prod(codes.shape[:-2]) > 1 or depth % _STEP:
        return False
    if "b_offset" in inputs and inputs["b_offset"].dtype != on_host(codes.dtype):
        return False
    k, n = geometry.axes_of((depth, columns), geometry.slots(geometry.layouts((), views)))
    down = k.strides[0] == 1
    pitch, piece = n.strides[0] if down else k.strides[0], 32 if is_nibble(codes.dtype) else 16
    if not down and (n.strides[0] != 1 or columns % piece or not {*n.strides[1:]} <= {0, 1}):
        return False
    if codes.start % piece or pitch % piece or not 0 <= pitch < _MOST_PITCH:
        return False
    if max(n.blocks) > 1 or any(stride and block % _STEP for stride, block in zip(k.strides[1:], k.blocks[1:])):
        return False

    left = elementwise.reshaped(runtime, op, a, (rows, depth))
    if left.strides[1] != 1 or left.start % 4 or left.strides[0] % 4:
        dense = runtime.allocate(left.shape, F32)
        elementwise.copy(runtime, op, left, dense)
        left = dense
    high, span, group, stretch = (_cut_gpu if on_gpu else _cut_cpu)(runtime.tuning.units, down, rows, depth, columns)
    parts = -(-depth // stretch)
    partials = out if parts == 1 else runtime.allocate((parts, rows, columns), F32)
    program = writer.program(
        "thin",
        ("float_gemm/gemv.cl", "float_gemm/gemv_nvidia.cl" if on_gpu else "float_gemm/gemv_cpu.cl"),
        LANES=16,
        WIDE=1,
        ROWS=high,
        SPAN=span,
        DOWN=int(down),
        BITS=4 if is_nibble(codes.dtype) else 8,
        SIGNED=int(on_host(codes.dtype).kind == "i"),
        HAS_OFFSET=int("b_offset" in inputs),
        BLOCKED=int(on_gpu and any(k.strides[1:])),
    )
    block = max(k.blocks) if any(k.strides[1:]) else depth
    parameters = [number for i in (1, 2) for number in (views[i].start, k.strides[i], n.strides[i])]
    layout = (left.start, left.strides[0], codes.start, pitch, *parameters, partials.start)
    sizes = geometry.struct_of(*layout, rows, columns, depth, block, stretch)
    tasks = parts * -(-rows // high) * -(-columns // span)
    launch = Launch(program, tasks, group, (rows + 4) * depth * columns)
    runtime.run(op, "thin", launch, [sizes, left.buffer, *(view.buffer for view in views), partials.buffer], [partials])
    if parts > 1:
        fold = Fold("sum", e.add, e.variable("part", F32))
        then = Stage((fold.result,), (out.reshape((1, rows, columns)),), {})
        folding.run(runtime, op, partials.shape, (0,), (fold,), {"part": partials}, then)
    return True


def _cut_cpu(units: int, down: bool, rows: int, depth: int, columns: int) -> tuple[int, int, int, int]:
    """The rows and columns of a task, the work-items in a group, and the depth of a task.

    The depth is short enough for a float32 sum to stay accurate.
    """
    high, span, longest = 1 if rows == 1 else 4, 64 if down else 8192, 16384 if down else 1024
    return high, span, 1, _stretch(depth, max(-(-depth // longest), 2 * units * span // max(columns, span)))


def _cut_gpu(units: int, down: bool, rows: int, depth: int, columns: int) -> tuple[int, int, int, int]:
    high = 4 if rows <= 4 else 8 if rows <= 8 else 16
    return high, 256, 128, _stretch(depth, 4 * units // (-(-rows // high) * -(-columns // 256)))


def _stretch(depth: int, parts: int) -> int:
    return max(-(-depth // (max(parts, 1) * 8 * _STEP)), 1) * 8 * _STEP
