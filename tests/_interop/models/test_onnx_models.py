"""ONNX graphs in `load_model`, against ONNX Runtime."""

import json
import warnings

import numpy as np
import pytest

import qarray as qa
from qarray._interop.models import vectors

pytest.importorskip("onnxruntime")
import onnx_models as models
from onnx_models import is_exact_here
from onnxruntime import quantization

f32 = np.float32
IMAGES = np.random.default_rng(1).normal(size=(3, 6, 3, 12, 12)).astype(f32)
TOKENS = np.random.default_rng(2).normal(size=(3, 4, 7, 16)).astype(f32)


@pytest.fixture(autouse=True)
def on_numpy(request):
    with qa.options(**{} if "device" in request.fixturenames else {"device": "numpy"}):
        yield


def quantized(folder, form="QDQ", activations="QUInt8", **more):
    source = models.convolutional(folder / "f.onnx", more.pop("batch", "n"))
    batches = IMAGES[:2, :1] if more.pop("single", False) else IMAGES[:2]
    return models.static(
        source, folder / "q.onnx", batches, form, activations, reduce_range=not is_exact_here(), **more
    )


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", "QUInt8", True), ("QDQ", "QInt8", True), ("QOperator", "QUInt8", True), ("QOperator", "QUInt8", False)],
)
def test_every_integer_tensor_is_onnx_runtimes(form, activations, per_channel, tmp_path):
    model = qa.load_model(path := quantized(tmp_path, form, activations, per_channel=per_channel))
    theirs = models.run(path, {"x": IMAGES[2]}, names := models.integers(model))
    ours = model.tensors(IMAGES[2])
    assert len(names) > 12
    for name in names:
        np.testing.assert_array_equal(ours[name].codes, theirs[name], name)
    np.testing.assert_array_equal(model(IMAGES[2]), theirs[model.outputs[0].name])
    assert not model.explain(IMAGES[2]).runs_python
    assert model.compare(IMAGES[2], theirs).first is None
    layer = next(x for x in model.layers if "Add" in x.operator)
    theirs[layer.outputs[0].name] ^= 1
    assert model.compare(IMAGES[2], theirs).first is layer


def test_sums_wrap_as_onnx_runtimes_do(device, tmp_path):
    b, x = models.Builder(), np.arange(16, dtype=np.uint8).reshape(1, 1, 4, 4)
    grids = [(f32(scale), offset) for scale, offset in ((1, np.uint8(0)), (1e-8, np.int8(0)), (1, np.uint8(100)))]
    y = b.QLinearConv("x", *grids[0], np.int8([[[[-1]]]]), *grids[1], *grids[2], np.int32([8 - 2**31]))
    path = b.save(tmp_path / "q.onnx", {"x": x}, [y])
    expected = models.run(path, {"x": x})[y]
    assert set(expected.flat) == {79, 121}
    np.testing.assert_array_equal(qa.load_model(path)(x).codes, expected)


def test_it_compiles_whole_onto_a_device(device, tmp_path):
    b = models.Builder()
    x = b.Relu(b.Conv("x", b.normal(8, 3, 3, 3), b.normal(8)))
    source = b.save(tmp_path / "f.onnx", {"x": ["n", 3, 12, 12]}, [x])
    model = qa.load_model(path := models.static(source, tmp_path / "q.onnx", IMAGES[:2], reduce_range=True))
    assert not model.explain(IMAGES[2]).runs_python
    np.testing.assert_array_equal(model(IMAGES[2]), models.run(path, {"x": IMAGES[2]})[x])


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_static_encoder(form, tmp_path):
    """ONNX Runtime's softmax and float operators may round a tie the other way."""
    source = models.encoder(tmp_path / "f.onnx")
    path = models.static(source, tmp_path / "q.onnx", TOKENS[:2], form, reduce_range=not is_exact_here())
    model = qa.load_model(path)
    theirs = models.run(path, {"x": TOKENS[2]}, names := models.integers(model))
    rows = model.compare(TOKENS[2], {name: theirs[name] for name in names})
    assert len(rows) > 15 and all(row.worst <= 1 and row.differing <= row.size / 100 for row in rows), rows
    assert not model.explain(TOKENS[2]).runs_python


@pytest.mark.parametrize(("make", "x"), [(models.encoder, TOKENS[0]), (models.convolutional, IMAGES[0])])
def test_dynamic_quantization(make, x, tmp_path):
    path, kind = tmp_path / "q.onnx", quantization.QuantType.QInt8 if x.ndim == 3 else quantization.QuantType.QUInt8
    more = {"per_channel": x.ndim == 3, "weight_type": kind, "reduce_range": not is_exact_here()}
    quantization.quantize_dynamic(make(tmp_path / "f.onnx"), path, **more)
    model = qa.load_model(path)
    theirs = models.run(path, {"x": x}, [y.name for layer in model.layers for y in layer.outputs])
    rows = [row for row in model.compare(x, theirs) if "Integer" in row.layer.operator or "Dyn" in row.layer.operator]
    assert len(rows) >= 10 and not any(row.differing for row in rows), rows
    assert qa.compare(theirs[model.outputs[0].name], model(x)).sqnr_db > 45
    assert not model.explain(x).runs_python


