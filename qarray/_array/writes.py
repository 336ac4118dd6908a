"""Writes to existing arrays. Assignment, in-place operators and `out=` all end here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _devices
from .._base import checks, notices
from .._base.checks import Shape
from .._base.notices import Fault
from .._engine import conversion, elastic, exact, indexing, masking, owners, results, single
from .._engine.job import Job, plain
from .._engine.planning import planned
from .._engine.results import Source, Write, values_of
from .._engine.tensor import Tensor
from .._ir import graph, writing
from .._ir.buffer import SharedBuffer
from .._ir.elements import is_packed
from .._ir.losses import WRITE, Check
from .._ir.recording import Untraceable
from .._ir.view import View
from . import Plain, QArray, Scalar, codes, is_number, is_quantized, parsed, source_for, wrap

# A whole array's arithmetic with a number, which an elastic one does by changing its parameters.
ByNumber = tuple[np.ufunc, View]
_ASSIGN = Write("assign")
_NUMBERS = frozenset((int, float, np.float32, np.float64))
_SPARSE = 16  # a mask that picks under one element in this many is taken as indices
_MOST_LOST, _WATCHED = 32, 1024


def writable(name: str, tensor: Tensor) -> Tensor:
    """Every write starts here."""
    if writing.queued and not graph.active.get():
        writing.run_queued()
    if tensor.codes.overlaps_itself:
        raise ValueError(f"{name} is read-only: it is a broadcast or windowed view, whose elements overlap")
    if not tensor.buffers[0].is_writable:
        if graph.recorder():
            raise Untraceable("a write to a read-only array, or beside a view that cuts its blocks")
        raise ValueError(
            f"{name} is read-only: it shares the memory of a read-only array, "
            "or is a reshape that had to copy, so that a write would not reach the original"
        )
    return tensor


def write(
    out: QArray,
    how: Write,
    source: Source,
    *args: Any,
    where: View | None = None,
    by_number: ByNumber | None = None,
    is_fixed: bool = False,
) -> None:
    """Rounds `source(out, *args)` into `out`. Among the arguments, QArrays become tensors once no other can write."""
    tensor, owner = writable("the array" if how is _ASSIGN else "out", out._tensor), None if is_fixed else out._owner
    if by_number and (owner is None or where is not None or tensor.codes.size != owner.root.codes.size):
        by_number = None
    if recorder := graph.recorder():
        recorder.write(out, is_fixed, how, source, args, where, by_number)
        return

    def to_fixed() -> None:
        tensor = out._tensor
        planned(rounded_into, tensor, how, where, source, *operands(tensor, args))

    def to_elastic() -> None:
        assert owner is not None
        if by_number and (storage := exact.format_for(owner.root.format, *by_number)):
            owners.own(owner, storage)
            if elastic.rescaled(owner, *by_number):
                return
        owners.own(owner)
        given = operands(tensor := out._tensor, args)
        if source is values_of and given[0].grid == tensor.grid:
            to_fixed()
        else:
            # Where no parameters could take the number, as with 0, nothing is left of the old ones.
            elastic.write(owner, tensor, how._replace(updates=False) if by_number else how, where, source, *given)

    if owner is not None and 0 not in tensor.shape:
        writing.whole(None, to_elastic)
    else:
        writing.whole(tensor.buffers[0], to_fixed, _is_one_step(tensor))


def filled(out: QArray, work: Callable[..., Tensor], *args: Any) -> QArray:
    """`planned(work, out, *args)`, which stores codes on the present parameters."""
    tensor = writable("out", out._tensor)
    if recorder := graph.recorder():
        target = recorder.target_of(out)
        if target.shifts or target.lengths or tensor.codes.buffer in recorder.shadows:
            raise Untraceable("a product with such an out=")
        work(tensor, *args)
    else:
        writing.whole(tensor.buffers[0], lambda: planned(work, out._tensor, *operands(tensor, args)))
    return out


def _is_one_step(out: Tensor) -> bool:
    return out.codes.size <= writing.ONE_STEP and not is_packed(out.codes.dtype)


def operands(out: Tensor, args: tuple[Any, ...]) -> list[Any]:
    found, target = [x._tensor if isinstance(x, QArray) else x for x in args], out.buffers[0]
    if type(target) is SharedBuffer:
        return [_apart(x, target) for x in found]
    if any([type(x) is Tensor and x.buffers[0] is target and x.codes != out.codes for x in found]):
        return [_beside(x, out) for x in found]
    return found


def _beside(x: Any, out: Tensor) -> Any:
    """A few elements of the array that is written are copied first, so that one shortcut serves wherever they lie."""
    is_near = type(x) is Tensor and x.buffers[0] is out.buffers[0] and x.codes != out.codes
    return planned(conversion.copied, x) if is_near and _devices.is_tiny(out.codes.size, [out.codes]) else x


def _apart(x: Any, target: SharedBuffer) -> Any:
    """Planning sees an overlap only within one buffer."""
    buffer = x.codes.buffer if type(x) is Tensor else target
    if buffer is target or buffer.host is None or not np.may_share_memory(buffer.host, target.bytes):
        return x
    return planned(conversion.copied, x)


def rounded_into(out: Tensor, how: Write, where: View | None, source: Source, *args: Any) -> Tensor:
    job = results.job_for(out, how, args)
    if source is values_of and where is None and not out.format.is_plain:
        return _assigned(out, args[0], None, how.line)
    job.store(results.written(job, source(out, *args), out, out, how, where and plain(where, "mask")), out.codes)
    return out


def _assigned(target: Tensor, source: Tensor, whole: View | None, line: str = "") -> Tensor:
    job = Job.on("assign", [target, source], out=target)._replace(check=Check(WRITE), whole=whole, line=line)
    return results.requantize(job, source, target)


def assign(array: QArray, key: Any, value: Any, where: View | None = None) -> None:
    """`array[key] = value`. A basic key may come with a mask of the elements that are written."""
    if type(array) is Scalar:
        raise TypeError("a scalar does not support item assignment")
    tensor = writable("the array", array._tensor)
    is_eager = graph.active.get() is None
    basic = None if tensor.grid.blocks else indexing.strided(tensor.codes, key)
    if (
        basic
        and basic[0] is None
        and is_eager
        and type(value) in _NUMBERS
        and codes.set_element(array, basic[2], value)
    ):
        return None
    source = value if is_quantized(value) else wrap(source_for("value", value, tensor.format))
    if basic and basic[0] and is_eager and source._held.codes.shape in (basic[0], ()):
        if source._held.codes == (target := tensor.restrided(*basic)).codes:
            return None
        return write(wrap(target), _ASSIGN, values_of, source, where=where)
    is_masked = source.size == 1 and tensor.codes.size > _devices.TINY and _as_mask(key, tensor) is not None
    by_numpy = None
    if not (basic or is_masked) and codes.are_at_hand(tensor) and indexing.is_numpys(key):
        by_numpy = codes.by_numpy(lambda held, new: held.__setitem__(key, new))
        if type(value) in _NUMBERS and scattered(array, value, source, by_numpy):
            return None
    if source.size == 1 and source.ndim <= 1 and (chosen := _as_mask(key, tensor)):
        return write(array, _ASSIGN, values_of, source.reshape(()), where=chosen)
    mask = masking.mask_in(key, tensor.shape)
    count = 0 if mask is None else int(np.count_nonzero(mask))
    if mask is not None and (_SPARSE * count < mask.size or source._tensor.format.holds_sums or not is_eager):
        mask = None
    index = parsed(key if mask is None else ..., tensor.shape)
    target = tensor.indexed(index.basic)
    if mask is None and not index.arrays and source._tensor.codes == target.codes:  # as at the end of `q[1:] += x`
        return None
    shape = index.result_shape(target.shape) if mask is None else (count,)
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0, ...]
    checks.broadcasts_to("value", source.shape, "the indexed array", shape)
    if mask is None and not index.arrays:
        is_update = index.is_element and single.last_read[0] == (id(target.buffers[0]), target.codes.start)
        if is_update and is_number(value) and not graph.active.get():
            return _update(wrap(target), source, float(value))
        return write(wrap(target), _ASSIGN, values_of, source, where=where)
    if graph.recorder():
        raise Untraceable("assignment through an index array, which has no kernel")
    if mask is not None:
        spread = masking.spread(source._tensor.broadcast_to(shape), mask)
        return write(array, _ASSIGN, values_of, spread, where=View.borrow(mask))
    store = by_numpy or (lambda held, new: indexing.scatter(held.indexed(index.basic), index, new))
    if not (by_numpy and type(value) in _NUMBERS) and 0 not in shape and scattered(array, value, source, store):
        return None
    return writing.whole(None, lambda: _scatter(array, index, source))


def scattered(array: QArray, value: Any, source: QArray, store: Callable[[View, View], None]) -> bool:
    """`codes.scattered`, for a value that has been checked as that `source`."""
    buffer = (tensor := array._tensor).buffers[0]
    if tensor.grid.blocks or source._held.buffers[0] is buffer or type(buffer) is SharedBuffer:
        return False
    return codes.scattered(array, value if type(value) in _NUMBERS else source._tensor, store)


def mask_of(where: Any, shape: Shape, name: str = "out") -> View | None:
    if where is True:
        return None
    mask = where if isinstance(where, Plain) else np.asarray(where)
    if mask.dtype != bool:
        raise TypeError(f"where must hold booleans; got {mask.dtype}")
    checks.broadcasts_to("where", mask.shape, name, shape)
    return mask._held.codes if isinstance(mask, Plain) else View.borrow(mask)


def _as_mask(key: Any, tensor: Tensor) -> View | None:
    """A key of booleans, spread over the array. Outside a compiled function, one that picks rows is left as indices."""
    if (
        not (type(key) is np.ndarray or isinstance(key, Plain))
        or key.dtype != bool
        or key.shape != tensor.shape[: key.ndim]
    ):
        return None
    if key.ndim < len(tensor.shape) and not graph.recorder():
        return None
    mask = key._held.codes if isinstance(key, Plain) else View.borrow(key)
    return mask.indexed([*map(range, key.shape), *[None] * (len(tensor.shape) - key.ndim)])


def _scatter(array: QArray, index: indexing.Index, source: QArray) -> None:
    if (owner := array._owner) is not None:
        owners.own(owner)
        return elastic.scatter(owner, array._tensor, index, source._tensor)
    tensor = array._tensor
    chosen = indexing.gather(tensor, index)
    # The array's buffer, in one layout for all its views, tells whether small values are a loss.
    planned(_assigned, chosen, source._tensor, tensor.codes._replace(shape=(), strides=(), start=0))
    return indexing.scatter(tensor.codes.indexed(index.basic), index, chosen.codes)


def _update(element: QArray, source: QArray, value: float) -> None:
    """Of an element that was just read, as in `q[i] += 1`. No single write shows that such updates are lost."""
    place, before, version = single.last_read[0], element._tensor.codes.read().tobytes(), element._version
    single.last_read[0] = 0, 0
    write(element, _ASSIGN, values_of, source)
    lost = single.lost.pop(place, 0)
    if element._tensor.codes.read().tobytes() != before or element._version != version:
        return
    if math.isfinite(value) and abs(value - float(element)) > 2.0**-22 * abs(value):
        if len(single.lost) >= _WATCHED:
            single.lost.clear()
        single.lost[place] = lost + 1
        if lost + 1 == _MOST_LOST:
            what = f"each is under half a step of {element._tensor.format.name}. Use a wider storage"
            notices.Caller().tell(
                Fault("under", f"{_MOST_LOST} updates in a row left an element as it was: {what}"), "assign"
            )
