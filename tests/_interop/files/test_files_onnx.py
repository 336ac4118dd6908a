"""ONNX weights have the values that ONNX Runtime computes from them, or that its quantizer started from."""

import os

import numpy as np
import pytest

import qarray as qa

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.usefixtures("host")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(" "), output.split(" "), **attributes)


def graph(nodes, constants, inputs=None, outputs="y"):
    given = [helper.make_tensor_value_info(name, 1, shape) for name, shape in (inputs or {}).items()]
    results = [helper.make_tensor_value_info(name, 1, None) for name in outputs.split()]
    tensors = [from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(nodes, "test", given, results, tensors)


def model(*args, **kwargs):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph(*args, **kwargs), opset_imports=opsets, ir_version=10)


def run(built, **inputs):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    return ort.InferenceSession(built.SerializeToString(), options).run(None, inputs)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Modèle 1.ONNX"


@pytest.fixture
def load(path):
    def through_a_file(built):
        path.write_bytes(built.SerializeToString())
        return qa.load(path)

    return through_a_file


def codes(kind, shape, seed=0):
    info = ml_dtypes.iinfo(kind)
    return np.random.default_rng(seed).integers(info.min, info.max + 1, shape).astype(kind)


def scales(shape):
    return np.random.default_rng(0).uniform(0.01, 1, shape).astype(np.float32)


@pytest.mark.parametrize("kind", ["int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"])
def test_dequantize_linear(load, kind):
    for shape, attributes in (((), {}), ((7,), {}), ((3,), {"axis": -2}), ((3, 2), {"block_size": 4})):
        scale = scales(shape)
        if shape:
            scale.flat[:2] = -0.5, 0
        zero = np.zeros(shape, kind) if kind == "int32" else codes(kind, shape, 1)
        constants = {"w": codes(kind, (3, 7)), "s": scale, "z": zero}
        built = model([node("DequantizeLinear", "w s z", **attributes)], constants)
        [(name, loaded)] = load(built).items()
        assert (name, loaded.qtype.storage, loaded.qtype.block_size) == ("w", kind, attributes.get("block_size"))
        np.testing.assert_array_equal(loaded.dequantize(), run(built), strict=True)


def test_constant_nodes_transposes_and_branches(load):
    weight = helper.make_tensor("", onnx.TensorProto.INT4, (3, 3), range(-8, 1))
    nodes = [
        helper.make_node("Constant", [], ["w"], value=weight),
        helper.make_node("Constant", [], ["s"], value_floats=[1.0, 2.0, 4.0]),
        helper.make_node("Constant", [], ["yes"], value=from_array(np.array(True))),
    ]
    epilogue = graph([node("Transpose", "w", "t"), node("DequantizeLinear", "t s", "a")], {}, outputs="a")
    other = graph([node("DequantizeLinear", "v k", "b")], {"v": np.int8([[3]]), "k": np.float32(2)}, outputs="b")
    built = model([*nodes, node("If", "yes", then_branch=epilogue, else_branch=other)], {})
    loaded = load(built)
    assert list(loaded) == ["w", "v"] and loaded["w"].qtype.axis == 0 and loaded["v"][0, 0] == 6
    np.testing.assert_array_equal(loaded["w"].dequantize().T, run(built))


@pytest.mark.parametrize("kind", ["int8", "uint4"])
def test_float_weights_that_the_graph_quantizes(load, kind):
    constants = {"w": np.float32([[0.25, 0.75, -900], [3, 5, 900]]), "s": np.float32([0.5, 2])}
    nodes = [node("QuantizeLinear", "w s z", "q", axis=0), node("DequantizeLinear", "q s z", axis=0)]
    built = model(nodes, constants | {"z": np.array([3, 1], kind)})
    loaded = load(built)
    assert loaded["q"].qtype.storage == kind and type(loaded["w"]) is np.ndarray
    np.testing.assert_array_equal(loaded["q"].dequantize(), run(built))


def test_what_no_qarray_holds(load):
    constants = {"f8": np.array([1.5, -3], ml_dtypes.float8_e4m3fn), "twice": np.int8([1, 2]), "s": np.float32(2)}
    constants |= {"t": np.float32(3), "bf": np.array([1.5], ml_dtypes.bfloat16), "i4": np.array([-8], "int4")}
    with pytest.warns(UserWarning, match="'twice' is as stored"):
        loaded = load(model([node("DequantizeLinear", inputs) for inputs in ("f8 s", "twice s", "twice t")], constants))
    expected = constants | {"f8": np.float32([3, -6]), "bf": np.float32([1.5]), "i4": np.int8([-8])}
    assert loaded.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), values, strict=True)


