"""Draws scales, offsets and whole QTypes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .._base import checks
from .._engine.grid import resolve
from .._formats.format import Format
from .._formats.qtype import QType, additions, traits_of
from .._formats.schemes import SCHEMES
from .._formats.table import format_of
from .._ir.expr import F32, DType
from . import _data
from ._arguments import checking, drawn
from ._data import Window, pick
from ._examples import DrawnQType

# Unsigned by signed is the usual product, and the one that x86 has instructions for.
ACTIVATIONS = ("uint8", "uint8", "uint8", "int8")
WEIGHTS = ("int8", "int8", "int8", "uint8")
ANY_STORAGE = (*("uint8", "int8") * 3, "uint16", "int16", "int32", "uint4", "int4")
# Ties are exact only where scales are a power of two apart, so most are such powers.
_SCALES = (1, 2, 0.5, 4, 0.25, 1, 2, 0.5, 8, 0.125, 2**-4, 2**-7, 64, 2**-12, 3, 7, 0.1, 0.2, 1 / 255, *[None] * 5)
_ANY_SCALE = st.floats(2**-12, 64, width=32)


class Recipe(NamedTuple):
    """How to draw a QType once the shape is known. `scale` and `offset` are options."""

    storage: Format
    axis: int | None = None
    block_size: int | None = None
    scale: Any = None
    offset: Any = None
    scales: DType = F32


def wanted(draw: st.DrawFn, name: str, option: Any, storages: tuple[str, ...]) -> Recipe | QType:
    """What a `qtype` option asks for."""
    value = drawn(draw, option)
    if not isinstance(value, QType):
        value = pick(draw, *storages) if value is None else value
        if not isinstance(value, str) or value not in SCHEMES:
            with checking():
                return Recipe(format_of(value, f"{name}, if not a QType,"))
        value = QType(value)
    return value if value.scale is not None else recipe_for(value)


def recipe_for(qtype: QType) -> Recipe:
    offset = qtype._storage.middle if qtype.symmetric else qtype._scheme and qtype._storage.anchor
    return Recipe(qtype._storage, qtype.axis, qtype.block_size, offset=offset, scales=qtype._scales)


def with_any_layout(draw: st.DrawFn, storage: str, ndim: int) -> Recipe:
    layout = pick(draw, "tensor", "tensor", "tensor", "axis", "axis", "block")
    axis, block_size = pick(draw, *range(max(ndim, 1))), pick(draw, 2, 3, 4, 16, 32)
    if layout == "tensor" or ndim == 0:
        return Recipe(format_of(storage))
    return Recipe(format_of(storage), axis, block_size if layout == "block" else None)


def qtype_on(draw: st.DrawFn, name: str, recipe: Recipe | QType, window: Window) -> QType:
    shape = _data.shape_of(window)
    misfit = f"{name} does not suit shape {shape}: "
    if isinstance(recipe, QType):
        with checking(misfit):
            resolve(recipe, shape)
        layout: dict[str, Any] = {"axis": recipe.axis, "block_size": recipe.block_size}
        return DrawnQType(recipe.storage, recipe.scale, recipe.offset, **layout, **additions(recipe))
    storage, axis, block_size = recipe[:3]
    if storage.is_float:
        with checking():
            return DrawnQType(storage.name, drawn(draw, recipe.scale), drawn(draw, recipe.offset), axis=axis)
    if axis is None:
        scale, offset = _scale(draw, recipe), _offset(draw, recipe)
    else:
        with checking(misfit):
            axis = checks.axis_of(axis, len(shape))
        places = [window[axis]]
        if block_size is not None:
            places = [range(-(-shape[axis] // block_size)) if i == axis else side for i, side in enumerate(window)]
        count = pick(draw, 1, 2, 3, 3, 5, 5, 5, 5)
        numbers = [(_scale(draw, recipe), _offset(draw, recipe)) for _ in range(count)]
        scale, offset = (_data.scattered(draw, column, places) for column in zip(*numbers))
    traits = traits_of(storage, recipe.scales)
    if storage.has_intercept:
        traits["intercept"] = np.asarray(scale) * pick(draw, 0, 1, -0.5, 1000, -30000.25)
    with checking():
        return DrawnQType(storage.name, scale, offset, axis=axis, block_size=block_size, **traits)


def _scale(draw: st.DrawFn, recipe: Recipe) -> Any:
    if recipe.scale is None:
        scale = pick(draw, *_SCALES) or draw(_ANY_SCALE)
        return scale * pick(draw, 1, -1) if recipe.storage.has_signed_scale else scale
    return _number("scale", drawn(draw, recipe.scale))


def _offset(draw: st.DrawFn, recipe: Recipe) -> Any:
    if recipe.offset is not None:
        return _number("offset", drawn(draw, recipe.offset))
    if not recipe.storage.is_uniform:
        return 0
    low, high, middle = recipe.storage.low, recipe.storage.high, recipe.storage.middle
    offset = pick(draw, 0, 1, 2, 3, middle, middle - 1, middle + 1, low, high, None, None, None)
    return draw(st.integers(low, high)) if offset is None else offset


def _number(name: str, value: Any) -> Any:
    if np.iterable(value) or value is None:
        raise InvalidArgument(f"{name} must be one number, or a strategy for numbers; got {value!r}")
    return value
