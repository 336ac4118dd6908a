"""Whole models, built here, against LiteRT's reference kernels in every tensor."""

import json
import warnings

import numpy as np
import pytest
import tflite_models as models
from children import ROOT, python
from truth import assert_equal

import qarray as qa

SHARED = ROOT.parent / "shared/cases/tflite"
SAME = {"strideH": 1, "strideW": 1, "padding": 0}


class Network(models.Builder):
    """Of one storage, with random weights, and grids on which values spread over the codes."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.rng, self.ends = storage, np.random.default_rng(0), np.iinfo(storage)

    def grid(self, reach=4):
        offset = 0 if self.storage == "int16" else self.ends.min + 128 + self.rng.integers(-20, 20)
        return qa.QType(self.storage, reach * self.rng.uniform(0.8, 1.2) / 2 ** (self.ends.bits - 1), offset)

    def grid_of(self, x):
        given = self.graph.tensors[x].quantization
        return qa.QType(self.storage, given.scale[0], given.zeroPoint[0])

    def weighted(self, operator, table, x, shape, axis=0, wide=True, first=(), **options):
        w = self.rng.normal(size=shape) / np.sqrt(np.prod(shape) / shape[axis])
        w = qa.quantize(w, "uint8") if self.storage == "uint8" else qa.quantize(w, axis=axis)
        scale = self.grid_of(x).scale * w.scale
        bias = qa.quantize(
            self.rng.normal(size=shape[axis]) / 2, qa.QType("int32", scale, axis=0 if scale.ndim else None)
        )
        bias = self.constant(bias, wide and self.storage == "int16")
        options |= {} if wide or self.storage != "int16" else {"quantizedBiasType": models.schema.TensorType.INT32}
        return self.add(operator, [*first, w, x, bias] if first else [x, w, bias], self.grid(), table, **options)

    def moved(self, operator, x, *constants, table=None, **options):
        return self.add(operator, [x, *constants], self.grid_of(x), table, **options)

    def squashed(self, operator, x, table=None, **options):
        is_centred = operator == "TANH" or self.storage == "int16"
        offset = self.ends.min + is_centred * 2 ** (self.ends.bits - 1)
        return self.add(
            operator, [x], qa.QType(self.storage, 2.0 ** (is_centred - self.ends.bits), offset), table, **options
        )


def mobile(net):
    """As in MobileNetV3, from floats to floats."""
    x = net.add("QUANTIZE", [net.input("float32", (1, 11, 12, 3))], net.grid())
    x = net.weighted(
        "CONV_2D",
        "Conv2D",
        net.moved("PAD", x, [[0, 0], [0, 1], [2, 1], [0, 0]]),
        (8, 3, 3, 3),
        strideH=2,
        strideW=2,
        padding=1,
    )
    x = net.add("HARD_SWISH" if net.storage != "int16" else "RELU", [x], net.grid())
    y = net.weighted(
        "DEPTHWISE_CONV_2D",
        "DepthwiseConv2D",
        x,
        (1, 3, 3, 16),
        3,
        depthMultiplier=2,
        fusedActivationFunction=3,
        **SAME,
    )
    gate = net.add("MEAN", [y, [1, 2]], net.grid(2), "Reducer", keepDims=True)
    gate = net.squashed("LOGISTIC", net.weighted("CONV_2D", "Conv2D", gate, (16, 1, 1, 16), wide=False, **SAME))
    y = net.weighted(
        "CONV_2D", "Conv2D", net.add("MUL", [y, gate], net.grid(), "Mul"), (8, 2, 2, 4), dilationHFactor=2, **SAME
    )
    x = net.add("ADD", [x, y], net.grid(6), "Add", fusedActivationFunction=1)
    x = net.moved("MAX_POOL_2D", x, table="Pool2D", filterHeight=2, filterWidth=3, fusedActivationFunction=2, **SAME)
    x = net.moved("AVERAGE_POOL_2D", x, table="Pool2D", filterHeight=3, filterWidth=2, strideH=2, strideW=3, padding=0)
    first = net.add(
        "STRIDED_SLICE",
        [net.add("SHAPE", [x], "int32", "Shape", outType=2), [0], [1], [1]],
        "int32",
        "StridedSlice",
        shrinkAxisMask=1,
    )
    x = net.moved("RESHAPE", x, net.add("PACK", [first, np.int32(-1)], "int32", "Pack", valuesCount=2))
    x = net.squashed("SOFTMAX", net.weighted("FULLY_CONNECTED", "FullyConnected", x, (10, 72)), "Softmax", beta=1.5)
    return net.finished(net.add("DEQUANTIZE", [x], "float32"))


def decoder(net):
    """With two inputs whose own first axis is 2, and several outputs."""
    x, z = net.input(net.grid(), (2, 3, 4, 5)), net.input(net.grid(), (2, 6, 8, 1))
    y = net.weighted(
        "TRANSPOSE_CONV", "TransposeConv", x, (4, 3, 3, 5), first=[[2, 6, 8, 4]], strideH=2, strideW=2, padding=0
    )
    y = net.add("SUB", [net.add("LEAKY_RELU", [y], net.grid(), "LeakyRelu", alpha=0.2), z], net.grid(8), "Sub")
    other = z if net.storage == "uint8" else net.add("QUANTIZE", [z], net.grid_of(y))
    y = net.add("CONCATENATION", [y, other], net.grid_of(y), "Concatenation", axis=-1)
    outputs = [
        net.moved(f"RESIZE_{name}", x, size, table=table, alignCorners=corners, halfPixelCenters=half)
        for name, table in (("BILINEAR", "ResizeBilinear"), ("NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for size, corners, half in (([7, 9], False, False), ([5, 3], True, False), ([6, 11], False, True))
    ]
    left, right = net.add("SPLIT", [np.int32(2), y], [net.grid_of(y)] * 2, "Split", numSplits=2)
    parts = net.add("SPLIT_V", [left, [1, -1], np.int32(0)], [net.grid_of(y)] * 2, "SplitV", numSplits=2)
    y = net.moved("TRANSPOSE", net.moved("SQUEEZE", parts[1], table="Squeeze"), [2, 0, 1])
    y = net.moved("STRIDED_SLICE", y, [-1, 1, 0], [0, 5, 0], [-2, 1, 1], table="StridedSlice", endMask=5)
    y = net.moved("SLICE", net.moved("EXPAND_DIMS", y, np.int32(0)), [0, 0, 1, 0], [1, -1, 3, 4])
    fill = qa.quantize(1.5, net.grid_of(y))
    outputs += [net.squashed("TANH", net.moved("PADV2", y, [[0, 0], [1, 0], [0, 2], [0, 0]], fill))]
    outputs += net.add("UNPACK", [right], [net.grid_of(y)] * 2, "Unpack", num=2, axis=0)
    outputs += [net.weighted("FULLY_CONNECTED", "FullyConnected", right, (7, 5), keepNumDims=True)]
    y = net.moved("SPACE_TO_BATCH_ND", net.moved("TILE", x, [1, 2, 1, 4]), [2, 3], [[1, 1], [0, 2]])
    y = net.moved("BATCH_TO_SPACE_ND", y, [3, 2], [[1, 1], [0, 0]])
    if net.storage != "int16":
        y = net.moved("SPACE_TO_DEPTH", y, table="SpaceToDepth", blockSize=2)
        y = net.moved("DEPTH_TO_SPACE", y, table="DepthToSpace", blockSize=4)
    outputs += [
        net.moved("REDUCE_MAX", net.moved("GATHER", y, [[2, 0], [1, 2]], table="Gather", axis=2), [-2], table="Reducer")
    ]
    if net.storage != "uint8":
        outputs += [net.add("BATCH_MATMUL", [right, outputs[-3]], net.grid(40), "BatchMatMul", adjY=True)]
    if net.storage == "int16":
        fine, coarse = (net.add("QUANTIZE", [x], qa.QType("int16", 2.0**power)) for power in (-14, -12))
        outputs += [net.add(name.upper(), [fine, coarse], net.grid_of(coarse), name) for name in ("Add", "Sub")]
    else:
        slope = qa.quantize(net.rng.uniform(-1, 1, 5), net.grid(1))
        outputs += [net.add("RELU6", [net.add("PRELU", [x, slope], net.grid())], net.grid())]
    return net.finished(*outputs)


def loaded(folder, content):
    (path := folder / "a model.tflite").write_bytes(content)
    return qa.load_model(path)


def samples(model, count):
    """With one more axis than each input."""
    rng = np.random.default_rng(0)

    def drawn(x):
        if x.qtype is None and len(x.shape) > 1:  # tokens, of which negative ones count from the end
            return rng.integers(-100, 100, (count, *x.shape), x.storage)
        if x.qtype is None:  # the shape of a result
            return np.tile(np.int32(model.layers[0].outputs[0].shape), (count, 1))
        if x.storage == "float32":
            return np.float32(rng.normal(size=(count, *x.shape)))
        ends = np.iinfo(x.storage)
        return rng.integers(ends.min, ends.max, (count, *x.shape), x.storage, endpoint=True)

    return [drawn(x) for x in model.inputs]


def joined(batches):
    return [x.reshape(-1, *x.shape[2:]) for x in batches]


def check(model, content, count):
    batches = samples(model, count)
    ours = model.tensors(*joined(batches))
    theirs = models.every_tensor(content, list(ours), *batches)
    folded = {x.name for layer in model.layers for x in layer.outputs if x.codes is not None}
    for name, found in ours.items():
        if name not in folded:
            np.testing.assert_array_equal(getattr(found, "codes", found), theirs[name], name, strict=True)
    return ours, theirs


@pytest.mark.parametrize("storage", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("kind", [mobile, decoder])
def test_every_tensor(host, tmp_path, kind, storage):
    model = loaded(tmp_path, content := kind(Network(storage)))
    ours, theirs = check(model, content, 50)
    assert all(len(np.unique(q.codes)) > 8 for q in ours.values() if isinstance(q, qa.QArray))
    inputs = joined(samples(model, 50))
    outputs = model(*inputs)
    for tensor, q in zip(model.outputs, outputs if kind is decoder else [outputs], strict=True):
        assert_equal(q.codes, theirs[tensor.name])
    assert model.compare(inputs, theirs).first is None
    assert len(model.tensors(*(x[:0] for x in inputs))) == len(ours)


def test_on_a_device(opencl, tmp_path):
    check(loaded(tmp_path, content := mobile(Network("int8"))), content, 19)


@pytest.mark.parametrize("path", sorted(SHARED.rglob("*.tflite")), ids=lambda path: path.stem)
def test_published_models(host, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = qa.load_model(path)
    if "lstm" in path.name:
        assert "layer 0, UNIDIRECTIONAL_SEQUENCE_LSTM" in str(caught[0].message)
    else:
        check(model, path.read_bytes(), 1 if "deeplab" in path.name else 5)


@pytest.fixture
def model(tmp_path):
    return loaded(tmp_path, mobile(Network("int8")))


def test_one_layer_and_its_accumulators(host, model):
    ours, layer = model.tensors(*joined(samples(model, 3))), model.layers[-3]
    x, (w, bias) = ours[layer.inputs[0].name], layer.constants
    for given in (x, x.codes, x.codes.tolist(), x.dequantize()):
        assert_equal(layer(given).codes, ours[layer.name].codes)
    assert_equal(layer.accumulators(x).codes, np.int32((x.codes.astype(int) - x.offset) @ w.codes.T + bias.codes))
    assert layer.operator in repr(layer) and layer.operator in repr(model) and layer.operator in model._repr_html_()


@pytest.mark.parametrize(
    ("index", "rounding"), [(2, "xnnpack"), (4, "single"), (5, "half_even"), (8, "xnnpack"), (12, "half_even")]
)
def test_compare_names_a_layer_that_rounds_otherwise(host, model, index, rounding):
    (x,) = joined(samples(model, 200))
    theirs = {name: getattr(q, "codes", q) for name, q in model.tensors(x, rounding={index: rounding}).items()}
    found = model.compare(x, theirs)
    assert found.first is model.layers[index] and f"rounding={rounding!r}" in found.cause
    assert [row.layer for row in found if row.differing] == [found.first]
    assert found.cause in repr(found) and f"layer {index}" in found._repr_html_()


def test_compare_with_some_tensors_as_flat_dumps(host, model):
    (x,) = joined(samples(model, 2))
    ours, name = model.tensors(x), model.layers[10].name
    codes = ours[name].codes.ravel().copy()
    codes[5] ^= 64
    found = model.compare(x, {name: codes, "<b>": 1})
    assert [(row.layer.index, row.differing, row.worst) for row in found] == [(10, 1, 64)]
    assert "not given" in found.cause and "Not in the model: &lt;b&gt;" in found._repr_html_()
    for theirs, error in (
        ({"nothing": 1}, ValueError),
        ({name: codes[1:]}, ValueError),
        ({name: codes / 2}, TypeError),
    ):
        with pytest.raises(error, match=r"theirs|shape"):
            model.compare(x, theirs)


def test_an_operator_that_is_lacking_is_named(host, tmp_path):
    net = Network("int8")
    x = net.add(
        "LOCAL_RESPONSE_NORMALIZATION",
        [net.add("RELU", [net.input(net.grid(), (1, 5))], net.grid())],
        net.grid(),
        shape=(1, 5),
    )
    with pytest.warns(UserWarning, match="layer 1, LOCAL"):
        model = loaded(tmp_path, net.finished(net.squashed("TANH", x)))
    theirs = {layer.name: np.zeros((4, 5), np.int8) for layer in model.layers[1:]}
    theirs[model.layers[0].name] = model.layers[0](np.ones((1, 5))).codes
    assert "Not compared: layers 1, 2" in repr(model.compare(np.ones((1, 5)), theirs))
    assert "lacks" in repr(model) and model.layers[2](np.zeros((3, 5))).shape == (3, 5)
    for run in (model, model.tensors, model.layers[1]):
        with pytest.raises(ValueError, match="layer 1, LOCAL"):
            run(np.zeros((1, 5)))


def test_codes_that_were_not_checked_never_read_as_agreement(host, tmp_path):
    net = Network("int8")
    x = net.add("RELU", [net.input(net.grid(), (1, 5))], net.grid())
    x = net.add("LOCAL_RESPONSE_NORMALIZATION", [x], net.grid(), shape=(1, 5))
    with pytest.warns(UserWarning, match="layer 1"):
        model = loaded(tmp_path, net.finished(net.squashed("TANH", x)))
    x, (relu, lacking, tanh) = np.ones((1, 5), np.int8), model.layers
    right = {relu.name: relu(x).codes}
    for more, first, words in (
        ({lacking.name: x, tanh.name: tanh(x).codes}, lacking, "lacks this operator"),
        ({tanh.name: x}, tanh, "neither given nor computed"),
        ({lacking.name: x[:, 1:]}, lacking, "lacks this operator"),
    ):
        found = model.compare(x, right | more)
        assert found.first is first and words in found.cause and words in found.skipped[first]
        assert "No compared layer differs" not in repr(found) and f"Could not check layer {first.index}" in repr(found)
    assert model.compare(x, right).first is None
    assert model.compare(x, right | {lacking.name: x, tanh.name: ~tanh(x).codes}).first is tanh


def test_a_misspelt_name_and_an_empty_batch_do_not_read_as_agreement(host, model):
    (x,) = joined(samples(model, 2))
    theirs, last = model.tensors(x), model.layers[-1]
    del theirs[model.layers[3].name]
    assert model.compare(x, theirs | {"scratch": 0}).first is None
    theirs["misspelt"] = theirs.pop(last.name)
    assert model.compare(x, theirs).first is last
    with pytest.raises(ValueError, match="no samples"):
        model.compare(x[:0], model.tensors(x[:0]))


def test_compare_blames_each_kind_of_layer(host, tmp_path):
    """A wrong code before the root is one that the root refuses."""
    net, positive = Network("int8"), qa.QType("int8", 0.02, -100)
    folded = net.add("QUANTIZE", [qa.quantize(net.rng.uniform(0, 1, (9, 4)), "float32")], positive)
    x = net.add("GATHER", [folded, net.add("ABS", [net.input("int32", (1, 6))], "int32")], positive, "Gather")
    x = net.add("RSQRT", [x], positive)
    net.add("LESS", [x, qa.quantize(1.5, positive)], "bool")
    x = net.add("SIN", [net.add("DEQUANTIZE", [x], "float32")], "float32")
    model = loaded(tmp_path, content := net.finished(net.add("ARG_MAX", [x, [-1]], "int32", "ArgMax", outputType=2)))
    tokens = net.rng.integers(-8, 9, (3, 1, 6), np.int32)
    theirs = models.every_tensor(content, [layer.name for layer in model.layers], tokens)
    assert model.compare(tokens, theirs).first is None
    for layer in model.layers:
        wrong = theirs[layer.name].copy()
        wrong.flat[1] = not wrong.flat[1] if wrong.dtype == bool else -128
        assert model.compare(tokens, theirs | {layer.name: wrong}).first is layer
    name = model.layers[-2].name
    assert model.compare(tokens, theirs | {name: np.nextafter(theirs[name], np.float32(9))}).first is None


def test_weights_of_scale_zero(host, tmp_path):
    net = Network("int8")
    x = net.weighted("CONV_2D", "Conv2D", net.input(net.grid(), (1, 4, 4, 3)), (3, 1, 1, 3), **SAME)
    for tensor in net.graph.tensors[1:3]:
        tensor.quantization.scale = tensor.quantization.scale * np.float32([1, 0, 1])
    check(loaded(tmp_path, content := net.finished(x)), content, 3)


def test_bad_input(host, model, tmp_path):
    layer, x = model.layers[1], np.zeros((1, 11, 12, 3))
    for error, words, call in (
        (TypeError, "takes 1 input", lambda: model(x, x)),
        (ValueError, r"has shape \(1, 11, 12, 3\)", lambda: model(x[:, 1:])),
        (TypeError, "takes int8 codes", lambda: layer(np.uint8(x))),
        (ValueError, "finite|NaN|nan", lambda: layer(x + np.nan)),
        (ValueError, "no accumulators", lambda: layer.accumulators(x)),
        (ValueError, "layer 3, HARD_SWISH.*not known", lambda: model(x, rounding="xnnpack")),
        (ValueError, "not the index or the name", lambda: model(x, rounding={99: "single"})),
        (ValueError, "no signature", lambda: qa.load_model(tmp_path / "a model.tflite", signature="x")),
        (ValueError, "a model.tflite.*truncated", lambda: loaded(tmp_path, mobile(Network("int8"))[:999])),
    ):
        with pytest.raises(error, match=words):
            call()


HUGE = 2_000_000_000
DAMAGES = {
    "PAD": lambda net, x: net.add("PAD", [x, [[0, 0], [0, HUGE], [0, 0], [0, 0]]], net.grid_of(x)),
    "TILE": lambda net, x: net.add("TILE", [x, [1, HUGE, 1, 1]], net.grid_of(x)),
    "RESIZE_BILINEAR": lambda net, x: net.add("RESIZE_BILINEAR", [x, [HUGE, 1]], net.grid_of(x)),
    "SPACE_TO_BATCH_ND": lambda net, x: net.add("SPACE_TO_BATCH_ND", [x, [1, 1], [[0, HUGE], [0, 0]]], net.grid_of(x)),
    "MAX_POOL_2D": lambda net, x: net.add(
        "MAX_POOL_2D", [x], net.grid_of(x), "Pool2D", filterHeight=HUGE, filterWidth=1, **SAME
    ),
    "CONV_2D": lambda net, x: net.weighted("CONV_2D", "Conv2D", x, (3, 2, 2, 3), dilationHFactor=HUGE, **SAME),
}


@pytest.mark.parametrize("operator", DAMAGES)
def test_sizes_of_billions_are_refused_at_once(host, tmp_path, operator):
    net = Network("int8")
    content = net.finished(DAMAGES[operator](net, net.input(net.grid(), (1, 4, 4, 3))))
    with pytest.raises(ValueError, match=f"a model.tflite: layer 0, {operator}, is damaged: .* too large"):
        loaded(tmp_path, content)


def test_vectors(host, model, tmp_path):
    (stale := (out := tmp_path / "vectors") / "099_add").mkdir(parents=True)
    (stale / "output.hex").touch(), (out / "manifest.json").touch()
    python("-m", "qarray", "vectors", tmp_path / "a model.tflite", "--out", out, "--count", "2")
    assert not stale.exists()
    layers = json.loads((out / "manifest.json").read_text())["layers"]
    assert [x["operator"] for x in layers] == [layer.operator for layer in model.layers]
    for path in out.glob("*/*.npy"):
        array = np.load(path)
        words = [int(line, 16) for line in path.with_suffix(".hex").read_text().split()]
        assert words == array.ravel().view(f"u{array.itemsize}").tolist()
    saved = {path.stem: np.load(path) for path in (out / layers[2]["folder"]).glob("*.npy")}
    stage = {name: saved[name] for name in ("multiplier", "shift")} | {
        "offset": layers[2]["arrays"]["output"]["offset"]
    }
    assert_equal(qa.lowp.output_stage(saved["accumulators"], dtype="int8", **stage), saved["output"])
    assert_equal(model.layers[2](saved["input"]).codes, saved["output"])
