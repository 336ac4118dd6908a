"""What an operator is given. Each array has one more axis in front than its tensor: the batch, or 1 for a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._array import QArray, wrap
from ..._base.checks import Array, Shape
from ..._engine import tensor as engine
from ..._engine.grid import Grid, resolve
from .graph import Node, Tensor

# A tensor has an int32 count of elements. Files need not give a result's shape, but a large one is not taken on trust.
_MOST, _MOST_UNDECLARED = (1 << 31) - 1, 1 << 28
_ACTIVATIONS = {0: None, 1: "relu", 2: (-1, 1), 3: "relu6"}
_PADDINGS = {0: "same", 1: "valid"}


class DamageError(Exception):
    """A layer that no runtime could run, as opposed to one that qarray lacks."""


def on_grid(tensor: Tensor, codes: Any) -> Any:
    """Codes, or those of a QArray, with the tensor's one scale. A tensor that has no grid is an ndarray."""
    if (qtype := tensor.qtype) is None:
        return np.asarray(getattr(codes, "codes", codes), tensor.storage)
    if qtype.axis is not None:
        raise ValueError(
            f"tensor {tensor.name!r} has several scales, which only a convolution's or a dense layer's weights may"
        )
    if not isinstance(codes, QArray):
        return QArray(codes, qtype.scale, qtype.offset, storage=qtype.storage)
    if codes._tensor.format.name != qtype.storage:
        raise ValueError(f"tensor {tensor.name!r} is {qtype.storage}, but its input is {codes.qtype.storage}")
    grid = resolve(qtype, codes.shape)
    assert isinstance(grid, Grid)
    return wrap(engine.Tensor(codes._tensor.codes, grid))


def has_scale(tensor: Tensor) -> bool:
    return tensor.qtype is not None and tensor.storage != "float32"


def count_of(values: dict[Tensor, Any]) -> int:
    """The batch's size. A tensor with no grid, such as a shape, may be given once for all."""
    return next((len(x) for x in values.values() if len(x) != 1), 1)


