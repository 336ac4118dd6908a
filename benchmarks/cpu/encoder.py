"""The MiniLM example on one batch of tokens, beside ONNX Runtime's int8 model and the same code in float32."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnxruntime
from checks import least_cosine, require
from huggingface_hub import hf_hub_download
from minilm import Encoder
from rows import QARRAY, Row, Setup, beside
from semantic_search import documentation, quantized
from timing import CORES, median_seconds

FLOATS, INT8 = "the same code in float32", "ONNX Runtime int8"


def measure(setup: Setup) -> Iterator[Row]:
    floats, settings = Encoder.load(), onnxruntime.SessionOptions()
    narrow, settings.intra_op_num_threads = quantized(floats), CORES
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), settings
    )

    def peer(ids: np.ndarray) -> np.ndarray:
        feed = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        return (session.run(None, feed)[0] * (ids > 0)[..., None]).sum(1)

    for batch in setup.size((1, 32), (2,)):
        # The example batches texts of like length. This is its middle batch.
        batches = list(floats.batches(list(documentation().values()), batch))
        ids = batches[len(batches) // 2][1]
        rivals = {
            name: lambda x=x, ids=ids: x.forward(ids, x.weights, x.config)
            for name, x in ((QARRAY, narrow), (FLOATS, floats))
        }
        rivals[INT8] = lambda ids=ids: peer(ids)
        ours, theirs = (least_cosine(rivals[name](), rivals[FLOATS]()) for name in (QARRAY, INT8))
        work, note = f"MiniLM, {batch} x {ids.shape[1]} tokens", f"least cosine with float32 {ours:.4f}"
        require(QARRAY, work, ours >= 0.995, note)
        require(INT8, work, theirs >= 0.9, f"its least cosine is {theirs:.4f}")
        seconds = median_seconds(rivals, setup.budget(4))
        yield beside(work, FLOATS, seconds, 1.25, note=note)
        yield beside(work, INT8, seconds, 1.0, note=f"its least cosine is {theirs:.4f}")
