"""The primitives that every backend offers. All of qarray is built from these."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._base.checks import Shape
from . import expr as e
from .buffer import Buffer
from .elements import on_host
from .expr import I32, I64, DType, Expr
from .losses import Note
from .view import View

# No sum of this many products of 8-bit steps leaves int32.
INT32_DEPTH = 32768


class Device(str):
    """A place to compute: ``"gpu"``, ``"cpu"``, ``"numpy"``, or ``"gpu:1"`` and so on for further ones.

    It is that string, with ``kind``, the hardware's ``name`` and the ``driver`` as attributes.
    """

    kind: str
    name: str
    driver: str

    def __new__(cls, label: str, name: str = "", driver: str = "") -> Device:
        self = super().__new__(cls, label)
        self.kind, self.name, self.driver = label.partition(":")[0], name, driver
        return self


class Elementwise(NamedTuple):
    """Expressions, the views that receive them, and the views their variables stand for.

    The outputs have one shape, to which the inputs broadcast. An input overlaps an output only if it is that very view.
    Only an elementwise kernel by itself may have a check in its expression, and then it has a `note` of that.
    """

    exprs: tuple[Expr, ...]
    outputs: tuple[View, ...]
    inputs: Mapping[str, View]
    note: Note | None = None


class Fold(NamedTuple):
    """One reduction. Its result is the variable `name` of the epilogue."""

    name: str
    op: e.Op  # add, at_least, at_most or maximum
    expr: Expr

    @property
    def result(self) -> Expr:
        return e.variable(self.name, self.expr.dtype)

    @property
    def total_dtype(self) -> DType:
        """In the reference, floats are summed in float64, so that their order hardly shows."""
        return e.F64 if self.op is e.add and self.expr.dtype.kind == "f" else self.expr.dtype

    @property
    def identity(self) -> float:
        if self.op is e.add:
            return 0
        dtype = self.expr.dtype
        low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return high if self.op is e.at_most else low


class Reduction(NamedTuple):
    """Folds expressions of `inputs`, broadcast to `shape`, over `axes`.

    The `earlier` folds come first, one after another, and whatever follows each may use its result.
    The outputs of `epilogue` keep the axes at length 1, or have the whole shape.
    """

    shape: Shape
    axes: Shape
    folds: tuple[Fold, ...]
    inputs: Mapping[str, View]
    epilogue: Elementwise
    earlier: tuple[Fold, ...] = ()

    @property
    def kept(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))

    @property
    def spreads(self) -> bool:
        """Whether the results go back over the elements."""
        return self.epilogue.outputs[0].shape != self.kept

    def stored(self, backend: Mapper, number: int) -> tuple[Reduction, Reduction]:
        """The first `number` rounds, which store what the rest needs of them, and the rest.

        What is the same all along a row is worked out once.
        """
        rounds = [*((fold,) for fold in self.earlier), self.folds]
        done, later = [x for folds in rounds[:number] for x in folds], [x for folds in rounds[number:] for x in folds]
        exprs, inputs = (*(fold.expr for fold in later), *self.epilogue.exprs), {**self.inputs, **self.epilogue.inputs}
        results = {fold.name for fold in done}
        fixed = results | {name for name, view in inputs.items() if self._is_of_rows(view)} - e.tables(exprs)
        uniform = {node for node in e.ordered(exprs) if fixed.issuperset(e.names((node,)))}
        parts = [*exprs, *(arg for node in e.ordered(exprs) if node not in uniform for arg in node.args)]
        parts = [x for x in dict.fromkeys(parts) if x in uniform and results.intersection(e.names((x,)))]
        known = {f"{done[-1].name} {i}": backend.allocate(self.kept, x.dtype) for i, x in enumerate(parts)}
        first = self._replace(folds=rounds[number - 1], earlier=self.earlier[: number - 1])
        first = first._replace(epilogue=Elementwise(tuple(parts), tuple(known.values()), inputs))
        exprs = e.substituted(exprs, {x: e.variable(name, x.dtype) for x, name in zip(parts, known)})
        later, count = [fold._replace(expr=x) for fold, x in zip(later, exprs)], len(self.earlier[number:])
        epilogue = Elementwise(exprs[len(later) :], self.epilogue.outputs, inputs | known)
        return first, Reduction(
            self.shape, self.axes, tuple(later[count:]), epilogue.inputs, epilogue, tuple(later[:count])
        )

    def in_steps(self, backend: Mapper) -> list[Reduction | Elementwise]:
        """The same work as reductions of one round each, and an elementwise kernel if it spreads."""
        if not self.earlier and not self.spreads:
            return [self]
        first, rest = self.stored(backend, 1)
        return [first, *(rest.in_steps(backend) if rest.folds else [rest.epilogue])]

    def _is_of_rows(self, view: View) -> bool:
        extents = (1,) * (len(self.shape) - view.ndim) + view.shape
        return view.blocks is None and all(extents[axis] == 1 for axis in self.axes)


class Select(NamedTuple):
    """The greatest keys along the last axis of `shape`, in descending order, as many as `out` has room for.

    The keys are integers, and no two in a row are equal. The rows of `out` are evenly spaced, and dense.

    Where a backend `selects` from a `product`, the keys may read its sums, which are then never stored. They come with
    float32 `scores`. A key's upper half is no more than its score's place in the order of all floats.
    """

    keys: Expr
    inputs: Mapping[str, View]
    shape: Shape
    out: View
    product: Product | None = None
    scores: Expr | None = None


class Sort(NamedTuple):
    """Each row of `codes` in ascending order. Both views are dense matrices, and `out` starts its buffer.

    The codes are bytes. Or `out` is int64, and gets their columns in a stable order; then the codes may have 16 bits,
    a row has under 2**32, and the device is no GPU.
    """

    codes: View
    out: View


class Count(NamedTuple):
    """How many of the `codes`, of up to 16 bits, equal each integer from `low` up. `out` is dense, and int64."""

    codes: View
    out: View
    low: int


class Mapper(Protocol):
    def allocate(self, shape: Shape, dtype: DType) -> View: ...
    def map(self, op: str, kernel: Elementwise) -> None: ...


class Border(NamedTuple):
    """Images `(N, H, W, C)` with `fill` around them, `before` and `after` their rows and columns."""

    images: View
    fill: View
    before: Shape
    after: Shape

    @property
    def shape(self) -> Shape:
        count, *sides, channels = self.images.shape
        return (count, *map(sum, zip(sides, self.before, self.after)), channels)

    def padded(self, backend: Mapper) -> View:
        whole = backend.allocate(self.shape, self.images.dtype)
        (top, left), (height, width) = self.before, self.images.shape[1:3]
        inside = whole.sliced(1, top, top + height).sliced(2, left, left + width)
        for source, target in ((self.fill, whole), (self.images, inside)):
            if target.size:
                backend.map("pad", Elementwise((e.variable("x", source.dtype),), (target,), {"x": source}))
        return whole


class Product(NamedTuple):
    """`acc[..., i, j] = sum over k of (a[..., i, k] - a_offset) * (b[..., j, k] - b_offset)`, exactly.

    `k` runs over the last `depth_axes` axes of both factors, so a convolution is a product with a view of patches.
    The factors have the same rank, and their batch axes broadcast. Offsets broadcast to the result; None is zero.
    They lie in their factor's range, or with `far_offsets` within 2**16 of zero.

    With a `border`, `a` has the strides that it would have on the padded images, which a backend may never make.
    """

    a: View
    b: View
    a_offset: View | None = None
    b_offset: View | None = None
    depth_axes: int = 1
    far_offsets: bool = False
    border: Border | None = None

    def without_border(self, backend: Mapper) -> Product:
        if self.border is None:
            return self
        return self._replace(a=self.a._replace(buffer=self.border.padded(backend).buffer), border=None)

    @property
    def depth(self) -> int:
        return math.prod(self.a.shape[-self.depth_axes :])

    @property
    def shape(self) -> Shape:
        a, b = self.a.shape[: -self.depth_axes], self.b.shape[: -self.depth_axes]
        return (*(m if n == 1 else n for n, m in zip(a[:-1], b[:-1])), a[-1], b[-1])

    @property
    def acc(self) -> Expr:
        """The variable that holds the sums in the epilogue."""
        return e.variable("acc", I32 if self.has_8_bit_steps and self.depth <= INT32_DEPTH else I64)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.a.buffer, self.b.buffer

    @property
    def types(self) -> tuple[DType, ...]:
        """Of the factors, once nibbles are unpacked."""
        return on_host(self.a.dtype), on_host(self.b.dtype)

    @property
    def has_8_bit_steps(self) -> bool:
        return self.a.dtype.itemsize == self.b.dtype.itemsize == 1 and not self.far_offsets


class FloatProduct(NamedTuple):
    """`acc = a @ b` in the floating-point type of `b`, which is an expression, and so never exists in full.

    `a` is `(..., M, K)`, with the result's batch axes. `inputs` broadcast to `(..., K, columns)`. If `a` is codes,
    `a_values` decodes them, from the variable "a" and `a_inputs`. With `is_half` the factors may be rounded to 11 bits.
    """

    a: View
    b: Expr
    inputs: Mapping[str, View]
    columns: int
    a_values: Expr | None = None
    a_inputs: Mapping[str, View] = {}
    is_half: bool = False

    @property
    def left(self) -> tuple[Expr, dict[str, View]]:
        """The left factor's values, and their variables."""
        return self.a_values or e.variable("a", self.a.dtype), {**self.a_inputs, "a": self.a}

    def with_floats(self, backend: Mapper) -> FloatProduct:
        """With `a` in the product's own type. Matrices that are broadcast are decoded once."""
        values, inputs = self.left
        if values.op is None and self.a.dtype == self.b.dtype:
            return self
        moving = np.broadcast_shapes(*(view.distinct().shape for view in inputs.values()))[:-2]
        floats = backend.allocate((*moving, *self.a.shape[-2:]), self.b.dtype)
        backend.map("dequantize", Elementwise((values,), (floats,), {name: x.distinct() for name, x in inputs.items()}))
        return self._replace(a=floats.broadcast_to(self.a.shape), a_values=None, a_inputs={})

    @property
    def depth(self) -> int:
        return self.a.shape[-1]

    @property
    def shape(self) -> Shape:
        return (*self.a.shape[:-1], self.columns)

    @property
    def acc(self) -> Expr:
        return e.variable("acc", self.b.dtype)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(view.buffer for view in (self.a, *self.a_inputs.values(), *self.inputs.values()))


