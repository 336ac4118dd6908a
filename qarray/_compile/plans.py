"""The traces of a function whose Python may be skipped, one for each signature."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from .. import _devices
from .._array import IN_AN_NDARRAY
from .._base import notices, settings
from .._base.lru import LRU
from .._engine import owners
from .._ir import writing
from .._ir.primitives import Backend
from .._ir.recording import Untraceable
from .._reference import HOST
from .cost import Cost
from .proof import Proof
from .reach import Names, Unproved
from .recorder import Mispredicted
from .signature import Call
from .storing import TO_A_CONSTANT, Unprepared
from .trace import Ready, Trace, owners_of
from .uploads import Uploads

MOST_SIGNATURES, _MOST_PROOFS, _SMALL_BYTES = 64, 16, 1 << 16
TOO_SMALL = "too little work to repay a replay"


class Refusal(BaseException):
    """Why a call has no whole plan. `error` is what its trace raised, which the eager call may too."""

    def __init__(self, cause: str, line: str = "", error: Exception | None = None) -> None:
        self.cause, self.line, self.error = cause, line, error


def _left_to_numpy(trace: Trace) -> NoReturn:
    raise Refusal(TOO_SMALL if trace.cost and trace.cost.is_small else "work that NumPy does as quickly")


class Thrift:
    """Planning takes as long as several eager calls. Past the first few, it is done only for what is likely to recur.

    Every so many calls that found a plan pay for one more. So does a key that keeps coming while there is room for it.
    """

    _FIRST, _PRICE, _STEPS, _WATCHED = 12, 8, 300, 1024

    def __init__(self) -> None:
        self._credit, self._seen = self._FIRST * self._PRICE, collections.Counter[int]()

    def earn(self) -> None:
        self._credit += self._credit < self._FIRST * self._PRICE

    def charge(self, steps: int) -> None:
        """A long trace counts as several."""
        self._credit = max(self._credit - self._PRICE * (steps // self._STEPS), 0)

    def allows(self, key: Hashable, has_room: bool) -> bool:
        if self._credit >= self._PRICE:
            self._credit -= self._PRICE
            return True
        if len(self._seen) > self._WATCHED:
            self._seen.clear()
        self._seen[mark := hash(key)] += 1
        return has_room and self._seen[mark] >= self._PRICE and bool(self._seen.pop(mark, None))


class Plans:
    """`finish` is applied to the function's result, inside the trace.

    An `op` is the name of a function that stands for a single operation: it runs where one would, under that name.
    """

    def __init__(self, function: Callable[..., Any], finish: Callable[[Any], Any] = lambda x: x, op: str = "") -> None:
        self._function, self._finish, self._op = function, finish, op
        self._names = Names()
        self._proofs: LRU[Proof] = LRU(_MOST_PROOFS)
        # For each signature: its trace, what its arguments need first, or why it has none.
        self._traces: LRU[Trace | Unprepared | tuple[str, str]] = LRU(MOST_SIGNATURES)
        self._thrift, self._uploads, self._has_insisted = Thrift(), Uploads(), False

    def run(self, args: Any, kwargs: Any, insists: bool = False) -> Any:
        """Unless it `insists`, it refuses what is too new or too small to be worth planning."""
        result, assignments = writing.consistently(self._replayed, (args, kwargs, insists), {})
        for owner, name, value in assignments:
            object.__setattr__(owner, name, value)
        return result

    def _replayed(self, args: Any, kwargs: Any, insists: bool) -> tuple[Any, list[Any]]:
        trace = None
        try:
            while True:
                trace, call, found = self.prepared(args, kwargs, insists)
                insists = True  # any further round only finishes what this one began
                if written := [call.buffers[i] for i in found[0].program.written]:
                    writing.run_queued()
                if written and (shared := [x for x in owners_of(written) if not x.is_private]):
                    for owner in shared:
                        owners.own(owner)
                    continue
                if call.spans and trace.backend and trace.backend.device.kind == "gpu":
                    self._uploads.put_in(found[1], call, {*found[0].program.written, *found[0].program.kept})
                try:
                    return trace.run(call, *found)
                except Mispredicted as miss:
                    trace.assume(miss.number, miss.outcome)
        finally:
            if trace is not None:
                trace.forget_refusals()

    def prepared(self, args: Any, kwargs: Any, insists: bool) -> tuple[Trace, Call, tuple[Ready, list[Any], list[Any]]]:
        key = None
        try:
            call, proof = self._taken_apart(args, kwargs)
            backend = self._backend(call)
            key = (tuple(call.key), proof, backend, _devices.is_forked(), settings.current())
            if (trace := self._traces.get(key)) is None:
                self._afford(key, insists)
                self._traces.put(key, trace := self._traced(call, proof, backend, insists), 1)
                self._thrift.charge(len(trace.tape))
            elif type(trace) is Trace:
                self._thrift.earn()
                if trace.backend is None or (trace.cost and self._has_insisted):
                    trace.backend = self._placed(call, trace.cost, insists) or _left_to_numpy(trace)
            key = None  # it has its entry, and what follows depends on this call's values
            if isinstance(trace, tuple):
                raise Refusal(*trace)
            if isinstance(trace, Unprepared):
                raise Unprepared(trace.argument, trace.storage)
            if trace.backend is None:
                _left_to_numpy(trace)
            if (found := trace.prepared(call)) is None:
                self._afford((trace, *[x for x in call.numbers if isinstance(x, np.integer)]), insists)
                trace.replay(call)
                found = trace.prepared(call)
            if found is None:
                raise Untraceable("a NaN where the plan depends on a number's value")
            return trace, call, found
        except Unprepared as need:
            if key is not None:
                self._traces.put(key, Unprepared(need.argument, need.storage), 1)
            owners.own(call.arrays[need.argument]._owner, need.storage)
            return self.prepared(args, kwargs, True)
        except MemoryError:
            raise
        except (Untraceable, Exception) as error:
            is_fault = isinstance(error, Exception)
            cause = f"an operation that raised {type(error).__name__}: {error}" if is_fault else str(error)
            if key is not None and not is_fault:
                self._traces.put(key, (cause, self._line(error)), 1)
            raise Refusal(cause, self._line(error), error if isinstance(error, Exception) else None) from None

    def _traced(self, call: Call, proof: Proof, backend: Any, insists: bool) -> Trace:
        """What a function makes for itself is a constant, which it may look at, unless traced values go into that."""
        placed = functools.partial(self._placed, call, insists=insists)
        try:
            return Trace(call, proof, self._finish, backend, placed, self._op, makes=False)
        except Untraceable as refusal:
            if str(refusal) not in (IN_AN_NDARRAY, TO_A_CONSTANT):
                raise
        except ValueError as error:  # NumPy's, when one element of an ndarray is assigned to
            if not isinstance(error.__cause__, Untraceable):
                raise
        return Trace(call, proof, self._finish, backend, placed, self._op, makes=True)

    def _taken_apart(self, args: Any, kwargs: Any) -> tuple[Call, Proof]:
        """The whole call, with what the function captures."""
        try:
            call = Call(self._function, args, kwargs, self._names)
            proof = self._proofs.get(tuple(call.kinds))
            if proof is None or not proof.holds() or call.capture(proof.captured()) != proof.kinds:
                proof = Proof([args, kwargs, self._function], self._names)
                self._names = names = Names(frozenset(proof.names), frozenset(proof.stored))
                call = Call(self._function, args, kwargs, names)
                self._proofs.put(tuple(call.kinds), proof, 1)
                proof.kinds = call.capture(proof.captured())
        except RecursionError:
            raise Unproved("data that holds itself") from None
        call.close()
        return call, proof

    def _backend(self, call: Call) -> Backend:
        """The one to trace for. Small ndarrays may never need a driver to be started."""
        if call.tensors or self._op or settings.get("device") != "auto":
            return self._usual(call)
        return self._usual(call) if sum([x.nbytes for x in call.ndarrays]) > _SMALL_BYTES else HOST

    def _placed(self, call: Call, cost: Cost | None, insists: bool) -> Backend | None:
        """None leaves the work to NumPy."""
        if cost is None or self._op or settings.get("device") != "auto":
            return self._usual(call)
        if insists:
            self._has_insisted = True
            return cost.backend() or self._usual(call)
        return None if cost.is_small else cost.backend()

    def _usual(self, call: Call) -> Backend:
        if not self._op:
            return _devices.for_program({tensor.codes[0].home for tensor in call.tensors})
        size = math.prod(map(max, itertools.zip_longest(*[x.shape[::-1] for x in call.arrays], fillvalue=1)))
        has_float64 = any(x.dtype == np.float64 for x in call.ndarrays)
        return _devices.choose(size, [x.codes for x in call.tensors], "convert the operand to float32" * has_float64)

    def _afford(self, key: Hashable, insists: bool) -> None:
        if not insists and not self._thrift.allows(key, len(self._traces) < MOST_SIGNATURES):
            raise Refusal("shapes or values that keep changing")

    def _line(self, error: BaseException) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if not notices.is_ours(frame)]
        code = getattr(self._function, "__code__", None)
        return lines[-1] if lines else f"{code.co_filename}:{code.co_firstlineno}" if code else ""
