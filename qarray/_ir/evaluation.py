"""Expressions, evaluated by NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import expr as e
from .expr import Expr
from .plan import picker

# The same as the ufuncs, and ten times as fast on single numbers.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.absolute: operator.abs,
    np.less: operator.lt,
    np.equal: operator.eq,
    np.bitwise_or: operator.or_,
    np.where: lambda condition, yes, no: yes if condition else no,
    np.fmax: lambda x, bound: x if x > bound or bound != bound else bound,
    np.fmin: lambda x, bound: x if x < bound or bound != bound else bound,
}

Evaluate = Callable[..., Sequence[Any]]
# The register that gets the result, the function, and the registers of its one to three arguments.
# With -1, the function takes all the registers.
_Instruction = tuple[int, Callable[..., Any], int, int | None, int | None]


def evaluate(exprs: tuple[Expr, ...], values: Mapping[str, Any]) -> Sequence[Any]:
    return evaluator(exprs)()(*[values[name] for name in e.names(exprs)])


@functools.lru_cache(maxsize=4096)
def evaluator(exprs: tuple[Expr, ...], numbers: tuple[str, ...] = ()) -> Callable[..., Evaluate]:
    """`evaluator(exprs, numbers)(*those numbers)(*the other variables)`, the latter in the order of `names`.

    The numbers have their variables' types, and what depends on them alone is done in the first call. The others are
    arrays, or views for tables. The registers are the numbers, the other variables, and then one for each node.
    """
    variables = [*numbers, *(name for name in e.names(exprs) if name not in numbers)]
    initial: list[Any] = [None] * len(variables)
    register: dict[Expr, int] = {}
    known: set[int] = set(range(len(numbers)))
    early: list[_Instruction] = []
    late: list[_Instruction] = []
    passed: set[int] = set()
    many: dict[int, list[int]] = {}
    for node in e.ordered(exprs):
        args = [register[arg] for arg in node.args]
        here = register[node] = variables.index(node.name) if node.name in numbers else len(initial)
        initial.append(node.value)
        if node.name is not None and node.name not in numbers:
            load = functools.partial(_look_up, node.dtype) if args else _cast(node.dtype)
            late.append(_instruction(here, load, variables.index(node.name), *args))
        elif len(args) > 3 and node.op is not None:  # a check, which is made each time
            late.append(_instruction(here, node.op.numpy, -1))
            many[here] = args
            passed |= known.intersection(args)
        elif known.issuperset(args):
            known.add(here)
            early += [_instruction(here, _on_numbers(node), *args)] if node.op else []
        elif node.op in e.CASTS.values() and (source := node.args[0]).name and not source.args:
            late.append(_instruction(here, _cast(node.dtype), variables.index(source.name)))  # in one conversion
        elif node.op is not None:
            late.append(_instruction(here, node.op.numpy, *args))
            passed |= known.intersection(args)
    early += [_instruction(i, np.asarray, i) for i in passed]  # ufuncs take a 0-d array faster than a number
    read = {*(i for instruction in late for i in instruction[2:]), *(register[expr] for expr in exprs)}
    read.update(*many.values())
    late = [_spread(x, many[x[0]]) if x[0] in many else x for x in late if x[0] in read]
    results, first, last = picker([register[expr] for expr in exprs]), len(numbers), len(variables)

    def prepare(*given: Any) -> Evaluate:
        prepared = _run(early, [*given, *initial[first:]])

        def finish(*arrays: Any) -> Sequence[Any]:
            registers = prepared.copy()
            registers[first:last] = arrays
            return results(_run(late, registers))

        return finish

    return prepare


def _run(instructions: list[_Instruction], registers: list[Any]) -> list[Any]:
    for here, function, a, b, c in instructions:
        if b is None:
            registers[here] = function(registers[a] if a >= 0 else registers)
        elif c is None:
            registers[here] = function(registers[a], registers[b])
        else:
            registers[here] = function(registers[a], registers[b], registers[c])
    return registers


def _instruction(here: int, function: Any, a: int, b: int | None = None, c: int | None = None) -> _Instruction:
    return here, function, a, b, c


def _spread(instruction: _Instruction, args: list[int]) -> _Instruction:
    function, pick = instruction[1], picker(args)
    return _instruction(instruction[0], lambda registers: function(*pick(registers)), -1)


def _on_numbers(node: Expr) -> Callable[..., Any]:
    assert node.op is not None
    if node.op is e.nearest:
        return lambda x: np.int32(round(float(x)) if abs(x) < 2**31 else 0)
    if node.op is e.CASTS[e.F32]:
        return np.float32
    return _OPERATORS.get(node.op.numpy, node.op.numpy)


def _cast(dtype: e.DType) -> Callable[[Any], Any]:
    return operator.methodcaller("astype", dtype, copy=False)


def _look_up(dtype: e.DType, table: Any, positions: Any) -> Any:
    return table.look_up(positions).astype(dtype, copy=False)
