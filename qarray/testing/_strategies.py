"""The public strategies."""

from __future__ import annotations

import math
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .._array import QArray
from .._base import checks
from .._base.checks import Array
from .._formats.qtype import QType, either_offset
from .._ops.geometry import image_axes, pair, window_on
from . import _arguments, _data, _grids
from ._arguments import Ends, Option, Sides, checking, drawn, or_drawn
from ._data import Window, pick
from ._examples import CUTS, DrawnReals, laid_out
from ._grids import ACTIVATIONS, ANY_STORAGE, WEIGHTS, Recipe

# Sizes that the kit chooses keep operands and results within what the device "auto" computes on the host. No example
# then waits for a kernel to compile, which takes longer than Hypothesis's deadline.
MOST_ELEMENTS = 1 << 14
MOST_PRODUCTS = 1 << 19


@st.composite
def qtypes(
    draw: st.DrawFn,
    *,
    storage: Option[str | None] = None,
    scale: Option[float | None] = None,
    offset: Option[int | None] = None,
    axis: Option[int | None] = None,
    block_size: Option[int | None] = None,
    shape: Option[Sides] = None,
    zero_point: Option[int | None] = None,
) -> QType:
    """QTypes with a scale and an offset. Each option is a value or a strategy.

    Scales lie in 2**-12..64 and are mostly powers of two, which make ties. Offsets are often odd or extreme. They are
    per tensor unless there is an ``axis``, which needs the ``shape`` of the array.

    Parameters
    ----------
    storage : str, optional
        The type of the codes.
    scale : float, optional
        The step between values.
    offset : int, optional
        The code of zero.
    axis : int, optional
        The axis along which scales vary.
    block_size : int, optional
        How many elements along it share a scale.
    shape : int or tuple, optional
        A side may be a number, a strategy, or None for any.
    zero_point : int, optional
        Another name for ``offset``.

    Returns
    -------
    SearchStrategy[QType]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import qtypes
    >>> found = find(qtypes(storage="int8", offset=3), lambda _: True)
    >>> found.storage, int(found.offset)
    ('int8', 3)
    """
    storage, axis, block_size = (drawn(draw, option) for option in (storage, axis, block_size))
    storage = pick(draw, *ANY_STORAGE) if storage is None else storage
    with checking():
        layout = QType(storage, axis=axis, block_size=block_size)
        recipe = _grids.recipe_for(layout)._replace(scale=scale)
        offset = either_offset(offset, zero_point)
        recipe = recipe if offset is None and layout._scheme else recipe._replace(offset=offset)
    sides = _arguments.sides(draw, "shape", shape)
    if (axis := layout.axis) is not None and (sides is None or None in sides):
        raise InvalidArgument(
            f"axis={axis} needs the array's whole shape, to know how many scales to draw. "
            f"To draw both at once, use qarrays(qtype={layout})"
        )
    return _grids.qtype_on(draw, f"axis={axis}", recipe, [side for side in sides or () if side is not None])


@st.composite
def qarrays(
    draw: st.DrawFn,
    *,
    shape: Option[Sides] = None,
    qtype: Option[QType | str | None] = None,
    code_range: Option[Ends] = None,
    views: Option[bool] = True,
) -> QArray:
    """QArrays of dense codes, many of them extreme. Each option is a value or a strategy.

    Parameters
    ----------
    shape : int or tuple, optional
        By default 1 to 4 axes, with sizes around tile edges. A side may be a strategy, or None.
    qtype : QType or str, optional
        By default any integer storage, per tensor, per axis or per block. A storage name gives any scale and offset,
        per tensor. A QType without a scale keeps its axis, block size and symmetry; one with a scale is kept.
    code_range : pair, optional
        The lowest and highest code. For a float storage they are values, by default -128 and 128.
    views : bool, default True
        Whether some are transposed, reversed, stepped or sliced views.

    Returns
    -------
    SearchStrategy[QArray]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import qarrays
    >>> found = find(qarrays(shape=(2, 3)), lambda _: True)
    >>> found.shape
    (2, 3)
    """
    window, grid = window_and_qtype(draw, shape, qtype)
    return _array(draw, "", window, grid, code_range, views)


