"""Expressions, evaluated by NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base import expr as e
from .._base.backend import Fold
from .._base.expr import F64, DType, Expr

# The same as the ufuncs, and ten times as fast on single numbers.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.less: operator.lt,
    np.equal: operator.eq,
}


@functools.lru_cache(maxsize=4096)
def evaluator(exprs: tuple[Expr, ...]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function of the variables in the order of `names`: arrays, or views for those that are tables."""
    names, nodes = e.names(exprs), e.ordered(exprs)
    label = {node: f"v{i}" for i, node in enumerate(nodes)}
    scope: dict[str, Any] = {}
    lines = ["def evaluate(given):"]
    for node, v in label.items():
        args = ", ".join(label[arg] for arg in node.args)
        if node.name is not None:
            scope[f"{v}_type"], source = node.dtype, f"given[{names.index(node.name)}]"
            lines.append(f"    {v} = {source}" + (f".look_up({args})" if node.op is e.LOOKUP else ""))
            lines.append(f"    if {v}.dtype is not {v}_type: {v} = {v}.astype({v}_type)")
        elif node.op is not None:
            scope[f"{v}_op"] = _OPERATORS.get(node.op.numpy, node.op.numpy)
            lines.append(f"    {v} = {v}_op({args})")
        else:
            scope[v] = node.value
    # As straight-line code: on a hundred elements, walking the tree would cost more than the arithmetic.
    exec("\n".join([*lines, f"    return [{', '.join(label[expr] for expr in exprs)}]"]), scope)
    return scope["evaluate"]


def total_type(fold: Fold) -> DType:
    """Floats are summed in float64, so that their order hardly shows."""
    return F64 if fold.op is e.add and fold.expr.dtype.kind == "f" else fold.expr.dtype