class Gemm(NamedTuple):
    """A product, exact or floating, with the epilogue that takes its sums."""

    product: Product | FloatProduct
    epilogue: Elementwise


class Term(NamedTuple):
    """An operand that is an expression, and so never exists in full. The inputs broadcast to `shape`."""

    inputs: Mapping[str, View]
    expr: Expr
    shape: Shape

    @property
    def views(self) -> list[View]:
        return [self.inputs[name] for name in e.names((self.expr,))]


class Scan(NamedTuple):
    """`acc` is the running sum of the terms along an axis, up to and with each element."""

    terms: Term
    axis: int
    epilogue: Elementwise

    @property
    def acc(self) -> Expr:
        return e.variable("acc", self.terms.expr.dtype)


CAUSAL = (None, "upper_left", "lower_right")


class Attention(NamedTuple):
    """`acc = softmax(queries @ keys.mT * scale + bias) @ values` in float32, over the first `length` keys.

    Keys and values are `(..., keys, features)`. The other terms and the result have an axis more, for the heads that
    share those: `(..., heads, positions, features or keys)`. `scale` and `length` are numbers on the host.
    A query that sees no key gives zeros. With `is_half` the weights may be rounded to 11 bits.
    """

    queries: Term
    keys: Term
    values: Term
    bias: Term | None
    scale: View
    length: View
    causal: str | None
    is_half: bool
    epilogue: Elementwise

    @property
    def acc(self) -> Expr:
        return e.variable("acc", e.F32)

    @property
    def scaled_queries(self) -> Term:
        inputs, expr, shape = self.queries
        return Term({**inputs, "scale": self.scale}, expr * e.variable("scale", e.F32), shape)

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """The matrices of keys, the queries for each, the keys in each, and the features of a key and of a value."""
        *batch, heads, positions, depth = self.queries.shape
        return math.prod(batch), heads * positions, self.keys.shape[-2], depth, self.values.shape[-1]


