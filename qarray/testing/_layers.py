"""The strategies for whole layers: operands, with a bias and an output grid that suit them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .. import nn
from .._array import QArray
from .._base.checks import Array
from .._formats.format import FLOAT_RULES
from .._formats.qtype import QType
from .._formats.table import format_of
from .._interop.runtimes.multiplier import Multiplier
from .._interop.runtimes.table import runtime_for
from .._ops.arguments import bounds_of
from .._ops.creation import requantize
from .._ops.founding import add, multiply, subtract
from .._ops.geometry import image_axes
from .._options import options
from . import _allowed, _arguments, _data, _grids, _strategies
from ._arguments import Ends, Option, Sides, checking, drawn, or_drawn
from ._call import Call
from ._data import Window, pick
from ._examples import DrawnQArray, DrawnQType, laid_out
from ._grids import Recipe


def _usual_types(draw: st.DrawFn, op: str, rounding: Any, x_qtype: Any, w_qtype: Any) -> tuple[Any, Any]:
    """Those that the runtime's products take."""
    storages = _allowed.storages(rounding, op)
    storage, axis = pick(draw, *storages), pick(draw, None, 0, 0)
    x_qtype, w_qtype = drawn(draw, x_qtype) or storage, drawn(draw, w_qtype)
    if w_qtype is None and getattr(x_qtype, "storage", x_qtype) == "uint8" and storages == ["int8"]:
        return x_qtype, "uint8"
    return QType("int16") if x_qtype == "int16" else x_qtype, w_qtype or QType("int8", axis=axis)


@st.composite
def linear_layers(
    draw: st.DrawFn,
    *,
    batch: Option[int | None] = None,
    inputs: Option[int | None] = None,
    outputs: Option[int | None] = None,
    x_qtype: Option[QType | str | None] = None,
    w_qtype: Option[QType | str | None] = None,
    x_code_range: Option[Ends] = None,
    w_code_range: Option[Ends] = None,
    bias: Option[bool] = True,
    activation: Option[str | Ends] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str | Multiplier] = "half_even",
) -> Call:
    """Calls of ``nn.linear``, with ``x``, ``w``, an int32 ``bias`` and a ``qtype``. Options may be strategies.

    By default ``x`` has 8 bits, and ``w`` is symmetric int8 with one scale or one for each output. The bias puts some
    sums on and beside ties. The result's grid spans its values, in the storage of ``x`` unless ``qtype`` names one.

    Parameters
    ----------
    batch : int, optional
        The rows or images of ``x``.
    inputs : int, optional
        The terms of each sum.
    outputs : int, optional
        The rows of ``w``.
    x_qtype : QType or str, optional
        The type of ``x``, as in ``qarrays``.
    w_qtype : QType or str, optional
        The type of ``w``, as in ``qarrays``.
    x_code_range : pair of int, optional
        The lowest and highest code of ``x``.
    w_code_range : pair of int, optional
        The lowest and highest code of ``w``.
    bias : bool, default True
        Whether there is one.
    activation : str or pair, optional
        The fused activation. None is drawn unless this is a strategy.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.
    rounding : str
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import linear_layers
    >>> found = find(linear_layers(batch=2, outputs=3, rounding="litert"), lambda _: True)
    >>> found().shape
    (2, 3)
    """
    rounding = drawn(draw, rounding)
    types = _usual_types(draw, "linear", rounding, x_qtype, w_qtype)
    w_code_range = drawn(draw, w_code_range) or _allowed.weight_codes(rounding, types[1])
    rows, terms, columns = (
        _arguments.size(draw, *x, 1) for x in (("batch", batch), ("inputs", inputs), ("outputs", outputs))
    )
    terms = or_drawn(draw, terms, min(_strategies.room_beside(rows, columns), 1025))
    columns = or_drawn(draw, columns, min(_strategies.room_beside(rows, terms), 65))
    rows = or_drawn(draw, rows, min(_strategies.room_beside(terms, columns), 33))
    x, w = (
        _strategies.operand(draw, name, window, _grids.wanted(draw, f"{name}qtype", kind, ()), codes, False)
        for name, window, kind, codes in zip(
            ("x_", "w_"), ([rows, terms], [columns, terms]), types, (x_code_range, w_code_range)
        )
    )
    return _layer(draw, nn.linear, x, w, {}, types[1], bias, activation, qtype, rounding)


