"""Small inputs of the kinds that other libraries have got wrong."""

import copy
import pickle

import numpy as np
import pytest
from truth import F32, assert_equal, assert_within_half_a_step

import qarray as qa

pytestmark = pytest.mark.usefixtures("device")


def test_zero_range():
    q = qa.quantize([[0, 0], [1, -2]], axis=0)
    assert np.isfinite(q.scale).all() and (q.scale > 0).all()
    assert_equal(q.dequantize()[0], [0, 0])


def test_one_sided_or_constant_range():
    for storage in ("int8", "uint8"):
        assert_within_half_a_step(qa.quantize([7, 7, 7], storage), [7, 7, 7])
    q = qa.quantize([2, 5.1], "uint8")
    assert (q.scale, q.offset, q.codes.tolist()) == (F32(0.02), 0, [100, 255])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("storage", ["int8", "uint8", "int32"])
def test_nan_while_fitting(bad, storage):
    with pytest.raises(ValueError, match="index 1"):
        qa.quantize([1, bad, 4], storage)


def test_huge_values():
    assert_equal(qa.quantize([np.inf, -np.inf, 3e9, np.nan], "uint8", scale=1, offset=100).codes, [255, 0, 255, 100])


def test_out_of_range():
    assert_equal(qa.quantize([20, -20], "int8", scale=0.1).codes, [127, -128])


def test_ties_with_an_odd_offset():
    x, qtype = [1, 3, 5, -1, -3], qa.QType("uint8", 2, 3)
    assert_equal(qa.quantize(x, qtype).codes, [3, 5, 5, 3, 1])
    assert_equal(qa.quantize(x, qtype, rounding="acl").codes, [4, 4, 6, 2, 2])


def test_reciprocal_for_division():
    assert qa.quantize(45.5, scale=7).codes == 6


@pytest.mark.parametrize(
    ("rounding", "codes"), [("gemmlowp", [2, -2, 3]), ("single", [1, -1, 3]), ("half_even", [1, -2, 2])]
)
def test_rounding_twice(rounding, codes):
    assert_equal(qa.QArray([5, -6, 10], 0.25).requantize(qa.QType("int8", 1), rounding=rounding).codes, codes)


def test_16_bit_saturation():
    assert (qa.QArray(np.uint8([250, 250]), 1) @ qa.QArray(np.int8([120, 120]), 1)).codes == 60000


def test_accumulator_overflow():
    q = qa.QArray(np.full(40000, 255, np.uint8), 1)
    assert float(q @ q) == F32(2_601_000_000)


def test_sign_of_the_offset():
    assert float(qa.QArray(np.uint8([12, 14]), 1, 10) @ qa.QArray(np.uint8([23, 25]), 1, 20)) == 26


@pytest.mark.parametrize("rounding", ["half_even", "gemmlowp", "single"])
@pytest.mark.parametrize(("multiplier", "codes"), [(3, [30, 127]), (1 - 2**-40, [10, 100]), (2**-70, [0, 0])])
def test_multiplier_of_one_or_more_or_tiny(rounding, multiplier, codes):
    assert_equal(qa.QArray([10, 100], multiplier).requantize(qa.QType("int8", 1), rounding=rounding).codes, codes)


def test_padding_with_code_0():
    q = qa.QArray(np.uint8([[101, 102], [103, 104]]), 1, 100)
    assert_equal(np.pad(q, 1).codes, np.pad(q.codes, 1, constant_values=100))
    assert_equal(np.zeros_like(q).codes, np.full((2, 2), 100))
    ones = qa.QArray(np.ones((1, 1, 3, 3), np.int8), 1)
    assert qa.nn.conv2d(q[None, None], ones, padding=1).tolist() == [[[[10, 10], [10, 10]]]]


@pytest.mark.launches_nothing
def test_bad_convolution_shapes():
    x, w = (qa.QArray(np.ones(shape, np.int8), 1) for shape in ((1, 8, 5, 5), (6, 2, 3, 3)))
    with qa.trace() as ran, pytest.raises(ValueError, match="groups=4"):
        qa.nn.conv2d(x, w, groups=4)
    assert not ran.events


def test_stale_axis():
    q = qa.QArray(np.int8([[1, 2], [3, 4]]), [1, 10], axis=0)
    assert (q.T.tolist(), q[:, 0].tolist(), q[::-1].tolist()) == ([[1, 30], [2, 40]], [1, 30], [[30, 40], [1, 2]])


