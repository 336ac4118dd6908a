"""Quantized tensors as plain records, and how their results are computed. It knows no QArray."""
