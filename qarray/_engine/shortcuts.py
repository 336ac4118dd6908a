"""A call that keeps coming back becomes one straight-line function, written from the plans that it ran.

Such a *shortcut* takes the call's arguments, and gives None unless they are as they were when it was planned: in their
homes, in which of them share buffers, and in the outcome of each host call. If all its work is on the host, its tensors
may start anywhere in their buffers, so one shortcut serves every row or column that a loop takes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._base import tracing
from .._base.source import listed
from .._ir.graph import HostCall, Made, Outcome
from .._ir.plan import Allocate, Launch, Placeholder, Plan
from .._ir.script import Place, Script
from .._ir.view import View
from .grid import Grid, NamedGrid
from .parts import Delivery, Operands, Part
from .tensor import Tensor

Shortcut = Callable[..., Any]

kept: dict[Hashable, Shortcut] = {}
_heat: dict[Hashable, int] = {}
# Writing one takes about as long as HOT calls, or as planning twice. A key has at most _MOST_EACH, tried in turn.
HOT, _MOST_EACH, _MOST_KEYS = 16, 6, 1 << 13
_MOST_BUFFERS, _MOST_CONSTANT_BYTES, _MOST_REMEMBERED_BYTES = 16, 1 << 14, 1 << 10


def forget() -> None:
    kept.clear()
    _heat.clear()


def is_due(key: Hashable, heat: int = 1) -> bool:
    """Counts a call that no shortcut took."""
    if len(_heat) >= 4 * _MOST_KEYS:
        _heat.clear()
    before = _heat.get(key, 0)
    if before >= HOT * _MOST_EACH or tracing.active.get():
        return False
    _heat[key] = before + heat
    return (before + heat) // HOT > before // HOT


def give_up(key: Hashable) -> None:
    _heat[key] = HOT * _MOST_EACH


def keep(
    key: Hashable, work: Callable[..., Any], operands: Operands, parts: list[Part], outcomes: list[Outcome]
) -> None:
    """For a call that has run those parts."""
    constants = sum(buffer.nbytes for part in parts for buffer in part.plan.constants.values())
    # It cannot turn back at a host call once it has had an effect.
    has_effect = any(set(_written(part.plan)) & set(range(len(operands.buffers))) for part in parts[:-1])
    if len(operands.buffers) > _MOST_BUFFERS or constants > _MOST_CONSTANT_BYTES or has_effect:
        return give_up(key)
    is_movable = _is_movable(parts)
    if is_movable and (apart := operands.apart()).aliases != operands.aliases:
        others = [apart.part(work, outcomes[:i]) for i in range(len(parts))]
        is_same = [x.call and x.call.function for x in others] == [x.call and x.call.function for x in parts]
        is_movable = is_same and _is_movable(others) and not _writes_beside_reads(operands, apart, others[-1].plan)
        operands, parts = (apart, others) if is_movable else (operands, parts)
    if len(kept) >= _MOST_KEYS:
        for old in list(kept)[: _MOST_KEYS // 4]:
            kept.pop(old, None)
            _heat.pop(old, None)
    kept[key] = _Writer(operands, kept.get(key), is_movable).function_of(parts, outcomes)
    return None


def _written(plan: Plan) -> list[int]:
    return [place for step in plan.steps if type(step) is Launch for place in step.writes]


def _is_inlined(step: Any) -> bool:
    return (step.backend.device == "numpy") if type(step) is Allocate else type(step) is Launch and bool(step.inline)


def _is_movable(parts: Sequence[Part]) -> bool:
    return all(_is_inlined(step) for part in parts for step in part.plan.steps)


def _writes_beside_reads(operands: Operands, apart: Operands, plan: Plan) -> bool:
    """A plan that was made as if two views lay in two buffers knows nothing of their overlap."""
    written = {operands.aliases[i] for i in _written(plan) if i < len(operands.aliases)}
    return any(ours != theirs and theirs in written for ours, theirs in zip(apart.aliases, operands.aliases))


class _Writer:
    def __init__(self, operands: Operands, other: Shortcut | None, is_movable: bool) -> None:
        self._script, self._operands, self._is_movable = Script(), operands, is_movable
        self._names = [self._script.name() for _ in operands.args]
        self._leave = f"return {self._script.call(other, *self._names) if other else None}"
        self._grids: dict[Any, str] = {}  # those of the arguments, by their layouts and places

    def function_of(self, parts: Sequence[Part], outcomes: Sequence[Outcome]) -> Shortcut:
        script, places = self._script, self._given(set(_written(parts[-1].plan)))
        for part, outcome in itertools.zip_longest(parts, outcomes):
            places = self._run(part.plan, places)
            if part.call is not None:
                places = places[: part.named] + self._called(part.call, [places[i] for i in part.places], outcome)
        launches = [step for part in parts for step in part.plan.steps if type(step) is Launch and step.inline]
        if launches:
            counted = script.constant([(step.op, step.device, step.variant) for step in launches])
            script.add(f"if (counts := {script.call(tracing.counts.get)}) is not None: counts.update({counted})")
        script.add(f"return {self._result(parts[-1].result, places)}")
        return script.function(self._names)

    def _given(self, written: set[int]) -> list[Place]:
        """Unpacks the arguments, and leaves unless they suit the plans."""
        script, operands = self._script, self._operands
        buffers: list[str] = []
        starts: dict[int, tuple[str, int]] = {}
        wrong = [script.call(tracing.active.get)]
        for name, x in zip(self._names, operands.args):
            first = len(buffers)
            if type(x) in (Tensor, NamedGrid, View):
                buffers += [script.name() for _ in x.buffers]
                script.add(f"{listed(buffers[first:])} = {name}.buffers")
            if type(x) is Tensor:
                starts[first] = script.let(f"{name}.codes[4]"), x.codes.start
                wrong.append(f"{buffers[first]}.home is not {script.constant(operands.homes[first])}")
                wrong += [f"not {buffers[first]}.is_writable"] * operands.must_be_writable
            if type(x) in (Tensor, NamedGrid):
                at = operands.aliases[first + (type(x) is Tensor) : len(buffers)]
                self._grids[x.grid.layout, at] = f"{name}.grid"
        for (i, a), (j, b) in itertools.combinations(enumerate(operands.aliases), 2):
            is_free = self._is_movable and i in starts and j in starts
            if a == b:
                wrong.append(f"{buffers[i]} is not {buffers[j]}")
                wrong += [f"{starts[i][0]} != {starts[j][0]}"] if is_free else []
            elif not is_free or a in written or b in written:
                wrong.append(f"{buffers[i]} is {buffers[j]}")
        if not self._is_movable:
            wrong += [f"{name} != {script.constant(start)}" for name, start in starts.values()]
            for i, buffer in enumerate(buffers):
                if operands.are_numbers[i] or operands.buffers[i].nbytes <= 8:
                    wrong.append(f"{buffer}.memory is {'not ' * operands.are_numbers[i]}None")
        script.add(f"if {' or '.join(wrong)}: {self._leave}")
        places = [Place(buffer) for buffer in buffers]
        for i, (name, start) in starts.items() if self._is_movable else ():
            places[i].shift = script.let(f"{name} - {script.constant(start)}") if start else name
        return places

    def _run(self, plan: Plan, given: list[Place]) -> list[Place]:
        script = self._script
        places = [*given, *[Place() if x is None else script.place_of(x) for x in plan.others]]
        if (audit := plan.audit) is not None:
            entry = script.let(script.call(audit.counters.open, script.constant(len(audit.notes))))
            places[audit.page], places[audit.slot] = (Place(script.let(f"{entry}[{i}]")) for i in range(2))
        for step, spent in zip(plan.steps, plan.spent):
            taken = [places[i] for i in step.takes]
            if type(step) is Allocate and _is_inlined(step):
                places[step.gives] = Place(nbytes=step.nbytes, home=step.backend.home)
            elif type(step) is Launch and step.inline:
                step.inline(script, taken)
            else:
                found = script.let(script.call(step.run, listed([script.buffer(place) for place in taken])))
                for i in step.writes if type(step) is Launch else ():
                    script.changed(places[i])
                if step.gives is not None:
                    places[step.gives] = Place(found)
                script.add(
                    *[f"{places[i].buffer} = None" for i in spent if i >= len(given) and i not in plan.constants]
                )
        if not all(map(_is_inlined, plan.steps)):
            for buffer in [x.buffer for x in [*given, *map(places.__getitem__, plan.constants)] if x.buffer]:
                script.add(f"if {buffer}.borrowed and {buffer}.memory is not None: {buffer}.give_back()")
        if audit is not None:
            seen = listed([script.buffer(place) for place in given])
            script.add(script.call(audit.counters.close, entry, script.constant(audit.notes), seen))
        return places

    def _called(self, call: HostCall, taken: list[Place], outcome: Outcome) -> list[Place]:
        script, buffers = self._script, [self._script.buffer(place) for place in taken]
        answers = [script.name() for item in outcome if type(item) is Made]
        shifts = [place.shift or "0" for place in taken]
        run = (
            f"{script.constant(call)}.shifted({listed(shifts)}).run"
            if set(shifts) - {"0"}
            else script.constant(call.run)
        )
        lines = [
            f"outcome, answers = {run}({listed(buffers)})",
            f"if outcome != {script.constant(outcome)}: {self._leave}",
        ]
        lines.append(f"{listed(answers)} = answers")
        if taken and call.is_light(_MOST_REMEMBERED_BYTES):
            # A write replaces `derived`, so the same table means the same bytes.
            given = [
                script.let(f"{buffer}.derived if {buffer}.nbytes <= {_MOST_REMEMBERED_BYTES} else []")
                for buffer in buffers
            ]
            script.remembered([*given, *set(shifts) - {"0"}], lines, answers)
        else:
            script.add(*lines)
        return [Place(name) for name in answers]

    def _result(self, result: Any, places: list[Place]) -> str:
        script = self._script

        def placed(view: Any) -> Any:
            return view._replace(
                buffer=places[view.buffer.place] if type(view.buffer) is Placeholder else script.place_of(view.buffer)
            )

        def tensor(x: Tensor) -> str:
            codes, *parameters = views = list(map(placed, x.views))
            at = tuple(getattr(buffer, "place", None) for buffer in x.buffers[1:])
            if x.format.is_float:
                grid = script.constant(x.grid)
            elif not (grid := self._grids.get((x.grid.layout, at), "")):
                found = dict(zip(x.grid.parameters, map(script.view, parameters)))
                fields = [found.get(name) or script.constant(value) for name, value in x.grid._asdict().items()]
                grid = script.call(tuple.__new__, script.constant(Grid), listed(fields))
            made, buffers = (
                script.let(script.call(object.__new__, script.constant(Tensor))),
                listed([script.buffer(view.buffer) for view in views]),
            )
            script.add(f"{made}.codes = {script.view(codes)}", f"{made}.grid = {grid}", f"{made}.buffers = {buffers}")
            script.add(
                f"{made}.format = {script.constant(x.format)}", f"{made}.signature = {script.constant(x.sign())}"
            )
            return made

        def values(view: View) -> str:
            if view.shape:
                return script.array(placed(view))
            return script.number(placed(view))[0] if view.dtype.itemsize >= 4 else f"{script.array(placed(view))}[()]"

        if type(result) is View:
            return script.view(placed(result))
        if type(result) is Tensor:
            return tensor(result)
        assert type(result) is Delivery
        items = [values(x.codes) if x.format.is_plain else tensor(x) for x in result.tensors]
        items = [x if finish is None else script.call(finish, x) for x, finish in zip(items, result.finishes)]
        return items[0] if result.container is None else script.call(result.container, listed(items))
