"""llama.cpp, through llama-cpp-python, on GGUF files that it quantizes from the example's model."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from timing import CORES


def quantized(floats: Path, kind: str) -> Path:
    path, options = floats.with_name(f"{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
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
