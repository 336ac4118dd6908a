"""Takes a call's arguments apart: into a key, run-time numbers, and arrays with their buffers."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._array import QArray, wrap
from .._base.checks import Array
from .._base.trees import parts
from .._engine.owners import FIXED, Owner
from .._engine.tensor import Tensor
from .._ir.buffer import Buffer, address_of
from .._ir.plan import Placeholder
from .._ir.recording import Untraceable
from .._ir.view import View
from .recorder import TYPES
from .value import Item

_NUMBERS = frozenset({float, *(dtype.type for dtype in TYPES), np.uint32, np.uint64, np.longlong})
_ATOMS = frozenset({int, bool, str, type(None)})
NDARRAYS = (np.ndarray, np.memmap)


def outline(x: Any) -> list[Any]:
    """Every container and leaf in it, by identity."""
    found = parts(x)
    return [id(x)] if found is None else [id(x), *found, *(item for part in found.values() for item in outline(part))]


def is_array(x: Any) -> bool:
    return type(x) is QArray or (type(x) in NDARRAYS and x.dtype in TYPES)


def is_number(x: Any) -> bool:
    return type(x) in _NUMBERS


class Call:
    """`key` is equal for calls that one trace serves. `others` are the objects in it that may hold arrays."""

    __slots__ = ("arrays", "buffers", "key", "ndarrays", "numbers", "others", "spans", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = [len(args), *kwargs]
        self.arrays: list[Any] = []
        self.tensors: list[Tensor] = []
        self.ndarrays: list[Array] = []
        self.numbers: list[Any] = []
        self.others: list[Any] = []
        self.buffers: list[Buffer] = []
        # Of each ndarray: its buffer's place, and the bytes from that buffer's start to its first element.
        self.spans: list[tuple[int, int]] = []
        self.add(args)
        if kwargs:
            self.add(kwargs.values())

    def add(self, items: Iterable[Any], is_captured: bool = False) -> None:
        """Of what is captured, only the arrays count."""
        key = self.key
        for x in items:
            kind = type(x)
            if kind is QArray:
                tensor = x._tensor
                key.append(tensor.signature or tensor.sign())
                self.arrays.append(x)
                self.tensors.append(tensor)
                self.buffers += tensor.buffers
                if (owner := x._owner) is not None:
                    key += (owner.root.signature or owner.root.sign(), tensor.buffers == owner.root.buffers)
            elif kind is tuple or kind is list:
                key += kind, len(x)
                self.add(x, is_captured)
            elif kind is dict:
                key += kind, tuple(x)
                self.add(x.values(), is_captured)
            elif kind in NDARRAYS and x.dtype in TYPES:
                key += x.dtype, x.shape, x.strides, x.flags.writeable
                self.arrays.append(x)
                self.ndarrays.append(x)
            elif kind in _NUMBERS or kind in _ATOMS:
                if not is_captured:
                    key.append(kind)
                    (self.numbers if kind in _NUMBERS else key).append(x)
            elif (found := parts(x)) is not None:
                key += kind, tuple(found)
                self.others.append(kind)
                self.add(found.values(), is_captured)
            elif not is_captured:
                key += kind, _hashable(x)
                self.others.append(x)

    def close(self) -> None:
        """Gives the ndarrays buffers, and adds to the key which arrays share one."""
        codes = [tensor.codes[0] for tensor in self.tensors]
        if len(set(codes)) < len(codes):
            first: dict[Buffer, int] = {}
            self.key += [*(first.setdefault(buffer, i) for i, buffer in enumerate(codes)), self._identities()]
        if _are_apart(self.ndarrays):
            for x in self.ndarrays:
                self.spans.append((len(self.buffers), 0))
                self.buffers.append(_borrowed(np.frombuffer(x, np.uint8)))
        else:
            self._share()
            self.key += [*self.spans, self._identities()]

    def _identities(self) -> tuple[int, ...]:
        first: dict[int, int] = {}
        return tuple(first.setdefault(id(x), i) for i, x in enumerate(self.arrays))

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

    def items(self, home: Any) -> list[Item]:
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
                found.append(Item(wrap(tensor.with_buffers(iter(buffers)))))
                place += len(buffers)
            else:
                (own, skipped), size = next(spans), x.itemsize
                strides = tuple(stride // size if x.size else 0 for stride in x.strides)
                view = View(shared.setdefault(own, Placeholder(own, home)), x.dtype, x.shape, strides, skipped // size)
                found.append(Item(wrap(Tensor.plain(view)), x.flags.writeable))
        return found


def _hashable(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        raise Untraceable(f"an argument of type {type(x).__name__} and dtype {x.dtype}")
    if type(x) in (set, slice):
        x = frozenset(x) if type(x) is set else (x.start, x.stop, x.step)
    try:
        hash(x)
    except TypeError:
        raise Untraceable(f"an argument of type {type(x).__name__}, which cannot be hashed") from None
    return x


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
