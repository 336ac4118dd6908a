"""Searches NumPy's own documentation by meaning, with an 8-bit sentence encoder and an int8 index.

    python examples/semantic_search.py ["a question" ...] [--model FOLDER]

The model, 90 MB, is downloaded from huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import time
from typing import Any

import blas
import numpy as np
from minilm import MODEL, Config, Encoder, forward

import qarray as qa

QUESTIONS = ["remove duplicate entries", "glue several arrays together", "solve a system of equations"]


@qa.compile
def in_8_bits(ids: np.ndarray, weights: dict[str, Any], config: Config) -> np.ndarray:
    return forward(ids, weights, config, lambda x: qa.quantize(x, "uint8", axis=0))


def quantized(encoder: Encoder) -> Encoder:
    """int8 weights with a scale per column (per word for the vocabulary), and uint8 activations with one per row."""
    weights = dict(encoder.weights)
    for name, array in weights.items():
        if name.startswith("encoder.") and array.ndim == 2:
            weights[name] = qa.quantize(array, "int8", axis=1)
        elif "word_embeddings" in name:
            weights[name] = qa.quantize(array, "int8", axis=0)
    return dataclasses.replace(encoder, weights=weights, forward=in_8_bits)


class Index:
    """Takes vectors as they come. Each is stored in int8 at its own scale, and the room doubles when it runs out."""

    def __init__(self, width: int) -> None:
        self._rows, self._count = qa.zeros((16, width), "int8", axis=0), 0

    def add(self, vectors: np.ndarray) -> None:
        while self._count + len(vectors) > len(self._rows):
            self._rows = np.concatenate([self._rows, qa.zeros(self._rows.shape, "int8", axis=0)])
        self._rows[self._count : self._count + len(vectors)] = vectors
        self._count += len(vectors)

    @property
    def vectors(self) -> qa.QArray:
        return self._rows[: self._count]


def documentation() -> dict[str, str]:
    """The opening paragraph of each NumPy function's docstring."""
    found = {}
    for module in (np, np.linalg, np.fft):
        for name in sorted(module.__all__):
            function = getattr(module, name) if name in vars(module) else None
            if callable(function) and not inspect.isclass(function):
                paragraphs = (inspect.getdoc(function) or "").split("\n\n")
                if prose := next((text for text in paragraphs if text[:1].isupper()), None):
                    found[f"{module.__name__}.{name}"] = " ".join(prose.split())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="a name on huggingface.co, or a folder")
    args = parser.parse_args()

    floats, texts = Encoder.load(args.model), documentation()
    encoders, vectors = {"float32": floats, "qarray": quantized(floats)}, {}
    print(f"{len(texts)} texts; float32 is {blas.description()}\n\n{'':<9}{'model bytes':>13}{'seconds':>9}")
    for name, encoder in encoders.items():
        encoder.embed(list(texts.values()))  # traces each shape, and compiles the kernels
        began = time.perf_counter()
        vectors[name] = encoder.embed(list(texts.values()))
        size = sum(array.nbytes for array in encoder.weights.values())
        print(f"{name:<9}{size:>13,}{time.perf_counter() - began:>9.2f}")
    cosines = (vectors["float32"] * vectors["qarray"]).sum(axis=1)
    print(f"\ncosine with the float32 embedding: least {cosines.min():.4f}, mean {cosines.mean():.4f}")

    index, names = Index(vectors["qarray"].shape[1]), list(texts)
    for batch in np.array_split(vectors["qarray"], 8):
        index.add(batch)
    signs = qa.quantize(index.vectors, "binary")  # these find the candidates, which the int8 vectors then rank
    print(f"index: {index.vectors.nbytes:,} bytes and {signs.nbytes:,} of signs, from {vectors['float32'].nbytes:,}")
    for question, vector in zip(args.questions, encoders["qarray"].embed(args.questions)):
        print(f"\n{question}")
        for score, i in zip(*qa.matmul_topk(vector, signs.T, 3, rescore=index.vectors.T)):
            print(f"  {score:.2f}  {names[i]}: {texts[names[i]][:80]}")


if __name__ == "__main__":
    main()