@st.composite
def conv2d_layers(
    draw: st.DrawFn,
    /,
    *,
    x_qtype: Option[QType | str | None] = None,
    w_qtype: Option[QType | str | None] = None,
    bias: Option[bool] = True,
    activation: Option[str | Ends] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str | Multiplier] = "half_even",
    layout: Option[str] = "NCHW",
    **geometry: Any,
) -> Call:
    """Calls of ``nn.conv2d``, as ``linear_layers`` draws them. It also takes the options of ``conv2d_operands``.

    Parameters
    ----------
    x_qtype : QType or str, optional
        The type of ``x``, as in ``qarrays``.
    w_qtype : QType or str, optional
        The type of ``w``, as in ``qarrays``.
    bias : bool, default True
        Whether there is one.
    activation : str or pair, optional
        The fused activation. None is drawn unless this is a strategy.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.
    rounding : str
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.
    layout : {"NCHW", "NHWC"}
        The order of the axes of ``x``.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import conv2d_layers
    >>> found = find(conv2d_layers(filters=3, groups=1, rounding="cmsis-nn"), lambda _: True)
    >>> found.parameters.multiplier.shape
    (3,)
    """
    rounding, layout = drawn(draw, rounding), drawn(draw, layout)
    types = _usual_types(draw, "conv2d", rounding, x_qtype, w_qtype)
    geometry.setdefault("views", False)
    geometry["w_code_range"] = drawn(draw, geometry.get("w_code_range")) or _allowed.weight_codes(rounding, types[1])
    with checking():
        axes = image_axes((1, 1, 1, 1), layout)
        operands = _strategies.conv2d_operands(x_qtype=types[0], w_qtype=types[1], **geometry)
    x, w, steps = draw(operands)
    if layout == "NHWC" and x.qtype.axis is None:
        window, x = x._window, _plain(x.codes.transpose(0, 2, 3, 1), x.qtype)  # type: ignore[attr-defined]
        x._window = window
    steps |= {"layout": layout} if axes[3] == 3 else {}
    return _layer(draw, nn.conv2d, x, w, steps, types[1], bias, activation, qtype, rounding)


def _layer(
    draw: st.DrawFn,
    function: Callable[..., Any],
    x: QArray,
    w: QArray,
    geometry: dict[str, Any],
    w_qtype: Any,
    *options_given: Any,
) -> Call:
    has_bias, activation, qtype, rounding = (
        _arguments.flag(draw, "bias", options_given[0]),
        *(drawn(draw, x) for x in options_given[1:]),
    )
    if x.qtype.axis is not None or set(w._tensor.varying) - {0} or not all(q._tensor.format.is_affine for q in (x, w)):
        raise InvalidArgument("a layer has integer factors, with one scale for x, and for w one or one for each output")
    # Each channel's bias stays as it is when others are shrunk away, and changes with the first row.
    bits = _data.noise(draw, [x._window[0][:1] or range(1), w._window[0]])[0]  # type: ignore[attr-defined]
    # A converter's channels have scales of like size, each with a multiplier of its own.
    if pick(draw, False, True, True) and w.qtype.axis is not None and getattr(w_qtype, "scale", None) is None:
        scale = w.scale.max() * (1 + (bits >> 12) % 2**20 / 2**19) / 2
        w = _plain(w.codes, QType(w.qtype.storage, scale, w.offset, axis=w.qtype.axis))
    with options(device="numpy"), checking():
        limits = (-math.inf, math.inf) if activation is None else bounds_of(activation)
        real = function(x, w, **geometry).dequantize().astype(np.float64)
    is_last = function is nn.linear or "layout" in geometry
    real = (real if is_last else np.moveaxis(real, 1, -1)).reshape(-1, len(w))
    reach = max(abs(real).max(initial=0), float(np.min(x.scale * w.scale)) * 256)
    # Now and then the grid is finer than the sums, which takes a left shift. It then spans only the first values.
    is_fine = pick(draw, False, False, has_bias)
    reach = float(np.min(x.scale * w.scale)) * pick(draw, 64, 16) if is_fine else reach
    if getattr(w_qtype, "scale", None) is None and 0 < limits[1] < reach:  # so that not every value is cut off
        factor = 2.0 ** math.floor(math.log2(limits[1] / reach) + 1)
        w, real, reach = (
            _plain(w.codes, QType(w.qtype.storage, w.scale * factor, w.offset, axis=w.qtype.axis)),
            real * factor,
            reach * factor,
        )
    unit = np.broadcast_to(x.scale * w.scale, len(w)).astype(np.float64)
    # The bias moves each channel's first value to somewhere near zero, and within the activation's limits.
    wanted = np.clip((bits % 1024 / 1024 - 0.25 * (limits[0] < 0)) * reach / 2, *limits)
    shift = (wanted - real[0] if len(real) else wanted) * has_bias
    spanned, least = (real[:1], float(unit.min()) / 32) if is_fine else (real, float(unit[0]))
    # A channel with a large scale must not overflow on a grid that suits one with a small scale.
    finest = max(abs(real + shift).max(initial=0) * 2 / _allowed.MOST_STEPS, unit.max() / _allowed.MOST_RATIO)
    grid = _grid_for(draw, np.clip(spanned + shift, *limits), qtype, x.qtype.storage, least, rounding, finest)
    given = {"activation": activation} if activation is not None else {}
    if has_bias:
        tie = (np.floor(wanted / grid.scale) + 0.5) * grid.scale
        steps = np.rint((shift + tie - wanted) / unit) + np.choose(bits >> 10 & 3, [0, 0, 1, -1]) * pick(draw, 0, 1, 1)
        scale = x.scale * w.scale
        given["bias"] = _plain(
            steps.clip(-(2**30), 2**30).astype(np.int32), QType("int32", scale, axis=0 if scale.ndim else None)
        )
    return _allowed.known(Call(function, x, w, **given, **geometry, qtype=grid, rounding=rounding))