@st.composite
def quantize_operands(
    draw: st.DrawFn, *, shape: Option[Sides] = None, qtype: Option[QType | str | None] = None
) -> tuple[Array, QType]:
    """``(x, qtype)`` for ``quantize(x, qtype)``, with the options of ``qarrays``.

    ``x`` is a finite float32 ndarray. Its values lie on the grid, on ties, one float either side of ties, in between,
    and up to 2**39 steps past the ends of the range.

    Parameters
    ----------
    shape : int or tuple, optional
        A side may be a number, a strategy, or None for any.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.

    Returns
    -------
    SearchStrategy[tuple[ndarray, QType]]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import quantize_operands
    >>> found = find(quantize_operands(shape=4), lambda _: True)
    >>> qa.quantize(*found).shape
    (4,)
    """
    window, grid = window_and_qtype(draw, shape, qtype)
    return DrawnReals((_data.reals(draw, window, grid), grid))


@st.composite
def matmul_operands(
    draw: st.DrawFn,
    *,
    m: Option[int | None] = None,
    k: Option[int | None] = None,
    n: Option[int | None] = None,
    a_qtype: Option[QType | str | None] = None,
    b_qtype: Option[QType | str | None] = None,
    a_code_range: Option[Ends] = None,
    b_code_range: Option[Ends] = None,
    views: Option[bool] = True,
) -> tuple[QArray, QArray]:
    """``(a, b)`` of shapes ``(m, k)`` and ``(k, n)``. Each option is a value or a strategy, as in ``qarrays``.

    By default each is uint8 or int8 per tensor, so ``a @ b`` gives the exact accumulators. ``m`` and ``n`` reach 129,
    and ``k`` 4097.

    Parameters
    ----------
    m : int, optional
        The rows of ``a``.
    k : int, optional
        The terms of each sum.
    n : int, optional
        The columns of ``b``.
    a_qtype : QType or str, optional
        The type of ``a``, as in ``qarrays``.
    b_qtype : QType or str, optional
        The type of ``b``, as in ``qarrays``.
    a_code_range : pair of int, optional
        The lowest and highest code of ``a``.
    b_code_range : pair of int, optional
        The lowest and highest code of ``b``.
    views : bool, default True
        Whether some arrays are transposed, reversed, stepped or sliced views.

    Returns
    -------
    SearchStrategy[tuple[QArray, QArray]]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import matmul_operands
    >>> found = find(matmul_operands(m=2, n=3), lambda _: True)
    >>> (found[0] @ found[1]).shape
    (2, 3)
    """
    rows, terms, columns = (_arguments.size(draw, *option) for option in (("m", m), ("k", k), ("n", n)))
    recipes = _grids.wanted(draw, "a_qtype", a_qtype, ACTIVATIONS), _grids.wanted(draw, "b_qtype", b_qtype, WEIGHTS)
    terms = or_drawn(draw, terms, room_beside(rows, columns))
    columns = or_drawn(draw, columns, min(room_beside(rows, terms), 129))
    rows = or_drawn(draw, rows, min(room_beside(terms, columns), 129))
    a = operand(draw, "a_", [rows, terms], recipes[0], a_code_range, views)
    return a, operand(draw, "b_", [terms, columns], recipes[1], b_code_range, views)


