"""Reading and writing items, whatever run-time lengths and shifts they have.

Work on an axis of run-time length covers its *bucket*, the next power of two, and masks the rest. So it costs at most
twice its length, and few graphs serve every length. Work that cannot be masked pins the length itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.checks import Shape
from .._base.recording import Untraceable
from .._engine.grid import Grid, parameter_shape
from .._engine.job import Formula, order_of, values
from .._engine.tensor import Tensor
from .._ir import expr as e
from .._ir import graph
from .._ir.expr import F32, I64, DType
from .._ir.view import View
from .numbers import Number
from .recorder import Recorder
from .value import Item, Lengths, tidy

_LEAST_BUCKET, _DEEPEST_EXACT, _MARK = 32, 8, 1 << 40


def is_single(x: Any) -> bool:
    """Whether it counts as a number, not as an array."""
    return x.is_scalar if type(x) is Item else isinstance(x, (int, float, np.generic))


def lifted(recorder: Recorder, x: Any, dtype: DType | None = None) -> Item:
    """Any operand as an item. A number becomes `dtype`."""
    if type(x) is Item:
        return x
    if is_single(x):
        dtype = np.asarray(x._value if type(x) is Number else x).dtype if dtype is None else dtype
        with np.errstate(over="ignore"):
            return Item(Tensor.plain(recorder.number(x, recorder.checked(dtype))), is_scalar=True, is_writable=False)
    if type(x) in (list, tuple) and any(type(item) in (Item, Number) for item in x):
        raise Untraceable("a list of traced values as an array; use np.stack")
    array = np.asarray(x)
    return Item(Tensor.plain(View.of(array, recorder.checked(array.dtype))), is_writable=False)


def viewed(x: Item, change: Callable[[Tensor], Tensor], **fields: Any) -> Item:
    """`change` makes a view of a tensor."""
    tensor, exact = change(x.tensor), x.exact
    if x.shifts and any(new is not old for new, old in zip(tensor.buffers, x.tensor.buffers)):
        raise Untraceable("a view that cuts blocks, of a slice at a run-time position")
    if tensor.format.is_elastic and tensor.buffers[1] is not x.tensor.buffers[1] and not x.is_current:
        fields["is_current"] = graph.active.get().unwritten(tensor)  # type: ignore[union-attr]
    blocks = x.blocks and _blocks_after(x, change)

    def exact_view() -> Tensor | None:
        return change(found) if exact and (found := exact()) else None

    return x._replace(tensor=tensor, blocks=blocks, exact=exact and exact_view, **{"is_scalar": False, **fields})


def _blocks_after(x: Item, change: Callable[[Tensor], Tensor]) -> Shape:
    """The same view is made of a grid with a scale for each index, whose strides mark the axis that has blocks."""
    assert x.storage is not None
    each, size = tuple(min(block, 1) for block in x.blocks), max(x.blocks)
    marks = View.counting(parameter_shape(each, x.shape), tuple(_MARK if block > 1 else block for block in x.blocks))
    grid = change(Tensor(x.tensor.codes, Grid(x.storage, marks, None, each))).grid
    blocks = [block and (size if abs(stride) >= _MARK else 1) for block, stride in zip(grid.blocks, grid.scale.strides)]
    return tuple(blocks if sum(block > 1 for block in blocks) < 2 else grid.blocks)


def layout_of(x: Item) -> Shape:
    """The blocks of its grid, or of the grid that it would be fitted to."""
    return x.blocks or x.tensor.grid.blocks


def unrounded(recorder: Recorder, op: str, tensor: Tensor, lengths: Lengths = ()) -> Item:
    """An exact result. It is floats, so that a write to it does not round, and its codes serve until then."""
    item = computed(recorder, op, values(tensor)._replace(order=order_of([tensor], tensor.shape)), F32)
    item = item._replace(storage=tensor.format, blocks=tensor.grid.blocks, lengths=lengths)
    kept = recorder.adopted(tensor)
    return with_codes(recorder, item, lambda: kept)


def with_codes(recorder: Recorder, x: Item, make: Callable[[], Tensor | None], *sources: Item) -> Item:
    """`make` is called only if the codes are wanted, and nothing that they depend on has been written."""
    depth = 1 + max([getattr(source.exact, "depth", 0) for source in sources], default=0)
    is_own, are_sources = recorder.unwritten(x.tensor), recorder.unwritten(*[source.tensor for source in sources])
    once = functools.cache(lambda: recorder.adopted(found) if are_sources() and (found := make()) else None)
    exact: Any = lambda: once() if is_own() else None  # noqa: E731
    exact.depth = depth
    return x._replace(exact=exact) if depth <= _DEEPEST_EXACT else x


def coded(x: Item) -> Item:
    """As codes, if it has any."""
    found = x.exact() if x.exact and not x.shifts else None
    return x._replace(tensor=found, storage=found.format, blocks=(), exact=None) if found else x


def computed(recorder: Recorder, op: str, formula: Formula, dtype: DType) -> Item:
    formula = formula.then(formula.expr.to(e.computed_dtype(dtype)))
    return Item(Tensor.plain(recorder.job(op).compute(formula, recorder.checked(dtype))))


def cut(x: Item, axis: int, extent: int) -> Item:
    return x if x.shape[axis] == extent else viewed(x, lambda tensor: tensor.sliced(axis % x.ndim, 0, extent))


def _bucket(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _LEAST_BUCKET)


def bucketed(recorder: Recorder, x: Item) -> Item:
    for axis, length in enumerate(x.lengths):
        if length is not None:
            x = cut(x, axis, min(x.shape[axis], recorder.pin(recorder.book.apply(_bucket, length))))
    return x


def pinned(recorder: Recorder, x: Item, axes: Sequence[int] | None = None) -> Item:
    """With no run-time length on those axes, or on any."""
    lengths = list(x.lengths)
    for axis in (range(x.ndim) if axes is None else axes) if lengths else ():
        if lengths[axis] is not None:
            x, lengths[axis] = cut(x, axis, recorder.pin(lengths[axis])), None
    return x._replace(lengths=tidy(lengths)) if lengths else x


def aligned(recorder: Recorder, items: Sequence[Item]) -> tuple[list[Item], Lengths]:
    """Items that broadcast together as their real lengths do, and the lengths of the result."""
    items, lengths = list(items), list[Number | None]()
    for axis in range(-max(x.ndim for x in items), 0) if any(x.lengths for x in items) else ():
        moving = [
            i
            for i, x in enumerate(items)
            if -axis <= x.ndim and (x.shape[axis] != 1 or x.each_length[axis] is not None)
        ]
        found = [items[i].each_length[axis] for i in moving]
        is_shared = bool(found) and found[0] is not None and all(length is found[0] for length in found)
        lengths.append(found[0] if is_shared else None)
        for i in moving:
            items[i] = (
                cut(items[i], axis, min(items[j].shape[axis] for j in moving))
                if is_shared
                else pinned(recorder, items[i], [axis])
            )
    return [bucketed(recorder, x) for x in items], tidy(lengths)


def inside(recorder: Recorder, shape: Shape, lengths: Lengths, axes: Sequence[int]) -> Formula | None:
    """Where every one of those axes is within its run-time length, if any has one."""
    tests, inputs = [], dict[str, View]()
    for axis in (axis for axis in axes if lengths and lengths[axis] is not None):
        tests.append(e.variable(f"along{axis}", I64) < e.variable(f"length{axis}", I64))
        inputs |= {f"along{axis}": positions(shape, axis), f"length{axis}": recorder.number(lengths[axis], I64)}
    return Formula(functools.reduce(e.bitwise_and, tests), inputs, shape) if tests else None


def positions(shape: Shape, axis: int) -> View:
    here = [i == axis % len(shape) for i in range(len(shape))]
    return View.counting(tuple(n if it else 1 for n, it in zip(shape, here)), tuple(map(int, here)))


def masked(recorder: Recorder, x: Item, real: Formula, axes: Sequence[int], fill: float) -> Formula:
    """A formula of `x`, with `fill` beyond the run-time lengths of those axes."""
    within = inside(recorder, x.shape, x.lengths, axes)
    return real if within is None else real.then(e.select(within.expr, real.expr, fill), within.inputs)


def settled(recorder: Recorder, x: Item) -> Tensor:
    """Its tensor, copied from wherever its shifts put it."""
    if not x.shifts:
        return x.tensor
    views = []
    for view, shift in zip(x.tensor.views, x.shifts):
        if shift is not None:
            known = {"shift": recorder.number(shift, I64), "rest": View.counting(view.shape, view.strides)}
            view = looked_up(
                recorder, view, Formula(e.variable("shift", I64) + e.variable("rest", I64), known, view.shape)
            )
        views.append(view)
    return x.tensor.with_views(views)


def looked_up(recorder: Recorder, view: View, position: Formula) -> View:
    """The elements that lie so far after the view's start."""
    table = {"table": view._replace(shape=(), strides=())}
    return recorder.job("gather").compute(
        position.then(e.lookup("table", view.dtype, position.expr), table), view.dtype
    )


def whole(recorder: Recorder, x: Any) -> Tensor:
    """For work that knows nothing of run-time numbers."""
    return settled(recorder, pinned(recorder, lifted(recorder, x)))