def _grid_for(
    draw: st.DrawFn, real: Array, qtype: Any, storage: str, unit: float, rounding: Any, finest: float = 0
) -> QType:
    """It spans about the values. Often its scale is `unit` times a power of two, which makes exact ties."""
    recipe = _grids.wanted(draw, "qtype", qtype, (storage,))
    if isinstance(recipe, QType):
        return _grids.qtype_on(draw, "qtype", recipe, [])
    kind = recipe.storage
    if recipe.axis is not None or not kind.is_affine:
        raise InvalidArgument("a layer's qtype has integer codes, and one scale")
    low, high, count = min(real.min(initial=0), 0), max(real.max(initial=0), 0), min(kind.high - kind.low, 2**16)
    is_centred = recipe.offset is not None or (kind.bits > 8 and runtime_for(rounding) is not None)
    span = 2 * max(high, -low) if is_centred else high - low
    scale = max(span / count * pick(draw, 1.5, 1.5, 1.1, 4, 0.85), unit * pick(draw, 4, 4, 4, 2, 0.5), finest * 1.2)
    if pick(draw, True, True, False, False):
        scale = unit * 2.0 ** math.ceil(math.log2(scale / unit) - 0.2)
    offset = round((kind.low + kind.high - (low + high) / scale) / 2) + pick(draw, 0, 1, 0, 3)
    return DrawnQType(kind.name, scale, kind.middle if is_centred else min(max(offset, kind.low), kind.high))


def _plain(codes: Array, qtype: QType) -> DrawnQArray:
    return laid_out(codes, qtype, tuple(range(codes.ndim)), [":"] * codes.ndim)


def _function(draw: st.DrawFn, option: Any) -> Any:
    if (function := drawn(draw, option)) is not None and not callable(function):
        raise InvalidArgument(f"function must be one of qarray's functions, such as qa.add; got {function!r}")
    return function


