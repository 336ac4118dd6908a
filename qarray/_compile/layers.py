"""Products, layers and quantizing. qarray's own functions add their primitives, given QArrays of placeholders."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import nn
from .._array import QArray, wrap
from .._base.recording import Untraceable
from .._engine import results
from .._engine.job import plain, values
from .._engine.tensor import Tensor
from .._formats.format import Format
from .._formats.qtype import as_qtype
from .._formats.table import INT32
from .._interop.runtimes.table import runtime_for
from .._ir.expr import BOOL, F32, F64, I64
from .._ops import creation
from .._ops.arguments import named as named_grid
from .._ops.matmul import matmul, product_of
from .._ops.runtimes import by_runtime
from ..nn import _attention
from ..nn._normalization import dim_of
from ..nn._ranking import TopK, matmul_topk
from . import access, elementwise, storing
from .access import lifted
from .recorder import Handler, Recorder, mapped, traces, traces_each
from .value import Item, tidy

_PRODUCTS = (nn.linear, nn.conv2d, nn.conv_transpose2d)
_LAYERS = (nn.layer_norm, nn.rms_norm, nn.max_pool2d, nn.avg_pool2d, nn.mean)


def _real(recorder: Recorder, x: Item) -> Item:
    """In the type that `operand` would give it."""
    return x if x.storage else elementwise.cast(recorder, x, np.promote_types(x.dtype, F32), copy=False)


def _factor(recorder: Recorder, x: Any) -> Item:
    """Sums that would be narrowed for a product stay as they are, as floats."""
    x = _real(recorder, lifted(recorder, x))
    if not (x.storage and x.storage.holds_sums):
        x = access.coded(x)
    return elementwise.cast(recorder, x, F32)._replace(storage=x.storage) if x.tensor.format.holds_sums else x


def _run(recorder: Recorder, function: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def given(x: Any) -> Any:
        return wrap(access.whole(recorder, _real(recorder, x))) if type(x) is Item else recorder.pin(x)

    return function(*mapped(given, tuple(args)), **mapped(given, kwargs))


def _item(recorder: Recorder, op: str, found: QArray, qtype: Any, storage: Format | None) -> Item:
    """`storage` is the plain call's, if it would round the result."""
    tensor = found._tensor
    if tensor.format.is_plain:
        return Item(tensor, storage, is_scalar=not storage and not tensor.shape)
    return access.unrounded(recorder, op, tensor) if qtype is None else Item(tensor, tensor.format)


def _of_product(recorder: Recorder, factors: Sequence[Item], bias: Any = None) -> Format | None:
    if not all(x.storage for x in factors):
        return None
    widest = results.widest_of([x.storage for x in (*factors, bias) if type(x) is Item and x.storage])
    chosen = recorder.result_option
    return chosen if chosen and chosen.is_float else widest if widest.is_float else INT32.inheriting(widest)


@traces_each(by_runtime)
def _by_runtime(recorder: Recorder, function: Handler, *args: Any, **options: Any) -> Item:
    """A runtime's result is always rounded, as it would round it."""
    if options.get("out") is not None:
        raise Untraceable("out= with a runtime's rounding")
    args, options = mapped(lambda x: access.coded(x) if type(x) is Item else x, (args, options))
    tensor = _run(recorder, function, args, options)._tensor
    return Item(tensor, None if tensor.format.is_plain else tensor.format)


@traces_each(*_PRODUCTS)
def _weighted(recorder: Recorder, function: Handler, x: Any, w: Any, bias: Any = None, **options: Any) -> Item:
    if runtime_for(options.get("rounding")):
        return _by_runtime(recorder, function, x, w, bias, **options)
    x, w = _factor(recorder, x), _factor(recorder, w)
    found = _run(recorder, function, (x, w, bias), options)
    return _item(recorder, function.__name__, found, options.get("qtype"), _of_product(recorder, (x, w), bias))


