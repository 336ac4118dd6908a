"""Assertions on codes and values. They compute on the host, and need no Hypothesis."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import nn
from .._array import QArray
from .._base import checks
from .._base.checks import Array, Shape
from .._formats.qtype import QType, additions
from . import _diagnosis, _evidence, _suspects
from ._call import Call
from ._parameters import float_values, per_element


def assert_codes_equal(
    actual: QArray | ArrayLike,
    expected: QArray | ArrayLike | Call,
    *,
    atol: int = 0,
    unrounded: QArray | ArrayLike | None = None,
) -> None:
    """Raises AssertionError unless the shapes are equal and no two codes are more than ``atol`` apart.

    Each is a QArray or plain integer codes, which take the other's scale and offset. Two QArrays must agree on those.
    ``unrounded`` is what was rounded to give the codes: real values, or a QArray such as the accumulators. With it, a
    failure names the rounding rules that give exactly the actual codes. If ``expected`` is a ``Call``, its result is
    expected, and a failure names the usual mistakes that would give the actual codes. Under Hypothesis, those are
    checked against the other examples that the test has tried.

    Parameters
    ----------
    actual : QArray or array_like of int
        What the kernel gave.
    expected : QArray, array_like of int, or Call
        What it should have given.
    atol : int, default 0
        How many codes apart two may be.
    unrounded : QArray or array_like, optional
        What was rounded to give the codes.

    Examples
    --------
    >>> from qarray.testing import assert_codes_equal
    >>> assert_codes_equal([2, 5], qa.quantize([1, 2], qa.QType("int8", 0.5)), atol=1)
    """
    __tracebackhide__ = True
    call = expected if isinstance(expected, Call) else None
    expected = expected() if isinstance(expected, Call) else expected
    atol = checks.integer("atol", atol, 0)
    grids = [side.qtype for side in (expected, actual) if isinstance(side, QArray)]
    if any(qtype._storage.is_float for qtype in grids):
        return _assert_floats_close(actual, expected, atol)
    got, wanted = _codes("actual", actual), _codes("expected", expected)
    _same_shape("expected", got.shape, wanted.shape)
    if unrounded is not None:
        unrounded = unrounded if isinstance(unrounded, QArray) else checks.real_array("unrounded", unrounded)
        if not grids:
            raise TypeError("unrounded needs a grid to be rounded onto: make actual or expected a QArray")
        if unrounded.shape != got.shape:
            raise ValueError(f"unrounded must have the codes' shape {got.shape}; got {unrounded.shape}")
    parameters = [per_element(qtype, got.shape) for qtype in grids]
    same_grid = len(grids) < 2 or (all(map(np.array_equal, *parameters)) and _is_alike(*grids))
    if grids and grids[0].table is not None and same_grid:
        return _assert_levels_close(got, wanted, grids[0], atol)
    distance = np.maximum(got, wanted).astype(np.uint64).ravel() - np.minimum(got, wanted).astype(np.uint64).ravel()
    wrong = distance > atol
    if grids and grids[0].missing is not None:  # no tolerance reaches NaN
        wrong |= ((got == grids[0].missing) != (wanted == grids[0].missing)).ravel()
    example = _evidence.Example(call, got, expected) if call and same_grid and isinstance(expected, QArray) else None
    others = _evidence.noted(example, bool(wrong.any())) if example and not atol else []
    if same_grid and not wrong.any():
        return

    lines = []
    if not same_grid:
        lines += [
            "The scales or offsets differ, so equal codes are not equal values. Pass `.codes` to compare only those.",
            f"  actual:   {grids[1]}",
            f"  expected: {grids[0]}",
        ]
    if wrong.any():
        worst = _index(distance.argmax(), got.shape)
        ours = _element(got, worst, parameters[-1] if grids else None)
        theirs = _element(wanted, worst, parameters[0] if grids else None)
        lines.append(_differing(wrong, atol, worst, distance.max(), ours, theirs))
        if example and _evidence.is_searching():
            raise AssertionError(lines[0])
        found = _suspects.causes(*example, others) if example else _suspects.patterns(got, wanted)
        lines += ["Likely causes:", *(f"  {cause}" for cause in found)] if found else []
        if same_grid and unrounded is not None:
            lines += _diagnosis.by_rounding(got, grids[0], unrounded) or ["No rounding rule gives the actual codes."]
        elif example and not found:
            is_close = distance.max() == 1 and example.call.function is not nn.max_pool2d
            hint = " None is off by more than 1, so look at the rounding." * int(is_close)
            lines.append(f"None of the usual mistakes gives these codes.{hint}")
        elif same_grid and grids and distance.max() == 1 and not found:
            lines += _diagnosis.by_pattern(got, wanted, grids[0])
    raise AssertionError("\n".join(lines))


def assert_within_steps(q: QArray | ArrayLike, reference: QArray | ArrayLike, steps: float = 0.5) -> None:
    """Raises AssertionError unless the shapes are equal and each value of ``q`` is within ``steps`` of ``reference``.

    A step is the element's own scale. Float32's rounding is allowed for, so a correctly rounded ``q`` is within half a
    step. Plain integer codes take the scale and offset of ``reference`` if it is a QArray, and else 1 and 0.

    Parameters
    ----------
    q : QArray or array_like of int
        What the kernel gave.
    reference : QArray or array_like
        The right values.
    steps : float, default 0.5
        How far from those each may be.

    Examples
    --------
    >>> from qarray.testing import assert_within_steps
    >>> assert_within_steps(qa.quantize([0.3, 1.1], qa.QType("int8", 0.25)), [0.3, 1.1])
    """
    __tracebackhide__ = True
    if isinstance(steps, bool) or not isinstance(steps, numbers.Real):
        raise TypeError(f"steps must be a number; got {steps!r}")
    if not 0 <= steps < math.inf:
        raise ValueError(f"steps must be finite and at least 0; got {steps}")
    if isinstance(q, QArray) and q._tensor.format.is_float:
        return _assert_within_spacings(q, _values(reference), steps)
    if isinstance(q, QArray) and not q._tensor.format.is_uniform:
        return _assert_within_levels(q, _values(reference), steps)
    if not isinstance(q, QArray) and isinstance(reference, QArray) and reference.qtype.table is not None:
        grid = reference.qtype
        layout: dict[str, Any] = {"axis": grid.axis, "block_size": grid.block_size, **additions(grid)}
        return _assert_within_levels(QArray(q, grid.scale, storage=grid.storage, **layout), _values(reference), steps)
    codes, wanted = _codes("q", q), _values(reference)
    _same_shape("the reference", codes.shape, wanted.shape)
    qtype = next((side.qtype for side in (q, reference) if isinstance(side, QArray)), QType("int32", 1))
    scale, offset, intercept = per_element(qtype, codes.shape)
    with np.errstate(all="ignore"):
        exact = (wanted - intercept) / scale
        distance = np.abs(codes - exact - offset)
        # An output stage rounds to float32 four times on the way to its steps, and "acl" once more with the offset.
        slack = 2.0**-22 * np.abs(exact) + 2.0**-24 * np.abs(exact + offset)
        slack = slack if qtype.include_zero else slack + 2.0**-23 * np.abs(wanted / scale)
        if qtype.missing is not None:
            distance = np.where(codes == qtype.missing, np.where(np.isnan(wanted), 0, np.inf), distance)
            slack = np.nan_to_num(slack)
        wrong = ~(np.isfinite(distance) & (distance <= steps + slack))
    if not wrong.any():
        return

    worst = _index(np.argmax(np.where(wrong, distance, 0)), codes.shape)
    lines = [
        f"{_share(wrong)} values are more than {steps:g} steps from the reference. "
        f"The worst is at index {worst}, off by {distance[worst]:.6g} steps of {scale[worst]!s}:",
        f"  actual:    {_element(codes, worst, (scale, offset, intercept))}",
        f"  reference: code {exact[worst] + offset[worst]:.12g}, value {wanted[worst]:.9g}",
    ]
    storage, place = qtype._storage, exact + offset
    clipped = ((codes == storage.low) & (place < storage.low)) | ((codes == storage.high) & (place > storage.high))
    if clipped[wrong].all():
        lines.append(f"All of them saturated: the reference is outside the range of this {storage.name} grid.")
    elif not np.isnan(distance).any():
        lines += _diagnosis.by_rounding(codes, qtype, reference if isinstance(reference, QArray) else wanted)
    raise AssertionError("\n".join(lines))


def _is_alike(a: QType, b: QType) -> bool:
    return a.missing == b.missing and repr(a.table) == repr(b.table) and a._storage.table == b._storage.table


def _assert_levels_close(got: Array, wanted: Array, qtype: QType, atol: int) -> None:
    """Codes are as far apart as their values are among the table's. All NaNs are equal, and so are both zeros."""
    __tracebackhide__ = True
    entries, scale = np.asarray(qtype.table), per_element(qtype, got.shape)[0]
    levels = np.unique(entries, return_inverse=True)[1]
    got, wanted = (qtype._storage.checked_codes(side) for side in (got, wanted))
    distance = abs(levels[got] - levels[wanted])
    if (wrong := (distance > atol) | (np.isnan(entries[got]) != np.isnan(entries[wanted]))).any():
        worst = _index(np.argmax(distance * wrong), got.shape)
        actual, expected = (f"code {x[worst]}, value {entries[x[worst]] * scale[worst]:.8g}" for x in (got, wanted))
        raise AssertionError(_differing(wrong, atol, worst, distance[worst], actual, expected))


