"""What the families draw their cases with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from timing import Call

import qarray as qa

T = TypeVar("T")


class Case(NamedTuple):
    """Every call has been made once, and its result checked. The fastest of the `peers` counts."""

    work: str
    ours: Call
    peers: Sequence[Call]


class Weights(NamedTuple):
    """A `(depth, columns)` matrix, and its float32 values in the same layout."""

    name: str
    quantized: qa.QArray
    values: np.ndarray


class Dice(NamedTuple):
    rng: np.random.Generator
    quick: bool
    device: Any = None

    def pick(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def size(self, low: int, high: int) -> int:
        """Even on a logarithmic scale. Half the sizes from 64 up are multiples of 64, as those of models are."""
        n = int(math.exp(self.rng.uniform(math.log(low), math.log(high + 1))))
        n = n // 64 * 64 if n >= 64 and self.pick(False, True) else n
        return n % 67 + 1 if self.quick else n

    def product(self, most_rows: int = 4096) -> tuple[int, int, int]:
        """Rows, depth and columns, for 2**20 to 2**34 multiply-adds."""
        while True:
            shape = self.size(1, most_rows), self.size(64, 8192), self.size(16, 8192)
            if self.quick or 2**20 <= math.prod(shape) <= 2**34:
                return shape

    def shape(self, least: int, most: int) -> tuple[int, ...]:
        """Two or three axes, with about that many elements."""
        size, last = self.size(least, most), self.size(16, 16384)
        rows = self.size(2, 9) if self.quick else -(-size // last)
        batch = self.pick(1, 1, self.size(2, 16))
        return (rows, last) if batch == 1 else (batch, -(-rows // batch), last)

    def codes(self, shape: tuple[int, ...], storage: str) -> np.ndarray:
        low, high = {"int8": (-128, 128), "uint8": (0, 256), "int4": (-8, 8), "uint4": (0, 16)}[storage]
        return self.rng.integers(low, high, shape, np.int8 if low else np.uint8)

    def view(self, shape: tuple[int, ...], make: Any) -> tuple[str, list[Any]]:
        """A layout's name, and the arrays of `make(some shape)` as views of `shape` in that layout."""
        layout = self.pick("", "", "", " transposed", " sliced")
        if layout == " transposed":
            return layout, [x.swapaxes(-1, -2) for x in make((*shape[:-2], shape[-1], shape[-2]))]
        skip = self.size(1, 40) if layout else 0
        return layout, [x[..., skip:] for x in make((*shape[:-1], shape[-1] + skip))]

    def rows(self, count: int, depth: int) -> tuple[int, ...]:
        """The shape of a left factor: some have a batch axis."""
        batches = [n for n in (2, 3, 4, 5, 8) if count % n == 0 and count > n]
        return (n := self.pick(*batches), count // n, depth) if batches and self.pick(False, True) else (count, depth)

    def layout(self, storage: str) -> tuple[int | None, bool, int]:
        """Of weights: any block, whether they are stored transposed, and the columns that are cut off."""
        block = self.pick(32, 32, 64, 128, *[None] * (1 if "4" in storage else 8))
        return block, self.pick(False, True), self.pick(0, 0, 0, self.size(1, 40))

    def weights(self, depth: int, columns: int, storage: str) -> Weights:
        """With a scale per column or per block, stored either way round, and perhaps cut from a larger matrix."""
        block, is_transposed, skip = self.layout(storage)
        codes = self.codes((depth, columns + skip), storage)
        scale = self.rng.uniform(0.5, 1.5, (-(-depth // (block or depth)), columns + skip)).astype(np.float32)
        offset = self.codes(scale.shape, storage) if storage[0] == "u" else np.zeros(scale.shape, np.int8)
        spread = [x.repeat(block, 0)[:depth] if block else x for x in (scale, offset)]
        values = (codes.astype(np.float32) - spread[1]) * spread[0]
        if is_transposed:
            codes, scale, offset, values = (np.ascontiguousarray(x.T) for x in (codes, scale, offset, values))
        if block:
            quantized = qa.QArray(codes, scale, offset, axis=int(is_transposed), block_size=block, storage=storage)
        else:
            quantized = qa.QArray(codes, scale.ravel(), offset.ravel(), axis=int(not is_transposed), storage=storage)
        quantized, values = (x.T[:, skip:] if is_transposed else x[:, skip:] for x in (quantized, values))
        name = f"{storage}{f'/{block}' if block else ''}{'.T' * is_transposed}{' sliced' * bool(skip)}"
        return Weights(name, quantized, values)
