"""Small float ONNX graphs, and ONNX Runtime's quantizers and results for them."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization


class Builder:
    """`b.Relu(x)` adds a node and gives its result's name. Arrays and lists among the inputs become constants."""

    def __init__(self, seed=0):
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(seed)

    def normal(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]) + 1)).astype(np.float32)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            name, names = f"{op}{len(self.nodes)}", []
            for x in inputs:
                names.append(x if isinstance(x, str) else f"c{len(self.constants)}")
                if not isinstance(x, str):
                    self.constants.append(numpy_helper.from_array(np.asarray(x), names[-1]))
            results = [f"{name}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def save(self, path, inputs, outputs, opset=17):
        """`inputs` has a shape for each float input, or an array like it."""
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, np.ndarray)
            else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x)
            for name, x in inputs.items()
        ]
        graph = helper.make_graph(
            self.nodes, "g", infos, [onnx.ValueInfoProto(name=x) for x in outputs], self.constants
        )
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in domains)]
        onnx.save(
            onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10)), path
        )
        return path


def convolutional(path, batch="n"):
    """Residual, depthwise and gated blocks on (n, 3, 12, 12)."""
    b, same = Builder(), {"pads": [1] * 4}
    x = b.Conv("x", b.normal(8, 3, 3, 3), **same)
    x = b.BatchNormalization(x, 1 + b.normal(8) / 4, b.normal(8) / 4, b.normal(8) / 4, 1 + abs(b.normal(8)))
    x = b.MaxPool(b.Relu(x), kernel_shape=[3, 3], strides=[2, 2], **same)
    y = b.Clip(b.Conv(x, b.normal(8, 1, 3, 3), b.normal(8), group=8, **same), np.float32(0), np.float32(6))
    x = b.Relu(b.Add(x, b.Conv(y, b.normal(8, 8, 1, 1), b.normal(8))))
    x = b.Mul(x, b.Sigmoid(b.Conv(b.GlobalAveragePool(x), b.normal(8, 8, 1, 1), b.normal(8))))
    x = b.Concat(x, b.LeakyRelu(b.Conv(x, b.normal(4, 8, 3, 3), auto_pad="SAME_UPPER"), alpha=0.1), axis=1)
    x = b.Flatten(b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]))
    x = b.Relu(b.Gemm(x, b.normal(16, 108), b.normal(16), transB=1))
    return b.save(path, {"x": [batch, 3, 12, 12]}, [b.MatMul(x, b.normal(5, 16).T)])


def encoder(path):
    """Attention and a feed-forward block on (n, positions, 16)."""
    b = Builder()

    def dense(x, m, n):
        return b.Add(b.MatMul(x, b.normal(n, m).T), b.normal(n) / 4)

    split = b.Concat(b.Slice(b.Shape("x"), [0], [2]), [2, 8], axis=0)
    q, k, v = (
        b.Transpose(b.Reshape(dense("x", 16, 16), split), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mixed = b.MatMul(b.Softmax(b.Div(b.MatMul(q, k), np.float32(8**0.5))), v)
    x = b.Add("x", dense(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 16]), 16, 16))
    x = b.LayerNormalization(x, 1 + b.normal(16) / 4, b.normal(16) / 4)
    y = dense(x, 16, 32)
    y = b.Mul(y, b.Add(b.Erf(b.Div(y, np.float32(2**0.5))), np.float32(1)))
    return b.save(path, {"x": ["n", "positions", 16]}, [b.Add(x, dense(y, 32, 16))])


def static(source, path, batches, form="QDQ", activations="QUInt8", **more):
    feeds = ({"x": x} for x in batches)
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            source,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType[activations],
            **{"per_channel": True} | more,
        )
    finally:
        logging.disable(logging.NOTSET)
    return path


def run(path, feeds, also=()):
    """ONNX Runtime's outputs, and the tensors named in `also`, by name. Its 8-bit kernels take int8 too."""
    model, settings = onnx.load(path), onnxruntime.SessionOptions()
    names = [x.name for x in model.graph.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in also if name not in names)
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.add_session_config_entry("session.qdqisint8allowed", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds)))


def is_exact_here():
    """Without VNNI, ONNX Runtime's own sums of pairs saturate."""
    return np._core._multiarray_umath.__cpu_features__.get("AVX512VNNI")


def integers(model):
    return [x.name for layer in model.layers for x in layer.outputs if x.storage in ("int8", "uint8")]
