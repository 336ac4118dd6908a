"""NumPy's functions that only look at a shape, or give views."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._array import Plain, QArray, lifted, wrap
from .._array.handlers import PLANNED, REARRANGING, Handler, all_quantized, handles, handles_each, named, stand_in
from .._array.writes import assign, mask_of
from .._base import checks
from .._base.checks import Array
from .._engine import shaping
from .._engine.job import Job, order_of
from .._engine.tensor import Tensor
from .._ir.view import View
from .._ir.writing import writes

_ORIGIN = np.zeros(1, np.uint8)


_OF_SHAPE = """shape ndim size can_cast common_type result_type iscomplexobj isrealobj einsum_path min_scalar_type
iscomplex isreal diag_indices_from tril_indices_from triu_indices_from"""


@handles_each(REARRANGING, _OF_SHAPE, passes="a x axis from_ to casting optimize arr k")
def _of_shape(function: Handler, *args: Any, **kwargs: Any) -> Any:
    if function is np.min_scalar_type and not args[0].ndim:
        return NotImplemented
    return function(*map(stand_in, args), **{key: stand_in(value) for key, value in kwargs.items()})


@handles_each(
    REARRANGING,
    "transpose swapaxes moveaxis rollaxis matrix_transpose linalg.matrix_transpose",
    "axes axis axis1 axis2 source destination start",
)
def _permute(function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    return wrap(a._tensor.transposed(permutation(function, a.ndim, *args, **kwargs)))


def permutation(function: Handler, ndim: int, *args: Any, **kwargs: Any) -> list[int]:
    # The stand-in's strides name its axes.
    marked = as_strided(_ORIGIN, (1,) * ndim, range(1, ndim + 1))
    return [stride - 1 for stride in function(marked, *args, **kwargs).strides]


@handles_each(REARRANGING, "squeeze expand_dims", passes="axis")
def _add_or_drop_axes(function: Handler, a: Any, *args: Any, **kwargs: Any) -> Any:
    return reshape(a, function(stand_in(a), *args, **kwargs).shape)


@handles_each(REARRANGING, "atleast_1d atleast_2d atleast_3d")
def _at_least(function: Handler, *arrays: Any) -> Any:
    found = tuple(_add_or_drop_axes(function, x) if all_quantized(x) else function(x) for x in arrays)
    return found[0] if len(found) == 1 else found


@handles(REARRANGING, "reshape")
def reshape(a: QArray, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None) -> Any:
    shape = stand_in(a).reshape(newshape if shape is None else shape).shape
    order = checks.one_of("order", str(order or "C").upper(), ("C", "F", "A"))
    if order == "F" or (order == "A" and a.flags.fnc):
        return reshape(a.T, shape[::-1], copy=copy).T
    view = None if copy else shaping.viewed(a._tensor, shape)
    if view is None and copy is False:
        raise ValueError(f"cannot reshape this array from {a.shape} to {shape} without a copy")
    if view is not None:
        return wrap(view)
    found = shaping.copied(a._tensor, shape, Job.on("reshape", [a._tensor]))
    # An ndarray would give a view here, so a write to this copy would be lost.
    found.codes.buffer.is_writable = bool(copy) or a._tensor.codes.try_reshape(shape) is None
    return wrap(found, a.elastic)


@handles(REARRANGING, "ravel")
def _ravel(a: QArray, order: Any = "C") -> Any:
    if order in ("K", "k"):
        a, order = a.transpose(order_of([a._tensor], a.shape) or range(a.ndim)), "C"
    flat = reshape(a, -1, order)
    is_dense = a.flags.f_contiguous if order in ("F", "f") else a.flags.c_contiguous or order in ("A", "a")
    return flat if flat.flags.c_contiguous and (is_dense or flat.flags.writeable) else flat.copy()


@handles(REARRANGING, "broadcast_to")
def _broadcast_to(array: QArray, shape: Any, subok: bool = False) -> QArray:
    return wrap(array._tensor.broadcast_to(np.broadcast_to(stand_in(array), shape).shape))


@handles(REARRANGING, "broadcast_arrays")
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(np.broadcast_to(x, shape, subok) for x in args)


@handles(REARRANGING, "meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    shapes = np.meshgrid(*(np.broadcast_to(0, np.size(x)) for x in xi), copy=False, sparse=True, indexing=indexing)
    grids = [np.reshape(x, like.shape) for x, like in zip(xi, shapes)]
    return tuple(x.copy() if copy else x for x in (grids if sparse else _broadcast_arrays(*grids)))


def _strided(view: View) -> Array:
    """An ndarray with one byte for each element of the view. Nothing is behind it, so it must never be read."""
    return as_strided(_ORIGIN, view.shape, view.strides, writeable=False)


def _view_like(view: View, result: Array) -> View:
    moved = result.__array_interface__["data"][0] - _ORIGIN.__array_interface__["data"][0]
    return View(view.buffer, view.dtype, result.shape, result.strides, view.start + (moved if result.size else 0))


@handles_each(
    REARRANGING, "flip fliplr flipud rot90 diagonal linalg.diagonal", passes="a axis axes k offset axis1 axis2"
)
@handles_each(REARRANGING, "lib.stride_tricks.sliding_window_view", passes="x window_shape axis")
def _restride(function: Handler, m: Any = None, *args: Any, **kwargs: Any) -> Any:
    """NumPy makes the same view of the codes and of their parameters, broadcast to them."""
    if not all_quantized(m) or (m.ndim == 0 and function is not np.flip):
        return NotImplemented
    if m.ndim == 0:
        return m[()]
    tensor = m._tensor.unblocked(range(m.ndim))
    codes, grid = _view_like(tensor.codes, function(_strided(tensor.codes), *args, **kwargs)), tensor.grid
    if not grid.blocks:
        return wrap(Tensor(codes, grid))
    if codes.size == 0:
        return wrap(Tensor(codes, grid.changed(lambda view: View.of(1, view.dtype), ())))

    def moved(view: View) -> View:
        full = view.broadcast_to(m.shape)
        return _view_like(full, function(_strided(full), *args, **kwargs))

    blocks = tuple(int(stride != 0) for stride in moved(grid.scale).strides)
    kept = [range(n if block else 1) for n, block in zip(codes.shape, blocks)]
    return wrap(Tensor(codes, grid.changed(lambda view: moved(view).indexed(kept), blocks)))


def einsum_view(*operands: Any) -> Any:
    """`np.einsum` of one array, where that sums nothing and so gives a view."""
    position = int(isinstance(operands[0], str))
    if len(operands) not in ((2,) if position else (2, 3)) or type(a := operands[position]) is not QArray:
        return NotImplemented

    def of(array: Array) -> Any:
        return np.einsum(*operands[:position], array, *operands[position + 1 :])

    probe = np.zeros((1,) * a.ndim)
    return _restride(of, a) if np.may_share_memory(of(probe), probe) else NotImplemented


@handles_each(REARRANGING, "split array_split hsplit vsplit dsplit")
def _split(function: Handler, ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if not all_quantized(ary):
        return NotImplemented
    fixed = {np.hsplit: min(ary.ndim - 1, 1), np.vsplit: 0, np.dsplit: 2}
    function(stand_in(ary), indices_or_sections, *[axis] * (function not in fixed))
    axis = fixed.get(function, axis) % ary.ndim
    return parts(np.array_split, ary, indices_or_sections, axis)


def parts(split: Handler, ary: Any, indices_or_sections: Any, axis: int) -> list[Any]:
    """Views of the spans into which `split` cuts the indices of that axis."""
    before = [slice(None)] * axis
    found = split(np.arange(ary.shape[axis]), indices_or_sections)
    return [ary[(*before, slice(int(part[0]), int(part[-1]) + 1) if part.size else slice(0))] for part in found]


@handles(REARRANGING, "unstack")
def _unstack(x: Any, /, *, axis: int = 0) -> Any:
    return tuple(np.moveaxis(x, axis, 0))


@handles(REARRANGING, "real real_if_close")
def _real(val: Any = None, tol: Any = 100, *, a: Any = None) -> QArray:
    return a if val is None else val


@handles(REARRANGING, "imag")
def _imag(val: QArray) -> Any:
    return np.zeros_like(val)


@handles(REARRANGING, "copy")
def _copy(a: QArray, order: Any = "K", subok: bool = False) -> QArray:
    return a.copy(order)


@handles(REARRANGING, "copyto")
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    if not all_quantized(dst):
        writes.mark()
        return np.copyto(dst, np.asarray(src) if all_quantized(src) else src, casting, np.asarray(where))
    if isinstance(dst, Plain) and type(src) is not int and not np.can_cast(lifted(src).dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast {lifted(src).dtype} to {dst.dtype} by the rule {casting!r}")
    return assign(dst, ..., src, mask_of(where, dst.shape))


@handles_each(REARRANGING, "shares_memory may_share_memory", passes="max_work")
def _shares(function: Handler, a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
    if not all_quantized(
        a, b
    ):  # by this, libraries decide whether to copy what np.asarray gave before they write to it
        return function is np.may_share_memory and any(type(x) is np.ndarray and not x.flags.writeable for x in (a, b))
    if a._tensor.codes.buffer is not b._tensor.codes.buffer:
        return False
    line = as_strided(_ORIGIN, (max(x._tensor.codes.extent[1] for x in (a, b)) + 1,), (1,))
    views = (x._tensor.codes for x in (a, b))
    return function(*(as_strided(line[view.start :], view.shape, view.strides) for view in views), *args, **kwargs)


# These give no new array, or write to one.
PLANNED.difference_update(named(f"{_OF_SHAPE} real real_if_close copyto shares_memory may_share_memory"))
