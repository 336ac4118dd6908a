"""The ten nearest of a million vectors, at a recall of 0.97 or more, beside faiss's exhaustive indexes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import faiss
import numpy as np
from checks import require
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

import qarray as qa

WIDTH, K, RECALL = 384, 10, 0.97
OVERSAMPLES = (2, 4, 7, 10, 15, 20, 25, 30, 40, 50, 60, 100)
INDEXES = ("LSH", "RaBitQfs", "PQ96x4fs", "PQ192x4fs")
Search = Callable[[Any, int], Any]  # from the queries and the oversampling to the indices


def embeddings(count: int) -> Any:
    """Unit vectors that, as real embeddings do, vary mostly along a few directions."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0] / np.sqrt(np.arange(8, WIDTH + 8))[:, None] ** 1.5
    vectors = rng.standard_normal((count, WIDTH), np.float32) @ mixing.astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def peer(name: str, vectors: Any, exact: Any) -> Search:
    """Between unit vectors, the least distance is the greatest product."""
    rough = faiss.index_factory(WIDTH, name)
    rough.train(vectors[:20_000])
    rough.add(vectors)
    index = faiss.IndexRefine(rough, exact)

    def search(queries: Any, oversample: int) -> Any:
        index.k_factor = oversample
        return index.search(queries, K)[1]

    return search


def measure(setup: Setup) -> Iterator[Row]:
    queries, vectors = np.split(embeddings(100 + setup.size(1_000_000, 2000)), [100])
    exact, signs = faiss.IndexFlatL2(WIDTH), qa.quantize(vectors, "binary").T
    exact.add(vectors)
    truth = exact.search(queries, K)[1]
    searches = {f"faiss {name}": peer(name, vectors, exact) for name in setup.size(INDEXES, INDEXES[:2])}
    searches[QARRAY] = lambda x, n: qa.matmul_topk(x, signs, K, rescore=vectors.T, oversample=n).indices

    def is_enough(search: Search, oversample: int) -> bool:
        return (search(queries, oversample)[:, None] == truth[..., None]).sum() >= RECALL * truth.size

    least = {who: next(filter(functools.partial(is_enough, x), OVERSAMPLES), 0) for who, x in searches.items()}
    require(QARRAY, "search", least[QARRAY], f"its recall stays under {RECALL}")
    for count in (1, 100):
        rivals = {who: functools.partial(x, queries[:count], least[who]) for who, x in searches.items() if least[who]}
        seconds = median_seconds(rivals, setup.budget(3))
        best = min(seconds.keys() - {QARRAY}, key=seconds.__getitem__)
        note = f"rescoring {least[QARRAY] * K} and {least[best] * K}"
        yield beside(f"top {K} of {len(vectors):,} vectors, {count} at once", best, seconds, 2, note=note)
