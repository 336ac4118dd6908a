"""Makes one launch of many small ones on an NVIDIA GPU, which has no command buffers; see `persistent.cl`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..codegen import geometry, writer
from ..codegen.geometry import Struct
from . import ptx
from .chain import Chain, Link
from .lowering import Pointer

# A chain is merged once it has made this many launches.
HOT = 2048
GROUP, _RESIDENT = 256, 2
_NUMBERS, _POINTERS, _WORDS, _LOCAL_BYTES = 64, 256, 512, 41 << 10
# A launch with so many pointers takes the driver as long as several of the usual kind.
_LEAST_LINKS, _MOST_MEMBERS = 8, 32
# A task's start and end take a microsecond or two, which only so many rounds of brief tasks can afford.
_MOST_ROUNDS = 2
_COUNTER_BYTES = 4 * 129
SIZES = (8, 8 * (_NUMBERS + 1), *[None] * (3 + _POINTERS))


class Merger:
    """The `members` are the kernels of those links that are worth merging."""

    def __init__(self, links: Sequence[Link], units: int) -> None:
        self._links, self._groups = links, _RESIDENT * units
        member = functools.cache(lambda kernel, group: ptx.member(kernel.program.binaries[0], group))
        found = [member(x.kernel, x.work.group) if self._may_merge(x) else None for x in links]
        found = [x if x and x.starts[-1] <= _WORDS and x.local_bytes <= _LOCAL_BYTES else None for x in found]
        runs = [list(run) for merges, run in itertools.groupby(found, bool) if merges]
        members = list(dict.fromkeys(x for run in runs if len(run) >= _LEAST_LINKS for x in run if x))[:_MOST_MEMBERS]
        self.members, self._numbers = members, [members.index(x) if x in members else None for x in found]

    def spliced(self, empty: Any) -> bytes:
        """The binary of that kernel, which is `program`'s, with the members."""
        return ptx.spliced(empty.program.binaries[0], self.members, _RESIDENT)

    def _may_merge(self, link: Link) -> bool:
        work = link.work
        is_few = work.groups <= _MOST_ROUNDS * self._groups
        return work.merges and is_few and work.group <= GROUP and work.group % 32 == 0

    def merged(self, kernel: Any, upload: Callable[[bytes], Any]) -> list[Link]:
        """The links, with one of that kernel in place of each run of members."""
        links = []
        for run in self._runs():
            links += [self._link(run, kernel, upload)] if len(run) >= _LEAST_LINKS else [self._links[i] for i in run]
        return links

    def _runs(self) -> Iterator[list[int]]:
        """Neighbours that are members, as many as one table has room for; and each other link by itself."""
        run, pointers, elements = list[int](), set[Any](), set[Any]()
        for i, link in enumerate(self._links):
            own = Chain([link])
            pointers, elements = pointers | {*own.pointers}, elements | {*own.elements}
            # The device is idle while the driver goes through the first launch's pointers.
            is_full = len(pointers) > (_POINTERS if len(run) < i else _POINTERS // 4) or len(elements) > _NUMBERS
            if run and (is_full or self._numbers[i] is None or self._numbers[run[-1]] is None):
                yield run
                run, pointers, elements = [], {*own.pointers}, {*own.elements}
            run.append(i)
        yield run

    def _link(self, run: list[int], kernel: Any, upload: Callable[[bytes], Any]) -> Link:
        table = Chain([self._links[i] for i in run])
        count, tasks, records, started, after = len(table.pointers), list[Any](), list[Any](), 0, 0

        def entries(link: Link, arg: Any) -> list[int]:
            return [i + _NUMBERS if i < count else i - count for i in table.entries(link, arg)]

        for i in run:
            link, number = self._links[i], self._numbers[i]
            assert number is not None
            starts, groups = self.members[number].starts, np.arange(link.work.groups)
            words = np.tile(np.array([0, -1], np.int64), (starts[-1], 1))
            for arg, start in zip(link.args, starts[:-1], strict=True):
                head = entries(link, arg)
                tail = np.frombuffer(b"" if type(arg) is Pointer else getattr(arg, "rest", arg), np.int64)
                words[start:][: len(head), 1], words[start + len(head) :][: len(tail), 0] = head, tail
            after = after if link.joins else started
            fields = np.broadcast_arrays(sum(map(len, records)), len(words), number, groups, after, 0, 0, 0)
            tasks.append(np.stack(fields, 1).astype(np.uint32))
            records.append(words)
            started += len(groups)

        takes = [*table.pointers, *(place for place, _ in table.elements)]
        elements = [(count + i, element) for i, (_, element) in enumerate(table.elements)]
        numbers = Struct(elements, bytes(8 * (_NUMBERS - len(elements))) + geometry.struct_of(started))
        own = [upload(x) for x in (*(np.concatenate(x).tobytes() for x in (tasks, records)), bytes(_COUNTER_BYTES))]
        pointers = [Pointer(i, place in table.written) for i, place in enumerate(table.pointers)]
        args = [bytes(8), numbers, *own, *pointers, *[None] * (_POINTERS - count)]
        work = table.links[0].work._replace(groups=min(self._groups, started), group=GROUP)
        return Link(kernel, work, args, takes, False)


def program() -> writer.Program:
    """With places for members, and none in them."""
    counts = {"EACH_MEMBER(X)": _MOST_MEMBERS, "EACH_POINTER(X)": _POINTERS}
    defines: dict[str, Any] = {name: " ".join(map("X({})".format, range(count))) for name, count in counts.items()}
    defines |= {"NUMBERS": _NUMBERS, "POINTERS": _POINTERS, "WORDS": _WORDS, "LOCAL_BYTES": _LOCAL_BYTES}
    return writer.program("persistent", ("runtime/persistent.cl",), LANES=4, WIDE=0, GROUP=GROUP, **defines)
