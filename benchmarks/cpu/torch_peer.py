"""PyTorch's quantized operators as an optional peer."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any

import numpy as np
from timing import CORES, Call

import qarray as qa

TORCH = "PyTorch"


def available() -> bool:
    if importlib.util.find_spec("torch") is None:
        print("  PyTorch is not installed, so it is left out.")
        return False
    return True


def _tensor(codes: np.ndarray, scale: float, offset: int) -> Any:
    import torch

    torch.set_num_threads(CORES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that quantized tensors are deprecated
        return torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), float(scale), int(offset))


def codes_of(result: Any) -> np.ndarray:
    return result.int_repr().numpy()


def linear(a: np.ndarray, offset: int, b: np.ndarray, out: qa.QType) -> Call:
    """uint8 `a` times int8 `b`, both of scale 1. It has no way to give the accumulators."""
    import torch

    left, packed = _tensor(a, 1, offset), torch.ops.quantized.linear_prepack(_tensor(b.T.copy(), 1, 0), None)
    grid = float(out.scale), int(out.offset)
    return lambda: torch.ops.quantized.linear(left, packed, *grid)


def binary(name: str, a: qa.QArray, b: qa.QArray, out: qa.QType) -> Call:
    import torch

    operands = [_tensor(q.codes.copy(), q.scale, q.offset) for q in (a, b)]
    function, grid = getattr(torch.ops.quantized, name), (float(out.scale), int(out.offset))
    return lambda: function(*operands, *grid)
