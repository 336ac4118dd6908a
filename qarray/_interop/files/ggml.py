"""GGML's block types, to and from codes and parameters. A block is a row of bytes here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base.checks import Array
from ..._formats import scales
from ..._formats.format import Format
from ..._formats.table import FORMATS, IQ4_NL
from ..._ir.elements import HALF, POWER, DType, narrowed, widened
from ..._ir.expr import F32

BLOCK = 32


class Kind(NamedTuple):
    """`parts` gives the codes, the scales and any intercepts of some blocks. A scale holds for `group` codes."""

    storage: Format
    offset: int
    group: int
    scales: DType
    parts: Callable[[Array], tuple[Array, ...]]


def _planes(memory: Array, width: int, bits: int) -> Array:
    """Each run of `width` bytes has one run of codes in its lowest bits, the next above those, and so on."""
    runs = memory.reshape(len(memory), memory.shape[1] // width, 1, width)
    found = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return found.reshape(len(memory), memory.shape[1] * 8 // bits)


def _stacked(codes: Array, width: int, bits: int) -> Array:
    """The opposite of `_planes`, for the low bits of the codes."""
    runs = codes.reshape(len(codes), codes.shape[1] * bits // 8 // width, 8 // bits, width) & (1 << bits) - 1
    found = np.bitwise_or.reduce(runs << np.arange(0, 8, bits, dtype=np.uint8)[:, None], 2)
    return found.reshape(len(codes), codes.shape[1] * bits // 8)


def _half(block: Array, at: int) -> Array:
    return block[:, at : at + 2].copy().view("<f2").astype(F32)


def _five_bits(block: Array) -> Array:
    return _planes(block[:, -16:], 16, 4) | _planes(block[:, -20:-16], 1, 1) << 4


def _k_parameters(block: Array) -> tuple[Array, Array]:
    """Eight scales and eight minima, of six bits, each a multiple of a float16. The last four of each are split."""
    first, second, third = block[:, 4:8], block[:, 8:12], block[:, 12:16]
    steps = np.hstack([first & 63, third & 15 | first >> 6 << 4])
    minima = np.hstack([second & 63, third >> 4 | second >> 6 << 4])
    return _half(block, 0) * steps, -(_half(block, 2) * minima)


def _q2_k(block: Array) -> tuple[Array, ...]:
    both = block[:, :16]
    return _planes(block[:, 16:80], 32, 2), _half(block, 80) * (both & 15), -(_half(block, 82) * (both >> 4))


def _q3_k(block: Array) -> tuple[Array, ...]:
    steps = (_planes(block[:, 96:104], 8, 4) | _planes(block[:, 104:108], 4, 2) << 4).astype(F32) - 32
    return _planes(block[:, 32:96], 32, 2) | _planes(block[:, :32], 32, 1) << 2, _half(block, 108) * steps


def _q5_k(block: Array) -> tuple[Array, ...]:
    return _planes(block[:, 48:], 32, 4) | _planes(block[:, 16:48], 32, 1) << 4, *_k_parameters(block)


def _q6_k(block: Array) -> tuple[Array, ...]:
    codes = _planes(block[:, :128], 64, 4) | _planes(block[:, 128:192], 32, 2) << 4
    return codes, _half(block, 208) * block[:, 192:208].view(np.int8)


def _iq4_xs(block: Array) -> tuple[Array, ...]:
    steps = (_planes(block[:, 4:8], 1, 4) | _planes(block[:, 2:4], 1, 2) << 4).astype(F32) - 32
    return _planes(block[:, 8:], 16, 4), _half(block, 0) * steps


_INT8, _FLOAT4 = FORMATS["int8"], FORMATS["float4_e2m1fn"]
_U2, _U3, _U4, _U5, _U6 = (FORMATS[f"uint{bits}"] for bits in range(2, 7))
KINDS = {
    "Q8_0": Kind(_INT8, 0, 32, HALF, lambda x: (x[:, 2:].view(np.int8), _half(x, 0))),
    "Q4_0": Kind(_U4, 8, 32, HALF, lambda x: (_planes(x[:, 2:], 16, 4), _half(x, 0))),
    "Q4_1": Kind(_U4, 0, 32, HALF, lambda x: (_planes(x[:, 4:], 16, 4), _half(x, 0), _half(x, 2))),
    "Q5_0": Kind(_U5, 16, 32, HALF, lambda x: (_five_bits(x), _half(x, 0))),
    "Q5_1": Kind(_U5, 0, 32, HALF, lambda x: (_five_bits(x), _half(x, 0), _half(x, 2))),
    "IQ4_NL": Kind(IQ4_NL, 0, 32, HALF, lambda x: (_planes(x[:, 2:], 16, 4), _half(x, 0))),
    "MXFP4": Kind(_FLOAT4, 0, 32, POWER, lambda x: (_planes(x[:, 1:], 16, 4), widened(x[:, :1].view(POWER)))),
    "Q2_K": Kind(_U2, 0, 16, F32, _q2_k),
    "Q3_K": Kind(_U3, 4, 16, F32, _q3_k),
    "Q4_K": Kind(_U4, 0, 32, F32, lambda x: (_planes(x[:, 16:], 32, 4), *_k_parameters(x))),
    "Q5_K": Kind(_U5, 0, 32, F32, _q5_k),
    "Q6_K": Kind(_U6, 32, 16, F32, _q6_k),
    "Q8_K": Kind(_INT8, 0, 256, F32, lambda x: (x[:, 4:260].view(np.int8), x[:, :4].copy().view("<f4"))),
    "IQ4_XS": Kind(IQ4_NL, 0, 32, F32, _iq4_xs),
    "TQ2_0": Kind(_U2, 1, 256, HALF, lambda x: (_planes(x[:, :64], 32, 2), _half(x, 64))),
}


def encoded(q: QArray) -> tuple[str, Array]:
    """The narrowest type that holds exactly its values, and its blocks."""
    tensor, storage = q._tensor, q._tensor.format
    along = tensor.grid.blocks[-1] if q.ndim - 1 in tensor.varying else 0
    if not q.ndim or q.shape[-1] % BLOCK or along % BLOCK:
        found = f"a scale for every {along} along it" if along % BLOCK else f"shape {q.shape}"
        raise ValueError(f"GGUF has only whole blocks of {BLOCK} along the last axis, each with one scale; got {found}")

    def by_block(parameter: Any) -> Array:
        stored = np.zeros((1,) * q.ndim, np.int8) if parameter is None else parameter.read()
        if along > BLOCK and parameter:
            stored = stored.repeat(along // BLOCK, -1)[..., : q.shape[-1] // BLOCK]
        for axis, block in enumerate(tensor.grid.blocks[:-1]):
            stored = stored.take(np.arange(q.shape[axis]) // block, axis, mode="clip") if block > 1 else stored
        return np.broadcast_to(stored, (*q.shape[:-1], q.shape[-1] // BLOCK)).reshape(-1, 1)

    scale, offset, intercept = map(by_block, (tensor.grid.scale, tensor.grid.offset, tensor.grid.intercept))
    codes = q.codes.reshape(-1, BLOCK)
    if storage.missing is not None and (codes == storage.missing).any():
        raise ValueError("GGUF has no code for missing values")
    if storage.base is _FLOAT4:
        is_blank = (scale == 1) & ~(codes & 7).any(1, keepdims=True)
        power = _bytes("scales", np.where(is_blank, scales.LEAST[POWER], scale), POWER)
        return "MXFP4", np.hstack([power, _stacked(codes, 16, 4)])
    if storage.base is IQ4_NL:
        return "IQ4_NL", np.hstack([_bytes("scales", scale, HALF), _stacked(codes, 16, 4)])
    if not storage.is_uniform or storage.bits > 8:
        raise ValueError(f"GGUF has no type for {'this table' if storage.table else storage.name}")
    steps = codes.astype(np.int16) - offset
    # qarray gives scale 1 to a block that needs none.
    scale = np.where((scale == 1) & ~steps.any(1, keepdims=True), np.float32(0), scale)
    if storage.has_intercept:
        if steps.min(initial=0) < 0 or storage.bits > 5:
            raise ValueError("GGUF has intercepts only for uint4 and uint5 codes with no offset")
        head = np.hstack([_bytes("scales", scale, HALF), _bytes("intercepts", intercept, HALF)])
        return f"Q{max(storage.bits, 4)}_1", _blocks(head, steps, max(storage.bits, 4))
    low, high = steps.min(1, keepdims=True), steps.max(1, keepdims=True)
    for bits in (bits for bits in (4, 5, 8) if bits >= storage.bits):
        middle = 1 << bits - 1
        sign = np.where(high < middle, np.int16(1), np.int16(-1))
        if (np.minimum(low * sign, high * sign) >= -middle).all() and (
            np.maximum(low * sign, high * sign) < middle
        ).all():
            head = _bytes("scales", np.where((scale == 0) & (bits < 8), np.float32(-0.0), scale * sign), HALF)
            return f"Q{bits}_0", _blocks(head, steps * sign + middle * (bits < 8), bits)
    raise ValueError("GGUF has no offsets, and without them its codes need more than 8 bits")


def _bytes(name: str, values: Array, dtype: DType) -> Array:
    if not scales.holds(values, dtype):
        kind = scales.NAMES[dtype]
        raise ValueError(
            f"GGUF has only {kind} {name} for it, which would round these; "
            f"quantize with a scheme, such as 'q8_0', or with scale_dtype={kind!r}"
        )
    return np.ascontiguousarray(narrowed(values, dtype)).view(np.uint8)


def _blocks(head: Array, codes: Array, bits: int) -> Array:
    codes = codes.astype(np.uint8)
    if bits == 8:
        return np.hstack([head, codes])
    return np.hstack([head, *[_stacked(codes >> 4, 1, 1)] * (bits == 5), _stacked(codes, 16, 4)])
