"""An output stage whose integers the user gives."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._base import checks
from ..._base.checks import Array
from ..._formats.format import INTEGER_RULES
from ..._ir import fixedpoint
from ..._ir.expr import F32, I32, I64, Expr
from ..._ir.fixedpoint import INT32_MAX, INT32_MIN
from .method import Method, Runtime, Side, half_away, require, total


class Multiplier:
    """As ``rounding``, scales sums by ``multiplier / 2**31 / 2**shift``, whatever the grids' scales are.

    Parameters
    ----------
    multiplier, shift
        Integers, or arrays with one for each output channel. A positive shift goes right. `quantize_multiplier` finds
        them for a ratio.
    rule
        ``"gemmlowp"``, which rounds twice, or ``"single"``.

    Examples
    --------
    >>> quarter = qa.lowp.Multiplier(*qa.lowp.quantize_multiplier(0.25))
    >>> qa.matmul(qa.quantize([[4, 8]]), qa.quantize([[1], [2]]), qtype=qa.QType("int8", 1), rounding=quarter).codes
    array([[5]], dtype=int8)
    """

    __module__ = "qarray.lowp"
    __slots__ = ("_multiplier", "_rule", "_shift")

    def __init__(self, multiplier: ArrayLike, shift: ArrayLike = 0, rule: str = "gemmlowp") -> None:
        self._rule = checks.one_of("rule", rule, INTEGER_RULES)
        given = {
            "multiplier": checks.integer_array("multiplier", multiplier, INT32_MIN, INT32_MAX, "the output stage"),
            "shift": checks.integer_array("shift", shift, -31, 31, "the output stage"),
        }
        shape = checks.broadcast(**{name: x.shape for name, x in given.items()})
        if len(shape) > 1:
            raise ValueError(f"multiplier and shift must be numbers, or have one for each channel; got shape {shape}")
        self._multiplier, self._shift = (np.broadcast_to(x.astype(I32), shape) for x in given.values())

    @property
    def multiplier(self) -> Any:
        return self._multiplier[()]

    @property
    def shift(self) -> Any:
        """A positive one goes right."""
        return self._shift[()]

    @property
    def rule(self) -> str:
        return self._rule

    def __repr__(self) -> str:
        return f"Multiplier({self._multiplier.tolist()}, {self._shift.tolist()}, {self._rule!r})"

    def _key(self) -> tuple[Any, ...]:
        return self._rule, self._shift.shape, self._multiplier.tobytes(), self._shift.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Multiplier) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return Multiplier, (self._multiplier.tolist(), self._shift.tolist(), self._rule)


@functools.lru_cache(maxsize=256)
def runtime_of(given: Multiplier) -> Runtime:
    def prepare(*arguments: Any) -> tuple[Array, Array]:
        shape = [x for x in arguments if isinstance(x, Side)][-1].channels
        count = int(np.prod(shape))
        require(given._shift.size in (1, count), f"one number, or {count}: one for each channel")
        shape = () if given._shift.size == 1 else shape
        return given._multiplier.reshape(shape), given._shift.reshape(shape)

    def scaled(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        return (fixedpoint.multiply if x.dtype == I32 else fixedpoint.multiply_wide)(x, multiplier, shift, given.rule)

    formulas: dict[str, Any] = dict.fromkeys(("requantize", "conv2d", "conv_transpose2d", "linear", "matmul"), scaled)
    formulas["multiply"] = lambda a, b, *rest: scaled(a.to(I64) * b.to(I64), *rest)
    formulas["mean"] = lambda x, fold, *rest: scaled(total(x, fold), *rest)
    methods = {op: [Method("", given.rule, prepare, formula, "multiplier shift")] for op, formula in formulas.items()}
    return Runtime("Multiplier(...)", methods, lambda limit, out: half_away(limit.astype(F32) / out.scale))
