"""Fuses the expressions on ndarrays in a function whose Python must run.

Each is treated as a function of its own: it is replayed where that is proved right, and repays. Otherwise the user's
code evaluates it; see `rewriting.py`. What is tried when depends on counts alone, so a program's results repeat.
"""

from __future__ import annotations

import contextvars
import itertools
import time
import types
from collections.abc import Callable
from typing import Any

from .. import _devices
from .._array import QArray
from .._base import notices, settings
from .._ir import recording
from .._ir.primitives import Backend
from .._reference import HOST
from .cost import Cost
from .explanation import Split
from .plans import TOO_SMALL, Plans, Refusal
from .reach import Unproved
from .rewriting import rewritten
from .signature import Call

# Smaller arrays are not worth a trace, even if they broadcast. An expression is NumPy's for so much work at first.
_LEAST_BYTES, _WORK_FIRST = 2048, 1 << 28
# The work that NumPy does while a kernel is compiled, and about how many steps make a kernel.
_KERNEL_WORK, _KERNEL_STEPS = 1 << 31, 8
_MOST_DEPTH, _MOST_CALLEES = 4, 8
# How many answers are True and False in turn: the first two, the fourth, the eighth and so on are True.
_RUNS = (2, *itertools.chain.from_iterable((2**i - 1, 1) for i in range(1, 62)))
# While `explain` runs, its splits. No expression then waits to recur.
explaining: contextvars.ContextVar[list[Split] | None] = contextvars.ContextVar("explaining", default=None)


def _ever_rarer() -> Callable[[], bool]:
    """Asking it runs no Python."""
    return itertools.chain.from_iterable(map(itertools.repeat, itertools.cycle((True, False)), _RUNS)).__next__


class Budget:
    """After the first few kernels, compiling may take only as long as NumPy has spent on what waits to be fused."""

    def __init__(self) -> None:
        self._work = 3 * _KERNEL_WORK

    def earn(self, cost: Cost) -> None:
        self._work += cost.work

    def buys(self, cost: Cost) -> bool:
        if has_some := self._work > 0:
            self._work -= _KERNEL_WORK * min(1 + cost.steps // _KERNEL_STEPS, 8)  # a long loop repeats its kernels
        return has_some


class Function:
    """The rewritten form of a function's code. It is used ever more rarely, unless one of its expressions repays."""

    def __init__(self, code: types.CodeType, scope: dict[str, Any], caller: Expression | None = None) -> None:
        self.scope, self.caller = scope, caller
        self.depth: int = caller.function.depth + 1 if caller else 0
        self.budget: Budget = caller.function.budget if caller else Budget()
        self._original, self._expressions = code, list[Expression]()
        self._is_due, self._has_slept, self._code = _ever_rarer(), False, None
        if found := rewritten(code, code.co_filename):
            for source in found.sources:
                outer = None if source.outer is None else self._expressions[source.outer]
                self._expressions.append(Expression(types.FunctionType(source.code, scope), self, outer))
            self._code = found.with_expressions(self._expressions)

    def instead_of(self, given: Any) -> Any:
        """What to call for a function that has this code, or for a method of one."""
        function = given.__func__ if type(given) is types.MethodType else given
        if not self._is_due() or self._code is None or function.__code__ is not self._original:
            self._has_slept = True
            return given
        if self._has_slept:
            self._has_slept = False
            for expression in self._expressions:
                expression.restart()
        made = types.FunctionType(self._code, self.scope, None, function.__defaults__, function.__closure__)
        made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
        return made if function is given else types.MethodType(made, given.__self__)

    def wake(self) -> None:
        self._is_due, self._has_slept = _ever_rarer(), True

    def repaid(self) -> None:
        self._is_due = _ever_rarer()
        if self.caller:
            self.caller.keep_awake()


def function_in(x: Any) -> types.FunctionType | None:
    x = x.__func__ if type(x) is types.MethodType else x
    return x if type(x) is types.FunctionType else None


class Expression:
    """It `is_due` to be tried, and if it is outermost it `is_awake` for that or for the expressions inside it."""

    def __init__(self, body: Callable[..., Any], function: Function, outer: Expression | None) -> None:
        self.function, self._outer, self._body, self._plans = function, outer, body, _Plans(body, function.budget)
        self._line = f"{body.__code__.co_filename}:{body.__code__.co_firstlineno}"
        self._callees: dict[types.CodeType, Function] = {}
        self.is_due, self.is_awake = _ever_rarer(), _ever_rarer()

    def restart(self) -> None:
        self.is_due, self.is_awake = _ever_rarer(), _ever_rarer()
        for callee in list(self._callees.values()):
            callee.wake()

    def keep_awake(self) -> None:
        if self._outer:
            return self._outer.keep_awake()
        self.is_awake = _ever_rarer()
        return self.function.repaid()

    def entered(self, callee: Any) -> Any:
        """A function of the same module is rewritten too."""
        found = function_in(callee)
        if found is None or found.__globals__ is not self.function.scope or self.function.depth == _MOST_DEPTH:
            return callee
        if (code := found.__code__) not in self._callees and len(self._callees) < _MOST_CALLEES:
            self._callees[code] = Function(code, found.__globals__, self)
        return self._callees[code].instead_of(callee) if code in self._callees else callee

    def fused(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any] | None:
        """Its value in a tuple, or None. It has then had no effect."""
        try:
            values = read()
        except NameError:  # which the user's code raises in its own time, if at all
            return None
        if notices.are_errors_watched() or any([issubclass(type(x), QArray) for x in values]):
            return None
        token, began = recording.recorder.set(None), time.perf_counter()
        self._plans.is_waiting = False
        try:
            found = self._plans.run(values, {})
            is_replayed = True
        except (Refusal, Unproved):
            if not self._plans.is_waiting:
                return None
            is_replayed = False
        finally:
            recording.recorder.reset(token)
        self.is_due = _ever_rarer()
        self.keep_awake()
        if not is_replayed:  # the expressions inside it need not be tried meanwhile
            return (self._body(*values),)
        if (splits := explaining.get()) is not None:
            splits.append(Split(self._line, "the end of an expression on ndarrays", time.perf_counter() - began))
        return (found,)


class _Plans(Plans):
    """It `is_waiting` if it has just refused what would repay, had that recurred enough."""

    def __init__(self, body: Callable[..., Any], budget: Budget) -> None:
        super().__init__(body)
        self.is_waiting, self._budget, self._work, self._is_bought = False, budget, 0, False

    def _backend(self, call: Call) -> Backend:
        if call.tensors or not any([x.nbytes >= _LEAST_BYTES for x in call.ndarrays]):
            raise Refusal(TOO_SMALL)
        return HOST

    def _placed(self, call: Call, cost: Cost | None, insists: bool) -> Backend | None:
        """One step, or a large product, is no quicker here than in NumPy, and a GPU's bus costs more than it saves."""
        if (device := settings.get("device")).startswith(("gpu", "numpy")):
            return None
        if cost is None or cost.is_small or cost.steps < 2 or cost.products > cost.work:
            return None
        self._work += cost.work
        self._budget.earn(cost)
        self._is_bought = self._is_bought or (self._work >= _WORK_FIRST and self._budget.buys(cost))
        self.is_waiting = not self._is_bought and explaining.get() is None
        return None if self.is_waiting else _devices.best_cpu() if device == "auto" else _devices.named(device)
