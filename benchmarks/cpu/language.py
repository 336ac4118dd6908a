"""The chat example's model beside llama.cpp: a 128-token prompt, one token after it, and perplexity."""

from __future__ import annotations

import math
import pydoc_data.topics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import chat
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
    return perplexity(lambda x: model.forward(np.array(x), np.int64(0), model.weights, cache, len(x)), texts)


def measure(setup: Setup) -> Iterator[Row]:
    texts, floats = windows(setup.size(16, 1)), llama.load(weights="float32")
    prompt, truth = texts[0][:PROMPT], own_perplexity(floats, texts)
    expected = floats.read(texts[0][: PROMPT + 1], 0, floats.new_cache())
    with tempfile.TemporaryDirectory() as folder:
        llama_peer.write_floats(floats, source := Path(folder, "float32.gguf"))
        del floats
        for scheme, kind in (("int8", "Q8_0"), ("int4", "Q4_0")):
            path, model, name = llama_peer.quantized(source, kind), llama.load(weights=scheme), f"llama.cpp {kind}"
            ours, theirs = own_perplexity(model, texts), perplexity(llama_peer.Peer(path, True).every_logit, texts)
            note = f"perplexity {ours:.2f}; the peer's {theirs:.2f}, float32's {truth:.2f}"
            peer, cache = llama_peer.Peer(path), model.new_cache()
            for work, tokens, position in (("128-token prompt", prompt, 0), ("decode", texts[0][PROMPT:][:1], PROMPT)):
                rivals = {
                    QARRAY: lambda x=tokens, at=position, model=model, cache=cache: model.read(x, at, cache),
                    name: lambda x=tokens, at=position, peer=peer: peer.read(x, at),
                }
                found = {rival: call().copy() for rival, call in rivals.items()}
                for rival, logits in found.items() if position else ():
                    require(rival, work, least_cosine(logits[None], expected[None]) > 0.8, "its logits are far off")
                yield beside(
                    f"SmolLM2-135M {scheme}, {work}", name, median_seconds(rivals, setup.budget(4)), 1.1, note=note
                )
