"""The kernel that a runtime chooses for a TFLite layer, where its operands' grids alone do not tell."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtimes import litert_default, micro
from .graph import Node


def rounding_for(node: Node, rounding: Any) -> Any:
    """What to give qarray's function for that layer of a model which is run with `rounding`."""
    is_wide = node.outputs[0].storage == "int16"
    has_narrow_sums = is_wide and node.operator in ("CONV_2D", "FULLY_CONNECTED") and _has_narrow_bias(node)
    if rounding == "litert-default":
        if has_narrow_sums or (is_wide and node.operator == "ADD" and not _is_plain_sum(node)):
            return litert_default.IN_VECTORS
        if is_wide and node.operator in ("ADD", "SUB", "TRANSPOSE_CONV"):
            return "litert"
        if node.operator == "TRANSPOSE_CONV" and _has_gaps(node):
            return "litert"
    elif rounding in ("tflite-micro", "cmsis-nn"):
        if has_narrow_sums:
            return micro.WITH_32_BIT_SUMS
        if node.operator == "RELU6":
            return micro.WITH_RELU6
    return rounding


def _is_plain_sum(node: Node) -> bool:
    """LiteRT has no vector loop for an operand that is broadcast, or for scales that are powers of two."""
    operands = [x for x in node.inputs if x is not None]
    powers = np.log2([x.qtype.scale for x in (*operands, *node.outputs) if x.qtype])
    has_powers = getattr(node.options, "potScaleInt16", False) and (abs(powers - np.rint(powers)) < 1e-3).all()
    return bool(has_powers) or len({x.shape for x in operands}) > 1


def _has_gaps(node: Node) -> bool:
    """XNNPACK leaves a transposed convolution with "same" padding whose kernel is smaller than its stride."""
    weights, options = node.inputs[1], node.options
    if weights is None or options is None:
        return False
    return options.padding == 0 and (weights.shape[1] < options.strideH or weights.shape[2] < options.strideW)


def _has_narrow_bias(node: Node) -> bool:
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    return bias.storage == "int32" if bias else getattr(node.options, "quantizedBiasType", 0) == 2
