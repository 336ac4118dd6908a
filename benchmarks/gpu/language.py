"""The chat example's model function at Llama-3-8B's shapes, with random int4 weights, beside PyTorch."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import llama
import numpy as np
import torch
from checks import least_cosine, require
from rows import QARRAY, Row, Setup, beside
from timing import Call
from torch.nn import functional

import qarray as qa

from .bench import Bench

PEER, BLOCK, EPS = "PyTorch float16, CUDA graph", 128, 1e-5


def halves(x: Any) -> qa.QArray:
    return qa.quantize(x, "float16")


def peer(tokens: torch.Tensor, position: int, weights: dict[str, Any], cache: list[Any]) -> torch.Tensor:
    """With the products that share an input joined, as a tuned PyTorch model has them."""
    x, (shared, _, width), end = weights["head"][tokens], cache[0][0].shape, position + len(tokens)
    cos, sin = weights["cos"][position:end], weights["sin"][position:end]
    for layer, (keys, values) in zip(weights["layers"], cache):
        found = functional.linear(functional.rms_norm(x, x.shape[-1:], weights["gain"], EPS), layer["first"])
        turned = found[:, : -shared * width].unflatten(1, (-1, 2, width // 2))
        turned = torch.addcmul(turned * cos, turned.flip(2), sin).flatten(2).transpose(0, 1)
        keys[:, position:end] = turned[-shared:]
        values[:, position:end] = found[:, -shared * width :].unflatten(1, (shared, width)).transpose(0, 1)
        operands = turned[None, :-shared], keys[None, :, :end], values[None, :, :end]
        h = functional.scaled_dot_product_attention(*operands, is_causal=position == 0, enable_gqa=True)
        x = torch.addmm(x, h[0].transpose(0, 1).flatten(1), layer["output"].T)
        gate, up = functional.linear(functional.rms_norm(x, x.shape[-1:], weights["gain"], EPS), layer["second"]).chunk(
            2, 1
        )
        x = torch.addmm(x, functional.silu(gate) * up, layer["down"].T)
    return functional.linear(functional.rms_norm(x[-1:], x.shape[-1:], weights["gain"], EPS), weights["head"])


def graphed(call: Call) -> Call:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return lambda: (graph.replay(), result)[1]


def measure(setup: Setup) -> Iterator[Row]:
    bench = Bench(setup)
    count, width, inner, shared, head, words, prompt = setup.size(
        (32, 4096, 14336, 8, 128, 128256, 2048), (2, 256, 384, 1, 64, 99, 40)
    )
    shapes = {"query": (width, width), "key": (shared * head, width), "value": (shared * head, width)}
    shapes |= {"output": (width, width), "gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    floats, exact = {}, {}
    for name, (rows, depth) in (shapes | {"head": (words, width)}).items():
        # Every block has the code 7, so fitting finds this very grid again.
        codes = bench.integers(-7, 8, rows, depth // BLOCK, BLOCK, dtype=torch.int8)
        codes[..., 0] = 7 * (1 - 2 * bench.integers(0, 2, rows, depth // BLOCK, dtype=torch.int8))
        scale = (bench.scales(depth**-0.5 / 8, rows, depth // BLOCK, 1) * 2**16).round() / 2**16
        floats[name] = (codes * scale.half()).flatten(1)
        exact[name] = bench.resident(floats[name], 1.0, storage="float16")

    def quantized(name: str) -> qa.QArray:
        return qa.quantize(exact[name], "int4", axis=1, block_size=BLOCK)

    # The layers have the same values, each in memory of its own.
    tables, gain = llama.rotations(prompt + 1, head, 5e5), qa.quantize(np.ones(width), "float32")
    layers = [
        {"attention_gain": gain, "mlp_gain": gain} | {name: quantized(name) for name in shapes} for _ in range(count)
    ]
    ours = {"head": quantized("head"), "gain": gain, "eps": EPS, "layers": layers}
    ours |= {"embedding": ours["head"]} | {name: qa.quantize(table, "float32") for name, table in tables.items()}
    joined = {"first": ("query", "key", "value"), "output": ("output",), "second": ("gate", "up"), "down": ("down",)}
    theirs = {name: bench.tensor(x).half() for name, x in (tables | {"gain": gain}).items()} | {"head": floats["head"]}
    theirs["layers"] = [
        {key: torch.cat([floats[x] for x in parts]) for key, parts in joined.items()} for _ in range(count)
    ]
    shape = (shared, prompt + 1, head)
    cache = [[qa.zeros(shape, qa.QType("float16")) for _ in "kv"] for _ in range(count)]
    their_cache = [[torch.zeros(shape, dtype=torch.float16, device=bench.where) for _ in "kv"] for _ in range(count)]

    for work, length, position, target in ((f"{prompt:,}-token prompt", prompt, 0, 0.9), ("decode", 1, prompt, 2.3)):
        tokens = bench.integers(0, words, length, dtype=torch.int64)

        def compiled(given: Any = tokens.cpu().numpy(), position: int = position) -> np.ndarray:  # noqa: B008
            with qa.options(precision="half"):
                return np.asarray(llama.compiled(given, np.int64(position), ours, cache, prepare=halves))

        def plain(tokens: torch.Tensor = tokens, position: int = position) -> torch.Tensor:
            return peer(tokens, position, theirs, their_cache)

        replay = graphed(plain) if bench.cuda else plain
        rivals = {QARRAY: compiled, PEER: lambda replay=replay: replay().float().cpu().numpy()}
        warm = time.perf_counter() + setup.budget(4 if position else 0)
        while time.perf_counter() < warm:  # a step that recurs becomes a few launches, in the background
            compiled()
        cosine = least_cosine(rivals[QARRAY](), rivals[PEER]())
        require(QARRAY, work, cosine > 0.999, note := f"the logits' cosine is {cosine:.5f}")
        yield beside(f"Llama-3-8B int4, {work}", PEER, bench.seconds(rivals, 0.05), target, note=note)
