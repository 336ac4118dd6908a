"""Formulas of several steps, with no options, against float32 NumPy on the dequantized values.

Each value carries a bound on its error, made from the roundings that docs/results.md states. An element is compared
wherever that bound is finite, which it is except beside a pole or a jump.
"""

import operator
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from truth import F32, seeds

import qarray as qa
from qarray._formats.table import FORMATS

STORAGES = [*FORMATS, "q4_0", "q4_1", "mxfp4"]
NUMBERS = [1e-10, 1e-3, 0.5, 1, 2, -3, 273.15, 1e6, -1e9]
BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
BINARY |= {"max": np.maximum, "min": np.minimum, "where": lambda a, b: np.where(a > b, a, b * 2)}
UNARY = {
    "exp": np.exp,
    "log": np.log,
    "-": operator.neg,
    "abs": abs,
    "square": lambda x: x**2,
    "root": lambda x: x**0.5,
    "cube": lambda x: x**3,
    "clip": lambda x: np.clip(x, -0.7, 1e4),
    "masked": lambda x: np.where(x < 0.4, x, -999),
}
formulas = st.recursive(
    st.sampled_from("xy"),
    lambda parts: (
        st.tuples(st.sampled_from(list(UNARY)), parts)
        | st.tuples(st.sampled_from(list(BINARY)), parts, parts | st.sampled_from(NUMBERS))
        | st.tuples(st.sampled_from("+-*/"), st.sampled_from(NUMBERS), parts)
    ),
    max_leaves=5,
).filter(lambda formula: type(formula) is tuple)


def function_of(formula):
    return (UNARY if len(formula) == 2 else BINARY)[formula[0]]


def run(formula, **arrays):
    if not isinstance(formula, tuple):
        return arrays.get(formula, formula)
    return function_of(formula)(*(run(part, **arrays) for part in formula[1:]))


class Known(NamedTuple):
    """What qarray gives eagerly, what NumPy gives, and how far apart they may lie."""

    ours: object
    theirs: object
    error: object


def rounding_of(q, real):
    """Of one result. Integer codes are rounded only in an int16 sum, and parameters are float32."""
    size, storage = abs(real).astype(float), q.qtype.storage
    if storage in ("float16", "bfloat16"):
        return (
            size * (2.0**-11 if storage == "float16" else 2.0**-8)
            + (2.0**-25 if storage == "float16" else 1e-37)
            + 3e-6 * size
        )
    if storage == "float32":
        return 3e-6 * size + 1e-37
    return 3e-6 * size + 2.0**-22 * abs(q.qtype.intercept).max() if not q.qtype.include_zero else 3e-6 * size


def known(formula, **arrays):
    if not isinstance(formula, tuple):
        x = arrays.get(formula, formula)
        return Known(x, x.dequantize() if isinstance(x, qa.QArray) else x, 0.0)
    function, parts = function_of(formula), [known(part, **arrays) for part in formula[1:]]
    ours, theirs = function(*(x.ours for x in parts)), function(*(x.theirs for x in parts))
    assert isinstance(ours, qa.QArray) and theirs.dtype == F32
    # These functions are monotonic between their poles, kinks and jumps, which all lie at 0, at 0.4 or at a tie.
    error = np.zeros(theirs.shape)
    for signs in np.ndindex((2,) * len(parts)):
        moved = function(*(np.float64(x.theirs) + (2 * sign - 1) * x.error for x, sign in zip(parts, signs)))
        error = np.maximum(error, np.nan_to_num(abs(moved - theirs), nan=np.inf, posinf=np.inf))
    last = parts[-1]
    if formula[0] in ("/", "log", "root"):
        error[np.broadcast_to((abs(last.theirs) <= last.error) & (last.error > 0), error.shape)] = np.inf
    is_special = ~np.isfinite(theirs)
    is_sure = np.all(np.broadcast_arrays(*(x.error <= abs(x.theirs) / 4 for x in parts), is_special), 0)
    error = np.where(is_special, np.where(is_sure & np.isnan(theirs), 0, np.inf), error + rounding_of(ours, theirs))
    if ours.qtype.storage == "int16" and len(parts) == 2 and isinstance(last.ours, qa.QArray):
        error += abs(ours.scale).max() / 2
    if ours.qtype.storage == "float16":
        error[abs(theirs) + error > 65504] = np.inf
    return Known(ours, theirs, np.where(abs(theirs) + error > 3e38, np.inf, error))


@pytest.mark.parametrize("storage", STORAGES)
@given(formula=formulas, rng=seeds)
def test_a_drawn_formula(device, storage, formula, rng):
    layout = {"axis": 0} if storage in FORMATS and "float" not in storage and rng.random() < 0.3 else {}
    x = qa.quantize(rng.normal(size=(3, 64)) * 10.0 ** rng.integers(-2, 3), storage, **layout)
    y = qa.quantize(rng.uniform(0.1, 3, (3, 64)), rng.choice([storage, "int8", "uint16"]))
    with np.errstate(all="ignore"):
        eager, expected, error = known(formula, x=x, y=y)
        compiled = qa.compile(lambda x, y: run(formula, x=x, y=y), strict=True)(x, y)
        has_a_bound = any(name in str(formula) for name in ("max", "min", "clip", "where", "masked"))
        assert compiled.qtype.storage in (eager.qtype.storage, *["float32"] * has_a_bound)
        for found in (eager.dequantize(), compiled.dequantize()):
            is_near = np.where(np.isnan(expected), np.isnan(found), abs(found - expected.astype(float)) <= error)
            assert (is_near | ~np.isfinite(error)).all()


TEXTBOOK = """
    1 / (1 + np.exp(-x)); np.log(abs(x) + 1e-10); (x / 4 + 273.15) - 273.15; np.where(x < 2.5, x, -999);
    np.exp(x) / np.exp(x).sum(); np.sqrt(x * x + 1e-12); (x - x.mean()) / x.std(); np.log1p(np.exp(x));
    np.pad(x, 1, constant_values=-1e9); np.clip(x, -1e-3, 1e-3); x**3 - 2 * x; (x - 1) ** 0.5
"""


@pytest.mark.parametrize("storage", ["int8", "int16"])
@pytest.mark.parametrize("text", [text.strip() for text in TEXTBOOK.split(";")])
def test_a_textbook_formula(device, text, storage):
    q, function = qa.quantize([-10.0, -1, 0, 2, 3, 10], storage), eval(f"lambda x: {text}")
    with np.errstate(invalid="ignore"):
        expected = function(q.dequantize())
    for call in (function, qa.compile(function, strict=True)):
        np.testing.assert_allclose(call(q), expected, rtol=1e-5, atol=4e-5 * ("273" in text) + 1e-7)
