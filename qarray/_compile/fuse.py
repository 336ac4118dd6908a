"""`fuse`: lists the elementwise calls that a function makes, and runs that list as one plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._array import QArray, is_number
from .._base import checks
from .._base.checks import Array
from .._formats.format import OVERFLOWS, float_rule
from .._formats.qtype import QTypeLike, as_qtype
from .._ir import recording
from .._ir.expr import BOOL
from .._ir.operations import UFUNCS
from .._ops.elementwise import evaluate, gives_truth
from .._ops.ndarrays import ON_TRUTH
from .plans import Plans, Refusal
from .queue import Queue
from .reach import Unproved
from .recorder import TYPES
from .steps import Elementwise, Step, function_of


def fuse(
    function: Callable[..., Any] | None = None,
    *,
    qtype: QTypeLike | None = None,
    rounding: str = "acl",
    overflow: str = "saturate",
) -> Any:
    """Decorates a function of elementwise NumPy operations so that it runs as one kernel, and rounds at most once.

    Scales and numbers are arguments of the kernel, and new shapes compile nothing. Called without a QArray, and with no
    ``qtype``, the function simply runs. For other operations, use `compile`.

    Parameters
    ----------
    function
        It may use elementwise ufuncs, ``np.where``, ``np.clip`` and the activations of `qarray.nn`.
    qtype
        The type to round the result to. Without one, it has the type that the function would give.
    rounding, overflow
        As for `add`.

    Examples
    --------
    >>> blend = qa.fuse(lambda a, b: 0.75 * a + 0.25 * b, qtype=qa.QType("int8", 0.5))
    >>> blend(qa.quantize([2, 4]), qa.quantize([4, 0]))
    QArray([2.5, 3. ], storage='int8', scale=0.5, offset=0)
    """
    qtype = None if qtype is None else as_qtype(qtype)
    float_rule(rounding)
    checks.one_of("overflow", overflow, OVERFLOWS)
    if function is None:
        return functools.partial(fuse, qtype=qtype, rounding=rounding, overflow=overflow)
    if not callable(function):
        raise TypeError(f"fuse decorates a function, and takes qtype by keyword; got {function!r}")
    name, kinds = getattr(function, "__name__", "fused"), (QArray,) if qtype is None else (QArray, np.ndarray)

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if any(type(x) is _Traced for x in given) or not any(isinstance(x, kinds) for x in given):
            return function(*args, **kwargs)
        tape = _Tape(outer := recording.recorder.get())
        try:
            recording.recorder.set(tape)
            result = function(*map(tape.stand_in, args), **{key: tape.stand_in(x) for key, x in kwargs.items()})
        finally:
            recording.recorder.set(outer)
        for part in (parts := result if type(result) is tuple else (result,)):
            if type(part) is not _Traced:
                raise TypeError(f"{name} must return what it computes from its arrays; got {type(part).__name__}")
        places = tuple(tape.rounded(part, qtype, rounding, overflow) for part in parts)
        found = _run(name, tuple(tape.steps), places, tape.operands)
        return found if parts is result else found[0]

    return fused


def _run(name: str, steps: tuple[Step, ...], places: tuple[int, ...], operands: list[Any]) -> tuple[Any, ...]:
    if type(outer := recording.recorder.get()) is Queue:
        outer.flush(name)
        return outer.aside(_run, name, steps, places, operands)
    if outer is not None:
        return function_of(steps, places)(*operands)
    try:
        return _plans(name, steps, places).run(operands, {}, True)
    except Refusal as refusal:
        raise refusal.error or TypeError(f"fuse cannot trace {refusal.cause}") from None
    except Unproved as unproved:
        raise TypeError(f"fuse cannot trace {unproved}") from None


@functools.lru_cache(maxsize=256)
def _plans(name: str, steps: tuple[Step, ...], places: tuple[int, ...]) -> Plans:
    return Plans(function_of(steps, places), op=name)


class _Tape:
    """`outer` records the compiled function, if any, in which the fused one is called."""

    def __init__(self, outer: Any) -> None:
        self.steps: list[Step] = []
        self.operands: list[Any] = []
        self._outer = outer

    def stand_in(self, x: Any) -> Any:
        return _Traced(self, self._place(x), x.dtype == bool) if isinstance(x, (QArray, np.ndarray)) else x

    def _place(self, x: Any) -> Any:
        if type(x) is _Traced:
            return x.place
        if x is None:
            return (None,)
        if type(x) in (int, np.longdouble):
            x = float(x)
        self.operands.append(x if isinstance(x, (QArray, recording.StandIn)) or is_number(x) else self._readable(x))
        return -len(self.operands)

    def _readable(self, given: Any) -> Array:
        """As a plan can read it. It is copied if it is unaligned, of a rare type, or overlaps one of another type."""
        x = checks.real_array("a fused function's operand", given)
        if (dtype := x.dtype.newbyteorder("=")) not in TYPES:
            dtype = np.dtype(np.int64 if dtype == np.uint32 else np.float64)
        others = [y for y in self.operands if type(y) is np.ndarray and y.dtype != x.dtype]
        return x.astype(dtype, copy=not x.flags.aligned or any([np.may_share_memory(x, y) for y in others]))

    def add(self, function: Any, args: Sequence[Any], options: Mapping[str, Any], name: str) -> _Traced:
        for key in (key for key, value in options.items() if value is not None):
            _refuse(f"{name} with {key}=" + (", or an argument changed in place" if key == "out" else ""))
        is_exact_power = function is np.power and type(args[1]) in (int, float) and args[1] in (2, 0.5, 1, -1)
        places = (self._place(args[0]), (args[1],)) if is_exact_power else tuple(map(self._place, args))
        self.steps.append((function, places))
        return _Traced(self, len(self.steps) - 1, _gives_truth(function, args))

    def rounded(self, x: _Traced, qtype: Any, rounding: str, overflow: str) -> int:
        """The place of a result. An operand that is returned is copied."""
        if x.dtype == bool or (qtype is None and x.place >= 0):
            return x.place
        self.steps.append((Elementwise(UFUNCS[np.positive], ("x",), qtype, rounding, overflow), (x.place,)))
        return len(self.steps) - 1

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For one of qarray's own functions. With nothing traced among its arguments, it runs by itself."""
        if function is evaluate and any(type(x) is _Traced for x in args[1].values()):
            given = dict(zip(("qtype", "out", "rounding", "overflow"), args[2:])) | dict(kwargs)
            usual = {"rounding": "acl" if len(args) > 4 else "half_even", "overflow": "saturate"}
            options = {key: x for key, x in given.items() if not (type(x) is str and x == usual.get(key))}
            return self.add(Elementwise(args[0], tuple(args[1])), list(args[1].values()), options, args[0].name)
        if any(type(x) is _Traced for x in (*args, *kwargs.values())):
            _refuse(function.__name__)
        token = recording.recorder.set(self._outer)
        try:
            return function(*args, **kwargs)
        finally:
            recording.recorder.reset(token)


