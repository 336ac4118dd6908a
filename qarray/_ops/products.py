"""NumPy's products. Each names its axes with labels, and becomes one batched matrix product."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._array import QArray, is_number, is_quantized, lifted, wrap
from .._array.handlers import ON_DEVICE, Handler, handles, handles_each, into, is_real
from .._ir import graph
from . import ndarrays
from .matmul import matmul, product_of
from .views import einsum_view

Labels = Sequence[Hashable]


@handles(ON_DEVICE, "matmul linalg.matmul")
def _matmul(a: Any, b: Any, /, out: Any = None) -> Any:
    if not (is_real(a) and is_real(b)):
        return NotImplemented
    if graph.recorder() and not any(map(is_quantized, (a, b))):
        dtype = np.result_type(lifted(a).dtype, lifted(b).dtype)
        return (
            ndarrays.into(out, ndarrays.cast(matmul(a, b), dtype, copy=False)) if dtype.kind == "f" else NotImplemented
        )
    return matmul(a, b) if out is None else product_of(a, b, out=out, warns=True)


def _contract(a: Any, left: Labels, b: Any, right: Labels, result: Labels) -> Any:
    """Einstein's sum, where no label repeats in one operand and each summed one is in both."""
    if not (is_real(a) and is_real(b)):
        return NotImplemented
    a, b = (x if isinstance(x, QArray) else np.asarray(x) for x in map(lifted, (a, b)))
    if any(len(set(labels)) != len(labels) for labels in (left, right, result)) or (len(left), len(right)) != (
        a.ndim,
        b.ndim,
    ):
        return NotImplemented
    a_size, b_size = dict(zip(left, a.shape)), dict(zip(right, b.shape))
    summed = [label for label in dict.fromkeys([*left, *right]) if label not in result]
    if any(a_size.get(label, -1) != b_size.get(label, -2) for label in summed) or set(result) - {*left, *right}:
        return NotImplemented
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    alone = [[label] for label in batch]
    product = np.matmul(_merged(a, left, [*alone, rows, summed]), _merged(b, right, [*alone, summed, columns]))
    shape = (*product.shape[:-2], *(a_size[label] for label in rows), *(b_size[label] for label in columns))
    arranged = product.reshape(shape).transpose([[*batch, *rows, *columns].index(label) for label in result])
    return arranged if is_quantized(arranged) else arranged[()]


def _merged(x: Any, labels: Labels, groups: list[list[Hashable]]) -> Any:
    """One axis for each group of labels. Parameters are spread over a group where they vary in it, to stay exact."""
    shape = tuple(math.prod(x.shape[labels.index(label)] for label in group) for group in groups)
    x = x.transpose([labels.index(label) for group in groups for label in group])
    if type(x) is QArray and x._tensor.grid_under(shape) is None:
        tensor, owners = x._tensor, [i for i, group in enumerate(groups) for _ in group]
        varying = {owners[axis] for axis in tensor.varying if len(groups[owners[axis]]) > 1}
        x = wrap(tensor.per_index([axis for axis, owner in enumerate(owners) if owner in varying]))
    return x.reshape(shape)


@handles(ON_DEVICE, "tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    m, n = np.ndim(a), np.ndim(b)
    pairs: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    ours, theirs = normalize_axis_tuple(pairs[0], m), normalize_axis_tuple(pairs[1], n)
    if len(ours) != len(theirs):
        return NotImplemented
    right = [ours[theirs.index(i)] if i in theirs else m + i for i in range(n)]
    return _contract(a, range(m), b, right, [label for label in (*range(m), *right) if label not in ours])


@handles(ON_DEVICE, "linalg.tensordot")
def _linalg_tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return _tensordot(x1, x2, axes)


@handles_each(ON_DEVICE, "dot inner")
def _dot(function: Handler, a: Any, b: Any, out: Any = None) -> Any:
    if is_number(a) or is_number(b) or not (np.ndim(a) and np.ndim(b)):
        if not any(map(is_quantized, (a, b))):  # here NumPy gives Python's numbers their own type
            a, b = lifted(a), lifted(b)
        return np.multiply(a, b, out=out)
    if np.ndim(b) <= (2 if function is np.dot else 1) and np.shape(a)[-1] == np.shape(b)[0]:
        return into(out, _matmul(a, b))
    return into(out, _tensordot(a, b, (-1, -2 if function is np.dot and np.ndim(b) > 1 else -1)))


@handles(ON_DEVICE, "vdot")
def _vdot(a: Any, b: Any, /) -> Any:
    return _tensordot(a, b, (range(np.ndim(a)),) * 2) if np.shape(a) == np.shape(b) else NotImplemented


@handles_each(ON_DEVICE, "outer linalg.outer")
def _outer(function: Handler, a: Any, b: Any, out: Any = None) -> Any:
    a, b = (np.ravel(x) if function is np.outer and np.ndim(x) != 1 else x for x in (a, b))
    if np.ndim(a) != 1 or np.ndim(b) != 1:
        return NotImplemented
    return into(out, _tensordot(a, b, 0))


_CORE_SUMS = {"vecdot": "...k,...k->...", "matvec": "...ik,...k->...i", "vecmat": "...k,...kj->...j"}


@handles_each(ON_DEVICE, "vecdot linalg.vecdot matvec vecmat")
def _core_sum(function: Handler, a: Any, b: Any, /, out: Any = None, *, axis: Any = None) -> Any:
    if axis is not None:
        if function.__name__ != "vecdot":
            return NotImplemented
        a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    return _einsum(_CORE_SUMS[function.__name__], a, b, out=out)


@handles(ON_DEVICE, "einsum")
def _einsum(*operands: Any, out: Any = None, optimize: Any = False) -> Any:
    if out is None and (view := einsum_view(*operands)) is not NotImplemented:
        return view
    if len(operands) != 3 or not isinstance(operands[0], str):
        return NotImplemented
    term = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
    if not (parsed := re.fullmatch(f"{term},{term}(?:->{term})?", operands[0].replace(" ", ""))):
        return NotImplemented

    def labels(text: str, unnamed: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        return [*before, *(range(-unnamed, 0) if dots else ()), *after]

    unnamed = [np.ndim(x) - len(text.replace("...", "")) for x, text in zip(operands[1:], parsed.groups())]
    letters = parsed[1].replace("...", "") + parsed[2].replace("...", "")
    implied = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    wanted = implied if parsed[3] is None else parsed[3]
    if min(unnamed) < 0 or (max(unnamed) and "..." not in wanted):
        return NotImplemented
    left, right = labels(parsed[1], unnamed[0]), labels(parsed[2], unnamed[1])
    return into(out, _contract(operands[1], left, operands[2], right, labels(wanted, max(unnamed))))
