"""The ResNet-18 example, from float32 images to float32 logits, beside the same weights in ONNX Runtime."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import resnet
from checks import check_floats, least_cosine, require
from onnx import helper
from onnxruntime import quantization
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

from . import onnx_peer

FLOATS, INT8 = "ONNX Runtime float32", "ONNX Runtime int8"


def float_model(layers: resnet.Layers, images: np.ndarray) -> onnx.ModelProto:
    nodes = []

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"{operator}{len(nodes)}"], name, **attributes))
        return name

    def conv(name: str, x: str, stride: int = 1) -> str:
        side = layers[name][0].shape[-1]
        geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return node("Conv", x, f"{name}.weight", f"{name}.bias", **geometry)

    x = node("MaxPool", node("Relu", conv("conv1", "x", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0" in layers
        y = conv(f"{block}.conv2", node("Relu", conv(f"{block}.conv1", x, 2 if shrinks else 1)))
        x = node("Relu", node("Add", y, conv(f"{block}.downsample.0", x, 2) if shrinks else x))
    features = node("Flatten", node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["y"], "fc", transB=1))
    constants = {f"{name}.{part}": x for name, pair in layers.items() for part, x in zip(("weight", "bias"), pair)}
    return onnx.shape_inference.infer_shapes(onnx_peer.model_of(nodes, {"x": images}, constants, np.float32))


def int8_model(model: onnx.ModelProto, batches: list[np.ndarray], form: str = "QOperator") -> onnx.ModelProto:
    """By ONNX Runtime's static quantizer: uint8 activations, and int8 weights with a scale per filter."""
    feeds = ({"x": batch} for batch in batches)
    logging.getLogger().setLevel(logging.ERROR)  # its advice, at every call
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return onnx.load(result)


def measure(setup: Setup) -> Iterator[Row]:
    step = setup.size(1, 2)
    floats, photographs = resnet.load(resnet.MODEL), np.ascontiguousarray(resnet.photographs(0.95)[..., ::step, ::step])
    samples = np.ascontiguousarray(resnet.photographs(0.7)[: setup.size(8, 4), :, ::step, ::-step])
    narrow = resnet.quantized(floats, samples)
    # One image shows that the graph is the example's network. Its logits are then the truth for both 8-bit ones.
    first = resnet.forward(photographs[:1], floats)

    def one_batch(images: np.ndarray) -> Iterator[Row]:
        work, model = f"ResNet-18, batch {len(images)}", float_model(floats, images)
        rivals = {
            QARRAY: lambda: narrow(images).dequantize(),
            FLOATS: onnx_peer.runner(model, {"x": images}),
            INT8: onnx_peer.runner(int8_model(model, np.split(samples, len(samples) // len(images))), {"x": images}),
        }
        logits = {name: call() for name, call in rivals.items()}
        check_floats(FLOATS, work, logits[FLOATS][:1], first, 1e-4)
        ours, theirs = (least_cosine(logits[name], logits[FLOATS]) for name in (QARRAY, INT8))
        note = f"least cosine with float32 {ours:.4f}"
        require(QARRAY, work, ours >= 0.995, note)
        seconds = median_seconds(rivals, setup.budget(4))
        yield beside(work, FLOATS, seconds, 1.2, note=note)
        yield beside(work, INT8, seconds, 1.2, note=f"its least cosine is {theirs:.4f}")

    for batch in setup.size((1, 8), (1,)):
        yield from one_batch(photographs[:batch])
