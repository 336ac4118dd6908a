"""Batches of sample inputs, and a float network's tensors for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._base import checks
from ..._base.checks import Array
from .network import Network
from .steps import step_of

Batch = list[Array]


def listed(batches: Iterable[Any], names: Sequence[str] | None = None) -> list[Batch]:
    """Each as a list of arrays, with floats as float32. A dict needs the inputs' `names`."""
    if not isinstance(batches, Iterable) or isinstance(batches, (str, bytes)):
        raise TypeError(f"batches must be an iterable of batches of inputs; got {type(batches).__name__}")
    found = []
    for i, batch in enumerate([batches] if hasattr(batches, "shape") or isinstance(batches, Mapping) else batches):
        if isinstance(batch, Mapping):
            if names is None or set(batch) != set(names):
                raise ValueError(f"batch {i} has the keys {list(batch)}, but the inputs are {names or 'not named'}")
            batch = tuple(batch[name] for name in names)
        is_several = isinstance(batch, (tuple, list)) and all(hasattr(x, "shape") for x in batch)
        arrays = [np.asarray(checks.real_array(f"batch {i}", x)) for x in (batch if is_several else [batch])]
        if not all(x.size and x.ndim for x in arrays) or not arrays:
            raise ValueError(f"batch {i} has no samples along a first axis")
        is_lent = not isinstance(batches, (Sequence, np.ndarray))  # a reader may fill the same buffer again
        found.append([x.astype(np.float32 if x.dtype.kind == "f" else x.dtype, copy=is_lent) for x in arrays])
    if not found:
        raise ValueError("batches is empty; it must hold some sample inputs")
    return found


class Floats:
    """Runs a float network node by node."""

    def __init__(self, network: Network) -> None:
        self.network, self.steps = network, [step_of(node, network, {}) for node in network.nodes]

    def start(self, batch: Batch) -> dict[str, Any]:
        return {**self.network.constants, **dict(zip(self.network.inputs, batch)), "": None}

    def run(self, index: int, operands: Sequence[Any]) -> dict[str, Any]:
        step = self.steps[index]
        try:
            return dict(zip(step.node.outputs, map(np.asarray, step(operands, "onnxruntime"))))
        except ValueError as error:
            raise ValueError(f"cannot run {step.node.op} {step.node.name!r}: {error}") from None
