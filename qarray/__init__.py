"""Quantized arrays that drop into NumPy code."""

from . import _numpy, lowp, nn, plot  # noqa: F401
from ._array import QArray
from ._base.qtype import QType
from ._base.tracing import trace
from ._compare import compare
from ._devices import devices, synchronize
from ._io.files import load, save
from ._ops.calibrator import Calibrator
from ._ops.creation import dequantize, empty, quantize, requantize, zeros
from ._ops.elementwise import add, divide, maximum, minimum, multiply, prelu, squared_difference, subtract
from ._ops.fusion import fuse
from ._ops.matmul import matmul
from ._options import options, set_options
from .nn import topk

__version__ = "0.1.0"

__all__ = [
    "Calibrator",
    "QArray",
    "QType",
    "add",
    "compare",
    "dequantize",
    "devices",
    "divide",
    "empty",
    "fuse",
    "load",
    "lowp",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "nn",
    "options",
    "plot",
    "prelu",
    "quantize",
    "requantize",
    "save",
    "set_options",
    "squared_difference",
    "subtract",
    "synchronize",
    "topk",
    "trace",
    "zeros",
]
