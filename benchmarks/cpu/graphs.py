"""Quantized ONNX files in `load_model`, beside ONNX Runtime on the same files: ResNet-18 in QDQ form, and MiniLM."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import resnet
from checks import least_cosine, require
from huggingface_hub import hf_hub_download
from minilm import Encoder
from rows import QARRAY, Row, Setup, beside
from semantic_search import documentation
from timing import CORES, median_seconds

import qarray as qa

from .onnx_peer import ORT
from .resnet18 import float_model, int8_model


def _row(
    setup: Setup, work: str, path: str | Path, *inputs: np.ndarray, mask: np.ndarray | None = None, truth: Any = None
) -> Row:
    """With a `mask`, the results are compared as embeddings: each text's sum over its tokens.

    Under run-time scales, one value that rounds the other way at a tie changes ever more codes in the layers after it.
    So those are held to the float model's `truth`, which they must be as near as the peer's are.
    """
    model, settings = qa.load_model(path), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    feeds = {tensor.name: x for tensor, x in zip(model.inputs, inputs)}
    rivals = {QARRAY: lambda: model(*inputs).dequantize(), ORT: lambda: session.run(None, feeds)[0]}
    require(QARRAY, work, not model.explain(*inputs).runs_python, "the graph is not compiled whole")
    found = [call() for call in rivals.values()] + [truth] * (mask is not None)
    ours, theirs, *floats = (x if mask is None else (x * mask[..., None]).sum(1) for x in found)
    note = f"least cosine with its results {(cosine := least_cosine(ours, theirs)):.4f}"
    is_as_near = bool(floats) and least_cosine(ours, *floats) >= least_cosine(theirs, *floats) - 0.002
    require(QARRAY, work, cosine >= 0.999 or (cosine >= 0.99 and is_as_near), note)
    return beside(work, ORT, median_seconds(rivals, setup.budget(4)), 1.0, note=note)


def measure(setup: Setup) -> Iterator[Row]:
    step, floats = setup.size(1, 2), resnet.load(resnet.MODEL)
    images, samples = (np.ascontiguousarray(resnet.photographs(share)[..., ::step, ::step]) for share in (0.95, 0.7))
    for batch in setup.size((1, 8), (1,)):
        with tempfile.TemporaryDirectory() as folder:
            graph = int8_model(float_model(floats, images[:batch]), np.split(samples, len(samples) // batch), "QDQ")
            onnx.save(graph, path := Path(folder, "resnet18.onnx"))
            yield _row(setup, f"ResNet-18 in QDQ form, batch {batch}", path, images[:batch])

    encoder, file = Encoder.load(), hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    unquantized = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for batch in setup.size((1, 32), (2,)):
        batches = list(encoder.batches(list(documentation().values()), batch))
        ids = batches[len(batches) // 2][1].astype(np.int64)
        mask, work = (ids > 0).astype(np.int64), f"MiniLM's quantized file, {batch} x {ids.shape[1]} tokens"
        inputs = ids, mask, np.zeros_like(ids)
        truth = unquantized.run(None, {tensor.name: x for tensor, x in zip(unquantized.get_inputs(), inputs)})[0]
        yield _row(setup, work, file, *inputs, mask=mask, truth=truth)
