"""Plans an operation once for each layout of its operands. Planning costs ten times what launching does."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from .._base import settings
from .._ir import recording, writing
from .._ir.buffer import Buffer, moving
from .._ir.elements import is_nibble
from .._ir.recording import Recorder, Recording
from .._ir.view import View
from .grid import Grid
from .job import Operand, elements
from .tensor import Tensor

R = TypeVar("R")

# What one plan may keep, in constants and in bytes to compare; and what all may. When they are full they start afresh.
_PLAN_BYTES, _ALL_BYTES = 1 << 18, 1 << 25
_STEP_BYTES = 1 << 11

Rebuild = Callable[[Sequence[Buffer]], Any]


class _Plans(NamedTuple):
    """The plans for one call on one set of layouts, by the bytes of the buffers that planning examined."""

    examined: tuple[int, ...]
    by_content: dict[tuple[bytes | None, ...], tuple[Recording, Rebuild]]


_plans: dict[Hashable, _Plans] = {}
_kept_bytes = 0


def forget() -> None:
    """For when anything that planning depends on has changed, other than its arguments and the options."""
    global _kept_bytes
    _plans.clear()
    _kept_bytes = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def typed(*details: Any) -> tuple[tuple[Any, ...], tuple[type, ...]]:
    """Unchecked details with their types, so that a plan for 1 does not let 1.0 or True through."""
    return details, tuple([type(x) for item in details for x in (item if type(item) is tuple else (item,))])


def planned_into(out: Tensor | None, work: Callable[..., R], operands: Sequence[Operand | None], *details: Any) -> R:
    """`planned`, with `out` as the first operand. Ctrl-C does not leave it half written."""
    if out is None:
        return planned(work, (out, *operands), *details)
    small = max([elements(x).size for x in (out, *operands) if x]) <= writing.ONE_STEP
    in_one_step = small and not is_nibble(out.codes.dtype)
    return writing.whole(out.codes.buffer, lambda: planned(work, (out, *operands), *details), in_one_step)


def planned(work: Callable[..., R], operands: Sequence[Operand | None], *details: Any) -> R:
    """`work(*operands, *details)`, which gives a tensor or a view and depends on nothing else but the options.

    Equal details must mean the same. Unhashable ones are planned every time.
    """
    if recording.active.get() is not None:  # part of a larger plan
        return work(*operands, *details)
    buffers: list[Buffer] = []
    key: list[Any] = [work, details, settings.current()]
    for x in operands:
        if type(x) is Tensor:
            key += (x.signature or x.sign(), x.codes.buffer.home)
            buffers += x.buffers
        elif type(x) is View:
            key += (x[1:], x.buffer.home)
            buffers.append(x.buffer)
        else:
            key.append(None)
    if len(set(buffers)) < len(buffers):
        key += map(buffers.index, buffers)
    call = tuple(key)
    try:
        plans = _plans.get(call)
    except TypeError:
        return work(*operands, *details)
    if plans is not None and (plan := plans.by_content.get(_content(buffers, plans.examined))):
        return plan[1](plan[0].play(buffers))

    recorder = Recorder(buffers)
    token = recording.active.set(recorder)
    try:
        result = work(*operands, *details)
    finally:
        recording.active.reset(token)
    if type(result) in (Tensor, View) and not recorder.spoiled:
        _keep(call, recorder, buffers, result)
    return result


def _content(buffers: Sequence[Buffer], places: tuple[int, ...]) -> tuple[bytes | None, ...]:
    """A buffer too large to compare matches no plan."""
    return tuple([buffers[i].content() if buffers[i].nbytes <= _PLAN_BYTES else None for i in places]) if places else ()


def _keep(call: Hashable, recorder: Recorder, buffers: list[Buffer], result: Any) -> None:
    global _kept_bytes
    written = elements(result).buffer
    if recorder.is_constant(written):  # each result needs elements of its own
        return
    plans = _plans.get(call)
    examined = tuple(sorted({*recorder.examined, *(plans.examined if plans else ())}))
    needed: list[int] = []
    rebuild = _rebuilder(result, recorder, needed)
    steps = recorder.finished(needed)
    kept = sum(buffer.nbytes for buffer in (*steps.others, *(buffers[i] for i in examined)) if buffer)
    if kept > _PLAN_BYTES or written in [buffers[i] for i in examined]:
        return
    content = _content(buffers, examined)
    with moving:  # if a buffer has been written since it was examined, the bytes that planning saw are gone
        if any(buffers[i].derived is not seen for i, seen in recorder.examined.items()):
            return
    if _kept_bytes > _ALL_BYTES:
        forget()
        return
    _kept_bytes += kept + _STEP_BYTES * (len(steps.steps) + 1)
    if plans is None or plans.examined != examined:
        plans = _plans[call] = _Plans(examined, {})
    plans.by_content[content] = (steps, rebuild)


def _rebuilder(result: Operand, recorder: Recorder, needed: list[int]) -> Rebuild:
    """Makes the like of `result` from the places of a replay, which it adds to `needed`."""
    if isinstance(result, View):
        needed.append(place := recorder.place(result.buffer))
        layout = result[1:]
        return lambda places: tuple.__new__(View, (places[place], *layout))
    codes, signature = _rebuilder(result.codes, recorder, needed), result.sign()
    storage, blocks = result.grid.storage, result.grid.blocks
    scale, offset = (view and _rebuilder(view, recorder, needed) for view in result.grid[1:3])
    assert scale is not None
    if all(map(recorder.is_constant, result.buffers[1:])):
        grid = result.grid
        return lambda places: Tensor(codes(places), grid, signature)
    return lambda places: Tensor(
        codes(places), Grid(storage, scale(places), offset and offset(places), blocks), signature
    )
