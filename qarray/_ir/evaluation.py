"""Expressions, evaluated by NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import expr as e
from .expr import Expr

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
    np.invert: operator.invert,
    np.where: lambda condition, yes, no: yes if condition else no,
    np.fmax: lambda x, bound: x if x > bound or bound != bound else bound,
    np.fmin: lambda x, bound: x if x < bound or bound != bound else bound,
}

Evaluate = Callable[..., Sequence[Any]]
# The register that gets the result, the function, and what picks its arguments from the registers.
_Instruction = tuple[int, Callable[..., Any], Callable[[list[Any]], Sequence[Any]]]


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
    for node in e.ordered(exprs):
        args = [register[arg] for arg in node.args]
        here = register[node] = variables.index(node.name) if node.name in numbers else len(initial)
        initial.append(node.value)
        if node.name is not None and node.name not in numbers:
            load = functools.partial(_look_up if args else _load, node.dtype)
            late.append((here, load, _picker([variables.index(node.name), *args])))
        elif known.issuperset(args):
            known.add(here)
            early += [(here, _OPERATORS.get(node.op.numpy, node.op.numpy), _picker(args))] if node.op else []
        elif node.op is not None:
            late.append((here, node.op.numpy, _picker(args)))
            passed |= known.intersection(args)
    early += [(i, np.asarray, _picker([i])) for i in passed]  # ufuncs take a 0-d array faster than a number
    results, first, last = _picker([register[expr] for expr in exprs]), len(numbers), len(variables)

    def prepare(*given: Any) -> Evaluate:
        prepared = [*given, *initial[first:]]
        for here, function, pick in early:
            prepared[here] = function(*pick(prepared))

        def finish(*arrays: Any) -> Sequence[Any]:
            registers = prepared.copy()
            registers[first:last] = arrays
            for here, function, pick in late:
                registers[here] = function(*pick(registers))
            return results(registers)

        return finish

    return prepare


def _picker(registers: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*registers if len(registers) > 1 else [slice(registers[0], registers[0] + 1)])


def _load(dtype: e.DType, array: Any) -> Any:
    return array.astype(dtype, copy=False)


def _look_up(dtype: e.DType, table: Any, positions: Any) -> Any:
    return table.look_up(positions).astype(dtype, copy=False)
