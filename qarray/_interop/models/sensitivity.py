"""What each layer's weights and activations cost when they alone are quantized."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._base import notices
from ..._base.checks import Array
from ..._formats.qtype import QType
from ..._ops.creation import quantize
from ..._tools.display.tabular import Table, Tabular
from ..._tools.display.text import printable
from ...plot._axes import literal, prepared
from .layer import Layer, single
from .placement import Placement
from .samples import Batch, Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Metric = Callable[[Any, Any], float]
_MOST_DRAWN = 24


class Cost(NamedTuple):
    """The metric with only that layer's `weights` quantized, and with only its `activations`; None if it has none."""

    layer: Layer
    weights: float | None
    activations: float | None


class Sensitivity(Tabular, Sequence[Cost]):
    """A `Cost` for each layer that has something quantized, the worst first. It prints as a table."""

    def __init__(self, rows: list[Cost], label: str) -> None:
        self._rows, self._label = rows, label

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def _table(self) -> Table:
        rows = [
            (str(x.index), printable(x.operator), printable(x.name), *("" if n is None else f"{n:.4g}" for n in costs))
            for x, *costs in self._rows
        ]
        return ("layer", "operator", "name", "weights", "activations"), rows, "><<>>"

    def _notes(self) -> list[str]:
        return [f"Each figure is the {self._label} when only that part is quantized."]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the worst layers' costs as bars.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default a new figure is made.

        Returns
        -------
        matplotlib.axes.Axes
        """
        ax, rows = prepared(ax, None, literal(self._label), ""), self._rows[:_MOST_DRAWN]
        for shift, part in ((-0.2, "weights"), (0.2, "activations")):
            ax.barh(np.arange(len(rows)) + shift, [getattr(row, part) or 0 for row in rows], 0.4, label=part)
        ax.set_yticks(range(len(rows)), [literal(f"{row.layer.index}: {row.layer.name[-30:]}") for row in rows])
        ax.set_ylim(max(len(rows), 1) - 0.5, -0.5)
        ax.legend()
        return ax


class Part(NamedTuple):
    """Of a layer: the values of its rounded constants, or else the grids of its activations, by tensor name."""

    layer: Layer
    constants: Mapping[str, Array]
    grids: Mapping[str, QType]


def relative_error(expected: Any, found: Any) -> float:
    pairs = list(zip(expected, found)) if isinstance(expected, tuple) else [(expected, found)]
    error = sum(np.square(x.astype(np.float64) - y).sum() for x, y in pairs)
    return math.sqrt(error / (sum(np.square(x, dtype=np.float64).sum() for x, _ in pairs) or 1))


def _outputs(floats: Floats, placement: Placement, values: dict[str, Any], part: Part, changed: Collection[str]) -> Any:
    """Only the nodes that depend on the part are run again."""
    values, changed = values | dict(part.constants), {*changed}
    for index, node in enumerate(step.node for step in floats.steps):
        if changed.intersection(node.inputs):
            operands = [values[name] for name in node.inputs]
            for i, name in enumerate(node.inputs):
                if name in part.grids and placement.reads_codes(node, i):
                    operands[i] = quantize(operands[i], part.grids[name]).dequantize()
            values |= floats.run(index, operands)
            changed.update(node.outputs)
    return single([values[name] for name in floats.network.outputs])


def measured(placement: Placement, parts: list[Part], batches: list[Batch], metric: Metric | None) -> Sensitivity:
    floats, measure = Floats(placement.network), metric or relative_error
    totals, shares = np.zeros(len(parts) + 1), np.array([len(np.atleast_1d(batch[0])) for batch in batches])
    with notices.progress("Measuring each layer", len(batches) * len(parts)) as advance:
        for batch, share in zip(batches, shares / shares.sum()):
            values = floats.start(batch)
            for index, step in enumerate(floats.steps):
                values |= floats.run(index, [values[name] for name in step.node.inputs])
            expected = single([values[name] for name in floats.network.outputs])
            with np.errstate(divide="ignore"):
                totals[-1] += share * float(measure(expected, expected))
            for i, part in enumerate(parts):
                found = _outputs(floats, placement, values, part, [*part.constants, *part.grids])
                totals[i] += share * float(measure(expected, found))
                advance(1)
    *costs, best = totals.tolist()
    rows = {part.layer: Cost(part.layer, None, None) for part in parts}
    for part, cost in zip(parts, costs):
        row = rows[part.layer]
        rows[part.layer] = row._replace(weights=cost) if part.constants else row._replace(activations=cost)

    def harm(cost: float) -> float:
        """How far it lies from the metric of the float network itself, which may be infinite."""
        return math.inf if math.isnan(cost) else abs(cost - best) if math.isfinite(best) else -cost * np.sign(best)

    ranked = sorted(
        rows.values(), key=lambda row: -max(harm(x) for x in (row.weights, row.activations) if x is not None)
    )
    return Sensitivity(ranked, "metric" if metric else "relative RMS error of the outputs")
