"""A model's layers against someone else's codes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base import checks
from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import printable
from ...testing import _suspects
from . import arithmetic
from .graph import Tensor
from .layer import Layer, Values, batch_of
from .operands import count_of

_MOST_ELEMENTS = 1 << 20  # of the samples in which a cause is sought


class Difference(NamedTuple):
    """Of the `size` codes in a layer's outputs, `differing` do, by at most `worst`."""

    layer: Layer
    differing: int
    size: int
    worst: float
    cause: str


class Differences(Tabular, Sequence[Difference]):
    """A row for each layer compared. ``first`` is the first layer that differs, or None; ``cause`` is its cause."""

    def __init__(self, rows: list[Difference], notes: list[str]) -> None:
        self._rows, self._omissions = rows, notes
        row = next((row for row in rows if row.differing), None)
        self.first, self.cause = row.layer if row else None, row.cause if row else ""

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def _table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                str(x.layer.index),
                printable(x.layer.operator),
                f"{x.differing:,}",
                f"{x.size:,}",
                f"{x.worst:g}",
                x.cause,
            )
            for x in self
        ]
        return ("layer", "operator", "differ", "of", "worst", "likely cause"), rows, "><>>><"

    def _notes(self) -> list[str]:
        first = self.first and f"The first to differ is {self.first._label}: {printable(self.first.name)}"
        return [first or "No compared layer differs.", *self._omissions]


def compared(layers: Sequence[Layer], values: Values, theirs: Mapping[str, Any], roundings: list[Any]) -> Differences:
    if not isinstance(theirs, Mapping):
        raise TypeError(f"theirs must be a dict of codes by tensor name; got {type(theirs).__name__}")
    count = count_of(values)
    made = [x for layer in layers for x in layer.outputs if x.codes is None]
    # Past a layer that cannot be run, shapes are the file's, which may be placeholders.
    doubtful, given = set[Tensor](), {}
    for layer in layers:
        doubtful.update(layer.outputs if layer.unsupported or doubtful.intersection(layer.inputs) else ())
    for x in (x for x in made if x.name in theirs):
        with contextlib.suppress(*[ValueError] * (x in doubtful)):
            given[x] = _theirs(x, theirs[x.name], count)
    if not any(x.name in theirs for x in made):
        example = f", such as {made[0].name!r}" if made else ""
        raise ValueError(f"theirs has none of the names of the layers' outputs{example}")
    known = {x.name for layer in layers for x in (*layer.inputs, *layer.constants, *layer.outputs)}
    rows, skipped, unseen = [], [], dict[Tensor, set[int]]()
    for layer, rounding in zip(layers, roundings):
        wanted = [x for x in layer.outputs if x in given]
        can_run = not layer.unsupported and all(x in values for x in layer.inputs)
        ours: Values = {}
        with contextlib.suppress(*[ValueError] * bool(doubtful.intersection(layer.inputs))):
            ours = layer._run({x: values[x] for x in layer.inputs}, rounding) if can_run else {}
        earlier = set[int]().union(*(unseen.get(x, ()) for x in layer.inputs))
        if wanted and ours:
            rows.append(_row(layer, values, [(ours[x], given[x]) for x in wanted], rounding, earlier))
        elif any(x.codes is None for x in layer.outputs):
            skipped.append(str(layer.index))
        values |= ours | {x: given[x] for x in wanted}
        unseen |= {x: earlier | {layer.index} for x in layer.outputs if x not in given}
    if not rows:
        raise ValueError("none of the layers whose outputs are given can be run")
    notes = [f"Not compared: layers {', '.join(skipped)}"] * bool(skipped)
    strangers = [printable(name) for name in theirs if name not in known]
    return Differences(rows, notes + [f"Not in the model: {', '.join(strangers[:8])}"] * bool(strangers))


def _theirs(tensor: Tensor, given: Any, count: int) -> Any:
    """A flat dump will do."""
    x = given.codes if isinstance(given, QArray) else checks.real_array(f"theirs[{tensor.name!r}]", given)
    is_other = x.dtype != tensor.storage and x.dtype.itemsize <= np.dtype(tensor.storage).itemsize
    if (x.dtype.kind == "f") != tensor.storage.startswith("float") or (is_other and x.dtype.kind != "f"):
        raise TypeError(f"theirs[{tensor.name!r}] must hold {tensor.storage} codes; got {x.dtype}")
    found = batch_of(tensor, x.reshape(count, *tensor.shape) if x.shape == (count * tensor.size,) else x, "litert")
    if len(found) != count:
        raise ValueError(f"theirs[{tensor.name!r}] has {len(found)} samples, and the inputs have {count}")
    return found


def _row(layer: Layer, values: Values, pairs: list[tuple[Any, Any]], rounding: Any, earlier: set[int]) -> Difference:
    codes = [[getattr(x, "codes", x) for x in pair] for pair in pairs]
    wrong = [(ours != theirs) & ((ours == ours) | (theirs == theirs)) for ours, theirs in codes]
    gaps = np.concatenate([abs(a[where].astype(np.float64) - b[where]) for (a, b), where in zip(codes, wrong)])
    causes = list(_causes(layer, values, pairs[0], wrong[0], rounding)) if wrong[0].any() else []
    if gaps.size and not causes:
        causes = ["perhaps rounding: none is off by more than 1" if gaps.max() <= 1 else "unknown"]
        causes += [f"a fault in layer {', '.join(map(str, sorted(earlier)))}, not given"] * bool(earlier)
    return Difference(layer, gaps.size, sum(x.size for x in wrong), float(gaps.max(initial=0)), "; or ".join(causes))


def _causes(layer: Layer, values: Values, pair: tuple[Any, Any], wrong: Any, rounding: Any) -> Iterator[str]:
    """Sought in the samples that differ most."""
    if layer.operator not in arithmetic.OPERATORS:
        return
    size = max(x.size for x in (*layer.inputs, *layer.outputs))
    chosen = np.argsort(-wrong.reshape(len(wrong), -1).sum(1), kind="stable")[: max(_MOST_ELEMENTS // size, 1)]
    given = layer._operands({x: values[x][chosen % len(values[x])] for x in layer.inputs}, rounding)
    call = arithmetic.OPERATORS[layer.operator](given).call
    expected = call()
    yield from _suspects.causes(call, pair[1].codes[chosen].reshape(expected.shape), expected)
