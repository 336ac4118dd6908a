"""A plan, written out as straight-line Python.

Host work on few elements becomes the NumPy calls that it consists of, and any other step stays a call. A buffer that
the script allocates is at first only an ndarray or a number, and becomes a `Buffer` if anything needs one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base import notices
from .._base.source import Source, listed
from . import expr as e
from .buffer import Buffer, element_at
from .elements import INT4, UINT4, codes_by_byte
from .view import View

_BYTE = np.dtype(np.uint8)
_MOST_KNOWN = 1 << 11  # elements of a constant that are read beforehand


class Place:
    """The variables that hold one buffer. Its views lie `shift` elements further on than they were planned."""

    def __init__(self, buffer: str = "", shift: str = "", nbytes: int = 0, home: Any = None) -> None:
        self.buffer, self.shift, self.nbytes, self.home = buffer, shift, nbytes, home
        self.known: Buffer | None = None  # if it is a constant
        self.memory = ""  # an array of all its bytes
        self.arrays: dict[tuple[Any, ...], str] = {}  # by their layouts
        self.number: tuple[str, Any] | None = None  # its only element in the type that is computed, and the stored type


def is_plain(view: View) -> bool:
    """Whether NumPy can stride over it as it lies."""
    return view.dtype.kind != "V" and view.blocks is None


def as_number(element: Any) -> Any:
    return element[0] if element.itemsize >= 4 else e.computed_dtype(element.dtype).type(element[0])


def assign(memory: Any, shape: Any, dtype: Any, start: int, strides: Any, values: Any) -> None:
    np.ndarray(shape, dtype, memory, start, strides)[...] = values if type(values) is np.ndarray else np.asarray(values)


class Script(Source):
    """The views that it takes have places for their buffers."""

    def place_of(self, constant: Buffer) -> Place:
        place = Place(self.constant(constant))
        place.known = None if constant.borrowed else constant
        return place

    def buffer(self, place: Place) -> str:
        if not place.buffer:
            host = self.call(np.frombuffer, self.memory(place), self.constant(_BYTE))
            made = self.call(Buffer, self.constant(place.nbytes), host, "None", "None", self.constant(place.home))
            place.buffer = self.let(made)
        return place.buffer

    def changed(self, place: Place) -> None:
        """After a write through its `Buffer`, which may have moved it."""
        place.memory, place.arrays, place.number = "", {}, None

    def view(self, view: Any) -> str:
        dtype, shape, strides, _, blocks = map(self.constant, view[1:])
        fields = listed([self.buffer(view.buffer), dtype, shape, strides, self._start(view), blocks])
        return self.call(tuple.__new__, self.constant(View), fields)

    def array(self, view: Any) -> str:
        """Its elements as an ndarray, which must not be changed."""
        place, layout = view.buffer, view[1:]
        if place.known is not None and view.size <= _MOST_KNOWN:
            return self.constant(view._replace(buffer=place.known).read())
        if layout not in place.arrays:
            if is_plain(view) and view.size:
                shape, dtype, start, strides = self._layout(view)
                found = self.call(np.ndarray, shape, dtype, self.memory(place), start, strides)
            elif view.size and view.dtype in (INT4, UINT4) and view.spanned_bytes <= 4 * view.size:
                found = self._nibbles(view)
            else:
                found = f"{self.view(view)}.read()"
            place.arrays[layout] = self.let(found)
        return place.arrays[layout]

    def number(self, view: Any) -> tuple[str, bool]:
        """Its one element as a scalar of the computed type, and whether that is the same object until it changes."""
        place = view.buffer
        if place.known is not None:
            return self.constant(place.known.number(element_at(view.start, view.dtype, as_number))), True
        if place.number and place.number[1] == view.dtype:
            return place.number[0], False
        if place.shift or not place.buffer or not is_plain(view):
            found = f"{self.array(view._replace(shape=(), strides=()))}[()]"
            computed = e.computed_dtype(view.dtype)
            return self.let(found if computed == view.dtype else self.call(computed.type, found)), False
        key = self.constant(element_at(view.start, view.dtype, as_number))
        return self.let(
            f"kept[0] if (kept := {place.buffer}.derived.get({key})) else {place.buffer}.number({key})"
        ), True

    def target(self, view: Any) -> str | None:
        """An ndarray to write its elements to, if they are the script's own."""
        place = view.buffer
        if place.buffer or not is_plain(view):
            return None
        if not (place.memory or place.number) and _is_whole(view):
            place.memory = self.let(self.call(np.empty, self.constant(view.shape), self.constant(view.dtype)))
            place.arrays[view[1:]] = place.memory
        found = self.array(view)
        place.number = None
        return found

    def store(self, view: Any, values: str, number_type: Any = None) -> None:
        """Integers wrap. If the values are one number, they come with its type."""
        place = view.buffer
        is_kept = number_type is not None and number_type == view.dtype and view.size == 1 and _is_whole(view)
        if is_kept and not (place.buffer or place.memory) and view.dtype == e.computed_dtype(view.dtype):
            place.number = values, view.dtype
        elif (target := self.target(view)) is not None:
            self.add(f"{target}[...] = {values if number_type is None else self.call(np.asarray, values)}")
        else:
            if is_plain(view):
                self.add(f"{place.buffer}.write({self.constant(assign)}, {', '.join(self._layout(view))}, {values})")
            else:
                self.add(f"{self.view(view)}.write({values})")
            self.changed(place)

    def remembered(self, given: Sequence[str], lines: Sequence[str], results: Sequence[str]) -> None:
        """The lines run only if a `given` variable is another object than it was the last time."""
        latest = self.constant([(None,) * (len(given) + len(results))])
        self.add(f"kept = {latest}[0]")
        with self.block(f"if {' or '.join(f'kept[{i}] is not {x}' for i, x in enumerate(given))}"):
            self.add(*lines, f"{latest}[0] = {listed([*given, *results])}")
        with self.block("else"):
            self.add(f"{listed([*['_'] * len(given), *results])} = kept")

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """As `np.errstate(all="ignore")`, in a tenth of its time."""
        self.add(f"token = {self.call(notices.STATE.set, self.constant(notices.QUIET))}")
        with self.block("try"):
            self.add("pass")
            yield
        with self.block("finally"):
            self.add(self.call(notices.STATE.reset, "token"))

    def _nibbles(self, view: Any) -> str:
        (low, high), stored = view.extent, self.constant(view.dtype[0])
        first = self.let(self._start(view._replace(start=low)))
        held = f"{self._bytes_of(view.buffer)}[{first} >> 1 : {first} + {self.constant(high - low + 1)} >> 1]"
        codes = f"{self.constant(codes_by_byte(4, view.dtype == INT4))}.take({held})"
        start = f"({first} & 1) + {self.constant(view.start - low)}"
        return self.call(np.ndarray, self.constant(view.shape), stored, codes, start, self.constant(view.strides))

    def _bytes_of(self, place: Place) -> str:
        return self.memory(Place(self.buffer(place)))

    def _start(self, view: Any, unit: int = 1) -> str:
        start, shift = self.constant(view.start * unit), view.buffer.shift
        return f"{start} + {shift} * {self.constant(unit)}" if shift else start

    def _layout(self, view: Any) -> tuple[str, str, str, str]:
        shape, dtype, strides = map(self.constant, (view.shape, view.dtype, tuple(view.byte_strides)))
        return shape, dtype, self._start(view, view.dtype.itemsize), strides

    def memory(self, place: Place) -> str:
        """An array of all its bytes."""
        if place.memory:
            return place.memory
        if place.number:
            place.memory = self.let(self.call(np.array, place.number[0]))
        elif buffer := place.buffer:
            place.memory = host = self.let(f"{buffer}.host")
            self.add(f"if {host} is None or {buffer}.memory is not None: {host} = {buffer}.read(0, {buffer}.nbytes)")
        else:
            place.memory = self.let(self.call(np.empty, self.constant(place.nbytes), self.constant(_BYTE)))
        return place.memory


def _is_whole(view: Any) -> bool:
    return view.is_dense and math.prod(view.shape) * view.dtype.itemsize == view.buffer.nbytes > 0
