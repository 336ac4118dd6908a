"""timm/resnet18.a1_in1k in 8 bits from the first layer to the last, on scikit-image's bundled photographs.

    python examples/resnet.py [--model FOLDER]

The model, 47 MB, is downloaded from huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import time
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


def forward(x: Any, layers: Layers) -> Any:
    """The float network, in NumPy and `qarray.nn`."""

    def conv(name: str, x: Any, stride: int = 1) -> Any:
        weights, bias = layers[name]
        return qa.nn.conv2d(x, weights, bias, stride=stride, padding=weights.shape[-1] // 2)

    x = qa.nn.max_pool2d(np.maximum(conv("conv1", x, 2), 0), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0" in layers
        y = conv(f"{block}.conv2", np.maximum(conv(f"{block}.conv1", x, 2 if shrinks else 1), 0))
        x = np.maximum(y + (conv(f"{block}.downsample.0", x, 2) if shrinks else x), 0)
    return qa.nn.linear(x.mean(axis=(2, 3)), *layers["fc"])


def quantized(layers: Layers, images: np.ndarray) -> Any:
    return qa.quantize_model(lambda x: forward(x, layers), np.array_split(images, len(images) // 4))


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
    expected = forward(images, floats)

    # Calibration sees other crops of the photographs, mirrored.
    model = quantized(floats, photographs(0.7)[..., ::-1])
    model(images)  # compiles the kernels and packs the weights
    with qa.trace() as ran:
        model(images)
    began = time.perf_counter()
    logits = model(images).dequantize()
    seconds = time.perf_counter() - began

    cosines = (logits * expected).sum(1) / np.linalg.norm(logits, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{'ImageNet class':<20}{'float32':>8}{'8-bit':>7}{'cosine':>8}")
    for name, wanted, found, cosine in zip(PHOTOGRAPHS, expected.argmax(1), logits.argmax(1), cosines):
        print(f"{name:<20}{wanted:>8}{found:>7}{cosine:>8.4f}")
    agreed = np.count_nonzero(logits.argmax(1) == expected.argmax(1))
    print(f"\ntop-1 agrees on {agreed} of {len(images)}; least cosine {cosines.min():.4f}; {seconds * 1e3:.0f} ms")
    size = sum(x.codes.nbytes for layer in model.layers for x in layer.constants)
    print(f"model: {size:,} bytes, from {sum(w.nbytes + bias.nbytes for w, bias in floats.values()):,}\n\n{ran}")


if __name__ == "__main__":
    main()
