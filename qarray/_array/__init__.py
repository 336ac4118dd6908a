"""QArray: the public handle on a tensor. Operations reach it through NumPy's protocols."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _devices
from .._base import checks, foreign
from .._base.checks import Array, Shape
from .._engine import clipping, conversion, exact, indexing, masking, owners, single, wrapping
from .._engine.grid import Grid, resolve
from .._engine.job import Job
from .._engine.owners import Owner
from .._engine.planning import planned
from .._engine.tensor import Tensor
from .._formats.format import Format
from .._formats.qtype import (
    PICKLE_VERSION,
    QType,
    QTypeLike,
    additions,
    as_qtype,
    describe,
    either_offset,
    pickled_fields,
)
from .._formats.table import FORMATS, INT32, format_of, name_of
from .._ir import graph
from .._ir.expr import F32, DType
from .._ir.primitives import Device
from .._ir.recording import StandIn, Untraceable
from .._ir.view import View
from .._ir.writing import consistently
from .._ir.writing import writes as _writes
from . import calls, codes, namespace
from .methods import Flags, Methods

_F16, _new = np.dtype(np.float16), object.__new__
IN_AN_NDARRAY = "a traced array's values in an ndarray that is not traced"


class QArray(Methods):
    """An array of codes that stands in for a float32 ndarray. A code means ``scale * (code - offset) + intercept``.

    The constructor wraps codes that exist; `quantize` makes them from real values. A QArray has ndarray's operators,
    indexing and methods, and NumPy's functions take it.

    Parameters
    ----------
    codes
        Integers, or the bit patterns or values of a float storage.
    scale, offset, zero_point, axis, block_size
        As for `QType`.
    storage
        By default the codes' own type, or int32 for int64 and Python's integers.
    intercept, include_zero, elastic, table, scale_dtype, signed_scale
        As for `QType`.
    missing
        The code that reads as NaN. If the codes are masked, one is chosen.
    copy
        False shares the codes' memory, or raises if it cannot.

    Examples
    --------
    >>> q = qa.QArray(np.uint8([0, 3, 7]), scale=0.5, offset=3)
    >>> q
    QArray([-1.5,  0. ,  2. ], storage='uint8', scale=0.5, offset=3)
    >>> q.sum(), q[1:].codes
    (np.float32(0.5), array([3, 7], dtype=uint8))
    """

    __module__ = "qarray"
    __slots__ = ("__weakref__", "_held", "_node", "_owner", "_version")
    __hash__ = None  # type: ignore[assignment]

    _held: Tensor
    _owner: Owner | None  # of an elastic array
    _version: int
    _node: Any  # while it is queued in a compiled function
    # Installed by `_ops/connect.py`, from the layer above.
    _assign: ClassVar[Callable[..., None]]
    _ufunc: ClassVar[Callable[..., Any]]
    _function: ClassVar[Callable[..., Any]]
    _learn: ClassVar[calls.Learn]
    _token: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        codes: ArrayLike,
        scale: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        axis: int | None = None,
        block_size: int | None = None,
        storage: DTypeLike | None = None,
        zero_point: ArrayLike | None = None,
        intercept: ArrayLike | None = None,
        missing: bool | int | None = None,
        include_zero: bool | None = None,
        elastic: bool = False,
        copy: bool | None = True,
        table: ArrayLike | None = None,
        scale_dtype: DTypeLike | None = None,
        signed_scale: bool | None = None,
    ) -> None:
        if scale is None:
            raise TypeError("scale is needed to give the codes their values")
        given, mask = codes, checks.mask_of(codes)
        codes = foreign.as_codes(codes, name_of(storage)) if hasattr(codes, "__dlpack__") else codes
        own = FORMATS.get(np.asarray(codes).dtype.name, INT32)
        kind = format_of(storage if storage is not None else "int32" if own.is_float else own.name, table=table)
        if mask is not None:
            codes, missing = wrapping.unmasked(np.asarray(codes), mask, kind, missing)
        array = kind.checked_codes(codes)
        more: dict[str, Any] = {
            "intercept": intercept,
            "missing": missing,
            "include_zero": include_zero,
            "table": table,
            "scale_dtype": scale_dtype,
            "signed_scale": signed_scale,
        }
        qtype = QType(kind.name, scale, either_offset(offset, zero_point), axis=axis, block_size=block_size, **more)
        grid = resolve(qtype, array.shape)
        assert isinstance(grid, Grid)
        shares = copy is not None and not copy
        view = wrapping.shared(given, array, grid.storage) if shares else View.of(array, kind.dtype)
        if not isinstance(elastic, (bool, np.bool_, type(None))):
            raise TypeError(f"elastic must be True, False or None; got {elastic!r}")
        made = wrap(Tensor(view, grid), bool(elastic))
        if shares and made._held.codes.buffer is not view.buffer:
            raise ValueError("copy=False cannot share these codes: an elastic array with several scales must be dense")
        self._held, self._owner, self._version = made._held, made._owner, made._version

    @property
    def _tensor(self) -> Tensor:
        """With the parameters of the moment."""
        owner = self._owner
        if owner is not None and owner.version != self._version:
            with _writes.lock:
                held, root = self._held, owner.root
                if held.buffers != root.buffers or held.format is not root.format:
                    self._held = owners.rebased(held.codes, held.grid.blocks, root)
                self._version = owner.version
        return self._held

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._held.codes.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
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
        """Whether the codes are contiguous, and may be written."""
        codes = self._tensor.codes
        dense = [view.try_reshape((view.size,)) for view in (codes, codes.transposed(range(self.ndim)[::-1]))]
        c_order, f_order = (flat is not None and (flat.size < 2 or flat.strides == (1,)) for flat in dense)
        return Flags(c_order, f_order, codes.buffer.is_writable and not codes.overlaps_itself)

    @property
    def codes(self) -> Array:
        """A read-only copy of the codes."""
        codes = self._tensor.codes.read().copy()
        codes.flags.writeable = False
        return codes

    @property
    def qtype(self) -> QType:
        """The storage and the present parameters. An array that is made from this type keeps that scale."""
        return consistently(lambda q: q._tensor.grid.qtype(q.shape), (self,), {})

    @property
    def scale(self) -> Any:
        """A float32 number, or a read-only array with one for each channel or block."""
        return self.qtype.scale

    @property
    def offset(self) -> Any:
        """The zero point: an int32 number, or a read-only array shaped like the scale."""
        return self.qtype.offset

    zero_point = offset

    @property
    def intercept(self) -> Any:
        """What is added to the values: 0, unless the array was made with one or has been shifted."""
        return self.qtype.intercept

    @property
    def missing(self) -> int | None:
        """The code that reads as NaN."""
        return self._tensor.format.missing

    @property
    def elastic(self) -> bool:
        """Whether its parameters follow what is written to it."""
        return self._owner is not None

    @property
    def device(self) -> Device:
        """Where the codes are. Those that no OpenCL device has touched are on ``"numpy"``."""
        return namespace.device_for(namespace.asker(), _devices.device_of(self._tensor.codes))

    def to_device(self, device: str, *, stream: None = None) -> QArray:
        """Copies the array to a device. Operations on the copy then run there.

        Parameters
        ----------
        device
            One of `devices`.
        stream
            Must be None. The Array API asks for it.

        Examples
        --------
        >>> print(qa.quantize([1, 2]).to_device("numpy").device)
        numpy
        """
        if stream is not None:
            raise ValueError(f"each device has one queue, so stream must be None; got {stream!r}")
        backend = _devices.named(_devices.checked_name(device))
        return consistently(lambda q: wrap(exact.copied(Job("to_device", backend), q._tensor), q.elastic), (self,), {})

    def dequantize(self) -> Array:
        """Gives the values as a new float32 ndarray.

        Examples
        --------
        >>> qa.QArray([1, 2], scale=0.5).dequantize()
        array([0.5, 1. ], dtype=float32)
        """
        found = calls.shortened(_floats_of, (self,), {}, QArray._learn) if self._held.codes.shape else None
        return consistently(_values_of, (self,), {}) if found is None else found

    def requantize(self, qtype: QTypeLike, *, rounding: str = "half_even") -> QArray:
        """Rounds the values once, to another type.

        Parameters
        ----------
        qtype
            The new type. Without a scale, one is fitted to the values.
        rounding
            ``"half_even"``, ``"half_away"``, ``"acl"``, ``"gemmlowp"`` or ``"single"``.

        Examples
        --------
        >>> qa.QArray([100, 700], scale=0.01).requantize("int4").codes
        array([1, 7], dtype=int8)
        """
        return consistently(_requantized, (self, as_qtype(qtype), rounding), {})

    def copy(self, order: str = "C") -> QArray:
        """Gives a QArray with its own copy of the codes, and the same type.

        Parameters
        ----------
        order
            As for ``ndarray.copy``.

        Examples
        --------
        >>> q = qa.quantize([1, 2])
        >>> np.shares_memory(q, q.copy())
        False
        """
        order = checks.one_of("order", str(order or "C").upper(), ("C", "F", "A", "K"))
        if order == "F" or (order == "A" and self.flags.fnc):
            return self.T.copy().T
        return consistently(lambda q: wrap(planned(conversion.copied, q._tensor, order == "K"), q.elastic), (self,), {})

    def __getitem__(self, key: Any) -> Any:
        clock, version, owner, tensor = _writes.clock, self._version, self._owner, self._held
        if owner is not None and owner.version != version:
            tensor, version = self._tensor, -1
        if not tensor.grid.blocks and (found := indexing.strided(tensor.codes, key)):
            if found[0] is not None:
                view = _new(Plain if tensor.format.is_plain else QArray)
                view._held, view._owner, view._version = tensor.restrided(*found), owner, version
                return view
            if graph.active.get() is None and single.is_at_hand(tensor) and not _writes.is_under_way:
                single.last_read[0] = id(tensor.buffers[0]), found[2]
                value = single.reader(tensor.signature or tensor.sign())(tensor, found[2])
                if _writes.clock == clock and not _writes.is_under_way:
                    return value
        return consistently(_indexed, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        """Rounds the values onto this array's own parameters, which follow them if it is elastic."""
        if type(key) is int and type(value) is QArray and value._held.buffers[0] is self._held.buffers[0]:
            foreign.refuse_shuffle(sys._getframe(1))
        (type(value) if isinstance(value, QArray) else QArray)._assign(self, key, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy of the values. Where an ndarray would give itself it is read-only, since a write would be lost."""
        if copy is False:
            raise ValueError("a QArray holds codes, so its values cannot be had without a copy")
        values = self.dequantize()
        found = values.astype(F32 if dtype is None else dtype, copy=False)
        found.flags.writeable = bool(copy) or found is not values
        return found

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy of the values, in the host's memory."""
        if copy is False:
            raise BufferError("a QArray holds codes, so its values cannot be had without a copy")
        return self.dequantize().__dlpack__(**options)

    @property
    def __array_namespace__(self) -> Any:
        return namespace.method_for(namespace.asker())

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
        qtype, codes = consistently(lambda q: (q.qtype, q.codes), (self,), {})
        fields = {name: getattr(qtype, name) for name in ("storage", "scale", "axis", "block_size")}
        offset = self._tensor.grid.offset and qtype.offset.astype(self._tensor.grid.storage.unpacked)
        return (
            {"version": PICKLE_VERSION, "codes": codes, "offset": offset, "elastic": self.elastic}
            | fields
            | additions(qtype)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        QArray.__init__(self, **pickled_fields(state))

    def __repr__(self) -> str:
        from .._tools.display.card import granularity, traits  # here and below, so that `import qarray` need not
        from .._tools.display.reading import is_small

        grid, summarised = self._tensor.grid, self.size > np.get_printoptions()["threshold"]
        parts = [f"shape={self.shape}"] if summarised or (self.size == 0 and self.ndim > 1) else []
        parameters = describe(self.qtype) if is_small(grid.scale) else [granularity(self._tensor), *traits(grid)]
        details = ", ".join([*parts, f"storage={grid.storage.name!r}", *parameters])
        text = self._text(summarised, separator=", ", prefix="QArray(")
        gap = "\n       " if "\n" in text or len(text) + len(details) > 90 else " "
        return f"QArray({text},{gap}{details})"

    def _repr_html_(self) -> str:
        from .._tools.display.card import card

        return card(self._tensor, self.elastic)

    def __str__(self) -> str:
        return self._text(self.size > np.get_printoptions()["threshold"])

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else str(self)

    def _text(self, summarised: bool, **style: Any) -> str:
        """Of a large array, only the corners that NumPy shows are dequantized."""
        from .._tools.display.reading import points_of

        if not summarised:
            return np.array2string(self.dequantize(), threshold=sys.maxsize, **style)
        edge = np.get_printoptions()["edgeitems"]
        corners = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.arange(n) for n in self.shape]
        return np.array2string(points_of(self._tensor, np.ix_(*corners)).values(), threshold=0, **style)


calls.KINDS[QArray] = calls.ARRAY


class Plain(QArray):
    """An ndarray inside a compiled function. Handlers take it as they take a QArray, and give NumPy's own types."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self._held.codes.dtype


class Scalar(Plain):
    """A NumPy scalar inside a compiled function."""

    __slots__ = ()


def wrap(tensor: Tensor, elastic: bool = True, kind: type[QArray] = QArray) -> QArray:
    """A view has the elasticity of its array. Any other tensor is a new array, with the one that is given."""
    if (storage := tensor.format).is_float:
        array = _new(Plain if storage.is_plain and kind is QArray else kind)
        array._held, array._owner, array._version = tensor, None, 0
        return array
    array, buffer, owner = _new(kind), tensor.buffers[0], None
    if buffer.owner is not owners.FIXED and not (owner := buffer.owner and buffer.owner()):
        if elastic:
            tensor, owner = owners.adopted(tensor)
        else:
            buffer.owner = owners.FIXED
    array._held, array._owner, array._version = tensor, owner, owner.version if owner else 0
    return array


def delivered(result: Tensor, qtype: Any = None) -> Any:
    """What the caller gets: a QArray, an ndarray, or NumPy's scalar for a single plain value."""
    if not result.format.is_plain:
        array = wrap(result, type(qtype) is not QType or qtype.elastic)
        if qtype is not None and array._owner and graph.active.get():
            array._owner.is_asked = True
        return array
    if graph.active.get():
        return wrap(result, kind=Plain if result.shape else Scalar)
    found: Array = result.codes.read()
    return np.ascontiguousarray(found) if found.ndim else found[()]


def _values_of(q: QArray) -> Array:
    if graph.active.get():
        raise Untraceable(IN_AN_NDARRAY)
    return planned(conversion.dequantized, q._tensor).read()


def _floats_of(q: QArray) -> Any:
    return delivered(Tensor.plain(conversion.dequantized(q._tensor)))


def _requantized(q: QArray, qtype: QType, rounding: str) -> QArray:
    return delivered(conversion.converted("requantize", q._tensor, qtype, clipping.MINMAX, rounding), qtype)


def _indexed(q: QArray, key: Any) -> Any:
    tensor = q._tensor
    if (mask := masking.mask_in(key, tensor.shape)) is not None and not graph.active.get():
        return wrap(masking.gather(tensor, mask))
    if indexing.is_numpys(key) and (found := codes.gathered(tensor, lambda held: held[key])):
        return wrap(found)
    index = parsed(key, tensor.shape)
    found = indexing.gather(tensor, index) if index.arrays else tensor.indexed(index.basic)
    if not index.is_element:
        is_copy = not index.arrays and np.ndarray in map(type, key if type(key) is tuple else (key,))  # a 0-d one
        return wrap(found).copy() if is_copy else wrap(found)
    single.last_read[0] = id(found.buffers[0]), found.codes.start
    return delivered(Tensor.plain(planned(conversion.dequantized, found)))


def parsed(key: Any, shape: Shape) -> indexing.Index:
    if graph.active.get():
        key = tuple(x._held.codes if isinstance(x, Plain) else x for x in (key if type(key) is tuple else (key,)))
    return indexing.parse(key, shape)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating, np.bool_, Scalar))