def test_joining_different_scales():
    a, b = qa.quantize([0.5], scale=0.01), qa.quantize([40], scale=1)
    assert np.concatenate([a, b]).tolist() == [0.5, 40] and np.concatenate([b, a]).tolist() == [40, 0.5]


def test_mixed_layouts():
    m = qa.quantize([[1, 2], [3, 4]], scale=1)
    assert qa.add(m, m.T, qtype=m.qtype).tolist() == [[2, 5], [5, 8]]
    for view in (lambda x: x.T, lambda x: x[::-1, ::-1], lambda x: x[:, ::2], lambda x: np.broadcast_to(x[0], (2, 2))):
        assert_within_half_a_step(m + view(m), m.dequantize() + view(m.dequantize()))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_empty(axis):
    def ones(*shape):
        return qa.quantize(np.ones(shape), "uint8", axis=axis)

    assert (ones(0, 3) @ ones(3, 2)).shape == (0, 2) and (ones(0, 3) + ones(1, 3)).shape == (0, 3)
    assert_equal((ones(2, 0) @ ones(0, 3)).dequantize(), np.zeros((2, 3)))
    assert_equal(np.ones((2, 0)) @ ones(0, 3), np.zeros((2, 3)))


def test_0_d():
    q = qa.quantize(2.5)
    assert q.shape == () and float(q) == pytest.approx(2.5) and float(q + q) == pytest.approx(5)


def test_out_takes_values_not_codes():
    out = np.zeros(1, F32)
    assert np.add(qa.quantize([2], scale=0.5), qa.quantize([3], scale=0.25), out=out) is out
    assert out[0] == 5


def test_writing_through_a_view():
    q = qa.quantize([1, 2, 3, 4], scale=0.1)
    view = q[:2]
    view *= 2
    assert_equal(q.codes, [20, 40, 30, 40])


def test_endless_dispatch():
    q = qa.quantize([0, 2, 4], scale=0.5)
    assert np.where(q, q, q).tolist() == [0, 2, 4]
    assert np.divide(q, 2, out=q) is q and q.tolist() == [0, 1, 2]
    assert np.add(q, 1, out=q, where=[True, False, True]) is q and q.tolist() == [1, 1, 3]
    assert np.add([q, q], q).tolist() == [[2, 2, 6]] * 2 and np.block([[q, q]]).shape == (1, 6)


def test_negating_the_lowest_code():
    assert (-qa.QArray(np.int8([-128]), 0.5)).tolist() == [64]


def test_copies_after_device_work():
    q = qa.quantize(np.arange(9.0), "uint8") + 1
    for same in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert same.qtype == q.qtype
        assert_equal(same.codes, q.codes)


def test_offsets_that_float32_cannot_add():
    b = abs(qa.QArray(np.int32([5, -60, 100]), 1))
    b += 1
    assert b.dequantize().tolist() == [6, 61, 101]


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
def test_far_offsets_round_the_exact_sum(overflow):
    offsets = np.array([2**23 + 1, -(2**23) - 2, 2**24 + 1, -(2**31), 2**31 - 1, 10**9 + 7])
    x = np.broadcast_to(F32([0, 0.5, 1.5, -0.5, -2.5, 0.49999997, -1.3, 77, 3e9]), (len(offsets), 9))
    grid = qa.QType("int32", np.ones(len(offsets)), offsets, axis=0)
    sums = np.rint(x.astype(np.longdouble) + offsets[:, None]).astype(np.int64)
    sums[:, 5] = offsets  # no wider float is sure to hold this one
    expected = sums.astype(np.int32) if overflow == "wrap" else np.clip(sums, -(2**31), 2**31 - 1)
    assert_equal(qa.add(x, 0, qtype=grid, overflow=overflow).codes, expected)


@pytest.mark.parametrize(
    ("storage", "symmetric"),
    [("uint8", False), ("uint8", True), ("int8", False), ("int4", True), ("uint16", False), ("int32", True)],
)
def test_the_edge_of_float32(storage, symmetric):
    top = np.finfo(F32).max
    ends = top * np.concatenate([[1, 0], np.random.default_rng(0).uniform(0.9, 1, 99) ** 8]).astype(F32)
    x = np.stack([np.r_[np.full(101, top), ends], -np.r_[ends, np.full(101, top)]], 1)
    q = qa.quantize(x, storage, axis=0, symmetric=symmetric)
    assert (np.abs(q.dequantize().astype(float) - x) <= 1.01 * q.scale[:, None]).all()
