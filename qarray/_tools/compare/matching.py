"""Which tensors of two dicts belong together."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._array import QArray


def matched(reference: Mapping[Any, Any], q: Mapping[Any, Any]) -> dict[Any, Any]:
    """For each name in `reference` that has a partner, in its order, the name in `q`.

    Quantizers add to the names of what they quantize, as in `w_quantized` and `w_Q4`. Such a QArray is preferred to
    a plain array of the very name, which a file may keep beside it.
    """
    pairs = {name: name for name in reference if name in q} | dict(_renamed(reference, q))
    taken = set(pairs.values())
    for stem, name in _renamed(q, reference):
        if stem not in taken and name not in pairs:
            pairs[name] = stem
    return {name: pairs[name] for name in reference if name in pairs}


def _renamed(plain: Mapping[Any, Any], quantized: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """Names in `plain`, each with the one QArray whose name goes on from it, and whose shape is its own or reversed."""
    claims: dict[str, list[str]] = {}
    for name, array in quantized.items():
        if isinstance(name, str) and name not in plain and isinstance(array, QArray):
            stems = [name[: cut.start()] for cut in re.finditer(r"[\W_]", name)]
            stem = next((stem for stem in reversed(stems) if stem in plain), None)
            shapes = [array.shape, array.shape[::-1]] if array.ndim == 2 else [array.shape]
            if stem and getattr(plain[stem], "shape", None) in shapes and not isinstance(quantized.get(stem), QArray):
                claims.setdefault(stem, []).append(name)
    return ((stem, names[0]) for stem, names in claims.items() if len(names) == 1)
