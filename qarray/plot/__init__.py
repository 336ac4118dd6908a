"""Pictures of quantization, drawn with matplotlib. Each function takes ``ax=`` and returns the Axes."""

from ._arrays import error_map, ranges, values
from ._schemes import error_by_bits, error_by_block_size, error_by_tensor

__all__ = ["error_by_bits", "error_by_block_size", "error_by_tensor", "error_map", "ranges", "values"]
