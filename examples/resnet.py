"""timm/resnet18.a1_in1k in 8 bits from the first layer to the last, on scikit-image's bundled photographs.

    python examples/resnet.py [--model FOLDER]

The model, 47 MB, is downloaded from huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import skimage
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import qarray as qa

MODEL = "timm/resnet18.a1_in1k"
PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle", "camera", "coins", "brick"]
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

Layers = dict[str, tuple[Any, Any]]


def load(model: str) -> Layers:
    """Each layer's weights and bias, with the batch norm that follows it folded in."""
    path = Path(model, "model.safetensors") if Path(model).is_dir() else hf_hub_download(model, "model.safetensors")
    saved = load_file(path)
    layers = {"fc": (saved["fc.weight"], saved["fc.bias"])}
    for name in (key.removesuffix(".weight") for key, array in saved.items() if array.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = saved[f"{norm}.weight"] / np.sqrt(saved[f"{norm}.running_var"] + 1e-5)
        bias = saved[f"{norm}.bias"] - saved[f"{norm}.running_mean"] * gain
        layers[name] = (saved[f"{name}.weight"] * gain[:, None, None, None], bias)
    return layers


def forward(x: Any, layers: Layers, step: Callable[..., Any]) -> Any:
    """`step(name, function, ...)` runs one layer: as it is for floats, or onto the grid of that name.

    The logits are the last 8-bit product's int32 sums: rounding them to 8 bits would tie close classes.
    """

    def conv(name: str, x: Any, stride: int = 1, activation: str | None = None) -> Any:
        weights, bias = layers[name]
        geometry = {"stride": stride, "padding": weights.shape[-1] // 2}
        return step(name, qa.nn.conv2d, x, weights, bias, activation=activation, **geometry)

    x = qa.nn.max_pool2d(conv("conv1", x, 2, "relu"), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0" in layers
        y = conv(f"{block}.conv2", conv(f"{block}.conv1", x, 2 if shrinks else 1, "relu"))
        x = step(block, add_relu, y, conv(f"{block}.downsample.0", x, 2) if shrinks else x)
    x = step("pool", qa.nn.avg_pool2d, x, x.shape[2:])
    return qa.nn.linear(x[:, :, 0, 0], *layers["fc"])


def add_relu(a: Any, b: Any, qtype: qa.QType | None = None) -> Any:
    return np.maximum(qa.add(a, b, qtype=qtype), 0)


def quantized(layers: Layers, images: np.ndarray) -> tuple[Layers, dict[str, qa.QType]]:
    """int8 layers, and a uint8 grid for the input and for each layer's output, calibrated on `images`."""
    outputs: dict[str, qa.Calibrator] = defaultdict(lambda: qa.Calibrator("uint8", "mse"))
    mean_inputs: dict[str, list[np.ndarray]] = defaultdict(list)

    def watch(name: str, function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(x, *args, **kwargs)
        outputs[name].update(result)
        mean_inputs[name].append(x.mean(axis=(0, 2, 3)))
        return result

    for batch in np.array_split(images, len(images) // 4):
        outputs["input"].update(batch)
        forward(batch, layers, watch)
    narrow = {}
    for name, (weights, bias) in layers.items():
        codes = qa.quantize(weights, "int8", axis=0)
        if name in mean_inputs:
            # Inputs are mostly positive, so rounding a filter shifts its mean output. The bias takes that back.
            bias = bias + (weights - codes).sum(axis=(2, 3)) @ np.mean(mean_inputs[name], axis=0)
        narrow[name] = (codes, bias)
    return narrow, {name: calibrator.qtype for name, calibrator in outputs.items()}


@qa.compile
def classify(images: np.ndarray, layers: Layers, grids: dict[str, qa.QType]) -> np.ndarray:
    def on_grid(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs, qtype=grids[name])

    return forward(qa.quantize(images, grids["input"]), layers, on_grid).dequantize()


def photographs(share: float) -> np.ndarray:
    """The middle `share` of each, as normalised NCHW images."""
    images = []
    for name in PHOTOGRAPHS:
        image = getattr(skimage.data, name)()
        image = np.atleast_3d(image[0] if isinstance(image, tuple) else image)
        side = round(min(image.shape[:2]) * share)
        top, left = ((n - side) // 2 for n in image.shape[:2])
        square = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224), anti_aliasing=True)
        images.append((square.astype(np.float32) - MEAN) / DEVIATION)
    return np.stack(images).transpose(0, 3, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on huggingface.co, or a folder")
    floats, images = load(parser.parse_args().model), photographs(0.95)
    expected = forward(images, floats, lambda name, function, *args, **kwargs: function(*args, **kwargs))

    # Calibration sees other crops of the photographs, mirrored.
    layers, grids = quantized(floats, photographs(0.7)[..., ::-1])
    classify(images, layers, grids)  # traces it, compiles the kernels and packs the weights
    with qa.trace() as ran:
        classify(images, layers, grids)
    began = time.perf_counter()
    logits = classify(images, layers, grids)
    seconds = time.perf_counter() - began

    cosines = (logits * expected).sum(1) / np.linalg.norm(logits, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{'ImageNet class':<20}{'float32':>8}{'8-bit':>7}{'cosine':>8}")
    for name, wanted, found, cosine in zip(PHOTOGRAPHS, expected.argmax(1), logits.argmax(1), cosines):
        print(f"{name:<20}{wanted:>8}{found:>7}{cosine:>8.4f}")
    agreed = np.count_nonzero(logits.argmax(1) == expected.argmax(1))
    print(f"\ntop-1 agrees on {agreed} of {len(images)}; least cosine {cosines.min():.4f}; {seconds * 1e3:.0f} ms")
    sizes = [sum(weights.nbytes + bias.nbytes for weights, bias in model.values()) for model in (layers, floats)]
    print(f"model: {sizes[0]:,} bytes, from {sizes[1]:,}\n\n{ran}")


if __name__ == "__main__":
    main()
