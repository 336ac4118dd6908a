"""sentence-transformers/all-MiniLM-L6-v2 in plain NumPy. Its weights may be ndarrays or QArrays."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256


@dataclass(frozen=True)
class Encoder:
    """`prepare` is applied to the activations before each product with a weight matrix."""

    config: dict[str, Any]
    tokenizer: Any
    weights: dict[str, Any]
    prepare: Callable[[np.ndarray], Any] = np.asarray

    @staticmethod
    def load(model: str = MODEL) -> Encoder:
        """From a folder, or by name from huggingface.co. Linear layers are stored as (inputs, outputs)."""

        def path(name: str) -> str:
            return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

        weights = {
            name: np.ascontiguousarray(array.T) if name.startswith("encoder.") else array
            for name, array in load_file(path("model.safetensors")).items()
            if not name.startswith("pooler.") and array.dtype == np.float32
        }
        config = json.loads(Path(path("config.json")).read_text(encoding="utf-8"))
        return Encoder(config, Tokenizer.from_file(path("tokenizer.json")).compile(), weights)

    def embed(self, texts: Sequence[str], batch: int = 32) -> np.ndarray:
        """One unit vector per text."""
        tokens = [self._tokens(text) for text in texts]
        order = np.argsort([len(ids) for ids in tokens])  # like lengths together, for less padding
        vectors = np.empty((len(texts), self.config["hidden_size"]), np.float32)
        for start in range(0, len(texts), batch):
            chosen = order[start : start + batch]
            ids = np.zeros((len(chosen), len(tokens[chosen[-1]])), np.int64)
            for row, i in zip(ids, chosen):
                row[: len(tokens[i])] = tokens[i]
            vectors[chosen] = self._forward(ids)
        return vectors

    def _tokens(self, text: str) -> list[int]:
        ids = [token for token in self.tokenizer.encode(text).ids if token]  # 0 is padding
        return ids if len(ids) <= MOST_TOKENS else ids[: MOST_TOKENS - 1] + ids[-1:]

    def _forward(self, ids: np.ndarray) -> np.ndarray:
        (batch, length), real = ids.shape, ids > 0
        x = np.asarray(self.weights["embeddings.word_embeddings.weight"][ids])
        x = x + self.weights["embeddings.position_embeddings.weight"][:length]
        x = x + self.weights["embeddings.token_type_embeddings.weight"][0]
        x = self._norm(x.reshape(batch * length, -1), "embeddings")
        for layer in range(self.config["num_hidden_layers"]):
            at = f"encoder.layer.{layer}"
            attended = self._linear(self.prepare(self._attend(x, real, at)), f"{at}.attention.output.dense")
            x = self._norm(x + attended, f"{at}.attention.output")
            hidden = gelu(self._linear(self.prepare(x), f"{at}.intermediate.dense"))
            x = self._norm(x + self._linear(self.prepare(hidden), f"{at}.output.dense"), f"{at}.output")
        pooled = (x.reshape(batch, length, -1) * real[..., None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def _attend(self, x: np.ndarray, real: np.ndarray, at: str) -> np.ndarray:
        prepared, heads = self.prepare(x), (*real.shape, self.config["num_attention_heads"], -1)
        query, key, value = (
            self._linear(prepared, f"{at}.attention.self.{name}").reshape(heads).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = np.where(real[:, None, None, :], query @ key.mT * query.shape[-1] ** -0.5, -np.inf)
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (scores / scores.sum(axis=-1, keepdims=True) @ value).swapaxes(1, 2).reshape(x.shape)

    def _linear(self, x: Any, name: str) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["layer_norm_eps"])
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]


def gelu(x: np.ndarray) -> np.ndarray:
    """The tanh form, within 0.001 of the model's own: NumPy has no erf."""
    return 0.5 * x * (1 + np.tanh(0.7978846 * x * (1 + 0.044715 * x * x)))