# An elementwise kernel by itself is evaluated at every element. No primitive has an empty result or sum.
Primitive = Elementwise | Reduction | Scan | Select | Sort | Count | Gemm | Attention


def outputs_of(primitive: Primitive) -> tuple[View, ...]:
    if isinstance(primitive, (Select, Sort, Count)):
        return (primitive.out,)
    return (primitive if isinstance(primitive, Elementwise) else primitive.epilogue).outputs


class Backend(Hashable, Protocol):
    device: Device
    has_float64: bool
    home: Backend | None  # of the buffers that it makes

    def allocator(self, nbytes: int) -> Callable[[Sequence[Buffer]], Buffer]:
        """The step that makes a buffer of uninitialised memory."""

    def lower(self, builder: Any, op: str, primitive: Primitive) -> None:
        """Adds the primitive's steps to a `plan.Builder`. `op` is the name under which `trace` shows them."""

    def chained(self, launches: Sequence[Any]) -> list[Callable[[Sequence[Buffer]], Any]]:
        """The quickest way to replay those `plan.Launch` steps. Each function takes the buffers of all the places."""

    def joins(self, launch: Any) -> bool:
        """Whether `chained` makes it one launch with the one before."""

    def selects(self, product: Product, k: int) -> bool:
        """Whether it takes a `Select` of `k` keys from that product."""

    def check_room(self, nbytes: int) -> None:
        """Raises MemoryError if no array can be that large."""

    def is_brief(self, amount: int, elements: int) -> bool:
        """Whether that much work on that many elements ends within a second or so, or as soon as copying them would."""

    def synchronize(self) -> None: ...


def host_note(primitive: Primitive) -> Note | None:
    """That of an elementwise kernel which the host is to do."""
    return primitive.note if type(primitive) is Elementwise and primitive.note and primitive.note.on_host else None


def written_by(primitive: Primitive, outputs: Sequence[View] | None = None) -> set[Buffer]:
    note = host_note(primitive)
    return {
        view.buffer for view in (*(outputs or outputs_of(primitive)), *(note.views[: note.written] if note else ()))
    }
