"""`map` and `reduce` on small views that NumPy can stride over as they lie, with all else settled beforehand."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.checks import Array, Shape
from .._ir import buffer
from .._ir import expr as e
from .._ir.buffer import Buffer
from .._ir.evaluation import evaluator
from .._ir.expr import Expr
from .._ir.plan import Run
from .._ir.primitives import Fold, Primitive, Reduction, Stage
from .._ir.view import View

_SMALL = 1 << 16


def bound(primitive: Primitive) -> tuple[Run, list[Buffer]] | None:
    """The work and the buffers that it takes, if the primitive is of this kind."""
    if isinstance(primitive, Stage) and _takes(primitive.outputs[0].shape, *primitive[:3]):
        return _mapping(primitive)
    if isinstance(primitive, Reduction):
        terms = tuple(fold.expr for fold in primitive.folds)
        if _takes(primitive.shape, terms, (), primitive.inputs) and _takes((), *primitive.then[:3]):
            return _reduction(*primitive[:5])
    return None


def _takes(shape: Shape, exprs: tuple[Expr, ...], outputs: Sequence[View], inputs: Mapping[str, View]) -> bool:
    views = [*(inputs[name] for name in e.names(exprs) if name in inputs), *outputs]
    plain = all(view.dtype.kind != "V" and view.blocks is None and view.size <= _SMALL for view in views)
    return plain and math.prod(shape) <= _SMALL and not e.tables(exprs) and exprs[0].op is not e.SHIFTED


def _mapping(stage: Stage) -> tuple[Run, list[Buffer]]:
    taken: list[Buffer] = []
    evaluate, write = _evaluation(stage.exprs, stage.inputs, taken), _writer(stage.outputs, taken)
    return lambda buffers: write(buffers, evaluate(buffers)), taken


def _reduction(
    shape: Shape, axes: Shape, folds: tuple[Fold, ...], inputs: Mapping[str, View], then: Stage
) -> tuple[Run, list[Buffer]]:
    taken: list[Buffer] = []
    terms, write = _evaluation(tuple(fold.expr for fold in folds), inputs, taken), _writer(then.outputs, taken)
    keeps, folded = len(axes) < len(shape), tuple(fold.name for fold in folds)
    # Totals that are single numbers are best treated as such.
    numbers = tuple(name for name in e.names(then.exprs) if name not in folded and then.inputs[name].size == 1)
    arrays = [name for name in e.names(then.exprs) if name not in numbers]
    prepare = evaluator(then.exprs, numbers if keeps else (*numbers, *arrays))
    read_numbers = _number_reader([then.inputs[name] for name in numbers], taken)
    readers = {name: _array_reader(then.inputs[name], taken) for name in arrays if name not in folded}
    ufuncs: list[Any] = [fold.op.numpy for fold in folds]
    reducers = [(fold.name, fold.total_dtype, fold.identity, fold.expr.dtype.type) for fold in folds]

    def work(buffers: Sequence[Buffer]) -> None:
        known = {name: read(buffers) for name, read in readers.items()}
        for ufunc, (name, wide, identity, own), term in zip(ufuncs, reducers, terms(buffers)):
            whole = term if term.shape == shape else np.broadcast_to(term, shape)
            known[name] = own(ufunc.reduce(whole, axes, wide, None, keeps, identity))
        rest, first = [known[name] for name in arrays], read_numbers(buffers)
        write(buffers, prepare(*first)(*rest) if keeps else prepare(*first, *rest)())

    return work, taken


def _evaluation(exprs: tuple[Expr, ...], inputs: Mapping[str, View], taken: list[Buffer]) -> Run:
    """Like every function below, it adds the buffers that it will need to `taken`."""
    numbers = tuple(name for name in e.names(exprs) if inputs[name].size == 1)
    prepare, read_numbers = evaluator(exprs, numbers), _number_reader([inputs[name] for name in numbers], taken)
    readers = [_array_reader(inputs[name], taken) for name in e.names(exprs) if name not in numbers]
    latest: list[Any] = [(None, None)]

    def evaluate(buffers: Sequence[Buffer]) -> Sequence[Any]:
        found, (before, prepared) = read_numbers(buffers), latest[0]
        if before is None or not all(map(operator.is_, found, before)):
            latest[0] = _, prepared = found, prepare(*found)
        return prepared(*[read(buffers) for read in readers])

    return evaluate


def _as_number(element: Array) -> Any:
    return element[0] if element.itemsize >= 4 else e.computed_dtype(element.dtype).type(element[0])


def _number_reader(views: Sequence[View], taken: list[Buffer]) -> Callable[[Sequence[Buffer]], list[Any]]:
    elements = [(i, buffer.element_at(view.start, view.dtype, _as_number)) for i, view in enumerate(views, len(taken))]
    taken += [view.buffer for view in views]
    return functools.partial(buffer.numbers, elements=elements)


def _array_reader(view: View, taken: list[Buffer]) -> Run:
    i, size, (low, high) = len(taken), view.dtype.itemsize, view.extent
    shape, dtype, skipped, strides = view.shape, view.dtype, (view.start - low) * size, view.byte_strides
    taken.append(view.buffer)
    start = view.start * size

    def read(buffers: Sequence[Buffer]) -> Array:
        if (host := buffers[i].host) is not None and buffers[i].memory is None:
            return np.ndarray(shape, dtype, host, start, strides)
        return np.ndarray(shape, dtype, buffers[i].read(low * size, high * size), skipped, strides)

    return read


def _writer(views: Sequence[View], taken: list[Buffer]) -> Callable[[Sequence[Buffer], Sequence[Any]], None]:
    ways = [
        (i, view.shape, view.dtype, view.start * view.dtype.itemsize, view.byte_strides)
        for i, view in enumerate(views, len(taken))
    ]
    taken += [view.buffer for view in views]

    def write(buffers: Sequence[Buffer], results: Sequence[Any]) -> None:
        for (i, shape, dtype, start, strides), result in zip(ways, results):
            buffers[i].write(_assign, shape, dtype, start, strides, result)

    return write


def _assign(memory: Array, shape: Shape, dtype: Any, start: int, strides: Sequence[int], result: Any) -> None:
    np.ndarray(shape, dtype, memory, start, strides)[...] = np.asarray(result)