def _gives_truth(function: Any, args: Sequence[Any]) -> bool:
    if function in ON_TRUTH or function is np.where:
        return all(type(x) is bool or getattr(x, "dtype", None) == BOOL for x in args[function is np.where :])
    return function in UFUNCS and gives_truth(UFUNCS[function], len(args))


def _refusal(what: str) -> Callable[..., Any]:
    return lambda *_, **__: _refuse(what)


class _Traced(NDArrayOperatorsMixin):
    """Stands for an array inside a fused function."""

    __slots__ = ("dtype", "place", "tape")

    def __init__(self, tape: _Tape, place: int, is_truth: bool) -> None:
        self.tape, self.place, self.dtype = tape, place, np.dtype(bool if is_truth else np.float32)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or not (ufunc in UFUNCS or (ufunc in ON_TRUTH and _gives_truth(ufunc, inputs))):
            _refuse(f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}"))
        (out,) = kwargs.pop("out", (None,))
        if type(out) is not _Traced or out.place < 0:
            return self.tape.add(ufunc, inputs, {"out": out, **kwargs}, ufunc.__name__)
        # `y += 1` on an intermediate value: what was computed from it so far keeps the old one.
        new = self.tape.add(ufunc, inputs, kwargs, ufunc.__name__)
        out.place = (new if new.dtype == out.dtype else np.where(new, np.float32(1), np.float32(0))).place  # type: ignore[union-attr]
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self.tape.add(np.where, args, kwargs, "where")
        if function is np.clip:
            return _Traced.clip(*args, **{key.removeprefix("a_"): value for key, value in kwargs.items()})
        _refuse(f"np.{function.__name__}")

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> _Traced:
        tape = next(x.tape for x in (self, min, max) if type(x) is _Traced)
        return tape.add(np.clip, (self, min, max), {"out": out, **kwargs}, "clip")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the attribute .{name}")

    __getitem__, __setitem__, __len__ = _refusal("indexing"), _refusal("assignment by index"), _refusal("len()")
    __bool__ = _refusal("bool(), as in an `if` on values (use np.where)")
    __float__ = _refusal("float(), as in the math module (use NumPy's function)")
    __array__ = _refusal("np.asarray")


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"fuse cannot trace {what}: it takes only elementwise operations; do that outside the function")