@traces(matmul)
def _matmul(recorder: Recorder, a: Any, b: Any, *, out: Any = None, warns: bool = False, **options: Any) -> Any:
    if runtime_for(options.get("rounding")):
        return _by_runtime(recorder, matmul, a, b, out=out, **options)
    a, b = _factor(recorder, a), _factor(recorder, b)
    storage, lengths = _of_product(recorder, (a, b), options.get("bias")), ()
    if type(out) is Item and out.is_coded and not out.tensor.format.is_elastic:
        target = access.pinned(recorder, out)
        if target.shifts or not target.is_writable:
            raise Untraceable("matmul with such an out=")
        _run(recorder, product_of, (a, b), {**options, "out": target, "warns": warns})
        return out
    if (
        (a.lengths or b.lengths)
        and a.ndim
        and b.ndim
        and not any(x is not None for key, x in options.items() if key != "rounding")
    ):
        a, b, lengths = _masked_factors(recorder, a, b)
    found = _item(recorder, "matmul", _run(recorder, matmul, (a, b), options), options.get("qtype"), storage)
    if (
        found.storage
        and found.storage.holds_sums
        and not found.is_coded
        and not found.exact
        and a.ndim == found.ndim
        and b.ndim == 2
    ):
        found = found._replace(blocks=_of_sums(a, b))
    return storing.into(recorder, out, found._replace(lengths=lengths))


def _of_sums(a: Item, b: Item) -> tuple[int, ...]:
    """Scales that lie on one side of an exact product are its result's too."""
    rows, columns = a.tensor.varying, b.tensor.varying
    if not (a.is_coded and b.is_coded) or bool(rows) == bool(columns) or a.ndim - 1 in rows or 0 in columns:
        return ()
    return tuple(int(axis in rows or (bool(columns) and axis == a.ndim - 1)) for axis in range(a.ndim))


def _masked_factors(recorder: Recorder, a: Item, b: Item) -> tuple[Item, Item, Any]:
    """Whole buckets, with zeros beyond a run-time depth, and the lengths of their product."""
    a, b = (access.bucketed(recorder, access.pinned(recorder, x, range(x.ndim - 2))) for x in (a, b))
    axes = a.ndim - 1, max(b.ndim - 2, 0)
    depths = [x.each_length[axis] for x, axis in zip((a, b), axes)]
    outer = [*a.each_length[-2:-1], *(b.each_length[-1:] if b.ndim > 1 else ())]
    lengths = tidy([*[None] * (max(a.ndim, b.ndim, 2) - 2), *outer])
    if depths[0] is not depths[1]:
        a, b = (access.pinned(recorder, x, [axis]) for x, axis in zip((a, b), axes))
    elif depths[0] is not None:
        depth = min(x.shape[axis] for x, axis in zip((a, b), axes))
        a, b = (filled_beyond(recorder, access.cut(x, axis, depth), [axis], 0) for x, axis in zip((a, b), axes))
    return a._replace(lengths=()), b._replace(lengths=()), lengths


def filled_beyond(recorder: Recorder, x: Item, axes: Sequence[int], fill: float) -> Item:
    real = access.masked(recorder, x, values(access.settled(recorder, x)), axes, fill)
    return access.computed(recorder, "mask", real, x.dtype)._replace(storage=x.storage, lengths=x.lengths)


@traces(np.matmul, np.linalg.matmul)
def _numpy_matmul(recorder: Recorder, a: Any, b: Any, /, out: Any = None, **others: Any) -> Any:
    a, b = lifted(recorder, a), lifted(recorder, b)
    if others:
        return NotImplemented
    dtype = np.result_type(a.dtype, b.dtype)
    if a.storage or b.storage or dtype in (F32, F64):
        return _matmul(recorder, a, b, out=out, warns=True)
    if dtype.kind != "f":
        return NotImplemented
    return storing.into(recorder, out, elementwise.cast(recorder, _matmul(recorder, a, b), dtype))


@traces_each(matmul_topk)
def _search(recorder: Recorder, function: Handler, a: Any, b: Any, k: Any, **options: Any) -> TopK:
    a, b = _factor(recorder, a), _factor(recorder, b)
    if type(mask := options.get("where")) is Item:
        options["where"] = access.whole(recorder, mask).codes
    found, indices = _run(recorder, function, (a, b, k), options)
    return TopK(Item(Tensor.plain(found._tensor.codes), _of_product(recorder, (a, b))), Item(indices._tensor))  # type: ignore[arg-type]


def _of_layer(recorder: Recorder, x: Item) -> Format | None:
    return x.storage and results.widest_of([x.storage], recorder.result_option)


