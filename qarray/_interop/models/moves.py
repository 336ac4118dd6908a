"""TFLite's operators that rearrange codes. Each gives its results, which then take their tensors' grids.

Their table also holds the other operators that make no call: `selections`, and what only `unquantized` has.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base.checks import Array
from ..._ir.expr import F32
from ..._ops.creation import empty, quantize
from ..runtimes.method import half_away
from . import arithmetic, selections, unquantized
from .arithmetic import in_a_model
from .operands import Operands, on_grid


def _reshape(given: Operands) -> Any:
    x = given[0]
    is_given = given.has(1) and len(given.tensor(1).shape) == 1 and given.tensor(1).storage == "int32"
    shape = (
        given.result_shape(1) if is_given else np.asarray(given.option("newShape", None)).tolist() or given.out.shape
    )
    known = -math.prod(shape)
    return x.reshape(len(x), *(math.prod(x.shape[1:]) // known if n == -1 and known > 0 else n for n in shape))


def _squeeze(given: Operands) -> Any:
    x, listed = given[0], np.asarray(given.option("squeezeDims", None)).tolist()
    axes = (
        [given.axis(axis, x.ndim - 1) for axis in listed]
        if listed
        else [i for i in range(1, x.ndim) if x.shape[i] == 1]
    )
    return np.squeeze(x, tuple(axes))


def _transpose(given: Operands) -> Any:
    return given[0].transpose(0, *(given.axis(axis, given[0].ndim - 1) for axis in given.numbers(1)))


def _pad(given: Operands) -> Any:
    x, margins = on_grid(given.out, given[0]), [(0, 0), *given.constant(1).reshape(-1, 2).tolist()]
    return _padded(given, x, margins, on_grid(given.out, given.constant(2).reshape(1)) if given.has(2) else 0)


def _padded(given: Operands, x: Any, margins: list[Any], fill: Any) -> Any:
    if len(margins) != x.ndim or np.min(margins) < 0:
        raise ValueError("it must pad each axis by 0 or more")
    shape = [n + sum(pad) for n, pad in zip(x.shape, margins)]
    given.check_size("result", shape[1:])
    out = empty(shape, x.qtype) if isinstance(x, QArray) else np.empty(shape, x.dtype)
    with np.errstate(all="ignore"):
        out[...] = fill
        out[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, margins))] = x
    return out


def _concatenate(given: Operands) -> Any:
    """Only uint8 is rescaled."""
    if given.option("fusedActivationFunction"):
        raise ValueError("it has a fused activation")
    parts, qtype = [given.whole(i) for i in range(len(given.node.inputs))], given.out.qtype
    if given.out.storage == "uint8" and qtype is not None:
        parts = [
            x if x.qtype == qtype else in_a_model("concatenate", {"x": x}, rounding=given.rounding, qtype=qtype)
            for x in parts
        ]
    return np.concatenate([on_grid(given.out, x) for x in parts], given.axis(given.option("axis"), parts[0].ndim - 1))


def _pack(given: Operands) -> Any:
    parts = [on_grid(given.out, given.whole(i)) for i in range(len(given.node.inputs))]
    return np.stack(parts, given.axis(given.option("axis"), parts[0].ndim))


def _cut(x: Any, axis: int, key: Any) -> Any:
    return x[(*[slice(None)] * axis, key)]


def _unpack(given: Operands) -> list[Any]:
    axis = given.axis(given.option("axis"), given[0].ndim - 1)
    return [_cut(given[0], axis, i) for i in range(given[0].shape[axis])]


def _parts(x: Any, axis: int, sizes: list[int]) -> list[Any]:
    sizes = [x.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes]
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"its parts of {sizes} do not make up {x.shape[axis]}")
    return [_cut(x, axis, slice(stop - n, stop)) for n, stop in zip(sizes, itertools.accumulate(sizes))]


def _split(given: Operands) -> list[Any]:
    axis, count = given.axis(given.numbers(0)[0], given[1].ndim - 1), len(given.node.outputs)
    return _parts(given[1], axis, [given[1].shape[axis] // count] * count)


def _slice(given: Operands) -> Any:
    if given.tensor(1).codes is None:
        return selections.moving_slice(given)
    runs = zip(given.numbers(1), given.numbers(2), strict=True)
    return given[0][(slice(None), *(slice(first, None if n == -1 else first + n) for first, n in runs))]


def _strided_slice(given: Operands) -> Any:
    key: list[Any] = [slice(None)]
    for i, (first, stop, step) in enumerate(zip(*map(given.numbers, (1, 2, 3)), strict=True)):
        is_open, is_endless, is_ellipsis, is_new, is_dropped = (
            given.option(f"{name}Mask") >> i & 1 for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
        )
        if given.option("offset") and (first < 0 or is_open):
            raise ValueError("its ends count from a beginning that is not given")
        run = slice(None if is_open else first, None if is_endless else stop + first * given.option("offset"), step)
        key.append(... if is_ellipsis else None if is_new else (0 if is_open else first) if is_dropped else run)
    return given[0][tuple(key)]


def _sides(given: Operands) -> list[tuple[int, int, int, int]]:
    """For the height and the width: the input's and the result's lengths, and the two whose ratio is the step."""
    if given[0].ndim != 5 or len(sizes := given.numbers(1)) != 2 or min(sizes) < 1:
        raise ValueError("it must resize images of 4 axes to a height and a width")
    given.check_size("result", [given[0].shape[1], *sizes, given[0].shape[4]])
    corners = [int(bool(given.option("alignCorners")) and n > 1) for n in sizes]
    return [(n, m, n - less, m - less) for n, m, less in zip(given[0].shape[2:4], sizes, corners)]


def _taken(x: Any, rows: Array, columns: Array) -> Any:
    return x[:, :, rows[:, None], columns]


def _nearest(given: Operands) -> Any:
    indices = []
    for n, m, span, count in _sides(given):
        places = (np.arange(m, dtype=F32) + F32.type(given.option("halfPixelCenters") / 2)) * (
            F32.type(span) / F32.type(count)
        )
        indices.append(np.minimum((half_away if given.option("alignCorners") else np.floor)(places), n - 1).astype(int))
    return _taken(given[0], *indices)


def _bilinear(given: Operands) -> Any:
    """uint8 and floats are interpolated in float32, and the others in 1,024ths."""
    x, half, ends, shares = on_grid(given.out, given[0]), int(given.option("halfPixelCenters")), [], []
    for n, m, span, count in _sides(given):
        if given.out.storage in ("uint8", "float32") or given.rounding == "litert-default":
            places = (np.arange(m, dtype=F32) + F32.type(half / 2)) * (F32.type(span) / F32.type(count)) - F32.type(
                half / 2
            )
        else:
            step = (1024 * span + count // 2) // count
            places = (np.arange(m) * step + half * (step // 2 - 512)) / 1024
        low = np.maximum(np.floor(places), 0)
        ends.append([end.clip(0, n - 1).astype(int) for end in (low, np.ceil(places))])
        shares.append(places - low)
    corners = {f"x{i}{j}": _taken(x, ends[0][i], ends[1][j]) for j in (0, 1) for i in (0, 1)}
    numbers = shares[0][:, None, None], shares[1][:, None]
    if given.out.storage == "float32":
        down, across = (share.astype(F32) for share in numbers)
        weights = [(y, x) for x in (1 - across, across) for y in (1 - down, down)]
        with np.errstate(all="ignore"):
            return sum(np.asarray(corner) * y * x for corner, (y, x) in zip(corners.values(), weights))
    return in_a_model("resize", corners, *numbers, rounding=given.rounding, qtype=given.out.qtype)


def _tile(given: Operands) -> Any:
    counts = given.numbers(1)
    given.check_size("result", [n * count for n, count in zip(given[0].shape[1:], counts, strict=True)])
    return np.tile(given[0], (1, *counts))


def _reverse(given: Operands) -> Any:
    axes = given.reduced_axes()
    return given[0][tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(given[0].ndim))]


def _reduced(function: Callable[..., Any], given: Operands) -> Any:
    found = function(given[0], given.reduced_axes(), keepdims=bool(given.option("keepDims")))
    return quantize(found, given[0].qtype) if type(found) is np.ndarray and isinstance(given[0], QArray) else found


def _space_to_batch(given: Operands) -> Any:
    """With its opposite, this makes a dilated convolution of a plain one."""
    blocks, x = given.numbers(1), on_grid(given.out, given[0])
    x = _padded(given, x, [(0, 0), (0, 0), *given.constant(2).tolist(), *[(0, 0)] * (x.ndim - len(blocks) - 2)], 0)
    sides, rest = [n // block for n, block in zip(x.shape[2:], blocks)], x.shape[2 + len(blocks) :]
    split, end = x.reshape(*x.shape[:2], *itertools.chain(*zip(sides, blocks)), *rest), 2 + 2 * len(blocks)
    order = 0, *range(3, end, 2), 1, *range(2, end, 2), *range(end, split.ndim)
    return split.transpose(order).reshape(len(x), x.shape[1] * math.prod(blocks), *sides, *rest)


def _batch_to_space(given: Operands) -> Any:
    blocks, x = given.numbers(1), given[0]
    count, rank = x.shape[1] // math.prod(blocks), len(blocks)
    split, sides = x.reshape(len(x), *blocks, count, *x.shape[2:]), [n * m for n, m in zip(x.shape[2:], blocks)]
    pairs = itertools.chain(*((rank + 2 + i, 1 + i) for i in range(rank)))
    whole = split.transpose(0, rank + 1, *pairs, *range(2 * rank + 2, split.ndim))
    cuts = (slice(before, n - after) for n, (before, after) in zip(sides, given.constant(2).tolist(), strict=True))
    return whole.reshape(len(x), count, *sides, *x.shape[rank + 2 :])[(slice(None), slice(None), *cuts)]


def _shuffled(to_depth: bool, given: Operands) -> Any:
    (*first, height, width, depth), n = given[0].shape, max(given.option("blockSize"), 1)
    split = (height // n, n, width // n, n, depth) if to_depth else (height, width, n, n, depth // n**2)
    joined = (height // n, width // n, depth * n**2) if to_depth else (height * n, width * n, depth // n**2)
    return given[0].reshape(*first, *split).swapaxes(-4, -3).reshape(*first, *joined)


def _dequantize(given: Operands) -> Any:
    """A constant may also be half floats, or have several scales."""
    tensor = given.tensor(0)
    if tensor.storage in ("float16", "bfloat16"):
        return given.codes(0).astype(F32)
    if tensor.qtype is None:
        raise ValueError(f"its input is {tensor.storage} with no scale")
    if tensor.qtype.axis is None and not np.any(tensor._void):
        return quantize(given[0], "float32")
    shape = [-1 if axis == tensor.qtype.axis else 1 for axis in range(len(tensor.shape))]
    steps = given.codes(0).astype(np.int64) - np.reshape(tensor.qtype.offset, shape)
    return steps.astype(F32) * given.scales(0).reshape(shape)


OPERATORS: dict[str, Callable[[Operands], Any]] = {
    **{name: unquantized.result for name in unquantized.OPERATORS if name not in arithmetic.OPERATORS},
    **selections.OPERATORS,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda given: np.expand_dims(given[0], given.axis(given.numbers(1)[0], given[0].ndim)),
    "TRANSPOSE": _transpose,
    "PAD": _pad,
    "PADV2": _pad,
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": lambda given: _parts(given[0], given.axis(given.numbers(2)[0], given[0].ndim - 1), given.numbers(1)),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "RESIZE_BILINEAR": _bilinear,
    "TILE": _tile,
    "REVERSE_V2": _reverse,
    "REDUCE_MAX": functools.partial(_reduced, np.max),
    "REDUCE_MIN": functools.partial(_reduced, np.min),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SPACE_TO_DEPTH": functools.partial(_shuffled, True),
    "DEPTH_TO_SPACE": functools.partial(_shuffled, False),
    "DEQUANTIZE": _dequantize,
    "SHAPE": lambda given: np.array([given.tensor(0).shape], given.out.storage),
    "RANK": lambda given: np.array([len(given.tensor(0).shape)]),
    "BROADCAST_ARGS": lambda given: np.array([np.broadcast_shapes(given.numbers(0), given.numbers(1))]),
}
