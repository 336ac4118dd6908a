"""The host calls that come before a program's launches."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._ir.buffer import Buffer
from .._ir.graph import REMEMBERED_INPUT, HostCall, Outcome
from .._ir.plan import picker


class Placed(NamedTuple):
    """A decision, with the places of its inputs and its answers."""

    call: HostCall
    outcome: Outcome
    takes: list[int]
    gives: list[int]

    def holds(self, places: list[Any]) -> bool:
        outcome, made = self.call.run([places[i] for i in self.takes])
        for place, buffer in zip(self.gives, made):
            places[place] = buffer
        return outcome == self.outcome


class Decisions:
    """Most look only at the scales of weights. Those calls are skipped together while their inputs stay the same."""

    def __init__(self, decisions: Sequence[Placed], constants: Collection[int]) -> None:
        self._all, self._others = decisions, list[Placed]()
        lasting, passing = list[Placed](), set[int]()
        for x in decisions:
            if x.call.remembers and passing.isdisjoint(x.takes):
                lasting.append(x)
            else:
                self._others.append(x)
                passing.update(x.gives)
        self._gives = [place for x in lasting for place in x.gives]
        self._sources = picker(sorted({place for x in lasting for place in x.takes} - {*self._gives, *constants}))
        self._last: tuple[Any, list[Buffer]] = None, []

    def hold(self, places: list[Any]) -> bool:
        """Whether each has its outcome, which the later ones may rely on. Their answers are put in their places."""
        (before, answers), now = self._last, self._contents(places)
        if now == before:
            for place, buffer in zip(self._gives, answers):
                places[place] = buffer
            return not self._others or all(x.holds(places) for x in self._others)
        if not all(x.holds(places) for x in self._all):
            return False
        if None not in now and all(map(operator.is_, now, self._contents(places))):  # no thread wrote meanwhile
            self._last = now, [places[place] for place in self._gives]
        return True

    def _contents(self, places: list[Any]) -> list[bytes | None]:
        return [x.content() if x.nbytes <= REMEMBERED_INPUT else None for x in self._sources(places)]
