"""Takes a call's arguments apart: into a key, run-time numbers, and arrays with their buffers."""

from __future__ import annotations

import enum
import itertools
import types
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._array import QArray, wrap
from .._base.checks import Array
from .._engine.owners import FIXED, Owner
from .._engine.tensor import Tensor
from .._ir.buffer import Buffer, address_of
from .._ir.plan import Placeholder
from .._ir.recording import Untraceable
from .._ir.view import View
from . import reach
from .reach import Unproved
from .recorder import TYPES
from .value import AbstractValue

_ATOMS = frozenset({int, bool, str, type(None)})
_CODE = frozenset({types.FunctionType, types.ModuleType, type})
NDARRAYS = (np.ndarray, np.memmap)


def is_array(x: Any) -> bool:
    return type(x) is QArray or (type(x) in NDARRAYS and x.dtype in TYPES)


class Call:
    """`key` is equal for calls that one trace serves. `kinds` are the classes, functions and modules in the data."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], names: reach.Names) -> None:
        self.arguments, self.data, self.names = (args, kwargs), [function], names
        self.key: list[Any] = [len(args), *kwargs]
        self.arrays: list[Any] = []
        self.tensors: list[Tensor] = []
        self.ndarrays: list[Array] = []
        self.numbers: list[Any] = []
        self.kinds: list[Any] = []
        self.buffers: list[Buffer] = []
        # Of each ndarray: its buffer's place, and the bytes from that buffer's start to its first element.
        self.spans: list[tuple[int, int]] = []
        self.objects: list[Any] = []  # each container once
        self._objects: dict[int, int] = {}
        self._add(args, reach.IN_ARGUMENTS)
        if kwargs:
            self._add(kwargs.values(), reach.IN_ARGUMENTS)
        self._add(self.data, reach.CAPTURED)

    def capture(self, values: list[Any]) -> list[Any]:
        """Adds the data that the functions' variables hold, and gives all the `kinds`."""
        self.data += values
        self._add(values, reach.CAPTURED)
        return self.kinds

    def _add(self, items: Iterable[Any], numbers: frozenset[type]) -> None:
        key = self.key
        for x in items:
            kind = type(x)
            if kind is QArray:
                owner, tensor = x._owner, x._held
                if owner is not None and owner.root is not tensor:
                    tensor, root = x._tensor, owner.root
                    key += root.signature or root.sign(), tensor.buffers == root.buffers
                key += owner is None, tensor.signature or tensor.sign(), tensor.codes[4]
                self.arrays.append(x)
                self.tensors.append(tensor)
                self.buffers += tensor.buffers
            elif kind in NDARRAYS and x.dtype in TYPES:
                key += x.dtype, x.shape, x.strides, x.flags.writeable
                self.arrays.append(x)
                self.ndarrays.append(x)
            elif kind in numbers:
                key.append(kind)
                self.numbers.append(x)
            elif kind in _ATOMS:
                key += kind, x
            elif kind in _CODE:
                key.append(x)
                self.kinds.append(x)
            elif id(x) in self._objects:
                key += None, None, self._objects[id(x)]
            elif kind is tuple or kind is list or kind is dict:
                self._objects[id(x)] = len(self.objects)
                self.objects.append(x)
                key += kind, tuple(x) if kind is dict else len(x)
                self._add(x.values() if kind is dict else x, numbers)
            elif (found := reach.parts(x, self.names.every)) is not None:
                self._objects[id(x)] = len(self.objects)
                self.objects.append(x)
                key += kind, tuple(found)
                self.kinds.append(kind)
                if self.names.stored.isdisjoint(found):
                    self._add(found.values(), self.names.numbers_in(x, None, numbers))
                else:
                    for name, item in found.items():
                        self._add([item], self.names.numbers_in(x, name, numbers))
            elif reach.is_fixed(x):
                key += kind, repr(x) if kind in (float, complex, slice) else x
            elif isinstance(x, Hashable) and (
                callable(x) or isinstance(x, enum.Enum) or "numpy.lib" in kind.__module__
            ):
                key.append(x)
                self.kinds.append(x)
            else:
                raise Unproved(
                    f"an object of type {kind.__name__}" + (f" and dtype {x.dtype}" if kind in NDARRAYS else "")
                )

    def close(self) -> None:
        """Gives the ndarrays buffers, and adds to the key which arrays share one."""
        codes = [tensor.codes[0] for tensor in self.tensors]
        if len(set(codes)) < len(codes):
            self.key += _last_places(codes), self._identities()
        if _are_apart(self.ndarrays):
            for x in self.ndarrays:
                self.spans.append((len(self.buffers), 0))
                self.buffers.append(_borrowed(np.frombuffer(x, np.uint8)))
        else:
            self._share()
            self.key += [*self.spans, self._identities()]

    def _identities(self) -> tuple[int, ...]:
        return _last_places(list(map(id, self.arrays)))

    def _share(self) -> None:
        """Arrays whose memory overlaps get one buffer."""
        groups: list[list[Any]] = []
        for low, high, i in sorted((*byte_bounds(x), i) if x.size else (0, 0, i) for i, x in enumerate(self.ndarrays)):
            if groups and low < groups[-1][1]:
                groups[-1][1:] = max(high, groups[-1][1]), [*groups[-1][2], i]
            else:
                groups.append([low, high, [i]])
        self.spans = [(0, 0)] * len(self.ndarrays)
        for low, high, members in sorted(groups, key=lambda group: min(group[2])):
            arrays = [self.ndarrays[i] for i in members]
            for i, x in zip(members, arrays):
                self.spans[i] = len(self.buffers), x.ctypes.data - low if x.size else 0
                if x.dtype != arrays[0].dtype or not x.flags.aligned:
                    raise Untraceable(
                        "an ndarray that is unaligned, or that shares its memory with one of another type"
                    )
            self.buffers.append(_borrowed(np.asarray(_Span(low, high, arrays)) if high else np.zeros(16, np.uint8)))

    def items(self, home: Any) -> list[AbstractValue]:
        """For each of the arrays. A single scale or offset is a number on the host, wherever it lies."""
        found, spans, shared, place = [], iter(self.spans), dict[Any, Placeholder](), 0
        for number, x in enumerate(self.arrays):
            if type(x) is QArray:
                tensor, root = x._tensor, (x._owner.root if x._owner else x._tensor)
                buffers = [
                    Placeholder(place + i, home, i > 0 and not root.grid.blocks) for i in range(len(tensor.buffers))
                ]
                buffers[0] = codes = shared.setdefault(tensor.buffers[0], buffers[0])
                if tensor.buffers != root.buffers:  # a view that cuts blocks would not see the new parameters
                    codes.owner, codes.is_writable = FIXED, False
                elif x._owner is None or codes.owner is FIXED:
                    codes.owner = FIXED
                elif codes.owner is None:
                    owner = Owner(root.with_buffers(iter(buffers)))
                    codes.owner, owner.is_asked, owner.argument = weakref.ref(owner), True, number
                else:
                    buffers = codes.owner().root.buffers
                found.append(AbstractValue(wrap(tensor.with_buffers(iter(buffers)))))
                place += len(buffers)
            else:
                (own, skipped), size = next(spans), x.itemsize
                strides = tuple(stride // size if x.size else 0 for stride in x.strides)
                view = View(shared.setdefault(own, Placeholder(own, home)), x.dtype, x.shape, strides, skipped // size)
                found.append(AbstractValue(wrap(Tensor.plain(view)), x.flags.writeable))
        return found


def _last_places(items: Sequence[Hashable]) -> tuple[int, ...]:
    """For each item, where the last one that equals it is."""
    return tuple(map(dict(zip(items, itertools.count())).__getitem__, items))


def _are_apart(arrays: list[Array]) -> bool:
    """Whether each is plainly dense, and overlaps no other."""
    if not all([(flags := x.flags).c_contiguous and flags.aligned and x.size for x in arrays]):
        return False
    if len(arrays) < 2 or (
        all([x.base is None and x.flags.owndata for x in arrays]) and len(set(map(id, arrays))) == len(arrays)
    ):
        return True
    spans = sorted([(address_of(x), x.nbytes) for x in arrays])
    return all([low + size <= later for (low, size), (later, _) in itertools.pairwise(spans)])


def _borrowed(memory: Array) -> Buffer:
    buffer = Buffer(memory.size, memory)
    buffer.borrowed = True
    return buffer


class _Span:
    """Those addresses as bytes, which the arrays keep alive."""

    def __init__(self, low: int, high: int, arrays: list[Array]) -> None:
        self.arrays, is_read_only = arrays, not any(x.flags.writeable for x in arrays)
        self.__array_interface__ = {"version": 3, "shape": (high - low,), "typestr": "|u1", "data": (low, is_read_only)}