@st.composite
def conv2d_operands(
    draw: st.DrawFn,
    *,
    batch: Option[int | None] = None,
    channels: Option[int | None] = None,
    filters: Option[int | None] = None,
    image_size: Option[Sides] = None,
    kernel_size: Option[Sides] = None,
    stride: Option[Sides] = None,
    padding: Option[Sides | str] = None,
    dilation: Option[Sides] = None,
    groups: Option[int | None] = None,
    x_qtype: Option[QType | str | None] = None,
    w_qtype: Option[QType | str | None] = None,
    x_code_range: Option[Ends] = None,
    w_code_range: Option[Ends] = None,
    views: Option[bool] = True,
) -> tuple[QArray, QArray, dict[str, Any]]:
    """``(x, w, geometry)`` for ``nn.conv2d(x, w, **geometry)``. Each option is a value or a strategy.

    ``x`` is NCHW. ``channels`` and ``filters`` count those of one group. ``geometry`` holds ``stride``, ``padding``,
    ``dilation`` and ``groups``: as they were given, or else drawn, the first three as (rows, columns) pairs. Types
    are as in ``matmul_operands``.

    Parameters
    ----------
    batch : int, optional
        The rows or images of ``x``.
    channels : int, optional
        Those of ``x``; in a convolution, those of one group.
    filters : int, optional
        The outputs of one group.
    image_size : int or pair of int, optional
        The rows and columns of an image.
    kernel_size : int or pair of int, optional
        Those of the window.
    stride : int or pair of int, optional
        How far the window moves.
    padding : int, pair or str, optional
        As the layer takes it.
    dilation : int or pair of int, optional
        The distance between the window's taps.
    groups : int, optional
        How many groups the channels form.
    x_qtype : QType or str, optional
        The type of ``x``, as in ``qarrays``.
    w_qtype : QType or str, optional
        The type of ``w``, as in ``qarrays``.
    x_code_range : pair of int, optional
        The lowest and highest code of ``x``.
    w_code_range : pair of int, optional
        The lowest and highest code of ``w``.
    views : bool, default True
        Whether some arrays are transposed, reversed, stepped or sliced views.

    Returns
    -------
    SearchStrategy[tuple[QArray, QArray, dict]]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import conv2d_operands
    >>> found = find(conv2d_operands(kernel_size=3), lambda _: True)
    >>> found[1].shape[2:]
    (3, 3)
    """
    recipes = _grids.wanted(draw, "x_qtype", x_qtype, ACTIVATIONS), _grids.wanted(draw, "w_qtype", w_qtype, WEIGHTS)
    images = _arguments.size(draw, "batch", batch)
    inputs, outputs = _arguments.size(draw, "channels", channels, 1), _arguments.size(draw, "filters", filters, 1)
    image = _arguments.two_sides(draw, "image_size", image_size)
    geometry = _geometry(draw, stride, padding, dilation, groups)
    with checking():
        groups = checks.integer("groups", geometry["groups"], 1)
    kernel, (rows, columns), positions = _spatial(draw, geometry, image, kernel_size)

    # Each size takes what those before it leave. These counts are for one image, channel and filter of each group.
    pixels, taps, sums = groups * _count(rows, columns), groups * _count(*kernel), groups * positions

    def beside(images: range | None, inputs: range | None, outputs: range | None) -> list[int]:
        """How many times over these sizes fit the limits on x, w, the result, and the products."""
        return [
            MOST_ELEMENTS // (pixels * _count(images, inputs)),
            MOST_ELEMENTS // (taps * _count(inputs, outputs)),
            MOST_ELEMENTS // (sums * _count(images, outputs)),
            MOST_PRODUCTS // (sums * _count(images, inputs, outputs, *kernel)),
        ]

    x_room, w_room, _, work_room = beside(images, None, outputs)
    inputs = or_drawn(draw, inputs, min(x_room, w_room, work_room, 33))
    _, w_room, result_room, work_room = beside(images, inputs, None)
    outputs = or_drawn(draw, outputs, min(w_room, result_room, work_room, 33))
    x_room, _, result_room, work_room = beside(None, inputs, outputs)
    images = or_drawn(draw, images, min(x_room, result_room, work_room, 3))

    def every_group(side: range) -> range:
        return range(side.stop - groups * len(side), side.stop)

    x = operand(draw, "x_", [images, every_group(inputs), rows, columns], recipes[0], x_code_range, views)
    return x, operand(draw, "w_", [every_group(outputs), inputs, *kernel], recipes[1], w_code_range, views), geometry


