"""Fuses the expressions on ndarrays in a function whose Python must run.

Each is treated as a function of its own: it is replayed where that is proved right, and repays. While it waits for
a kernel that function is called, and otherwise the user's code evaluates it; see `rewriting.py`. What is tried when
depends on counts alone, so a program's results repeat.
"""

from __future__ import annotations

import contextvars
import itertools
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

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
_MOST_CALLEES, _LONGEST_KEY = 256, 4096
# How many answers are True and False in turn: the first two, the fourth, the eighth and so on are True.
_RUNS = (2, *itertools.chain.from_iterable((2**i - 1, 1) for i in range(1, 62)))
# While `explain` runs, its splits. No expression then waits to recur.
explaining: contextvars.ContextVar[list[Split] | None] = contextvars.ContextVar("explaining", default=None)


def ever_rarer() -> Callable[[], bool]:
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
    """The rewritten form of a function's code. It is used ever more rarely, unless one of its expressions repays.

    The functions that it calls, however deep, are shared through the `root`, which is the compiled one.
    """

    def __init__(self, code: types.CodeType, scope: dict[str, Any], root: Function | None = None) -> None:
        self._scope, self._original, self._root = scope, code, root or self
        self._callees = {code: self} if root is None else {}
        self.budget: Budget = root.budget if root else Budget()
        self._is_due, self._has_slept, self.has_repaid = ever_rarer(), False, False
        self._code, self._expressions, self._largest = None, list[Expression](), 0
        if found := rewritten(code, code.co_filename):
            for source in found.sources:
                outer = None if source.outer is None else self._expressions[source.outer]
                self._expressions.append(Expression(types.FunctionType(source.code, scope), self, outer))
            self._code = found.with_switches([x.switch for x in self._expressions])

    def instead_of(self, given: Any) -> Any:
        """What to call for a function that has this code, or for a method of one."""
        function = given.__func__ if type(given) is types.MethodType else given
        if not self._is_due() or self._code is None or function.__code__ is not self._original:
            self._has_slept = True
            return given
        if self._has_slept:
            self._has_slept = False
            for expression in self._expressions:
                expression.switch.restart()
        made = types.FunctionType(self._code, self._scope, None, function.__defaults__, function.__closure__)
        made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
        return made if function is given else types.MethodType(made, given.__self__)

    def callee(self, given: Any) -> Function | None:
        """For a function of the same module."""
        found, known = function_in(given), self._root._callees
        if found is None or found.__globals__ is not self._scope:
            return None
        if found.__code__ not in known and len(known) < _MOST_CALLEES:
            known[found.__code__] = Function(found.__code__, self._scope, self._root)
        return known.get(found.__code__)

    def wake_for(self, args: tuple[Any, ...]) -> None:
        """Of the root. An ndarray over twice as large as any before gives every function a new turn."""
        for x in args:
            if type(x) is np.ndarray and x.size > 2 * self._largest:
                self._largest = x.size
                for function in list(self._callees.values()):
                    function._is_due, function._has_slept = ever_rarer(), True

    def repaid(self) -> None:
        self._is_due, self.has_repaid = ever_rarer(), True


def function_in(x: Any) -> types.FunctionType | None:
    x = x.__func__ if type(x) is types.MethodType else x
    return x if type(x) is types.FunctionType else None


class Switch:
    """An expression as the rewritten code has it. Python collects no cycle that passes through code, so it is weak.

    It `is_due` to be tried, and if it is outermost it `is_awake` for that or for the expressions inside it.
    """

    def __init__(self, expression: Expression) -> None:
        self._expression = weakref.ref(expression)
        self.restart()

    def restart(self) -> None:
        self.is_due, self.is_awake = ever_rarer(), ever_rarer()

    def entered(self, callee: Any) -> Any:
        return expression.entered(callee) if (expression := self._expression()) else callee

    def fused(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any] | None:
        return expression.fused(read) if (expression := self._expression()) else None


class Expression:
    def __init__(self, body: Callable[..., Any], function: Function, outer: Expression | None) -> None:
        self._function, self._outer, self._body, self._plans = function, outer, body, _Plans(body, function.budget)
        self._line, self.switch = f"{body.__code__.co_filename}:{body.__code__.co_firstlineno}", Switch(self)

    def _keep_awake(self) -> None:
        if self._outer:
            return self._outer._keep_awake()
        self.switch.is_awake = ever_rarer()
        return self._function.repaid()

    def entered(self, callee: Any) -> Any:
        if (function := self._function.callee(callee)) is None:
            return callee
        if function.has_repaid:
            self._keep_awake()
        return function.instead_of(callee)

    def fused(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any] | None:
        """Its value in a tuple, or None. It has then had no effect."""
        try:
            values = read()
        except NameError:  # which the user's code raises in its own time, if at all
            return None
        if notices.are_errors_watched() or any(map(_is_unfit, values)):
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
        self.switch.is_due = ever_rarer()
        self._keep_awake()
        if not is_replayed:  # the expressions inside it need not be tried meanwhile
            return (self._body(*values),)
        if (splits := explaining.get()) is not None:
            splits.append(Split(self._line, "the end of an expression on ndarrays", time.perf_counter() - began))
        return (found,)


def _is_unfit(x: Any) -> bool:
    """QArrays are the queue's. A plan for a function that one call has made would keep that call's arrays alive."""
    return issubclass(type(x), QArray) or (type(x) is types.FunctionType and "<locals>" in x.__qualname__)


class _Plans(Plans):
    """It `is_waiting` if it has just refused what would repay, had that recurred enough."""

    def __init__(self, body: Callable[..., Any], budget: Budget) -> None:
        super().__init__(body)
        self.is_waiting, self._budget, self._work, self._is_bought = False, budget, 0, False

    def _backend(self, call: Call) -> Backend:
        if call.tensors or len(call.key) > _LONGEST_KEY or not any([x.nbytes >= _LEAST_BYTES for x in call.ndarrays]):
            raise Refusal(TOO_SMALL)
        return HOST

    def _placed(self, call: Call, cost: Cost | None, insists: bool) -> Backend | None:
        """One step, or a large product, is no quicker here than in NumPy, and a GPU's bus costs more than it saves."""
        if (device := settings.get("device")).startswith(("gpu", "numpy")):
            return None
        if cost is None or cost.is_small or cost.steps < 2 or cost.is_for_blas:
            return None
        self._work += cost.work
        self._budget.earn(cost)
        self._is_bought = self._is_bought or (self._work >= _WORK_FIRST and self._budget.buys(cost))
        self.is_waiting = not self._is_bought and explaining.get() is None
        return None if self.is_waiting else _devices.best_cpu() if device == "auto" else _devices.named(device)
