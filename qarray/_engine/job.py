"""Formulas, and the job that runs them on a backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .. import _devices
from .._base.checks import Shape
from .._formats import integers
from .._formats.format import decode
from .._ir import expr as e
from .._ir import graph, work
from .._ir.buffer import Buffer
from .._ir.elements import bytes_for, is_packed
from .._ir.expr import F32, F64, DType, Expr
from .._ir.fixedpoint import INT32_MAX
from .._ir.losses import Check, Note
from .._ir.primitives import Backend, Elementwise, FloatProduct, Fold, Gemm, Product, Reduction
from .._ir.view import View, inverse
from .tensor import Tensor


class Sums(NamedTuple):
    """A product whose accumulators a formula reads. `arrange` gives a view of the formula's shape the product's."""

    product: Product | FloatProduct
    arrange: Callable[[View], View]


class Formula(NamedTuple):
    """An expression with the views it reads, which broadcast to `shape`.

    A new result has its axes in memory in `order`, outermost first; by default that is C order.
    An expression that has a check comes with its `note`.
    """

    expr: Expr
    inputs: Mapping[str, View]
    shape: Shape
    sums: Sums | None = None
    order: Shape | None = None
    note: Note | None = None

    def then(self, expr: Expr, inputs: Mapping[str, View] | None = None) -> Formula:
        return Formula(expr, {**self.inputs, **inputs} if inputs else self.inputs, *self[2:])


def plain(view: View, name: str = "x") -> Formula:
    return Formula(e.variable(name, view.dtype), {name: view}, view.shape)


def values(tensor: Tensor, name: str = "x") -> Formula:
    inputs = tensor.grid.inputs(name, tensor.shape)
    inputs[name] = tensor.codes
    return Formula(decode(tensor.grid.form(name)), inputs, tensor.shape)


def steps(tensor: Tensor, name: str = "x") -> Formula:
    return values(tensor, name).then(integers.steps(tensor.grid.form(name)))


def room_beside(acc: Formula) -> int:
    """The largest bias that a product's sums can take within int32."""
    return INT32_MAX - (acc.sums.product.depth if acc.sums else 0) * 255 * 255 if acc.expr.dtype == e.I32 else 0


def float_type(*operands: Tensor) -> DType:
    return F64 if any(operand.codes.dtype == F64 for operand in operands) else F32


def kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def order_of(operands: Iterable[Tensor], shape: Shape) -> Shape | None:
    """The memory order of the first full-sized operand. A result that follows it is made without transposing."""
    for view in (operand.codes for operand in operands):
        if view.shape == shape and len(shape) > 1 and all(stride or n == 1 for n, stride in zip(shape, view.strides)):
            return tuple(sorted(range(len(shape)), key=lambda axis: -abs(view.strides[axis])))
    return None