def _assert_within_levels(q: QArray, reference: Array, steps: float) -> None:
    """A step is the distance between the two values of the table that the reference lies between."""
    __tracebackhide__ = True
    _same_shape("the reference", q.shape, reference.shape)
    storage, found, scale = q._tensor.format, q.dequantize(), per_element(q.qtype, q.shape)[0]
    with np.errstate(all="ignore"):
        ends = [storage.places(reference / scale * (1 + side * 2.0**-22)) for side in (-1, 1)]
        distance = np.minimum(*(abs(storage.place_of(q.codes) - end) for end in ends))
    is_same = (found == reference) | (np.isnan(found) & np.isnan(reference))
    _report_values(found, reference, np.where(is_same, 0, distance), steps)


def _assert_floats_close(actual: Any, expected: Any, atol: int) -> None:
    """Codes are as far apart as their ranks. Plain codes take the other side's storage, and all NaNs are equal."""
    __tracebackhide__ = True
    storages = [side.qtype.storage for side in (actual, expected) if isinstance(side, QArray)]
    if len(set(storages)) > 1:
        raise AssertionError(f"The storages differ: actual is {storages[0]}, and expected is {storages[1]}.")
    got, wanted = (
        side if isinstance(side, QArray) else QArray(side, 1, storage=storages[0]) for side in (actual, expected)
    )
    _same_shape("expected", got.shape, wanted.shape)
    storage = got._tensor.format
    distance = abs(storage.ranks(got.codes) - storage.ranks(wanted.codes))
    if (wrong := distance > atol).any():
        worst = _index(distance.argmax(), got.shape)
        raise AssertionError(_differing(wrong, atol, worst, distance.max(), str(got[worst]), str(wanted[worst])))


