"""QArray: the public handle on a tensor. Operations reach it through NumPy's protocols."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from . import _devices
from ._base import checks, foreign
from ._base.checks import Array, Shape
from ._engine import clipping, exact, fitting, indexing, masking, results
from ._engine.grid import Fit, Grid, Wanted, resolve, wanted
from ._engine.job import Job, values
from ._engine.planning import planned, planned_into
from ._engine.tensor import Tensor
from ._formats.format import FLOAT_RULES, INTEGER_RULES, RULES, Format
from ._formats.qtype import QType, describe, either_offset, pickled_fields
from ._formats.table import FORMATS, INT32, format_of
from ._ir import graph
from ._ir.expr import F32, DType
from ._ir.primitives import Device
from ._ir.view import View
from ._methods import Flags, Methods

_INFINITY = np.float32(math.inf).tobytes()


class QArray(Methods):
    """An array of integer codes, each standing for the float32 value ``scale * (code - offset)``, or of floats.

    The constructor wraps a copy of ``codes``; ``qarray.quantize`` makes one from real values. The storage is the
    codes' own type unless ``storage`` names another; Python integers and int64 become int32.
    """

    __module__ = "qarray"
    __slots__ = ("__weakref__", "_tensor")
    __hash__ = None  # type: ignore[assignment]

    _tensor: Tensor
    # Installed by `qarray._numpy`, the layer above.
    _ufunc: ClassVar[Callable[..., Any]]
    _function: ClassVar[Callable[..., Any]]
    _token: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        codes: ArrayLike,
        scale: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        axis: int | None = None,
        block_size: int | None = None,
        storage: Any = None,
        zero_point: ArrayLike | None = None,
    ) -> None:
        if scale is None:
            raise TypeError("scale is needed to give the codes their values")
        checks.unmasked("codes", codes)
        codes = foreign.as_array(codes) if hasattr(codes, "__dlpack__") else codes
        own = FORMATS.get(np.asarray(codes).dtype.name, INT32)
        kind = format_of(storage) if storage is not None else own if own.is_affine else INT32
        array = kind.checked_codes(codes)
        qtype = QType(kind.name, scale, either_offset(offset, zero_point), axis=axis, block_size=block_size)
        grid = resolve(qtype, array.shape)
        assert isinstance(grid, Grid)
        self._tensor = Tensor(View.of(array, kind.dtype), grid)

    @property
    def shape(self) -> Shape:
        return self._tensor.codes.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """float32, the type of the values. The codes' type is ``qtype.storage``."""
        return F32

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, and of per-axis or per-block parameters."""
        return self._tensor.codes.nbytes + self._tensor.grid.nbytes

    @property
    def strides(self) -> Shape:
        """As if the codes were their float32 values, to agree with ``dtype`` and ``itemsize``."""
        return tuple(stride * F32.itemsize for stride in self._tensor.codes.strides)

    @property
    def flags(self) -> Flags:
        codes = self._tensor.codes
        dense = [view.try_reshape((view.size,)) for view in (codes, codes.transposed(range(self.ndim)[::-1]))]
        c_order, f_order = (flat is not None and (flat.size < 2 or flat.strides == (1,)) for flat in dense)
        return Flags(c_order, f_order, not codes.overlaps_itself)

    @property
    def codes(self) -> Array:
        """A read-only copy of the codes."""
        codes = self._tensor.codes.read().copy()
        codes.flags.writeable = False
        return codes

    @property
    def qtype(self) -> QType:
        return self._tensor.grid.qtype(self.shape)

    @property
    def scale(self) -> Any:
        return self.qtype.scale

    @property
    def offset(self) -> Any:
        return self.qtype.offset

    zero_point = offset

    @property
    def device(self) -> Device:
        """Where the codes are. Those that no OpenCL device has touched are on ``"numpy"``."""
        return _devices.device_of(self._tensor.codes)

    def to_device(self, device: str) -> QArray:
        """A copy on that device. Under ``device="auto"``, operations on it run there."""
        backend = _devices.named(_devices.checked_name(device))
        return wrap(exact.copied(Job("to_device", backend), self._tensor))

    def dequantize(self) -> Array:
        """The values, as a new float32 ndarray."""
        return planned(_dequantized, self._tensor).read()

    def requantize(self, qtype: Any, *, rounding: str = "half_even") -> QArray:
        """The values rounded once onto ``qtype``'s grid, or onto a fitted one if it has no scale."""
        return wrap(converted("requantize", self._tensor, qtype, clipping.MINMAX, rounding))

    def copy(self, order: str = "C") -> QArray:
        order = checks.one_of("order", str(order or "C").upper(), ("C", "F", "A", "K"))
        if order == "F" or (order != "C" and self.flags.fnc):
            return self.T.copy().T
        return wrap(planned(_copied, self._tensor))

    def __getitem__(self, key: Any) -> Any:
        if (mask := masking.mask_in(key, self.shape)) is not None:
            return wrap(masking.gather(self._tensor, mask))
        index = indexing.parse(key, self.shape)
        if index.arrays:
            return wrap(indexing.gather(self._tensor, index))
        view = wrap(self._tensor.indexed(index.basic))
        return view.dequantize()[()] if index.is_element else view

    def __setitem__(self, key: Any, value: Any) -> None:
        """Rounds the values onto this array's own grid."""
        mask = masking.mask_in(key, self.shape)
        index = indexing.parse(key if mask is None else ..., self.shape)
        source = source_for("value", value, self._tensor.format)
        target = writable("the array", self._tensor).indexed(index.basic)
        shape = index.result_shape(target.shape) if mask is None else (int(np.count_nonzero(mask)),)
        while len(source.shape) > len(shape) and source.shape[0] == 1:
            source = source.indexed([0, *map(range, source.shape[1:])])
        checks.broadcasts_to("value", source.shape, "the indexed array", shape)
        if mask is not None:
            chosen = planned_into(masking.gather(target, mask), _assigned, source)
            indexing.written(target.codes, mask, chosen.codes.read())
        elif index.arrays:
            chosen = planned_into(indexing.gather(self._tensor, index), _assigned, source)
            indexing.scatter(target.codes, index, chosen.codes)
        else:
            planned_into(target, _assigned, source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a QArray holds codes, so its values cannot be had without a copy")
        return self.dequantize().astype(F32 if dtype is None else dtype, copy=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy of the values, in the host's memory."""
        if copy is False:
            raise BufferError("a QArray holds codes, so its values cannot be had without a copy")
        return self.dequantize().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return QArray._ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return QArray._function(function, types, args, kwargs)

    @property
    def __pandas_priority__(self) -> int:
        """A DataFrame would take a matrix for a list of rows, so it is told to leave the operation to this array."""
        return 5000 if self.ndim == 2 else 0

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __dask_tokenize__(self) -> Any:
        return QArray._token(self)

    def __getstate__(self) -> dict[str, Any]:
        qtype = self.qtype
        fields = {name: getattr(qtype, name) for name in ("storage", "scale", "axis", "block_size")}
        offset = self._tensor.grid.offset and qtype.offset.astype(self._tensor.grid.storage.unpacked)
        return {"version": self._tensor.format.version, "codes": self.codes, "offset": offset, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        QArray.__init__(self, **pickled_fields(state))

    def __repr__(self) -> str:
        from ._display.card import granularity  # here and below, so that `import qarray` need not
        from ._display.reading import is_small

        grid, summarised = self._tensor.grid, self.size > np.get_printoptions()["threshold"]
        parts = [f"shape={self.shape}"] if summarised or (self.size == 0 and self.ndim > 1) else []
        parameters = describe(self.qtype) if is_small(grid.scale) else [granularity(self._tensor)]
        details = ", ".join([*parts, f"storage={grid.storage.name!r}", *parameters])
        text = self._text(summarised, separator=", ", prefix="QArray(")
        gap = "\n       " if "\n" in text or len(text) + len(details) > 90 else " "
        return f"QArray({text},{gap}{details})"

    def _repr_html_(self) -> str:
        from ._display.card import card

        return card(self._tensor)

    def __str__(self) -> str:
        return self._text(self.size > np.get_printoptions()["threshold"])

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else str(self)

    def _text(self, summarised: bool, **style: Any) -> str:
        """Of a large array, only the corners that NumPy shows are dequantized."""
        from ._display.reading import points_of

        if not summarised:
            return np.array2string(self.dequantize(), threshold=sys.maxsize, **style)
        edge = np.get_printoptions()["edgeitems"]
        corners = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.arange(n) for n in self.shape]
        return np.array2string(points_of(self._tensor, np.ix_(*corners)).values(), threshold=0, **style)


def _dequantized(tensor: Tensor) -> View:
    return Job.on("dequantize", [tensor]).compute(values(tensor))


def _copied(tensor: Tensor) -> Tensor:
    return exact.copied(Job.on("copy", [tensor]), tensor)


def converted(op: str, source: Tensor, qtype: Any, method: clipping.Method, rounding: str) -> Tensor:
    """`quantize` and `requantize`."""
    result = planned(_converted, op, source, target := wanted(qtype), method, rounding)
    # A NaN or an infinity makes a fitted scale infinite.
    if source.format.is_float and isinstance(target, QType) and target.scale is None and graph.can_wait():
        scale = result.grid.scale
        # A product will want the same copy of a single scale.
        if (scale.read().max(initial=0) == math.inf) if scale.shape else scale.buffer.content() == _INFINITY:
            checks.finite("x", planned(_dequantized, source).read())
    return result


def _converted(op: str, source: Tensor, qtype: Wanted, method: clipping.Method, rounding: str) -> Tensor:
    rule = checks.one_of("rounding", rounding, RULES) if source.format.is_affine else float_rule(rounding)
    target, job = resolve(qtype, source.shape), Job.on(op, [source])
    job.check_room(source.shape, target.storage.dtype)
    if isinstance(target, Fit) and method.name != "minmax":
        low, high = graph.on_host(clipping.range_of, job.dense(values(source)), target, method, remembers=False)
        target = fitting.from_range(job, low, high, target)
    elif isinstance(target, Fit) and source.format.is_float:
        target = fitting.fit(job, values(source), target, strict=True)
    return results.requantize(job, source, target, rule)


def _assigned(target: Tensor, source: Tensor) -> Tensor:
    return results.requantize(Job.on("assign", [target, source], out=target), source, target)


def wrap(tensor: Tensor) -> QArray:
    array = object.__new__(QArray)
    array._tensor = tensor
    return array


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating, np.bool_))


