"""Writes to existing arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import graph, writing
from .._ir.buffer import SharedBuffer
from .._ir.elements import is_packed
from .._ir.losses import WRITE, Check
from .._ir.view import View
from . import elastic, exact, indexing, masking, results, roots
from .job import Job, values
from .planning import planned
from .tensor import Tensor

_SPARSE = 16  # a mask that picks under one element in this many is taken as indices


def writable(name: str, tensor: Tensor) -> Tensor:
    if tensor.codes.overlaps_itself:
        raise ValueError(f"{name} is read-only: it is a broadcast or windowed view, whose elements overlap")
    if not tensor.buffers[0].is_writable:
        raise ValueError(f"{name} is read-only: it shares the memory of a read-only array")
    return tensor


def planned_into(
    name: str, out: Tensor | None, work: Callable[..., Tensor], *args: Any, is_masked: bool = False
) -> Tensor:
    """`planned`, with `out` as the first argument. Neither Ctrl-C nor another thread breaks into the write."""
    if out is None or graph.active.get():
        return planned(work, out, *args)
    buffer = out.buffers[0]
    if type(buffer) is SharedBuffer:
        args = tuple(_apart(x, buffer) for x in args)
    if not out.format.is_elastic:
        small = max([x.codes.size for x in (out, *args) if type(x) is Tensor]) <= writing.ONE_STEP
        return writing.whole(buffer, lambda: planned(work, out, *args), small and not is_packed(out.codes.dtype))
    if 0 in out.shape:
        return planned(work, out, *args)
    updates = any(type(x) is Tensor and x.codes == out.codes for x in args)
    writing.whole(
        buffer, lambda: elastic.write(name, out, lambda new: planned(work, new, *args), is_masked, updates), None
    )
    return out


def _apart(x: Any, target: SharedBuffer) -> Any:
    """Planning sees an overlap only within one buffer."""
    buffer = x.codes.buffer if type(x) is Tensor else target
    if buffer is target or buffer.host is None or not np.may_share_memory(buffer.host, target.bytes):
        return x
    return planned(copied, x)


def copied(tensor: Tensor) -> Tensor:
    return exact.copied(Job.on("copy", [tensor]), tensor)


def dequantized(tensor: Tensor) -> View:
    return Job.on("dequantize", [tensor]).compute(values(tensor))


def assign(tensor: Tensor, key: Any, source: Tensor) -> None:
    if key is ... and source.shape in (tensor.shape, ()) and source.codes != tensor.codes:
        planned_into("assign", writable("the array", tensor), _assigned, source, None)
        return
    mask = masking.mask_in(key, tensor.shape)
    if mask is not None and tensor.format.is_elastic and _SPARSE * np.count_nonzero(mask) < mask.size:
        mask = None
    index = indexing.parse(key if mask is None else ..., tensor.shape)
    target = writable("the array", tensor).indexed(index.basic)
    if source.codes == target.codes and mask is None and not index.arrays:  # as at the end of `q[1:] += x`
        return
    shape = index.result_shape(target.shape) if mask is None else (int(np.count_nonzero(mask)),)
    while len(source.shape) > len(shape) and source.shape[0] == 1:
        source = source.indexed([0, *map(range, source.shape[1:])])
    checks.broadcasts_to("value", source.shape, "the indexed array", shape)
    if mask is None and not index.arrays:
        planned_into("assign", roots.adopted(target) if tensor.format.is_elastic else target, _assigned, source, None)
    elif tensor.format.is_elastic:
        write = functools.partial(elastic.scatter, tensor, index, lambda new: planned(_assigned, new, source, None))
        writing.whole(target.codes.buffer, write if mask is None else lambda: _through(mask, tensor, source), None)
    elif mask is not None:
        chosen = planned_into("assign", masking.gather(target, mask), _assigned, source, _sample(tensor))
        indexing.written(target.codes, mask, chosen.codes.read())
    else:
        chosen = planned_into("assign", indexing.gather(tensor, index), _assigned, source, _sample(tensor))
        indexing.scatter(target.codes, index, chosen.codes)


def _sample(tensor: Tensor) -> View:
    """Stands for its buffer, in one layout for all its views."""
    return tensor.codes._replace(shape=(), strides=(), start=0)


def _through(mask: Array, tensor: Tensor, source: Tensor) -> None:
    found = planned(dequantized, source).read()
    elastic.write("assign", tensor, lambda new: new.codes.write(found, mask), is_masked=True)


def _assigned(target: Tensor, source: Tensor, whole: View | None) -> Tensor:
    job = Job.on("assign", [target, source], out=target)._replace(check=Check(WRITE), whole=whole)
    return results.requantize(job, source, target)
