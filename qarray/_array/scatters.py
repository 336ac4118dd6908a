"""NumPy's functions that write a few chosen elements. Only those are dequantized, and NumPy works on them alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._array.writes import scattered, writable
from .._base import checks
from .._base.checks import Array, Shape
from .._engine import indexing, masking
from .._ir import graph
from .._ir.view import dense_strides
from . import QArray, codes, fallback, is_number, is_quantized, source_for, wrap

# Positions cost several times what values do, so they pay only for a small share of a large array.
_LEAST, _SHARE = 1 << 12, 8


def attempt(name: str, function: Any, args: Any, kwargs: Any, target: Any) -> bool:
    """Whether the call has been made."""
    if function in _VALUES and isinstance(target, QArray) and _on_codes(function, list(args), kwargs, target):
        return True
    find = _at if isinstance(getattr(function, "__self__", None), np.ufunc) else _PLACES.get(function)
    if find is None or not isinstance(target, QArray) or target.size < _LEAST or graph.active.get():
        return False
    writable("the output", target._tensor)
    found = find(*args, **kwargs)
    if found is None or not 0 < found[0].size <= target.size // _SHARE:
        return False
    positions, *values = found
    distinct, places = np.unique(positions.ravel(), return_inverse=True)
    index = np.unravel_index(distinct, target.shape)
    old = target[index].dequantize()
    new = old.copy()
    fallback.run(name, function if find is _at else np.put, (new, places.ravel(), *values), {})
    changed = fallback.changes(new, old)
    target[tuple(i[changed] for i in index)] = new[changed]
    return True


def _on_codes(function: Any, args: list[Any], kwargs: Any, target: QArray) -> bool:
    at = _VALUES[function]
    if len(args) <= at or args[0] is not target or not indexing.is_numpys(tuple(args[1:at])) or graph.active.get():
        return False
    value, tensor = args[at], writable("the output", target._tensor)
    if not (is_quantized(value) or is_number(value) or (type(value) is np.ndarray and value.dtype == np.float32)):
        return False
    source = value if is_quantized(value) else wrap(source_for("value", value, tensor.format))
    if function in (np.putmask, np.place) and is_number(value) and masking.mask_in(args[1], target.shape) is not None:
        target[args[1]] = value
        return True

    def place(held: Array, new: Any) -> None:
        if function is np.put and (*args[3:], kwargs.get("mode", "raise"))[0] == "raise":
            checks.in_bounds(np.asarray(args[1]), 0, held.size)  # NumPy would first write those before it
        function(held, *args[1:at], np.asarray(new, held.dtype), *args[at + 1 :], **kwargs)

    if codes.are_at_hand(tensor):
        return scattered(target, value, source, codes.by_numpy(place))
    if not is_number(value) or kwargs or (found := _as_assignment(function, *args[:at], *args[at + 1 :])) is None:
        return False
    found[0][found[1]] = value
    return True


def _as_assignment(function: Any, target: QArray, *rest: Any) -> tuple[QArray, Any] | None:
    """A view and a key, through which one number goes to the same elements."""
    if function is np.fill_diagonal:
        return (target, (np.arange(min(target.shape)),) * 2) if target.ndim == 2 and not rest else None
    if type(indices := rest[0]) is not np.ndarray or indices.dtype.kind != "i":
        return None
    if function is np.put and len(rest) == 1 and target.flags.c_contiguous and not target._tensor.varying:
        return target.reshape(-1), indices
    if function is np.put_along_axis and len(rest) == 2 and rest[1] is not None and indices.ndim == target.ndim:
        return target, indexing.along_axis(target.shape, *rest)
    return None


def _positions(shape: Shape, key: Any) -> Array | None:
    """In the flattened array."""
    if np.broadcast_to(False, shape)[key].size > np.prod(shape) // _SHARE:
        return None
    lines = np.indices(shape, sparse=True)
    return np.asarray(sum(np.broadcast_to(line, shape)[key] * n for line, n in zip(lines, dense_strides(shape))))


def _at(a: QArray, indices: Any, *values: Any) -> Any:
    positions = _positions(a.shape, indices) if a.ndim > 1 or not _are_integers(indices) else _flat(a, indices)
    if positions is None:
        return None
    # On a 1-D array, NumPy's own `at` misreads values that it must broadcast to indices of several axes.
    return positions, *(
        x if np.isscalar(x) else np.broadcast_to(np.asarray(x), positions.shape).ravel() for x in values
    )


def _are_integers(indices: Any) -> bool:
    return not isinstance(indices, tuple) and np.asarray(indices).dtype.kind == "i"


def _flat(a: QArray, indices: Any) -> Array:
    return np.asarray(checks.in_bounds(np.asarray(indices, np.int64), 0, a.size))


def _put(a: QArray, ind: Any, v: Any, mode: Any = "raise") -> Any:
    if not _are_integers(indices := np.asarray(ind)) or mode not in ("raise", "wrap", "clip"):
        return None
    indices = indices.astype(np.int64)
    return _flat(a, {"raise": indices, "wrap": indices % a.size, "clip": indices.clip(0, a.size - 1)}[mode]), v


def _put_along_axis(arr: QArray, indices: Any, values: Any, axis: Any) -> Any:
    if axis is None or not isinstance(indices, np.ndarray) or indices.ndim != arr.ndim or not _are_integers(indices):
        return None
    if (positions := _positions(arr.shape, indexing.along_axis(arr.shape, indices, axis))) is None:
        return None
    spread = np.empty(positions.shape, np.float32)
    spread[...] = values
    return positions, spread


def _fill_diagonal(a: QArray, val: Any, wrap: bool = False) -> Any:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        return None
    end = a.size if wrap or a.ndim > 2 else min(a.size, a.shape[1] ** 2)
    return np.arange(0, end, sum(dense_strides(a.shape))), val


def _place(arr: QArray, mask: Any, vals: Any) -> Any:
    if np.size(mask) != arr.size or not np.size(vals) or np.count_nonzero(mask) > arr.size // _SHARE:
        return None
    if isinstance(vals, np.ndarray) and not np.can_cast(vals.dtype, arr.dtype):  # NumPy refuses it
        return None
    return np.flatnonzero(mask), np.asarray(vals)


def _putmask(a: QArray, mask: Any, values: Any) -> Any:
    found = _place(a, mask, values)
    return found and (found[0], found[1].ravel()[found[0] % found[1].size])


# Where each function has its values among its arguments.
_VALUES: dict[Any, int] = {np.put: 2, np.put_along_axis: 2, np.fill_diagonal: 1, np.place: 2, np.putmask: 2}
_PLACES: dict[Any, Callable[..., Any]] = {
    np.put: _put,
    np.put_along_axis: _put_along_axis,
    np.fill_diagonal: _fill_diagonal,
    np.place: _place,
    np.putmask: _putmask,
}
