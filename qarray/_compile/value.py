"""What stands for an array, or for a scalar that a kernel makes, while a function is traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._array import IN_AN_NDARRAY, QArray, Scalar, is_quantized
from .._array.methods import Methods
from .._base.checks import Shape
from .._engine.tensor import Tensor
from .._ir.expr import DType
from .._ir.recording import StandIn, Untraceable
from .._ops import creation
from .numbers import Number

Lengths = tuple[Number | None, ...]


class AbstractValue(NamedTuple):
    """An array of the program. It lies in placeholders, so views share their buffer as the real ones would."""

    array: QArray
    is_writable: bool = True
    # Where an axis has a run-time length, the array's is at least that, and the rest holds anything.
    lengths: Lengths = ()
    # What to add at run time to the start of the view on each of the array's buffers.
    shifts: tuple[Number | None, ...] = ()
    # For a copy that stands for a view: whether what it was copied from is still unwritten.
    is_current: Callable[[], bool] | None = None

    @property
    def tensor(self) -> Tensor:
        return self.array._tensor

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.array)

    @property
    def is_scalar(self) -> bool:
        return type(self.array) is Scalar

    @property
    def each_length(self) -> Lengths:
        return self.lengths or (None,) * self.ndim

    @property
    def seen_shape(self) -> tuple[Any, ...]:
        return tuple(n if length is None else length for n, length in zip(self.shape, self.each_length))


def tidy(lengths: Any) -> Lengths:
    return tuple(lengths) if any(length is not None for length in lengths) else ()


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(what)

    return refuse


class Tracer(StandIn, Methods):
    """The user's handle on an `AbstractValue`. It passes for what the plain call would have, in `isinstance` too."""

    __slots__ = ("_is_measured", "_item", "_recorder")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recorder: Any, item: AbstractValue) -> None:
        self._recorder, self._item, self._is_measured = recorder, item, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        item = self._item
        return QArray if item.is_quantized else item.dtype.type if item.is_scalar else np.ndarray

    @property
    def shape(self) -> tuple[Any, ...]:
        self._is_measured = True
        return self._item.seen_shape

    @property
    def ndim(self) -> int:
        return self._item.ndim

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self._item.dtype

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.dtype.itemsize

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._recorder(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self._recorder.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise Untraceable(IN_AN_NDARRAY)

    def __getitem__(self, key: Any) -> Any:
        return self._call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._call(operator.setitem, self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d array")
        if type(extent := self.shape[0]) is Number:
            raise Untraceable("len() of an axis whose length is a run-time number; use .shape")
        return int(extent)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def astype(self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: Any = True, copy: Any = True) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        return self._call(np.astype, self, dtype, copy=copy)

    def copy(self, order: Any = "C") -> Any:
        return self._call(np.copy, self, order)

    def conj(self) -> Any:
        return np.conjugate(self) if self._item.is_quantized else self

    conjugate = conj

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if name in ("dequantize", "requantize"):
            return lambda *args, **kwargs: getattr(creation, name)(self, *args, **kwargs)
        raise Untraceable(f"the attribute .{name} of a traced array")

    def __repr__(self) -> str:
        return f"<traced {self.__class__.__name__} of shape {self._item.seen_shape}>"

    __bool__ = _refusal("a branch on a traced value (use np.where)")
    __float__ = __complex__ = __round__ = item = _refusal("float() of a traced value, as in the math module")
    __array_namespace__ = __dlpack__ = __dlpack_device__ = _refusal("a traced array in another library")
    __int__ = __index__ = _refusal("a traced value as a Python int, or as the bound of a slice")
    __str__ = __format__ = __reduce_ex__ = tobytes = tofile = tolist = _refusal("the contents of a traced array")
