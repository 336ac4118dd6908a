"""Plain data and pure functions: the layer that knows no device and no QArray."""
