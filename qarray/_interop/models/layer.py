"""One operator of a model, and the batches that go in and out of it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import checks
from ..._ops.creation import quantize
from ..._options import options
from ..._tools.display.text import printable
from ..runtimes.table import RUNTIMES
from . import arithmetic, choices, moves
from .codes import gridded
from .graph import Node, Tensor
from .operands import DamageError, Operands, count_of, on_grid

Values = dict[Tensor, Any]
PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


class Layer:
    """One operator of a `Model`. This class runs TFLite's.

    Attributes
    ----------
    index : int
    operator : str
    name : str
        That of its result in a TFLite file, and that of its node in an ONNX graph.
    inputs, constants, outputs : list of Tensor
    unsupported : str
        Why it cannot be run. It is empty if it can.
    """

    _rounding = "litert"

    def __init__(self, index: int, node: Node, made: set[Tensor], operators: Mapping[str, Callable[..., Any]]) -> None:
        """An empty batch shows whether it runs, and gives its results' shapes. Work on constants is done at once."""
        self.index, self.operator, self.outputs, self.unsupported = index, node.operator, node.outputs, ""
        self.name, self._node, self._kept = node.outputs[0].name if node.outputs else "", node, dict[Any, Any]()
        self._custom = operators.get(node.operator)
        given = [x for x in node.inputs if x is not None]
        self.inputs, self.constants = ([x for x in given if (x.codes is None) == wanted] for wanted in (True, False))
        try:
            self._check(made)
            with options(device="numpy", variant=None):
                found = self._results(
                    {x: on_grid(x, np.zeros((0, *x.shape), x.storage)) for x in self.inputs}, "litert"
                )
        except DamageError as error:
            raise ValueError(f"{self._label}, is damaged: {error}") from None
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            self.unsupported = str(error)
            return
        finally:
            self._kept.clear()
        for tensor, value in zip(self.outputs, found):
            tensor.shape = value.shape[1:]
            if len(value):
                tensor.codes = np.asarray(getattr(value, "codes", value)[0])

    def _check(self, made: set[Tensor]) -> None:
        if not self._custom and self.operator not in arithmetic.OPERATORS and self.operator not in moves.OPERATORS:
            raise ValueError("qarray lacks this operator")
        self._check_tensors(made)

    def _check_tensors(self, made: set[Tensor]) -> None:
        if not self.outputs:
            raise ValueError("it has no result")
        for tensor in (*self.inputs, *self.constants, *self.outputs):
            if tensor._fault or (tensor in self.inputs and tensor not in made):
                raise ValueError(
                    f"tensor {tensor.name!r} cannot be used: {tensor._fault or 'no earlier layer makes it'}"
                )

    def __call__(self, *inputs: Any, rounding: Any = None) -> Any:
        """Runs the layer alone.

        Parameters
        ----------
        *inputs : array_like
            A batch of each of its ``inputs``.
        rounding : str or Multiplier, optional
            By default that of its model.

        Returns
        -------
        QArray, ndarray or tuple
        """
        rounding = self._rounding if rounding is None else rounding
        found = self._run(batches(self.inputs, inputs, rounding), rounding)
        return single([flattened(x, found[x]) for x in self.outputs])

    def accumulators(self, *inputs: Any) -> Any:
        """A product's sums with its bias, before they are rounded onto the result's grid.

        Parameters
        ----------
        *inputs : array_like
            A batch of each of its ``inputs``.

        Returns
        -------
        QArray or ndarray
            An int32 QArray, or an int64 ndarray of steps where the sums may pass int32.
        """
        if not self._has_sums:
            raise ValueError(f"{self._label} has no accumulators; only a convolution or a product of integers does")
        with self._named():
            return self._sums(batches(self.inputs, inputs, self._rounding))

    @property
    def _has_sums(self) -> bool:
        return self.operator in PRODUCTS and not self._custom

    @property
    def _computes_on_floats(self) -> bool:
        return any(x.storage == "float32" for x in self.inputs)

    @property
    def _has_weights(self) -> bool:
        return self.operator in PRODUCTS[:-1] and self._node.inputs[1] in self.constants

    @property
    def _options(self) -> dict[str, Any]:
        return vars(self._node.options) if self._node.options else {}

    def _sums(self, values: Values) -> Any:
        given = self._operands(values, "litert")
        sums = arithmetic.OPERATORS[self.operator](given).call(qtype=None, activation=None)
        return sums.reshape(given.count * self.outputs[0].shape[0], *self.outputs[0].shape[1:])

    def __repr__(self) -> str:
        def listed(tensors: list[Tensor]) -> str:
            return ", ".join(f"{printable(x.name)} {x.shape}" for x in tensors)

        return f"<{self._label}: {listed(self.inputs)} -> {listed(self.outputs)}>"

    @property
    def _label(self) -> str:
        return f"layer {self.index}, {printable(self.operator)}"

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            if self.unsupported:
                raise ValueError(self.unsupported)
            yield
        except ValueError as error:
            raise ValueError(f"cannot run {self._label}: {error}") from None

    def _operands(self, values: Values, rounding: Any) -> Operands:
        return Operands(self._node, values, self._kept, choices.rounding_for(self._node, rounding))

    def _run(self, values: Values, rounding: Any) -> Values:
        with self._named():
            return dict(zip(self.outputs, self._results(values, rounding)))

    def _results(self, values: Values, rounding: Any) -> list[Any]:
        if self._custom:
            return self._by_custom(self._custom, values, rounding)
        given = self._operands(values, rounding)
        if self.operator in arithmetic.OPERATORS:
            step = arithmetic.OPERATORS[self.operator](given)
            return [step.shaped(step.call(), given.count)]
        found = moves.OPERATORS[self.operator](given)
        return [on_grid(x, y) for x, y in zip(self.outputs, found if isinstance(found, list) else [found], strict=True)]

    def _by_custom(self, function: Callable[..., Any], values: Values, rounding: Any) -> list[Any]:
        """The user's function gets one sample at a time, and those of the layer's options that it names."""
        options: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # it has no signature
            named = inspect.signature(function).parameters
            takes_all = not isinstance(function, np.ufunc) and any(x.kind is x.VAR_KEYWORD for x in named.values())
            options = {name: x for name, x in self._options.items() if takes_all or name in named}
        parts = [[np.zeros((0, *x.shape), x.storage)] for x in self.outputs]
        for i in range(count_of(values)):
            found = function(*[x and _sample(x, values, i) for x in self._node.inputs], **options)
            found = found if isinstance(found, (tuple, list)) else [found]
            if len(found) != len(self.outputs):
                raise ValueError(f"its function must give {len(self.outputs)} results; got {len(found)}")
            for x, y, listed in zip(self.outputs, found, parts):
                if np.shape(y) != x.shape:
                    raise ValueError(f"its function must give shape {x.shape}; got {np.shape(y)}")
                listed.append(getattr(batch := batch_of(x, y, rounding), "codes", batch))
        return [on_grid(x, np.concatenate(listed)) for x, listed in zip(self.outputs, parts)]