def operand(name: str, value: Any, dtype: DType | None = None) -> Tensor:
    """An argument as the engine takes it. Plain values become `dtype`, or what NumPy makes of them and float32."""
    if isinstance(value, QArray):
        return value._tensor
    if type(value) is np.ndarray and value.dtype is F32 and (dtype is None or dtype is F32):
        return Tensor.plain(View.borrow(value))
    with np.errstate(over="ignore"):
        if is_number(value):
            return Tensor.plain(View.of(float(value), F32 if dtype is None else dtype))
        array = checks.real_array(name, value)
        if dtype is None:
            dtype = F32 if np.promote_types(array.dtype, F32) == F32 else np.dtype(np.float64)
        return Tensor.plain(View.borrow(array.astype(dtype, copy=False)))


def source_for(name: str, value: Any, storage: Format) -> Tensor:
    """Values that are to be rounded to that format. By way of float32, float64 would be rounded to float16 twice."""
    if storage.dtype.kind == "f" and not isinstance(value, QArray):
        array = checks.real_array(name, float(value) if is_number(value) else value)
        with np.errstate(over="ignore"):
            value = array if array.dtype == F32 else array.astype(storage.dtype)
    return operand(name, value, F32)


def float_rule(rounding: Any) -> str:
    if isinstance(rounding, str) and rounding in INTEGER_RULES:
        raise ValueError(
            f"rounding={rounding!r} scales integer accumulators, as in requantize and matmul; "
            f"for real values use {', '.join(map(repr, FLOAT_RULES))}"
        )
    return checks.one_of("rounding", rounding, FLOAT_RULES)


def writable(name: str, tensor: Tensor) -> Tensor:
    if tensor.codes.overlaps_itself:
        raise ValueError(f"{name} is read-only: it is a broadcast or windowed view, whose elements overlap")
    return tensor
