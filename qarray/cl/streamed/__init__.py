"""Products on NVIDIA's tensor cores that read the weights as they lie: any width, layout and alignment."""
