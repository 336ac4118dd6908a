"""The queue, compiled kernels and memory. They know no operation."""