def is_quantized(value: Any) -> bool:
    return isinstance(value, QArray) and not isinstance(value, Plain)


def number(value: Any, dtype: DType = F32) -> Tensor:
    if type(value) is not float and isinstance(value, StandIn):
        return Tensor.plain(graph.recorder().number(value, dtype))
    if dtype is F32 and graph.active.get() is None:
        return calls.number(value)
    if dtype.kind != "f" or -6e4 < value < 6e4:
        return Tensor.plain(View.of(value, dtype))
    with np.errstate(over="ignore"):
        return Tensor.plain(View.of(float(value), dtype))


def lifted(value: Any) -> Any:
    """Inside a compiled function, anything that NumPy takes for an array becomes one of that function's."""
    if isinstance(value, QArray) or not (recorder := graph.recorder()):
        return value
    if type(value) in (list, tuple) and any(isinstance(x, (QArray, StandIn)) for x in value):
        raise Untraceable("a list of traced values as an array; use np.stack")
    if is_number(value):
        return wrap(number(value, recorder.checked(np.result_type(value.__class__))), kind=Scalar)
    return wrap(Tensor.plain(View.of(array := np.asarray(value), recorder.checked(array.dtype))))


def operand(name: str, value: Any, dtype: DType | None = None) -> Tensor:
    """An argument as the engine takes it. Plain values become `dtype`, or what NumPy makes of them and float32."""
    if type(value) is QArray:
        return value._tensor
    if type(value) is np.ndarray and value.dtype is F32 and (dtype is None or dtype is F32):
        return Tensor.plain(View.borrow(value))
    if isinstance(value, Plain):
        dtype = np.promote_types(F32 if type(value) is Scalar else value.dtype, F32) if dtype is None else dtype
        return value._held if value.dtype == dtype else Tensor.plain(conversion.cast(value._held, dtype))
    if is_number(value):
        return number(value, F32 if dtype is None else dtype)
    if isinstance(value := foreign.unlabelled(value), QArray):
        return value._tensor
    with np.errstate(over="ignore"):
        array = checks.real_array(name, value)
        if dtype is None:
            dtype = F32 if np.promote_types(array.dtype, F32) == F32 else np.dtype(np.float64)
        return Tensor.plain(View.borrow(array.astype(dtype, copy=False)))


def source_for(name: str, value: Any, storage: Format) -> Tensor:
    """Values that are to be rounded to that format. By way of float32, float64 would be rounded to float16 twice."""
    if storage.is_plain:
        return number(value, storage.dtype) if is_number(value) and type(value) is not Scalar else lifted(value)._tensor
    value = checks.filled(value) if storage.keeps_nan else value
    if storage.dtype == _F16 and not isinstance(value, (QArray, StandIn)):
        value = checks.real_array(name, float(value) if is_number(value) else value)
        with np.errstate(over="ignore"):
            halves = value if value.dtype == F32 else value.astype(_F16)
        value = np.where(np.isinf(halves), value, halves) if halves is not value else value  # so that it is reported
    elif storage.dtype == _F16 and isinstance(value, Plain) and value.dtype != F32:
        value = wrap(operand(name, value, _F16))
    return operand(name, value, F32)
