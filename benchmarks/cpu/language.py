"""The chat example's model beside llama.cpp: a 128-token prompt, one token after it, and perplexity."""

from __future__ import annotations

import math
import pydoc_data.topics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import chat
import compress
import llama
import numpy as np
from checks import least_cosine, require
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

from . import llama_peer

PROMPT, WINDOW = 128, 512


def windows(count: int) -> list[list[int]]:
    """Of Python's language reference, which every installation has."""
    tokenizer, texts = chat.tokenizer_of(llama.MODEL), sorted(set(pydoc_data.topics.topics.values()))
    found = [list(tokenizer.encode(" ".join(text.split())).ids)[:WINDOW] for text in texts]
    return [tokens for tokens in found if len(tokens) == WINDOW][:count]


def perplexity(logits_of: Callable[[list[int]], np.ndarray], texts: list[list[int]]) -> float:
    losses = []
    for tokens in texts:
        logits = logits_of(tokens)[:-1]
        peaks = logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits - peaks).sum(1)) + peaks[:, 0] - logits[np.arange(len(logits)), tokens[1:]])
    return math.exp(np.mean(losses))


def own_perplexity(model: llama.Model, texts: list[list[int]]) -> float:
    cache = model.new_cache()
    return perplexity(lambda x: model.logits(x, 0, cache, len(x)), texts)


def measure(setup: Setup) -> Iterator[Row]:
    texts, floats = windows(setup.size(16, 1)), llama.load(weights="float32")
    prompt, truth = texts[0][:PROMPT], own_perplexity(floats, texts)
    expected = floats.read(texts[0][: PROMPT + 1], 0, floats.new_cache())

    def rows(label: str, weights: str, path: Path, name: str, targets: tuple[float | None, float]) -> Iterator[Row]:
        model = llama.load(weights=weights, cache="float16")  # as llama.cpp's is
        ours, theirs = own_perplexity(model, texts), perplexity(llama_peer.Peer(path, True).every_logit, texts)
        note = f"perplexity {ours:.2f}; the peer's {theirs:.2f}, float32's {truth:.2f}"
        peer, cache = llama_peer.Peer(path), model.new_cache()
        works = ("128-token prompt", prompt, 0), ("decode", texts[0][PROMPT:][:1], PROMPT)
        for (work, tokens, position), target in zip(works, targets):
            rivals = {
                QARRAY: lambda x=tokens, at=position: model.read(x, at, cache),
                name: lambda x=tokens, at=position: peer.read(x, at),
            }
            found = {rival: call().copy() for rival, call in rivals.items()}
            for rival, logits in found.items() if position else ():
                require(rival, work, least_cosine(logits[None], expected[None]) > 0.8, "its logits are far off")
            seconds = median_seconds(rivals, setup.budget(4))
            yield beside(f"SmolLM2-135M {label}, {work}", name, seconds, target, note=note)

    with tempfile.TemporaryDirectory() as folder:
        compress.export(source := Path(folder, "float32.gguf"), floats.config, floats.weights)
        for scheme, kind, target in (("int8", "Q8_0", 1.1), ("int4", "Q4_0", 1.5)):
            yield from rows(scheme, scheme, llama_peer.quantized(source, kind), f"llama.cpp {kind}", (target, target))
        for kind in ("Q4_K_M", "IQ4_NL"):
            path = llama_peer.quantized(source, kind)
            yield from rows(kind, str(path), path, "llama.cpp", (None, 0.8))
        weights = compress.quantized(floats, "iq4_nl", "gptq", compress.calibration(llama.MODEL, len(texts)))
        compress.export(path := Path(folder, "gptq.gguf"), floats.config, weights)
        yield from rows("iq4_nl by gptq, exported", str(path), path, "llama.cpp", (None, 0.8))
