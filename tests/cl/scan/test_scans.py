"""Running sums, and the gathers and scatters that are built on them or on placed stores."""

import numpy as np
import pytest
from truth import F32, assert_equal, random_qarray, steps, values

import qarray as qa

SHAPES = [((70_001,), 0), ((3, 20_011), 1), ((700, 5), 1), ((4_001, 3), 0), ((301, 530), 0), ((3, 130, 21), 1)]


def check_sums(shape, axis):
    rng = np.random.default_rng(0)
    for storage in ("uint8", "int16"):
        q = random_qarray(rng, storage, shape)
        assert_equal(values(np.cumsum(q, axis)), np.cumsum(steps(q), axis, np.int64).astype(F32) * q.scale)
    q = random_qarray(rng, "int4", shape, axis)[..., ::-1]
    expected = np.cumsum(values(q), axis, float)
    np.testing.assert_allclose(values(np.cumsum(q, axis)), expected, 0, 1e-5 * abs(expected).max())


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_running_sums(device, shape, axis):
    check_sums(shape, axis)


@pytest.mark.parametrize(("shape", "axis"), SHAPES[1::3])
def test_running_sums_in_work_groups(gpu_sizes, shape, axis):
    check_sums(shape, axis)


def test_nan_spreads_or_is_skipped(device):
    x = np.arange(40_000, dtype=F32) % 7 - 3
    x[25_000] = np.nan
    q = qa.quantize(x, "int8", scale=1, missing=True)
    assert_equal(values(np.cumsum(q)), np.cumsum(x))
    assert_equal(values(np.nancumsum(q)), np.nancumsum(x))


@pytest.mark.parametrize("storage", ["int8", "uint4", "int32", "float16"])
@pytest.mark.parametrize("share", [0.02, 0.5, 1])
def test_masks(device, storage, share):
    rng = np.random.default_rng(0)
    x, mask = rng.integers(0, 16, (173, 211)), rng.random((173, 211)) < share
    q = qa.quantize(x, storage)
    assert_equal(np.array(q[mask]), x[mask].astype(F32))
    q[mask] = x[mask] = rng.integers(0, 16, mask.sum())
    assert_equal(np.array(q), x.astype(F32))


@pytest.mark.parametrize("storage", ["int8", "uint16", "float32"])
def test_the_last_of_equal_indices_wins(device, storage):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 99, (50, 37, 3))
    q, rows, columns = qa.quantize(x, storage), rng.integers(-50, 50, 200), rng.integers(37, size=200)
    for key in (rows, (rows, columns), (slice(None, None, -2), columns), (rows[:, None], slice(1, 9), [0, 2, 0])):
        for new in (rng.integers(0, 99, x[key].shape), 7):
            q[key] = x[key] = new
            assert_equal(np.array(q), x.astype(F32))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("taps", [1, 4, 7])
def test_short_convolutions(device, mode, taps):
    rng = np.random.default_rng(taps)
    q, k = random_qarray(rng, "uint8", (301,)), random_qarray(rng, "int16", (taps,))
    for function in (np.convolve, np.correlate):
        expected = function(values(q).astype(float), values(k), mode)
        with qa.options(fallback="error"):
            found = function(q, k, mode), function(q, values(k), mode)
        assert [type(x) for x in found] == [qa.QArray, np.ndarray]
        np.testing.assert_allclose(found, [expected] * 2, 0, 1e-6 * abs(expected).max())


@pytest.mark.parametrize("storages", [("uint8", "int8"), ("int16", "int16"), ("int4", "uint16"), ("float16", "int16")])
@pytest.mark.parametrize(
    "shapes", [((40_003,), (40_003,)), ((37, 301), (301,)), ((301,), (2, 301, 45)), ((5, 1, 70), (5, 70, 1))]
)
def test_vector_products(opencl, storages, shapes):
    rng = np.random.default_rng(0)
    a, b = (qa.quantize(rng.normal(0.3, size=shape), storage) for storage, shape in zip(storages, shapes))
    expected = np.array(a, float) @ np.array(b, float)
    with qa.options(variant="reduction"), qa.trace() as trace:
        found = a @ b
    assert "reduction" in {event.variant for event in trace.events}
    np.testing.assert_allclose(np.array(found), expected, 0, 1e-5 * abs(expected).max())
