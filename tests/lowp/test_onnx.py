"""ONNX's own node tests, and ONNX Runtime's convolution, through the public interface."""

import importlib
import warnings

import numpy as np
import pytest
from truth import assert_equal, random_qarray

import qarray as qa

onnx = pytest.importorskip("onnx")


def qtype_of(storage, scale, offset, axis=1, block_size=None):
    offset = None if offset is None else np.asarray(offset, np.int32)
    if np.size(scale) == 1 and np.size(offset) == 1:
        return qa.QType(storage, scale, offset)
    return qa.QType(
        storage, scale if np.ndim(scale) else np.full(offset.shape, scale), offset, axis=axis, block_size=block_size
    )


def wrapped(codes, scale, offset=None, axis=1, block_size=None):
    qtype = qtype_of(codes.dtype.name, scale, offset, axis, block_size)
    layout = {"axis": qtype.axis, "block_size": qtype.block_size, "storage": qtype.storage}
    return qa.QArray(codes if qtype.table is not None else codes.astype(np.int32), qtype.scale, qtype.offset, **layout)


def quantize_linear(x, scale, offset=None, output_dtype=onnx.TensorProto.UINT8, **layout):
    storage = onnx.helper.tensor_dtype_to_np_dtype(output_dtype) if offset is None else offset.dtype
    codes = qa.quantize(x, qtype_of(storage.name, scale, offset, **layout)).codes
    return [codes.view(storage) if "float" in storage.name else codes]


def dynamic_quantize_linear(x):
    q = qa.quantize(x, "uint8")
    return [q.codes, q.scale, q.offset]


def convolve(x, w, bias=None, pads=(0, 0, 0, 0), **options):
    return [qa.nn.conv2d(x, w, bias, padding=(pads[::2], pads[1::2]), **options).codes]


OPERATORS = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": lambda *inputs, **layout: [wrapped(*inputs, **layout).dequantize()],
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": lambda a, b, za, zb: [(wrapped(a, 1, za, 0) @ wrapped(b, 1, zb)).codes],
    "QLinearMatMul": lambda *x: [
        qa.matmul(wrapped(*x[:3]), wrapped(*x[3:6]), qtype=qtype_of(x[7].dtype, *x[6:])).codes
    ],
    "ConvInteger": lambda x, w, zx, zw=None, **options: convolve(wrapped(x, 1, zx), wrapped(w, 1, zw, 0), **options),
    "QLinearConv": lambda *x: convolve(wrapped(*x[:3]), wrapped(*x[3:6], 0), qtype=qtype_of(x[7].dtype, *x[6:])),
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Importing an operator's module adds its cases. ONNX's own loader takes 15 seconds over all the others.
        for operator in OPERATORS:
            importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")
        every = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in every if case.model and len(case.model.graph.node) == 1]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_tests(device, cases, operator):
    chosen = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert chosen
    for case in chosen:
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in case.model.graph.node[0].attribute}
        for inputs, outputs in case.data_sets:
            found = OPERATORS[operator](*map(as_array, inputs), **attributes)
            for actual, expected in zip(found, map(as_array, outputs), strict=True):
                np.testing.assert_array_equal(np.float64(actual), expected.astype(np.float64), case.name)


@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions_match_onnx_runtime(device, seed):
    runtime, helper = pytest.importorskip("onnxruntime"), onnx.helper
    rng = np.random.default_rng(seed)
    groups, channels, filters = [(1, 7, 21), (3, 4, 5), (19, 1, 1)][seed % 3]
    stride, dilation, size, pads = (rng.integers(low, 4, n).tolist() for low, n in ((1, 2), (1, 2), (2, 2), (0, 4)))
    x = random_qarray(rng, "uint8", (2, groups * channels, 13, 12))
    w = qa.QArray(
        rng.integers(0, 256, (groups * filters, channels, *size), np.uint8),
        rng.uniform(0.002, 0.01, groups * filters),
        125,
        axis=0,
    )
    bias, qtype = qa.QArray(rng.integers(-5000, 5000, len(w)), x.scale * w.scale, axis=0), qa.QType("uint8", 0.2, 127)

    inputs = [
        x.codes,
        x.scale,
        np.uint8(x.offset),
        w.codes,
        w.scale,
        np.uint8(125),
        qtype.scale,
        np.uint8(127),
        bias.codes,
    ]
    names = [f"input{i}" for i in range(len(inputs))]
    node = helper.make_node("QLinearConv", names, ["y"], group=groups, strides=stride, dilations=dilation, pads=pads)
    constants = [onnx.numpy_helper.from_array(np.asarray(value), name) for value, name in zip(inputs, names)]
    graph = helper.make_graph(
        [node], "conv", [], [helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)], constants
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    expected = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {})[0]
    assert len(np.unique(expected)) > 50
    assert_equal(convolve(x, w, bias, pads, stride=stride, dilation=dilation, groups=groups, qtype=qtype)[0], expected)
