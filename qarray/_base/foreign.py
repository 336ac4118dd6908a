"""Other libraries' arrays as ndarrays of NumPy's own types."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """The narrow types of `ml_dtypes` and PyTorch are widened, which keeps every value."""
    if type(value) is not np.ndarray:
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            value = _of_torch(value)
        elif hasattr(type(value), "__dlpack__") and not hasattr(type(value), "__array__"):
            value = np.from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.type.__module__ != "ml_dtypes" or "complex" in array.dtype.name:
        return array
    name = array.dtype.name
    return array.astype(np.uint8 if name.startswith("uint") else np.int8 if name.startswith("int") else np.float32)


def _of_torch(tensor: Any) -> Any:
    """It may be a parameter, or on a GPU."""
    tensor = tensor.detach().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4 and str(tensor.dtype) != "torch.float16"
    return (tensor.float() if is_narrow else tensor).numpy(force=True)
