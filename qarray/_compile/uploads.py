"""Keeps a GPU's copies of a function's small ndarrays, such as biases, for as long as their bytes stay the same."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from .._ir.buffer import Buffer
from .signature import Call

# Comparing this many bytes takes about as long as the driver does to start any upload.
_MOST_BYTES = 1 << 18


class Uploads:
    def __init__(self) -> None:
        self._last: dict[int, tuple[bytes, Buffer]] = {}

    def put_in(self, places: list[Any], call: Call, excluded: Collection[int]) -> None:
        """Those that are `excluded` are written, or have results that are views of them."""
        for place, _ in call.spans:
            if (given := call.buffers[place]).nbytes <= _MOST_BYTES and place not in excluded:
                content, last = given.read(0, given.nbytes).tobytes(), self._last.get(place)
                if last is None or last[0] != content:
                    last = self._last[place] = content, Buffer(len(content), np.frombuffer(content, np.uint8))
                places[place] = last[1]
