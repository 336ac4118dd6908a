"""Expressions as NumPy's calls, written out as Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.source import Source, listed
from . import expr as e
from .expr import F32, I32, DType, Expr

# The same as the ufuncs, and ten times as fast on single numbers.
_ON_NUMBERS: dict[Any, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.absolute: "abs({0})",
    np.less: "{0} < {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.bitwise_and: "{0} & {1}",
    np.bitwise_or: "{0} | {1}",
    np.where: "{1} if {0} else {2}",
    np.fmax: "{0} if {0} > {1} or {1} != {1} else {1}",
    np.fmin: "{0} if {0} < {1} or {1} != {1} else {1}",
    e.nan_to_zero.numpy: "{0} if {0} == {0} else type({0})()",
}

Evaluate = Callable[..., Sequence[Any]]


class Translation:
    """Writes the lines for expressions, each when it is first asked for.

    `numbers` name variables that hold NumPy's scalars of the expressions' own types. `arrays` name those that hold
    ndarrays, of the `stored` types as far as those are known, or for a table something with `look_up`.
    What depends on the numbers alone goes to the `early` lines, which a caller may run less often than the `late` ones.
    """

    def __init__(
        self, source: Source, numbers: Mapping[str, str], arrays: Mapping[str, str], stored: Mapping[str, DType] = {}
    ) -> None:
        self._source, self._numbers, self._arrays, self._stored = source, numbers, arrays, stored
        self.early: list[str] = []
        self.late: list[str] = []
        self.passed: dict[str, None] = {}  # what the early lines set, and anything else reads
        self._texts: dict[tuple[Expr, bool], str] = {}

    def is_number(self, node: Expr) -> bool:
        return _is_number(node, tuple(self._numbers))

    def result(self, node: Expr, out: str | None = None) -> str:
        """An array or a number. A ufunc writes to `out`, an array of the node's type, and that is then the result."""
        if self.is_number(node):
            return self._passed(self._number(node))
        return self._array(node, out)

    def _passed(self, text: str) -> str:
        self.passed.update(dict.fromkeys([text] * text.startswith("v")))
        return text

    def _let(self, lines: list[str], key: tuple[Expr, bool], text: str) -> str:
        lines.append(f"{(name := self._source.name())} = {text}")
        self._texts[key] = name
        return name

    def _number(self, node: Expr) -> str:
        source = self._source
        if node.name is not None:
            return self._numbers[node.name]
        if not e.names((node,)):
            return source.constant(_folded(node))
        if (node, False) in self._texts:
            return self._texts[node, False]
        assert node.op is not None
        args = [self._number(arg) for arg in node.args]
        if node.op is e.nearest:
            text = f"{source.constant(np.int32(0))} + (round(float({args[0]})) if abs({args[0]}) < 2**31 else 0)"
        elif node.op in e.CASTS.values() and (node.dtype.kind == "f" or node.args[0].dtype == I32):
            text = source.call(node.dtype.type, *args)
        elif node.op.numpy in _ON_NUMBERS:
            text = _ON_NUMBERS[node.op.numpy].format(*args)
        else:
            text = source.call(node.op.numpy, *args)
        return self._let(self.early, (node, False), text)

    def _array(self, node: Expr, out: str | None = None) -> str:
        source, key = self._source, (node, True)
        if key in self._texts:
            return self._texts[key]
        if not e.names((node,)):
            return source.constant(np.asarray(_folded(node)))
        if self.is_number(node):  # a ufunc takes a 0-d array faster than a number
            return self._passed(self._let(self.early, key, source.call(np.asarray, self._number(node))))
        if node.name is not None:
            text = self._arrays[node.name] + (f".look_up({self._array(node.args[0])})" if node.args else "")
            return self._converted(key, text, node.name)
        assert node.op is not None
        if node.op in e.CASTS.values():
            inner = node.args[0]
            if inner.name is not None and not inner.args:
                return self._converted(key, self._arrays[inner.name], inner.name)
            if node.dtype == F32 and inner.op is e.subtract and all(map(self._is_short, inner.args)):
                return self._let(
                    self.late, key, source.call(np.subtract, *[self._array(x.to(F32)) for x in inner.args])
                )
            return self._let(self.late, key, f"{self._array(inner)}.astype({source.constant(node.dtype)})")
        args = [self._array(arg) for arg in node.args]
        if out is None or not isinstance(node.op.numpy, np.ufunc):
            return self._let(self.late, key, source.call(node.op.numpy, *args))
        self.late.append(source.call(node.op.numpy, *args, f"out={out}"))
        return out

    def _converted(self, key: tuple[Expr, bool], text: str, name: str) -> str:
        dtype, stored = key[0].dtype, self._stored.get(name)
        if stored is None or stored != dtype:
            text += f".astype({self._source.constant(dtype)}{', copy=False' * (stored is None)})"
        return self._let(self.late, key, text)

    def _is_short(self, node: Expr) -> bool:
        """Whether it is an integer so small that float32 does its arithmetic exactly."""
        stored = self._stored.get(node.name or "")
        return stored is not None and not node.args and stored.kind in "iu" and stored.itemsize <= 2


@functools.lru_cache(maxsize=1 << 14)
def _is_number(node: Expr, numbers: tuple[str, ...]) -> bool:
    """A check, which has more than three arguments, is made each time."""
    if node.name is not None:
        return node.name in numbers
    return len(node.args) <= 3 and all(_is_number(arg, numbers) for arg in node.args)


@functools.cache
@np.errstate(all="ignore")
def _folded(node: Expr) -> Any:
    return node.value if node.op is None else np.asarray(node.op.numpy(*map(_folded, node.args)))[()]


def evaluate(exprs: tuple[Expr, ...], values: Mapping[str, Any]) -> Sequence[Any]:
    return evaluator(exprs)()(*[values[name] for name in e.names(exprs)])


@functools.lru_cache(maxsize=4096)
def evaluator(exprs: tuple[Expr, ...], numbers: tuple[str, ...] = ()) -> Callable[..., Evaluate]:
    """`evaluator(exprs, numbers)(*those numbers)(*the other variables)`, the latter in the order of `names`."""
    source = Source()
    given = {name: source.name() for name in numbers}
    arrays = {name: source.name() for name in e.names(exprs) if name not in numbers}
    lines = Translation(source, given, arrays)
    results = listed(map(lines.result, exprs))
    source.add(*lines.early)
    with source.block(f"def finish({', '.join(arrays.values())})"):
        source.add(*lines.late, f"return {results}")
    source.add("return finish")
    return source.function(given.values())
