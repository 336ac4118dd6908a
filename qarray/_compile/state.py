"""What a trace did to the copies of its data. Assignments to attributes are replayed, and any other change is not."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import reach
from .reach import Unproved

# The number of an object among the call's, an attribute, and its new value.
Assignment = tuple[int, str, Any]
_MUTABLE = (list, dict, collections.deque)


def _is_mutable(x: Any) -> bool:
    return not isinstance(x, tuple) and reach.is_plain_container(x)


class Watch:
    def __init__(self, data: Any, objects: list[Any], names: reach.Names) -> None:
        self._names, self._objects = names.every, objects
        self._before = [(x, self._parts(x)) for x in reach.outline(data, names.every)]

    def _parts(self, x: Any) -> dict[Any, Any]:
        return dict(reach.parts(x, self._names) or {})

    def assignments(self, result: Any) -> list[Assignment]:
        numbers, found = {id(x): i for i, x in enumerate(self._objects)}, list[Assignment]()
        for x, old in self._before:
            new = self._parts(x)
            changed = [key for key, item in new.items() if key not in old or old[key] is not item]
            if isinstance(x, _MUTABLE) and (changed or list(new) != list(old)):
                raise Unproved(f"a change to a {type(x).__name__}")
            found += [(numbers[id(x)], name, new[name]) for name in changed]
        # Each call gets its own copies of these. So no container may be reached in two ways, and no arrays overlap.
        made = [result, *(value for _, _, value in found)]
        made += [y for x in reach.outline(made, ())[1:] for y in (reach.parts(x, ()) or {}).values()]
        counts = collections.Counter(id(x) for x in [*made, *(x for x, _ in self._before)] if _is_mutable(x))
        spans = sorted({id(x): byte_bounds(x) for x in made if type(x) is np.ndarray and x.size}.values())
        is_shared = any(later < end for (_, end), (later, _) in itertools.pairwise(spans))
        if is_shared or max(counts.values(), default=0) > 1:
            raise Unproved("a list, dict, object or array that is kept in two places")
        return found
