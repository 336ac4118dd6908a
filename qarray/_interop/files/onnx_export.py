"""Writing ONNX, through the `onnx` package: a model with no inputs, whose outputs are the arrays' values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..._array import QArray
from ..._base.checks import Array
from . import atomic
from .entries import blaming, optional, unused

PRODUCER = "qarray"
_LARGEST = (1 << 31) - (1 << 20)
# The first operator sets, and their IR versions, that have blocks and that have float4.
_USUAL, _WITH_FLOAT4 = (21, 10), (23, 11)


def save(path: str, arrays: dict[str, Any], metadata: Mapping[str, str]) -> None:
    onnx = optional("onnx", "onnx", path)
    helper, taken, nodes, outputs = onnx.helper, {*arrays, ""}, [], []
    constants: list[Any] = []
    if "" in arrays or not arrays:
        raise ValueError("an ONNX model has at least one array, and none with an empty name")
    if (total := sum(array.nbytes for array in arrays.values())) > _LARGEST:
        raise ValueError(f"the arrays have {total:,} bytes, and an ONNX file holds under 2 GB")

    def constant(name: str, array: Array) -> str:
        taken.add(name)
        constants.append(onnx.numpy_helper.from_array(np.asarray(array, array.dtype.newbyteorder("=")), name))
        return name

    for name, array in arrays.items():
        with blaming(f"tensor {name!r}"):
            if not isinstance(array, QArray):
                constant(name, np.asarray(array))
                outputs.append(helper.make_tensor_value_info(name, constants[-1].data_type, array.shape))
                continue
            operator, parts, attributes = _operator(array, onnx.TensorProto.FLOAT)
            inputs = [constant(unused(f"{name}.{field}", taken), part) for field, part in parts.items()]
            nodes.append(helper.make_node(operator, inputs, [name], **attributes))
            outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape))
    has_float4 = any(onnx.TensorProto.DataType.Name(x.data_type) == "FLOAT4E2M1" for x in constants)
    opset, version = _WITH_FLOAT4 if has_float4 else _USUAL
    model = helper.make_model(
        helper.make_graph(nodes, "arrays", [], outputs, constants),
        producer_name=PRODUCER,
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=version,
    )
    helper.set_model_props(model, dict(metadata))
    with blaming("the model is past ONNX's limit of 2 GB"):
        text = model.SerializeToString()
    with atomic.replacing(path) as file:
        file.write(text)


def _operator(q: QArray, float_type: int) -> tuple[str, dict[str, Array], dict[str, Any]]:
    """What gives its values, with its inputs and attributes."""
    storage, qtype, codes = q._tensor.format, q.qtype, q.codes
    if storage.is_float:
        return "Cast", {"codes": codes.view(storage.file_dtype)}, {"to": float_type}
    if np.any(qtype.intercept) or (storage.missing is not None and (codes == storage.missing).any()):
        raise ValueError("ONNX's DequantizeLinear has no intercept, and no code for missing values")
    if not storage.is_uniform and not storage.name.startswith("float"):
        raise ValueError("ONNX's DequantizeLinear has no table of values")
    if storage.holds_sums and np.any(qtype.offset):
        raise ValueError("ONNX's DequantizeLinear has no offset for int32")
    parts = {
        "codes": codes.view(storage.file_dtype) if not storage.is_uniform else codes,
        "scale": np.asarray(qtype.scale),
    }
    if storage.is_uniform:
        wide = storage.bits if storage.bits > 8 else 8 if storage.bits > 4 else 4
        name = f"{'u' * (not storage.signed)}int{wide}"
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        parts["codes"] = codes.astype(dtype)
        if np.any(qtype.offset):
            parts["offset"] = np.asarray(qtype.offset).astype(storage.unpacked).astype(dtype)
    if parts["scale"].shape == (1,):  # ONNX Runtime takes that for a whole tensor's, and then refuses a block size
        return "DequantizeLinear", parts | {name: parts[name].reshape(()) for name in parts.keys() - {"codes"}}, {}
    layout = {"axis": qtype.axis, "block_size": qtype.block_size}
    return "DequantizeLinear", parts, {key: value for key, value in layout.items() if value is not None}