@pytest.mark.parametrize(
    "x", [IMAGES[0], IMAGES[0] * 0, abs(IMAGES[0]) + 1, -abs(IMAGES[0]) - 1, IMAGES[0] * 1e30, IMAGES[0] * 1e-30]
)
def test_run_time_scales_of_any_range(device, x, tmp_path):
    b = models.Builder()
    path = b.save(tmp_path / "q.onnx", {"x": x}, names := list(b.DynamicQuantizeLinear("x", outputs=3)))
    model, theirs = qa.load_model(path), models.run(path, {"x": x})
    for found in (model(x), model.tensors(x).values()):
        for name, ours in zip(names, found, strict=True):
            np.testing.assert_array_equal(ours, theirs[name])


@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
@pytest.mark.parametrize("offsets", [np.int8(-3), np.int8([0] * 5), np.int8([-9, 4, 0, 1, 2])])
def test_integer_sums_are_exact_beyond_float32(device, op, offsets, tmp_path):
    b, rng = models.Builder(), np.random.default_rng(0)
    x, w = rng.integers(200, 256, (6, 4099), np.uint8), rng.integers(100, 128, (4099, 5), np.int8)
    expected = (x.astype(int) - 7) @ (w.astype(int) - offsets)
    if op == "ConvInteger":
        x, w, expected = (a[..., None, None] for a in (x, w.T, expected))
    model = qa.load_model(b.save(tmp_path / "q.onnx", {"x": x}, [getattr(b, op)("x", w, np.uint8(7), offsets)]))
    assert (expected.astype(f32).astype(int) != expected).any()
    np.testing.assert_array_equal(model(x), expected)


@pytest.mark.parametrize("lacking", [(), ("direct",)], ids=["directly", "queued"])
def test_padding_has_the_offset_that_the_same_call_found(opencl, without, lacking, tmp_path):
    """The pool leaves the channels last, so the convolution's kernel makes up the border itself."""
    without(*lacking)
    b, x = models.Builder(), np.random.default_rng(0).random((2, 16, 12, 12), f32)
    codes, _, offset = b.DynamicQuantizeLinear(b.MaxPool("x", kernel_shape=[2, 2], strides=[2, 2]), outputs=3)
    y = b.ConvInteger(codes, b.rng.integers(64, size=(8, 16, 3, 3), dtype=np.uint8), offset, pads=[1] * 4)
    model = qa.load_model(path := b.save(tmp_path / "q.onnx", {"x": x}, [y]))
    for given in (x, -x, x - 0.7, x):
        np.testing.assert_array_equal(model(given), models.run(path, {"x": given})[y])


@pytest.mark.parametrize("shape", [["n", 3], ["n", "k"]])
def test_flat_dumps_of_free_lengths(shape, tmp_path):
    b, x = models.Builder(), np.arange(6, dtype=f32).reshape(2, 3)
    names = [b.Neg("x"), b.Transpose("x"), b.ReduceMax("x", keepdims=0), b.Slice(b.Shape("x"), [0], [0])]
    model = qa.load_model(path := b.save(tmp_path / "f.onnx", {"x": shape}, names))
    theirs = {name: y.ravel() for name, y in models.run(path, {"x": x}).items()}
    assert model.compare(x, theirs).first is None
    theirs[names[1]] = x.ravel()
    assert model.compare(x, theirs).first.operator == "Transpose"
    with pytest.raises(ValueError, match="has shape"):
        model.compare(x, {names[0]: x.ravel()[:5]})


def test_shapes_that_keep_changing(tmp_path):
    """Past the first dozen, a shape has no plan, and the layers run one by one."""
    quantization.quantize_dynamic(models.encoder(tmp_path / "e.onnx"), tmp_path / "d.onnx", reduce_range=True)
    for path, data in ((quantized(tmp_path), IMAGES), (tmp_path / "d.onnx", TOKENS)):
        model, samples = qa.load_model(path), np.concatenate([*data, *data])
        for count in range(1, 17):
            found = model(samples[:count])
        assert qa.compare(models.run(path, {"x": samples[:count]}).popitem()[1], found).sqnr_db > 45


