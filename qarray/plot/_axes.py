"""The Axes to draw on. matplotlib is imported only when something is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._tools.display.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def prepared(ax: Axes | None, title: str | None, xlabel: str, ylabel: str) -> Axes:
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            'qarray.plot needs matplotlib, from the extra "plot" of qarray-cl: `pip install ".[plot]"` in its clone'
        ) from error
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")[1]
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes; got {type(ax).__name__}")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if title is not None:
        ax.set_title(literal(title))
    return ax


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    from matplotlib import rcParams

    return printable(text).replace("$", r"\$") if rcParams["text.parse_math"] else printable(text)


def sampled(label: str, seen: int, size: int) -> str:
    return label if seen == size else f"{label}\n(a sample of {seen:,} values)"


def not_empty(name: str, size: int) -> None:
    if not size:
        raise ValueError(f"{name} is empty, so there is nothing to plot")
