"""What is found by counting or sorting codes, beside NumPy on the values."""

import numpy as np
import pytest
from truth import assert_equal

import qarray as qa

KINDS = {
    "int8": {},
    "uint8": {"include_zero": False},
    "int4": {"missing": True},
    "int16": {},
    "uint16": {"missing": True},
    "nf4": {},
    "float8_e4m3fn": {},
}
LINES = """np.nanmedian(a); np.nanpercentile(a, [0, 2.5, 50, 100])
np.nanquantile(a, 0.3, method="nearest", keepdims=True)
np.nanquantile(a, [[0.1, 0.7]], method="midpoint"); np.nanpercentile(a, 40, method="higher"); np.nanquantile(a, 1)
np.histogram(a, 7, (-1, 2)); np.histogram(a, [-3, 0, 0.5], density=True); np.unique(a, False, True, True)
np.isin(a, a[0, :9]); np.digitize(a, [-1, 0, 2])"""
WITHOUT_NAN = """np.median(a); np.percentile(a, 90); np.histogram(a); np.histogram_bin_edges(a, 3); np.unique_counts(a)
np.unique_inverse(a); np.intersect1d(a, a[:200]); np.setdiff1d(a, [0.0]); np.union1d([7.0], a)"""


def drawn(storage, shape, **more):
    x = np.random.default_rng(0).normal(size=shape) ** 3 / 4
    x[::7, ::5] = np.nan if more.get("missing") else x[0, 0]
    return qa.quantize(x, storage, **more)


def check(line, q, tolerance=2e-6):
    with qa.options(fallback="error"):
        found = eval(line, {"np": np, "a": q})
    expected = eval(line, {"np": np, "a": np.array(q)})
    assert type(found) is type(expected), line
    for ours, theirs in zip(*[x if isinstance(x, tuple) else (x,) for x in (found, expected)], strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), line
        np.testing.assert_allclose(ours * 1.0, theirs * 1.0, tolerance, tolerance * 1e-3, err_msg=line)


@pytest.mark.parametrize("storage", KINDS)
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, 1:-1]], ids=["dense", "cut"])
def test_counted(device, storage, view):
    q = drawn(storage, (211, 173), **KINDS[storage])[view]
    for line in (
        (LINES + f"\n{WITHOUT_NAN}" * (q.missing is None and "float" not in storage)).replace("\n", "; ").split("; ")
    ):
        check(line, q)


@pytest.mark.parametrize("storage", ["int8", "uint4", "int16"])
@pytest.mark.parametrize("shape", [(5, 6), (37, 1)])
def test_along_an_axis(device, storage, shape):
    for axis in (0, 1):
        q = drawn(storage, shape, axis=1 - axis)
        check(f"np.median(a, {axis})", q)
        check(f"np.quantile(a, [0.2, 1], {axis - 2}, keepdims=True)", q)
    check("np.percentile(a, 33.3)", drawn(storage, shape))


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_is_numpys():
    q = drawn("int8", (40, 30), missing=True)
    assert np.isnan(np.median(q)) and np.isnan(np.percentile(q, 1))
    assert_equal(np.median(q, 0), np.median(np.array(q), 0))
    q[...] = np.nan
    assert np.isnan(np.nanmedian(q))


@pytest.mark.parametrize(
    "bad",
    [
        "np.quantile(a, 1.5)",
        "np.percentile(a, -1)",
        "np.quantile(a, 0.5, method='x')",
        "np.histogram(a, 0)",
        "np.median(a, 2)",
        "np.partition(a, 30)",
    ],
)
def test_errors_are_numpys(bad):
    with pytest.raises(ValueError):
        eval(bad, {"np": np, "a": drawn("int8", (40, 30))})


@pytest.mark.parametrize(("storage", "axis"), [("int8", None), ("uint8", 0), ("int16", 0)])
def test_covariance_far_from_zero(device, storage, axis):
    q = qa.quantize(np.random.default_rng(0).normal(5, 0.3, (7, 701)), storage, axis=axis)
    exact = (q.codes.astype(float) - np.reshape(q.offset, (-1, 1))) * np.reshape(q.scale, (-1, 1))
    with qa.options(fallback="error"):
        np.testing.assert_allclose(np.cov(q), np.cov(exact), 1e-9)
        np.testing.assert_allclose(np.cov(q.T, rowvar=False, bias=True), np.cov(exact, bias=True), 1e-9)
        np.testing.assert_allclose(np.corrcoef(q), np.corrcoef(exact), 1e-9)


@pytest.mark.parametrize("storage", ["int8", "uint16", "int16", "uint3"])
@pytest.mark.parametrize("shape", [(33, 70), (1, 300_001), (3, 140_000)], ids=["short", "long", "several"])
def test_argsort_is_stable(device, storage, shape):
    q = drawn(storage, shape)
    assert_equal(np.argsort(q), np.argsort(q.codes, stable=True))
    assert_equal(np.argsort(q[:, :40], 0), np.argsort(q.codes[:, :40], 0, stable=True))
