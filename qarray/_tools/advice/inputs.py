"""The arrays among a function's inputs, however they are nested."""

from __future__ import annotations

import copy
import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import foreign, trees

# The keys that lead from the inputs to one thing in them.
Path = tuple[Any, ...]


def _parts(x: Any) -> Mapping[Any, Any] | None:
    """Of a container, of an xarray Dataset, or of any object that has attributes."""
    if isinstance(x, Mapping):
        return {name: array.load().data for name, array in x.items()} if hasattr(x, "data_vars") else x
    if hasattr(x, "__array__") or inspect.isclass(x) or inspect.ismodule(x) or inspect.isroutine(x):
        return None
    found = trees.parts(x)
    return getattr(x, "__dict__", None) if found is None and not isinstance(x, numbers.Number) else found


def leaves(x: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """All that has no parts. A container that is met again is passed by."""
    seen = set() if seen is None else seen
    if (parts := _parts(x)) is None:
        yield path, x
    elif id(x) not in seen:
        seen.add(id(x))
        for key, part in parts.items():
            yield from leaves(part, (*path, key), seen)


def float_arrays(inputs: Sequence[Any]) -> dict[Path, Any]:
    """An array that is there twice, as tied weights are, is listed at its first place."""
    found: dict[int, tuple[Path, Any]] = {}
    for path, x in leaves(inputs):
        if (isinstance(x, (np.ndarray, QArray)) or foreign.is_labelled(x)) and x.dtype.kind == "f" and x.size > 1:
            found.setdefault(id(x), (path, x))
    return dict(found.values())


def replaced(inputs: Sequence[Any], new: Mapping[int, Any]) -> Any:
    """A deep copy, in which the objects with those ids have given way to others."""
    return copy.deepcopy(inputs, dict(new))


def mirrored(x: Any, found: dict[int, Any]) -> Any:
    """Nested as `x` is, with what was `found` for each id, and None for all else. Objects become dicts."""
    if id(x) not in found and (parts := _parts(x)) is not None:
        found[id(x)] = None
        inner = {key: mirrored(part, found) for key, part in parts.items()}
        if any(part is not None for part in inner.values()):
            is_sequence = isinstance(x, Sequence)
            found[id(x)] = (tuple if isinstance(x, tuple) else list)(inner.values()) if is_sequence else inner
    return found.get(id(x))


def name_of(path: Path, inputs: Sequence[Any], names: Sequence[str]) -> str:
    """As the function would write it, such as `layers[0]['w']` or `model.w`."""
    text, x = names[path[0]], inputs[path[0]]
    for key in path[1:]:
        text += f"[{key!r}]" if isinstance(x, (Mapping, Sequence)) else f".{key}"
        x = (_parts(x) or {})[key]
    return text
