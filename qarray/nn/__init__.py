"""Neural-network layers on QArrays, with PyTorch's argument order. Results stay on the device."""

from ._activations import gelu, hardswish, leaky_relu, sigmoid, silu, tanh
from ._attention import scaled_dot_product_attention
from ._layers import conv2d, conv_transpose2d, linear, locally_connected2d
from ._normalization import layer_norm, rms_norm, softmax
from ._pooling import avg_pool2d, max_pool2d, mean
from ._ranking import topk

__all__ = [
    "avg_pool2d",
    "conv2d",
    "conv_transpose2d",
    "gelu",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "locally_connected2d",
    "max_pool2d",
    "mean",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "topk",
]