def _sample(tensor: Tensor, values: Values, index: int) -> Any:
    """A QArray if the tensor is quantized, and else an ndarray."""
    batch = tensor.codes[None] if tensor.codes is not None else values[tensor]
    sample, qtype = batch[index % len(batch), ...], tensor.qtype
    codes = getattr(sample, "codes", sample)
    return codes if qtype is None or qtype.storage == "float32" else gridded(codes, qtype)


def single(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def flattened(tensor: Tensor, batch: Any) -> Any:
    """As users see it: one sample after another, along the tensor's first axis."""
    if tensor.codes is not None:
        return batch[0]
    return batch.reshape(len(batch) * batch.shape[1], *batch.shape[2:]) if batch.ndim > 1 else batch


def batches(tensors: Sequence[Tensor], given: Sequence[Any], rounding: Any) -> Values:
    if len(given) != len(tensors):
        names = ", ".join(repr(x.name) for x in tensors)
        raise TypeError(f"it takes {len(tensors)} input{'s' * (len(tensors) != 1)}, {names}; got {len(given)}")
    found = {tensor: batch_of(tensor, x, rounding) for tensor, x in zip(tensors, given)}
    if any(len(x) != count_of(found) and (tensor.qtype or len(x) != 1) for tensor, x in found.items()):
        raise ValueError(f"the inputs must have one batch size; got {[len(x) for x in found.values()]}")
    return found


def batch_of(tensor: Tensor, given: Any, rounding: Any) -> Any:
    """Integers are codes, and anything else is values."""
    name, qtype = f"tensor {tensor.name!r}", tensor.qtype
    x: Any = given if isinstance(given, QArray) else checks.real_array(name, given)
    shape, (first, *rest) = tensor.shape, tensor.shape or (1,)
    if not tensor._is_fixed and tensor._fits(x.shape):
        count, shape = 1, x.shape
    elif not tensor._is_fixed and first and tensor._fits(x.shape, 1) and not len(x) % first:
        count, shape = len(x) // first, (first, *x.shape[1:])
    elif x.shape[1:] == tensor.shape or not (x.shape or tensor.shape):
        count = len(x) if x.shape else 1
    elif x.ndim and list(x.shape[1:]) == rest and first and not len(x) % first:
        count = len(x) // first
    else:
        raise ValueError(
            f"{name} has shape {tensor.shape}, and a batch is longer only in the first axis; got {x.shape}"
        )
    if qtype is None:
        x = np.asarray(x).astype(tensor.storage, casting="same_kind")
    elif qtype.storage == "float32":
        x = quantize(x, qtype)
    elif x.dtype.kind in "iu":
        if x.dtype != tensor.storage and x.dtype.itemsize <= np.dtype(tensor.storage).itemsize:
            raise TypeError(f"{name} takes {tensor.storage} codes, or floats; got {x.dtype}")
        x = on_grid(tensor, checks.integer_array(name, x, qtype._storage.low, qtype._storage.high, qtype.storage))
    elif not isinstance(x, QArray) or x.qtype != qtype:
        rule = rounding if isinstance(rounding, str) and rounding in RUNTIMES else "litert"
        x = quantize(
            checks.finite(name, np.asarray(x)), qtype, rounding=rule if qtype.storage != "int32" else "half_away"
        )
    return x.reshape(count, *shape)
