"""Whole networks, from TFLite and ONNX files and from the quantizer, run with another runtime's integers."""

from .loading import load_model
from .quantizer import quantize_model

__all__ = ["load_model", "quantize_model"]