@pytest.mark.parametrize("style", ["dynamic", "QOperator", "QDQ"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtimes_quantizer(path, style, per_channel):
    tools = pytest.importorskip("onnxruntime.quantization")
    rng = np.random.default_rng(0)
    shapes = {"conv": (4, 4, 1, 1), "bias": (4,), "matmul": (4, 4), "gemm": (4, 4), "shift": (4,), "table": (9, 4)}
    weights = {name: np.float32(rng.normal(size=s) * 3 ** rng.normal(size=s[-1])) for name, s in shapes.items()}
    nodes = [node("Conv", "x conv bias", "a"), node("Flatten", "a", "b"), node("MatMul", "b matmul", "c")]
    nodes += [node("Gemm", "c gemm shift", "d", transB=1), node("ArgMax", "d", "i", axis=1, keepdims=0)]
    built = model([*nodes, node("Gather", "table i", "e"), node("Add", "d e")], weights, {"x": (1, 4, 1, 1)})
    options = {"per_channel": per_channel, "weight_type": tools.QuantType.QInt8}
    if style == "dynamic":
        tools.quantize_dynamic(built, path, **options)
    else:
        batches = iter([{"x": scales((1, 4, 1, 1))}, None])
        reader = type("Reader", (), {"get_next": lambda self: next(batches)})()
        tools.quantize_static(built, path, reader, quant_format=tools.QuantFormat[style], **options)
    loaded = qa.load(path)
    for name in ("conv", "matmul", "gemm", "table", *(("bias", "shift") if style != "dynamic" else ())):
        # The dynamic quantizer turns Gemm into MatMul, on a transposed weight that it may rename.
        [q] = (array for key, array in loaded.items() if key.replace("_Transposed", "") == f"{name}_quantized")
        expected = weights[name].T if (style, name) == ("dynamic", "gemm") else weights[name]
        step = q.scale if q.qtype.axis is None else np.moveaxis(np.array(q.scale, ndmin=q.ndim), -1, q.qtype.axis)
        assert (np.abs(q.dequantize() - expected) <= 0.501 * step).all(), name
    assert (loaded["matmul_quantized"].qtype.axis == 1) == per_channel


def test_fused_products(load):
    constants = {"w": codes("uint8", (5, 5)), "s": scales(5), "z": codes("uint8", 5, 1)}
    fused = [node("DynamicQuantizeMatMul", "x w s z", domain="com.microsoft")]
    split = [node("DynamicQuantizeLinear", "x", "q k o")]
    split += [node("MatMulIntegerToFloat", "q w k s o z", domain="com.microsoft")]
    for nodes in (fused, split):
        built = model(nodes, constants, {"x": (5, 5)})
        np.testing.assert_allclose(load(built)["w"].dequantize(), run(built, x=np.eye(5, dtype="f4")), rtol=1e-6)


@pytest.mark.parametrize(("op", "neutral"), [("QLinearAdd", 0), ("QLinearMul", 1)])
def test_elementwise_operators(load, op, neutral):
    constants = {"w": codes("uint8", 9), "s": np.float32(0.5), "z": np.uint8(7)}
    constants |= {"n": np.uint8([4 * neutral]), "k": np.float32(0.25), "o": np.uint8(0)}
    built = model(
        [node(op, "n k o w s z s z", "q", domain="com.microsoft"), node("DequantizeLinear", "q s z")], constants
    )
    loaded = load(built)
    assert loaded["n"][0] == neutral
    np.testing.assert_array_equal(loaded["w"].dequantize(), run(built))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("inputs", ["x w s", "x w s z"])
def test_matmul_n_bits(load, bits, inputs):
    constants = {"w": codes("uint8", (5, 3, 2 * bits)), "s": scales(15) - 0.5}
    constants |= {"z": codes("uint8", 5 * -(-3 * bits // 8), 1)} if "z" in inputs else {}
    product = node("MatMulNBits", inputs, domain="com.microsoft", K=41, N=5, bits=bits, block_size=16)
    built = model([product], constants, {"x": (41, 41)})
    [loaded] = load(built).values()
    assert (loaded.qtype.storage, loaded.qtype.axis, loaded.qtype.block_size) == (f"uint{bits}", 0, 16)
    np.testing.assert_allclose(loaded.dequantize(), run(built, x=np.eye(41, dtype="f4")), atol=1e-4)


@pytest.mark.parametrize("kind", ["int4", "uint4"])
@pytest.mark.parametrize("inputs", ["w i s", "w i s z"])
def test_gather_block_quantized(load, kind, inputs):
    constants = {"w": codes(kind, (3, 32)), "i": np.arange(3), "s": scales((3, 2))}
    constants |= {"z": codes(kind, (3, 2), 1)} if "z" in inputs else {}
    built = model([node("GatherBlockQuantized", inputs, domain="com.microsoft", block_size=16)], constants)
    np.testing.assert_array_equal(load(built)["w"].dequantize(), run(built))


def small():
    constants = {"w": codes("int4", (3, 7)), "s": scales(7)}
    return model([node("DequantizeLinear", "w s")], constants)


def test_external_data(tmp_path):
    home, blobs, built = tmp_path / "modèle 1", tmp_path / "blobs", small()
    expected, path = run(built), home / "model.onnx"
    home.mkdir(), blobs.mkdir()
    onnx.save(built, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(qa.load(path)["w"].dequantize(), expected)
    data, whole = (home / "weights").read_bytes(), path.read_bytes()
    (blobs / "weights").write_bytes(data)
    (home / "short").write_bytes(data[:-1])
    cases = {"../blobs/weights": "outside", str(blobs / "weights"): "outside", "none": "no such", "short": "would end"}
    if os.name == "posix":
        (home / "link").symlink_to(blobs / "weights")
        cases["link"] = "outside"
    for location, cause in cases.items():
        for tensor in built.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(built.SerializeToString())
        with pytest.raises(ValueError, match=rf"model\.onnx: tensor .*{cause}"):
            qa.load(path)
    if os.name == "posix":  # as in Hugging Face's cache
        (blobs / "model").write_bytes(whole)
        for link, target in ((path, "model"), (home / "weights", "weights")):
            link.unlink()
            link.symlink_to(blobs / target)
        np.testing.assert_array_equal(qa.load(path)["w"].dequantize(), expected)


def test_bad_files(path):
    data = small().SerializeToString()
    cases = [(data[:size], "truncated") for size in range(1, len(data) - 25)] + [(b"name,weight\n", "not valid ONNX")]
    for change, cause in (
        (lambda built: built.graph.node[0].ClearField("output"), "DequantizeLinear node '' has no output"),
        (lambda built: setattr(built, "ir_version", 999), "IR version 999"),
        (lambda built: built.graph.initializer[0].dims.append(1 << 40), "'w'.* but it has 11"),
        (lambda built: built.graph.initializer[0].ClearField("raw_data"), "'w'.* but it has 0"),
        (lambda built: setattr(built.graph.initializer[0], "data_type", 99), "type number 99"),
        (lambda built: built.graph.initializer[0].dims.reverse(), r"'w'.* scales of shape \(3,\)"),
    ):
        change(built := small())
        cases.append((built.SerializeToString(), cause))
    for damaged, cause in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"Modèle 1.ONNX: .*{cause}"):
            qa.load(path)


@pytest.mark.model
def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        paths = [hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{end}.onnx") for end in ("", "_quantized")]
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    floats = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(paths[0]).graph.initializer}
    loaded = {name.removesuffix("_quantized"): array for name, array in qa.load(paths[1]).items()}
    assert loaded.keys() == floats.keys()
    assert sum(isinstance(array, qa.QArray) for array in loaded.values()) == 6 * 6 + 3
    for name, array in loaded.items():
        assert (np.abs(np.asarray(array) - floats[name]) <= getattr(array, "scale", 0)).all(), name


def n_bits(inputs="x w s", columns=5, **attributes):
    product = node("MatMulNBits", inputs, domain="com.microsoft", K=32, N=columns, block_size=16, **attributes)
    constants = {"w": codes("uint8", (columns, 2, 8)), "s": scales(2 * columns), "g": np.int32([1, 0] * 16)}
    return model([product], constants | {"z": codes("uint8", columns)})


def gathering(kind, scale_shape, **attributes):
    gather = node("GatherBlockQuantized", "w i s", domain="com.microsoft", **attributes)
    return model([gather], {"w": np.ones((4, 32), kind), "s": scales(scale_shape), "i": np.int64([0])})


PAIR = {"w": np.float32([1, 2]), "s": np.float32(0.5)}
DOUBTFUL = {
    "weight_prepacked": n_bits(weight_prepacked=1),
    "attribute later_idea": n_bits(later_idea=1),
    "scale from MatMulNBits": n_bits("x w s  g"),
    "scale from GatherBlockQuantized": gathering(ml_dtypes.float8_e4m3fn, (4, 1), block_size=0),
    "cannot tell its scale": gathering(ml_dtypes.float8_e4m3fn, (1, 2), block_size=16),
    "precision": model([node("QuantizeLinear", "w s", precision=10)], PAIR),
    "qonnx.custom_op.general.Quant": model([node("Quant", "w s s s", domain="qonnx.custom_op.general")], PAIR),
    "DynamicQuantizeLSTM": model([node("DynamicQuantizeLSTM", "x w", domain="com.microsoft")], {"w": np.int8([1, 2])}),
    "own.Layer": model([node("Layer", "x w", domain="own")], {"w": np.int8([1, 2])}),
}


@pytest.mark.parametrize("cause", DOUBTFUL)
def test_what_is_not_understood_is_named(path, cause):
    path.write_bytes(DOUBTFUL[cause].SerializeToString())
    with pytest.warns(UserWarning, match=f"tensor '[wy]' is (as stored|left out).*{cause}"):
        loaded = qa.load(path)
    assert "y" not in loaded and getattr(loaded["w"], "scale", 1) == 1


def test_an_empty_product_and_a_functions_constants(load):
    assert load(n_bits("x w s z", columns=0))["w"].shape == (32, 0)
    constants = [
        node("Constant", "", name, value=from_array(x)) for name, x in (("w", np.int8([1, 2])), ("s", PAIR["s"]))
    ]
    built = model([node("Layer", "", domain="own")], {})
    body = [*constants, node("DequantizeLinear", "w s")]
    built.functions.append(helper.make_function("own", "Layer", [], ["y"], body, built.opset_import))
    assert load(built)["w"].tolist() == [0.5, 1]


def test_export(path):
    x = np.random.default_rng(0).normal(size=(5, 70)).astype(np.float32)
    layouts = {"tensor": {}, "axis": {"axis": 0}, "blocks": {"axis": 1, "block_size": 16, "scale_dtype": "bfloat16"}}
    storages = ("int2", "uint3", "int4", "uint6", "int8", "uint8", "int16", "uint16", "int32", "float8_e4m3fn")
    arrays = {f"{s} {name}": qa.quantize(x, s, **layout) for s in storages for name, layout in layouts.items()}
    arrays |= {name: qa.quantize(x, name) for name in ("q4_0", "mxfp8", "float8_e5m2", "float16", "bfloat16")}
    arrays |= {"view": arrays["int4 blocks"].T[3:], "plain": x, "q4_0.scale": np.arange(3), "one": qa.quantize(2.5)}
    arrays |= {f"one {shape}": qa.quantize(x[0, :7].reshape(shape), "q4_0") for shape in ((7,), (1, 7), (7, 1))}
    qa.save(path, arrays, {"author": "é"})
    onnx.checker.check_model(path, full_check=True)
    session, loaded = ort.InferenceSession(path), qa.load(path)
    assert [output.name for output in session.get_outputs()] == list(loaded) == list(arrays)
    assert qa.load_metadata(path) == {"author": "é"}
    for (name, array), found in zip(arrays.items(), session.run(None, {})):
        np.testing.assert_array_equal(found, np.asarray(array), strict=True, err_msg=name)
        np.testing.assert_array_equal(loaded[name], found)


@pytest.mark.parametrize("storage", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_small_floats_are_onnxs_on_every_code(path, storage):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    q = qa.QArray(np.arange(1 << int(storage[5])), 0.5, storage=storage)
    qa.save(path, q)
    onnx.checker.check_model(path, full_check=True)
    for found in (evaluator(str(path)).run(None, {})[0], qa.load(path)["array"]):
        np.testing.assert_array_equal(found, q)
    levels = np.unique(q.dequantize()[np.isfinite(q)])
    x = np.concatenate([levels * 1.1, (levels[1:] + levels[:-1]) / 2])
    built = model([node("QuantizeLinear", "x s z")], {"x": x, "s": np.float32(0.5), "z": np.zeros((), storage)})
    built.opset_import[0].version = 23
    np.testing.assert_array_equal(evaluator(built).run(None, {})[0].astype("f4") / 2, qa.quantize(x, q.qtype))


@pytest.mark.parametrize(("qtype", "cause"), [("nf4", "no table"), ("q4_1", "no intercept")])
def test_what_onnx_lacks_is_named(path, qtype, cause):
    with pytest.raises(ValueError, match=f"tensor 'w': ONNX's DequantizeLinear has {cause}"):
        qa.save(path, {"w": qa.quantize([1, 2], qtype)})
    assert not list(path.parent.iterdir())
