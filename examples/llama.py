"""A language model of the Llama family in plain NumPy. Its weights may be ndarrays or QArrays."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it teaches NumPy the bfloat16 of the file)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tqdm import tqdm

import qarray as qa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each array of a layer, with its names in Hugging Face's files and in GGUF.
LAYER = {
    "attention_gain": ("input_layernorm", "attn_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "mlp_gain": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
SCHEMES = {"int8": qa.QType("int8", axis=0), "int4": qa.QType("uint4", axis=1, block_size=32), "float32": None}
# A prompt is read this many tokens at a time.
CHUNK = 128


def block(
    x: Any, position: Any, layer: dict[str, Any], keys: Any, values: Any, weights: Any, prepare: Any = lambda x: x
) -> Any:
    """One layer, for tokens from `position` on. Their keys and values join the earlier ones.

    `prepare` is applied to the input of each product: a GPU is fastest if that rounds it to float16.
    """
    new, seen = slice(position, position + len(x)), slice(0, position + len(x))
    cos, sin, width, eps = weights["cos"][new], weights["sin"][new], keys.shape[-1], weights["eps"]

    def heads(y: Any, rotated: bool = True) -> Any:
        y = y.reshape(len(y), -1, 2, width // 2)
        y = y * cos + y[:, :, ::-1] * sin if rotated else y
        return y.reshape(len(y), -1, width).swapaxes(0, 1)

    h = prepare(qa.nn.rms_norm(x, x.shape[-1], layer["attention_gain"], eps))
    query, key, value = h @ layer["query"].T, h @ layer["key"].T, h @ layer["value"].T
    keys[:, new], values[:, new] = heads(key), heads(value, rotated=False)
    h = qa.nn.scaled_dot_product_attention(
        prepare(heads(query)), keys[:, seen], values[:, seen], is_causal="lower_right", enable_gqa=True
    )
    x = x + prepare(h.swapaxes(0, 1).reshape(len(x), -1)) @ layer["output"].T
    h = prepare(qa.nn.rms_norm(x, x.shape[-1], layer["mlp_gain"], eps))
    return x + prepare(qa.nn.silu(h @ layer["gate"].T) * (h @ layer["up"].T)) @ layer["down"].T


def forward(
    tokens: Any, position: Any, weights: dict[str, Any], cache: Any, wanted: int = 1, prepare: Any = lambda x: x
) -> Any:
    """The logits that follow each of the last `wanted` tokens. The first token is at `position`."""
    x = weights["embedding"][tokens].astype(np.float32)
    for layer, (keys, values) in zip(weights["layers"], cache):
        x = block(x, position, layer, keys, values, weights, prepare)
    return prepare(qa.nn.rms_norm(x[-wanted:], x.shape[-1], weights["gain"], weights["eps"])) @ weights["head"].T


compiled = qa.compile(forward)


class Model(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Any]
    forward: Callable[..., Any]
    cache: str = "float32"

    def new_cache(self) -> list[tuple[Any, Any]]:
        """Keys and values for each layer, with room for the whole context.

        In int8, each head's row gets its own scale when it is written.
        """
        context, *_, half = self.weights["cos"].shape
        shape = (self.config["num_key_value_heads"], context, 2 * half)
        make = {
            "int8": lambda: qa.zeros(shape, "int8", axis=2, block_size=shape[2]),
            "float16": lambda: qa.empty(shape, "float16"),
            "float32": lambda: np.empty(shape, np.float32),
        }[self.cache]
        return [(make(), make()) for _ in self.weights["layers"]]

    def logits(self, tokens: Sequence[int], position: int, cache: Any, wanted: int = 1) -> np.ndarray:
        """Those that follow each of the last `wanted` tokens. Half precision loses far less than quantizing has."""
        with qa.options(precision="half"):
            return self.forward(np.array(tokens), np.int64(position), self.weights, cache, wanted)

    def read(self, tokens: Sequence[int], position: int, cache: Any) -> np.ndarray:
        """The logits that follow those tokens."""
        for start in range(0, len(tokens), CHUNK):
            logits = self.logits(tokens[start : start + CHUNK], position + start, cache)
        return logits[0]

    def generate(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        """The likeliest token each time, until the model ends its answer or the context is full."""
        cache, position, tokens = self.new_cache(), 0, prompt
        for _ in range(min(most, len(self.weights["cos"]) - len(prompt) + 1)):
            token = int(self.read(tokens, position, cache).argmax())
            if token in np.ravel(self.config["eos_token_id"]):
                return
            yield token
            position, tokens = position + len(tokens), [token]


def file_of(model: str, name: str) -> str:
    """In a folder, or downloaded from huggingface.co."""
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load(model: str = MODEL, weights: str = "int8", context: int = 2048, cache: str = "int8") -> Model:
    """`weights` is one of the `SCHEMES`, or the path of a GGUF file of that model. Float32 has a float32 cache."""
    config = json.loads(Path(file_of(model, "config.json")).read_text(encoding="utf-8"))
    if config.get("model_type") != "llama" or config.get("rope_scaling") or config.get("attention_bias"):
        raise ValueError(f"{model} is not a plain Llama model, with no bias and no scaling of positions")
    is_gguf, count = weights not in SCHEMES, config["num_hidden_layers"]
    read = _gguf_reader(weights, config) if is_gguf else _reader(file_of(model, "model.safetensors"), weights)
    prefix, embedding, gain, head = (
        ("blk", "token_embd", "output_norm", "output")
        if is_gguf
        else ("model.layers", "model.embed_tokens", "model.norm", "lm_head")
    )
    with tqdm(total=count + 1, desc="Loading", unit="layer", leave=False) as bar:
        found = {"embedding": read(embedding), "gain": read(gain), "eps": config["rms_norm_eps"], "layers": []}
        found["head"] = found["embedding"] if config.get("tie_word_embeddings") else read(head)
        for i in range(count):
            bar.update()
            found["layers"].append({key: read(f"{prefix}.{i}.{names[is_gguf]}") for key, names in LAYER.items()})
    tables = rotations(context, config["hidden_size"] // config["num_attention_heads"], config["rope_theta"])
    if weights == "float32":
        return Model(config, found | tables, forward)
    # As QArrays they stay on the device.
    return Model(config, found | {name: qa.quantize(x, "float32") for name, x in tables.items()}, compiled, cache)


def rotations(context: int, width: int, theta: float) -> dict[str, np.ndarray]:
    """What each position multiplies the two halves of a head by, and the halves swapped."""
    angles = np.arange(context)[:, None, None, None] * theta ** -(np.arange(0, width, 2) / width)
    return {"cos": np.cos(angles).astype(np.float32), "sin": (np.sin(angles) * [[-1], [1]]).astype(np.float32)}


def _reader(path: str, scheme: str) -> Callable[[str], Any]:
    """It takes a piece at a time, so that the floats are never all in memory."""

    def piece(name: str, rows: slice) -> np.ndarray:
        with safe_open(path, "numpy") as file:
            return file.get_slice(name)[rows].astype(np.float32)

    def read(name: str) -> Any:
        with safe_open(path, "numpy") as file:
            rows, *columns = file.get_slice(name := f"{name}.weight").get_shape()
        if scheme == "float32":
            return piece(name, slice(None))
        if ".layers." in name or not columns:
            return qa.quantize(piece(name, slice(None)), SCHEMES[scheme] if columns else "float32")
        # The vocabulary is large, and would lose the most from 4 bits.
        pieces = (
            qa.quantize(piece(name, slice(i, min(i + 1024, rows))), SCHEMES["int8"]) for i in range(0, rows, 1024)
        )
        codes, scales = map(np.concatenate, zip(*((q.codes, q.scale) for q in pieces)))
        return qa.QArray(codes, scales, axis=0)

    return read


def _gguf_reader(path: str, config: dict[str, Any]) -> Callable[[str], Any]:
    tensors, width = qa.load(path), config["hidden_size"] // config["num_attention_heads"]
    found = getattr(tensors.get("token_embd.weight"), "shape", None)
    if (
        found != (config["vocab_size"], config["hidden_size"])
        or f"blk.{config['num_hidden_layers']}.attn_q.weight" in tensors
    ):
        raise ValueError(f"{path} holds another model; name the one that it was made from")

    def read(name: str) -> Any:
        array = tensors.pop(f"{name}.weight")
        if name.endswith(("attn_q", "attn_k")):  # GGUF interleaves the two halves of each head
            array = array[np.arange(len(array)).reshape(-1, width // 2, 2).swapaxes(1, 2).ravel()]
        return array if isinstance(array, qa.QArray) else qa.quantize(array, array.dtype.name)

    return read
