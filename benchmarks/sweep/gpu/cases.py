"""Operands on both sides, made on the GPU."""

from __future__ import annotations

from typing import Any

import torch
from checks import check_floats
from rows import QARRAY, shape_name

import qarray as qa

from ..cases import Case, Dice

PEER = "PyTorch float16"
WHERE = "cuda" if torch.cuda.is_available() else "cpu"
RANGES = {"int8": (-128, 128), "uint8": (0, 256), "int4": (-8, 8), "uint4": (0, 16)}
# An H100 takes 50 µs to read this many float16, or for this many multiply-adds.
ELEMENTS, PRODUCTS = 75_000_000, 18_000_000_000


def wait() -> None:
    qa.synchronize()
    if WHERE == "cuda":
        torch.cuda.synchronize()


def generator(dice: Dice) -> dict[str, Any]:
    return {"generator": torch.Generator(WHERE).manual_seed(int(dice.rng.integers(2**62))), "device": WHERE}


def codes(dice: Dice, shape: tuple[int, ...], storage: str) -> torch.Tensor:
    dtype = torch.uint8 if storage[0] == "u" else torch.int8
    return torch.randint(*RANGES[storage], shape, dtype=dtype, **generator(dice))


def resident(dice: Dice, tensor: torch.Tensor, scale: Any = 1.0, offset: Any = 0, **layout: Any) -> qa.QArray:
    scale, offset = (x.cpu().numpy() if isinstance(x, torch.Tensor) else x for x in (scale, offset))
    return qa.QArray(tensor.cpu().numpy(), scale, offset, **layout).to_device(dice.device)


def halves(dice: Dice, shape: tuple[int, ...]) -> list[Any]:
    x = torch.randn(shape, dtype=torch.float16, **generator(dice))
    return [x, resident(dice, x, storage="float16")]


def tensor(result: Any) -> torch.Tensor:
    return torch.tensor(result.codes if isinstance(result, qa.QArray) else result, device=WHERE)


def product_shape(dice: Dice, fewest_rows: int, most_rows: int) -> tuple[int, int, int]:
    m = dice.size(fewest_rows, most_rows)
    while True:
        k, n = dice.size(512, 32768), dice.size(512, 65536)
        if dice.quick or 1 <= max(k * n / ELEMENTS, m * k * n / PRODUCTS) <= 4:
            return m, k, n


def weights(dice: Dice, depth: int, columns: int, storage: str) -> tuple[str, qa.QArray, torch.Tensor]:
    """As `Dice.weights` draws them."""
    block, is_transposed, skip = dice.layout(storage)
    shape = (-(-depth // (block or depth)), columns + skip)
    stored, scale = codes(dice, (depth, columns + skip), storage), (torch.rand(shape, **generator(dice)) + 0.5) / 256
    offset = codes(dice, shape, storage) * (storage[0] == "u")
    spread = [x.repeat_interleave(block, 0)[:depth] if block else x for x in (scale, offset)]
    values = (stored.float() - spread[1]) * spread[0]
    if is_transposed:
        stored, scale, offset, values = (x.T.contiguous() for x in (stored, scale, offset, values))
    if block:
        q = resident(dice, stored, scale, offset, axis=int(is_transposed), block_size=block, storage=storage)
    else:
        q = resident(dice, stored, scale.ravel(), offset.ravel(), axis=int(not is_transposed), storage=storage)
    name = f"{storage}{f'/{block}' if block else ''}{'.T' * is_transposed}{' sliced' * bool(skip)}"
    return name, *(x.T[:, skip:] if is_transposed else x[:, skip:] for x in (q, values))


def float_product(dice: Dice, shape: tuple[int, int, int], storage: str, precision: str) -> Case:
    (name, q, values), (m, k, n) = weights(dice, *shape[1:], storage), shape
    (x, rows), w = halves(dice, dice.rows(m, k)), values.half()
    work = f"{shape_name((*x.shape, n))} float16 x {name}"

    def ours() -> qa.QArray:
        with qa.options(precision=precision):
            return rows @ q

    truth = x.double() @ values.double()
    check_floats(QARRAY, work, tensor(ours()), truth, 2.0**-11 + (2e-3 if precision == "half" else 1e-5))
    check_floats(PEER, work, x @ w, truth, 5e-3)
    return Case(work, ours if precision == "half" else lambda: rows @ q, [lambda: x @ w])
