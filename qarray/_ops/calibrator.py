"""Calibrator: fitting one grid to many batches."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._engine import clipping, fitting
from .._engine.grid import Fit
from .._engine.histogram import Histogram
from .._engine.job import Job
from .._formats.qtype import PICKLE_VERSION, QType, as_qtype, pickled_fields, traits_of
from .._ir.expr import F32
from .._ir.view import View, boxes
from .._reference import HOST

# Values taken at once, and rows: each of those has thousands of bins.
_PIECE, _ROWS = 1 << 18, 256


class Calibrator:
    """Fits ``qtype``, per tensor or per axis, to all the batches given to ``update``, in fixed memory.

    ``method`` and ``percentile`` are those of ``quantize``. ``"minmax"`` gives exactly what ``quantize`` would for
    all the batches at once; the others work from a histogram whose bins are under 2% wide.
    """

    __module__ = "qarray"

    def __init__(self, qtype: Any = "uint8", method: str = "minmax", *, percentile: float | None = None) -> None:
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
        """Takes in a batch of real values, and returns the calibrator."""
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
        """The grid for the batches so far."""
        if self._seen is None:
            raise ValueError("the calibrator has seen no values yet; call update first")
        wanted = Fit(self._wanted._storage, bool(self._wanted.symmetric), (1,), self._wanted._scales)
        low, high = (View.of(np.nan_to_num(end), F32) for end in clipping.clipped(self._seen, wanted, self._method))
        grid = fitting.from_range(Job("range", HOST), low, high, wanted)
        parameters: dict[str, Any] = {name: view.read() for name, view in grid.parameters.items()}
        return QType(
            wanted.storage.name, **parameters, axis=self._wanted.axis, **traits_of(wanted.storage, wanted.scales)
        )

    def __getstate__(self) -> dict[str, Any]:
        seen = self._seen and self._seen.arrays()
        return {"version": PICKLE_VERSION, "qtype": self._wanted, **self._method._asdict(), "seen": seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = pickled_fields(state)
        self._wanted, self._method = fields["qtype"], clipping.Method(fields["name"], fields["percentile"])
        self._seen = fields["seen"] and Histogram.of(*fields["seen"])