@st.composite
def accumulators(
    draw: st.DrawFn,
    *,
    shape: Option[Sides] = None,
    qtype: Option[QType | str | None] = None,
    ratio: Option[float | None] = None,
    rounding: Option[str | Multiplier] = "half_even",
) -> Call:
    """Calls of ``requantize``, whose ``q`` holds int32 sums on ties, one either side of them, and far out of range.

    ``ratio`` is their scale over that of ``qtype``. By default it lies in 2**-20..1, and is often a power of two.

    Parameters
    ----------
    shape : int or tuple, optional
        A side may be a number, a strategy, or None for any.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.
    ratio : float, optional
        The sums' scale over the result's.
    rounding : str
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import accumulators
    >>> found = find(accumulators(shape=5), lambda _: True)
    >>> found.q.qtype.storage, found().shape
    ('int32', (5,))
    """
    rounding, ratio = drawn(draw, rounding), drawn(draw, ratio)
    window, grid = _strategies.window_and_qtype(draw, shape, drawn(draw, qtype) or "int8")
    if ratio is None:
        ratio = pick(draw, 1, 1, 1, 3 / 4, 2 / 3, None, None) or draw(st.floats(0.5, 1, width=32))
        ratio *= 2.0 ** -pick(draw, 1, 2, 0, *range(3, 20))
    if grid.axis is not None or not grid._storage.is_affine:
        raise InvalidArgument("qtype must have integer codes, and one scale")
    with checking("ratio: "):
        source = QType("int32", ratio * grid.scale)
    steps = _data.codes(draw, window, grid, grid._storage.low, grid._storage.high) - grid.offset
    bits = _data.noise(draw, window)
    which, half, far = np.minimum(bits & 7, pick(draw, 0, 3, 5, 7, 7, 7)), (bits >> 3 & 1) - 0.5, bits >> 4
    ratio = float(source.scale) / float(grid.scale)
    tie, between = np.rint((steps + half) / ratio), np.rint((steps + far % 1024 / 1024) / ratio)
    # Rounding twice goes wrong up to a quarter of a step from a tie.
    near = np.rint((steps + half * (1 - far % 1024 / 2048)) / ratio)
    sums = np.choose(which, [tie, tie, tie - 1, tie + 1, near, between, tie, half * 2.0 ** (far % 33)])
    most = 2**31 - 1 if rounding in FLOAT_RULES or ratio < 0.49 else _allowed.MOST_STEPS // ratio
    sums = np.asarray(sums.clip(-most - 1, most).clip(-(2**31), 2**31 - 1), np.int32)
    return _allowed.known(Call(requantize, _plain(sums, source), grid, rounding=rounding))


@st.composite
def elementwise_layers(
    draw: st.DrawFn,
    *,
    function: Option[Callable[..., Any] | None] = None,
    shape: Option[Sides] = None,
    storage: Option[str | None] = None,
    activation: Option[str | Ends] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str | Multiplier] = "acl",
) -> Call:
    """Calls of ``add``, ``subtract`` or ``multiply``, or of another ``function`` like them.

    ``a`` and ``b`` have one shape and storage, and scales of like size. The result's grid spans its values.

    Parameters
    ----------
    function : callable, optional
        By default, any of those that the runtime has.
    shape : int or tuple, optional
        A side may be a number, a strategy, or None for any.
    storage : str, optional
        The type of the codes.
    activation : str or pair, optional
        The fused activation. None is drawn unless this is a strategy.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.
    rounding : str
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import elementwise_layers
    >>> found = find(elementwise_layers(function=qa.add, rounding="cmsis-nn"), lambda _: True)
    >>> found.parameters.left_shift
    20
    """
    rounding, activation, function = drawn(draw, rounding), drawn(draw, activation), _function(draw, function)
    function = function or pick(draw, *_allowed.functions(rounding, (add, subtract, multiply)))
    storage = drawn(draw, storage) or pick(draw, *_allowed.storages(rounding, getattr(function, "__name__", "")))
    window, first = _strategies.window_and_qtype(draw, shape, QType(storage) if storage == "int16" else storage)
    scale = first.scale * (pick(draw, 1, 2, 0.5, 0.25, 3, None, None) or draw(st.floats(0.125, 8, width=32)))
    second = _grids.qtype_on(
        draw, "b", Recipe(first._storage, scale=scale, offset=0 if storage == "int16" else None), window
    )
    a, b = (_strategies.operand(draw, "", window, grid, None, False) for grid in (first, second))
    given = {"activation": activation} if activation is not None else {}
    with options(device="numpy"), checking():
        real = function(a, b, **given, qtype="float32").dequantize().astype(np.float64)
    unit = float(a.scale * b.scale if function is multiply else min(a.scale, b.scale))
    grid = _grid_for(draw, real[np.isfinite(real)], qtype, storage, unit, rounding)
    return _allowed.known(Call(function, a, b, **given, qtype=grid, rounding=rounding))