@traces_each(*_LAYERS)
def _layer(recorder: Recorder, function: Handler, x: Any, *args: Any, **options: Any) -> Item:
    if runtime_for(options.get("rounding")):
        return _by_runtime(recorder, function, x, *args, **options)
    x, name = lifted(recorder, x), function.__name__
    x = access.coded(x) if "pool" in name else x
    storage = x.storage if name == "max_pool2d" else _of_layer(recorder, x)
    found = _item(recorder, name, _run(recorder, function, (x, *args), options), options.get("qtype"), storage)
    if "pool" not in name or found.is_coded or found.exact or not (blocks := access.layout_of(x)):
        return found
    # A pool keeps a scale for each image and channel.
    sides = (1, 2) if options.get("layout") == "NHWC" else (2, 3)
    blocks = tuple(0 if axis in sides else min(block, 1) for axis, block in enumerate(blocks))
    return found._replace(blocks=blocks if any(blocks) else ())


@traces_each(nn.softmax)
def _softmax(
    recorder: Recorder, function: Handler, x: Any, dim: Any = None, *, axis: Any = None, **options: Any
) -> Item:
    if runtime_for(options.get("rounding")):
        return _by_runtime(recorder, function, x, dim, axis=axis, **options)
    x, lengths = _real(recorder, lifted(recorder, x)), tidy(())
    if x.lengths and options.get("qtype") is None:
        x = filled_beyond(recorder, access.bucketed(recorder, x), [dim_of(dim, axis, x.ndim)], -math.inf)
        x, lengths = x._replace(lengths=()), x.lengths
    return _layer(recorder, function, x, dim, axis=axis, **options)._replace(lengths=lengths)


@traces_each(nn.scaled_dot_product_attention)
def _attend(recorder: Recorder, function: Handler, *args: Any, **kwargs: Any) -> Item:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    query, key, value, mask, dropout, is_causal, scale, groups, qtype = bound.arguments.values()
    operands = [_real(recorder, lifted(recorder, x)) for x in (query, key, value)]
    operands += [] if mask is None else [lifted(recorder, mask)]
    if mask is not None and operands[3].dtype != BOOL and operands[3].dtype.kind != "f":
        raise TypeError("attn_mask must hold booleans, or floats to add to the scores")
    if scale is not None and (type(scale) is Item or not recorder.holds(math.isfinite, scale)):
        raise Untraceable("attention with such a scale")
    # The kernels take the number of keys as an argument.
    axes = dict(zip((1, 2, 3), (-2, -2, -1)[: len(operands) - 1]))
    found = [operands[i].each_length[axis] if -axis <= operands[i].ndim else None for i, axis in axes.items()]
    length = found[0] if all(x is found[0] for x in found) else None
    for i, x in enumerate(operands):
        x = access.pinned(recorder, x, [axis for axis in range(-x.ndim, 0) if length is None or axis != axes.get(i)])
        operands[i] = access.bucketed(recorder, x) if x.shifts else x
    if length is not None:
        count = min(operands[i].shape[axis] for i, axis in axes.items())
        operands[1:] = [access.cut(operands[i], axis, count) for i, axis in axes.items()]
    tensors = [*(access.settled(recorder, x) for x in operands), None][:4]
    numbers = (None if x is None else recorder.number(x, dtype) for x, dtype in ((scale, F32), (length, I64)))
    how = _attention.causality(recorder.pin(dropout), is_causal), bool(groups), named_grid(qtype)
    result = _attention.attended(*tensors, *numbers, *how)  # type: ignore[call-arg, arg-type]
    kinds = [x.storage for x in operands[:3] if x.storage]
    storage = results.widest_of(kinds, recorder.result_option) if len(kinds) == 3 else None
    return _item(recorder, "attention", wrap(result), qtype, storage)


@traces_each(creation.quantize, creation.requantize)
def _quantize(recorder: Recorder, function: Handler, x: Any, *args: Any, **options: Any) -> Item:
    x = lifted(recorder, x)
    source = access.coded(x) if x.storage else x
    if not x.storage and x.dtype != F32:
        is_half = as_qtype(args[0] if args else options.get("qtype", "int8")).storage == "float16"
        source = elementwise.cast(recorder, x, np.float16 if is_half else F32)
    tensor = _run(recorder, function, (source, *args), options)._tensor
    scale = tensor.grid.scale
    if (source.tensor.format.keeps_nan or scale.dtype != F32) and not recorder.can_read(scale.buffer) and scale.size:
        error = ValueError("cannot fit a scale to x: it holds NaN or an infinity")
        recorder.require(plain(scale).then(~(abs(plain(scale).expr) < math.inf)), error)
    return Item(tensor, tensor.format)


@traces_each(creation.zeros, creation.empty)
def _zeros(recorder: Recorder, function: Handler, *args: Any, **kwargs: Any) -> Item:
    tensor = _run(recorder, function, args, kwargs)._tensor
    return Item(tensor, tensor.format)
