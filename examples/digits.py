"""One NumPy forward function, run unchanged on floats and on QArrays, on scikit-learn's handwritten digits."""

from __future__ import annotations

import timeit
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import qarray as qa


def forward(x: Any, layers: list[tuple[Any, Any]]) -> np.ndarray:
    for weights, bias in layers[:-1]:
        x = np.maximum(x @ weights + bias, 0)
    weights, bias = layers[-1]
    return np.argmax(x @ weights + bias, axis=1)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.5, random_state=0
    )
    model = MLPClassifier((256, 128), tol=1e-3, random_state=0).fit(train, train_labels)
    floats = list(zip(model.coefs_, model.intercepts_))
    quantized = [(qa.quantize(weights, "int8", axis=1), qa.quantize(bias, "int16")) for weights, bias in floats]
    inputs = qa.quantize(test, "uint8")

    print(f"{len(test)} test images\n\n{'':<9}{'accuracy':>9}{'model bytes':>13}{'ms':>8}")
    for name, x, layers in (("float32", test, floats), ("qarray", inputs, quantized)):
        accuracy = np.mean(forward(x, layers) == test_labels)
        size = sum(weights.nbytes + bias.nbytes for weights, bias in layers)
        seconds = min(timeit.repeat(lambda x=x, layers=layers: forward(x, layers), number=1, repeat=50))
        print(f"{name:<9}{accuracy:>9.2%}{size:>13,}{seconds * 1e3:>8.2f}")

    with qa.trace() as ran:
        forward(inputs, quantized)
    print(f"\n{ran}")


if __name__ == "__main__":
    main()
