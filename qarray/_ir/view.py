"""View: a strided window on a buffer. Codes, scales and offsets are all views."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import Array, Shape
from . import elements
from .buffer import Buffer, SharedBuffer
from .expr import DType

# Copying this little costs less than waiting for a device to finish with a user's memory.
_COPY_BYTES, _LONG_ROW = 1 << 16, 32
_BYTE = np.dtype(np.uint8)
_NOTHING = Buffer(4, np.zeros(4, np.uint8))

# A basic index, spelled out: per axis an int or a range, with None for each new axis.
Key = Sequence[int | range | None]


class View(NamedTuple):
    """Element `i` lies at `start + sum(i // blocks * strides)`, counted in elements.

    `blocks` is None except where parameters are spread over the codes of their blocks. Such a view is only read,
    transposed and broadcast.
    """

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    start: int = 0
    blocks: Shape | None = None

    @staticmethod
    def of(value: Any, dtype: DType | None = None) -> View:
        """A view of a private copy."""
        if dtype is None or dtype.kind != "V":
            return View.over(np.array(value, dtype, order="C"))
        if elements.is_narrow(dtype):
            return View.over(np.array(elements.narrowed(value, dtype), order="C"))
        codes = np.asarray(value, elements.on_host(dtype), order="C")
        host = elements.packed(codes, elements.bits_of(dtype))
        return View(Buffer(host.nbytes, host), dtype, codes.shape, dense_strides(codes.shape))

    @staticmethod
    def over(array: Array) -> View:
        """A view of an array that is dense in C order, and that nothing else changes."""
        buffer, shape = Buffer(array.nbytes, np.ndarray(array.nbytes, _BYTE, array)), array.shape
        return tuple.__new__(View, (buffer, array.dtype, shape, dense_strides(shape), 0, None))

    @staticmethod
    def kept(array: Array, dtype: DType) -> View:
        """Like `of`, for an array that nothing else holds."""
        return View.over(array) if array.flags.c_contiguous and array.dtype == dtype else View.of(array, dtype)

    @staticmethod
    def counting(shape: Shape, strides: Shape) -> View:
        """int64 elements that take no memory: element `i` is `sum(i * strides)`."""
        return View(_NOTHING, elements.POSITION, shape, strides)

    @staticmethod
    def borrow(array: Array) -> View:
        """A view of a user's array for the length of one call, copied only if it must be."""
        shape = array.shape
        if array.nbytes <= _COPY_BYTES and array.flags.c_contiguous and array.dtype.isnative:
            return View.over(array.copy())
        if 0 in array.strides and array.size:
            array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        dense = array.transpose(order)
        if dense.nbytes > _COPY_BYTES and dense.flags.c_contiguous and dense.flags.aligned and dense.dtype.isnative:
            view = View.over(dense)
            view.buffer.borrowed = True
        elif dense.nbytes > _COPY_BYTES and _has_few_gaps(dense):
            view = View.share(dense)
            view = view._replace(buffer=Buffer(view.buffer.nbytes, view.buffer.host))
            view.buffer.borrowed = True
        else:
            view = View.of(dense, dense.dtype.newbyteorder("="))
        return view.transposed(inverse(order)).broadcast_to(shape)

    @staticmethod
    def share(array: Array) -> View:
        """A lasting view of a user's array, which is aligned and not empty."""
        strides = tuple(stride // array.itemsize if n > 1 else 0 for stride, n in zip(array.strides, array.shape))
        low, high = View(_NOTHING, array.dtype, array.shape, strides).extent
        rising = np.flip(np.atleast_1d(array), tuple(i for i, stride in enumerate(strides) if stride < 0))
        host = np.lib.stride_tricks.as_strided(rising, (high - low,), (array.itemsize,)).view(np.uint8)
        buffer = Buffer(host.nbytes, host) if _is_frozen(array) else SharedBuffer(host)
        buffer.is_writable = host.flags.writeable
        return View(buffer, array.dtype, array.shape, strides, -low)

    @property
    def buffers(self) -> tuple[Buffer]:
        return (self.buffer,)

    def with_buffers(self, buffers: Iterator[Buffer]) -> View:
        return tuple.__new__(View, (next(buffers), *self[1:]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * elements.bits_of(self.dtype) // 8)

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow one another in C order."""
        dense = dense_strides(self.shape)
        return self.strides == dense or all(a == b or n == 1 for a, b, n in zip(self.strides, dense, self.shape))

    @property
    def extent(self) -> tuple[int, int]:
        """The position of the lowest element, and the one after the highest."""
        low = high = self.start
        for n, stride in zip(self.shape, self.strides):
            if stride < 0:
                low += (n - 1) * stride
            else:
                high += (n - 1) * stride
        return low, high + 1

    @property
    def spanned_bytes(self) -> int:
        """From its lowest element to its highest."""
        low, high = self.extent
        return (high - low) * self.dtype.itemsize

    @property
    def byte_strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    def read(self) -> Array:
        """The elements on the host. They may be the buffer's own memory: do not change them."""
        buffer, dtype, shape, strides, start, blocks = self
        if 0 in shape:
            return np.empty(shape, elements.on_host(dtype))
        if blocks is None and dtype.kind != "V" and strides == dense_strides(shape):
            first = start * dtype.itemsize
            return np.ndarray(shape, dtype, buffer.read(first, first + math.prod(shape) * dtype.itemsize))
        if self.blocks is not None:
            array = self.stored().read()
            for axis, block in enumerate(self.blocks):
                if block > 1:
                    array = array.take(np.arange(self.shape[axis]) // block, axis)
            return array
        if self.dtype == elements.POSITION:
            return self.positions()
        low, high = self.extent
        if elements.is_packed(self.dtype):
            bits, skipped = elements.bits_of(dtype), low - low % elements.group_of(dtype)
            memory = self.buffer.read(skipped * bits // 8, -(-high * bits // 8))
            if high - low > 8 * self.size:
                return elements.get_packed(memory, self.positions() - skipped, self.dtype)
            return self._within(elements.unpacked(memory, bits, dtype[0].kind == "i"), self.start - skipped)
        size = self.dtype.itemsize
        found = self._within(self.buffer.read(low * size, high * size), self.start - low)
        return elements.widened(found) if elements.is_narrow(dtype) else found

    def write(self, values: Array, where: Any = ...) -> None:
        """Sets elements on the host. Integers wrap."""
        if 0 in self.shape:
            return
        if elements.is_packed(self.dtype) and self.spanned_bytes > max(8 * np.size(values), _COPY_BYTES >> 2):
            self.buffer.write(elements.set_packed, self.positions(where), values, self.dtype)
        else:
            values = elements.narrowed(values, self.dtype) if elements.is_narrow(self.dtype) else values
            self.change(lambda held: held.__setitem__(where, np.asarray(values)))

    def change(self, function: Callable[[Array], Any]) -> None:
        """Calls the function on the elements, as an ndarray that it may write to. Packed ones are all stored back."""
        self.buffer.write(self._repacked if elements.is_packed(self.dtype) else self._changed, function)

    def _changed(self, memory: Array, function: Callable[[Array], Any]) -> None:
        function(self._within(memory, self.start))

    def _repacked(self, memory: Array, function: Callable[[Array], Any]) -> None:
        (low, high), bits = self.extent, elements.bits_of(self.dtype)
        held = memory[(low := low - low % 32) * bits // 8 : -(-high // 32) * 4 * bits]
        codes = np.ascontiguousarray(elements.unpacked(held, bits, self.dtype[0].kind == "i"))
        function(self._within(codes, self.start - low))
        held[:] = elements.packed(codes, bits)[: held.size]

    def on_host(self) -> View:
        """To be read many times: a device's memory is fetched just once."""
        return self._replace(buffer=Buffer(self.buffer.nbytes, self.buffer.read(0, self.buffer.nbytes)))

    def positions(self, where: Any = ...) -> Array:
        lines = np.ix_(*(np.arange(n, dtype=np.int64) * stride for n, stride in zip(self.shape, self.strides)))
        chosen = lines if where is ... else (np.broadcast_to(line, self.shape)[where] for line in lines)
        return np.asarray(sum(chosen, np.int64(self.start)))

    def look_up(self, positions: Array) -> Array:
        """The elements that lie so far after this view's start."""
        memory = self.buffer.read(0, self.buffer.nbytes)
        if elements.is_packed(self.dtype):
            return elements.get_packed(memory, np.asarray(positions + self.start), self.dtype)
        found = memory.view(self.dtype).take(positions + self.start if self.start else positions)
        return elements.widened(np.asarray(found)) if elements.is_narrow(self.dtype) else found

    @property
    def overlaps_itself(self) -> bool:
        return _overlaps(self.shape, self.strides)

    def _within(self, memory: Array, start: int) -> Array:
        dtype = self.dtype[0] if elements.is_packed(self.dtype) else self.dtype
        return np.ndarray(self.shape, dtype, memory, start * dtype.itemsize, self.byte_strides)

    def spread(self, blocks: Shape, shape: Shape) -> View:
        """Each element repeated over its block of an array of `shape`."""
        return self._replace(shape=shape, blocks=blocks)

    def stored(self) -> View:
        """The opposite of `spread`: one element per block."""
        if self.blocks is None:
            return self
        return self._replace(shape=tuple(-(-n // block) for n, block in zip(self.shape, self.blocks)), blocks=None)

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order)
        blocks = self.blocks and tuple(self.blocks[i] for i in order)
        return View(self.buffer, self.dtype, shape, strides, self.start, blocks)

    def swapped(self) -> View:
        """Each matrix transposed."""
        return self.transposed([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def distinct(self) -> View:
        """The opposite of `broadcast_to`."""
        return self._replace(shape=tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides)))

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        new = len(shape) - len(self.shape)
        strides = (0,) * new + tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return View(self.buffer, self.dtype, shape, strides, self.start, self.blocks and (1,) * new + self.blocks)

    def indexed(self, key: Key) -> View:
        shape, strides, start = [], [], self.start
        old = iter(self.strides)
        for item in key:
            if item is None:
                shape.append(1)
                strides.append(0)
            elif isinstance(item, range):
                stride = next(old)
                start += item.start * stride if item else 0
                shape.append(len(item))
                strides.append(stride * item.step if len(item) > 1 else stride)
            else:
                start += item * next(old)
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), start)

    def sliced(self, axis: int, start: int, stop: int) -> View:
        return self.indexed([range(start, stop) if i == axis else range(n) for i, n in enumerate(self.shape)])

    def try_reshape(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape, or None where strides cannot describe that."""
        if shape == self.shape:
            return self
        strides = _strides_under(shape, self.shape, self.strides)
        return None if strides is None else View(self.buffer, self.dtype, shape, strides, self.start)

    def reshape(self, shape: Shape) -> View:
        """`try_reshape`, for a caller who knows it can be done: the view is dense, or axes are only split."""
        view = self.try_reshape(shape)
        assert view is not None
        return view


@functools.lru_cache(maxsize=1024)
def _overlaps(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, n in sorted((abs(stride), n) for stride, n in zip(strides, shape) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (n - 1)
    return False


def _has_few_gaps(array: Array) -> bool:
    """Whether it is long rows, in order, that fill half the memory which they span, as most slices of a table do."""
    size, span = array.itemsize, sum((n - 1) * stride for n, stride in zip(array.shape, array.strides))
    is_regular = array.flags.aligned and array.dtype.isnative and all(x > 0 and x % size == 0 for x in array.strides)
    return is_regular and array.strides[-1] == size and array.shape[-1] >= _LONG_ROW and span <= 2 * array.nbytes


def _is_frozen(owner: Any) -> bool:
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, (bytes, mmap.mmap)) and memoryview(owner).readonly


@functools.lru_cache(maxsize=1024)
def _strides_under(shape: Shape, old_shape: Shape, old_strides: Shape) -> Shape | None:
    if 0 in shape:
        return dense_strides(shape)
    strides = [0] * len(shape)
    for old, new in matched_axes(old_shape, shape):
        if any(old_strides[i] != old_strides[j] * old_shape[j] for i, j in itertools.pairwise(old)):
            return None
        stride = old_strides[old[-1]]
        for axis in reversed(new):
            strides[axis] = stride
            stride *= shape[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def matched_axes(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two non-empty shapes, axes of length 1 left out."""
    left, right = (iter([axis for axis, n in enumerate(shape) if n != 1]) for shape in (before, after))
    for first in left:
        old, new = [first], [next(right)]
        while (a := math.prod(before[i] for i in old)) != (b := math.prod(after[i] for i in new)):
            if a < b:
                old.append(next(left))
            else:
                new.append(next(right))
        yield old, new


def boxes(shape: Shape, most: int) -> Iterator[tuple[range, ...]]:
    """Cuts `shape` into boxes of at most `most` elements (one at least), each contiguous in C order."""
    inner = math.prod(shape[1:])
    if not shape or shape[0] * inner <= most:
        yield tuple(map(range, shape))
    elif inner <= most:
        pieces = -(-shape[0] // (most // inner))
        step = -(-shape[0] // pieces)
        for start in range(0, shape[0], step):
            yield (range(start, min(start + step, shape[0])), *map(range, shape[1:]))
    else:
        for index in range(shape[0]):
            for rest in boxes(shape[1:], most):
                yield (range(index, index + 1), *rest)
