"""Writes straight-line Python functions. Every value in one is a named constant, so none ever becomes text."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class Source:
    """The body of one function. Functions that differ only in their constants are compiled once."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._names, self._indent = 0, " " * 8

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"k{len(self._constants)}", value))[0]

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def add(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    def let(self, text: str) -> str:
        """A new variable with that value."""
        self.add(f"{(name := self.name())} = {text}")
        return name

    def call(self, function: Any, *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head}:")
        self._indent += " " * 4
        yield
        self._indent = self._indent[4:]

    def function(self, parameters: Iterable[str]) -> Callable[..., Any]:
        names, values = zip(*self._constants.values()) if self._constants else ((), ())
        head = [f"def bound({', '.join(names)}):", f"    def generated({', '.join(parameters)}):"]
        return _compiled("\n".join([*head, *self._lines, "    return generated\n"]))(*values)


def listed(texts: Iterable[str]) -> str:
    """As a tuple."""
    return f"({''.join(f'{text}, ' for text in texts)})"


@functools.lru_cache(maxsize=2048)
def _compiled(text: str) -> Callable[..., Callable[..., Any]]:
    names: dict[str, Any] = {"__name__": __name__}  # so that warnings pass over its frames
    exec(compile(text, "<qarray>", "exec"), names)
    return names["bound"]
