"""A model's layers against someone else's codes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._array import QArray
from ..._base import checks
from ..._base.checks import Array
from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import printable
from ...testing import _suspects
from . import arithmetic
from .graph import Tensor
from .layer import Layer, Values, batch_of, flattened
from .operands import count_of, has_scale

_MOST_ELEMENTS = 1 << 20  # of the samples in which a cause is sought
_FLOAT_SHARE = 1e-4  # by which another order of float32 arithmetic may change a result


class Difference(NamedTuple):
    """One layer's row in a comparison.

    Attributes
    ----------
    layer : Layer
    differing, size : int
        How many of the codes in the layer's outputs differ, and how many there are.
    worst : float
        The largest difference.
    cause : str
        The likely cause, or an empty string if nothing differs.
    """

    layer: Layer
    differing: int
    size: int
    worst: float
    cause: str


class Differences(Tabular, Sequence[Difference]):
    """What ``Model.compare`` found: a row for each layer that was compared.

    Attributes
    ----------
    first : Layer or None
        The first layer that differs. If none does, it is the first whose given codes could not be checked. So it is
        None only if all that was given agrees.
    cause : str
        The likely cause of that difference, or why that layer was not compared.
    skipped : dict
        For each layer that was not compared, the reason.
    """

    def __init__(
        self, rows: list[Difference], skipped: dict[Layer, str], unchecked: list[Layer], notes: list[str]
    ) -> None:
        self._rows, self.skipped, self._unchecked, self._omissions = rows, skipped, unchecked, notes
        found: list[tuple[Layer | None, str]] = [(row.layer, row.cause) for row in rows if row.differing]
        found += [(layer, f"not compared: {skipped[layer]}") for layer in unchecked]
        self.first, self.cause = found[0] if found else (None, "")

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
        first = next((row.layer for row in self if row.differing), None)
        notes = [f"The first to differ is {first._label}: {printable(first.name)}"] if first else []
        notes += [f"Could not check {x._label}: {printable(self.skipped[x])}" for x in self._unchecked[:8]]
        notes = notes or ["No compared layer differs."]
        notes += [f"Not compared: layers {', '.join(str(x.index) for x in self.skipped)}"] * bool(self.skipped)
        return notes + self._omissions


def compared(layers: Sequence[Layer], values: Values, theirs: Mapping[str, Any], roundings: list[Any]) -> Differences:
    if not isinstance(theirs, Mapping):
        raise TypeError(f"theirs must be a dict of codes by tensor name; got {type(theirs).__name__}")
    if not (count := count_of(values)):
        raise ValueError("the inputs have no samples to compare")
    # Shapes that were worked out on loading are left out, since they are those of one sample.
    made = {x: layer for layer in layers for x in layer.outputs if x.codes is None or x.qtype}
    if not any(x.name in theirs for x in made):
        example = f", such as {next(iter(made)).name!r}" if made else ""
        raise ValueError(f"theirs has none of the names of the layers' outputs{example}")
    # Past a layer that cannot be run, shapes are the file's, which may be placeholders.
    doubtful, given, faults = set[Tensor](), {}, dict[Layer, str]()
    for layer in layers:
        doubtful.update(layer.outputs if layer.unsupported or doubtful.intersection(layer.inputs) else ())
    flat = {x for x in made if x.name in theirs and not x._is_fixed and np.ndim(theirs[x.name]) == 1}
    for x in (x for x in made if x.name in theirs and x not in flat):
        try:
            given[x] = _theirs(x, theirs[x.name], count)
        except ValueError as error:
            if x not in doubtful:
                raise
            faults[made[x]] = str(error)
    rows, skipped, unseen = list[Difference](), dict[Layer, str](), dict[Tensor, set[int]]()
    for layer, rounding in zip(layers, roundings):
        ours: Values = {}
        lacking = [f"its input {x.name!r} was neither given nor computed" for x in layer.inputs if x not in values]
        if layer.unsupported or lacking:
            faults[layer] = layer.unsupported or lacking[0]
        else:
            try:
                ours = layer._run({x: values[x] for x in layer.inputs}, rounding)
            except ValueError as error:  # wrong codes may be ones that a later layer refuses, as a root does
                if not doubtful.intersection(layer.inputs) and not any(row.differing for row in rows):
                    raise
                faults[layer] = str(error)
        given |= {x: _theirs(x, theirs[x.name], count, ours[x]) for x in ours if x in flat}
        wanted = [x for x in layer.outputs if x in given]
        earlier = set[int]().union(*(unseen.get(x, ()) for x in layer.inputs))
        if wanted and ours:
            rows.append(_row(layer, values, [(ours[x], given[x]) for x in wanted], rounding, earlier))
        if layer in faults or (not wanted and any(x in made for x in layer.outputs)):
            skipped[layer] = faults.get(layer, "theirs has nothing by its name")
        values |= ours | {x: given[x] for x in wanted}
        unseen |= {x: earlier | {layer.index} for x in layer.outputs if x not in given}
    unchecked = [layer for layer in skipped if any(x.name in theirs for x in layer.outputs)]
    if not rows:
        raise ValueError(f"none of the layers whose outputs are given can be compared: {skipped[unchecked[0]]}")
    known = {x.name for layer in layers for x in (*layer.inputs, *layer.constants, *layer.outputs)}
    if unknown := [printable(str(name)) for name in theirs if name not in known]:
        # One of them may be a misspelling, unless a later layer has vouched for each that was not given.
        vouched = {i for row in rows for x in row.layer.inputs for i in unseen.get(x, ())}
        suspects = {x for x in skipped if x.index not in vouched and any(y.codes is None for y in x.outputs)}
        unchecked = [layer for layer in skipped if layer in unchecked or layer in suspects]
    return Differences(rows, skipped, unchecked, [f"Not in the model: {', '.join(unknown[:8])}"] * bool(unknown))


def _theirs(tensor: Tensor, given: Any, count: int, ours: Any = None) -> Any:
    """A flat dump will do. Where the file leaves a length free, that takes the shape of `ours`."""
    x = given.codes if isinstance(given, QArray) else checks.real_array(f"theirs[{tensor.name!r}]", given)
    is_other = x.dtype != tensor.storage and x.dtype.itemsize <= np.dtype(tensor.storage).itemsize
    if (x.dtype.kind == "f") != tensor.storage.startswith("float") or (is_other and x.dtype.kind != "f"):
        raise TypeError(f"theirs[{tensor.name!r}] must hold {tensor.storage} codes; got {x.dtype}")
    if tensor._is_fixed and x.shape == (count * tensor.size,):
        x = x.reshape(count, *tensor.shape)
    elif ours is not None and x.size == ours.size:
        x = x.reshape(flattened(tensor, ours).shape if ours.ndim > 1 else ())
    found = batch_of(tensor, x, "litert")
    if len(found) != count and (len(found) != 1 or (tensor.qtype and tensor.codes is None)):
        raise ValueError(f"theirs[{tensor.name!r}] has {len(found)} samples, and the inputs have {count}")
    return found


def _wrong(ours: Array, theirs: Array, is_rounded: bool) -> Array:
    """Float arithmetic may differ by a share of the value or, near zero, of the smaller values around it."""
    found = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    if not is_rounded or ours.dtype.kind != "f" or not found.any():
        return found
    sizes = abs(ours[np.isfinite(ours) & (ours != 0)])
    floor = np.quantile(sizes, 0.25) if sizes.size else 0
    return found & ~np.isclose(theirs, ours, _FLOAT_SHARE, _FLOAT_SHARE * floor)


def _row(layer: Layer, values: Values, pairs: list[tuple[Any, Any]], rounding: Any, earlier: set[int]) -> Difference:
    codes = [np.broadcast_arrays(*(getattr(x, "codes", x) for x in pair)) for pair in pairs]
    wrong = [_wrong(ours, theirs, layer._computes_on_floats) for ours, theirs in codes]
    gaps = np.concatenate([abs(a[where].astype(np.float64) - b[where]) for (a, b), where in zip(codes, wrong)])
    causes = list(_causes(layer, values, pairs[0], wrong[0], rounding)) if wrong[0].any() else []
    if gaps.size and not causes:
        causes = [
            "perhaps rounding: none is off by more than 1"
            if gaps.max() <= 1 and has_scale(layer.outputs[0])
            else "unknown"
        ]
        causes += [f"a fault in layer {', '.join(map(str, sorted(earlier)))}, not given"] * bool(earlier)
    return Difference(layer, gaps.size, sum(x.size for x in wrong), float(gaps.max(initial=0)), "; or ".join(causes))


def _causes(layer: Layer, values: Values, pair: tuple[Any, Any], wrong: Any, rounding: Any) -> Iterator[str]:
    """Sought in the samples that differ most."""
    if layer.operator not in arithmetic.OPERATORS or not layer.inputs or not has_scale(layer.outputs[0]):
        return
    size = max(x.size for x in (*layer.inputs, *layer.outputs))
    chosen = np.argsort(-wrong.reshape(len(wrong), -1).sum(1), kind="stable")[: max(_MOST_ELEMENTS // size, 1)]
    given = layer._operands({x: values[x][chosen % len(values[x])] for x in layer.inputs}, rounding)
    call = arithmetic.OPERATORS[layer.operator](given).call
    expected = call()
    yield from _suspects.causes(call, pair[1].codes[chosen].reshape(expected.shape), expected)
