"""The TFLite models given with --models, on a batch, beside LiteRT's reference kernels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from checks import require
from rows import QARRAY, Row, Setup, beside
from timing import median_seconds

import qarray as qa

PEER = "LiteRT's reference kernels"


def measure(setup: Setup) -> Iterator[Row]:
    batch, rng = setup.size(256, 2), np.random.default_rng(0)
    if not setup.models:
        print("  Left out: --models names no file.")
    for path in setup.models:
        model, peer = (
            qa.load_model(path),
            Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF),
        )
        (given,), result = peer.get_input_details(), peer.get_output_details()[0]
        ends = np.iinfo(given["dtype"])
        x = rng.integers(ends.min, ends.max, (batch, *given["shape"]), ends.dtype, endpoint=True)
        peer.allocate_tensors()

        def one(
            sample: np.ndarray, peer: Interpreter = peer, places: tuple[int, int] = (given["index"], result["index"])
        ) -> np.ndarray:
            peer.set_tensor(places[0], sample)
            peer.invoke()
            return peer.get_tensor(places[1])

        rivals = {
            QARRAY: lambda model=model, x=x: model(x).codes,
            PEER: lambda x=x, one=one: np.concatenate([*map(one, x)]),
        }
        work = f"{path.stem}, batch {batch}"
        require(QARRAY, work, np.array_equal(rivals[QARRAY](), rivals[PEER]()), "its codes differ")
        yield beside(work, PEER, median_seconds(rivals, setup.budget(4)), 5)