def _assert_within_spacings(q: QArray, reference: Array, steps: float) -> None:
    """A float's step is the distance to its neighbour away from zero."""
    __tracebackhide__ = True
    _same_shape("the reference", q.shape, reference.shape)
    storage, found = q._tensor.format, q.dequantize().astype(np.float64)
    rank = np.minimum(abs(storage.ranks(q.codes)), storage.high - 1)
    below, above = (float_values(storage, storage.codes_of(r)) for r in (rank, rank + 1))
    with np.errstate(all="ignore"):
        rounded = float_values(storage, storage.nearest_codes(reference))
        is_same = ~np.isfinite(found) & ((found == rounded) | (np.isnan(found) & np.isnan(reference)))
        distance = np.where(is_same, 0, (abs(found - reference) - 2.0**-24 * abs(reference)) / (above - below))
    _report_values(found, reference, distance, steps)


def _report_values(found: Array, reference: Array, distance: Array, steps: float) -> None:
    __tracebackhide__ = True
    if (wrong := ~(distance <= steps)).any():
        worst = _index(np.argmax(np.where(wrong, distance, 0)), found.shape)
        raise AssertionError(
            f"{_share(wrong)} values are more than {steps:g} steps from the reference. The worst is at index {worst}:\n"
            f"  actual:    {found[worst]:.9g}\n  reference: {reference[worst]:.9g}"
        )


def _codes(name: str, value: Any) -> Array:
    if isinstance(value, QArray):
        return value.codes.astype(np.int64)
    array = checks.real_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be a QArray or integer codes; got {array.dtype}")
    return checks.integer_array(name, array, -(2**63), 2**63 - 1, "int64").astype(np.int64) if array.size else array


def _values(reference: Any) -> Array:
    if not isinstance(reference, QArray):
        return checks.real_array("reference", reference).astype(np.float64)
    if not reference._tensor.format.is_uniform:
        return reference.dequantize().astype(np.float64)
    (scale, offset, intercept), codes = per_element(qtype := reference.qtype, reference.shape), reference.codes
    real = (codes - offset) * scale.astype(np.float64) + intercept
    return np.where(codes == qtype.missing, np.nan, real)


def _same_shape(other: str, actual: Shape, expected: Shape) -> None:
    __tracebackhide__ = True
    if actual != expected:
        raise AssertionError(f"The shapes differ: actual has {actual}, and {other} has {expected}.")


def _differing(wrong: Array, atol: int, worst: Shape, distance: int, actual: str, expected: str) -> str:
    beyond = f" by more than {atol}" if atol else ""
    return (
        f"{_share(wrong)} codes differ{beyond}. The worst is at index {worst}, off by {distance}:\n"
        f"  actual:   {actual}\n  expected: {expected}"
    )


def _share(wrong: Array) -> str:
    return f"{np.count_nonzero(wrong):,} of {wrong.size:,}"


def _index(flat: Any, shape: Shape) -> Shape:
    return tuple(map(int, np.unravel_index(flat, shape)))


def _element(codes: Array, index: Shape, parameters: tuple[Array, ...] | None) -> str:
    code = int(codes[index])
    if parameters is None:
        return f"code {code}"
    scale, offset, intercept = (parameter[index].item() for parameter in parameters)
    return f"code {code}, value {(code - offset) * scale + intercept:.8g}"