@st.composite
def pool_layers(
    draw: st.DrawFn,
    *,
    function: Option[Callable[..., Any] | None] = None,
    batch: Option[int | None] = None,
    channels: Option[int | None] = None,
    image_size: Option[Sides] = None,
    kernel_size: Option[Sides] = None,
    stride: Option[Sides] = None,
    padding: Option[Sides | str] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str | Multiplier] = "half_even",
    layout: Option[str] = "NCHW",
) -> Call:
    """Calls of ``nn.avg_pool2d`` or ``nn.max_pool2d`` onto the grid of ``x``. Padding is left out of a mean.

    Parameters
    ----------
    function : callable, optional
        By default, any of those that the runtime has.
    batch : int, optional
        The rows or images of ``x``.
    channels : int, optional
        Those of ``x``; in a convolution, those of one group.
    image_size : int or pair of int, optional
        The rows and columns of an image.
    kernel_size : int or pair of int, optional
        Those of the window.
    stride : int or pair of int, optional
        How far the window moves.
    padding : int, pair or str, optional
        As the layer takes it.
    qtype : QType or str, optional
        The grid, or a storage or layout for which one is drawn.
    rounding : str
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.
    layout : {"NCHW", "NHWC"}
        The order of the axes of ``x``.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import pool_layers
    >>> found = find(pool_layers(kernel_size=2, rounding="litert"), lambda _: True)
    >>> found.parameters.kernel_size
    (2, 2)
    """
    rounding, layout, function = drawn(draw, rounding), drawn(draw, layout), _function(draw, function)
    function = function or pick(draw, *_allowed.functions(rounding, (nn.avg_pool2d, nn.max_pool2d)))
    sides = [or_drawn(draw, side, 17) for side in _arguments.two_sides(draw, "image_size", image_size)]
    given, stride = _arguments.two_sides(draw, "kernel_size", kernel_size), drawn(draw, stride)
    stride, padding = stride or (pick(draw, 1, 2, 2, 3), pick(draw, 1, 2, 2, 3)), drawn(draw, padding)
    margins = [pick(draw, 0, 0, 1, 1, 2) for _ in sides]
    if padding is not None:
        margins = [0, 0] if isinstance(padding, str) else np.broadcast_to(np.transpose(padding), (2, 2)).max(0).tolist()
    # A drawn window follows the image as that shrinks, and a given one makes the image grow.
    sizes = [min(pick(draw, 2, 1, 2, 3, 3, 4, 5, 7), len(side) + margin) for side, margin in zip(sides, margins)]
    sizes = [
        len(fixed) if fixed else max(n, 2 * margin * (padding is not None))
        for fixed, n, margin in zip(given, sizes, margins)
    ]
    margins = [min(margin, n // 2) for margin, n in zip(margins, sizes)]
    if image_size is None:
        sides = [
            range(side.start, max(side.stop, side.start + n - margin)) for side, n, margin in zip(sides, sizes, margins)
        ]
    padding = tuple(margins) if padding is None else padding
    planes = or_drawn(draw, _arguments.size(draw, "channels", channels, 1), 17)
    window = [or_drawn(draw, _arguments.size(draw, "batch", batch), 2), planes, *sides]
    window = [window[axis] for axis in (0, 2, 3, 1)] if layout == "NHWC" else window
    storages = tuple(_allowed.storages(rounding, getattr(function, "__name__", "")))
    qtype = QType("int16") if (qtype := drawn(draw, qtype)) == "int16" and runtime_for(rounding) else qtype
    x = _strategies.operand(draw, "", window, _grids.wanted(draw, "qtype", qtype, storages), None, False)
    more = {"count_include_pad": False} if function is nn.avg_pool2d else {}
    grid = _grids.qtype_on(draw, "qtype", x.qtype, window)
    return _allowed.known(
        Call(function, x, tuple(sizes), stride, padding, **more, qtype=grid, rounding=rounding, layout=layout)
    )


def _curve_input(draw: st.DrawFn, window: Window, op: str, storage: Any, rounding: Any) -> QArray:
    """Its values span from a quarter to 128, so that some lie on a function's curve and some on its flat ends."""
    with checking():
        kind = format_of(drawn(draw, storage) or pick(draw, *_allowed.storages(rounding, op)), "storage")
    if not kind.is_affine or kind.bits > 16:
        raise InvalidArgument(f"storage must be integers of at most 16 bits; got {kind.name}")
    span = pick(draw, 16, 8, 32, 4, 1, 64, None, None, None, None) or 2 ** draw(st.floats(-2, 7, width=32))
    recipe = Recipe(kind, scale=span / 2**kind.bits, offset=kind.middle if kind.bits > 8 else None)
    return _strategies.operand(draw, "", window, recipe, None, False)


def _usual_grid(draw: st.DrawFn, op: str, x: QArray, qtype: Any) -> QType:
    """The one grid that TFLite has for that function's result, unless `qtype` has a scale."""
    recipe = _grids.wanted(draw, "qtype", qtype, (x.qtype.storage,))
    if isinstance(recipe, QType):
        return _grids.qtype_on(draw, "qtype", recipe, [])
    kind = recipe.storage
    is_centred = op == "tanh" or x._tensor.format.bits > 8
    return DrawnQType(kind.name, 2.0 ** (is_centred - kind.bits), kind.middle if is_centred else kind.low)


@st.composite
def softmax_layers(
    draw: st.DrawFn,
    *,
    batch: Option[int | None] = None,
    classes: Option[int | None] = None,
    storage: Option[str | None] = None,
    beta: Option[float | None] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str] = "half_even",
) -> Call:
    """Calls of ``nn.softmax`` along the rows of a matrix ``x``. Each option is a value or a strategy.

    Parameters
    ----------
    batch, classes : int, optional
        The rows of ``x``, and their length.
    storage : str, optional
        That of ``x``. By default it has 8 bits.
    beta : float, optional
        What multiplies the values. By default it is mostly 1.
    qtype : QType or str, optional
        The result's grid or storage. By default it is TFLite's grid, in the storage of ``x``.
    rounding : str, default "half_even"
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import softmax_layers
    >>> layer = find(softmax_layers(batch=1, classes=2, rounding="cmsis-nn"), lambda layer: True)
    >>> layer().codes.tolist(), layer.parameters.diff_min
    ([[0, 0]], -248)
    """
    rounding, rows = drawn(draw, rounding), _arguments.size(draw, "batch", batch, 1)
    columns = or_drawn(draw, _arguments.size(draw, "classes", classes, 1), 257)
    x = _curve_input(draw, [or_drawn(draw, rows, 17), columns], "softmax", storage, rounding)
    beta = pick(draw, 1, 1, 1, 0.5, 2, 0.7) if (beta := drawn(draw, beta)) is None else beta
    grid = _usual_grid(draw, "softmax", x, qtype)
    return _allowed.known(Call(nn.softmax, x, -1, beta=beta, qtype=grid, rounding=rounding))


@st.composite
def activation_layers(
    draw: st.DrawFn,
    *,
    function: Option[Callable[..., Any] | None] = None,
    shape: Option[Sides] = None,
    storage: Option[str | None] = None,
    qtype: Option[QType | str | None] = None,
    rounding: Option[str] = "half_even",
) -> Call:
    """Calls of ``nn.sigmoid``, ``nn.tanh``, ``nn.leaky_relu`` or ``nn.hardswish``. Options may be strategies.

    Parameters
    ----------
    function : callable, optional
        One of those four. By default it is any that the runtime has.
    shape : int or tuple, optional
        That of ``x``, as in ``qarrays``.
    storage : str, optional
        That of ``x``. By default it has 8 bits.
    qtype : QType or str, optional
        The result's grid or storage. By default ``sigmoid`` and ``tanh`` have TFLite's grids, and the others have
        one that spans their values.
    rounding : str, default "half_even"
        A rule, or a runtime's name. Only layers that the runtime allows are drawn.

    Returns
    -------
    SearchStrategy[Call]

    Examples
    --------
    >>> from hypothesis import find
    >>> from qarray.testing import activation_layers
    >>> layer = find(activation_layers(function=qa.nn.tanh, rounding="tflite-micro"), lambda layer: True)
    >>> layer.parameters.table[127:130].tolist()
    [-8, 0, 8]
    """
    rounding, function = drawn(draw, rounding), _function(draw, function)
    function = function or pick(draw, *_allowed.functions(rounding, (nn.sigmoid, nn.tanh, nn.leaky_relu, nn.hardswish)))
    op = getattr(function, "__name__", "")
    x = _curve_input(draw, _strategies.window_and_qtype(draw, shape, "int8")[0], op, storage, rounding)
    given = {"negative_slope": pick(draw, 0.25, 0.01, 0.1, 0.2, 0.3)} if function is nn.leaky_relu else {}
    if function in (nn.sigmoid, nn.tanh):
        grid = _usual_grid(draw, op, x, qtype)
    else:
        with options(device="numpy"), checking():
            real = function(x, **given, qtype="float32").dequantize().astype(np.float64)
        grid = _grid_for(draw, real, qtype, x.qtype.storage, float(x.scale) / 8, rounding)
    return _allowed.known(Call(function, x, **given, qtype=grid, rounding=rounding))
