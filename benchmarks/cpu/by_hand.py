"""The elementwise formula as one would write it in NumPy. It is both ground truth and a peer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import qarray as qa


class Plain(NamedTuple):
    """uint8 codes with their float32 scale and offset."""

    codes: np.ndarray
    scale: np.float32
    offset: np.float32

    @staticmethod
    def random(shape: int | tuple[int, ...], scale: float, offset: int) -> Plain:
        codes = np.random.default_rng(offset).integers(0, 256, shape, np.uint8)
        return Plain(codes, np.float32(scale), np.float32(offset))

    def values(self) -> np.ndarray:
        return (self.codes - self.offset) * self.scale

    def qarray(self) -> qa.QArray:
        return qa.QArray(self.codes, self.scale, int(self.offset))


def rounded(real: np.ndarray, scale: np.float32, offset: np.float32) -> np.ndarray:
    return np.rint(real / scale + offset).clip(0, 255).astype(np.uint8)


def fitted(real: np.ndarray) -> Plain:
    low, high = min(real.min(), 0), max(real.max(), 0)
    scale = (high - low) / np.float32(255)
    offset = np.rint(-low / scale)
    return Plain(rounded(real, scale, offset), scale, offset)
