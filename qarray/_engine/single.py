"""One element of an array that has one scale, read or written where it lies, by the format's own formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._formats.format import GridForm, decode
from .._formats.integers import in_steps
from .._ir import elements
from .._ir import expr as e
from .._ir.evaluation import Translation
from .._ir.expr import F32
from .._ir.script import Place, Script
from .._ir.view import View
from .tensor import Signature, Tensor

last_read = [(0, 0)]  # the identity of a buffer, and the position in it of the single element that was last read
lost: dict[tuple[int, ...], int] = {}  # for such an element, how many updates in a row have left it as it was


def is_at_hand(x: Tensor) -> bool:
    """Whether its codes are in the host's memory."""
    return (memory := x.buffers[0].memory) is None or memory.shares_host


def code_at(x: Tensor, position: int) -> Any:
    """As a Python number. A GPU sends only the bytes that hold it."""
    buffer, dtype = x.codes[:2]
    if not is_at_hand(x):
        return View(buffer, dtype, (), (), position).read().item()
    host = buffer.host if buffer.memory is None else buffer.read(0, buffer.nbytes)
    return elements.getter(dtype)(host, position)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1 << 10)
def reader(signature: Signature) -> Callable[[Tensor, int], Any]:
    """It takes a tensor that is at hand and a position in its buffer, and gives the value there."""
    return _reader(signature.layout[-1])


@functools.lru_cache(maxsize=1 << 10)
def coder(signature: Signature) -> Callable[[Tensor, Any], tuple[Any, Any]]:
    """For integer storage. It takes a tensor and a number, and gives its steps and, if those are few, its code."""
    return _coder(signature.layout[-1])


@functools.lru_cache(maxsize=1 << 10)
def _reader(layout: tuple[Any, ...]) -> Callable[..., Any]:
    script, form, codes, numbers = _opened(layout)
    code = script.call(elements.getter(form.storage.dtype), script.memory(codes), "given")
    return _closed(script, numbers, "x", f"{script.constant(form.codes.dtype.type(1))} * {code}", decode(form))


@functools.lru_cache(maxsize=1 << 10)
def _coder(layout: tuple[Any, ...]) -> Callable[..., Any]:
    script, form, _, numbers = _opened(layout)
    steps = in_steps(e.variable("value", F32), form)
    code = e.nearest(steps) + form.offset if form.has_offset else e.nearest(steps)
    return _closed(script, numbers, "value", script.call(np.float32, "given"), steps, code)


def _opened(layout: tuple[Any, ...]) -> tuple[Script, GridForm, Place, dict[str, str]]:
    """A script that has read the parameters of a grid with that layout."""
    script, (storage, scale, offset, _, intercept) = Script(), layout
    fields = {} if storage.is_float else {"x_scale": scale, "x_offset": offset, "x_intercept": intercept}
    fields = {name: view for name, view in fields.items() if view}
    codes, *places = (Place(script.let(f"x.buffers[{i}]")) for i in range(len(fields) + 1))
    numbers = {name: script.number(View(place, *view))[0] for (name, view), place in zip(fields.items(), places)}  # type: ignore[arg-type]
    return script, GridForm("x", storage, offset is not None), codes, numbers


def _closed(script: Script, numbers: dict[str, str], name: str, value: str, *exprs: e.Expr) -> Callable[..., Any]:
    with script.quietly():
        lines = Translation(script, numbers | {name: script.let(value)}, {})
        found = ", ".join(map(lines.result, exprs))
        script.add(*lines.early, f"return {found}")
    return script.function(["x", "given"])
