"""Quantizes and searches an embedding matrix on a Dask cluster whose memory could not hold it as floats.

    python examples/cluster_search.py [--rows 2000000] [--embeddings FILE.npy] [--address tcp://HOST:PORT]

Without an address it starts two worker processes on this machine. Without a file, which every worker must be able
to open, the vectors are random, and each worker makes its own. The query is a noisy copy of the first vector.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Callable

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster, progress

import qarray as qa

CHUNK_ROWS, DIMENSIONS, BEST = 20_000, 384, 10


def embeddings(path: str | None, start: int, stop: int) -> np.ndarray:
    if path is not None:
        return np.load(path, mmap_mode="r")[start:stop].astype(np.float32)
    vectors = np.random.default_rng(start).standard_normal((stop - start, DIMENSIONS), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def quantized(path: str | None, start: int, stop: int) -> qa.QArray:
    return qa.quantize(embeddings(path, start, stop), "int8", axis=0)


def on_cluster(chunk: Callable[[int, int], qa.QArray], spans: list[tuple[int, int]], query: qa.QArray) -> np.ndarray:
    like = qa.quantize(np.empty((0, 0)))
    pieces = [da.from_delayed(dask.delayed(chunk)(a, b), (b - a, query.size), meta=like) for a, b in spans]
    index = da.concatenate(pieces).persist()
    progress(index)
    held = index.map_blocks(lambda block: np.array([[block.nbytes]]), chunks=(1, 1), meta=np.empty((0, 0), int)).sum()
    print(f"\nthe workers hold {held.compute() / 1e6:,.0f} MB of codes and scales")
    scores = index.map_blocks(lambda block: np.asarray(block @ query), drop_axis=1, meta=np.empty(0, np.float32))
    return scores.argtopk(BEST).compute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000, help="of random vectors")
    parser.add_argument("--embeddings", help="a .npy file with one vector per row")
    parser.add_argument("--address", help="of a running scheduler, whose workers have qarray installed")
    parser.add_argument("--memory", default="1.2GB", help="the limit of each local worker")
    args = parser.parse_args()
    rows = args.rows if args.embeddings is None else len(np.load(args.embeddings, mmap_mode="r"))
    if rows < BEST:
        parser.error(f"there must be at least {BEST} rows")
    spans = [(start, min(start + CHUNK_ROWS, rows)) for start in range(0, rows, CHUNK_ROWS)]
    chunk = functools.partial(quantized, args.embeddings)
    first = embeddings(args.embeddings, 0, 1)[0]
    query = qa.quantize(first + np.random.default_rng(1).normal(0, first.std(), first.size))

    with contextlib.ExitStack() as stack:
        local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        cluster = args.address or stack.enter_context(LocalCluster(memory_limit=args.memory, **local))
        client = stack.enter_context(Client(cluster))
        limits = sum(client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit or 0).values())
        print(f"{rows:,} vectors take {rows * query.size * 4 / 1e6:,.0f} MB as float32")
        print(f"the workers may use {limits / 1e6:,.0f} MB")
        found = on_cluster(chunk, spans, query)
    print("cluster:    ", found)

    alone = qa.topk(np.concatenate([chunk(*span) for span in spans]) @ query, BEST).indices
    print("one process:", alone)
    if not np.array_equal(found, alone):
        raise SystemExit("the results differ")
    print(f"the same top {BEST}")


if __name__ == "__main__":
    main()
