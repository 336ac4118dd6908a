"""`fuse`: traces a function of elementwise operations, so that it runs as one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._array import QArray, is_number
from .._base import checks
from .._formats.format import OVERFLOWS, float_rule
from .._formats.qtype import as_qtype
from .._ir import operations
from .._ir.expr import BOOL, F32
from .._ir.operations import UFUNCS, Operation
from .evaluation import Tape, evaluate, gives_truth, single

# A kernel's arguments must fit in a few kilobytes.
MOST_ARRAYS, MOST_STEPS = 16, 256

ON_TRUTH = {
    np.bitwise_and: np.logical_and,
    np.bitwise_or: np.logical_or,
    np.bitwise_xor: np.logical_xor,
    np.invert: np.logical_not,
    np.maximum: np.logical_or,
    np.minimum: np.logical_and,
    np.add: np.logical_or,
    np.multiply: np.logical_and,
}


def fuse(
    function: Callable[..., Any] | None = None, *, qtype: Any = None, rounding: str = "acl", overflow: str = "saturate"
) -> Any:
    """Decorates a function of elementwise NumPy operations so that it runs as one kernel and rounds once.

    Its result follows the rules for a single operation, with ``qtype``, ``rounding`` and ``overflow`` as in ``add``.
    Shapes, scales and numbers are arguments of the kernel, so new ones compile nothing. Called without a QArray,
    and with no ``qtype``, the function simply runs.
    """
    qtype = None if qtype is None else as_qtype(qtype)
    float_rule(rounding)
    checks.one_of("overflow", overflow, OVERFLOWS)
    if function is None:
        return functools.partial(fuse, qtype=qtype, rounding=rounding, overflow=overflow)
    if not callable(function):
        raise TypeError(f"fuse decorates a function, and takes qtype by keyword; got {function!r}")
    name = getattr(function, "__name__", "fused")

    def run(result: Any, names: Mapping[int, str]) -> Any:
        if type(result) is tuple:
            return tuple(run(part, names) for part in result)
        if not isinstance(result, Traced):
            raise TypeError(f"{name} must return what it computes from its arrays; got {type(result).__name__}")
        tape, arrays = _recorded(result)
        labels = [names.get(id(x), f"value {i}") for i, x in enumerate(arrays)]
        return evaluate(
            name, tape, dict(zip(labels, arrays)), None if gives_truth(tape) else qtype, None, rounding, overflow
        )

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        given = {f"argument {i}": x for i, x in enumerate(args)} | kwargs
        kinds = (QArray,) if qtype is None else (QArray, np.ndarray)
        if any(isinstance(x, Traced) for x in given.values()) or not any(isinstance(x, kinds) for x in given.values()):
            return function(*args, **kwargs)
        result = function(*map(_stand_in, args), **{key: _stand_in(x) for key, x in kwargs.items()})
        return run(result, {id(x): key for key, x in given.items() if not is_number(x)})

    return fused


class Traced(NDArrayOperatorsMixin):
    """Stands for an array inside a fused function: an argument, or an operation on other values."""

    __slots__ = ("inputs", "operation", "truth")

    def __init__(self, operation: Operation | None, inputs: Sequence[Any]) -> None:
        self.operation, self.inputs = operation, inputs
        self.truth = _is_truth(inputs[0]) if operation is None else gives_truth(single(operation, len(inputs)))

    @property
    def dtype(self) -> np.dtype[Any]:
        return BOOL if self.truth else F32

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc in ON_TRUTH and all(map(_is_truth, inputs)):
            ufunc = ON_TRUTH[ufunc]
        if method != "__call__" or ufunc not in UFUNCS:
            _refuse(f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}"))
        (out,) = kwargs.pop("out", (None,))
        if out is None or not isinstance(out, Traced) or out.operation is None:
            return traced_call(*operations.for_ufunc(ufunc, inputs), {"out": out, **kwargs})
        # `y += 1` on an intermediate value: what was computed from it so far keeps the old one.
        new = traced_call(*operations.for_ufunc(ufunc, inputs), kwargs)
        if new.truth and not out.truth:
            new = traced_call(UFUNCS[np.positive], [new], {})
        out.operation, out.inputs, out.truth = new.operation, new.inputs, new.truth
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3:
            chosen = traced_call(operations.WHERE, args, kwargs)
            return chosen != 0 if all(map(_is_truth, args[1:])) else chosen
        if function is np.clip:
            return Traced.clip(*args, **{key.removeprefix("a_"): value for key, value in kwargs.items()})
        _refuse(f"np.{function.__name__}")

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Traced:
        return traced_call(*operations.for_clip(self, min, max), {"out": out, **kwargs})

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the attribute .{name}")

    def __getitem__(self, key: Any) -> NoReturn:
        _refuse("indexing")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        _refuse("assignment by index")

    def __len__(self) -> NoReturn:
        _refuse("len()")

    def __bool__(self) -> NoReturn:
        _refuse("bool(), as in an `if` on values (use np.where)")

    def __float__(self) -> NoReturn:
        _refuse("float(), as in the math module (use NumPy's function)")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        _refuse("np.asarray")


def traced_call(operation: Operation, inputs: Sequence[Any], options: Mapping[str, Any]) -> Traced:
    for key, value in options.items():
        if value is not None:
            _refuse(f"{operation.name} with {key}=" + (", or an argument changed in place" if key == "out" else ""))
    return Traced(
        operation, [_Step(x.operation, x.inputs) if isinstance(x, Traced) else _Step(None, [x]) for x in inputs]
    )


class _Step:
    """A traced value as it was when it was used. Steps that share `inputs` are the same value."""

    def __init__(self, operation: Operation | None, inputs: Sequence[Any]) -> None:
        self.operation, self.inputs = operation, inputs


def _stand_in(value: Any) -> Any:
    return Traced(None, [value]) if isinstance(value, (QArray, np.ndarray)) else value


def _is_truth(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == BOOL


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"fuse cannot trace {what}: it takes only elementwise operations; do that outside the function")


def _recorded(result: Traced) -> tuple[Tape, list[Any]]:
    """The steps that lead to `result`, and the arrays and numbers that they start from."""
    tape: list[tuple[Operation, tuple[int, ...]]] = []
    arguments: list[Any] = []
    places: dict[int, int] = {}

    def place(step: _Step, depth: int) -> int:
        # Equal numbers are not merged: which ones are equal may change from call to call.
        key = id(step.inputs if step.operation or is_number(step.inputs[0]) else step.inputs[0])
        if len(tape) + depth > MOST_STEPS:
            raise ValueError(f"fuse takes at most {MOST_STEPS} operations; split the function")
        if key not in places and step.operation is None:
            arguments.append(step.inputs[0])
            places[key] = -len(arguments)
        elif key not in places and step.operation is not None:
            tape.append((step.operation, tuple([place(x, depth + 1) for x in step.inputs])))
            places[key] = len(tape) - 1
        return places[key]

    last = result if result.operation else traced_call(UFUNCS[np.positive], [result], {})
    place(_Step(last.operation, last.inputs), 0)
    if sum(not is_number(x) for x in arguments) > MOST_ARRAYS:
        raise ValueError(f"fuse takes at most {MOST_ARRAYS} arrays; split the function")
    return tuple(tape), arguments
