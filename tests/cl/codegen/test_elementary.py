"""The elementary functions over all of float32 and float64, beside NumPy's in a wider type."""

import math

import numpy as np
import pytest
from truth import F32

import qarray as qa
from qarray._ir import expr as e
from qarray._ir.activations import ERF
from qarray._ops.elementwise import evaluate

NAMES = "exp exp2 expm1 log log2 log10 log1p power cbrt sin cos tan sinh cosh tanh arctan arctan2 arctanh".split()  # noqa: SIM905
SPECIAL = F32(
    [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, -0.5, 2, -2, 3, -3, 1e-45, -1e-40, 3.4e38, 88.7, -103, 2**24 + 2]
)
# In units of the last place. A GPU has its driver's functions, which OpenCL allows this much.
MOST = {"cpu": 4, "gpu": 16}


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_function(opencl, name):
    rng, function = np.random.default_rng(0), getattr(np, name)
    anything = rng.integers(0, 2**32, 20_000, np.uint32).view(F32)
    drawn = [
        anything,
        rng.normal(size=20_000),
        rng.uniform(-110, 110, 20_000),
        np.arange(5000) * np.pi / 2,
        np.arange(-9, 9),
    ]
    x = np.concatenate(drawn).astype(F32)
    given = [np.r_[SPECIAL.repeat(len(SPECIAL)), x], np.r_[np.tile(SPECIAL, len(SPECIAL)), rng.permutation(x)]]
    found = np.array(function(*[qa.quantize(x, "float32") for x in given[: function.nin]]))
    exact = function(*[x.astype(float) for x in given[: function.nin]])
    is_same = (found == exact.astype(F32)) | (np.isnan(found) & np.isnan(exact))
    assert (abs(found - exact) / np.spacing(abs(exact.astype(F32))) <= MOST[opencl[:3]])[~is_same].all()
    assert (np.signbit(found) == np.signbit(exact))[exact == exact].all()


@pytest.mark.parametrize("name", ["power", "cbrt", "expm1", "sinh", "cosh", "log1p", "arctan2"])
@np.errstate(all="ignore")
def test_function_of_doubles(opencl, name):
    rng, function, n = np.random.default_rng(0), getattr(np, name), 20_000
    special = np.r_[SPECIAL, 5e-324, -1e-310, 1.7e308, 709.7, -710.4, 745, 2.0**52 + 1, 2.0**53 - 1, 2.0**53 + 2]
    x = np.r_[rng.integers(0, 2**64, n, np.uint64).view(float), rng.normal(size=n), rng.uniform(-750, 750, n)]
    # The hardest powers are near the ends of the range, of bases whose logarithm is small.
    bases = np.r_[rng.uniform(0.5, 2, n), 1 + rng.normal(size=n) * 1e-9]
    given = [
        np.r_[special.repeat(len(special)), x, x, bases],
        np.r_[
            np.tile(special, len(special)),
            rng.permutation(x),
            rng.integers(-9, 9, 3 * n),
            rng.uniform(-745, 709, 2 * n) / np.log(bases),
        ],
    ][: function.nin]
    found, exact = qa.compile(function, strict=True)(*given), function(*[x.astype(np.longdouble) for x in given])
    is_same = (found == exact.astype(float)) | (np.isnan(found) & np.isnan(exact))
    assert (abs(found - exact) / np.spacing(abs(exact.astype(float))) <= MOST[opencl[:3]])[~is_same].all()
    assert (np.signbit(found) == np.signbit(exact))[exact == exact].all()


@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
@pytest.mark.parametrize("dtype", [F32, np.float64])
@np.errstate(all="ignore")
def test_remainders_beside_values_that_are_not_finite(opencl, name, dtype):
    rng, function, limits = np.random.default_rng(0), getattr(np, name), np.finfo(dtype)
    x, y = rng.normal(0, 99, (2, 200_000)).astype(dtype)
    for operand in (x, y):
        operand[rng.integers(0, len(x), 9999)] = rng.choice([*SPECIAL, limits.max, limits.smallest_subnormal], 9999)
    x[:9999], y[:9999] = rng.integers(0, 256, (2, 9999 * x.itemsize), np.uint8).view(dtype)
    np.testing.assert_array_equal(qa.compile(function, strict=True)(x, y), function(x, y))


@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_whole_powers_are_exact(opencl, dtype):
    if opencl.startswith("gpu"):
        pytest.skip("a GPU has its driver's pow")
    pairs = [(x, n) for x in range(-300, 300) for n in range(53) if abs(x**n) < 2 ** (np.finfo(dtype).nmant + 1)]
    found = qa.compile(np.power, strict=True)(*np.array(pairs, dtype).T)
    assert found.tolist() == [x**n for x, n in pairs]


@pytest.mark.parametrize("dtype", [F32, np.float64])
@np.errstate(all="ignore")
def test_small_constant_powers(device, dtype):
    x = np.r_[np.random.default_rng(0).normal(size=999), SPECIAL].astype(dtype)
    for n in (3, 4.0, 5, 6):
        found = qa.compile(lambda x, n=n: x**n, strict=True)(x)
        np.testing.assert_allclose(found, x**n, rtol=3 * np.finfo(dtype).eps)
        assert found.dtype == dtype and (np.signbit(found) == np.signbit(x**n))[x == x].all()


def test_erf(device):
    x = np.r_[np.random.default_rng(0).normal(0, 2, 20_000), 2.0 ** np.arange(-60, 9), SPECIAL].astype(F32)
    found = np.asarray(evaluate(ERF, {"x": qa.quantize(x, "float32")}))
    np.testing.assert_allclose(found, list(map(math.erf, x)), rtol=5e-7, atol=1e-44)


def test_the_reference_rounds_a_multiply_add_once():
    """These sums lie a hair beside halfway between two floats, where float64 would round them onto it."""
    a, b = F32([1 + 2**-23, 1 + 2**-23, 3]), F32([2**-24 * (1 - 2**-23), -(2**-24) * (1 - 2**-23), 5])
    assert e.fma.numpy(a, b, F32([1 + 2**-23, 1 + 3 * 2**-23, 7])).tolist() == [1 + 2**-23, 1 + 3 * 2**-23, 22]