W = np.random.default_rng(3).normal(size=(4, 4, 3, 2)).astype(f32)
# Each is applied to x of shape (2, 4, 5, 6).
FLOATS = {
    "conv": lambda b: b.Conv("x", W[:, :2], W[0, :, 0, 0], group=2, dilations=[2, 1], pads=[0, 1, 2, 0]),
    "conv same": lambda b: b.Conv("x", W, auto_pad="SAME_LOWER", strides=[2, 1]),
    "conv 1d": lambda b: b.Conv(b.Reshape("x", [0, 0, -1]), W[..., 0], strides=[2], pads=[1, 2]),
    "transposed": lambda b: b.ConvTranspose("x", W, strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]),
    "gemm": lambda b: b.Gemm(
        b.Flatten("x", axis=2), b.normal(3, 8), b.normal(3), transA=1, transB=1, alpha=2.0, beta=0.5
    ),
    "max pool": lambda b: b.MaxPool("x", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    "average": lambda b: b.AveragePool("x", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    "global": lambda b: b.Sum(b.GlobalMaxPool("x"), b.GlobalAveragePool("x"), "x"),
    "norms": lambda b: b.LayerNormalization(b.InstanceNormalization("x", *W[:2, :, 0, 0]), b.normal(6), axis=2),
    "activations": lambda b: b.Elu(b.Sub(b.HardSwish("x"), b.Softplus(b.HardSigmoid(b.PRelu("x", b.normal(4, 1, 1)))))),
    "erf": lambda b: b.Pow(b.Erf("x"), f32(3)),
    "softmax": lambda b: b.Add(b.Softmax("x", axis=1), b.LogSoftmax("x", axis=2)),
    "slice": lambda b: b.Slice("x", [-1, 1], [-(2**63), 2**63 - 1], [3, 1], [-2, 2]),
    "split": lambda b: b.Concat(*b.Split("x", axis=3, outputs=3)[::-1], axis=0),
    "pad": lambda b: b.Pad(b.Pad("x", [0, 0, -1, 2, 0, 1, 1, -2], f32(3)), [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    "nearest": lambda b: b.Resize("x", "", f32([1, 1, 2, 1.5]), nearest_mode="floor"),
    "linear": lambda b: b.Resize("x", "", "", [2, 4, 8, 4], mode="linear"),
    "corners": lambda b: b.Resize(
        "x", "", "", [2, 4, 9, 7], mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "depth": lambda b: b.Add(b.DepthToSpace("x", blocksize=2), b.DepthToSpace("x", blocksize=2, mode="CRD")),
    "gather": lambda b: b.Gather(b.normal(6, 3), b.ArgMax("x", axis=-1, keepdims=0)),
    "elements": lambda b: b.GatherElements("x", b.Sub(b.ArgMax("x", axis=2), np.int64(3)), axis=-2),
    "tuples": lambda b: b.GatherND("x", [[[1, -1], [0, 2], [1, 0]]]),
    "tuples in a batch": lambda b: b.GatherND(
        "x", b.ArgMax(b.ReduceMax("x", axes=[3], keepdims=0), axis=2), batch_dims=2
    ),
    "scatter": lambda b: b.ScatterND("x", [[1, -1], [0, 2]], b.Gather(b.Gather("x", np.int64(0)), [3, 1])),
    "scatter by data": lambda b: b.ScatterND(
        "x", b.ArgMax(b.Reshape(b.ReduceMax("x", axes=[1, 2, 3]), [2])), b.normal(4, 5, 6)
    ),
    "responses": lambda b: b.Mish(b.LRN("x", size=3, alpha=0.5, bias=2.0)),
    "reductions": lambda b: b.Add(b.ReduceL2("x", axes=[1]), b.ReduceSum(b.ReduceMean("x", axes=[0]), [2, 3])),
    "where": lambda b: b.Where(b.Less("x", f32(0)), b.Trilu("x", np.int64(1)), b.CumSum("x", np.int64(1))),
    "shapes": lambda b: b.Add("x", b.Cast(b.Div(b.Neg(b.Gather(b.Shape("x"), np.int64(2))), np.int64(2)), to=1)),
    "expand": lambda b: b.Tile(b.Expand(b.Unsqueeze(b.Dropout("x"), [0]), [2, 1, 1, 1, 1]), [1, 2, 1, 1, 1]),
}


@pytest.mark.parametrize(
    ("name", "opset"), [*((name, 18 if name == "responses" else 17) for name in FLOATS), ("softmax", 11)]
)
def test_float_operators(name, opset, tmp_path):
    b = models.Builder()
    x = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(f32)
    path = b.save(tmp_path / "f.onnx", {"x": x}, [FLOATS[name](b)], opset)
    (expected,), model = models.run(path, {"x": x}).values(), qa.load_model(path)
    for found in (model(x), model.tensors(x)[model.outputs[0].name]):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda b: b.Selu("x"), "Selu .qarray lacks this operator"),
        (lambda b: b.Relu("x", domain="mine"), "mine.Relu .qarray lacks"),
        (lambda b: b.Relu(b.Abs("x"), slope=2), "unknown attribute 'slope'"),
        (lambda b: b.Resize("x", "", f32([1, 1, 2, 2]), mode="cubic"), "mode 'cubic'"),
        (lambda b: b.MaxPool("x", kernel_shape=[2, 2], outputs=2)[1], "output 'MaxPool0_1'"),
        (lambda b: b.ConvTranspose("x", W, output_shape=[7, 7]), "'output_shape'"),
    ],
)
def test_what_is_not_known_is_named_on_loading(make, words, tmp_path):
    b = models.Builder()
    path = b.save(tmp_path / "f.onnx", {"x": [2, 4, 5, 6]}, [make(b)])
    with pytest.warns(UserWarning, match=words):
        model = qa.load_model(path)
    with pytest.raises(ValueError, match=words):
        model(np.zeros((2, 4, 5, 6), f32))


def test_an_operator_of_ones_own(tmp_path):
    b, x, calls = models.Builder(), IMAGES[0], []
    grid = f32(0.05), np.int8(3)
    y = b.QuantizeLinear(b.Celu(b.DequantizeLinear(b.QuantizeLinear("x", *grid), *grid), alpha=2.0), *grid)
    path = b.save(tmp_path / "f.onnx", {"x": x}, [y])

    def celu(x, alpha):
        calls.append(alpha)
        return np.where(x < 0, alpha * np.expm1(x / alpha), x)

    model = qa.load_model(path, operators={"Celu": celu})
    for _ in range(2):
        np.testing.assert_array_equal(model(x).codes, models.run(path, {"x": x})[y])
    assert calls == [2, 2]
    with pytest.warns(UserWarning, match="unknown attribute 'alpha'"):
        qa.load_model(path, operators={"Celu": lambda x: x})
    with pytest.raises(TypeError, match="operators must be"):
        qa.load_model(path, operators={"Celu": 1})


def test_a_tflite_operator_of_ones_own(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from test_load_model import Network

    net, path = Network("int8"), tmp_path / "a.tflite"
    x = net.add("ATAN2", [net.input(net.grid(), (1, 5))], net.grid(), shape=(1, 5))
    path.write_bytes(net.finished(x))
    model = qa.load_model(path, operators={"ATAN2": np.arctan})
    (before, after), codes = (x.qtype for x in (*model.inputs, *model.outputs)), np.int8([range(-90, 90, 40), range(5)])
    steps = np.arctan((codes.astype(int) - before.offset) * before.scale) / after.scale
    np.testing.assert_array_equal(model(codes).codes, np.clip(np.rint(steps) + after.offset, -128, 127))
    with pytest.raises(ValueError, match=r"must give shape \(1, 5\)"):
        qa.load_model(path, operators={"ATAN2": np.ravel})(codes)


def test_a_fixed_batch_size_takes_longer_batches(tmp_path):
    model = qa.load_model(path := quantized(tmp_path, batch=1, single=True))
    expected = np.concatenate([models.run(path, {"x": x[None]}).popitem()[1] for x in IMAGES[2]])
    np.testing.assert_array_equal(model(IMAGES[2]), expected)
    np.testing.assert_array_equal(model.tensors(IMAGES[2])[model.outputs[0].name], expected)
    with pytest.raises(ValueError, match="has shape"):
        model(IMAGES[2, :, :2])


def test_vectors_and_the_table(tmp_path):
    model = qa.load_model(path := quantized(tmp_path, "QOperator"))
    assert "QLinearConv" in repr(model) and "(?, 8, 6, 6)" in model._repr_html_()
    list(vectors.write(path, out := tmp_path / "vectors", [], 2, 0, None))
    manifest = json.loads((out / "manifest.json").read_text())
    record = next(x for x in manifest["layers"] if x["operator"] == "QGemm")
    x, w, bias, sums, ratio, y = (
        np.load(out / record["folder"] / f"{name}.npy")
        for name in ("input", "weights", "bias", "accumulators", "ratio", "output")
    )
    first, last = (record["arrays"][name]["offset"] for name in ("input", "output"))
    np.testing.assert_array_equal(sums, (x.astype(int) - first) @ w.T + bias)
    np.testing.assert_array_equal(y, np.clip(np.rint(sums.astype(f32) * ratio) + last, 0, 255))
    assert manifest["rounding"] == "onnxruntime" and len(x) == 2


def test_a_damaged_file_gives_a_value_error_or_loads(tmp_path):
    data, rng, refused = quantized(tmp_path).read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(128, size=2)
        (path := tmp_path / "damaged.onnx").write_bytes(damaged.tobytes())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                qa.load_model(path)
            except ValueError as error:
                refused += "damaged.onnx" in str(error)
    assert refused
