"""sentence-transformers/all-MiniLM-L6-v2 in plain NumPy. Its weights may be ndarrays or QArrays."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import qarray as qa

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256


class Config(NamedTuple):
    width: int
    layers: int
    heads: int
    eps: float


def forward(ids: Any, weights: dict[str, Any], config: Config, prepare: Callable[[Any], Any] = lambda x: x) -> Any:
    """A unit vector for each row of tokens. `prepare` is applied to the input of each product with weights."""
    (batch, length), real = ids.shape, ids > 0

    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + config.eps)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(x: Any, at: str) -> Any:
        query, key, value = (
            linear(x, f"{at}.attention.self.{name}").reshape(batch, length, config.heads, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        found = qa.nn.scaled_dot_product_attention(query, key, value, real[:, None, None, :])
        return found.swapaxes(1, 2).reshape(x.shape)

    x = weights["embeddings.word_embeddings.weight"][ids] + weights["embeddings.position_embeddings.weight"][:length]
    x = norm((x + weights["embeddings.token_type_embeddings.weight"][0]).reshape(batch * length, -1), "embeddings")
    for at in (f"encoder.layer.{layer}" for layer in range(config.layers)):
        x = norm(x + linear(prepare(attend(prepare(x), at)), f"{at}.attention.output.dense"), f"{at}.attention.output")
        hidden = qa.nn.gelu(linear(prepare(x), f"{at}.intermediate.dense"))
        x = norm(x + linear(prepare(hidden), f"{at}.output.dense"), f"{at}.output")
    pooled = (x.reshape(batch, length, -1) * real[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@dataclass(frozen=True)
class Encoder:
    config: Config
    tokenizer: Any
    weights: dict[str, Any]
    forward: Callable[..., np.ndarray] = forward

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
        saved = json.loads(Path(path("config.json")).read_text(encoding="utf-8"))
        config = Config(*map(saved.get, ("hidden_size", "num_hidden_layers", "num_attention_heads", "layer_norm_eps")))
        return Encoder(config, Tokenizer.from_file(path("tokenizer.json")).compile(), weights)

    def embed(self, texts: Sequence[str], batch: int = 32) -> np.ndarray:
        """One unit vector per text."""
        vectors = np.empty((len(texts), self.config.width), np.float32)
        for chosen, ids in self.batches(texts, batch):
            vectors[chosen] = self.forward(ids, self.weights, self.config)
        return vectors

    def batches(self, texts: Sequence[str], batch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Texts of like length go together. Their tokens are padded to few shapes, since each is compiled."""
        tokens = [self._tokens(text) for text in texts]
        order = np.argsort([len(ids) for ids in tokens])
        for start in range(0, len(texts), batch):
            chosen = order[start : start + batch]
            ids = np.zeros((len(chosen), -(-len(tokens[chosen[-1]]) // 4) * 4), np.int64)
            for row, i in zip(ids, chosen):
                row[: len(tokens[i])] = tokens[i]
            yield chosen, ids

    def _tokens(self, text: str) -> list[int]:
        ids = [token for token in self.tokenizer.encode(text).ids if token]  # 0 is padding
        return ids if len(ids) <= MOST_TOKENS else ids[: MOST_TOKENS - 1] + ids[-1:]
