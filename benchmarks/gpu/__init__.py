"""The groups for an NVIDIA GPU. Operands are resident, and PyTorch makes the data and the ground truth there."""

import cpu  # noqa: F401  (it puts the examples on the path)
