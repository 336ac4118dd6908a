"""The founding kernels of Arm Compute Library and gemmlowp, bit for bit, on plain ndarrays."""

from .._interop.runtimes.multiplier import Multiplier
from ._calls import validate
from ._gemm import gemm, gemm_packed, interleave4x4, transpose1xw
from ._local import col2im, im2col, locally_connected_matmul, reshape_weights
from ._output_stage import output_stage, quantize_multiplier

__all__ = [
    "Multiplier",
    "col2im",
    "gemm",
    "gemm_packed",
    "im2col",
    "interleave4x4",
    "locally_connected_matmul",
    "output_stage",
    "quantize_multiplier",
    "reshape_weights",
    "transpose1xw",
    "validate",
]
