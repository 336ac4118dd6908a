"""The MiniLM example on one batch of texts, beside the same code on float32 arrays."""

from __future__ import annotations

from collections.abc import Iterator

from checks import least_cosine, require
from minilm import Encoder
from rows import QARRAY, Row, Setup, beside
from semantic_search import documentation, quantized
from timing import median_seconds

FLOATS = "the same code in float32"


def measure(setup: Setup) -> Iterator[Row]:
    batch = setup.size(32, 2)
    # The example batches texts of like length. This is its middle batch.
    texts = sorted(documentation().values(), key=len)
    texts = texts[(len(texts) - batch) // 2 :][:batch]
    floats = Encoder.load()
    narrow, work = quantized(floats), f"MiniLM, batch of {batch}"
    rivals = {QARRAY: lambda: narrow.embed(texts), FLOATS: lambda: floats.embed(texts)}
    cosine = least_cosine(rivals[QARRAY](), rivals[FLOATS]())
    note = f"least cosine with float32 {cosine:.4f}"
    require(QARRAY, work, cosine >= 0.995, note)
    yield beside(work, FLOATS, median_seconds(rivals, setup.budget(6)), 1.25, note=note)
