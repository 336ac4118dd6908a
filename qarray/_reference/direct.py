"""`map` and `reduce` on small views that NumPy can stride over as they lie, with all else settled beforehand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import expr as e
from .._base.backend import Fold, Stage
from .._base.buffer import Buffer
from .._base.checks import Array, Shape
from .._base.expr import Expr
from .._base.recording import Step
from .._base.view import View
from .evaluation import evaluator, total_type

_SMALL = 1 << 16


def takes(shape: Shape, exprs: tuple[Expr, ...], inputs: Mapping[str, View], outputs: Sequence[View] = ()) -> bool:
    views = [*(inputs[name] for name in e.names(exprs) if name in inputs), *outputs]
    plain = all(view.dtype.kind != "V" and view.blocks is None and view.size <= _SMALL for view in views)
    return plain and math.prod(shape) <= _SMALL and not e.tables(exprs)


def mapping(stage: Stage) -> tuple[Step, list[Buffer]]:
    views = [stage.inputs[name] for name in e.names(stage.exprs)]
    read, evaluate, write = _reader(views), evaluator(stage.exprs), _writer(stage.outputs)
    return lambda buffers: write(buffers, evaluate(read(buffers))), [view.buffer for view in (*views, *stage.outputs)]


def reduction(
    shape: Shape, axes: Shape, folds: tuple[Fold, ...], inputs: Mapping[str, View], then: Stage
) -> tuple[Step, list[Buffer]]:
    exprs, folded = tuple(fold.expr for fold in folds), [fold.name for fold in folds]
    later = [name for name in e.names(then.exprs) if name not in folded]
    views = [*(inputs[name] for name in e.names(exprs)), *(then.inputs[name] for name in later)]
    first = len(views) - len(later)
    order = [[*later, *folded].index(name) for name in e.names(then.exprs)]
    read, terms, finish, write = _reader(views), evaluator(exprs), evaluator(then.exprs), _writer(then.outputs)
    reducers: list[Any] = [(fold.op.numpy.reduce, total_type(fold), fold.identity) for fold in folds]  # type: ignore[attr-defined]
    keeps = len(axes) < len(shape)

    def work(buffers: Sequence[Buffer]) -> None:
        values = read(buffers)
        known = values[first:]
        for (reduce, dtype, identity), term in zip(reducers, terms(values)):
            whole = term if term.shape == shape else np.broadcast_to(term, shape)
            known.append(reduce(whole, axes, dtype, None, keeps, identity))
        write(buffers, finish([known[i] for i in order]))

    return work, [view.buffer for view in (*views, *then.outputs)]


def _as_number(element: Array) -> Any:
    return element.astype(e.widened(element.dtype))[0]


def _reader(views: Sequence[View]) -> Callable[[Sequence[Buffer]], list[Any]]:
    """Of the first buffers."""
    ways: list[Any] = []
    for view in views:
        size, (low, high) = view.dtype.itemsize, view.extent
        window = (low * size, high * size, view.shape, view.dtype, (view.start - low) * size, view.byte_strides)
        ways.append(((view.start, view.dtype, _as_number), None) if view.size == 1 else (None, window))

    def read(buffers: Sequence[Buffer]) -> list[Any]:
        return [
            buffer.number(element) if element else np.ndarray(w[2], w[3], buffer.read(w[0], w[1]), w[4], w[5])
            for buffer, (element, w) in zip(buffers, ways)
        ]

    return read


def _writer(views: Sequence[View]) -> Callable[[Sequence[Buffer], list[Any]], None]:
    """To the last buffers."""
    ways = [
        (i, view.shape, view.dtype, view.start * view.dtype.itemsize, view.byte_strides)
        for i, view in enumerate(views, -len(views))
    ]

    def write(buffers: Sequence[Buffer], results: list[Any]) -> None:
        for (i, shape, dtype, start, strides), result in zip(ways, results):
            np.ndarray(shape, dtype, buffers[i].writable(), start, strides)[...] = np.asarray(result)

    return write
