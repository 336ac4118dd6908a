"""Expressions, evaluated by NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import expr as e
from .expr import F64, DType, Expr
from .primitives import Fold

# The same as the ufuncs, and ten times as fast on single numbers.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.less: operator.lt,
    np.equal: operator.eq,
    np.where: lambda condition, yes, no: yes if condition else no,
    np.fmax: lambda x, bound: x if x > bound or bound != bound else bound,
    np.fmin: lambda x, bound: x if x < bound or bound != bound else bound,
}

Evaluate = Callable[..., Sequence[Any]]


@functools.lru_cache(maxsize=4096)
def evaluator(exprs: tuple[Expr, ...], numbers: tuple[str, ...] = ()) -> Callable[..., Evaluate]:
    """`evaluator(exprs, numbers)(*those numbers)(*the other variables)`, the latter in the order of `names`.

    The numbers have their variables' types, and what depends on them alone is done in the first call. The others are
    arrays, or views for tables. It is straight-line code: on a hundred elements, walking the tree would cost more
    than the arithmetic.
    """
    parameter = {name: f"x{i}" for i, name in enumerate(e.names(exprs))}
    label = {node: f"v{i}" for i, node in enumerate(e.ordered(exprs))}
    scope: dict[str, Any] = {"asarray": np.asarray}
    early: dict[Expr, str] = {}
    passed: dict[str, str] = {}
    late = []
    for node, v in label.items():
        args = ", ".join(label[arg] for arg in node.args)
        if node.name in numbers:
            early[node] = f"{v} = {parameter[node.name]}"
        elif node.name is not None:
            scope[f"{v}_type"], source = node.dtype, parameter[node.name]
            source += f".look_up({args})" if node.args else ""
            late.append(f"{v} = {source}.astype({v}_type, copy=False)")
        elif node.op is None:
            scope[f"{v}_value"], early[node] = node.value, f"{v} = {v}_value"
        elif all(arg in early for arg in node.args):
            scope[f"{v}_op"], early[node] = _OPERATORS.get(node.op.numpy, node.op.numpy), f"{v} = {v}_op({args})"
        else:
            scope[f"{v}_op"] = node.op.numpy
            late.append(f"{v} = {v}_op({args})")
            # Ufuncs take a 0-d array faster than a number.
            passed |= {label[arg]: f"{label[arg]} = asarray({label[arg]})" for arg in node.args if arg in early}
    lines = [
        f"def prepare({', '.join(parameter[name] for name in numbers)}):",
        *(f" {line}" for line in (*early.values(), *passed.values())),
        f" def evaluate({', '.join(x for name, x in parameter.items() if name not in numbers)}):",
        *(f"  {line}" for line in late),
        f"  return {''.join(f'{label[expr]}, ' for expr in exprs)}",
        " return evaluate",
    ]
    exec("\n".join(lines), scope)
    return scope["prepare"]


def total_type(fold: Fold) -> DType:
    """Floats are summed in float64, so that their order hardly shows."""
    return F64 if fold.op is e.add and fold.expr.dtype.kind == "f" else fold.expr.dtype
