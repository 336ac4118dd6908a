"""Hypothesis strategies and assertions for testing quantized kernels. Only the strategies need Hypothesis."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from ._assertions import assert_codes_equal, assert_within_steps
from ._call import Call

__all__ = [
    "Call",
    "accumulators",
    "activation_layers",
    "assert_codes_equal",
    "assert_within_steps",
    "conv2d_layers",
    "conv2d_operands",
    "elementwise_layers",
    "linear_layers",
    "matmul_operands",
    "pool_layers",
    "qarrays",
    "qtypes",
    "quantize_operands",
    "softmax_layers",
]

if TYPE_CHECKING or _find_spec("hypothesis"):
    from ._layers import (
        accumulators,
        activation_layers,
        conv2d_layers,
        elementwise_layers,
        linear_layers,
        pool_layers,
        softmax_layers,
    )
    from ._strategies import conv2d_operands, matmul_operands, qarrays, qtypes, quantize_operands
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ModuleNotFoundError(
                f"qarray.testing.{name} needs Hypothesis, from qarray-cl's 'testing' extra: "
                'run `pip install ".[testing]"` in the clone',
                name="hypothesis",
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
