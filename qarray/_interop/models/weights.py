"""Rounding one layer's weights and bias, from what calibration saw of its inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._array import QArray
from ..._base.checks import Array
from ..._engine import feedback
from ..._engine.grid import Grid, resolve
from ..._formats.qtype import QType
from ..._ops.creation import quantize
from .network import Node
from .onnx_operators import geometry, images

_MOST_STEPS = 1 << 30  # of a bias, which leaves the other half of int32 to the sums


class Rounded(NamedTuple):
    """The `bias` has been corrected for the mean error of the weights."""

    weights: QArray
    bias: Array | None


class Product:
    """Sees the weights as (groups, outputs, inputs), and keeps the mean of the rows that they multiply.

    With `has_moments` it also keeps the rows' second moments. It keeps neither for a ConvTranspose.
    """

    def __init__(self, node: Node, weights: Array, bias: Array | None, has_moments: bool) -> None:
        self._node, self._weights, self._bias, self._has_moments = node, weights, bias, has_moments
        self._axis = 1 if node.op in ("MatMul", "ConvTranspose") else 0
        self._groups = node.attributes.get("group", 1) if node.op == "Conv" else 1
        self._total, self._count, self._moments = np.zeros(()), 0, np.zeros(())

    def update(self, x: Array) -> None:
        if self._node.op == "ConvTranspose" or not x.size:
            return
        x = x.T if self._node.attributes.get("transA") else np.atleast_2d(x)
        rows = self._rows(x.sum(0, keepdims=True))
        self._total, self._count = self._total + rows.sum(1, np.float64), self._count + len(x) * rows.shape[1]
        if self._has_moments:
            parts = np.array_split(x, min(len(x), -(-len(x) * rows.size >> 24)))
            self._moments = sum((part.mT @ part for part in map(self._rows, parts)), self._moments)

    def _rows(self, x: Array) -> Array:
        """As (groups, rows, inputs)."""
        if self._node.op != "Conv":
            return x.reshape(1, -1, x.shape[-1])
        given = {name: x for name, x in self._node.attributes.items() if name not in ("group", "kernel_shape")}
        windows, size = geometry(x.shape, self._weights.shape[2:], **given), images(self._weights).shape[2:]
        (down, across), (high, wide) = windows["stride"], windows["dilation"]
        padded = np.pad(images(x), ((0, 0), (0, 0), *windows["padding"]))
        patches = sliding_window_view(padded, ((size[0] - 1) * high + 1, (size[1] - 1) * wide + 1), (2, 3))
        patches = patches[:, :, ::down, ::across, ::high, ::wide].transpose(0, 2, 3, 1, 4, 5)
        return patches.reshape(-1, self._groups, self._weights[0].size).swapaxes(0, 1)

    def rounded(self, storage: str, method: str, input_scale: float | None) -> Rounded:
        """Codes are symmetric, without the lowest, which runtimes forbid. Given `input_scale`, the bias fits int32."""
        moved, top = np.moveaxis(self._weights, self._axis, 0), QType(storage)._storage.high
        w = moved.reshape(len(moved), -1)
        fit = quantize(w, storage, axis=0, method="search" if method == "gptq" else method)
        scale = np.abs(fit.scale)
        if input_scale is not None and self._bias is not None:
            least = abs(self._bias).reshape(-1, len(w)).max(0) / np.float64(input_scale) / _MOST_STEPS
            # A channel of zeros takes any scale, so it gets one that keeps its bias exact.
            scale = np.where(w.any(1) | (least == 0), np.maximum(scale, least), least * 64).astype(np.float32)
        codes = np.rint(w / scale[:, None])
        for rows, moments in zip(
            np.split(np.arange(len(w)), self._groups), self._moments if self._moments.ndim else ()
        ):
            if moments.any():
                grid = resolve(QType(storage, scale[rows], axis=0), w[rows].shape)
                assert isinstance(grid, Grid)
                codes[rows] = feedback.rounded(
                    w[rows], grid, 1, feedback.damped(moments.astype(np.float64)), "half_even"
                )
        codes, bias = np.clip(codes, -top, top), self._bias
        if bias is not None and self._count:
            errors = (w - codes * scale[:, None]).reshape(self._groups, -1, w.shape[1])
            bias = (bias + (errors @ (self._total / self._count)[..., None]).ravel()).astype(np.float32)
        whole = np.moveaxis(codes.reshape(moved.shape), 0, self._axis).astype(np.int16 if top > 127 else np.int8)
        return Rounded(QArray(whole, scale, axis=self._axis, storage=storage), bias)
