"""Whole TFLite models, against LiteRT's default interpreter and TensorFlow Lite Micro's."""

from pathlib import Path

import numpy as np
import peers
import pytest
import tflite_models as models
from truth import assert_equal

import qarray as qa

CASES = Path(__file__).parents[4] / "shared/cases/tflite"
NAMES = ("litert-default", "tflite-micro")


def check(path, name, count=3):
    model, rng = qa.load_model(path), np.random.default_rng(0)
    for _ in range(count):
        inputs = [np.frombuffer(rng.bytes(x.size * 2), x.storage)[: x.size].reshape(x.shape) for x in model.inputs]
        found = model(*inputs, rounding=name)
        assert_equal(found.codes, peers.interpreted(name, path.read_bytes(), inputs))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "file",
    [
        "ad01_int8",
        "conv0",
        "add0",
        "hello_world_int8",
        "kws_ref_model",
        "micro_speech_quantized",
        "pretrainedResnet_quant",
        "leaky_relu0",
    ],
)
def test_other_peoples_models(host, file, name):
    if not CASES.is_dir():
        pytest.skip("needs the shared cases")
    check(CASES / f"{file}.tflite", name)


def weighted(operator, table, storage, shape, result, **options):
    def add(build):
        rng = np.random.default_rng(0)
        x = build.input(qa.QType(storage, 0.11 / (1 if storage == "int8" else 256)), (1, 9, 9, 8))
        w = qa.QArray(rng.integers(-127, 128, shape, np.int8), 0.003)
        count = shape[-1 if operator == "DEPTHWISE_CONV_2D" else 0]
        bias = qa.QArray(rng.integers(-999, 999, count, np.int32), build.graph.tensors[x].quantization.scale[0] * 0.003)
        inputs = [list(result), w, x, bias] if operator == "TRANSPOSE_CONV" else [x, w, bias]
        grid = qa.QType(storage, 0.11 * 0.003 * 128 / (1 if storage == "int8" else 256))
        return build.add(operator, inputs, grid, table, result, **options)

    return add


def alone(operator, storage, table=None, more=(), result=(1, 9, 9, 8), grid=(0.0625, 0), **options):
    def add(build):
        x = build.input(qa.QType(storage, 0.0625 if table else 0.11), (1, 9, 9, 8))
        others = more if more != "input" else [build.input(qa.QType(storage, 2**-6), (1, 9, 9, 8))]
        return build.add(operator, [x, *others], qa.QType(storage, *grid), table, result, **options)

    return add


ONES = {"strideH": 1, "strideW": 1}
LAYERS = {
    "conv with an int32 bias": weighted("CONV_2D", "Conv2D", "int16", (5, 3, 3, 8), (1, 9, 9, 5), **ONES),
    "dense with an int32 bias": weighted("FULLY_CONNECTED", "FullyConnected", "int16", (5, 8), (81, 5)),
    "transposed with gaps": weighted(
        "TRANSPOSE_CONV", "TransposeConv", "int8", (5, 1, 1, 8), (1, 18, 18, 5), strideH=2, strideW=2
    ),
    "relu": alone("RELU", "int8", grid=(0.07, -100)),
    "wide relu": lambda build: build.add(
        "RELU", [build.input(qa.QType("int16", 0.011), (99, 999))], qa.QType("int16", 0.0137), None, (99, 999)
    ),
    "relu6": alone("RELU6", "int8", grid=(0.07, -100)),
    "sum of powers": alone("ADD", "int16", "Add", "input", potScaleInt16=True),
    "wide sum": alone("ADD", "int16", "Add", "input", grid=(0.09, 0), potScaleInt16=True),
    "resize": alone("RESIZE_BILINEAR", "int8", "ResizeBilinear", [[20, 13]], (1, 20, 13, 8)),
    "resize by centres": alone(
        "RESIZE_BILINEAR", "int8", "ResizeBilinear", [[20, 13]], (1, 20, 13, 8), halfPixelCenters=True
    ),
    "resize by corners": alone(
        "RESIZE_BILINEAR", "int8", "ResizeBilinear", [[20, 13]], (1, 20, 13, 8), alignCorners=True
    ),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_for_which_a_model_chooses_the_kernel(host, tmp_path, layer, name):
    build = models.Builder()
    (path := tmp_path / "layer.tflite").write_bytes(build.finished(LAYERS[layer](build)))
    check(path, name, 9)


def test_a_dense_layer_of_micro_multiplies_its_scales_in_float64(host):
    """Sums beside every tie show the last bits of the multiplier."""
    x, w = qa.QArray(np.int8([[0]]), 0.0627), qa.QArray(np.zeros((250, 1), np.int8), 0.00317)
    grid = qa.QType("int8", 913.7)
    sums = np.rint((np.arange(-125, 125) + 0.5) * grid.scale / (np.float64(x.scale) * w.scale)).astype(np.int32)
    sums += np.arange(250, dtype=np.int32) % 7 - 3
    older = qa.lowp.Multiplier(*qa.lowp.quantize_multiplier(np.float64(x.scale * w.scale) / grid.scale))
    arrays = [x, w, qa.QArray(sums, x.scale * w.scale)]
    expected = peers.theirs("tflite-micro", "linear", arrays, grid)
    for name in ("tflite-micro", "cmsis-nn"):
        assert_equal(qa.nn.linear(*arrays, qtype=grid, rounding=name).codes, expected)
    assert (qa.nn.linear(*arrays, qtype=grid, rounding=older).codes != expected).any()
