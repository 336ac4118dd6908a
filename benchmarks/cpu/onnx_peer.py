"""ONNX Runtime as a peer, on every core, with all its graph optimizations and its threads free to spin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from timing import CORES, Call

ORT = "ONNX Runtime"
Arrays = Mapping[str, Any]


def model_of(nodes: Sequence[onnx.NodeProto], inputs: Arrays, constants: Arrays, result: Any) -> onnx.ModelProto:
    """A model that takes arrays like `inputs`, and gives "y" of the NumPy type `result`."""

    def declared(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "peer",
        [declared(name, array.dtype, array.shape) for name, array in inputs.items()],
        [declared("y", result, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def runner(model: onnx.ModelProto, inputs: Arrays) -> Call:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return lambda: session.run(["y"], inputs)[0]


def operator(name: str, operands: Arrays, fed: Sequence[str], result: Any, domain: str = "", **more: Any) -> Call:
    """One operator on `operands`, in their order. Those not `fed` at each call are constants, which it may pack."""
    inputs = {key: operands[key] for key in fed}
    constants = {key: array for key, array in operands.items() if key not in fed}
    node = helper.make_node(name, list(operands), ["y"], domain=domain, **more)
    return runner(model_of([node], inputs, constants, result), inputs)
