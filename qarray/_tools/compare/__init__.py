"""How far quantized values lie from their reference."""

from .measuring import compare
from .report import Comparison, Comparisons

__all__ = ["Comparison", "Comparisons", "compare"]
