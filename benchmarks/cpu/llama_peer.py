"""llama.cpp, through llama-cpp-python, on GGUF files that it quantizes from the example's model."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama
import llama_cpp
import numpy as np
from timing import CORES

KINDS = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def write_floats(model: llama.Model, path: Path) -> None:
    config, weights = model.config, model.weights
    writer, heads = gguf.GGUFWriter(path, "llama"), config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    words = json.loads(Path(llama.file_of(llama.MODEL, "tokenizer.json")).read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in words["merges"]])
    writer.add_tensor("token_embd.weight", weights["embedding"])
    writer.add_tensor("output_norm.weight", weights["gain"])
    for i, layer in enumerate(weights["layers"]):
        for key, array in layer.items():
            if key in ("query", "key"):
                halves = array.reshape(-1, 2, config["hidden_size"] // heads // 2, array.shape[1])
                array = halves.swapaxes(1, 2).reshape(array.shape)
            writer.add_tensor(f"blk.{i}.{llama.LAYER[key][1]}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(floats: Path, kind: str) -> Path:
    path, options = floats.with_name(f"{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
    options.ftype = KINDS[kind]
    llama_cpp.llama_log_set(_SILENCE, None)
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options)):
        raise OSError(f"llama.cpp could not write {path}")
    return path


_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


class Peer:
    def __init__(self, path: Path, keeps_logits: bool = False) -> None:
        threads = {"n_threads": CORES, "n_threads_batch": CORES}
        self._model = llama_cpp.Llama(str(path), n_ctx=1024, logits_all=keeps_logits, verbose=False, **threads)

    def read(self, tokens: Sequence[int], position: int) -> np.ndarray:
        """The logits that follow those tokens."""
        self._model.n_tokens = position
        self._model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._model.ctx, -1), (self._model.n_vocab(),))

    def every_logit(self, tokens: Sequence[int]) -> np.ndarray:
        self.read(tokens, 0)
        return self._model.scores[: len(tokens)]
