"""Calibrator: fitting one grid to many batches."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base import checks
from .._engine import clipping, fitting
from .._engine.grid import Fit
from .._engine.histogram import Histogram
from .._engine.job import Job
from .._formats.qtype import PICKLE_VERSION, QType, as_qtype, pickled_fields, traits_of
from .._ir.expr import F32
from .._ir.view import View, boxes
from .._reference import HOST
from .._tools.display.reading import Part
from .._tools.display.tabular import Table, Tabular
from .._tools.display.text import extent

# Values taken at once, and rows: each of those has thousands of bins.
_PIECE, _ROWS = 1 << 18, 256
_MOST_SHOWN = 64


class Calibrator(Tabular):
    """Fits one scale and offset, or one for each channel, to many batches of values, in fixed memory.

    It shows as a table of the ranges that it has seen, and of the parameters that they give.

    Parameters
    ----------
    qtype : str or QType
        The type to fit: a storage, or a QType with no scale and no blocks. Its ``axis`` is that of the channels.
    method : {"minmax", "percentile", "mse"}
        As in ``quantize``. ``"minmax"`` gives exactly what ``quantize`` would for all the batches at once. The others
        work from a histogram whose bins are under 2% wide.
    percentile : float, optional
        The percentile for ``method="percentile"``, by default 99.99.

    Examples
    --------
    >>> calibrator = qa.Calibrator("uint8")
    >>> for batch in ([0, 1.5], [-1, 4.1]):
    ...     _ = calibrator.update(batch)
    >>> calibrator.qtype
    QType('uint8', scale=0.02, offset=50)
    """

    __module__ = "qarray"

    def __init__(
        self, qtype: QType | DTypeLike = "uint8", method: str = "minmax", *, percentile: float | None = None
    ) -> None:
        self._wanted = as_qtype(qtype)
        self._method = clipping.checked_method(method, percentile)
        self._seen: Histogram | None = None
        if self._wanted._storage.is_float:
            raise ValueError(f"{self._wanted.storage} holds values as they are, so there is nothing to calibrate")
        if self._wanted.scale is not None:
            raise ValueError(f"qtype already has a scale, so there is nothing to calibrate: {self._wanted}")
        if self._wanted.block_size is not None:
            raise ValueError("qtype has a block_size, but blocks belong to one array; use quantize")
        if not self._wanted._storage.is_uniform and self._method.name == "mse":
            raise ValueError("a calibrator's method='mse' is for integers; use 'minmax' or 'percentile'")
        if not self._wanted.include_zero and self._method.name != "minmax":
            raise ValueError(f"with include_zero=False a calibrator takes only method='minmax'; got {method!r}")

    def update(self, batch: ArrayLike) -> Calibrator:
        """Takes in a batch of real values.

        Parameters
        ----------
        batch : array_like
            Of any shape, but with as many channels as the earlier batches had.

        Returns
        -------
        Calibrator
            This one, so that calls can be chained.

        Examples
        --------
        >>> qa.Calibrator("int8").update([1, -127]).update([3]).qtype
        QType('int8', scale=1.0, offset=0)
        """
        keeps_nan = self._wanted._storage.keeps_nan
        data = checks.real_array("batch", checks.filled(batch) if keeps_nan else batch)
        with np.errstate(over="ignore"):
            ends = [
                end.reduce(data, None, initial=0)
                for end in ((np.fmin, np.fmax) if keeps_nan else (np.minimum, np.maximum))
            ]
            if not np.isfinite(np.array(ends, F32)).all():
                checks.finite("batch", data.astype(F32, copy=False), keeps_nan)
        axis = self._wanted.axis
        data = data[None] if axis is None else np.moveaxis(data, checks.axis_of(axis, data.ndim), 0)
        if self._seen is not None and len(data) != len(self._seen.low):
            raise ValueError(f"batch has {len(data)} entries on axis {axis}; earlier ones had {len(self._seen.low)}")
        if data.size:
            if self._seen is None:
                self._seen = Histogram(len(data), binned=self._method.name != "minmax")
                if not self._wanted.include_zero:
                    self._seen.low[:] = self._seen.high[:] = np.nan
            for box in boxes(data.shape, min(_PIECE, _ROWS * data[0].size)):
                spans = tuple(slice(span.start, span.stop) for span in box)
                self._seen.add(data[spans].astype(F32, copy=False).reshape(len(box[0]), -1), spans[0])
        return self

    @property
    def qtype(self) -> QType:
        """The QType, with its scale and offset, that fits the batches so far."""
        if self._seen is None:
            raise ValueError("the calibrator has seen no values yet; call update first")
        return self._fitted(self._seen)

    def _fitted(self, seen: Histogram) -> QType:
        wanted = Fit(self._wanted._storage, bool(self._wanted.symmetric), (1,), self._wanted._scales)
        low, high = (View.of(np.nan_to_num(end), F32) for end in clipping.clipped(seen, wanted, self._method))
        grid = fitting.from_range(Job("range", HOST), low, high, wanted)
        parameters: dict[str, Any] = {name: view.read() for name, view in grid.parameters.items()}
        return QType(
            wanted.storage.name, **parameters, axis=self._wanted.axis, **traits_of(wanted.storage, wanted.scales)
        )

    def _table(self) -> Table:
        names = [
            "scale",
            *["offset"] * self._wanted._storage.is_uniform,
            *["intercept"] * (not self._wanted.include_zero),
        ]
        header, rows = ["channel", "range seen", "limits", *names], []
        if self._seen is not None:
            seen = Histogram.of(*(array[:_MOST_SHOWN] for array in self._seen.arrays()))
            qtype = self._fitted(seen)
            numbers = {name: np.atleast_1d(getattr(qtype, name)) for name in ("scale", "offset", "intercept")}
            low, high = Part(np.zeros(()), **numbers, storage=qtype._storage).limits()
            for i in range(len(low)):
                ranges = extent(seen.low[i], seen.high[i]), extent(low[i], high[i])
                channel = "all" if qtype.axis is None else str(i)
                rows.append([channel, *ranges, *(extent(numbers[name][i], numbers[name][i]) for name in names)])
        return header, rows, ">" * len(header)

    def _notes(self) -> list[str]:
        name, percentile = self._method
        notes = [f"Calibrating {self._wanted!r} by {name}" + f" {percentile:g}" * (name == "percentile")]
        if self._seen is None:
            return [*notes, "It has seen no values yet"]
        notes[0] += ". Ranges are widened to include 0" * self._wanted.include_zero
        count = len(self._seen.low)
        return notes + [f"Showing the first {_MOST_SHOWN} of {count:,} channels"] * (count > _MOST_SHOWN)

    def __getstate__(self) -> dict[str, Any]:
        seen = self._seen and self._seen.arrays()
        return {"version": PICKLE_VERSION, "qtype": self._wanted, **self._method._asdict(), "seen": seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = pickled_fields(state)
        self._wanted, self._method = fields["qtype"], clipping.Method(fields["name"], fields["percentile"])
        self._seen = fields["seen"] and Histogram.of(*fields["seen"])
