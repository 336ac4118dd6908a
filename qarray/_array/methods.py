"""ndarray's methods and attributes, each passed on to NumPy's function of that name or to the values."""

from __future__ import annotations

import contextlib
import math
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._base import checks
from .calls import shortened

_RAW_MEMORY = "its memory holds codes, not float32 values; use q.codes or q.dequantize()"
REFUSED = {
    **dict.fromkeys(("base", "byteswap", "ctypes", "data", "getfield", "setfield", "view"), _RAW_MEMORY),
    "resize": "its parameters are tied to its shape; use np.resize(q, shape)",
    "setflags": "its flags follow from its layout",
}


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    writeable: bool
    owndata: bool = False

    @property
    def contiguous(self) -> bool:
        return self.c_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    def __getitem__(self, name: Any) -> Any:
        short = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}
        return getattr(self, short.get(name, name.lower())) if isinstance(name, str) else tuple(self)[name]


class Flat:
    """`q.flat`: the array as one axis in C order, to read or write."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._array, dtype).ravel()

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def copy(self) -> Any:
        return self._array.flatten()

    def _place(self, key: Any) -> tuple[Any, Any]:
        array = self._array if self._array.ndim else self._array[None]
        if isinstance(key, (int, slice)):
            positions = range(array.size)[key]
        elif not isinstance(key, tuple) and np.asarray(key).dtype.kind == "i":
            positions = checks.in_bounds(np.asarray(key, np.intp), 0, array.size)
        else:
            positions = np.arange(array.size)[key]
        # NumPy unravels into fewer axes than an array may have.
        lengths = [n for n in array.shape if n != 1] or [1]
        found = np.unravel_index(np.asarray(positions, np.intp).ravel(), lengths)
        return array.reshape(lengths), tuple(axis.reshape(np.shape(positions))[()] for axis in found)

    def __getitem__(self, key: Any) -> Any:
        array, index = self._place(key)
        return array[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        array, index = self._place(key)
        array[index] = np.resize(np.asarray(value), np.shape(index[0]))


def _unravelled(position: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    position, index = checks.in_bounds(operator.index(position), 0, math.prod(shape)), []
    for n in reversed(shape):
        position, last = divmod(position, n)
        index.append(last)
    return tuple(index[::-1])


def _function(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = shortened(function, (self, *args), kwargs)
        return function(self, *args, **kwargs) if found is None else found

    function = getattr(np, name)
    method.__name__, method.__doc__ = name, f"``np.{name}(self, ...)``."
    return method


def _in_place(name: str) -> Callable[..., None]:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        self[...] = getattr(np, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"``self[...] = np.{name}(self, ...)``."
    return method


def _of_values(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.dequantize(), name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"``self.dequantize().{name}(...)``."
    return method


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    """ndarray leaves the operation to a class of higher priority that is no array, such as a sparse matrix."""

    def method(self: Any, other: Any) -> Any:
        if (found := shortened(ufunc, (other, self) if reflected else (self, other), {})) is not None:
            return found
        kind = type(other)
        if kind is not type(self) and kind is not float:
            protocol = getattr(kind, "__array_ufunc__", False)
            if protocol is None:
                return NotImplemented
            if protocol is False and getattr(other, "__array_priority__", 0) > 0 and not hasattr(kind, "__array__"):
                return getattr(operator, name)(*(np.asarray(self), other)[:: -1 if reflected else 1])
        return ufunc(other, self) if reflected else ufunc(self, other)

    method.__name__ = f"__{'r' * reflected}{name}__"
    return method


class Methods(NDArrayOperatorsMixin):
    __slots__ = ()

    itemsize = 4
    __array_priority__ = 1.0

    __add__, __sub__ = _operator("add", np.add), _operator("sub", np.subtract)
    __mul__, __truediv__ = _operator("mul", np.multiply), _operator("truediv", np.divide)
    __matmul__, __lshift__ = _operator("matmul", np.matmul), _operator("lshift", np.left_shift)
    __radd__, __rsub__ = _operator("add", np.add, True), _operator("sub", np.subtract, True)
    __rmul__, __rtruediv__ = _operator("mul", np.multiply, True), _operator("truediv", np.divide, True)
    __lt__, __le__ = _operator("lt", np.less), _operator("le", np.less_equal)
    __gt__, __ge__ = _operator("gt", np.greater), _operator("ge", np.greater_equal)
    _equal, _not_equal = _operator("eq", np.equal), _operator("ne", np.not_equal)

    all, any = _function("all"), _function("any")
    argmax, argmin, argpartition, argsort = map(_function, ("argmax", "argmin", "argpartition", "argsort"))
    choose, diagonal, dot = map(_function, ("choose", "diagonal", "dot"))
    __neg__, __abs__ = _function("negative"), _function("absolute")
    cumprod, cumsum, max, mean, min = map(_function, ("cumprod", "cumsum", "max", "mean", "min"))
    nonzero, prod, put, ravel, repeat = map(_function, ("nonzero", "prod", "put", "ravel", "repeat"))
    round, searchsorted, squeeze, std, sum = map(_function, ("round", "searchsorted", "squeeze", "std", "sum"))
    swapaxes, take, trace, var = map(_function, ("swapaxes", "take", "trace", "var"))
    partition, sort = _in_place("partition"), _in_place("sort")
    tobytes, tofile, tolist = map(_of_values, ("tobytes", "tofile", "tolist"))
    __bool__, __complex__, __float__, __int__ = map(_of_values, ("__bool__", "__complex__", "__float__", "__int__"))

    T, mT = property(_function("transpose")), property(_function("matrix_transpose"))

    @property
    def real(self: Any) -> Any:
        return self

    def conj(self: Any, *args: Any, **kwargs: Any) -> Any:
        return np.conjugate(self, *args, **kwargs) if args or kwargs else self

    conjugate = conj

    @property
    def imag(self: Any) -> Any:
        return np.zeros_like(self)

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        Flat(self)[:] = value

    def transpose(self: Any, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes) if axes else self.T

    def reshape(self: Any, *shape: Any, **kwargs: Any) -> Any:
        if not shape:
            raise TypeError("reshape needs a shape")
        return self.__array_function__(np.reshape, (), (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def astype(self: Any, *args: Any, **kwargs: Any) -> Any:
        """``np.asarray(self).astype(...)``."""
        values = self.dequantize()
        found = values.astype(*args, **kwargs)
        found.flags.writeable = found is not values  # with copy=False, an ndarray would give itself
        return found

    def flatten(self: Any, order: Any = "C") -> Any:
        return self.ravel(order).copy()

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return np.clip(self, min, max, out, **kwargs)

    def compress(self: Any, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def fill(self: Any, value: float) -> None:
        self[...] = float(value)

    def item(self: Any, *index: Any) -> float:
        if not index:
            return self.dequantize().item()
        where = index[0] if len(index) == 1 else index
        return float(self[where if isinstance(where, tuple) else _unravelled(where, self.shape)])

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in REFUSED]

    def dumps(self) -> bytes:
        return pickle.dumps(self)

    def dump(self, file: Any) -> None:
        with contextlib.nullcontext(file) if hasattr(file, "write") else open(file, "wb") as opened:
            opened.write(self.dumps())

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self: Any) -> Iterator[Any]:
        return iter(self.dequantize()) if self.ndim == 1 else (self[i] for i in range(len(self)))

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, (str, bytes)) else self._equal(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, (str, bytes)) else self._not_equal(other)

    def __round__(self: Any, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __contains__(self: Any, value: Any) -> bool:
        return bool(np.any(self == value))

    def __copy__(self: Any) -> Any:
        return self.copy()

    def __deepcopy__(self: Any, memo: Any) -> Any:
        return self.copy()


def _refusal(name: str) -> property:
    def refuse(self: Any) -> None:
        raise AttributeError(f"a QArray has no {name!r}: {REFUSED[name]}")

    return property(refuse)


for _name in REFUSED:
    setattr(Methods, _name, _refusal(_name))
