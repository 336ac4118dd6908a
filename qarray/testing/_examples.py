"""What the strategies return: ordinary values whose repr is the source that makes them again.

The usual reprs show values for codes, leave out the middle of large arrays, and do not tell a view from a copy.
Hypothesis has no public way to print a type differently, hence the subclasses. Copies and results are plain.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._array import QArray
from .._base.checks import Array, Shape
from .._formats.qtype import QType, traits_of

# The ways that one axis of a view can lie in its base: its source text, and the slice.
CUTS = {":": np.s_[:], "::-1": np.s_[::-1], "1:-1": np.s_[1:-1], "::2": np.s_[::2]}
# Hypothesis warns if an example's text passes 30 kB.
_MOST_CHARACTERS = 9000


class DrawnQType(QType):
    __slots__ = ()

    def __repr__(self) -> str:
        return _unless_long(f"QType({self.storage!r}, {_parameters(self)})", super().__repr__())

    def __reduce__(self) -> Any:
        return object.__new__, (QType,), self.__getstate__()


class DrawnQArray(QArray):
    __slots__ = ("_base", "_steps", "_window")

    _base: QArray
    _steps: str
    _window: Sequence[range]  # where it lies in the table of noise

    def __repr__(self) -> str:
        qtype = self._base.qtype
        source = f"QArray({_literal(self._base.codes)}, {_parameters(qtype)}, storage={qtype.storage!r}){self._steps}"
        return _unless_long(source, f"QArray of shape {self.shape} and {self.qtype}")

    def __reduce__(self) -> Any:
        return object.__new__, (QArray,), self.__getstate__()


class DrawnReals(tuple[Array, QType]):
    __slots__ = ()

    def __repr__(self) -> str:
        x, qtype = self
        source = _unless_long(f"np.array({_literal(x, True)}, np.float32)", f"array of shape {x.shape}")
        return f"({source}, {qtype!r})"


def laid_out(codes: Array, qtype: QType, order: Shape, cuts: Sequence[str]) -> DrawnQArray:
    """The codes as a view, of a base whose axes are theirs in `order` and are each cut in one of the CUTS."""
    parameters, axis = [qtype.scale, qtype.offset, qtype.intercept], qtype.axis
    kind = qtype._storage.base
    codes = codes.transpose(order)
    if axis is not None:
        axis = order.index(axis % codes.ndim)
        if qtype.block_size is None:
            parameters = [_uncut(numbers, [cuts[axis]]) for numbers in parameters]
        else:
            cuts = [":" if i == axis else cut for i, cut in enumerate(cuts)]  # blocks start where the base does
            parameters = [_uncut(numbers.transpose(order), cuts) for numbers in parameters]
    key = tuple(CUTS[cut] for cut in cuts)
    # What lies between the view's codes differs from its neighbours, so that reading it shows.
    whole = np.array(kind.codes_of(kind.low + kind.high - kind.ranks(_uncut(codes, cuts))))
    whole[key] = codes
    more = traits_of(qtype._storage, qtype._scales) | ({} if qtype.include_zero else {"intercept": parameters[2]})
    base = QArray(whole, *parameters[:2], axis=axis, block_size=qtype.block_size, storage=qtype.storage, **more)

    view, steps = base, ""
    if set(cuts) - {":"}:
        view, steps = view[key], f"[{', '.join(cuts)}]"
    if order != tuple(sorted(order)):
        back = tuple(map(order.index, range(len(order))))
        view, steps = view.transpose(back), steps + (".T" if len(back) == 2 else f".transpose{back}")
    drawn = object.__new__(DrawnQArray)
    drawn._held, drawn._owner, drawn._version = view._tensor, view._owner, view._version
    drawn._base, drawn._steps = base, steps
    return drawn


def _uncut(array: Array, cuts: Sequence[str]) -> Array:
    """An array that gives this one when it is cut."""
    for axis, cut in enumerate(cuts):
        n = array.shape[axis]
        if cut == "::-1":
            array = np.flip(array, axis)
        elif cut == "1:-1":
            array = array.take(np.arange(-1, n + 1), axis, mode="clip")
        elif cut == "::2":
            array = array.repeat(2, axis)
    return array


def _unless_long(source: str, summary: str) -> str:
    return source if len(source) <= _MOST_CHARACTERS else f"<{summary}, too large to write out>"


def _parameters(qtype: QType) -> str:
    layout = {"axis": qtype.axis, "block_size": qtype.block_size}
    parts = {"scale": _literal(qtype.scale, True), "offset": _literal(qtype.offset), **layout}
    parts |= {name: repr(value) for name, value in traits_of(qtype._storage, qtype._scales).items()}
    parts |= {"intercept": None if qtype.include_zero else _literal(qtype.intercept, True)}
    return ", ".join(f"{name}={value}" for name, value in parts.items() if value is not None)


def _literal(array: Array, is_rounded: bool = False) -> str:
    """Every number, in the fewest digits that give it back."""
    if array.size == 0:
        return f"np.zeros({array.shape}, int)"
    if array.dtype.kind == "f" and not is_rounded:  # the constructor takes only exact values
        return str(array.tolist())
    return str(np.asarray(array).astype(str).tolist()).replace("'", "")