def _geometry(draw: st.DrawFn, stride: Any, padding: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    def pair_or(option: Any, *choices: int) -> Any:
        value = drawn(draw, option)
        return (pick(draw, *choices), pick(draw, *choices)) if value is None else value

    groups = drawn(draw, groups)
    return {
        "stride": pair_or(stride, 1, 1, 1, 2, 2, 3),
        "padding": pair_or(padding, 0, 0, 1, 1, 2, 3),
        "dilation": pair_or(dilation, 1, 1, 1, 2),
        "groups": pick(draw, 1, 1, 1, 1, 2, 3, 4) if groups is None else groups,
    }


def _spatial(
    draw: st.DrawFn, geometry: dict[str, Any], image: list[range | None], kernel_size: Any
) -> tuple[Window, Window, int]:
    """The sides of a kernel and of an image that it fits, and the number of its positions there."""
    steps, axes = [geometry[name] for name in ("stride", "padding", "dilation")], image_axes((1, 1, 1, 1))
    with checking():
        dilation = pair("dilation", geometry["dilation"], 1)
        margins = map(sum, window_on((1, 1, 1, 1), axes, 1, *steps).padding)
    same = isinstance(geometry["padding"], str) and geometry["padding"] == "same"
    kernel, sides = [], []
    for taps, side, step, margin in zip(
        _arguments.two_sides(draw, "kernel_size", kernel_size), image, dilation, margins
    ):
        if taps is None:
            most = 7 if side is None or same else (len(side) + margin - 1) // step + 1
            taps = range(min(pick(draw, 1, 1, 2, 3, 3, 3, 4, 5, 7), most))
        kernel.append(taps)
        sides.append(or_drawn(draw, side, 17, 1 if same else max((len(taps) - 1) * step + 1 - margin, 1)))
    size = _data.shape_of(sides)
    with checking("image_size is too small for kernel_size: "):
        window = window_on((1, 1, *size), axes, _data.shape_of(kernel), *steps)
    return kernel, sides, math.prod(window.positions(size))


def room_beside(*others: range | None) -> int:
    """The most that one side of a product can have beside the other two."""
    return min(MOST_ELEMENTS // max(map(_count, others)), MOST_PRODUCTS // _count(*others))


def _count(*sides: range | None) -> int:
    """Sides that are empty or still to be drawn count as one."""
    return math.prod(len(side) if side else 1 for side in sides)


def window_and_qtype(draw: st.DrawFn, shape: Any, qtype: Any) -> tuple[Window, QType]:
    qtype, sides = drawn(draw, qtype), _arguments.sides(draw, "shape", shape)
    recipe = None if qtype is None else _grids.wanted(draw, "qtype", qtype, ANY_STORAGE)
    axis = None if recipe is None else recipe.axis
    if sides is None:
        if isinstance(recipe, QType) and axis is not None:
            raise InvalidArgument(f"qtype has its scales along axis {axis}, so it needs the shape that they are for")
        least = 1 if axis is None else max(axis + 1, -axis)
        sides = [None] * max(pick(draw, 1, 1, 1, 2, 2, 2, 3, 4), least)
    window: list[range] = []
    while sides:  # from the last axis, along which kernels use vectors
        given = sides.pop()
        window.insert(0, or_drawn(draw, given, min(MOST_ELEMENTS // _count(*sides, *window), 257 if window else 1025)))
    if recipe is None:
        recipe = _grids.with_any_layout(draw, pick(draw, *ANY_STORAGE), len(window))
    return window, _grids.qtype_on(draw, "qtype", recipe, window)


def operand(
    draw: st.DrawFn, prefix: str, window: Window, recipe: Recipe | QType, code_range: Any, views: Any
) -> QArray:
    return _array(draw, prefix, window, _grids.qtype_on(draw, f"{prefix}qtype", recipe, window), code_range, views)


def _array(draw: st.DrawFn, prefix: str, window: Window, qtype: QType, code_range: Any, views: Any) -> QArray:
    low, high = _arguments.code_range(draw, f"{prefix}code_range", code_range, qtype._storage.base)
    if not qtype._storage.is_float:
        codes = _data.codes(draw, window, qtype, low, high)
    else:
        codes = _data.floats(draw, window, qtype._storage, low, high)
    order, cuts = tuple(range(codes.ndim)), [":"] * codes.ndim
    if _arguments.flag(draw, "views", views) and codes.size and pick(draw, False, False, True):
        order, cuts = tuple(draw(st.permutations(order))), [pick(draw, *CUTS) for _ in order]
    array = laid_out(codes, qtype, order, cuts)
    array._window = window
    return array


# As functions, since Hypothesis warns if a pytest plugin evaluates a strategy while it is imported.
st.register_type_strategy(QType, lambda _: qtypes())
st.register_type_strategy(QArray, lambda _: qarrays())