class Job(NamedTuple):
    """One operation's work: the name it has in a trace, and the backend that does all of it.

    `target` is the buffer of the existing array that it writes to, if any. If there is a `check`, what is lost in
    rounding to that array, or else to the result, is reported.
    """

    op: str
    backend: Backend
    target: Buffer | None = None
    check: Check | None = None
    whole: View | None = None  # the codes of which the target is a few, picked out to be written
    name: str = ""  # of the whole operation, in a `part` of it
    line: str = ""  # of the user's code, if that is not the caller's

    @staticmethod
    def on(
        op: str,
        operands: Iterable[Tensor | View],
        size: int | None = None,
        out: Tensor | None = None,
        float64: str = "",
    ) -> Job:
        """`size` counts the elements worked on, where that exceeds every operand's. `float64` says what needs that."""
        views = [x.codes if isinstance(x, Tensor) else x for x in (*operands, out) if x]
        size = max([size or 0, *(view.size for view in views)])
        float64 = float64 or "convert the operand to float32" * any(view.dtype == F64 for view in views)
        return Job(op, _devices.choose(size, views, float64), out.codes.buffer if out else None)

    def part(self, op: str) -> Job:
        return self._replace(op=op, name=self.name or self.op)

    def allocate(self, shape: Shape, dtype: DType, order: Shape | None = None) -> View:
        if order is None:
            return graph.allocate(self.backend, shape, dtype)
        return self.allocate(tuple(shape[axis] for axis in order), dtype).transposed(inverse(order))

    def map(self, op: str, kernel: Elementwise) -> None:
        graph.add(self.backend, op, kernel)

    def require(self, wrong: Formula, error: Exception) -> None:
        """A compiled function raises that error, once its work is done, if the formula is true anywhere."""
        graph.recorder().require(wrong, error)

    def check_room(self, shape: Shape, dtype: DType) -> None:
        """For a result that is allocated only after a pass over its operands, which may be vast broadcast views."""
        self.backend.check_room(bytes_for(math.prod(shape), dtype))

    def full(self, shape: Shape, value: View, dtype: DType | None = None) -> View:
        return self.compute(plain(value)._replace(shape=shape), value.dtype if dtype is None else dtype)

    def compute(self, formula: Formula, dtype: DType | None = None) -> View:
        out = self.allocate(formula.shape, formula.expr.dtype if dtype is None else dtype, formula.order)
        self._launch(formula, out)
        return out

    def copy(self, view: View) -> View:
        return self.compute(plain(view), view.dtype)

    def dense(self, formula: Formula) -> View:
        """The formula's values as a view, computed unless they already are one."""
        if formula.expr.op is None and formula.sums is None and formula.expr.name:
            view = formula.inputs[formula.expr.name]
            if view.dtype == formula.expr.dtype and view.blocks is None:
                return view.broadcast_to(formula.shape)
        return self.compute(formula)

    def store(self, formula: Formula, out: View) -> None:
        """Writes `out` as if every input had been read first."""
        tables = e.tables((formula.expr,))
        shared = [(name, view) for name, view in formula.inputs.items() if view.buffer is out.buffer]
        # A packed code shares its byte with one that another work-item may be writing.
        hazard = any(view != out or name in tables or is_packed(out.dtype) for name, view in shared)
        if formula.sums is not None:
            hazard |= out.buffer in formula.sums.product.buffers
        if out.buffer is self.target and (formula.expr.op is not None or formula.sums is not None):
            # Ctrl-C waits for a write that has begun. Long work is done aside, where it can be dropped.
            amount = work.of((formula.expr,), out.shape, formula.sums.product.depth if formula.sums else 0)
            hazard |= not self.backend.is_brief(amount, out.size)
        if hazard:
            formula = plain(self.compute(formula._replace(shape=out.shape, order=None), out.dtype))
        self._launch(formula, out)

    def fold(
        self,
        formula: Formula,
        axes: Shape,
        folds: tuple[Fold, ...],
        exprs: tuple[Expr, ...],
        outputs: tuple[View, ...],
        inputs: Mapping[str, View] | None = None,
        earlier: tuple[Fold, ...] = (),
    ) -> None:
        """Stores `exprs` of the folds over `axes` of the formula's inputs; see `Reduction`."""
        if 0 in outputs[0].shape:
            return
        if math.prod(formula.shape[axis] for axis in axes) == 0:
            empty = {fold.name: View.of(fold.identity, fold.expr.dtype) for fold in (*earlier, *folds)}
            self.map(self.op, Elementwise(exprs, outputs, {**(inputs or {}), **empty}))
        else:
            epilogue = Elementwise(exprs, outputs, inputs or {})
            graph.add(self.backend, self.op, Reduction(formula.shape, axes, folds, formula.inputs, epilogue, earlier))

    def folded(self, formula: Formula, axes: Shape, op: e.Op, dtype: DType | None = None) -> View:
        """One fold of the formula, keeping `axes` at length 1."""
        fold = Fold("folded", op, formula.expr)
        out = self.allocate(kept(formula.shape, axes), formula.expr.dtype if dtype is None else dtype, formula.order)
        self.fold(formula, axes, (fold,), (fold.result,), (out,))
        return out

    def _launch(self, formula: Formula, out: View) -> None:
        if 0 in out.shape:
            return
        exprs = (formula.expr,)
        if formula.sums is not None and formula.note is not None:  # only a map keeps counters
            acc = self.compute(Formula(formula.sums.product.acc, {}, out.shape, formula.sums, formula.order))
            formula = formula.then(formula.expr, {"acc": acc})._replace(sums=None)
        if formula.sums is None:
            self.map(self.op, Elementwise(exprs, (out,), formula.inputs, formula.note))
            return
        product, arrange = formula.sums
        inputs = {name: arrange(self._unblocked(view).broadcast_to(out.shape)) for name, view in formula.inputs.items()}
        graph.add(self.backend, self.op, Gemm(product, Elementwise(exprs, (arrange(out),), inputs)))

    def _unblocked(self, view: View) -> View:
        return view if view.blocks is None else self.part("spread").copy(view)
