"""One NumPy forward function, on floats and then compiled on QArrays, on scikit-learn's handwritten digits."""

from __future__ import annotations

import functools
import timeit
from typing import Any

import blas
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import qarray as qa

Layers = list[tuple[Any, Any]]


def forward(x: Any, layers: Layers) -> np.ndarray:
    for weights, bias in layers[:-1]:
        x = np.maximum(x @ weights + bias, 0)
    weights, bias = layers[-1]
    return np.argmax(x @ weights + bias, axis=1)


def trained() -> tuple[Layers, np.ndarray, np.ndarray]:
    """The float32 layers, and the test images with their labels."""
    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.5, random_state=0
    )
    model = MLPClassifier((256, 128), tol=1e-3, random_state=0).fit(train, train_labels)
    return list(zip(model.coefs_, model.intercepts_)), test, test_labels


def quantized(layers: Layers) -> Layers:
    return [(qa.quantize(weights, "int8", axis=1), bias) for weights, bias in layers]


def main() -> None:
    floats, images, labels = trained()
    layers, compiled = quantized(floats), qa.compile(forward)

    print(f"{len(images)} test images; float32 is {blas.description()}")
    print(f"\n{'':<9}{'accuracy':>9}{'model bytes':>13}{'ms':>8}")
    for name, function, model in (("float32", forward, floats), ("qarray", compiled, layers)):
        accuracy = np.mean(function(images, model) == labels)
        size = sum(weights.nbytes + bias.nbytes for weights, bias in model)
        seconds = min(timeit.repeat(functools.partial(function, images, model), number=20, repeat=25)) / 20
        print(f"{name:<9}{accuracy:>9.2%}{size:>13,}{seconds * 1e3:>8.2f}")
    print(f"\n{compiled.explain(images, layers)}")


if __name__ == "__main__":
    main()
