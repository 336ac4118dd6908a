"""Whole TFLite networks, run layer by layer with another runtime's integers."""

from .model import load_model

__all__ = ["load_model"]
