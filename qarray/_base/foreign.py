"""Other libraries' arrays as ndarrays of NumPy's own types."""

from __future__ import annotations

import opcode
import sys
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The attributes by which the CF conventions describe packed data.
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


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


def dtype_name(value: Any) -> str:
    """Such as "float32", for any library's array and either byte order. It is empty for what has no dtype."""
    dtype = getattr(value, "dtype", "")
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


def as_codes(value: Any, storage: Any) -> NDArray[Any]:
    """Floats of 8 bits or fewer stay as they are, unless they are for another storage: their bits are the codes."""
    name = dtype_name(value)
    if not name.startswith(("float8", "float4")) or storage not in (None, name):
        return as_array(value)
    import ml_dtypes

    return value if isinstance(value, np.ndarray) else as_array(value).astype(getattr(ml_dtypes, name))


def _of_torch(tensor: Any) -> Any:
    """It may be a parameter, or on a GPU."""
    tensor = tensor.detach().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4 and str(tensor.dtype) != "torch.float16"
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def is_labelled(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return isinstance(value, (getattr(xarray, "DataArray", ()), getattr(xarray, "Variable", ())))


def unlabelled(value: Any) -> Any:
    """The array inside one of xarray's."""
    return value.data if is_labelled(value) else value


def relabelled(like: Any, array: Any) -> Any:
    """With the labels of that DataArray or Variable. How a file packed its old values no longer holds."""
    result = like.copy(deep=False, data=array)
    result.encoding = {key: x for key, x in like.encoding.items() if key not in (*PACKING, "dtype")}
    return result


def refuse_shuffle(caller: FrameType) -> None:
    """NumPy's `shuffle` swaps the rows of anything but an ndarray as if they were copies, and so duplicates some.

    It is compiled code, so the frame that seems to assign a row is in the middle of calling it.
    """
    code = caller.f_code
    if "shuffle" in code.co_names and "CALL" in opcode.opname[code.co_code[caller.f_lasti]]:
        raise TypeError("NumPy cannot shuffle a QArray's rows in place; write q = q[rng.permutation(len(q))]")
