"""Quantizes SmolLM2-135M-Instruct by a scheme and a method, and exports it as GGUF for llama.cpp and for chat.py.

With --method gptq each layer is rounded for the inputs that it gets from NumPy's documentation.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chat
import llama
import numpy as np
from tqdm import tqdm

import qarray as qa

SCHEMES = ("iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")
WINDOW = 512
# The matrices that take each of the values that `llama.block` prepares, in order.
TAKERS = (("query", "key", "value"), (), ("output",), ("gate", "up"), ("down",))


def calibration(model: str, count: int) -> list[list[int]]:
    tokenizer = chat.tokenizer_of(model)
    texts = (getattr(np, name).__doc__ or "" for name in sorted(np.__all__))
    windows = (list(tokenizer.encode(" ".join(text.split())).ids)[:WINDOW] for text in dict.fromkeys(texts))
    found = [tokens for tokens in windows if len(tokens) == WINDOW]
    return found[:: max(len(found) // count, 1)][:count]


def layers(model: llama.Model, scheme: str, method: str, texts: list[list[int]]) -> Iterator[dict[str, Any]]:
    """Each is calibrated on what the quantized ones before it give."""
    weights, cache = model.weights, model.new_cache()[0]
    states = [weights["embedding"][tokens] for tokens in texts]
    for layer in weights["layers"]:
        seen: list[np.ndarray] = []
        for x in states:
            llama.block(x, 0, layer, *cache, weights, lambda h, seen=seen: seen.append(h) or h)
        layer = dict(layer)
        for i, keys in enumerate(TAKERS):
            inputs = np.concatenate(seen[i :: len(TAKERS)]) if texts and keys else None
            layer |= {key: qa.quantize(layer[key], scheme, method=method, inputs=inputs) for key in keys}
        states = [llama.block(x, 0, layer, *cache, weights) for x in states]
        yield layer


def quantized(model: llama.Model, scheme: str, method: str, texts: list[list[int]]) -> dict[str, Any]:
    """The weights. As llama.cpp does, it gives the vocabulary 8 bits."""
    weights = dict(model.weights)
    found = layers(model, scheme, method, texts)
    weights["layers"] = list(tqdm(found, "Quantizing", len(weights["layers"]), unit="layer", leave=False))
    weights["embedding"] = qa.quantize(weights["embedding"], "q8_0")
    is_tied = model.config.get("tie_word_embeddings")
    return weights | {"head": weights["embedding"] if is_tied else qa.quantize(weights["head"], "q8_0")}


def export(path: str | Path, config: dict[str, Any], weights: dict[str, Any], model: str = llama.MODEL) -> None:
    tensors = {"token_embd.weight": weights["embedding"], "output_norm.weight": weights["gain"]}
    if weights["head"] is not weights["embedding"]:
        tensors["output.weight"] = weights["head"]
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for i, layer in enumerate(weights["layers"]):
        for key, array in layer.items():
            if key in ("query", "key"):  # GGUF interleaves the two halves of each head
                array = array[np.arange(len(array)).reshape(-1, 2, half).swapaxes(1, 2).ravel()]
            tensors[f"blk.{i}.{llama.LAYER[key][1]}.weight"] = array
    tokenizer = json.loads(Path(llama.file_of(model, "tokenizer.json")).read_text(encoding="utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    words = sorted(vocabulary, key=vocabulary.get)
    metadata = {
        "general.architecture": "llama",
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [3 if word in special else 1 for word in words],  # control, or normal
        "tokenizer.ggml.merges": [x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    qa.save(path, tensors, metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", nargs="?", type=Path, default=Path("smollm2.gguf"), help="the file to write")
    parser.add_argument("--scheme", choices=SCHEMES, default=SCHEMES[0])
    parser.add_argument("--method", choices=("gptq", "search", "minmax"), default="gptq")
    parser.add_argument("--texts", type=int, default=16, help=f"for gptq, each of {WINDOW} tokens")
    parser.add_argument("--model", default=llama.MODEL, help="a SmolLM2: a name on huggingface.co, or a folder")
    args = parser.parse_args()
    if args.out.suffix.lower() != ".gguf" or not args.out.parent.is_dir() or args.texts < 1:
        parser.error("out must be a .gguf file in a folder that exists, and --texts 1 or more")
    try:
        model = llama.load(args.model, "float32", WINDOW)
        texts = calibration(args.model, args.texts) if args.method == "gptq" else []
        export(args.out, model.config, quantized(model, args.scheme, args.method, texts), args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot compress the model: {error}")
    print(f"Wrote {args.out}, {args.out.stat().st_size / 1e6:.0f} MB. Try: python3 run.py chat --weights {args.out}")


if __name__ == "__main__":
    main()