class Operands:
    """`kept` holds what has been made of the node's constants, so that they stay on their device."""

    def __init__(self, node: Node, values: dict[Tensor, Any], kept: dict[Any, Any], rounding: Any) -> None:
        self.node, self.rounding, self._values, self._kept = node, rounding, values, kept
        self.count = count_of({x: values[x] for x in node.inputs if x in values})
        self.out = node.outputs[0]

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def tensor(self, index: int) -> Tensor:
        if not self.has(index):
            raise ValueError(f"it lacks input {index}")
        return self.node.inputs[index]  # type: ignore[return-value]

    def __getitem__(self, index: int) -> Any:
        tensor = self.tensor(index)
        if tensor.codes is None:
            return self._values[tensor]
        return self.once(index, lambda: on_grid(tensor, self.constant(index)[None]))

    def codes(self, index: int) -> Array:
        """On the host."""
        tensor = self.tensor(index)
        x = self._values[tensor] if tensor.codes is None else tensor.codes[None]
        return np.asarray(getattr(x, "codes", x))

    def plain(self, index: int, kinds: str) -> Array:
        """An input with no scale and the result's type, which must be of one of those kinds of NumPy's."""
        tensor, x = self.tensor(index), self.codes(index)
        if has_scale(tensor) or tensor.storage != self.out.storage:
            raise ValueError(f"it is not known from {_kind(tensor)} to {_kind(self.out)}")
        if x.dtype.kind not in kinds or (x.dtype.kind == "f" and tensor.storage != "float32"):
            raise ValueError(f"it is not known for {_kind(tensor)}")
        return x

    def scales(self, index: int) -> Array:
        """Of a quantized input, with those that are zero in the file."""
        tensor = self.tensor(index)
        assert tensor.qtype is not None
        return np.where(tensor._void, np.float32(0), tensor.qtype.scale).reshape(np.shape(tensor.qtype.scale))

    def once(self, key: Any, make: Any) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def constant(self, index: int) -> Array:
        if (tensor := self.tensor(index)).codes is None:
            raise ValueError(f"its input {tensor.name!r} is not a constant")
        return tensor.codes

    def numbers(self, index: int) -> list[int]:
        return list(map(int, self.constant(index).ravel()))

    def result_shape(self, index: int) -> list[int]:
        """From that input. One that comes only at run time must be the shape that the file gives the result."""
        if self.tensor(index).codes is not None:
            return self.numbers(index)
        given, shape = np.asarray(self[index]), self.out.shape
        if given.shape[1:] != (len(shape),) or not ((given == shape) | (given == -1))[:, 1:].all():
            raise ValueError(f"its input {self.tensor(index).name!r} must hold the result's shape, {shape}")
        return list(shape)

    def check_size(self, what: str, shape: Sequence[int]) -> None:
        """For a shape that the file's numbers give, before any work is done in proportion to it."""
        if math.prod(max(n, 1) for n in shape) > min(max(self.out.size, _MOST_UNDECLARED), _MOST):
            raise DamageError(f"its {what} would have shape {tuple(shape)}, which is too large")

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.node.options, name, default)

    def axis(self, given: int, rank: int) -> int:
        """Counting the batch."""
        if not -rank <= given < rank:
            raise ValueError(f"its axis {given} is not one of {rank}")
        return int(given) % rank + 1

    def reduced_axes(self) -> Shape:
        rank = len(self.tensor(0).shape)
        return tuple(sorted({self.axis(axis, rank) for axis in self.numbers(1)})) if rank else ()

    def activation(self) -> Any:
        if (number := self.option("fusedActivationFunction")) not in _ACTIVATIONS:
            raise ValueError(f"its fused activation, number {number}, is not known")
        return _ACTIVATIONS[number]

    def geometry(self) -> dict[str, Any]:
        stride = self.option("strideH", 1), self.option("strideW", 1)
        return {"stride": stride, "padding": _PADDINGS.get(self.option("padding"), "unknown"), "layout": "NHWC"}

    def dilation(self, size: Shape) -> Shape:
        """Of a window of that size."""
        found = self.option("dilationHFactor", 1), self.option("dilationWFactor", 1)
        self.check_size("window", [(n - 1) * step + 1 for n, step in zip(size, found)])
        return found

    def cuts(self, x: Any, size: Shape) -> list[tuple[int, int]]:
        """What a transposed convolution drops at each end of the height and the width. A negative end is added."""
        self.check_size("result", shape := self.result_shape(0))
        sides = zip(x.shape[2:4], shape[1:3], size, self.geometry()["stride"])
        excesses = [(n - 1) * step + length - wanted for n, wanted, length, step in sides]
        return [(max(excess, 0) // 2, excess - max(excess, 0) // 2) for excess in excesses]

    def rows(self, x: Any) -> tuple[Any, Shape]:
        """A dense layer's input as a matrix for each sample, and the axes that its result has before the last."""
        if len(shape := self.tensor(1).shape) != 2 or self.option("weightsFormat"):
            raise ValueError("its weights must have 2 axes, and must not be shuffled")
        count, spare = divmod(math.prod(x.shape[1:]), max(shape[1], 1))
        if spare:
            raise ValueError(f"its input is not rows of {shape[1]}")
        return x.reshape(len(x), count, shape[1]), x.shape[1:-1] if self.option("keepNumDims") else (count,)

    def aligned(self, *arrays: Any) -> list[Any]:
        """So that they broadcast as their tensors do."""
        found = of_one_rank(*arrays)
        self.check_size("result", [max(lengths) for lengths in zip(*(x.shape[1:] for x in found))])
        return found

    def whole(self, index: int) -> Any:
        """For the whole batch, if it is a constant."""
        x = self[index]
        return x if len(x) == self.count else np.broadcast_to(x, (self.count, *x.shape[1:]))


def _kind(tensor: Tensor) -> str:
    return f"quantized {tensor.storage}" if has_scale(tensor) else tensor.storage


def of_one_rank(*arrays: Any) -> list[Any]:
    """Axes of length 1 are put after the batch."""
    rank = max(x.ndim for x in arrays)
    return [x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in arrays]


def merged(x: Any, rank: int) -> Any:
    """With the batch as part of the first of its tensor's axes."""
    if x.ndim != rank + 1:
        raise ValueError(f"its input must have {rank} axes; got shape {x.shape[1:]}")
    return x.reshape(len(x) * x.shape[1], *x.shape[2:])
